"""Attention forward on Hopper. One CTA stays on each SM and works through the tiles that it claims.

Warps
    consumers   Two to four warpgroups, with 64 queries each; see `consumer`.
    producers   Three warps of the last warpgroup load Q, K and V with TMA, each at its own pace.
                V's also loads any bias. The fourth fills the work queue.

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
from cutlass import Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels.arguments import per_head, seq_first
from cute_kernels.attention.kernels.bias.tiles import BiasOperand, BiasPipeline, read_by
from cute_kernels.attention.kernels.block_info import WorkTile
from cute_kernels.attention.kernels.config import ForwardKernel
from cute_kernels.attention.kernels.forward.common import Params, forward_arguments
from cute_kernels.attention.kernels.forward.consumer import Consumer, consume
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.softmax import Softmax
from cute_kernels.attention.kernels.work_queue import WorkQueue
from cute_kernels.device import ptx, tma
from cute_kernels.device.integers import Index
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import (
    WARPGROUP,
    follow_previous_kernel,
    publish_barriers,
    register_budget,
)
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.operand import TmaOperand, TmaPipeline
from cute_kernels.gemm.blocks.store import TmaStore


@dataclass(frozen=True)
class Arguments:
    q: TmaOperand
    k: TmaOperand
    v: TmaOperand
    bias: BiasOperand | None
    out: TmaStore
    params: Params


@dataclass(frozen=True)
class Buffers:
    queue: WorkQueue
    q: TmaPipeline
    k: TmaPipeline
    v: TmaPipeline
    bias: Any  # a `BiasPipeline` or None
    out: SmemTile

    def finish_keys(self, scores: Accumulator, step: Index) -> None:
        self.k.release(step)


@dataclass(frozen=True)
class Output:
    params: Params
    store: TmaStore
    buffers: SmemTile

    def finish(self, softmax: Softmax, warp_tile: WarpTile, work: WorkTile) -> list[Float32]:
        return self.params.finish(softmax, warp_tile, work)

    def write(self, out: Accumulator, work: WorkTile, factors: list[Float32]) -> None:
        block_info = self.params.block_info
        self.params.normalise(out, factors)
        store = self.store.until(block_info.sequences(work)[0].end)
        store.write(out, block_info.origin(work), self.buffers)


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
            bias=BiasOperand.of(params, (64, tile.keys))
            if const_expr(config.bias_stages)
            else None,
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
            bias=BiasPipeline.allocate(smem, args.bias, self.config.bias_stages, tile.warps // 4),
            out=args.out.allocate(smem, tile.warps, warp),
        )
        if warp == tile.warps:
            buffers.queue.pipeline.initialize()
            buffers.q.initialize()
            buffers.k.initialize()
            buffers.v.initialize()
            if const_expr(buffers.bias):
                buffers.bias.initialize()
        publish_barriers()
        follow_previous_kernel()

        producer_registers, consumer_registers = register_budget(tile.warps // 4)
        if warp < tile.warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            output = Output(args.params, args.out, buffers.out)
            params = read_by(args.params, buffers.bias, warp >> 2)
            consume(buffers.queue, Consumer.of(self.config, params, output, buffers, warp))
            args.out.finish()
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            if warp == tile.warps:
                self.produce_queries(buffers.queue, buffers.q)
            elif warp == tile.warps + 1:
                self.produce_blocks(args.params, buffers.queue, buffers.k, None, True)
            elif warp == tile.warps + 2:
                self.produce_blocks(args.params, buffers.queue, buffers.v, buffers.bias, False)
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
        self, params: Params, queue: WorkQueue, pipe: TmaPipeline, bias: Any, paces: bool
    ) -> None:
        number, step, work = Int32(0), Int32(0), queue.take(0, paces)
        while work.blocks > 0:
            for i in cutlass.range(work.blocks, unroll=1):
                if const_expr(paces):
                    queue.pace(i, work.blocks)
                block = queue.block_info.block(work, i)
                if const_expr(bias):
                    bias.load(step + i, queue.block_info.start(work, block, work.head))
                # K needs no zero fill: the mask overwrites its scores. Only V has a landing.
                zero_fill = (
                    queue.block_info.zero_fill(work, block) if const_expr(pipe.landing) else None
                )
                pipe.load(step + i, params.kv_origin(work, block), zero_fill)
            number, step = number + 1, step + work.blocks
            work = queue.take(number, paces)
