"""Quantizing a matrix to e4m3 by rows and by columns, each contiguous, on every architecture.

A CTA brings a square to shared memory. `ldmatrix` gives each warp 16 of its rows, and then 16 of
its columns in the same form, so one piece of code serves both. Either is called a line here.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, ceil_div, clamp, quotient
from cute_kernels.device.narrow import permute
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import load_square, over_quad
from cute_kernels.gemm.blocks.operand import AsyncOperand, wait_for_copies
from cute_kernels.gemm.blocks.quantize.codes import E4M3, exactly, pack_fp8
from cute_kernels.gemm.blocks.quantize.config import (
    ALONE,
    APPLY,
    MEASURE,
    SQUARE_GROUP,
    WARP,
    BothWaysKernel,
)
from cute_kernels.gemm.blocks.quantize.kernels import LARGEST, SMALLEST_SCALE
from cute_kernels.gemm.blocks.quantize.thread_groups import ThreadGroups
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.blocks.store import transpose_in_quad


class BothWays:
    def __init__(self, config: BothWaysKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        config = self.config

        def side() -> tuple[Any, ...]:
            floats = [gmem.fake_tensor("float32", rank, align=4) for rank in (3, 1, 1)]
            return gmem.fake_tensor("uint8", 3), *floats[: 3 if config.span == "line" else 1]

        end = None if config.span == "line" else gmem.fake_tensor("int32", 1, align=4)
        return gmem.fake_tensor(config.dtype, 3), tuple(side() for _ in config.sides), end

    @cute.jit
    def __call__(self, x: cute.Tensor, sides: tuple, end: Any, stream: CUstream) -> None:
        grid = x.shape[0], ceil_div(x.shape[1], BLOCK), ceil_div(x.shape[2], BLOCK)
        groups = ThreadGroups.of(Int32(SQUARE_GROUP), grid)
        for i in cutlass.range_constexpr(len(self.steps)):
            arguments = x, sides, end, groups, self.steps[i]
            groups.launch(self.kernel, arguments, self.config, stream, 3 * SQUARE_GROUP)

    @property
    def steps(self) -> tuple[int, ...]:
        return (MEASURE, APPLY) if self.config.span == "line" else (ALONE,)

    @cute.kernel
    def kernel(
        self, x: cute.Tensor, sides: tuple, end: Any, groups: ThreadGroups, step: cutlass.Constexpr
    ) -> None:
        self.square(x, sides, end, groups, step)

    def square(self, x: cute.Tensor, sides: Any, end: Any, groups: ThreadGroups, step: int) -> None:
        config, block, thread = self.config, cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        if step == APPLY:  # what MEASURE read last is still in L2
            block = cute.arch.grid_dim()[0] - 1 - block
        batch, *cell = groups.member(block, 0).cell
        rows = x.shape[1] if end is None else clamp(gmem.read(end, [0]), 0, x.shape[1])
        layout = cute.make_layout(
            (rows, x.shape[2], x.shape[0]), stride=(x.stride[1], 1, x.stride[0])
        )
        operand = AsyncOperand(cute.make_tensor(x.iterator, layout), BLOCK, BLOCK, SQUARE_GROUP)
        smem = SharedMemory(config.smem_bytes)
        tile, strips = operand.allocate(smem), []
        operand.load(tile, (BLOCK * cell[0], BLOCK * cell[1], batch))
        for side, tensors in zip(config.sides, sides, strict=True):
            across, along = BLOCK * cell[side], BLOCK * cell[1 - side]
            strips.append(Strip(config, tensors, batch, across, along, smem.take(4 * BLOCK)))
            if config.span == "line":
                factor = gmem.read(tensors[3], [along + (thread & BLOCK - 1)])
                ptx.store(strips[-1].scratch + 4 * thread, [factor], when=thread < BLOCK)
        wait_for_copies()
        for side, strip in zip(config.sides, strips, strict=True):
            strip.quantize(tile.T if side else tile, step)


@dataclass(frozen=True)
class Strip:
    """A warp's 16 lines of the square. A quad has two of them."""

    config: BothWaysKernel
    tensors: Any  # values and scale; for whole lines also bounds and factors
    batch: Index
    across: Index  # the square's first line
    along: Index
    scratch: Int32

    def quantize(self, tile: SmemTile, step: int) -> None:
        first, (values, scale, *_) = 16 * ptx.warp(), self.tensors
        squares = [load_square(tile.rows(first, 16), 0, k) for k in range(0, BLOCK, 16)]
        words = [[word for square in squares for word in square[i::2]] for i in (0, 1)]
        lines = [self.across + first + (ptx.lane() >> 2) + 8 * i for i in (0, 1)]
        if self.config.span == "square":
            bound = self.over_square(_bound(self.floats(words[0] + words[1])))
        for line, own in zip(lines, words, strict=True):
            floats, leads = self.floats(own), (ptx.lane() & 3 == 0) & (line < values.shape[1])
            if step == APPLY:
                bound = gmem.read(self.tensors[2], [line])
            elif self.config.span != "square":
                bound = over_quad(_larger, _bound(floats))
            if step == MEASURE:  # as integers bounds have the same order, with NaN on top
                inputs = [gmem.address_of(self.tensors[2], [line]), bound.bitcast(Int32)]
                ptx.asm("red.relaxed.gpu.global.max.s32 [$0], $1;", inputs, when=leads)
                continue
            unit = exactly("max.NaN", exactly("mul.rn", bound, 1 / LARGEST[E4M3]), SMALLEST_SCALE)
            at = quotient(line, BLOCK) if self.config.span == "square" else line
            address = gmem.nearest_address(scale, (self.batch, at, quotient(self.along, BLOCK)))
            ptx.store(address, [unit], when=leads & (step == ALONE or self.along == 0))
            inverse = exactly("rcp.rn", unit)
            self.store(line, [exactly("mul.rn", x, inverse) for x in floats])

    def floats(self, words: list[Int32]) -> list[Float32]:
        found = [x for word in words for x in ptx.unpack(gmem.DTYPES[self.config.dtype], word)]
        if self.config.span != "line":
            return found
        start = self.scratch + 8 * (ptx.lane() & 3)
        factors = [x for i in range(len(words)) for x in ptx.load(start + 32 * i, Float32, 2)]
        return [exactly("mul.rn", *pair) for pair in zip(found, factors, strict=True)]

    def over_square(self, bound: Float32) -> Float32:
        own = ptx.over_warp("max", bound.bitcast(Int32))
        ptx.store(self.scratch + 4 * ptx.warp(), [own], when=ptx.lane() == 0)
        cute.arch.sync_threads()
        (other,) = ptx.load(self.scratch + 4 * (ptx.lane() & SQUARE_GROUP // WARP - 1), Int32)
        return ptx.over_warp("max", other).bitcast(Float32)

    def store(self, line: Index, scaled: list[Float32]) -> None:
        """A lane has two of every eight elements. The quad trades them for 16 in a row."""
        values, has_instructions = self.tensors[0], self.config.fp8_instructions
        codes = [pack_fp8(E4M3, scaled[i : i + 4], has_instructions) for i in range(0, 32, 4)]
        for half in 0, 1:
            got = transpose_in_quad(codes[4 * half : 4 * half + 4])
            vector = [permute(got[i], got[i + 1], x) for x in (0x5410, 0x7632) for i in (0, 2)]
            k = self.along + 64 * half + 16 * (ptx.lane() & 3)
            exists = (line < values.shape[1]) & (k < values.shape[2])
            ptx.store(gmem.address_of(values, (self.batch, line, k)), vector, when=exists)


def _larger(x: Float32, y: Float32) -> Float32:
    return exactly("max.NaN", x, y)


def _bound(floats: list[Float32]) -> Float32:
    return reduce(_larger, [exactly("abs", x) for x in floats])
