"""Attention backward for very many sequences that each fit one tile, on every architecture.

`common` has the formulas and the words. One tile of scores gives all gradients of its head, so
nothing is summed in memory. A warp takes 16 queries for the scores and dQ, and then 16 keys for dK
and dV, whose P and dS pass through shared memory.

A CTA takes one head of one sequence. For the gradient of a bias that the batch shares, it takes
that head in a *part* of the batch, and sums dS in registers. A step's first barrier says that its
tensors have arrived, the second that K and V are free, and the third that Q and dO are.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import const_expr, cute

from cute_kernels.attention.kernels.arguments import per_head, seq_first
from cute_kernels.attention.kernels.backward.common import (
    Pair,
    Params,
    Visit,
    backward_arguments,
    sides,
)
from cute_kernels.attention.kernels.backward.config import TinyBackwardKernel
from cute_kernels.attention.kernels.bias.store import BiasStore, fake_gradient
from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.operand import AsyncOperand, wait_for_copies
from cute_kernels.gemm.blocks.store import DirectStore


@dataclass(frozen=True)
class Arguments:
    queries: Pair  # of AsyncOperand
    keys: Pair
    results: Pair  # the `DirectStore` of dK and of dV, which have the queries' heads
    dbias: Any  # a `BiasStore`, if it is wanted
    heads: Divisor
    batch: Index
    parts: Index
    params: Params


class Backward:
    def __init__(self, config: TinyBackwardKernel) -> None:
        self.config = config
        self.side, self.threads = config.tile.held, 32 * config.tile.warps

    def arguments(self) -> tuple[Any, ...]:
        inputs, statistics, gradients, *rest = backward_arguments(self.config)
        dbias = fake_gradient(self.config.features) if self.config.sums_bias else ()
        return inputs, statistics, (*gradients, *dbias), *rest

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
        args = self.describe((*inputs, statistics, *gradients), Numbers(*given), aux)
        launch(
            self.kernel,
            (args,),
            self.config.name,
            ctas=args.parts * args.heads.value,
            threads=self.threads,
            stream=stream,
            smem=self.config.smem_bytes,
            max_number_threads=(self.config.threads_per_sm, 1, 1),  # which bounds registers
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
        )

    def describe(self, given: tuple, numbers: Numbers, aux: Any) -> Arguments:
        config, tensors = self.config, seq_first(given[:8], numbers.heads_first)
        params, (batch, _, heads, _) = Params.of(config, tensors, numbers, aux), tensors[0].shape

        def operands(side: Pair) -> Pair:
            widths = zip(side, (config.dim, config.v_dim), strict=True)
            return Pair(*(AsyncOperand(x, self.side, n, self.threads, True) for x, n in widths))

        queries, keys = map(operands, sides(config, tensors))
        results = Pair(*(DirectStore(per_head(x), True) for x in tensors[6:]))
        shape = params.block_info.tile
        dbias = BiasStore(given[8], given[9], shape, self.threads) if config.sums_bias else None
        parts = batch if dbias is None else dbias.batches
        return Arguments(queries, keys, results, dbias, Divisor.of(heads), batch, parts, params)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        part, head = args.heads.divmod(cute.arch.block_idx()[0])
        steps = Steps.of(self.config, args, head)
        steps.load_keys(part)
        steps.load_queries(part)
        if const_expr(args.dbias is None):
            steps.differentiate_queries(part)
            cute.arch.sync_threads()
            steps.write(part, steps.differentiate_keys())
        else:
            total = steps.product(self.side).accumulator()
            total.clear()
            for batch in cutlass.range(part, args.batch, args.parts, unroll=1):
                following = batch + args.parts
                steps.differentiate_queries(batch, total)
                cute.arch.sync_threads()
                if following < args.batch:
                    steps.load_keys(following)
                gradients = steps.differentiate_keys()
                cute.arch.sync_threads()
                if following < args.batch:
                    steps.load_queries(following)
                steps.write(batch, gradients)
            args.dbias.write(total, steps.queries.x.address, (part, head, 0, 0))


@dataclass(frozen=True)
class Steps:
    """A CTA's buffers, and what it does for one sequence."""

    args: Arguments
    head: Index
    dtype: Any
    queries: Pair  # of SmemTile
    keys: Pair
    weights: SmemTile
    dscores: SmemTile

    @staticmethod
    def of(config: TinyBackwardKernel, args: Arguments, head: Index) -> "Steps":
        smem, side = SharedMemory(config.smem_bytes), config.tile.held
        return Steps(
            args,
            head,
            gmem.DTYPES[config.dtype],
            queries=Pair(*(operand.allocate(smem) for operand in args.queries)),
            keys=Pair(*(operand.allocate(smem) for operand in args.keys)),
            weights=smem.tile(side, side, span=2 * side),
            dscores=smem.tile(side, side, span=2 * side),
        )

    def product(self, cols: int) -> WarpMma:
        side = self.weights.lines
        return WarpMma(self.dtype, (side, cols), (side // 16, 1), ptx.warp())

    def visit(self, batch: Index) -> Visit:
        block = Block(0, len(self.args.params.block_info.masks) > 0)
        return Visit(WorkTile(batch, self.head, 0, 0, 0), 0, block)

    def load_queries(self, batch: Index) -> None:
        params, work = self.args.params, self.visit(batch).work
        for operand, tile in zip(self.args.queries, self.queries, strict=True):
            operand.load(tile, params.held_origin(work), params.block_info.zero_fill(work))

    def load_keys(self, batch: Index) -> None:
        params, visit = self.args.params, self.visit(batch)
        zero_fill = params.block_info.zero_fill(visit.work, visit.block)
        for operand, tile in zip(self.args.keys, self.keys, strict=True):
            operand.load(tile, params.passing_origin(visit), zero_fill)

    def differentiate_queries(self, batch: Index, total: Accumulator | None = None) -> None:
        """Writes dQ, adds dS to `total`, and leaves P and dS in shared memory."""
        params, visit, (k, v) = self.args.params, self.visit(batch), self.keys
        qk, to_dq = self.product(k.lines), self.product(self.args.keys.x.width)
        scores, dscores, dq = qk.accumulator(), qk.accumulator(), to_dq.accumulator()
        statistics = params.row_statistics(visit.work, qk.warp_tile)
        wait_for_copies()

        def compute_dweights() -> Accumulator:
            qk.issue(dscores, self.queries.y, v.T)
            return dscores

        qk.issue(scores, self.queries.x, k.T)
        params.derive(scores, compute_dweights, statistics, visit)
        if total:
            total.update(lambda value, r, c: value + dscores[r, c])
        self._to_smem(scores, self.weights)
        to_dq.issue(dq, self._to_smem(dscores, self.dscores), k)
        params.write(visit.work, Pair(dq, None), params.results)

    def differentiate_keys(self) -> Pair:
        gradients, lefts = [], (self.dscores, self.weights)
        for left, right, operand in zip(lefts, self.queries, self.args.queries, strict=True):
            product = self.product(operand.width)
            gradients.append(product.accumulator())
            product.issue(gradients[-1], left.T, right)
        return Pair(*gradients)

    def write(self, batch: Index, gradients: Pair) -> None:
        self.args.params.write(self.visit(batch).work, gradients, self.args.results)

    def _to_smem(self, acc: Accumulator, tile: SmemTile) -> Fragment:
        fragment = Fragment.empty(self.dtype, acc.warp_tile)
        fragment.convert(acc)
        fragment.store(tile, stmatrix=False)
        return fragment
