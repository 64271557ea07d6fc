"""Attention backward on Ampere and Ada. `common` has the formulas and the words.

One CTA computes one held tile, and all its warps both load and multiply. `ldmatrix` bounds these
products, so each is split among the warps in parts as near square as can be, and P and dS pass from
one split to the next through shared memory.

A step's first barrier says that its block has arrived, and the second that P and dS are written.
With two stages the next block loads throughout the step. With one it loads during dQ, after a third
barrier.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.arguments import seq_first
from cute_kernels.attention.kernels.backward.common import (
    STATISTICS_BYTES,
    Pair,
    Params,
    Products,
    Statistics,
    Visit,
    backward_arguments,
    sides,
)
from cute_kernels.attention.kernels.backward.config import BackwardKernel, BackwardTile
from cute_kernels.attention.kernels.bias.tiles import BiasOperand, reading
from cute_kernels.attention.kernels.block_info import WorkTile
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, remainder, select
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.operand import AsyncOperand, wait_for_copies


@dataclass(frozen=True)
class Arguments:
    held: Pair  # of AsyncOperand
    passing: Pair
    bias: Any  # a `BiasOperand`, if it goes through shared memory
    params: Params


def products(config: BackwardKernel, warp: Int32) -> Products:
    tile, dtype = config.tile, gmem.DTYPES[config.dtype]
    shapes = [(tile.held, width) for width in (tile.passing, config.dim, config.v_dim)]
    shapes.append((tile.passing, config.dim))
    warps = _scorers(tile), *[tile.warps] * 3
    return Products(
        *(WarpMma(dtype, x, _squarest(x, n), warp) for x, n in zip(shapes, warps, strict=True))
    )


def _scorers(tile: BackwardTile) -> int:
    """The tiles of wide heads may have fewer squares of scores than warps."""
    return min(tile.warps, tile.held * tile.passing // 256)


def _squarest(shape: tuple[int, int], warps: int) -> tuple[int, int]:
    """The grid of warps that loads the fewest operands. No part may straddle panels."""
    grids = [(warps // across, across) for across in (1, 2, 4, 8) if across <= warps]
    parts = {grid: (shape[0] / grid[0], shape[1] / grid[1]) for grid in grids}
    usable = [
        g for g, (rows, cols) in parts.items() if rows % 16 == 0 and (cols == 16 or cols % 32 == 0)
    ]
    return min(usable, key=lambda grid: sum(parts[grid]))


class Backward:
    def __init__(self, config: BackwardKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return backward_arguments(self.config)

    @cute.jit
    def __call__(
        self,
        inputs: tuple,
        statistics: cute.Tensor,
        gradients: tuple,
        given: tuple,
        aux: Any,
        stream: CUstream,
    ) -> None:
        config, tile, numbers = self.config, self.tile, Numbers(*given)
        tensors = seq_first((*inputs, statistics, *gradients), numbers.heads_first)
        held, passing = sides(config, tensors)
        params = Params.of(config, tensors, numbers, aux)
        operands = self.operands(held, tile.held), self.operands(passing, tile.passing)
        args = Arguments(*operands, self.bias(params), params)
        launch(
            self.kernel,
            (args,),
            config.name,
            ctas=params.block_info.scheduler.count,
            threads=32 * tile.warps,
            stream=stream,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
        )

    def operands(self, side: Pair, lines: int) -> Pair:
        widths, threads = (self.config.dim, self.config.v_dim), 32 * self.tile.warps
        return Pair(
            *(AsyncOperand(m, lines, w, threads, True) for m, w in zip(side, widths, strict=True))
        )

    def bias(self, params: Params) -> BiasOperand | None:
        if not self.config.bias_stages:
            return None
        return BiasOperand.of(params, params.block_info.tile, 32 * self.tile.warps)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        params = args.params
        work = params.block_info.work_tile(
            params.block_info.scheduler.nth(cute.arch.block_idx()[0])
        )
        loop = Loop.of(self.config, args, work)
        steps = params.visits(work)
        if steps > 0:
            loop.load_held()
            loop.load_passing(0, 0, 0)
        member, i = Int32(0), Int32(0)
        for step in cutlass.range(steps, unroll=1):
            visit = params.visit(work, member, i)
            wraps = i + 1 == work.blocks
            following = select(wraps, member + 1, member), select(wraps, 0, i + 1)
            wait_for_copies()
            if const_expr(self.tile.stages > 1):
                if step + 1 < steps:
                    loop.load_passing(step + 1, *following)
            if const_expr(_scorers(self.tile) == self.tile.warps) or ptx.warp() < _scorers(
                self.tile
            ):
                loop.compute_scores(step, visit)
            cute.arch.sync_threads()
            loop.add_to_held(step)
            if const_expr(self.tile.stages == 1):
                cute.arch.sync_threads()
                if step + 1 < steps:
                    loop.load_passing(step + 1, *following)
            if const_expr(params.dq_sums is not None):
                loop.add_to_dq(visit)
            member, i = following
        loop.write()


@dataclass(frozen=True)
class Loop:
    """A CTA's buffers, registers and steps."""

    args: Arguments
    work: WorkTile
    stages: int
    held: Pair  # of SmemTile
    passing: Pair
    bias: SmemTile | None  # in stages
    weights: SmemTile | None
    dscores: SmemTile
    statistics: Int32  # in stages
    row_statistics: Statistics | None
    products: Products
    dx: Accumulator | None
    dy: Accumulator | None

    @staticmethod
    def of(config: BackwardKernel, args: Arguments, work: WorkTile) -> "Loop":
        tile, params, smem = config.tile, args.params, SharedMemory(config.smem_bytes)
        mmas = products(config, ptx.warp())
        span, keys = min(2 * tile.passing, 128), config.holds_keys
        loop = Loop(
            args,
            work,
            tile.stages,
            held=Pair(*(operand.allocate(smem) for operand in args.held)),
            passing=Pair(*(operand.allocate(smem, tile.stages) for operand in args.passing)),
            bias=args.bias and args.bias.operand.allocate(smem, tile.stages),
            weights=smem.tile(tile.held, tile.passing, span=span) if keys else None,
            dscores=smem.tile(tile.held, tile.passing, span=span),
            statistics=smem.take(tile.stages * tile.passing * STATISTICS_BYTES),
            row_statistics=None if keys else params.row_statistics(work, mmas.scores.warp_tile),
            products=mmas,
            dx=params.results.x and mmas.dx.accumulator(),
            dy=mmas.dy.accumulator() if keys else None,
        )
        for gradient in filter(None, (loop.dx, loop.dy)):
            gradient.clear()
        return loop

    def load_held(self) -> None:
        params = self.args.params
        for operand, tile in zip(self.args.held, self.held, strict=True):
            origin = params.held_origin(self.work)
            operand.load(tile, origin, params.block_info.zero_fill(self.work))

    def load_passing(self, step: Index, member: Index, i: Index) -> None:
        params, (x, y, statistics) = self.args.params, self._stage(step)
        visit = params.visit(self.work, member, i)
        origin = params.passing_origin(visit)
        zero_fill = params.block_info.zero_fill(self.work, visit.block)
        self.args.passing.x.load(x, origin, zero_fill)
        self.args.passing.y.load(y, origin, zero_fill)
        if self.args.bias:
            self.args.bias.load(self._bias(step), params.block_start(visit))
        if params.holds_keys:
            offset = 16 * cute.arch.thread_idx()[0]
            source = params.block_statistics(visit) + Int64(offset)
            ptx.copy_async(statistics + offset, source, when=offset < x.lines * STATISTICS_BYTES)

    def compute_scores(self, step: Index, visit: Visit) -> None:
        """Leaves P and dS in shared memory."""
        params, mma, (x, y, block) = self.args.params, self.products.scores, self._stage(step)
        scores, dweights = mma.accumulator(), mma.accumulator()

        def compute_dweights() -> Accumulator:
            mma.issue(dweights, self.held.y, y.T)
            return dweights

        mma.issue(scores, self.held.x, x.T)
        statistics = self.row_statistics or Statistics(block, None)
        reading(params, self._bias(step)).derive(scores, compute_dweights, statistics, visit)
        if self.weights:
            self._to_smem(scores, self.weights)
        if self.dx:
            self._to_smem(dweights, self.dscores)

    def add_to_held(self, step: Index) -> None:
        x, y, _ = self._stage(step)
        if self.dy and self.weights:
            self.products.dy.issue(self.dy, self.weights, y, add=True)
        if self.dx:
            self.products.dx.issue(self.dx, self.dscores, x, add=True)

    def add_to_dq(self, visit: Visit) -> None:
        dq = self.products.dq.accumulator()
        self.products.dq.issue(dq, self.dscores.T, self.held.x)
        self.args.params.sums(visit).add_directly(dq)

    def write(self) -> None:
        params = self.args.params
        params.write(self.work.here(), Pair(self.dx, self.dy), params.results)

    def _stage(self, step: Index) -> tuple[SmemTile, SmemTile, Int32]:
        stage, (x, y) = remainder(step, self.stages), self.passing
        return x.stage(stage), y.stage(stage), self.statistics + stage * x.lines * STATISTICS_BYTES

    def _bias(self, step: Index) -> Any:
        return self.bias and self.bias.stage(remainder(step, self.stages))

    def _to_smem(self, acc: Accumulator, tile: SmemTile) -> None:
        fragment = Fragment.empty(self.products.scores.dtype, acc.warp_tile)
        fragment.convert(acc)
        fragment.store(tile, stmatrix=False)
