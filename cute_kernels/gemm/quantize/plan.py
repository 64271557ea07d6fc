"""From a valid `quantize` call to its launches."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.gemm.blocks.quantize.config import ALONE, APPLY, MAX_SIZE, MEASURE, QuantizeKernel
from cute_kernels.gemm.quantize.tiling import Block, result_layouts, tiling
from cute_kernels.runtime import compiler
from cute_kernels.runtime.plans import PLANS, dtype_name, gpu_for, remember, signature
from cute_kernels.runtime.staging import has_usable_pointer, layout_of

Results = list[Tensor]  # the values, the scale and, unless symmetric, the zero point
Write = Callable[..., None]  # (x, *results)


def run(x: Tensor, dtype: torch.dtype, block: Block, symmetric: bool) -> Results:
    key = "quantize", signature(x), dtype, *block, symmetric
    allocate, write = PLANS.get(key) or remember(
        key, (_allocator(x, dtype, block, symmetric), _writer(x, dtype, block, symmetric))
    )
    results = allocate(x)
    write(x, *results)
    return results


def new_results(x: Tensor, dtype: torch.dtype, block: Block, symmetric: bool) -> Results:
    return _allocator(x, dtype, block, symmetric)(x)


def _allocator(
    x: Tensor, dtype: torch.dtype, block: Block, symmetric: bool
) -> Callable[[Tensor], Results]:
    values, scale = result_layouts(layout_of(x), block)
    kinds = [(values, dtype), (scale, torch.float32)] + [(scale, torch.int8)] * (not symmetric)
    return lambda x: [x.new_empty_strided(*layout, dtype=kind) for layout, kind in kinds]


def _writer(x: Tensor, dtype: torch.dtype, block: Block, symmetric: bool) -> Write:
    gpu = gpu_for(x.device)
    if gpu is None or x.numel() == 0:
        define = partial(reference.quantize, dtype=dtype, block=block, symmetric=symmetric)
        return lambda x, *results: _copy(results, define(x))
    if max(x.shape) > MAX_SIZE:
        raise ValueError(f"x has shape {tuple(x.shape)}; no size may exceed {MAX_SIZE}")
    views = tiling(layout_of(x), block)
    if views is None or x.is_neg():
        again = partial(run, dtype=dtype, block=block, symmetric=symmetric)
        return lambda x, *results: _copy(results, again(x.resolve_neg().contiguous()))

    vectors = has_usable_pointer(x) and views.has_vectors(x.itemsize)
    names = dtype_name(x.dtype), dtype_name(dtype)
    instructions = gpu.fp8_cores and dtype != torch.int8
    config = QuantizeKernel(*names, symmetric, views.tile, views.pieces, vectors, instructions)
    kernel = compiler.load(config, gpu.target)

    def write(x: Tensor, values: Tensor, scale: Tensor, zero: Tensor | None = None) -> None:
        x, values = x.detach().as_strided(*views.x), values.as_strided(*views.values)
        scales = scale.as_strided(*views.scale)
        zeros = None if zero is None else zero.as_strided(*views.scale)
        tensors = x, values.view(torch.uint8), scales, zeros
        if views.alone:
            return kernel(*tensors, scales, views.group_threads, ALONE)
        bounds = scale.new_zeros(config.bounds * scale.numel()).as_strided(*views.scale)
        for step in MEASURE, APPLY:
            kernel(*tensors, bounds, views.group_threads, step)

    return write


def _copy(results: Sequence[Tensor], sources: Sequence[Tensor | None]) -> None:
    for result, source in zip(results, filter(torch.is_tensor, sources), strict=True):
        result.copy_(source)
