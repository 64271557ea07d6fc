"""`quantize`: 8-bit values with their scales."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.gemm.blocks.quantize.config import (
    ALONE,
    APPLY,
    LONG_ROW,
    MEASURE,
    PIECE,
    QuantizeKernel,
)
from cute_kernels.gemm.blocks.sizes import BLOCK, ceil_div
from cute_kernels.gemm.heuristics.tiling import Tiling, result_layouts, tiling
from cute_kernels.runtime import compiler
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, outline, shared, signature
from cute_kernels.runtime.staging import has_usable_pointer, layout_of

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def quantize(
    x: Tensor, dtype: torch.dtype, *, block: Sequence[int | None], symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """8-bit values and their scales, such that `x` is about `scale * (values - zero)`.

    Args:
        x: fp16, bf16 or fp32, at any strides. A vector counts as one row.
        dtype: `torch.int8`, `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        block: the rows and the columns that share a scale, each 1, 128 or None for all of them:
            `(1, None)` is per token, and `(None, None)` per matrix.
        symmetric: if False, which is for int8, a block's range is fitted with a zero point.

    Returns:
        values: shaped like `x`, with its dimensions in the same order in memory.
        scale: fp32, of x's rank, with an element for each block. It is not finite where the block
            holds a NaN or an infinity.
        zero: int8 and shaped like `scale`, or None if `symmetric`.
    """
    check_tensors(x=x)
    _check_input(x)
    _check_dtype(dtype, symmetric)
    rows, columns = _check_block(block)
    values, scale, *zero = op(x, dtype, rows, columns, symmetric)
    return values, scale, zero[0] if zero else None


def _check_input(x: Tensor) -> None:
    if x.dtype not in _FLOATS:
        raise TypeError(f"x is {x.dtype}; it must be one of {_FLOATS}")
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"x is on {x.device}; use a CUDA or CPU tensor")
    if x.ndim == 0:
        raise ValueError("x has shape (); it needs at least one dimension")


def _check_dtype(dtype: torch.dtype, symmetric: bool) -> None:
    if dtype not in _DTYPES:
        raise TypeError(f"dtype is {dtype!r}; it must be one of {_DTYPES}")
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric is {symmetric!r}; it must be True or False")
    if not symmetric and dtype != torch.int8:
        raise ValueError(
            f"symmetric is False but dtype is {dtype}; only torch.int8 has zero points"
        )


def _check_block(block: Sequence[int | None]) -> list[int | None]:
    is_pair = isinstance(block, (tuple, list)) and len(block) == 2
    if not is_pair or block[0] not in (1, BLOCK, None) or block[1] not in (1, BLOCK, None):
        raise ValueError(
            f"block is {block!r}; it must be (rows, columns), each 1, {BLOCK} or None for all"
        )
    return [None if extent is None else 1 if extent == 1 else BLOCK for extent in block]


def _likeness(x: Tensor, dtype: torch.dtype, rows: Any, *rest: Any) -> Hashable:
    """A block of several rows may cover them all, and they may then merge into one row."""
    size, is_tall = x.numel(), x.ndim > 1 and x.shape[-2] > BLOCK
    sizes = rows != 1 and (is_tall, size if size <= LONG_ROW else None, size % PIECE == 0)
    return outline(x, x.ndim - 1), sizes, dtype, rows, rest


def _check(x: Tensor, dtype: torch.dtype, rows: Any, columns: Any, symmetric: bool) -> list[Result]:
    """The values, the scale and, unless symmetric, the zero point."""
    values, scale = result_layouts(layout_of(x), (rows, columns))
    results = [Result.of(values, dtype), Result.of(scale, torch.float32)]
    return results if symmetric else [*results, Result.of(scale, torch.int8)]


def _reference(x: Tensor, dtype: torch.dtype, rows: Any, columns: Any, symmetric: bool) -> Any:
    results = reference.quantize(x, dtype, block=(rows, columns), symmetric=symmetric)
    return results[:2] if symmetric else results


def _prepare(gpu: Gpu, *values: Any) -> Launch:
    count, (x, dtype, rows, columns, symmetric) = len(values) - 5, values[-5:]
    if x.numel() == 0:  # its blocks of nothing have scales all the same
        return partial(op.run_reference, count)
    views = tiling(layout_of(x), (rows, columns))
    if views is None or x.is_neg():
        return partial(_through_a_copy, count)

    vectors = has_usable_pointer(x) and views.has_vectors(x.itemsize)
    names = dtype_name(x.dtype), dtype_name(dtype)
    instructions = gpu.fp8_cores and dtype != torch.int8
    config = QuantizeKernel(*names, symmetric, views.tile, views.pieces, vectors, instructions)
    kernel = compiler.load(config, gpu.target)

    any_length = _any_length(x, views)
    view_x, view_values, view_scale = any_length or [
        methodcaller("as_strided", *view) for view in views[:3]
    ]
    (down, across), steps = views.spans, views.scale.strides

    def launch(values: Tensor, scale: Tensor, *rest: Any) -> None:
        x, values = view_x(rest[-5].detach()), view_values(values).view(torch.uint8)
        if views.alone:
            scales, zeros = view_scale(scale), None if symmetric else view_scale(rest[0])
            return kernel(x, values, scales, zeros, scales, views.group_threads, ALONE)
        outer, inner, rows, columns = x.shape
        tiles = outer, inner, ceil_div(rows, down), ceil_div(columns, across)
        scales = scale.as_strided(tiles, steps)
        zeros = None if symmetric else rest[0].as_strided(tiles, steps)
        bounds = scale.new_zeros(config.bounds * scale.numel()).as_strided(tiles, steps)
        for step in MEASURE, APPLY:
            kernel(x, values, scales, zeros, bounds, views.group_threads, step)

    return shared(launch, when=bool(any_length))


def _any_length(x: Tensor, views: Tiling) -> list[Callable[[Tensor], Tensor]]:
    """Views that do not name the length, if the kernel sees one contiguous matrix."""
    *batch, rows, columns = views.x.shape
    if batch != [1, 1] or not x.is_contiguous():
        return []
    if columns in (1, x.shape[-1]):
        widths = columns, columns, views.scale.unexpanded.shape[3]
        return [methodcaller("view", 1, 1, -1, width) for width in widths]
    return [methodcaller("view", 1, 1, 1, -1)] * 3 if rows == 1 else []


def _through_a_copy(count: int, *values: Any) -> None:
    found = op.run(values[count].resolve_neg().contiguous(), *values[count + 1 :])
    for result, source in zip(values, found, strict=False):
        result.copy_(source)


op = define_op(
    "quantize",
    "(Tensor x, ScalarType dtype, SymInt? rows, SymInt? columns, bool symmetric) -> Tensor[]",
    key=lambda x, *rest: (signature(x), rest),
    likeness=_likeness,
    check=_check,
    prepare=_prepare,
    reference=_reference,
    no_onnx="export the model before it is quantized",
)
