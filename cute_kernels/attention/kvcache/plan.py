"""From a `flash_attention_kvcache` call to its launches: first append, then attend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from cute_kernels import reference
from cute_kernels.attention.arguments import with_rank
from cute_kernels.attention.decode import launch as decode
from cute_kernels.attention.kernels.config import AppendKernel, threads_for
from cute_kernels.attention.kernels.decode.config import OPTIONS, Cache
from cute_kernels.attention.kernels.params import Extras
from cute_kernels.attention.kvcache.validation import (
    Operands,
    check_writable,
    validate,
    written_factors,
)
from cute_kernels.attention.options import MASKS, Options, extras_key
from cute_kernels.attention.plan import default_scale, result_layouts
from cute_kernels.attention.repack import has_aligned_rows, kernel_extras, widened
from cute_kernels.gemm.blocks.quantize.config import PIECE
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.reference.kvcache import capacity_of
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, Layout
from cute_kernels.runtime.plans import PLANS, dtype_name, remember, signature

MAX_INDEX = 2**31 - 1
_CAUSAL: dict[str, Any] = {mask: causal for causal, mask in MASKS.items()}

Write = Callable[[Operands, Cache, Tensor, Tensor, Options], None]  # the tensors are out and lse


@dataclass(frozen=True, slots=True)
class Plan:
    out: Layout
    lse: Layout
    no_lse: Tensor  # empty: tells the kernel to write none
    write: Write


def run(
    operands: Operands, cache: Cache, options: Options, return_lse: bool
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, which is empty unless asked for."""
    mask, scale, _, left, right, extras = options
    tensors = [x if x is None else signature(x) for x in operands + cache]
    key = ("kvcache", *tensors, mask, left, right, extras and extras_key(extras))
    plan: Plan = PLANS.get(key) or remember(key, _make_plan(operands, cache, options))
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    out = operands.q.new_empty_strided(*plan.out)
    lse = plan.no_lse.new_empty_strided(*plan.lse) if return_lse else plan.no_lse
    plan.write(operands, cache, out, lse, options)
    return out, lse


def _make_plan(operands: Operands, cache: Cache, options: Options) -> Plan:
    validate(operands, cache)
    q, named = operands.q, operands._asdict() | cache._asdict()
    if operands.k is not None:
        for name in "k_cache", "v_cache", *written_factors(operands, cache):
            check_writable(name, named[name])
    if q.is_meta:
        write: Write = _write_nothing_seen
    elif gpu := plans.gpu_for(q.device):
        write = _prepare_kernels(gpu, operands, cache, options)
    else:
        write = _write_reference
    no_lse = q.new_empty((0, 0, 0), dtype=torch.float32)
    return Plan(*result_layouts(q, operands.v_cache), no_lse, write)


def _prepare_kernels(gpu: Gpu, operands: Operands, given: Cache, options: Options) -> Write:
    cache, k = _converted(given), operands.k
    converts = any(x is not y for x, y in zip(given, cache, strict=True))
    capacity = capacity_of(operands.k_cache, cache.page_table)
    added = 0 if k is None else min(k.shape[1], capacity)
    append = None
    attend: Write = _write_nothing_seen
    if k is not None and added and 0 not in operands.k_cache.shape[:3] + k.shape[:1]:
        append = _prepare_append(gpu, operands, cache, written_factors(operands, given))
    if capacity and 0 not in operands.q.shape[:3]:
        attend = _prepare_attend(gpu, operands, cache, added, options)
    if not (converts or append):
        return attend

    def write(operands: Operands, cache: Cache, out: Tensor, lse: Tensor, options: Options) -> None:
        if converts:
            cache = _converted(cache)
        if append:
            append(operands, cache)
        attend(operands, cache, out, lse, options)

    return write


def _converted(cache: Cache) -> Cache:
    indices = [x if x is None else _as_int32(x.resolve_neg()) for x in cache[:2]]
    return Cache(*indices, *[x if x is None else with_rank(x.resolve_neg(), 4) for x in cache[2:]])


def _as_int32(indices: Tensor) -> Tensor:
    """An index that is out of range stays so."""
    return indices if indices.dtype == torch.int32 else indices.clamp(-1, MAX_INDEX).int()


def _prepare_append(
    gpu: Gpu, operands: Operands, cache: Cache, written: tuple[str, ...]
) -> Callable[[Operands, Cache], None]:
    q, k_cache, v_cache, *_ = operands
    tensors = [x for x in operands[1:] if x is not None]
    config = AppendKernel(
        dtype_name(q.dtype),
        dtype_name(k_cache.dtype),
        gpu.arch,
        cache.names,
        written,
        vectors=all(has_aligned_rows(x) and x.shape[3] % PIECE == 0 for x in tensors),
        fp8_instructions=gpu.fp8_cores and k_cache.dtype not in (q.dtype, torch.int8),
    )
    kernel, quantizes = compiler.load(config, gpu.target), config.quantizes
    group_threads = threads_for(max(k_cache.shape[3], v_cache.shape[3]))
    negated = any(x.is_neg() for x in tensors)

    def append(operands: Operands, cache: Cache) -> None:
        caches = operands[1:3]
        new: tuple[Any, ...] = operands[3:]
        if negated:
            new = tuple([x.resolve_neg() for x in new])
        raw = tuple([x.view(torch.uint8) for x in caches]) if quantizes else caches
        kernel(*new, raw, tuple([x for x in cache if x is not None]), group_threads)
        increment_version([*caches, *[getattr(cache, name) for name in written]])

    return append


def _prepare_attend(
    gpu: Gpu, operands: Operands, cache: Cache, added: int, options: Options
) -> Write:
    tensors, default, pageless = operands[:3], default_scale(operands.q), not len(operands.k_cache)
    if pageless:
        tensors, cache = _one_page_of_zeros(operands, cache)
    # Columns of zeros in q cancel those of the keys, whatever their zero points.
    step = ALIGNMENT // tensors[1].itemsize
    dims = [round_up(max(x.shape[3], 1), step) for x in tensors]
    q, k, v = (x.new_empty(()).expand(*x.shape[:3], dims[i]) for i, x in enumerate(tensors))
    repacked = [
        i for i, x in enumerate(tensors) if x.shape[3] != dims[i] or not has_aligned_rows(x)
    ]
    extras = kernel_extras(options.extras or Extras())
    kernel = decode.prepare(gpu, q, k, v, options.window, cache, extras)
    valueless = operands.v_cache.shape[3] == 0

    def attend(
        operands: Operands, cache: Cache, out: Tensor, lse: Tensor, options: Options
    ) -> None:
        tensors: Sequence[Tensor] = operands[:3]
        if pageless:
            tensors, cache = _one_page_of_zeros(operands, cache)
        if repacked:
            tensors = [widened(x, dims[i]) if i in repacked else x for i, x in enumerate(tensors)]
        if valueless:
            out = out.new_empty((*out.shape[:3], dims[2]))
        scale = default if options.scale is None else options.scale
        extras = options.extras and kernel_extras(options.extras)
        kernel(*tensors, out, lse, scale, cache, added, extras)

    return attend


def _one_page_of_zeros(
    operands: Operands, cache: Cache
) -> tuple[tuple[Tensor, Tensor, Tensor], Cache]:
    """Stands in for a cache without pages, where every index is out of range."""
    q = operands.q
    k, v = (q.new_zeros((1, *x.shape[1:])) for x in operands[1:3])
    return (q, k, v), Cache(cache.lengths, cache.page_table)


def _write_nothing_seen(
    operands: Operands, cache: Cache, out: Tensor, lse: Tensor, options: Options
) -> None:
    out.zero_()
    if lse.numel():
        lse.fill_(-math.inf)


def _write_reference(
    operands: Operands, cache: Cache, out: Tensor, lse: Tensor, options: Options
) -> None:
    extras, fields = options.extras or Extras(), cache._asdict()
    result, sums = reference.flash_attention_kvcache(
        cache_seqlens=fields.pop("lengths"),
        **operands._asdict(),
        **fields,
        causal=_CAUSAL[options.mask],
        scale=options.scale,
        window=(options.left, options.right),
        **{name: getattr(extras, name) for name in OPTIONS},
        return_lse=True,
    )
    out.copy_(result)
    if lse.numel():
        lse.copy_(sums)
