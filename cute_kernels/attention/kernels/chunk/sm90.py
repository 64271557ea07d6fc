"""The chunk kernel on Hopper. One CTA stays on each SM and works through the items that it claims.

Warps
    consumers   Two or three warpgroups, with 64 rows each; see `forward.consumer`. With two, a step
                takes less time than its keys take to arrive from memory, however few rows exist.
    producers   One warp gathers Q, and one claims the items. One loads K and one V, or two each if
                they widen an 8-bit cache; those make a second warpgroup.

Barriers
    queue, q    One step for each item.
    k, v        One step for each block of keys, counted across items.
    pace        K's producer says that a long item is nearly loaded. Only then is the next claimed,
                so it goes to whichever CTA ends first.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.config import Sizes
from cute_kernels.attention.kernels.chunk.launcher import Launcher
from cute_kernels.attention.kernels.chunk.load import Factors, Gather, Pieces, scale_keys
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.forward.consumer import Consumer, consume
from cute_kernels.attention.kernels.work_queue import AHEAD, Slots
from cute_kernels.device import ptx, tma
from cute_kernels.device.integers import Flag, Index, minimum, select
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import (
    WARPGROUP,
    Pipeline,
    follow_previous_kernel,
    publish_barriers,
)
from cute_kernels.device.smem import Run, SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.operand import TmaPipeline, ZeroFill

# By the warpgroups that consume and that produce, the registers for a thread of each.
REGISTERS = {(2, 1): (232, 40), (3, 1): (160, 32), (2, 2): (216, 40)}


@dataclass(frozen=True)
class Queue:
    """An item without blocks ends the series."""

    slots: Slots
    pace: Pipeline

    def post(self, item: Item, number: Index, paced: Index) -> tuple[Index, Index]:
        """Returns once the next item is due. It counts the items, and those that are paced."""
        self.slots.post(number, item)
        paced += Int32(item.blocks > AHEAD)
        self.pace.reserve(paced)
        return number + 1, paced

    def take(self, number: Index) -> Item:
        item = Item(*self.slots.read(number, len(Item._fields)))
        self.slots.pipeline.release(number)
        return item


@dataclass(frozen=True)
class Stages:
    """As `TmaPipeline`, for tiles that warps fill themselves."""

    tiles: SmemTile
    pipeline: Pipeline
    scales: Run | None = None  # of 8-bit keys

    def scales_at(self, step: Index) -> Index:
        return self.scales and self.scales.stage(self.pipeline.stage(step)).address

    def initialize(self) -> None:
        self.pipeline.initialize()

    def __getitem__(self, step: Index) -> SmemTile:
        return self.tiles.stage(self.pipeline.stage(step))

    def finish(self, step: Index, gather: Gather, warp: Index, factors: Factors) -> None:
        """What `gather` has started."""
        gather.finish(self[step], warp, factors, self.scales_at(step))
        self.hand_over(step)

    def hand_over(self, step: Index) -> None:
        """By each warp that fills, once its copies have landed. `wgmma` reads by another proxy."""
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        self.pipeline.expect(step, 0)

    def wait(self, step: Index) -> SmemTile:
        self.pipeline.wait(step)
        return self[step]

    def release(self, step: Index) -> None:
        self.pipeline.release(step)


@dataclass(frozen=True)
class CopiedStages(Stages):
    """Where nothing is widened, no producer waits for its copies. The reader changes the proxy."""

    def finish(self, step: Index, gather: Gather, warp: Index, factors: Factors) -> None:
        self.pipeline.arrive_after_copies(step)

    def wait(self, step: Index) -> SmemTile:
        self.pipeline.wait(step)
        cute.arch.fence_view_async_shared()
        return self[step]


@dataclass(frozen=True)
class Buffers:
    queue: Queue
    q: Stages
    k: Any
    v: Any

    def initialize(self) -> None:
        for barriers in self.queue.slots.pipeline, self.queue.pace, self.q, self.k, self.v:
            barriers.initialize()

    def finish_keys(self, scores: Accumulator, step: Index) -> None:
        if isinstance(self.k, Stages) and self.k.scales:
            scale_keys(scores, self.k.scales_at(step))
            cute.arch.sync_warp()
        self.k.release(step)


class Chunk(Launcher):
    @property
    def loaders(self) -> tuple[int, int]:
        """Warps for K, and for V. With a wide V, no registers are left for a second warpgroup."""
        return (2, 2) if self.config.widens and self.config.v_dim < 192 else (1, 1)

    @property
    def sharers(self) -> int:
        """Of those, how many share the work on one block."""
        return self.loaders[0]

    @property
    def producers(self) -> int:
        """Warpgroups."""
        return 1 + (sum(self.loaders) > 2)

    def sides(self, caches: tuple, sizes: Sizes) -> tuple[Any, ...]:
        """What loads K, and V."""
        config, (k, v, _), piece = self.config, caches, (sizes.piece, self.tile.keys)
        if not config.by_tma:
            return self.gathers(caches, self.sharers)
        tma.bind_context()
        return Pieces.of(k, *piece, config.dim), Pieces.of(v, *piece, config.v_dim)

    def attend(self, params: Params, caches: tuple, sizes: Sizes, most: Index, stream: Any) -> None:
        config = self.config
        launch(
            self.kernel,
            (params, *self.sides(caches, sizes)),
            config.name,
            ctas=minimum(most, sizes.ctas),
            threads=32 * self.tile.warps + WARPGROUP * self.producers,
            stream=stream,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
        )

    def allocate(self, smem: SharedMemory, k: Any, v: Any, scorers: int) -> Buffers:
        """`scorers` are the warps that read a block of K."""
        config, tile = self.config, self.tile
        slots = Slots.allocate(smem, 2, readers=tile.warps + 1 + sum(self.loaders))
        queue = Queue(slots, Pipeline.allocate(smem, 1, 1))
        pipeline = Pipeline.allocate(smem, tile.q_stages, tile.warps)
        q = Stages(smem.tile(tile.queries, config.dim, tile.q_stages), pipeline)
        return Buffers(queue, q, *self.allocate_blocks(smem, k, v, scorers))

    def allocate_blocks(self, smem: SharedMemory, k: Any, v: Any, scorers: int) -> tuple[Any, Any]:
        keys = self.stages(smem, k, self.config.dim, scorers, zero_fill=False)  # they get masked
        if "k_scale" in self.config.cache:
            keys = replace(keys, scales=smem.run(4 * self.tile.keys, self.tile.stages))
        return keys, self.stages(smem, v, self.config.v_dim, self.tile.warps, zero_fill=True)

    def stages(
        self, smem: SharedMemory, side: Any, width: int, readers: int, zero_fill: bool
    ) -> Any:
        if self.config.by_tma:
            return TmaPipeline.allocate(smem, side, self.tile.stages, readers, zero_fill)
        pipeline = Pipeline.allocate(smem, self.tile.stages, readers, writers=self.sharers)
        return Stages(smem.tile(self.tile.keys, width, self.tile.stages), pipeline)

    @cute.kernel
    def kernel(self, params: Params, k: Any, v: Any) -> None:
        warp, smem = ptx.warp(), SharedMemory(self.config.smem_bytes)
        buffers = self.allocate(smem, k, v, self.tile.warps)
        if warp == self.tile.warps:
            buffers.initialize()
        publish_barriers()
        follow_previous_kernel()

        consumer_registers, producer_registers = REGISTERS[self.tile.warps // 4, self.producers]
        if warp < self.tile.warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            consume(buffers.queue, self.consumer(params, buffers, warp))
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            self.produce(params, buffers, k, v, warp - self.tile.warps)

    def consumer(self, params: Params, buffers: Buffers, warp: Index) -> Consumer:
        usual = Consumer.of(self.config, params, params.results, buffers, warp)
        return replace(usual, softmax=params.results.softmax(params.scale, usual.qk.warp_tile))

    @cute.jit
    def produce(self, params: Params, buffers: Buffers, k: Any, v: Any, role: Index) -> None:
        queue, first_of_v = buffers.queue, 2 + self.loaders[0]
        if role == 0:
            self.produce_queries(params, queue, buffers.q)
        elif role == 1:
            self.claim(params, queue)
        elif role < first_of_v:
            self.produce_blocks(params, queue, (k, buffers.k), role - 2, role == 2)
        elif const_expr(self.loaders[1] > 0):
            if role < first_of_v + self.loaders[1]:
                self.produce_blocks(params, queue, (v, buffers.v), role - first_of_v, False)

    @cute.jit
    def claim(self, params: Params, queue: Queue) -> None:
        """This warp keeps the items without blocks to itself."""
        number, paced = Int32(0), Int32(0)
        index, state = params.schedule.next(Int32(0))
        while index >= 0:
            item = params.item(index)
            if item.blocks == 0:
                params.results.write_empty(item, params.scale.exponent)
            elif const_expr(self.config.segment):
                for i in cutlass.range(params.tiles.links(item), unroll=1):
                    number, paced = queue.post(params.tiles.link(item, i), number, paced)
            else:
                number, paced = queue.post(item, number, paced)
            index, state = params.schedule.next(state)
        queue.slots.post(number, Item())

    @cute.jit
    def produce_queries(self, params: Params, queue: Queue, q: Stages) -> None:
        number, item = Int32(0), queue.take(0)
        while item.blocks > 0:
            if const_expr(self.tile.q_stages == 1):  # the consumers will be waiting for these
                params.fetch_queries_to_l2(item, when=number > 0)
            q.pipeline.reserve(number)
            params.load_queries(q[number], item, 0, 1)
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)
            q.hand_over(number)
            number += 1
            item = queue.take(number)

    @cute.jit
    def produce_blocks(
        self, params: Params, queue: Queue, side: tuple, warp: Index, paces: Flag
    ) -> None:
        number, step, item = Int32(0), Int32(0), queue.take(0)
        while item.blocks > 0:
            for i in cutlass.range(item.blocks, unroll=1):
                queue.pace.release(0, when=(i > 0) & (i == item.blocks - AHEAD) & paces)
                self.load_block(params, item, params.first_key(item, i), side, warp, step + i)
            number, step = number + 1, step + item.blocks
            item = queue.take(number)

    def load_block(
        self, params: Params, item: Item, block: Index, side: tuple, warp: Index, step: Index
    ) -> None:
        if self.config.by_tma:
            self.load_pieces(params, item, block, side[1], step)
        else:
            self.gather(params, item, block, side, warp, step)

    def load_pieces(self, params: Params, item: Item, block: Index, pipe: Any, step: Index) -> None:
        """A piece that no query sees gets page -1, for which TMA gives zeros and reads nothing."""
        (start, end), size = params.seen_range(item), pipe.operand.size
        key = block + minimum(ptx.lane() * size, self.tile.keys - size)
        token = params.token(item, key, (key + size > start) & (key < end))
        page, offset, head, _ = token.place
        zero_fill = None
        if pipe.landing:
            possible = params.may_be_unseen(item, block)
            zero_fill = ZeroFill(possible, lambda line: params.is_seen(item, block + line) ^ True)
        policy = tma.l2_policy(once=params.tiles.streams(item.q_len))
        pipe.load(step, (offset, policy, head, select(token.exists, page, -1)), zero_fill)

    def gather(
        self, params: Params, item: Item, block: Index, side: tuple, warp: Index, step: Index
    ) -> None:
        gather, stages = side
        tokens = gather.tokens(warp, lambda line: params.seen_token(item, block + line))
        stages.pipeline.reserve(step)
        stages.finish(step, gather, warp, gather.start(stages[step], warp, tokens))
