"""The public `flash_attention_kvcache`."""

from typing import Any, Literal, SupportsFloat, SupportsIndex, overload

import torch
from torch import Tensor

from cute_kernels.attention.api import _options
from cute_kernels.attention.arguments import Given, to_extras
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kvcache import ops, plan
from cute_kernels.attention.kvcache.validation import Operands, check_shapes, validate
from cute_kernels.reference.attention import Causal, Sides
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import (
    autocast,
    is_observed,
    is_plain,
    refuse_gradients,
    refuse_onnx,
)

_NAMES = (*Operands._fields, "cache_seqlens", *Cache._fields[1:], "alibi_slopes", "sinks")


@overload
def flash_attention_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | SupportsIndex,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> Tensor: ...


@overload
def flash_attention_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | SupportsIndex,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...


def flash_attention_kvcache(  # type: ignore[misc]  # the overloads do not spell out the options
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | SupportsIndex,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_zero: Tensor | None = None,
    v_zero: Tensor | None = None,
    causal: Causal = True,
    scale: SupportsFloat | None = None,
    window: Sides | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v`, if given, after each sequence's cached tokens, then attends to them all.

    Lengths and page indices are read on the device alone, so one CUDA graph serves every step.
    There is no gradient.

    Args:
        q: (batch, q_len, heads, dim), fp16 or bf16.
        k_cache, v_cache: (batch, capacity, kv_heads, dim), or with `page_table`
            (pages, page_size, kv_heads, dim). Both are in `q`'s dtype, int8 or fp8, and `v_cache`
            may have its own dim. What lies past a length may be NaN.
        cache_seqlens: (batch,) int32 on `q`'s device, or one integer for all: the tokens that are
            cached before the call. It is clamped to the capacity, and not modified.
        k, v: (batch, new tokens, kv_heads, dim) in `q`'s dtype. A token is dropped if it lies past
            the capacity, or in a page whose index is out of range.
        page_table: (batch, max_pages) int32. A page whose index is out of range reads as zeros.
        k_scale, v_scale: fp32, broadcastable to the cache's shape with a dim of 1. An 8-bit cache
            stands for `scale * (values - zero)`; only fp8 may go without. A scale of exactly that
            shape, not expanded, is computed for each new token. Any other is only read.
        k_zero, v_zero: int8, likewise, for an int8 cache. They are computed if their scale is.
        causal, scale, window, alibi_slopes, softcap, sinks, return_lse: as `flash_attention` has
            them, for each sequence with its own length after the append.

    Returns:
        (batch, q_len, heads, v_dim), in `q`'s dimension order in memory. A query that sees no key
        gives 0, and an LSE of -inf.
    """
    options = _options(causal, scale, window, False)
    if not (isinstance(q, Tensor) and isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor)):
        check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    lengths = cache_seqlens if isinstance(cache_seqlens, Tensor) else _filled(q, cache_seqlens)
    operands = Operands(q, k_cache, v_cache, k, v)
    cache = Cache(lengths, page_table, k_scale, v_scale, k_zero, v_zero)
    arguments = *operands, *cache, alibi_slopes, sinks
    tensors = tuple([x for x in arguments if x is not None])
    observed = False
    if not is_plain(*tensors):  # as is the case if one of them is no tensor
        named = {name: x for name, x in zip(_NAMES, arguments, strict=True) if x is not None}
        check_tensors(**named)
        refuse_gradients("flash_attention_kvcache", **named)
        operands, observed = _autocast(operands), is_observed(tensors)
    if not (alibi_slopes is None and softcap is None and sinks is None):
        check_shapes(q, k_cache, v_cache)
        given = Given(alibi_slopes=alibi_slopes, softcap=softcap, sinks=sinks)
        options = options._replace(extras=to_extras(operands.q, k_cache, given))
    if observed:
        refuse_onnx("flash_attention_kvcache", "pass the cache to flash_attention, with kv_valid")
        validate(operands, cache)
        out, lse = ops.attend(operands, cache, options)
    else:
        out, lse = plan.run(operands, cache, options, return_lse)
    return (out, lse) if return_lse else out


def _filled(q: Tensor, length: Any) -> Tensor:
    if not isinstance(length, (int, torch.SymInt)):
        number = length.item() if getattr(length, "ndim", None) == 0 else None  # from NumPy
        if not isinstance(number, (int, torch.SymInt)):
            raise TypeError(f"cache_seqlens is {length!r}; it must be a tensor or an integer")
        length = number
    return q.new_full(q.shape[:1], min(max(length, 0), plan.MAX_INDEX), dtype=torch.int32)


def _autocast(operands: Operands) -> Operands:
    """The caches cannot be cast. So unless they are quantized, the rest takes their dtype."""
    q, k_cache, v_cache, k, v = operands
    if not ((q.is_cuda or q.is_cpu) and torch.is_autocast_enabled(q.device.type)):
        return operands

    def cast(x: Any) -> Any:
        if x is None or not x.is_floating_point() or x.dtype == torch.float64:
            return x
        is_float = k_cache.is_floating_point() and k_cache.itemsize > 1
        return x.to(k_cache.dtype) if is_float else autocast(x)

    return Operands(cast(q), k_cache, v_cache, cast(k), cast(v))
