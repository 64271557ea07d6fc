"""The warps of a forward on Hopper. One CTA stays on each SM and works through the tiles it claims.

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

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute

from cute_kernels.attention.kernels.bias.tiles import BiasOperand, read_by
from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.config import ForwardKernel
from cute_kernels.attention.kernels.forward.common import Params
from cute_kernels.attention.kernels.params import Numbers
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
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.operand import TmaOperand, TmaPipeline
from cute_kernels.gemm.blocks.store import TmaStore


@dataclass(frozen=True)
class Arguments:
    q: TmaOperand
    k: TmaOperand
    v: Any
    bias: BiasOperand | None
    out: TmaStore
    params: Params


@dataclass(frozen=True)
class Buffers:
    queue: WorkQueue
    q: TmaPipeline
    k: TmaPipeline
    v: Any
    bias: Any  # a `BiasPipeline` or None
    out: SmemTile

    def finish_keys(self, scores: Accumulator, step: Index) -> None:
        self.k.release(step)


class Roles(ABC):
    """A kernel adds what its operands are, and how they are loaded and multiplied."""

    def __init__(self, config: ForwardKernel) -> None:
        self.config = config
        self.tile = config.tile

    @abstractmethod
    def describe(self, inputs: tuple, results: tuple, numbers: Numbers, aux: Any) -> Arguments: ...

    @abstractmethod
    def allocate(self, args: Arguments, warp: Index) -> Buffers: ...

    @abstractmethod
    def consume(self, params: Any, store: TmaStore, buffers: Buffers, warp: Index) -> None: ...

    @abstractmethod
    def load_keys(
        self, params: Any, buffers: Any, work: WorkTile, block: Block, step: Index
    ) -> None: ...

    @abstractmethod
    def load_values(
        self, params: Any, buffers: Any, work: WorkTile, block: Block, step: Index
    ) -> None: ...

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
        config, tile = self.config, self.tile
        tma.bind_context()
        args = self.describe(inputs, (out, lse), Numbers(*given), aux)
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

    def fetch_ahead(self, args: Arguments) -> None:  # noqa: B027
        """By one warp, while the kernel before ends and memory is idle."""

    def bias(self, params: Params) -> BiasOperand | None:
        return BiasOperand.of(params, (64, self.tile.keys)) if self.config.bias_stages else None

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, warp = self.tile, ptx.warp()
        buffers = self.allocate(args, warp)
        if warp == tile.warps:
            buffers.queue.pipeline.initialize()
            buffers.q.initialize()
            buffers.k.initialize()
            buffers.v.initialize()
            if const_expr(buffers.bias):
                buffers.bias.initialize()
        publish_barriers()
        if const_expr(args.params.block_info.is_regular):
            if warp == tile.warps:
                self.fetch_ahead(args)
        follow_previous_kernel()

        producer_registers, consumer_registers = register_budget(tile.warps // 4)
        if warp < tile.warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            params = read_by(args.params, buffers.bias, warp >> 2)
            self.consume(params, args.out, buffers, warp)
            args.out.finish()
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            if warp == tile.warps:
                self.produce_queries(buffers.queue, buffers.q)
            elif warp == tile.warps + 1:
                self.produce_blocks(args.params, buffers, True)
            elif warp == tile.warps + 2:
                self.produce_blocks(args.params, buffers, False)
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
    def produce_blocks(self, params: Params, buffers: Buffers, are_keys: bool) -> None:
        queue = buffers.queue
        number, step, work = Int32(0), Int32(0), queue.take(0, paces=are_keys)
        while work.blocks > 0:
            for i in cutlass.range(work.blocks, unroll=1):
                if const_expr(are_keys):
                    queue.pace(i, work.blocks)
                self.load_block(params, buffers, work, i, step + i, are_keys)
            number, step = number + 1, step + work.blocks
            work = queue.take(number, paces=are_keys)

    def load_block(
        self,
        params: Params,
        buffers: Buffers,
        work: WorkTile,
        i: Index,
        step: Index,
        are_keys: bool,
    ) -> None:
        block = params.block(work, i)
        if buffers.bias and not are_keys:
            buffers.bias.load(step, params.block_info.start(work, block, work.head))
        (self.load_keys if are_keys else self.load_values)(params, buffers, work, block, step)
