"""FlashAttention-3's fp8 tensors, which stand for their values times a (batch, kv_heads) descale.

As there, a descale says nothing about a 16-bit tensor. Servers pass them whatever the dtype.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.attention.options import check_broadcast, check_kind, with_rank
from cute_kernels.integrations import cached
from cute_kernels.integrations.conventions import sequence_of_tokens
from cute_kernels.reference.quantize import SMALLEST_SCALE
from cute_kernels.runtime.invariance import MODE, refuse

FP8 = torch.float8_e4m3fn, torch.float8_e5m2


class Descales(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None


def dequantized(
    operands: tuple[Tensor, Tensor, Tensor],
    given: Descales,
    offsets: tuple[Tensor | None, Tensor | None] = (None, None),
    out: Tensor | None = None,
) -> Sequence[Tensor]:
    """q, k and v, with a 16-bit copy for each that is fp8. `offsets` are those of q and k."""
    if not any(_is_fp8(x) for x in operands):
        return operands
    (q, k, v), (q_offsets, k_offsets) = operands, offsets
    as_caches = (k, v) if k_offsets is None else (k[None], v[None])
    descales = _checked(operands, given, cached.checked_batch(q, *as_caches, q_offsets))
    dtype, results = _result_dtype(q, out), []
    for x, descale, starts in zip(operands, descales, (*offsets, k_offsets), strict=True):
        x = x.to(dtype) if _is_fp8(x) else x
        results.append(x if descale is None else _times(x, descale, starts))
    return results


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | int | None,
    given: Descales,
    **options: Any,
) -> Any:
    """`cached.attend`, which reads an fp8 cache in place."""
    if not _is_fp8(k_cache):
        return cached.attend(q, k_cache, v_cache, cache_seqlens, **options)
    offsets = options["cu_seqlens_q"]
    batch = cached.checked_batch(q, k_cache, v_cache, offsets)
    q_descale, k_scale, v_scale = _checked((q, k_cache, v_cache), given, batch)
    dtype = _result_dtype(q, options["out"])
    q = q.to(dtype)  # which holds every fp8 value
    for name in "k", "v":
        if options.get(name) is not None:
            check_kind(name, options[name], q, (k_cache.dtype,), ", as the cache is")
            options[name] = options[name].to(dtype)
    if q_descale is not None:
        k_scale = q_descale if k_scale is None else q_descale * k_scale

    v_ratio = None
    if any(options.get(x) is not None for x in ("page_table", "cache_batch_idx", "cache_leftpad")):
        (k_scale, k_ratio), (v_scale, v_ratio) = _for_all_pages(k_scale), _for_all_pages(v_scale)
        has_ratios = k_ratio is not None or v_ratio is not None
        if has_ratios and (MODE.is_on or options.get("batch_invariant")):
            refuse("a descale for each sequence", "pages are shared; expand one row of them")
        q = q if k_ratio is None else _times(q, k_ratio, offsets)
    if k_scale is not None or v_scale is not None:
        for name, scale in ("k_scale", k_scale), ("v_scale", v_scale):
            options[name] = None if scale is None else scale[:, None, :, None]
    result = cached.attend(q, k_cache, v_cache, cache_seqlens, **options)
    if v_ratio is not None:
        out = result[0] if options["return_lse"] else result
        out.copy_(_times(out, v_ratio, offsets))
    return result


def _is_fp8(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in FP8


def _result_dtype(q: Tensor, out: Tensor | None) -> torch.dtype:
    if not _is_fp8(q):
        return q.dtype
    return torch.float16 if getattr(out, "dtype", None) == torch.float16 else torch.bfloat16


def _checked(operands: tuple[Tensor, Tensor, Tensor], given: Descales, batch: int) -> Descales:
    """Those that apply, with two dimensions. One that is expanded over the batch has one row."""
    found: list[Tensor | None] = []
    for side, x, descale in zip("qkv", operands, given, strict=True):
        if descale is None or not _is_fp8(x) or batch == 0:
            found.append(None)
            continue
        name, full = f"{side}_descale", (batch, operands[1].shape[-2])
        check_kind(name, descale, operands[0], (torch.float32,))
        check_broadcast(name, descale.shape, "(batch, kv_heads)", full)
        descale = with_rank(descale, 2)
        found.append(descale[:1] if descale.stride(0) == 0 else descale)
    return Descales(*found)


def _for_all_pages(scale: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Sequences may share pages. So these get the largest scale, and each sequence its ratio."""
    if scale is None or scale.shape[0] == 1:
        return scale, None
    largest = scale.abs().amax(0, keepdim=True).clamp(min=SMALLEST_SCALE)
    return largest, scale / largest


def _times(x: Tensor, factors: Tensor, offsets: Tensor | None) -> Tensor:
    """`factors` broadcast to (batch, kv_heads), and `x` may have a multiple of those heads."""
    if offsets is None:
        factors = factors[:, None]
    elif factors.shape[0] > 1:
        factors = factors[sequence_of_tokens(offsets, x.shape[0])]
    groups = x.unflatten(-2, (factors.shape[-1], x.shape[-2] // factors.shape[-1]))
    return (groups * factors[..., None, None]).flatten(-3, -2).to(x.dtype)
