"""Which operands of a product are copied to be contiguous along K, and that copy.

Tensor cores transpose only 16-bit elements. A kernel turns or splits one fp32 operand in registers,
so a product that memory bounds reads its large operand once.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.gemm.kernels.config import PART_DEPTH, RestageKernel
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, Layout


class Side(NamedTuple):
    """An operand as (*batch, lines, K)."""

    name: str
    view: Layout
    itemsize: int

    @property
    def is_k_major(self) -> bool:
        return self.view.has_aligned_rows(self.itemsize)

    @property
    def size(self) -> int:
        return prod(self.view.unexpanded.shape)


def choose(a: Side, b: Side, splits: bool, is_upright: bool) -> dict[str, RestageKernel]:
    """By the operand's name. `splits` is for fp32 in full precision."""
    if a.itemsize != b.itemsize or a.itemsize == 2:
        return {}
    if a.itemsize == 1:
        return {x.name: RestageKernel("uint8") for x in (a, b) if not x.is_k_major}
    smaller = b if is_upright or b.size <= a.size else a
    if splits:
        return {smaller.name: RestageKernel("float32", smaller.is_k_major, splits=True)}
    return {} if a.is_k_major or b.is_k_major else {smaller.name: RestageKernel("float32")}


def prepare(gpu: Gpu, config: RestageKernel, name: str) -> Callable[[Tensor], Tensor]:
    """For the kernel's view of that operand, of any size. A broadcast matrix is copied once."""
    kernel = compiler.load(replace(config, arch=gpu.arch), gpu.target)
    line, k, order = (-2, -1, 1) if name == "a" else (-1, -2, -1)

    def restage(x: Tensor) -> Tensor:
        shape, strides, kind = x.shape, (0, 0, *x.stride())[-4:], x.dtype
        batch = [size if step else 1 for size, step in zip(shape[:-2], strides, strict=False)]
        (outer, inner), lines, depth = batch or [1, 1], shape[line], shape[k]
        source = x.as_strided(
            (outer, inner, lines, depth), (*strides[:2], strides[line], strides[k])
        )
        if config.splits:
            depth, kind = 3 * round_up(depth, PART_DEPTH), torch.bfloat16
        pitch = round_up(depth, ALIGNMENT // kind.itemsize)
        copy = x.new_empty((outer, inner, lines, pitch), dtype=kind)
        if kind.itemsize == 1:
            kernel(source.view(torch.uint8), copy.view(torch.uint8))
        else:
            kernel(source.detach(), copy)
        matrix = ((lines, depth), (pitch, 1)) if name == "a" else ((depth, lines), (1, pitch))
        steps = [step * (size > 1) for size, step in zip(batch, copy.stride(), strict=False)]
        return copy.as_strided((*shape[:-2], *matrix[0]), (*steps, *matrix[1]))

    def of_bytes(x: Tensor) -> Tensor:
        """With less Python for one matrix, as each step of training in fp8 has many."""
        if x.ndim > 2:
            return restage(x)
        (lines, depth), (across, along) = x.shape[::order], x.stride()[::order]
        pitch = round_up(depth, ALIGNMENT)
        copy = x.new_empty((1, 1, lines, pitch), dtype=torch.uint8)
        kernel(x.view(torch.uint8).as_strided((1, 1, lines, depth), (0, 0, across, along)), copy)
        return copy.view(x.dtype).as_strided(x.shape, (pitch, 1)[::order])

    return of_bytes if config.dtype == "uint8" else restage
