"""Attention forward on Hopper, in 16 bits. `roles` has its warps, and `consumer` its mainloop."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, cute

from cute_kernels.attention.kernels.arguments import per_head, seq_first
from cute_kernels.attention.kernels.bias.tiles import BiasPipeline
from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.forward.common import Params, forward_arguments
from cute_kernels.attention.kernels.forward.consumer import Consumer, consume
from cute_kernels.attention.kernels.forward.roles import Arguments, Buffers, Roles
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.softmax import Softmax
from cute_kernels.attention.kernels.work_queue import WorkQueue
from cute_kernels.device.integers import Index, minimum
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.operand import TmaOperand, TmaPipeline
from cute_kernels.gemm.blocks.store import TmaStore

BLOCKS_AHEAD = 2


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


class Forward(Roles):
    def arguments(self) -> tuple[Any, ...]:
        return forward_arguments(self.config)

    def describe(self, inputs: tuple, results: tuple, numbers: Numbers, aux: Any) -> Arguments:
        config, tile = self.config, self.tile
        q, k, v, out = seq_first((*inputs, results[0]), numbers.heads_first)
        params = Params.of(config, (q, k, out, results[1]), numbers, aux)
        return Arguments(
            q=TmaOperand.of(per_head(q), tile.queries, config.dim),
            k=TmaOperand.of(per_head(k), tile.keys, config.dim),
            v=TmaOperand.of(per_head(v), tile.keys, config.v_dim),
            bias=self.bias(params),
            out=TmaStore.of(params.out, tile.store_slots),
            params=params,
        )

    def allocate(self, args: Arguments, warp: Index) -> Buffers:
        tile, smem = self.tile, SharedMemory(self.config.smem_bytes)
        block_info = args.params.block_info
        return Buffers(
            queue=WorkQueue.allocate(smem, block_info, readers=tile.warps + 3),
            q=TmaPipeline.allocate(smem, args.q, tile.q_stages, tile.warps),
            k=TmaPipeline.allocate(smem, args.k, tile.stages, tile.warps),
            v=TmaPipeline.allocate(
                smem, args.v, tile.stages, tile.warps, block_info.has_zero_fill(1)
            ),
            bias=BiasPipeline.allocate(smem, args.bias, self.config.bias_stages, tile.warps // 4),
            out=args.out.allocate(smem, tile.warps, warp),
        )

    @cute.jit
    def fetch_ahead(self, args: Arguments) -> None:
        """The start of the CTA's first tile, to L2. That stays right whatever the kernel writes."""
        params, block_info = args.params, args.params.block_info
        work = block_info.work_tile(block_info.scheduler.in_unit(cute.arch.block_idx()[0], False))
        args.q.load_to_l2(block_info.origin(work))
        for i in cutlass.range(minimum(work.blocks, BLOCKS_AHEAD), unroll=1):
            origin = params.kv_origin(work, params.block(work, i))
            args.k.load_to_l2(origin)
            args.v.load_to_l2(origin)

    def consume(self, params: Params, store: TmaStore, buffers: Buffers, warp: Index) -> None:
        output = Output(params, store, buffers.out)
        consume(buffers.queue, Consumer.of(self.config, params, output, buffers, warp))

    def load_keys(
        self, params: Any, buffers: Any, work: WorkTile, block: Block, step: Index
    ) -> None:
        """They need no zero fill: the mask overwrites their scores."""
        buffers.k.load(step, params.kv_origin(work, block))

    def load_values(
        self, params: Any, buffers: Any, work: WorkTile, block: Block, step: Index
    ) -> None:
        zero_fill = params.block_info.zero_fill(work, block)
        buffers.v.load(step, params.kv_origin(work, block), zero_fill)
