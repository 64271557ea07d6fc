"""Attention forward on Hopper. One CTA stays on each SM and works through the tiles that it claims.

Warps
    consumers   Two to four warpgroups, with 64 queries each. A step starts Q·Kᵀ for one block of
                keys and P·V for the block before, and computes the softmax of the first while the
                second runs. Steps run on across tiles: one tile's last P·V goes with the next one's
                first Q·Kᵀ.
    producers   Three warps of the last warpgroup load Q, K and V with TMA, each at its own pace.
                The fourth fills the work queue.

Barriers
    queue, q    One step for each work tile.
    k, v        One step for each block of keys, counted across tiles.
    ping_pong   One warpgroup at a time starts its products, so its softmax falls into the others'
                time on the tensor cores.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels.arguments import per_head, seq_first
from cute_kernels.attention.kernels.block_info import WorkTile
from cute_kernels.attention.kernels.config import ForwardKernel
from cute_kernels.attention.kernels.forward.common import Params, forward_arguments
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.softmax import Softmax
from cute_kernels.attention.kernels.work_queue import WorkQueue
from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Index
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import (
    WARPGROUP,
    PingPong,
    follow_previous_kernel,
    publish_barriers,
    register_budget,
)
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import TmaOperand, TmaPipeline
from cute_kernels.gemm.blocks.store import TmaStore


@dataclass(frozen=True)
class Arguments:
    q: TmaOperand
    k: TmaOperand
    v: TmaOperand
    out: TmaStore
    params: Params


@dataclass(frozen=True)
class Buffers:
    queue: WorkQueue
    q: TmaPipeline
    k: TmaPipeline
    v: TmaPipeline
    out: SmemTile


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
        given: tuple,
        aux: Any,
        stream: CUstream,
    ) -> None:
        config, tile, numbers = self.config, self.tile, Numbers(*given)
        q, k, v, out = seq_first((*inputs, out), numbers.heads_first)
        params = Params.of(config, (q, k, out, lse), numbers, aux)
        tma.bind_context()
        args = Arguments(
            q=TmaOperand.of(per_head(q), tile.queries, config.dim),
            k=TmaOperand.of(per_head(k), tile.keys, config.dim),
            v=TmaOperand.of(per_head(v), tile.keys, config.v_dim),
            out=TmaStore.of(params.out, tile.store_slots),
            params=params,
        )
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

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, warp, smem = self.tile, ptx.warp(), SharedMemory(self.config.smem_bytes)
        block_info = args.params.block_info
        buffers = Buffers(
            queue=WorkQueue.allocate(smem, block_info, readers=tile.warps + 3),
            q=TmaPipeline.allocate(smem, args.q, tile.q_stages, tile.warps),
            k=TmaPipeline.allocate(smem, args.k, tile.stages, tile.warps),
            v=TmaPipeline.allocate(
                smem, args.v, tile.stages, tile.warps, block_info.has_zero_fill(1)
            ),
            out=args.out.allocate(smem, tile.warps, warp),
        )
        if warp == tile.warps:
            buffers.queue.pipeline.initialize()
            buffers.q.initialize()
            buffers.k.initialize()
            buffers.v.initialize()
        publish_barriers()
        follow_previous_kernel()

        producer_registers, consumer_registers = register_budget(tile.warps // 4)
        if warp < tile.warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            self.consume(buffers.queue, Consumer.of(self.config, args, buffers, warp))
            args.out.finish()
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            if warp == tile.warps:
                self.produce_queries(buffers.queue, buffers.q)
            elif warp == tile.warps + 1:
                self.produce_blocks(args.params, buffers.queue, buffers.k, True)
            elif warp == tile.warps + 2:
                self.produce_blocks(args.params, buffers.queue, buffers.v, False)
            else:
                buffers.queue.produce(args.params.write_empty)

    @cute.jit
    def produce_queries(self, queue: WorkQueue, q: TmaPipeline) -> None:
        number, work = Int32(0), queue.take(0)
        while work.blocks > 0:
            q.load(number, queue.block_info.origin(work))
            number += 1
            work = queue.take(number)

    @cute.jit
    def produce_blocks(
        self, params: Params, queue: WorkQueue, pipe: TmaPipeline, paces: bool
    ) -> None:
        number, step, work = Int32(0), Int32(0), queue.take(0, paces)
        while work.blocks > 0:
            for i in cutlass.range(work.blocks, unroll=1):
                if const_expr(paces):
                    queue.pace(i, work.blocks)
                block = queue.block_info.block(work, i)
                # K needs no zero fill: the mask overwrites its scores. Only V has a landing.
                zero_fill = (
                    queue.block_info.zero_fill(work, block) if const_expr(pipe.landing) else None
                )
                pipe.load(step + i, params.kv_origin(work, block), zero_fill)
            number, step = number + 1, step + work.blocks
            work = queue.take(number, paces)

    @cute.jit
    def consume(self, queue: WorkQueue, consumer: "Consumer") -> None:
        number, step, work = Int32(0), Int32(0), queue.take(0)
        if work.blocks > 0:
            consumer.open(work)
            while work.blocks > 0:
                for i in cutlass.range(1, work.blocks, unroll=1):
                    consumer.advance(work, number, step + i, i)
                number, step = number + 1, step + work.blocks
                following = queue.take(number)
                if following.blocks > 0:
                    consumer.cross(work, following, number, step)
                else:
                    consumer.close(work, step)
                work = following


@dataclass(frozen=True)
class Consumer:
    """A consumer warpgroup's registers and steps.

    Between steps, `weights` holds the block whose P·V has yet to start. `number` counts the CTA's
    work tiles, and `step` its blocks.
    """

    params: Params
    store: TmaStore
    buffers: Buffers
    ping_pong: PingPong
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
            args.params,
            args.out,
            buffers,
            PingPong(warp >> 2, config.tile.warps // 4),
            qk,
            pv,
            scores=qk.accumulator(),
            weights=pv.fragment(config.tile.keys),
            out=pv.accumulator(),
            softmax=Softmax.empty(args.params.scale, qk.warp_tile),
        )

    def open(self, work: WorkTile) -> None:
        """The CTA's first block."""
        block = self.params.block_info.block(work, 0)
        self.ping_pong.start()
        self._start_scores(self.buffers.q.wait(0), 0)
        self.ping_pong.pass_on()
        self._finish_scores(0, 0, last=work.blocks == 1, pending=0)
        self.params.apply_mods_and_mask(self.scores, work, block)
        self.softmax.start(self.scores)
        self.params.drop(self.scores, work, block)
        self.weights.convert(self.scores)

    @cute.jit
    def advance(self, work: WorkTile, number: Int32, step: Int32, i: Int32) -> None:
        """The work tile's `i`-th block, for `i` > 0."""
        block = self.params.block_info.block(work, i)
        self._start_scores(self.buffers.q[number], step)
        self._start_output(step - 1, add=i > 1)
        self._finish_scores(number, step, last=work.blocks == i + 1, pending=1)
        self.params.apply_mods_and_mask(self.scores, work, block)
        stale = self.softmax.advance(self.scores)
        self.params.drop(self.scores, work, block)
        # The branch also keeps ptxas from lifting the wait for P·V above the exponentials.
        if stale:
            self.pv.wait(self.out)
            self.softmax.correct(self.out)
        self._finish_output(step - 1)
        self.weights.convert(self.scores)

    def cross(self, work: WorkTile, following: WorkTile, number: Int32, step: Int32) -> None:
        """The end of one tile and the first block of the following one."""
        block = self.params.block_info.block(following, 0)
        self._start_scores(self.buffers.q.wait(number), step)
        self._start_output(step - 1, add=work.blocks > 1)
        factors = self.params.finish(self.softmax, self.out.warp_tile, work)
        self._finish_scores(number, step, last=following.blocks == 1, pending=1)
        self.params.apply_mods_and_mask(self.scores, following, block)
        self.softmax.start(self.scores)
        self.params.drop(self.scores, following, block)
        self._finish_output(step - 1)
        self.weights.convert(self.scores)
        self._write(work, factors)

    def close(self, work: WorkTile, step: Int32) -> None:
        """The end of the CTA's last tile."""
        self.ping_pong.wait()
        self._start_output(step - 1, add=work.blocks > 1)
        factors = self.params.finish(self.softmax, self.out.warp_tile, work)
        self.pv.wait(self.out)
        self._write(work, factors)

    def _start_scores(self, q: SmemTile, step: Index) -> None:
        k = self.buffers.k.wait(step)
        self.ping_pong.wait()
        self.qk.issue(self.scores, q, k.T)

    def _start_output(self, step: Index, add: Boolean) -> None:
        self.pv.issue(self.out, self.weights, self.buffers.v.wait(step), add)
        self.ping_pong.pass_on()

    def _finish_scores(self, number: Index, step: Index, last: Boolean, pending: int) -> None:
        self.qk.wait(self.scores, pending=pending)
        self.buffers.k.release(step)
        self.buffers.q.pipeline.release(number, when=last)

    def _finish_output(self, step: Index) -> None:
        self.pv.wait(self.out)
        self.buffers.v.release(step)

    def _write(self, work: WorkTile, factors: list[Float32]) -> None:
        block_info = self.params.block_info
        self.params.normalise(self.out, factors)
        store = self.store.until(block_info.sequences(work)[0].end)
        store.write(self.out, block_info.origin(work), self.buffers.out)
