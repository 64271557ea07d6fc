"""Attention backward on Hopper. `backward_problem` has the formulas and the words.

One CTA stays on each SM and works through its held tiles.

Warps
    consumers   Two warpgroups, with 64 held tokens each. With those as the rows of the scores, P
                and dS are already the register operands of dV and dK. `dq_sm90` has dQ.
    producers   Three warps of the last warpgroup load the held pair, the passing `x` with the
                statistics, and the passing `y`. The fourth deals the jobs.

Barriers
    jobs, held  One step for each tile.
    passing     One step for each block, counted across tiles.
    turns       With dQ, one warpgroup at a time starts dQ and dV and stores dS, while the other
                works on its scores. That also orders their use of the two buffers for dS.

Products of 64 columns with both operands in shared memory take all of its bandwidth, and loads and
stores wait for their end. So dS and dQ are stored during products that take half: dV and, if it
starts within the turn, dK.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

from cute_kernels.attention.backward_problem import (
    STATISTICS_BYTES,
    BackwardProblem,
    Pair,
    Products,
    Statistics,
    Visit,
    backward_arguments,
    sides,
)
from cute_kernels.attention.config import BackwardKernel
from cute_kernels.attention.dq_sm90 import LateDq
from cute_kernels.attention.extras import Window
from cute_kernels.attention.jobs_sm90 import Jobs
from cute_kernels.attention.walk import Job
from cute_kernels.device import barriers, gmem, ptx, tma
from cute_kernels.device.barriers import WARPGROUP, Turns
from cute_kernels.device.integers import Flag, Index
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import Stream, TmaOperand
from cute_kernels.gemm.blocks.sizes import STORE_SLOT_BYTES, round_up
from cute_kernels.gemm.blocks.store import TmaStore


@dataclass(frozen=True)
class Arguments:
    held: Pair  # of TmaOperand
    passing: Pair
    results: Pair  # of TmaStore, DirectStore or None
    problem: BackwardProblem


@dataclass(frozen=True)
class Buffers:
    jobs: Jobs
    held: Pair  # of Stream; dV alone needs no `y`
    passing: Pair
    statistics: Int32  # in stages, like the passing `x`
    results: Tile | None
    dscores: Tile | None

    def streams(self) -> list[Stream]:
        return [stream for stream in (*self.held, *self.passing) if stream is not None]

    def statistics_at(self, step: Index) -> Int32:
        x = self.passing.x
        return self.statistics + x.ring.stage(step) * (x.tiles.lines * STATISTICS_BYTES)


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
        scale: Float32,
        window: tuple,
        sm_count: Int32,
        picked: Any,
        stream: CUstream,
    ) -> None:
        config, tile, tensors = self.config, self.tile, (*inputs, statistics, *gradients)
        problem = BackwardProblem.of(config, tensors, scale, Window(*window), sm_count, picked)
        args = self.describe(tensors, problem)
        self.kernel.set_name_prefix(config.name)
        self.kernel(args).launch(
            grid=(args.problem.walk.schedule.ctas, 1, 1),
            block=(32 * tile.warps + WARPGROUP, 1, 1),
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    def describe(self, tensors: tuple[Any, ...], problem: BackwardProblem) -> Arguments:
        config, tile = self.config, self.tile
        tma.bind_context()
        held, passing = (
            Pair(TmaOperand.of(x, lines, config.dim), TmaOperand.of(y, lines, config.v_dim))
            for (x, y), lines in zip(sides(config, tensors), (tile.held, tile.passing), strict=True)
        )
        results = problem.results
        if tile.store_slots:
            results = Pair(*(r and TmaStore.of(r, tile.store_slots) for r in results))
        return Arguments(held, passing, results, problem)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        warps, warp = self.tile.warps, ptx.warp()
        buffers = self.allocate(args, warp)
        if warp == warps:
            self.initialize(buffers)
        barriers.publish_barriers()
        barriers.follow_previous_kernel()

        producer_registers, consumer_registers = barriers.register_budget(2)
        if warp < warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            self.consume(args.problem, buffers.jobs, Consumer.of(self.config, args, buffers, warp))
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            if warp == warps:
                self.produce_held(args.problem, buffers)
            elif warp == warps + 1:
                self.produce_passing(
                    args.problem, buffers, buffers.passing.x, self.config.holds_keys
                )
            elif warp == warps + 2:
                self.produce_passing(args.problem, buffers, buffers.passing.y, False)
            else:
                buffers.jobs.deal(args.problem.write_empty)

    def allocate(self, args: Arguments, warp: Int32) -> Buffers:
        config, tile, smem = self.config, self.tile, SharedMemory(self.config.smem_bytes)
        walk, store = args.problem.walk, args.results.x or args.results.y

        def stream(operand: TmaOperand, stages: int, side: int) -> Stream:
            return Stream.allocate(smem, operand, stages, tile.warps, walk.has_gaps(side))

        held_y = None if config.gradients == "v" else stream(args.held.y, 1, 0)
        return Buffers(
            jobs=Jobs.allocate(smem, walk, readers=tile.warps + 3),
            held=Pair(stream(args.held.x, tile.held_stages, 0), held_y),
            passing=Pair(*(stream(operand, tile.stages, 1) for operand in args.passing)),
            statistics=smem.take(tile.stages * tile.passing * STATISTICS_BYTES),
            results=self.output_buffers(smem, warp) if store and tile.store_slots else None,
            dscores=smem.tile(tile.passing, tile.held, 2).T if config.gradients == "qkv" else None,
        )

    def output_buffers(self, smem: SharedMemory, warp: Int32) -> Tile:
        """This warp's, as `TmaStore` takes them."""
        size = self.tile.store_bytes(self.config.dim, self.config.gradients)
        own = smem.tile(size // 128, 64, self.tile.warps).stage(warp)
        return replace(own, lines=16, panel_bytes=STORE_SLOT_BYTES)

    def initialize(self, buffers: Buffers) -> None:
        buffers.jobs.ring.initialize()
        for stream in buffers.streams():
            stream.initialize()

    @cute.jit
    def produce_held(self, problem: BackwardProblem, buffers: Buffers) -> None:
        x, y = buffers.held
        order = (y, x) if const_expr(x.ring.stages == 1) else (x, y)  # as they come free
        number, job = Int32(0), buffers.jobs.take(0)
        while job.blocks > 0:
            for i in cutlass.range_constexpr(2):
                if const_expr(order[i] is not None):
                    order[i].load(number, problem.held_origin(job), problem.walk.gaps(job))
            number += 1
            job = buffers.jobs.take(number)

    @cute.jit
    def produce_passing(
        self, problem: BackwardProblem, buffers: Buffers, stream: Stream, statistics: bool
    ) -> None:
        size = self.tile.passing * STATISTICS_BYTES * statistics
        number, step, job = Int32(0), Int32(0), buffers.jobs.take(0)
        while job.blocks > 0:
            for i in cutlass.range(problem.visits(job), unroll=1):
                visit = problem.nth_visit(job, number, i)
                gaps = problem.walk.gaps(job, visit.block)
                full = stream.load(step, problem.passing_origin(visit), gaps, size)
                if const_expr(statistics):
                    source = problem.block_statistics(visit)
                    with cute.arch.elect_one():
                        barriers.order_after_reads()
                        tma.load_bytes(buffers.statistics_at(step), source, size, full)
                step += 1
            number += 1
            job = buffers.jobs.take(number)

    @cute.jit
    def consume(self, problem: BackwardProblem, jobs: Jobs, consumer: "Consumer") -> None:
        number, step, job = Int32(0), Int32(0), jobs.take(0)
        consumer.turns.start()
        while job.blocks > 0:
            held = consumer.open(job, number)
            for i in cutlass.range(problem.visits(job), unroll=1):
                consumer.advance(held, step, i)
                step += 1
            consumer.close(job, number, step)
            number += 1
            job = jobs.take(number)
        consumer.finish(number, step)


@dataclass(frozen=True)
class Held:
    """What stays the same throughout a job."""

    job: Job
    number: Index
    x: Tile
    y: Tile | None
    statistics: Statistics | None


@dataclass(frozen=True)
class Consumer:
    """A consumer warpgroup's registers and steps. `dx` and `dy` are the held side's gradients."""

    problem: BackwardProblem
    stores: Pair
    buffers: Buffers
    turns: Turns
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
            dq = LateDq.of(mmas.dq, buffers.dscores, buffers.results.address)
        turns = Turns(warp >> 2, 2 if dq else 1)
        return Consumer(args.problem, stores, buffers, turns, mmas, dx, dy, dq)

    @property
    def gradients(self) -> list[Accumulator]:
        return [gradient for gradient in (self.dx, self.dy) if gradient]

    @property
    def dq_crosses_jobs(self) -> bool:
        """Whether a job's last dQ can wait for the next job, whose keys need a second stage."""
        return self.dq is not None and self.buffers.held.x.ring.stages > 1

    def open(self, job: Job, number: Int32) -> Held:
        problem, share = self.problem, self.products.scores.share
        statistics = None if problem.holds_keys else problem.row_statistics(job, share)
        for gradient in self.gradients:
            gradient.clear()
        x, y = (stream and stream.wait(number) for stream in self.buffers.held)
        return Held(job, number, x, y, statistics)

    def advance(self, held: Held, step: Int32, i: Int32) -> None:
        """The job's `i`-th visit."""
        visit = self.problem.nth_visit(held.job, held.number, i)
        last = i + 1 == self.problem.visits(held.job)
        weights, dscores = self._compute_scores(held, visit, step, last)
        if self.dq:
            self._add_with_dq(self.dq, held, visit, step, (weights, dscores), i == 0)
        else:
            self._start_dy(weights, step)
            self._start_dx(dscores, step)
        Wgmma.wait(*self.gradients)
        for stream in self.buffers.passing:
            stream.release(step)

    def _add_with_dq(
        self,
        late: LateDq,
        held: Held,
        visit: Visit,
        step: Index,
        scores: tuple[Fragment, Fragment],
        first: Flag,
    ) -> None:
        """Starts this block's dV and dK, and ends the dQ of the block before."""
        keys, cols, (weights, dscores) = self.buffers.held.x, self.products.scores.cols, scores
        number = held.number + Int32(first)  # the job before had the other stage, if any
        if cols > 64 or self.problem.walk.masks or self.problem.changes:
            ptx.end_block()  # or ptxas moves so much across the turn that registers spill
        self.turns.wait()
        dq = late.start(step, keys[number])
        self._start_dy(weights, step)
        if cols % 64:  # each of these orders is the fastest for its tiles, by up to 5%
            self._start_dx(dscores, step)
            late.keep(step, dscores)
            Wgmma.wait(dq, pending=2)
            self.turns.pass_on()
            late.stage(dq)
        else:
            late.keep(step, dscores)
            Wgmma.wait(dq, pending=1)
            late.stage(dq)
            self.turns.pass_on()
            self._start_dx(dscores, step)
        if self.dq_crosses_jobs:
            keys.ring.release(number, when=first & (step > 0))
        late.send()
        late.aim(self.problem.sums(visit))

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
        problem, buffers, mma = self.problem, self.buffers, self.products.scores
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
            buffers.held.y.ring.release(0, when=last)
            return dweights

        mma.wait(scores, pending=1 if held.y else 0)
        if problem.derive(scores, finish_dweights if held.y else None, statistics, visit):
            dscores.convert(dweights)
        weights.convert(scores)
        return weights, dscores

    def close(self, job: Job, number: Int32, steps: Int32) -> None:
        if not self.dq:
            self.buffers.held.x.release(number)
        elif not self.dq_crosses_jobs:
            self.dq.settle(steps, self.buffers.held.x, number, self.turns)
        self.problem.write(job, Pair(self.dx, self.dy), self.stores, self.buffers.results)

    def finish(self, jobs: Int32, steps: Int32) -> None:
        """After the CTA's last job."""
        if self.dq and self.dq_crosses_jobs:
            self.dq.settle(steps, self.buffers.held.x, jobs + 1, self.turns)
        cute.arch.cp_async_bulk_wait_group(0, read=True)
