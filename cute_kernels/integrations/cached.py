"""FlashAttention's call on a cache, in versions 2 and 3, as `flash_attention_kvcache`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.attention.kvcache_checks import (
    Operands,
    batch_of,
    check_packed,
    check_rotary,
    check_shapes,
)
from cute_kernels.attention.options import check_kind
from cute_kernels.integrations import paging
from cute_kernels.integrations.conventions import sequence_of_tokens
from cute_kernels.reference.kvcache import capacity_of
from cute_kernels.reference.rotary import rotate
from cute_kernels.runtime.checks import check_tensors

INDICES = torch.int32, torch.int64


class Rotary(NamedTuple):
    cos: Any = None
    sin: Any = None
    interleaved: bool = False
    starts: Tensor | None = None  # each sequence's first position, if not its cached length


NO_ROTARY = Rotary()


def checked_batch(q: Tensor, k_cache: Tensor, v_cache: Tensor, offsets: Tensor | None) -> int:
    """The number of sequences, once the shapes are known to be valid."""
    check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    if offsets is not None:
        check_packed(Operands(q, k_cache, v_cache, None, None), offsets, None)
    check_shapes(q if offsets is None else q[None], k_cache, v_cache)
    return batch_of(q, offsets)


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | int | None,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary: Rotary = NO_ROTARY,
    page_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    **options: Any,
) -> Any:
    """`options` are those of `flash_attention_kvcache`, except that scales apply only to reads."""
    options["cu_seqlens_q"] = cu_seqlens_q
    rotates = rotary.cos is not None or rotary.sin is not None
    is_ours = page_table is not None and cache_batch_idx is None and cache_leftpad is None
    if is_ours and cache_seqlens is not None and k is None and v is None and not rotates:
        return ck.flash_attention_kvcache(
            q, k_cache, v_cache, cache_seqlens, page_table=page_table, **options
        )

    batch = checked_batch(q, k_cache, v_cache, cu_seqlens_q)
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("k and v need cache_seqlens, which says where to write them")
        cache_seqlens = capacity_of(k_cache, page_table)
    cache = paging.Paged(k_cache, v_cache, cache_seqlens, page_table)
    cache = paging.addressed(cache, batch, cache_batch_idx, cache_leftpad)
    if k is None or v is None:
        if rotates:
            raise ValueError("rotary_cos and rotary_sin need k and v to append")
        return _call(q, cache, k=k, v=v, **options)

    _check_new(q, k, v, batch, cu_seqlens_k_new)
    # Our call packs new tokens as it does the queries, and divides them by its scales.
    is_one_call = cu_seqlens_k_new is cu_seqlens_q and "k_scale" not in options
    if rotates:
        check_rotary(rotary.cos, rotary.sin, q)
        has_diagonal = bool(options["causal"] or options["window"])
        # Ours has the queries at the last places of the cache, and knows of no padding.
        is_in_step = q.shape[:-2] == k.shape[:-2] and (has_diagonal or q.shape[1:-2] == (1,))
        if is_one_call and is_in_step and cache_leftpad is None and rotary.starts is None:
            options |= {"rotary_cos": rotary.cos, "rotary_sin": rotary.sin}
            options["rotary_interleaved"] = rotary.interleaved
        else:
            starts = _rotary_starts(q, batch, rotary.starts, cache_seqlens)
            q = _rotated(q, cu_seqlens_q, rotary, starts, step=int(has_diagonal))
            k = _rotated(k, cu_seqlens_k_new, rotary, starts, step=1)
    if is_one_call:
        return _call(q, cache, k=k, v=v, **options)
    no_heads = k[..., :0, :]
    _call(no_heads, cache, k=k, v=v, cu_seqlens_q=cu_seqlens_k_new)
    added = k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff()
    return _call(q, cache._replace(lengths=cache.lengths + added), **options)


def _call(q: Tensor, cache: paging.Paged, **options: Any) -> Any:
    return ck.flash_attention_kvcache(q, *cache[:3], page_table=cache.page_table, **options)


def _check_new(q: Tensor, k: Tensor, v: Tensor, batch: int, offsets: Tensor | None) -> None:
    check_tensors(k=k, v=v)
    if offsets is not None:
        check_indices("cu_seqlens_k_new", offsets, q, batch + 1)
    fits = k.ndim == 4 and k.shape[0] == batch if offsets is None else k.ndim == 3
    if not fits or k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"k has shape {tuple(k.shape)}; it must be ({batch}, tokens, heads, {q.shape[-1]}), "
            "or with cu_seqlens_k_new (tokens, heads, dim)"
        )


def check_indices(name: str, indices: Tensor, q: Tensor, count: int) -> None:
    check_kind(name, indices, q, INDICES)
    if indices.shape != (count,):
        raise ValueError(f"{name} has shape {tuple(indices.shape)}; it must be ({count},)")


def _rotary_starts(q: Tensor, batch: int, own: Tensor | None, lengths: Tensor | int) -> Tensor:
    name, starts = ("cache_seqlens", lengths) if own is None else ("rotary_seqlens", own)
    if not isinstance(starts, Tensor):
        return q.new_full((batch,), starts, dtype=torch.int32)
    check_indices(name, starts, q, batch)
    return starts


def _rotated(
    x: Tensor, offsets: Tensor | None, rotary: Rotary, starts: Tensor, step: int
) -> Tensor:
    """With a `step` of 0, all tokens of a sequence stand at its start."""
    if starts.shape[0] == 0:
        return x
    places = torch.arange(x.shape[-3], device=x.device)
    if offsets is None:
        positions = starts[:, None] + step * places
    else:
        sequence = sequence_of_tokens(offsets, x.shape[0])
        positions = starts[sequence] + step * (places - offsets[sequence])
    return rotate(x, rotary.cos, rotary.sin, positions, rotary.interleaved)
