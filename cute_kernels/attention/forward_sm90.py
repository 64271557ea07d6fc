"""Attention forward on Hopper. One CTA stays on each SM and works through its tiles of queries.

Warps
    consumers   Two to four warpgroups, with 64 queries each. A step starts Q·Kᵀ for one block of
                keys and P·V for the block before, and computes the softmax of the first while the
                second runs. Steps run on across tiles: one tile's last P·V goes with the next one's
                first Q·Kᵀ.
    producers   Three warps of the last warpgroup load Q, K and V with TMA, each at its own pace.
                The fourth deals the jobs.

Barriers
    jobs, q     One step for each tile.
    k, v        One step for each block of keys, counted across tiles.
    turns       One warpgroup at a time starts its products, so its softmax falls into the others'
                time on the tensor cores.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_kernels.attention.config import ForwardKernel
from cute_kernels.attention.extras import Window
from cute_kernels.attention.jobs_sm90 import Jobs
from cute_kernels.attention.problem import Problem, forward_arguments, per_head
from cute_kernels.attention.softmax import Softmax
from cute_kernels.attention.walk import Job
from cute_kernels.device import barriers, gmem, ptx, tma
from cute_kernels.device.barriers import WARPGROUP, Turns
from cute_kernels.device.integers import Index
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import Stream, TmaOperand
from cute_kernels.gemm.blocks.store import TmaStore


@dataclass(frozen=True)
class Arguments:
    q: TmaOperand
    k: TmaOperand
    v: TmaOperand
    out: TmaStore
    problem: Problem


@dataclass(frozen=True)
class Buffers:
    jobs: Jobs
    q: Stream
    k: Stream
    v: Stream
    out: Tile


def products(config: ForwardKernel, warp: Int32) -> tuple[Wgmma, Wgmma]:
    """Q·Kᵀ and P·V."""
    tile, dtype, grid = config.tile, gmem.DTYPES[config.dtype], (config.tile.warps // 4, 1)
    qk = Wgmma(dtype, (tile.queries, tile.keys), grid, warp)
    return qk, Wgmma(dtype, (tile.queries, config.v_dim), grid, warp)


class Forward:
    def __init__(self, config: ForwardKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return forward_arguments(self.config)

    @cute.jit
    def __call__(
        self,
        inputs: tuple,
        out: cute.Tensor,
        lse: cute.Tensor,
        scale: Float32,
        window: tuple,
        sm_count: Int32,
        picked: Any,
        stream: CUstream,
    ) -> None:
        config, tile, (q, k, v) = self.config, self.tile, inputs
        problem = Problem.of(config, (q, k, out, lse), scale, Window(*window), sm_count, picked)
        tma.bind_context()
        args = Arguments(
            q=TmaOperand.of(per_head(q), tile.queries, config.dim),
            k=TmaOperand.of(per_head(k), tile.keys, config.dim),
            v=TmaOperand.of(per_head(v), tile.keys, config.v_dim),
            out=TmaStore.of(problem.out, tile.store_slots),
            problem=problem,
        )
        self.kernel.set_name_prefix(config.name)
        self.kernel(args).launch(
            grid=(args.problem.walk.schedule.ctas, 1, 1),
            block=(32 * tile.warps + WARPGROUP, 1, 1),
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, warp, smem = self.tile, ptx.warp(), SharedMemory(self.config.smem_bytes)
        walk = args.problem.walk
        buffers = Buffers(
            jobs=Jobs.allocate(smem, walk, readers=tile.warps + 3),
            q=Stream.allocate(smem, args.q, tile.q_stages, tile.warps),
            k=Stream.allocate(smem, args.k, tile.stages, tile.warps),
            v=Stream.allocate(smem, args.v, tile.stages, tile.warps, walk.has_gaps(1)),
            out=args.out.allocate(smem, tile.warps, warp),
        )
        if warp == tile.warps:
            buffers.jobs.ring.initialize()
            buffers.q.initialize()
            buffers.k.initialize()
            buffers.v.initialize()
        barriers.publish_barriers()
        barriers.follow_previous_kernel()

        producer_registers, consumer_registers = barriers.register_budget(tile.warps // 4)
        if warp < tile.warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            self.consume(buffers.jobs, Consumer.of(self.config, args, buffers, warp))
            args.out.finish()
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            if warp == tile.warps:
                self.produce_queries(buffers.jobs, buffers.q)
            elif warp == tile.warps + 1:
                self.produce_blocks(args.problem, buffers.jobs, buffers.k)
            elif warp == tile.warps + 2:
                self.produce_blocks(args.problem, buffers.jobs, buffers.v)
            else:
                buffers.jobs.deal(args.problem.write_empty)

    @cute.jit
    def produce_queries(self, jobs: Jobs, q: Stream) -> None:
        number, job = Int32(0), jobs.take(0)
        while job.blocks > 0:
            q.load(number, jobs.walk.origin(job))
            number += 1
            job = jobs.take(number)

    @cute.jit
    def produce_blocks(self, problem: Problem, jobs: Jobs, stream: Stream) -> None:
        number, step, job = Int32(0), Int32(0), jobs.take(0)
        while job.blocks > 0:
            for i in cutlass.range(job.blocks, unroll=1):
                block = jobs.walk.block(job, i)
                # The mask overwrites what K's gaps give, so only V's stream has a landing.
                gaps = jobs.walk.gaps(job, block) if const_expr(stream.landing) else None
                stream.load(step + i, problem.kv_origin(job, block), gaps)
            number, step = number + 1, step + job.blocks
            job = jobs.take(number)

    @cute.jit
    def consume(self, jobs: Jobs, consumer: "Consumer") -> None:
        number, step, job = Int32(0), Int32(0), jobs.take(0)
        if job.blocks > 0:
            consumer.open(job)
            while job.blocks > 0:
                for i in cutlass.range(1, job.blocks, unroll=1):
                    consumer.advance(job, number, step + i, i)
                number, step = number + 1, step + job.blocks
                following = jobs.take(number)
                if following.blocks > 0:
                    consumer.cross(job, following, number, step)
                else:
                    consumer.close(job, step)
                job = following


@dataclass(frozen=True)
class Consumer:
    """A consumer warpgroup's registers and steps.

    Between steps, `weights` holds the block whose P·V has yet to start. `number` counts the CTA's
    jobs, and `step` its blocks.
    """

    problem: Problem
    store: TmaStore
    buffers: Buffers
    turns: Turns
    qk: Wgmma
    pv: Wgmma
    scores: Accumulator
    weights: Fragment
    out: Accumulator
    softmax: Softmax

    @staticmethod
    def of(config: ForwardKernel, args: Arguments, buffers: Buffers, warp: Int32) -> "Consumer":
        qk, pv = products(config, warp)
        return Consumer(
            args.problem,
            args.out,
            buffers,
            Turns(warp >> 2, config.tile.warps // 4),
            qk,
            pv,
            scores=qk.accumulator(),
            weights=pv.fragment(config.tile.keys),
            out=pv.accumulator(),
            softmax=Softmax.empty(args.problem.scale, qk.share),
        )

    def open(self, job: Job) -> None:
        """The CTA's first block."""
        block = self.problem.walk.block(job, 0)
        self.turns.start()
        self._start_scores(self.buffers.q.wait(0), 0)
        self.turns.pass_on()
        self._finish_scores(0, 0, last=job.blocks == 1, pending=0)
        self.problem.shape_scores(self.scores, job, block)
        self.softmax.start(self.scores)
        self.problem.drop(self.scores, job, block)
        self.weights.convert(self.scores)

    @cute.jit
    def advance(self, job: Job, number: Int32, step: Int32, i: Int32) -> None:
        """The job's `i`-th block, for `i` > 0."""
        block = self.problem.walk.block(job, i)
        self._start_scores(self.buffers.q[number], step)
        self._start_output(step - 1, add=i > 1)
        self._finish_scores(number, step, last=job.blocks == i + 1, pending=1)
        self.problem.shape_scores(self.scores, job, block)
        stale = self.softmax.advance(self.scores)
        self.problem.drop(self.scores, job, block)
        # The branch also keeps ptxas from lifting the wait for P·V above the exponentials.
        if stale:
            self.pv.wait(self.out)
            self.softmax.correct(self.out)
        self._finish_output(step - 1)
        self.weights.convert(self.scores)

    def cross(self, job: Job, following: Job, number: Int32, step: Int32) -> None:
        """The end of one tile and the first block of the following one."""
        block = self.problem.walk.block(following, 0)
        self._start_scores(self.buffers.q.wait(number), step)
        self._start_output(step - 1, add=job.blocks > 1)
        factors = self.problem.finish(self.softmax, self.out.share, job)
        self._finish_scores(number, step, last=following.blocks == 1, pending=1)
        self.problem.shape_scores(self.scores, following, block)
        self.softmax.start(self.scores)
        self.problem.drop(self.scores, following, block)
        self._finish_output(step - 1)
        self.weights.convert(self.scores)
        self._write(job, factors)

    def close(self, job: Job, step: Int32) -> None:
        """The end of the CTA's last tile."""
        self.turns.wait()
        self._start_output(step - 1, add=job.blocks > 1)
        factors = self.problem.finish(self.softmax, self.out.share, job)
        self.pv.wait(self.out)
        self._write(job, factors)

    def _start_scores(self, q: Tile, step: Index) -> None:
        k = self.buffers.k.wait(step)
        self.turns.wait()
        self.qk.issue(self.scores, q, k.T)

    def _start_output(self, step: Index, add: Boolean) -> None:
        self.pv.issue(self.out, self.weights, self.buffers.v.wait(step), add)
        self.turns.pass_on()

    def _finish_scores(self, number: Index, step: Index, last: Boolean, pending: int) -> None:
        self.qk.wait(self.scores, pending=pending)
        self.buffers.k.release(step)
        self.buffers.q.ring.release(number, when=last)

    def _finish_output(self, step: Index) -> None:
        self.pv.wait(self.out)
        self.buffers.v.release(step)

    def _write(self, job: Job, factors: list[Float32]) -> None:
        walk = self.problem.walk
        self.problem.normalise(self.out, factors)
        self.store.until(walk.spans(job)[0].end).write(self.out, walk.origin(job), self.buffers.out)
