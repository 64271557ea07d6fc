"""e4m3 codes of a matrix and of its transpose, from one kernel. Each is contiguous along a row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.quantize.config import BothWaysKernel
from cute_kernels.gemm.blocks.sizes import BLOCK, ceil_div, round_up
from cute_kernels.gemm.steps import kernel
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, padded
from cute_kernels.runtime.plans import dtype_name
from cute_kernels.runtime.staging import has_aligned_rows

E4M3 = torch.float8_e4m3fn


class Codes(NamedTuple):
    values: Tensor
    scale: Tensor

    @property
    def mT(self) -> "Codes":
        return Codes(self.values.mT, self.scale.mT)


def by_lines(gpu: Gpu, x: Tensor, factors: Sequence[Tensor | None]) -> list[Any]:
    """Of `x * factors[0]` and of `x.T * factors[1]`, with a scale for each row; or None."""
    bounds = x.new_zeros(sum(x.shape), dtype=torch.float32).split(x.shape)
    sides = {side: (bounds[side], y.view(-1)) for side, y in enumerate(factors) if y is not None}
    return _quantize(gpu, x, "line", sides, None)


def by_blocks(gpu: Gpu, x: Tensor, wanted: Sequence[bool], end: Tensor) -> list[Any]:
    """Of `x` and of `x.T`, in blocks of 1 x 128. The rows of `x` from `end[0]` on count as 0."""
    return _quantize(gpu, x, "block", {side: () for side in (0, 1) if wanted[side]}, end)


def transposed_squares(gpu: Gpu, x: Tensor, end: Tensor | None = None) -> Codes:
    """Of `x.mT`, in blocks of 128 x 128. `x` may have a batch."""
    end = x.new_full((1,), x.shape[-2], dtype=torch.int32) if end is None else end
    codes: Codes = _quantize(gpu, x, "square", {1: ()}, end)[1]
    return codes


def _quantize(gpu: Gpu, x: Tensor, span: str, sides: dict[int, Any], end: Any) -> list[Any]:
    if not has_aligned_rows(x):
        x = x.new_empty_strided(*padded(tuple(x.shape), x.itemsize)).copy_(x)
    batch, found, arguments = x if x.ndim == 3 else x[None], list[Any]([None, None]), []
    for side, more in sides.items():
        lines, length = x.shape[side - 2], x.shape[-1 - side]
        values = x.new_empty((len(batch), lines, round_up(length, ALIGNMENT)), dtype=torch.uint8)
        across = ceil_div(lines, BLOCK) if span == "square" else lines
        along = 1 if span == "line" else ceil_div(length, BLOCK)
        scale = x.new_empty((len(batch), along, across), dtype=torch.float32).mT  # as a stage reads
        arguments.append((values, scale, *more))
        own = slice(None) if x.ndim == 3 else 0
        found[side] = Codes(values.view(E4M3)[own, :, :length], scale[own])
    if sides:
        config = BothWaysKernel(dtype_name(x.dtype), tuple(sides), span, gpu.fp8_cores)
        kernel(gpu, config)(batch.detach(), tuple(arguments), end)
    return found
