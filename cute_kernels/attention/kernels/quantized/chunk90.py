"""The chunk kernel on Hopper, with both products in 8 bits.

Warps
    consumers   Two warpgroups. They round an item's queries before its first block.
    producers   The chunk kernel's four, which also copy a block's factors. A second warpgroup
                transposes V.

Barriers
    Beside the chunk kernel's, those of each side's factors, and those of V as it has landed.
"""

from dataclasses import dataclass
from typing import Any, cast

import cutlass
from cutlass import Float32, const_expr, cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.config import Sizes
from cute_kernels.attention.kernels.chunk.sm90 import Buffers, Chunk, CopiedStages, Stages
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.quantized import transpose
from cute_kernels.attention.kernels.quantized.cached import Output, Side
from cute_kernels.attention.kernels.quantized.config import DEPTH, ByteChunkKernel
from cute_kernels.attention.kernels.quantized.consumer import ByteConsumer, products
from cute_kernels.attention.kernels.quantized.rows import Rows
from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index
from cute_kernels.device.pipeline import Pipeline
from cute_kernels.device.smem import Run, SharedMemory, SmemTile
from cute_kernels.gemm.blocks.operand import TmaPipeline


@dataclass(frozen=True)
class Stored:
    """The stages of K or of V as the cache has them, and of any factors."""

    side: Side
    blocks: Any
    factors: Run | None
    pipeline: Any  # of the factors

    def initialize(self) -> None:
        for barriers in filter(None, (self.blocks, self.pipeline)):
            barriers.initialize()

    @cute.jit
    def load_factors(self, params: Params, item: Item, block: Index, step: Index) -> None:
        self.pipeline.reserve(step)
        for line in cutlass.range(ptx.lane(), self.side.keys, 32, unroll=1):
            self.side.copy_factors(self._at(step), line, params.seen_token(item, block + line))
        self.pipeline.arrive_after_copies(step)
        cute.arch.sync_warp()
        self.pipeline.expect(step, 0)  # for the zero points, which are plain stores

    def wait_for_factors(self, step: Index) -> Index:
        self.pipeline.wait(step)
        return self._at(step)

    def wait(self, step: Index) -> SmemTile:
        return cast(SmemTile, self.blocks.wait(step))

    def release(self, step: Index) -> None:
        for barriers in filter(None, (self.blocks, self.pipeline)):
            barriers.release(step)

    def _at(self, step: Index) -> Index:
        return cast(Run, self.factors).stage(self.pipeline.stage(step)).address


@dataclass(frozen=True)
class Values:
    stored: Stored
    transposed: Stages  # its `scales` are each block's unit

    def initialize(self) -> None:
        self.stored.initialize()
        self.transposed.initialize()

    def transpose(self, step: Index, warp: Index, dtype: str) -> None:
        source, conversion = self.stored.wait(step), None
        if self.stored.factors:
            factors = self.stored.wait_for_factors(step)
            conversion = transpose.Conversion(self.stored.side, factors, dtype)
        self.transposed.pipeline.reserve(step)
        transpose.transpose(source, self.transposed[step], warp, conversion)
        if conversion:
            ptx.store(self.transposed.scales_at(step), [conversion.unit], when=warp == 0)
        self.transposed.hand_over(step)  # whose fence also keeps TMA behind the reads
        self.stored.release(step)

    def wait(self, step: Index) -> SmemTile:
        return self.transposed.wait(step).T

    def release(self, step: Index) -> None:
        self.transposed.release(step)


@dataclass(frozen=True)
class ByteBuffers(Buffers):
    carry: Run  # a stage for each warp


@dataclass(frozen=True)
class CachedConsumer(ByteConsumer):
    def _facts(self, work: Any, number: Index) -> Any:
        """The wait for the warpgroup's turn also gathers its warps."""
        facts = self.output.encode_queries(self.buffers.q.wait(number), work)
        cute.arch.fence_view_async_shared()
        return facts

    def _finish_keys(self, step: Index) -> None:
        if self.buffers.k.factors:
            self.output.scale_keys(self.scores, self.buffers.k.wait_for_factors(step))
            cute.arch.sync_warp()
        self.buffers.k.release(step)

    def _start_output(self, step: Index, add: Flag) -> None:
        v = self.buffers.v.wait(step)
        if units := self.buffers.v.transposed.scales:
            address = units.stage(self.buffers.v.transposed.pipeline.stage(step)).address
            self.output.change_unit(self.out, ptx.load(address, Float32)[0])
        self.pv.issue(self.out, self.weights, v, add)
        self.ping_pong.pass_on()


class ByteChunk(Chunk):
    config: ByteChunkKernel

    @property
    def loaders(self) -> tuple[int, int]:
        return 1, 1 + transpose.WARPS

    def sides(self, caches: tuple, sizes: Sizes) -> tuple[Any, ...]:
        return Side.both(self.config, super().sides(caches, sizes), caches[2])

    def allocate(self, smem: SharedMemory, k: Any, v: Any, scorers: int) -> Buffers:
        carry = smem.run(32 * self.config.v_dim, self.tile.warps)
        return ByteBuffers(**vars(super().allocate(smem, k, v, scorers)), carry=carry)

    def allocate_blocks(self, smem: SharedMemory, k: Any, v: Any, scorers: int) -> tuple[Any, Any]:
        config, tile = self.config, self.tile
        tiles = smem.tile(config.v_dim, tile.keys, tile.stages, itemsize=1, span=DEPTH)
        pipeline = Pipeline.allocate(smem, tile.stages, tile.warps, writers=transpose.WARPS)
        transposed = Stages(tiles, pipeline, smem.run(16, tile.stages) if v.per_token else None)
        values = self._stored(smem, v, config.v_dim, transpose.WARPS, zero_fill=True)
        keys = self._stored(smem, k, config.dim, scorers, zero_fill=False)
        return keys, Values(values, transposed)

    def _stored(
        self, smem: SharedMemory, side: Side, width: int, readers: int, zero_fill: bool
    ) -> Stored:
        stages, keys, blocks = self.tile.stages, self.tile.keys, cast(Any, None)
        if self.config.by_tma:
            blocks = TmaPipeline.allocate(smem, side.source, stages, readers, zero_fill)
        else:
            pipeline = Pipeline.allocate(smem, stages, readers, writers=32)
            blocks = CopiedStages(smem.tile(keys, width, stages, itemsize=1), pipeline)
        if not side.per_token:
            return Stored(side, blocks, None, None)
        pipeline = Pipeline.allocate(smem, stages, readers, writers=33)
        return Stored(side, blocks, smem.run(8 * keys, stages), pipeline)

    def consumer(self, params: Params, buffers: Any, warp: Index) -> Any:
        warp_tile = products(self.config, warp)[0].warp_tile
        rows = Rows.of(params, warp_tile, buffer=buffers.carry.stage(warp).address)
        output = Output.of(rows, buffers.k.side, buffers.v.stored.side)
        return CachedConsumer.around(output, buffers, warp)

    @cute.jit
    def load_block(
        self, params: Params, item: Item, block: Index, side: tuple, warp: Index, step: Index
    ) -> None:
        if const_expr(isinstance(side[1], Stored)):
            self._load(params, item, block, side[1], step)
        elif warp == 0:
            self._load(params, item, block, side[1].stored, step)
        else:
            side[1].transpose(step, warp - 1, self.config.cache_dtype)

    def _load(self, params: Params, item: Item, block: Index, stored: Stored, step: Index) -> None:
        super().load_block(params, item, block, (stored.side.source, stored.blocks), 0, step)
        if stored.factors:
            stored.load_factors(params, item, block, step)
