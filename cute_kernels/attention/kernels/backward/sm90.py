"""Attention backward on Hopper. `common` has the formulas and the words.

One CTA stays on each SM and works through the held tiles that it claims.

Warps
    consumers   Two warpgroups, with 64 held tokens each. With those as the rows of the scores, P
                and dS are already the register operands of dV and dK. `LateDq` has dQ.
    producers   Three warps of the last warpgroup load the held pair, the passing `x` with the
                statistics, and the passing `y` with any bias. The fourth fills the work queue.
                With `turns` it also loads the held pair, and the first is the keeper.

Barriers
    queue       One step for each work tile.
    held        Likewise.
    passing     One step for each block, counted across tiles.
    ping_pong   With dQ, one warpgroup at a time starts dQ and a gradient and stores dS, while the
                other works on its scores. That also orders their use of the two buffers for dS.

Products of 64 columns with both operands in shared memory take all of its bandwidth, and loads and
stores wait for their end. So dS and dQ are stored during products that take half: one of dV and dK,
or both.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute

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
from cute_kernels.attention.kernels.backward.config import BackwardKernel
from cute_kernels.attention.kernels.backward.dq import LateDq
from cute_kernels.attention.kernels.backward.turns import Keeper, Turns
from cute_kernels.attention.kernels.bias.tiles import BiasOperand, BiasPipeline, read_by
from cute_kernels.attention.kernels.block_info import WorkTile
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.work_queue import WorkQueue
from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Flag, Index
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import (
    WARPGROUP,
    PingPong,
    follow_previous_kernel,
    order_after_reads,
    publish_barriers,
    register_budget,
)
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import TmaOperand, TmaPipeline
from cute_kernels.gemm.blocks.sizes import STORE_SLOT_BYTES, round_up
from cute_kernels.gemm.blocks.store import TmaStore


@dataclass(frozen=True)
class Arguments:
    held: Pair  # of TmaOperand
    passing: Pair
    results: Pair  # of TmaStore, DirectStore or None
    bias: BiasOperand | None
    params: Params


@dataclass(frozen=True)
class Buffers:
    queue: WorkQueue
    held: Pair  # of TmaPipeline; dV alone needs no `y`
    passing: Pair
    statistics: Int32  # in stages, like the passing `x`
    results: SmemTile | None
    dscores: SmemTile | None
    bias: Any = None  # a `BiasPipeline`
    keeper: Any = None

    def pipes(self) -> list[Any]:
        return [x for x in (*self.held, *self.passing, self.bias, self.keeper) if x is not None]

    def statistics_at(self, step: Index) -> Int32:
        x = self.passing.x
        return self.statistics + x.pipeline.stage(step) * (x.tiles.lines * STATISTICS_BYTES)


def products(config: BackwardKernel, warp: Int32) -> Products:
    tile, dtype = config.tile, gmem.DTYPES[config.dtype]
    widths = tile.passing, config.dim, config.v_dim
    scores, dx, dy = (Wgmma(dtype, (tile.held, width), (2, 1), warp) for width in widths)
    # The warpgroups split dQ's transpose by rows if there are enough, else by columns.
    rows = round_up(config.dim, 64)
    dq = Wgmma(dtype, (rows, tile.passing), (2, 1) if rows > 64 else (1, 2), warp)
    return Products(scores, dx, dy, dq)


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
        params = Params.of(config, tensors, numbers, aux)
        args = self.describe(tensors, params)
        launch(
            self.kernel,
            (args,),
            config.name,
            ctas=args.params.block_info.scheduler.ctas,
            threads=32 * tile.warps + WARPGROUP,
            stream=stream,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
        )

    def describe(self, tensors: tuple[Any, ...], params: Params) -> Arguments:
        config, tile = self.config, self.tile
        tma.bind_context()
        held, passing = (
            Pair(TmaOperand.of(x, lines, config.dim), TmaOperand.of(y, lines, config.v_dim))
            for (x, y), lines in zip(sides(config, tensors), (tile.held, tile.passing), strict=True)
        )
        results = params.results
        if tile.store_slots:
            results = Pair(*(r and TmaStore.of(r, tile.store_slots) for r in results))
        bias = BiasOperand.of(params, (64, tile.passing)) if config.bias_stages else None
        return Arguments(held, passing, results, bias, params)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        warps, warp = self.tile.warps, ptx.warp()
        buffers = self.allocate(args, warp)
        if warp == warps:
            self.initialize(buffers)
        publish_barriers()
        follow_previous_kernel()

        producer_registers, consumer_registers = register_budget(2)
        if warp < warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            self.consume(args.params, buffers.queue, Consumer.of(self.config, args, buffers, warp))
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            self.produce(args.params, buffers, warp)

    @cute.jit
    def produce(self, params: Params, buffers: Buffers, warp: Int32) -> None:
        warps, ordered = self.tile.warps, self.config.ordered
        if warp == warps:
            if const_expr(ordered):
                buffers.keeper.keep()
            else:
                self.produce_held(params, buffers)
        elif warp == warps + 1:
            self.produce_passing(params, buffers, buffers.passing.x, True)
        elif warp == warps + 2:
            self.produce_passing(params, buffers, buffers.passing.y, False)
        elif const_expr(ordered):
            buffers.queue.produce(params.write_empty, partial(self.load_held, params, buffers))
        else:
            buffers.queue.produce(params.write_empty)

    def allocate(self, args: Arguments, warp: Int32) -> Buffers:
        config, tile, smem = self.config, self.tile, SharedMemory(self.config.smem_bytes)
        block_info, store = args.params.block_info, args.results.x or args.results.y

        def pipe(operand: TmaOperand, stages: int, side: int) -> TmaPipeline:
            zero_fill = block_info.has_zero_fill(side)
            return TmaPipeline.allocate(smem, operand, stages, tile.warps, zero_fill)

        held_y = None if config.gradients == "v" else pipe(args.held.y, 1, 0)
        return Buffers(
            queue=WorkQueue.allocate(smem, block_info, readers=tile.warps + 3 - config.ordered),
            held=Pair(pipe(args.held.x, tile.held_stages, 0), held_y),
            passing=Pair(*(pipe(operand, tile.stages, 1) for operand in args.passing)),
            statistics=smem.take(tile.stages * tile.passing * STATISTICS_BYTES),
            results=self.output_buffers(smem, warp) if store and tile.store_slots else None,
            dscores=smem.tile(tile.passing, tile.held, 2).T if config.gradients == "qkv" else None,
            bias=BiasPipeline.allocate(smem, args.bias, config.bias_stages, 2),
            keeper=Keeper.allocate(smem, block_info) if config.ordered else None,
        )

    def output_buffers(self, smem: SharedMemory, warp: Int32) -> SmemTile:
        """This warp's, as `TmaStore` takes them."""
        size = self.tile.store_bytes(self.config.dim, self.config.gradients)
        own = smem.tile(size // 128, 64, self.tile.warps).stage(warp)
        return replace(own, lines=16, panel_bytes=STORE_SLOT_BYTES)

    def initialize(self, buffers: Buffers) -> None:
        buffers.queue.pipeline.initialize()
        for pipe in buffers.pipes():
            pipe.initialize()

    @cute.jit
    def produce_held(self, params: Params, buffers: Buffers) -> None:
        number, work = Int32(0), buffers.queue.take(0)
        while work.blocks > 0:
            self.load_held(params, buffers, number, work)
            number += 1
            work = buffers.queue.take(number)

    def load_held(self, params: Params, buffers: Buffers, number: Index, work: WorkTile) -> None:
        x, y = buffers.held
        for pipe in filter(None, (y, x) if x.pipeline.stages == 1 else (x, y)):  # as they come free
            pipe.load(number, params.held_origin(work), params.block_info.zero_fill(work))

    @cute.jit
    def produce_passing(
        self, params: Params, buffers: Buffers, pipe: TmaPipeline, is_x: bool
    ) -> None:
        queue, statistics = buffers.queue, is_x and self.config.holds_keys
        size = self.tile.passing * STATISTICS_BYTES * statistics
        number, step, work = Int32(0), Int32(0), queue.take(0, paces=is_x)
        while work.blocks > 0:
            for i in cutlass.range(params.visits(work), unroll=1):
                if const_expr(is_x):
                    queue.pace(i, params.visits(work))
                visit = params.nth_visit(work, i)
                zero_fill = params.block_info.zero_fill(work, visit.block)
                full = pipe.load(step, params.passing_origin(visit), zero_fill, size)
                if const_expr(statistics):
                    source = params.block_statistics(visit)
                    with cute.arch.elect_one():
                        order_after_reads()
                        tma.load_bytes(buffers.statistics_at(step), source, size, full)
                if const_expr(buffers.bias is not None and not is_x):
                    buffers.bias.load(step, params.block_start(visit))
                step += 1
            number += 1
            work = queue.take(number, paces=is_x)

    @cute.jit
    def consume(self, params: Params, queue: WorkQueue, consumer: "Consumer") -> None:
        number, step, work = Int32(0), Int32(0), queue.take(0)
        consumer.ping_pong.start()
        while work.blocks > 0:
            held = consumer.open(work, number)
            for i in cutlass.range(params.visits(work), unroll=1):
                consumer.advance(held, step, i)
                step += 1
            consumer.close(work, number, step)
            number += 1
            work = queue.take(number)
        consumer.finish(number, step)


@dataclass(frozen=True)
class Held:
    """What stays the same throughout a work tile."""

    work: WorkTile
    number: Index
    x: SmemTile
    y: SmemTile | None
    statistics: Statistics | None


@dataclass(frozen=True)
class Consumer:
    """A consumer warpgroup's registers and steps. `dx` and `dy` are the held side's gradients."""

    params: Params
    stores: Pair
    buffers: Buffers
    ping_pong: PingPong
    products: Products
    dx: Accumulator | None
    dy: Accumulator | None
    dq: LateDq | None

    @staticmethod
    def of(config: BackwardKernel, args: Arguments, buffers: Buffers, warp: Int32) -> "Consumer":
        mmas, stores = products(config, warp), args.results
        dx, dy = stores.x and mmas.dx.accumulator(), stores.y and mmas.dy.accumulator()
        dq = None
        if buffers.dscores and buffers.results:
            turns = buffers.keeper and Turns.of(buffers.keeper, args.params.dq_sums, warp)
            dq = LateDq.of(mmas.dq, buffers.dscores, buffers.results.address, turns)
        ping_pong = PingPong(warp >> 2, 2 if dq else 1)
        params = read_by(args.params, buffers.bias, warp >> 2)
        return Consumer(params, stores, buffers, ping_pong, mmas, dx, dy, dq)

    @property
    def gradients(self) -> list[Accumulator]:
        return [gradient for gradient in (self.dx, self.dy) if gradient]

    @property
    def dq_crosses_tiles(self) -> bool:
        """Whether a tile's last dQ can wait for the next tile, whose keys need a second stage."""
        return self.dq is not None and self.buffers.held.x.pipeline.stages > 1

    def open(self, work: WorkTile, number: Int32) -> Held:
        params, warp_tile = self.params, self.products.scores.warp_tile
        statistics = None if params.holds_keys else params.row_statistics(work, warp_tile)
        for gradient in self.gradients:
            gradient.clear()
        x, y = (pipe and pipe.wait(number) for pipe in self.buffers.held)
        return Held(work, number, x, y, statistics)

    def advance(self, held: Held, step: Int32, i: Int32) -> None:
        """The work tile's `i`-th visit."""
        visit = self.params.nth_visit(held.work, i)
        last = i + 1 == self.params.visits(held.work)
        weights, dscores = self._compute_scores(held, visit, step, last)
        if self.dq:
            self._add_with_dq(self.dq, held, visit, step, (weights, dscores), i == 0)
        else:
            self._start_dy(weights, step)
            self._start_dx(dscores, step)
            self._end_step(step, self.buffers.passing)

    def _add_with_dq(
        self,
        late: LateDq,
        held: Held,
        visit: Visit,
        step: Index,
        scores: tuple[Fragment, Fragment],
        first: Flag,
    ) -> None:
        """This block's dV and dK, and the dQ of the block before.

        Each order here is the fastest for its tiles, by up to 5%.
        """
        keys, cols, (weights, dscores) = self.buffers.held.x, self.products.scores.cols, scores
        number = held.number + Int32(first)  # the tile before had the other stage, if any
        has_options = bool(self.params.block_info.masks or self.params.score_mods)
        # The next step needs Q before dO. Other tiles have no registers for this order.
        frees_queries = cols > 64 and not (has_options or late.turns)
        # A warp that waits for its turn at the sums then holds up no load.
        sends_last = late.turns is not None and self.products.dx.cols > 64
        starts = partial(self._start_dy, weights, step), partial(self._start_dx, dscores, step)
        start_one, start_other = starts[::-1] if frees_queries else starts

        late.prepare()
        if cols > 64 or has_options:
            ptx.end_block()  # or ptxas moves so much across the turn that registers spill
        self.ping_pong.wait()
        dq = late.start(step, keys[number])
        start_one()
        if cols % 64:
            start_other()
            late.keep(step, dscores)
            Wgmma.wait(dq, pending=2)
            self.ping_pong.pass_on()
            late.stage(dq)
        else:
            late.keep(step, dscores)
            Wgmma.wait(dq, pending=1)
            late.stage(dq)
            self.ping_pong.pass_on()
            start_other()
        if frees_queries:
            Wgmma.wait(self.gradients[0], pending=1)
            self.buffers.passing.x.release(step)
        if self.dq_crosses_tiles:
            keys.pipeline.release(number, when=first & (step > 0))
        if sends_last:
            self._end_step(step, self.buffers.passing)
        late.send()
        late.aim(self.params.sums(visit), self.params.rank(visit))
        if not sends_last:
            self._end_step(step, self.buffers.passing[frees_queries:])

    def _end_step(self, step: Index, pipes: Sequence[TmaPipeline]) -> None:
        Wgmma.wait(*self.gradients)
        for pipe in pipes:
            pipe.release(step)

    def _start_dx(self, dscores: Fragment, step: Index) -> None:
        if self.dx:
            self.products.dx.issue(self.dx, dscores, self.buffers.passing.x[step], add=True)

    def _start_dy(self, weights: Fragment, step: Index) -> None:
        if self.dy:
            self.products.dy.issue(self.dy, weights, self.buffers.passing.y[step], add=True)

    def _compute_scores(
        self, held: Held, visit: Visit, step: Int32, last: Flag
    ) -> tuple[Fragment, Fragment]:
        """P and dS, as far as this pass needs them."""
        params, buffers, mma = self.params, self.buffers, self.products.scores
        statistics = held.statistics or Statistics(buffers.statistics_at(step), None)
        scores, dweights = mma.accumulator(), mma.accumulator()
        weights, dscores = mma.fragment(mma.cols), mma.fragment(mma.cols)

        x = buffers.passing.x.wait(step)
        mma.issue(scores, held.x, x.T)
        y = buffers.passing.y.wait(step)
        if held.y:
            mma.issue(dweights, held.y, y.T)

        def finish_dweights() -> Accumulator:
            mma.wait(dweights)
            buffers.held.y.pipeline.release(0, when=last)
            return dweights

        mma.wait(scores, pending=1 if held.y else 0)
        if params.derive(scores, finish_dweights if held.y else None, statistics, visit):
            dscores.convert(dweights)
        weights.convert(scores)
        return weights, dscores

    def close(self, work: WorkTile, number: Int32, steps: Int32) -> None:
        if not self.dq:
            self.buffers.held.x.release(number)
        elif not self.dq_crosses_tiles:
            self.dq.settle(steps, self.buffers.held.x, number, self.ping_pong)
        self.params.write(work, Pair(self.dx, self.dy), self.stores, self.buffers.results)

    def finish(self, tiles: Int32, steps: Int32) -> None:
        """After the CTA's last work tile."""
        if self.dq and self.dq_crosses_tiles:
            self.dq.settle(steps, self.buffers.held.x, tiles + 1, self.ping_pong)
        if self.dq and self.dq.turns:
            self.dq.turns.finish()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
