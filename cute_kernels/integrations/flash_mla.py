"""FlashMLA's decoding and sparse prefill, in its positional order.

`tile_scheduler_metadata` and `num_splits` are not read: the kernels plan their own work.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.attention.kernels.config import (
    MAX_DIM,
    MAX_LATENT_DIM,
    RECORD_BYTES,
    RECORD_CODES,
)
from cute_kernels.attention.kvcache_checks import check_shapes
from cute_kernels.attention.max_logits import sparse_with_max_logits
from cute_kernels.attention.options import check_kind
from cute_kernels.integrations.cached import INDICES, check_indices
from cute_kernels.integrations.conventions import refuse, with_fa2_lse
from cute_kernels.integrations.no_backward import forward_only
from cute_kernels.runtime.checks import check_destination, check_operands, check_tensors
from cute_kernels.runtime.dispatch import autocast
from cute_kernels.runtime.torch_internals import is_any_autocast_enabled

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_BYTES = torch.float8_e4m3fn, torch.int8, torch.uint8
_SINKS = torch.float32, torch.bfloat16, torch.float16
_METADATA_COLUMNS = 8  # of the buffers that servers copy it into


class FlashMLASchedMeta:
    """Holds nothing, so one serves calls of any shapes and lengths."""


class _Selection(NamedTuple):
    """A cache, the slots that each query names in it, and how many of those count."""

    cache: Tensor
    slots: Tensor
    counts: Tensor | None


def get_mla_metadata(
    cache_seqlens: Tensor | None = None, *hints: Any, **named_hints: Any
) -> tuple[FlashMLASchedMeta, None] | tuple[Tensor, Tensor]:
    """Placeholders for `tile_scheduler_metadata` and `num_splits`.

    Code that passes the lengths may be older than `FlashMLASchedMeta`, so it gets tensors.
    """
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    check_tensors(cache_seqlens=cache_seqlens)
    metadata = cache_seqlens.new_empty((0, _METADATA_COLUMNS), dtype=torch.int32)
    return metadata, metadata.new_zeros(cache_seqlens.numel() + 1)


@forward_only
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor | None = None,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from (batch, q_len, heads, dim) to pages whose leading columns are also the values.

    `indices` names slots of the whole cache, `page * page_size + offset`, so `block_table` and
    `cache_seqlens` are then not read. Gives the output, and a (batch, heads, q_len) LSE that is
    without the sink, and +inf for a query that sees no key.
    """
    check_tensors(q=q, k_cache=k_cache)
    q = _checked_for_records(q, head_dim_v) if is_fp8_kvcache else q
    k_cache = _checked_cache("k_cache", k_cache, q, head_dim_v, is_fp8_kvcache)
    _check_sink_and_out(q, attn_sink, out, head_dim_v, (q if is_fp8_kvcache else k_cache).dtype)
    extra: Any = {
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "extra_topk_length": extra_topk_length,
    }
    if indices is None:
        refuse("it needs indices", topk_length=topk_length, extra_k_cache=extra_k_cache, **extra)
        _check_pages(q, block_table, cache_seqlens)
        options: Any = {"page_table": block_table, "causal": bool(causal), "out": out}
        result, lse = _attend(q, k_cache, head_dim_v, cache_seqlens, softmax_scale, **options)
    else:
        refuse("with indices it must be False", causal=bool(causal))
        _check_slots(q, q.shape[:2], indices=indices, topk_length=topk_length)
        parts = [_Selection(k_cache, indices, topk_length)]
        if extra_k_cache is None:
            refuse("it needs extra_k_cache", **extra)
        else:
            cache = _checked_cache("extra_k_cache", extra_k_cache, q, head_dim_v, is_fp8_kvcache)
            check_kind("extra_k_cache", cache, q, (k_cache.dtype,))
            _check_slots(q, q.shape[:2], **extra)
            parts.append(_Selection(cache, *extra.values()))
        result, lse = _attend_to_selections(q, parts, head_dim_v, softmax_scale, out)
    _apply_sink(result, lse.mT, attn_sink)
    result, lse = with_fa2_lse((result.contiguous() if out is None else out, lse))
    return result, lse.contiguous()


@forward_only
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends from (tokens, heads, dim) to the rows of (keys, 1, dim) that (tokens, 1, n) names.

    Gives the output, then the largest scaled score and the natural LSE, both (tokens, heads) and
    without the sink. For a query that sees no key they are 0, -inf and +inf.
    """
    check_tensors(q=q, kv=kv)
    q, kv = autocast(q), autocast(kv)
    check_operands(q=q, kv=kv)
    if q.ndim != 3 or kv.shape[1:] != (1, q.shape[2]) or q.shape[2] > MAX_LATENT_DIM:
        raise ValueError(
            f"q has shape {tuple(q.shape)} and kv {tuple(kv.shape)}; they must be (tokens, heads, "
            f"dim) and (keys, 1, dim), with a dim of at most {MAX_LATENT_DIM}"
        )
    _check_value_dim("d_v", d_v, q)
    _check_sink_and_out(q, attn_sink, out, d_v, q.dtype)
    _check_slots(q, (q.shape[0], 1), indices=indices, topk_length=topk_length)
    named, keys = _counted(indices, topk_length).transpose(0, 1), kv[None]
    results = sparse_with_max_logits(q[None], keys, keys[..., :d_v], named, sm_scale)
    result, lse, max_logits = results[0][0], results[1][0].T, results[2][0].T
    _apply_sink(result, lse, attn_sink)
    result, lse = with_fa2_lse((result.contiguous() if out is None else out.copy_(result), lse))
    return result, max_logits.contiguous(), lse.contiguous()


def _attend(
    q: Tensor, cache: Tensor, v_dim: int, lengths: Any, scale: float | None, **options: Any
) -> tuple[Tensor, Tensor]:
    values = cache[..., :v_dim]
    return ck.flash_attention_kvcache(
        q, cache, values, lengths, scale=scale, return_lse=True, **options
    )


def _attend_to_selections(
    q: Tensor, parts: list[_Selection], v_dim: int, scale: float | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A slot means the same to every query, so all count as one sequence with the whole cache."""
    rows, tokens = q.shape[:2], q.flatten(0, 1)[None]
    direct = None
    if out is not None and len(parts) == 1 and _has_even_tokens(out):
        direct = out.flatten(0, 1)[None]
    outs, lses = [], []
    for cache, slots, counts in parts:
        pages, page_size = cache.shape[:2]
        options: Any = {"indices": _counted(slots, counts).flatten(0, 1)[None], "out": direct}
        if _has_even_tokens(cache):
            cache = cache.flatten(0, 1)[None]
        else:
            options["page_table"] = torch.arange(pages, dtype=torch.int32, device=q.device)[None]
        result, lse = _attend(tokens, cache, v_dim, pages * page_size, scale, **options)
        outs.append(result)
        lses.append(lse)
    if len(parts) > 1:
        result, lse = ck.merge_attention(outs, lses)
    result = result[0].unflatten(0, rows)
    if out is not None:
        result = out.copy_(result) if direct is None else out
    return result, lse[0].unflatten(1, rows).transpose(0, 1)


def _has_even_tokens(x: Tensor) -> bool:
    """Whether the first two dimensions flatten into a view."""
    return x.shape[0] <= 1 or x.shape[1] <= 1 or x.stride(0) == x.shape[1] * x.stride(1)


def _counted(slots: Tensor, counts: Tensor | None) -> Tensor:
    if counts is None:
        return slots
    places = torch.arange(slots.shape[2], dtype=counts.dtype, device=slots.device)
    return slots.masked_fill(places >= counts[:, None, None], -1)


def _apply_sink(out: Tensor, lse: Tensor, sink: Tensor | None) -> None:
    """In place. Our `sinks` would count in the LSE, and may not be +inf."""
    if sink is not None:
        share = torch.sigmoid(lse - sink).masked_fill(lse.isneginf(), 0)
        out.mul_(share[..., None])


def _checked_for_records(q: Tensor, v_dim: int) -> Tensor:
    q = autocast(q)
    check_operands(q=q)
    if q.dtype == torch.float16:  # which the kernels would take the records' last elements for
        raise TypeError(
            "q is torch.float16, or is cast to it by autocast; with is_fp8_kvcache it must be "
            "torch.bfloat16, like the cache's rotary part"
        )
    if v_dim != RECORD_CODES:
        raise ValueError(f"head_dim_v is {v_dim!r}; with is_fp8_kvcache it must be {RECORD_CODES}")
    return q


def _checked_cache(name: str, cache: Tensor, q: Tensor, v_dim: int, is_fp8: bool) -> Tensor:
    """As `flash_attention_kvcache` takes it."""
    check_tensors(**{name: cache})
    if cache.ndim != 4 or q.ndim != 4:
        raise ValueError(
            f"q has shape {tuple(q.shape)} and {name} {tuple(cache.shape)}; they must be "
            "(batch, q_len, heads, dim) and (pages, page_size, kv_heads, dim)"
        )
    if is_fp8:
        check_kind(name, cache, q, _BYTES, ", since is_fp8_kvcache is set")
        if (q.shape[3], cache.shape[3]) != (MAX_LATENT_DIM, RECORD_BYTES):
            raise ValueError(
                f"{name} has {cache.shape[3]} bytes a token for a head dim of {q.shape[3]}, a "
                f"layout that is not supported here; is_fp8_kvcache takes {RECORD_BYTES} bytes for "
                f"a head dim of {MAX_LATENT_DIM}, and any other cache must be dequantized"
            )
        cache = cache if cache.dtype == torch.uint8 else cache.view(torch.uint8)
    elif cache.itemsize == 1:
        raise TypeError(f"{name} is {cache.dtype}; an 8-bit cache needs is_fp8_kvcache=True")
    elif not is_any_autocast_enabled():  # which casts `q` to the cache's dtype
        check_operands(**{"q": q, name: cache})
    _check_value_dim("head_dim_v", v_dim, q)
    check_shapes(q, cache, cache[..., :v_dim])
    return cache


def _check_value_dim(name: str, v_dim: Any, q: Tensor) -> None:
    if not isinstance(v_dim, (int, torch.SymInt)):
        raise TypeError(f"{name} is {v_dim!r}; it must be an integer")
    if not 0 <= v_dim <= (most := min(q.shape[-1], MAX_DIM)):
        raise ValueError(f"{name} is {v_dim}; for this q it must be from 0 to {most}")


def _check_sink_and_out(
    q: Tensor, sink: Tensor | None, out: Tensor | None, v_dim: int, dtype: torch.dtype
) -> None:
    if sink is not None:
        check_kind("attn_sink", sink, q, _SINKS)
        if sink.shape != (q.shape[-2],):
            raise ValueError(
                f"attn_sink has shape {tuple(sink.shape)}; it must be (heads,) = ({q.shape[-2]},)"
            )
    if out is not None:
        check_tensors(out=out)
        check_destination(out, q, (*q.shape[:-1], v_dim), dtype)


def _check_pages(q: Tensor, table: Any, lengths: Any) -> None:
    if table is None or lengths is None:
        missing = "block_table" if table is None else "cache_seqlens"
        raise ValueError(f"{missing} is None; only a call with indices can go without it")
    check_indices("cache_seqlens", lengths, q, q.shape[0])
    check_kind("block_table", table, q, INDICES)
    if table.ndim != 2 or table.shape[0] != q.shape[0]:
        raise ValueError(
            f"block_table has shape {tuple(table.shape)}; it must be ({q.shape[0]}, max_pages)"
        )


def _check_slots(q: Tensor, rows: tuple[int, ...], **named: Any) -> None:
    """`named` has the slots, then their counts."""
    (name, slots), (counts_name, counts) = named.items()
    check_kind(name, slots, q, INDICES)
    if slots.shape[:-1] != rows:
        raise ValueError(
            f"{name} has shape {tuple(slots.shape)}; it must be ({rows[0]}, {rows[1]}, n)"
        )
    if counts is not None:
        check_indices(counts_name, counts, q, rows[0])
