"""8-bit attention on Hopper. Its warps, barriers and mainloop are the 16-bit forward's.

V arrives as plain runs of bytes, and K with any scales of its keys. A warp's `Carry` shares its
buffer with its output.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

from cutlass import Int64, cute

from cute_kernels.attention.kernels.bias.tiles import BiasPipeline
from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.chunk.load import scale_keys
from cute_kernels.attention.kernels.forward import roles
from cute_kernels.attention.kernels.forward.consumer import consume
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.quantized.carry import Carry
from cute_kernels.attention.kernels.quantized.common import (
    QuantizedParams,
    by_head,
    finish_rows,
    normalise,
    quantized_arguments,
    value_tiles,
)
from cute_kernels.attention.kernels.quantized.config import Encoded, QuantizedKernel
from cute_kernels.attention.kernels.quantized.consumer import ByteConsumer, products
from cute_kernels.attention.kernels.quantized.rows import Rows
from cute_kernels.attention.kernels.work_queue import WorkQueue
from cute_kernels.device import ptx, tma
from cute_kernels.device.integers import Index
from cute_kernels.device.pipeline import Pipeline, order_after_reads
from cute_kernels.device.smem import Run, SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.operand import TmaOperand, TmaPipeline
from cute_kernels.gemm.blocks.sizes import STORE_SLOT_BYTES
from cute_kernels.gemm.blocks.store import TmaStore


@dataclass(frozen=True)
class Values:
    """As a `TmaPipeline`. The products get its tiles with keys for rows."""

    tiles: SmemTile
    pipeline: Pipeline

    def initialize(self) -> None:
        self.pipeline.initialize()

    @cute.jit
    def load(self, step: Index, source: Int64) -> None:
        tile = self.tiles.stage(self.pipeline.stage(step))
        self.pipeline.reserve(step)
        full = self.pipeline.expect(step, tile.nbytes)
        with cute.arch.elect_one():
            tma.load_bytes(tile.address, source, tile.nbytes, full)

    def wait(self, step: Index) -> SmemTile:
        self.pipeline.wait(step)
        return self.tiles.stage(self.pipeline.stage(step)).T

    def release(self, step: Index) -> None:
        self.pipeline.release(step)


@dataclass(frozen=True)
class Buffers(roles.Buffers):
    key_scales: Run | None  # in stages, like K

    def scales_at(self, step: Index) -> Index:
        return cast(Run, self.key_scales).stage(self.k.pipeline.stage(step)).address

    def finish_keys(self, scores: Accumulator, step: Index) -> None:
        if self.key_scales:
            scale_keys(scores, self.scales_at(step))
            cute.arch.sync_warp()
        self.k.release(step)


@dataclass(frozen=True)
class SharedCarry(Carry):
    def wait_until_free(self) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()


@dataclass(frozen=True)
class Output:
    rows: Rows
    store: TmaStore
    buffers: SmemTile

    def finish(self, softmax: Any, warp_tile: Any, work: WorkTile) -> Any:
        return finish_rows(self.rows, work)

    def write(self, out: Accumulator, work: WorkTile, ending: Any) -> None:
        block_info = self.rows.params.block_info
        normalise(self.rows, out, work, ending)
        store = self.store.until(block_info.sequences(work)[0].end)
        store.write(out, block_info.origin(work), self.buffers)


class Forward(roles.Roles):
    config: QuantizedKernel

    def arguments(self) -> tuple[Any, ...]:
        return quantized_arguments(self.config)

    def describe(
        self, inputs: tuple, results: tuple, numbers: Numbers, aux: Any
    ) -> roles.Arguments:
        config, tile, encoded = self.config, self.tile, Encoded(*inputs)
        params = QuantizedParams.of_encoded(config, encoded, results, numbers, aux)
        q = TmaOperand.of(by_head(encoded.q), tile.queries, config.dim)
        k = TmaOperand.of(by_head(encoded.k), tile.keys, config.dim)
        store = TmaStore.of(params.out, tile.store_slots)
        return roles.Arguments(q, k, None, self.bias(params), store, params)

    def allocate(self, args: roles.Arguments, warp: Index) -> Buffers:
        config, tile, smem = self.config, self.tile, SharedMemory(self.config.smem_bytes)
        own = smem.tile(config.v_dim // 4, 64, tile.warps).stage(warp)
        return Buffers(
            queue=WorkQueue.allocate(smem, args.params.block_info, readers=tile.warps + 3),
            q=TmaPipeline.allocate(smem, args.q, tile.q_stages, tile.warps),
            k=TmaPipeline.allocate(smem, args.k, tile.stages, tile.warps),
            v=Values(value_tiles(config, smem), Pipeline.allocate(smem, tile.stages, tile.warps)),
            bias=BiasPipeline.allocate(smem, args.bias, config.bias_stages, tile.warps // 4),
            out=replace(own, lines=16, panel_bytes=STORE_SLOT_BYTES),
            key_scales=smem.run(4 * tile.keys, tile.stages) if config.has_key_scales else None,
        )

    def consume(self, params: Any, store: TmaStore, buffers: roles.Buffers, warp: Index) -> None:
        warp_tile = products(self.config, warp)[0].warp_tile
        rows = Rows.of(params, warp_tile, SharedCarry, buffers.out.address)
        consume(buffers.queue, ByteConsumer.around(Output(rows, store, buffers.out), buffers, warp))

    def load_keys(
        self, params: Any, buffers: Any, work: WorkTile, block: Block, step: Index
    ) -> None:
        size = 4 * self.tile.keys * self.config.has_key_scales
        full = buffers.k.load(step, params.kv_origin(work, block), None, size)
        if size:
            source = params.block_in(params.encoded.key_scales, work, block)
            order_after_reads()
            tma.load_bytes(buffers.scales_at(step), source, size, full, when=ptx.lane() == 0)

    def load_values(
        self, params: Any, buffers: Any, work: WorkTile, block: Block, step: Index
    ) -> None:
        buffers.v.load(step, params.block_in(params.encoded.v, work, block))
