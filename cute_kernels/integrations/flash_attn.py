"""FlashAttention-2's functions, with its signatures and conventions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.runtime.checks import check_tensors

Window = Sequence[int]
Result = Any  # the output, or a tuple that starts with it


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
    """Attention on (batch, seq, heads, dim). `return_attn_probs` gives (out, lse, None)."""
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    result = ck.flash_attention(q, k, v, **options)
    return (*_with_lse(result), None) if return_attn_probs else result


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
    """`flash_attn_func` on (tokens, heads, dim), whose sequences lie end to end."""
    _refuse("use flash_attn_with_kvcache for a paged cache", block_table=block_table)
    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic, return_attn_probs)
    options |= {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    result = ck.flash_attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    return (*_with_lse(result), None) if return_attn_probs else result


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Result:
    """`flash_attn_func` on (batch, seq, 3, heads, dim), with the same options."""
    q, k, v = _unbind("qkv", qkv, ndim=5)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Result:
    """`flash_attn_func` with a `kv` of (batch, seq, 2, heads, dim), and the same options."""
    k, v = _unbind("kv", kv, ndim=5)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Result:
    """`flash_attn_varlen_func` on (tokens, 3, heads, dim), with the same options."""
    q, k, v = _unbind("qkv", qkv, ndim=4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Result:
    """`flash_attn_varlen_func` with a `kv` of (tokens, 2, heads, dim), and the same arguments."""
    k, v = _unbind("kv", kv, ndim=4)
    return flash_attn_varlen_func(q, k, v, *args, **options)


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
    rotary_interleaved: bool = True,  # means nothing without the rotary tables
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Appends `k` and `v` to the cache and attends to it. Without lengths, the cache is full."""
    _refuse("rotate q and k before the call", rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    _refuse("start each sequence at the cache's first token", cache_leftpad=cache_leftpad)
    _refuse("leave it 0, as the split follows the lengths", num_splits=num_splits or None)
    check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    if block_table is not None:
        _refuse("select rows of block_table instead", cache_batch_idx=cache_batch_idx)
    elif cache_batch_idx is not None:
        block_table = cache_batch_idx[:, None]  # each row of the cache is one page
    else:
        k_cache, v_cache = k_cache[: len(q)], v_cache[: len(q)]
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("k and v need cache_seqlens, which says where to write them")
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])

    options = _score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"k": k, "v": v, "page_table": block_table, "return_lse": return_softmax_lse}
    result = ck.flash_attention_kvcache(q, k_cache, v_cache, cache_seqlens, **options)
    return _with_lse(result) if return_softmax_lse else result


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


def _score_options(
    scale: float | None, causal: bool, window: Window, softcap: float, slopes: Tensor | None
) -> dict[str, Any]:
    if len(window) != 2:
        raise ValueError(f"window_size is {window}; it must be (left, right), with -1 for open")
    sides = tuple(None if side < 0 else side for side in window)
    return {
        "scale": scale,
        "causal": bool(causal),
        "window": None if sides == (None, None) else sides,
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": slopes,
    }


def _training_options(dropout_p: float, deterministic: bool, return_probs: bool) -> dict[str, Any]:
    if return_probs and dropout_p:
        raise ValueError("return_attn_probs needs a dropout_p of 0: no weight is ever stored")
    return {"dropout_p": dropout_p, "deterministic": deterministic, "return_lse": return_probs}


def _with_lse(result: Any) -> tuple[Tensor, Tensor]:
    """FlashAttention-2 marks a query that sees no key by an LSE of +inf."""
    out, lse = result
    return out, lse.masked_fill(lse.isneginf(), torch.inf)


def _unbind(name: str, packed: Tensor, ndim: int) -> tuple[Tensor, ...]:
    check_tensors(**{name: packed})
    count = len(name)  # one letter for each part
    if packed.ndim != ndim or packed.shape[-3] != count:
        leading = "batch, seq" if ndim == 5 else "tokens"
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}; it must be ({leading}, {count}, heads, dim)"
        )
    return packed.unbind(-3)


def _refuse(advice: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is not supported here; {advice}")
