"""FlashAttention-2's functions, with its signatures and conventions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.attention.options import check_offsets
from cute_kernels.integrations import cached
from cute_kernels.integrations.conventions import refuse, score_options, unbind, with_fa2_lse
from cute_kernels.integrations.no_backward import forward_only
from cute_kernels.runtime.checks import as_count

Window = Sequence[int]
Result = Any  # the output, or a tuple that starts with it

_attend_cache = forward_only(cached.attend)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention on (batch, seq, heads, dim). `return_attn_probs` gives (out, lse, empty)."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    result = ck.flash_attention(q, k, v, **options)
    return (*with_fa2_lse(result), q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """`flash_attn_func` on (tokens, heads, dim), whose sequences lie end to end.

    With `block_table`, `k` and `v` are (pages, page_size, heads, dim), and a backward raises.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is not None:
        refuse("with block_table it must be 0", dropout_p=dropout_p or None)
        check_offsets(q, cu_seqlens_q, cu_seqlens_k)
        options |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
        options |= {"page_table": block_table, "return_lse": return_attn_probs}
        result = _attend_cache(q, k, v, cu_seqlens_k.diff(), **options)
        return (*with_fa2_lse(result), q.new_empty(0)) if return_attn_probs else result
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    result = ck.flash_attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    return (*with_fa2_lse(result), q.new_empty(0)) if return_attn_probs else result


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Result:
    """`flash_attn_func` on (batch, seq, 3, heads, dim), with the same options."""
    q, k, v = unbind("qkv", qkv, 3, "batch, seq")
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Result:
    """`flash_attn_func` with a `kv` of (batch, seq, 2, heads, dim), and the same options."""
    k, v = unbind("kv", kv, 2, "batch, seq")
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Result:
    """`flash_attn_varlen_func` on (tokens, 3, heads, dim), with the same options."""
    q, k, v = unbind("qkv", qkv, 3, "tokens")
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Result:
    """`flash_attn_varlen_func` with a `kv` of (tokens, 2, heads, dim), and the same arguments."""
    k, v = unbind("kv", kv, 2, "tokens")
    return flash_attn_varlen_func(q, k, v, *args, **options)


@forward_only
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,  # 1 makes the call batch-invariant; else the split follows the lengths
    return_softmax_lse: bool = False,
) -> Result:
    """Appends `k` and `v` to the cache and attends to it. Without lengths, the cache is full."""
    as_count("num_splits", num_splits)
    if block_table is not None:
        refuse(
            "put it in block_table", cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad
        )
    result = cached.attend(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        k=k,
        v=v,
        rotary=cached.Rotary(rotary_cos, rotary_sin, rotary_interleaved),
        page_table=block_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        return_lse=return_softmax_lse,
        batch_invariant=bool(num_splits == 1),
        **score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    return with_fa2_lse(result) if return_softmax_lse else result


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Gives (tokens, indices, cu_seqlens, max_seqlen, lengths), and waits for the device.

    Tokens in `unused_mask` are kept too, but do not count in `lengths`.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    tokens, cu_seqlens, indices = ck.pack(hidden_states, kept)
    counts = cu_seqlens.diff().tolist()
    total, lengths = sum(counts), used.sum(-1, dtype=torch.int32)
    return tokens[:total], indices[:total], cu_seqlens, max(counts, default=0), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `unpad_input`, with zeros in the padding."""
    return ck.unpack(hidden_states, indices, batch, seqlen)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of a flattened batch that `unpad_input`'s indices name."""
    return input[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The reverse of `index_first_axis`, with zeros in the other rows."""
    return ck.unpack(values, indices, 1, first_axis_dim).squeeze(0)


def _training_options(dropout_p: float, deterministic: bool, return_probs: bool) -> dict[str, Any]:
    if return_probs and dropout_p:
        raise ValueError("return_attn_probs needs a dropout_p of 0: no weight is ever stored")
    return {"dropout_p": dropout_p, "deterministic": deterministic, "return_lse": return_probs}
