"""GEMM on Ampere and Ada. One CTA computes one tile, and all its warps both load and multiply.

Two pipelines hide the two latencies. `cp.async` fills a ring of stages from global memory, all but
one stage ahead. `ldmatrix` brings the next 16 of K to registers while `mma.sync` works on the
present 16. One barrier for each stage says both that the next stage is full and that the last one
is free.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, clamp, quotient, remainder, select
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.mma import DEPTH, WarpMma
from cute_kernels.gemm.blocks.operand import EVERY, AsyncOperand
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.gemm.problem import Problem, fake_arguments, operands
from cute_kernels.gemm.split import Part

Slices = tuple[list[list[Int32]], list[list[Int32]]]  # of a and of b


@dataclass(frozen=True)
class Arguments:
    a: AsyncOperand
    b: AsyncOperand
    problem: Problem


class Gemm:
    def __init__(self, config: GemmKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.config)

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        sm_count: Int32,
        extras: Any,
        stream: CUstream,
    ) -> None:
        tile, threads, (left, right) = self.tile, 32 * self.tile.warps, operands(self.config, a, b)
        problem = Problem.of(self.config, a, out, extras)
        args = Arguments(AsyncOperand(*left, threads), AsyncOperand(*right, threads), problem)
        self.kernel.set_name_prefix(self.config.name)
        self.kernel(args).launch(
            grid=(problem.count, 1, 1),
            block=(threads, 1, 1),
            smem=tile.smem_bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, smem = self.tile, SharedMemory(self.tile.smem_bytes)
        mma = WarpMma(gmem.DTYPES[self.config.dtype], (tile.m, tile.n), tile.grid, ptx.warp())
        problem = args.problem
        part = problem.part(cute.arch.block_idx()[0])
        a = args.a.allocate(smem, tile.stages)
        b = replace(args.b, lines=args.b.lines * self.config.b_pieces).allocate(smem, tile.stages)
        loop = Loop(self.config, args, part, problem.origin(part), a, b, mma, mma.accumulator())

        problem.begin(part, mma.share, mma.warp)
        slices = loop.start()
        unchecked = loop.steps_that_load_inside()
        for step in cutlass.range(unchecked, unroll=1):
            slices = loop.advance(step, slices, inside=True)
        for step in cutlass.range(unchecked, part.steps, unroll=1):
            slices = loop.advance(step, slices, inside=False)
        cute.arch.cp_async_wait_group(0)
        problem.finish(loop.acc, part, mma.warp, problem.out, None)


@dataclass(frozen=True)
class Loop:
    """The K loop. Between steps, the next step's first slices are already in registers."""

    config: GemmKernel
    args: Arguments
    part: Part
    origin: tuple[Index, ...]
    a: Tile
    b: Tile
    mma: WarpMma
    acc: Accumulator

    def start(self) -> Slices:
        for step in range(self.config.tile.stages - 1):
            self._load(step, inside=False, part=EVERY)
            cute.arch.cp_async_commit_group()
        self.acc.clear()
        self._wait()
        return self._slices(0, 0)

    def steps_that_load_inside(self) -> Index:
        tile, problem, part = self.config.tile, self.args.problem, self.part
        rows, cols, *_ = problem.out.matrices.shape
        width = max(self.config.tile_cols, 32)  # a panel is loaded whole
        whole = (self.origin[0] + tile.m <= rows) & (self.origin[1] + width <= cols)
        steps = quotient(problem.depth, tile.k) - part.first_step - (tile.stages - 1)
        return select(whole, clamp(steps, 0, part.steps), 0)

    def advance(self, step: Int32, slices: Slices, inside: bool) -> Slices:
        """The copies are spread over the slices: all at once would hold up `ldmatrix`."""
        tile = self.config.tile
        last = tile.k // DEPTH - 1
        for i in range(last):
            following = self._slices(step, (i + 1) * DEPTH)
            self._load(step + tile.stages - 1, inside, part=slice(i, None, last))
            self.mma.multiply(self.acc, *slices)
            slices = following
        cute.arch.cp_async_commit_group()
        self._wait()
        following = self._slices(step + 1, 0)
        self.mma.multiply(self.acc, *slices)
        return following

    def _load(self, step: Index, inside: bool, part: slice) -> None:
        """Loads past the part's end are not used, and past the end of K they read nothing."""
        args, stage, along = (
            self.args,
            remainder(step, self.config.tile.stages),
            self.part.first_step + step,
        )
        start = args.problem.a_origin(self.origin, along)
        args.a.load(self.a.stage(stage), start, inside=inside, part=part)
        for i, start in enumerate(args.problem.b_origins(self.origin, along)):
            piece = self.b.stage(stage).rows(i * args.b.lines, args.b.lines)
            args.b.load(piece, start, inside=inside, part=part)

    def _wait(self) -> None:
        cute.arch.cp_async_wait_group(self.config.tile.stages - 2)
        cute.arch.sync_threads()

    def _slices(self, step: Index, k: int) -> Slices:
        stage, (a_rows, b_rows) = remainder(step, self.config.tile.stages), self.config.row_major
        a, b = self.a.stage(stage), self.b.stage(stage)
        return self.mma.left_slice(a if a_rows else a.T, k), self.mma.right_slice(
            b if b_rows else b.T, k
        )
