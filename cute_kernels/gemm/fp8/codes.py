"""e4m3 codes of a matrix and of its transpose, from one kernel. Each is contiguous along a row."""

from collections.abc import Sequence
from functools import cache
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
    bounds = x.new_zeros(sum(x.shape), dtype=torch.float32).split_with_sizes(x.shape)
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
    found, arguments, rank = list[Any]([None, None]), [], x.ndim
    count, *sizes = (1, *x.shape)[-3:]
    for side, more in sides.items():
        lines, length, pitch = sizes[side], sizes[1 - side], round_up(sizes[1 - side], ALIGNMENT)
        across = ceil_div(lines, BLOCK) if span == "square" else lines
        along = 1 if span == "line" else ceil_div(length, BLOCK)
        values = x.new_empty((count, lines, pitch), dtype=E4M3)
        # As a stage reads them. A stride that does not matter would keep near lengths' plans apart.
        layout = (count, across, along), (across * along, 1, 1 if span == "line" else across)
        scale = x.new_empty_strided(*layout, dtype=torch.float32)
        arguments.append((values.view(torch.uint8), scale, *more))
        used = values.as_strided((count, lines, length)[-rank:], (lines * pitch, pitch, 1)[-rank:])
        found[side] = Codes(used, scale if rank == 3 else scale[0])
    if sides:
        config = _config(x.dtype, tuple(sides), span, gpu.fp8_cores)
        kernel(gpu, config)((x if rank == 3 else x.unsqueeze(0)).detach(), tuple(arguments), end)
    return found


@cache
def _config(dtype: torch.dtype, *options: Any) -> BothWaysKernel:
    return BothWaysKernel(dtype_name(dtype), *options)
