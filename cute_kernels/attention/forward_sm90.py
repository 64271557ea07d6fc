"""Attention forward on Hopper. One CTA stays on each SM and works through its tiles of queries.

Warps
    consumers   Two or three warpgroups, with 64 queries each. A step starts Q·Kᵀ for one block of
                keys and P·V for the block before, and computes the softmax of the first while the
                second runs. Steps run on across tiles: one tile's last P·V goes with the next one's
                first Q·Kᵀ.
    producers   Three warps of the last warpgroup load Q, K and V with TMA, each at its own pace.

Barriers
    q           One step for each tile.
    k, v        One step for each block of keys, counted across tiles.
    turns       One warpgroup at a time starts its products, so its softmax falls into the others'
                time on the tensor cores.

Blocks are visited from the last to the first, so the ragged edge and the diagonal come first.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_kernels.attention.config import ForwardKernel
from cute_kernels.attention.problem import Problem, forward_arguments, per_head
from cute_kernels.attention.schedule import Schedule
from cute_kernels.attention.softmax import Softmax, scale_rows
from cute_kernels.device import barriers, gmem, ptx
from cute_kernels.device.barriers import WARPGROUP, Ring, Turns
from cute_kernels.device.integers import Index, ceil_div
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import Stream, TmaOperand
from cute_kernels.gemm.blocks.store import DirectStore, TmaStore


@dataclass(frozen=True)
class Arguments:
    q: TmaOperand
    k: TmaOperand
    v: TmaOperand
    out: Any  # TmaStore or DirectStore
    problem: Problem
    schedule: Schedule


@dataclass(frozen=True)
class Job:
    """A tile of queries."""

    valid: Boolean
    origin: tuple[Index, ...]  # (first query, 0, head, batch)
    blocks: Int32


@dataclass(frozen=True)
class Buffers:
    q: Stream
    k: Stream
    v: Stream
    out: Tile | None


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
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        scale: Float32,
        diagonal: Int32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        config, tile = self.config, self.tile
        problem = Problem.of(q, k, lse, scale, diagonal)
        tiles = ceil_div(q.shape[1], tile.queries)
        if const_expr(tile.store_slots):
            store = TmaStore.of(per_head(out), tile.store_slots)
        else:
            store = DirectStore(per_head(out), whole_vectors=True)
        args = Arguments(
            q=TmaOperand.of(per_head(q), tile.queries, config.dim),
            k=TmaOperand.of(per_head(k), tile.keys, config.dim),
            v=TmaOperand.of(per_head(v), tile.keys, config.v_dim),
            out=store,
            problem=problem,
            schedule=Schedule.of(q.shape[0], q.shape[2], tiles, sm_count, problem.mask.uneven),
        )
        self.kernel.set_name_prefix(config.name)
        self.kernel(args).launch(
            grid=(args.schedule.ctas, 1, 1),
            block=(32 * tile.warps + WARPGROUP, 1, 1),
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, warp = self.tile, ptx.warp()
        buffers = self.allocate(args, warp)
        if warp == tile.warps:
            buffers.q.initialize()
            buffers.k.initialize()
            buffers.v.initialize()
        barriers.publish_barriers()
        barriers.follow_previous_kernel()

        producer_registers, consumer_registers = barriers.register_budget(tile.warps // 4)
        if warp < tile.warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            self.consume(args, Consumer.of(self.config, args, buffers, warp))
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            if warp == tile.warps:
                self.produce_queries(args, buffers.q)
            elif warp == tile.warps + 1:
                self.produce_blocks(args, buffers.k)
            elif warp == tile.warps + 2:
                self.produce_blocks(args, buffers.v)

    def allocate(self, args: Arguments, warp: Int32) -> Buffers:
        tile, smem = self.tile, SharedMemory(self.config.smem_bytes)
        out = args.out.allocate(smem, tile.warps, warp)
        operands = (args.q, tile.q_stages), (args.k, tile.stages), (args.v, tile.stages)
        tiles = [operand.allocate(smem, stages) for operand, stages in operands]
        q, k, v = (
            Stream(operand, memory, Ring.allocate(smem, stages, tile.warps))
            for (operand, stages), memory in zip(operands, tiles, strict=True)
        )
        return Buffers(q, k, v, out)

    def job(self, args: Arguments, round: Index) -> Job:
        """The one source of every warp's order of tiles and blocks."""
        work = args.schedule.work(cute.arch.block_idx()[0], round)
        first_query = work.tile * self.tile.queries
        blocks = args.problem.mask.key_blocks(first_query, self.tile.queries, self.tile.keys)
        return Job(work.valid, (first_query, Int32(0), work.head, work.batch), blocks)

    @cute.jit
    def produce_queries(self, args: Arguments, q: Stream) -> None:
        round = Int32(0)
        job = self.job(args, round)
        while job.valid:
            q.load(round, job.origin)
            round += 1
            job = self.job(args, round)

    @cute.jit
    def produce_blocks(self, args: Arguments, stream: Stream) -> None:
        round, step = Int32(0), Int32(0)
        job = self.job(args, round)
        while job.valid:
            head, batch = args.problem.kv_head(job.origin[2]), job.origin[3]
            for i in cutlass.range(job.blocks, unroll=1):
                stream.load(step, ((job.blocks - 1 - i) * self.tile.keys, 0, head, batch))
                step += 1
            round += 1
            job = self.job(args, round)

    @cute.jit
    def consume(self, args: Arguments, consumer: "Consumer") -> None:
        round, step = Int32(0), Int32(0)
        job = self.job(args, round)
        consumer.open(job)
        while job.valid:
            for i in range(1, job.blocks):
                consumer.advance(job, round, step + i, job.blocks - 1 - i)
            round, step = round + 1, step + job.blocks
            following = self.job(args, round)
            if following.valid:
                consumer.cross(job, following, round, step)
            else:
                consumer.close(job, step)
            job = following
        args.out.finish()


@dataclass(frozen=True)
class Consumer:
    """A consumer warpgroup's registers and steps.

    Between steps, `weights` holds the block whose P·V has yet to start.
    """

    config: ForwardKernel
    args: Arguments
    buffers: Buffers
    turns: Turns
    qk: Wgmma
    pv: Wgmma
    queries: Fragment | None
    scores: Accumulator
    weights: Fragment
    out: Accumulator
    softmax: Softmax

    @staticmethod
    def of(config: ForwardKernel, args: Arguments, buffers: Buffers, warp: Int32) -> "Consumer":
        tile, (qk, pv) = config.tile, products(config, warp)
        return Consumer(
            config,
            args,
            buffers,
            Turns(warp >> 2, tile.warps // 4 if tile.turns else 1),
            qk,
            pv,
            queries=qk.fragment(config.dim) if tile.q_in_registers else None,
            scores=qk.accumulator(),
            weights=pv.fragment(tile.keys),
            out=pv.accumulator(),
            softmax=Softmax.empty(args.problem.scale, qk.share),
        )

    def open(self, job: Job) -> None:
        """The CTA's first block."""
        self.turns.start()
        self._take_queries(0)
        self._start_scores(0, 0)
        self.turns.pass_on()
        self._finish_scores(job, 0, 0, job.blocks - 1, pending=0)
        self.softmax.start(self.scores)
        self.weights.convert(self.scores)

    @cute.jit
    def advance(self, job: Job, round: Int32, step: Int32, block: Int32) -> None:
        """A block after a tile's first."""
        self._start_scores(round, step)
        self._start_output(step - 1, add=block < job.blocks - 2)
        self._finish_scores(job, round, step, block, pending=1)
        stale = self.softmax.advance(self.scores)
        # The branch also keeps ptxas from lifting the wait for P·V above the exponentials.
        if stale:
            self.pv.wait(self.out)
            self.softmax.correct(self.out)
        self._finish_output(step - 1)
        self.weights.convert(self.scores)

    def cross(self, job: Job, following: Job, round: Int32, step: Int32) -> None:
        """The end of one tile and the first block of the following one."""
        self._take_queries(round)
        self._start_scores(round, step)
        self._start_output(step - 1, add=job.blocks > 1)
        factors = self._finish_softmax(job)
        self._finish_scores(following, round, step, following.blocks - 1, pending=1)
        self.softmax.start(self.scores)
        self._finish_output(step - 1)
        self.weights.convert(self.scores)
        self._write(job, factors)

    def close(self, job: Job, step: Int32) -> None:
        """The end of the CTA's last tile."""
        self.turns.wait()
        self._start_output(step - 1, add=job.blocks > 1)
        factors = self._finish_softmax(job)
        self.pv.wait(self.out)
        self._write(job, factors)

    def _take_queries(self, round: Index) -> None:
        q = self.buffers.q.wait(round)
        if self.queries is not None:
            self.queries.load(q)
            cute.arch.sync_warp()
            self.buffers.q.release(round)

    def _start_scores(self, round: Index, step: Index) -> None:
        k = self.buffers.k.wait(step)
        self.turns.wait()
        self.qk.issue(self.scores, self.queries or self.buffers.q[round], k.T)

    def _start_output(self, step: Index, add: Boolean) -> None:
        self.pv.issue(self.out, self.weights, self.buffers.v.wait(step), add)
        self.turns.pass_on()

    def _finish_scores(
        self, job: Job, round: Index, step: Index, block: Int32, pending: int
    ) -> None:
        self.qk.wait(self.scores, pending=pending)
        self.buffers.k.release(step)
        if self.queries is None:
            self.buffers.q.ring.release(round, when=block == 0)
        self.args.problem.scale.apply_ahead(self.scores)
        self.args.problem.mask.apply(self.scores, job.origin[0], block * self.config.tile.keys)

    def _finish_output(self, step: Index) -> None:
        self.pv.wait(self.out)
        self.buffers.v.release(step)

    def _finish_softmax(self, job: Job) -> list[Float32]:
        factors, lse = self.softmax.finish()
        self.args.problem.write_lse(lse, self.out.share, job.origin)
        return factors

    def _write(self, job: Job, factors: list[Float32]) -> None:
        scale_rows(self.out, factors)
        self.args.out.write(self.out, job.origin, self.buffers.out)
