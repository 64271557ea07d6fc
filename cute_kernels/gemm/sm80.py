"""GEMM on Ampere and Ada. One CTA computes one tile, and all its warps both load and multiply.

Two pipelines hide the two latencies. `cp.async` fills a ring of stages from global memory, all but
one stage ahead. `ldmatrix` brings the next 16 of K to registers while `mma.sync` works on the
present 16. One barrier for each stage says both that the next stage is full and that the last one
is free.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, ceil_div, maximum, quotient, remainder, select
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.mma import DEPTH, WarpMma
from cute_kernels.gemm.blocks.operand import EVERY, AsyncOperand
from cute_kernels.gemm.blocks.store import DirectStore
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.gemm.problem import TileOrder, as_matrices, fake_arguments, in_memory_order

Slices = tuple[list[list[Int32]], list[list[Int32]]]  # of a and of b


@dataclass(frozen=True)
class Arguments:
    a: AsyncOperand
    b: AsyncOperand
    out: DirectStore
    order: TileOrder
    depth: Int32


class Gemm:
    def __init__(self, config: GemmKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.config)

    @cute.jit
    def __call__(
        self, a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, sm_count: Int32, stream: CUstream
    ) -> None:
        tile, (a_rows, b_rows) = self.tile, self.config.row_major
        threads, result = 32 * tile.warps, as_matrices(out, True)
        args = Arguments(
            a=AsyncOperand(
                as_matrices(a, a_rows), *in_memory_order(tile.m, tile.k, a_rows), threads
            ),
            b=AsyncOperand(
                as_matrices(b, b_rows), *in_memory_order(tile.k, tile.n, b_rows), threads
            ),
            out=DirectStore(result),
            order=TileOrder.of(result.shape, a.shape[-1], (tile.m, tile.n)),
            depth=a.shape[-1],
        )
        self.kernel.set_name_prefix(self.config.name)
        self.kernel(args).launch(
            grid=(args.order.count, 1, 1),
            block=(threads, 1, 1),
            smem=tile.smem_bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, smem = self.tile, SharedMemory(self.tile.smem_bytes)
        mma = WarpMma(gmem.DTYPES[self.config.dtype], (tile.m, tile.n), tile.grid, ptx.warp())
        origin = args.order.origin(cute.arch.block_idx()[0])
        a, b = args.a.allocate(smem, tile.stages), args.b.allocate(smem, tile.stages)
        loop = Loop(self.config, args, origin, a, b, mma, mma.accumulator())

        slices = loop.start()
        unchecked = loop.steps_that_load_inside()
        for step in cutlass.range(unchecked, unroll=1):
            slices = loop.advance(step, slices, inside=True)
        for step in cutlass.range(unchecked, ceil_div(args.depth, tile.k), unroll=1):
            slices = loop.advance(step, slices, inside=False)
        cute.arch.cp_async_wait_group(0)
        args.out.write(loop.acc, tuple(map(ptx.here, origin)))


@dataclass(frozen=True)
class Loop:
    """The K loop. Between steps, the next step's first slices are already in registers."""

    config: GemmKernel
    args: Arguments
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
        tile, (rows, cols, *_) = self.config.tile, self.args.out.matrices.shape
        whole = (self.origin[0] + tile.m <= rows) & (self.origin[1] + tile.n <= cols)
        return select(whole, maximum(quotient(self.args.depth, tile.k) - (tile.stages - 1), 0), 0)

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
        """Past the end of K this reads nothing."""
        (row, col, *batch), (a_rows, b_rows) = self.origin, self.config.row_major
        stage, k = remainder(step, self.config.tile.stages), step * self.config.tile.k
        a_origin, b_origin = in_memory_order(row, k, a_rows), in_memory_order(k, col, b_rows)
        self.args.a.load(self.a.stage(stage), (*a_origin, *batch), inside=inside, part=part)
        self.args.b.load(self.b.stage(stage), (*b_origin, *batch), inside=inside, part=part)

    def _wait(self) -> None:
        cute.arch.cp_async_wait_group(self.config.tile.stages - 2)
        cute.arch.sync_threads()

    def _slices(self, step: Index, k: int) -> Slices:
        stage, (a_rows, b_rows) = remainder(step, self.config.tile.stages), self.config.row_major
        a, b = self.a.stage(stage), self.b.stage(stage)
        return self.mma.left_slice(a if a_rows else a.T, k), self.mma.right_slice(
            b if b_rows else b.T, k
        )
