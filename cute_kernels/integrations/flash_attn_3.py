"""FlashAttention-3's functions, in its positional order, with the keywords of vLLM and SGLang.

`num_splits=1` makes a call batch-invariant. Other values, `pack_gqa`, `sm_margin` and
`scheduler_metadata` are hints for speed that change nothing: the kernels plan their own work.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.attention.options import check_offsets
from cute_kernels.integrations import descales
from cute_kernels.integrations.cached import Rotary, check_indices
from cute_kernels.integrations.conventions import refuse, score_options, with_fa2_lse
from cute_kernels.integrations.descales import Descales
from cute_kernels.integrations.no_backward import forward_only
from cute_kernels.runtime.checks import check_destination, check_tensors

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

Window = Sequence[int | None] | None
Result = Any  # the output, or a tuple that starts with it

_LATENT = "concatenate it with q, and the values with the keys"
_CONTEXT = "attend on each rank, and merge with cute_kernels.merge_attention"
_FUNCTIONS = "FlashAttention-4's masks and score functions are not translated"
# Each keyword's value that asks for nothing, besides None, and what to do without it.
_UNSERVED: dict[str, tuple[int | None, str]] = {
    "attention_chunk": (0, "make each chunk a sequence of its own"),
    "qv": (None, _LATENT),
    "q_v": (None, _LATENT),
    "only_qv": (False, "pass qv as q, and the values as the keys too"),
    "cp_world_size": (1, _CONTEXT),
    "cp_rank": (0, _CONTEXT),
    "cp_tot_seqused_k": (None, _CONTEXT),
    "output_scale": (None, "quantize the output with cute_kernels.quantize"),
    "dynamic_causal": (None, "make one call for the causal sequences and one for the others"),
    "score_mod": (None, _FUNCTIONS),
    "mask_mod": (None, _FUNCTIONS),
    "aux_tensors": (None, _FUNCTIONS),
    "aux_tensor_leading_dims": (None, _FUNCTIONS),
    "block_sparse_tensors": (None, _FUNCTIONS),
}

_attend_cache = forward_only(descales.attend)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **unserved: Any,
) -> Result:
    """Attention on (batch, seq, heads, dim). `return_attn_probs` gives (out, lse)."""
    _refuse(causal, qv=qv, attention_chunk=attention_chunk, **unserved)
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    options |= {"sinks": _either(s_aux=s_aux, sinks=sinks), "deterministic": deterministic}
    options["batch_invariant"] = bool(num_splits == 1)
    q, k, v = descales.dequantized((q, k, v), Descales(q_descale, k_descale, v_descale))
    return ck.flash_attention(q, k, v, return_lse=return_attn_probs, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    scheduler_metadata: Tensor | None = None,
    fa_version: int = 3,
    ver: int = 3,
    **unserved: Any,
) -> Result:
    """`flash_attn_func` on (tokens, heads, dim), whose sequences lie end to end.

    `k` and `v` may instead be a cache: (batch, capacity, heads, dim), or with a table (pages,
    page_size, heads, dim). `seqused_k` then counts all of a sequence's keys, and a backward raises.
    """
    _refuse(causal, qv=qv, attention_chunk=attention_chunk, **unserved)
    _check_versions(fa_version=fa_version, ver=ver)
    check_tensors(q=q, k=k, v=v)
    given = Descales(q_descale, k_descale, v_descale)
    table = _either(block_table=block_table, page_table=page_table)
    return_lse = return_attn_probs or return_softmax_lse
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"sinks": _either(s_aux=s_aux, sinks=sinks), "return_lse": return_lse}
    options |= {"max_seqlen_q": max_seqlen_q, "out": out}
    options["batch_invariant"] = bool(num_splits == 1 and not dropout_p)
    if table is None and k.ndim != 4:
        options |= {"dropout_p": dropout_p, "deterministic": deterministic}
        options["max_seqlen_k"] = max_seqlen_k
        offsets, used = (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k)
        result = _attend_packed((q, k, v), given, offsets, used, **options)
    else:
        refuse("on a cache it must be 0", dropout_p=dropout_p or None)
        refuse("on a cache, cu_seqlens_q must hold the used queries alone", seqused_q=seqused_q)
        if seqused_k is None and cu_seqlens_k is not None:
            check_offsets(q, cu_seqlens_q, cu_seqlens_k)
            seqused_k = cu_seqlens_k.diff()
        options |= {"page_table": table, "cu_seqlens_q": cu_seqlens_q}
        result = _attend_cache(q, k, v, seqused_k, given, **options)
    return with_fa2_lse(result) if return_lse and fa_version == 2 else result


@forward_only
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    out: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    ver: int = 3,
    **unserved: Any,
) -> Result:
    """Appends `k` and `v` to the cache and attends to it. Without lengths, the cache is full.

    `cu_seqlens_k_new` packs `k` and `v`, and says nothing without them. `return_softmax_lse` gives
    (out, lse, None, None), where FlashAttention-3 has its two workspaces.
    """
    _refuse(causal, qv=qv, attention_chunk=attention_chunk, **unserved)
    _check_versions(ver=ver)
    result = descales.attend(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        Descales(q_descale, k_descale, v_descale),
        k=k,
        v=v,
        rotary=Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
        page_table=page_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q,
        sinks=_either(s_aux=s_aux, sinks=sinks),
        out=out,
        return_lse=return_softmax_lse,
        batch_invariant=bool(num_splits == 1),
        **score_options(softmax_scale, causal, window_size, softcap, None),
    )
    return (*result, None, None) if return_softmax_lse else result


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: Any,
    **named_hints: Any,
) -> Tensor:
    """An empty int32 tensor, which a server may copy into its own buffer."""
    check_tensors(cache_seqlens=cache_seqlens)
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _attend_packed(
    operands: tuple[Tensor, Tensor, Tensor],
    given: Descales,
    offsets: tuple[Any, Any],
    used: tuple[Tensor | None, Tensor | None],
    out: Tensor | None,
    **options: Any,
) -> Result:
    check_offsets(operands[0], *offsets)
    q, k, v = descales.dequantized(operands, given, offsets, out)
    if out is not None:
        check_tensors(out=out)
        check_destination(out, q, (*q.shape[:-1], *v.shape[-1:]), q.dtype)
    if used[0] is not None or used[1] is not None:
        offsets = _around_unused(q, offsets, used)
        slopes = options["alibi_slopes"]
        if isinstance(slopes, Tensor) and slopes.ndim == 2 and slopes.shape[0] > 1:
            options["alibi_slopes"] = slopes.repeat_interleave(3, dim=0)
    result = ck.flash_attention_varlen(q, k, v, *offsets, **options)
    if out is None:
        return result
    return (out.copy_(result[0]), result[1]) if options["return_lse"] else out.copy_(result)


def _around_unused(
    q: Tensor, offsets: tuple[Tensor, Tensor], used: tuple[Tensor | None, Tensor | None]
) -> tuple[Tensor, Tensor]:
    """Each sequence as three: its used tokens, its other queries alone, its other keys alone."""
    results = []
    for side, starts, counts in zip("qk", offsets, used, strict=True):
        first, last = starts[:-1], starts[1:]
        if counts is not None:
            check_indices(f"seqused_{side}", counts, q, first.shape[0])
        cut = last if counts is None else first + counts.clamp(min=0).minimum(last - first)
        parts = first, cut, last if side == "q" else cut
        results.append(torch.cat([torch.stack(parts, 1).flatten(), starts[-1:]]))
    return results[0], results[1]


def _refuse(causal: object, **keywords: Any) -> None:
    if isinstance(causal, Tensor):
        raise TypeError("causal is a tensor; it must be one bool for all sequences")
    for name, value in keywords.items():
        if name not in _UNSERVED:
            raise TypeError(f"{name} is no keyword of this function")
        neutral, advice = _UNSERVED[name]
        if value is not None and not (isinstance(value, int) and value == neutral):
            raise ValueError(f"{name} is not supported here; {advice}")


def _check_versions(**versions: int) -> None:
    for name, version in versions.items():
        if version not in (2, 3, 4):
            raise ValueError(f"{name} is {version!r}; it must be 2, 3 or 4")


def _either(**aliases: Tensor | None) -> Tensor | None:
    first, second = aliases.values()
    if first is not None and second is not None:
        raise ValueError(f"{' and '.join(aliases)} name the same thing; pass only one")
    return second if first is None else first
