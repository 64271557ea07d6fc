"""8-bit attention on Hopper. Its warps, barriers and mainloop are the 16-bit forward's.

V arrives as plain runs of bytes, and K with any scales of its keys. A warp's `Carry` shares its
buffer with its output.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

from cutlass import Int32, Int64, cute

from cute_kernels.attention.kernels.bias.tiles import BiasPipeline
from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.chunk.load import scale_keys
from cute_kernels.attention.kernels.forward import roles
from cute_kernels.attention.kernels.forward.consumer import Consumer, consume
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.quantized.carry import Carry
from cute_kernels.attention.kernels.quantized.common import (
    ByteWeights,
    QuantizedParams,
    Rows,
    by_head,
    products,
    quantized_arguments,
    value_tiles,
)
from cute_kernels.attention.kernels.quantized.config import Encoded, QuantizedKernel
from cute_kernels.attention.kernels.quantized.softmax import ByteSoftmax
from cute_kernels.attention.kernels.work_queue import WorkQueue
from cute_kernels.device import ptx, tma
from cute_kernels.device.integers import Index
from cute_kernels.device.pipeline import PingPong, Pipeline, order_after_reads
from cute_kernels.device.smem import Run, SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.mma import Wgmma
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
        return self.rows.finish(work)

    def write(self, out: Accumulator, work: WorkTile, ending: Any) -> None:
        block_info = self.rows.params.block_info
        self.rows.normalise(out, work, ending)
        store = self.store.until(block_info.sequences(work)[0].end)
        store.write(out, block_info.origin(work), self.buffers)


@dataclass(frozen=True)
class ByteConsumer(Consumer):
    weights: Any
    softmax: ByteSoftmax
    sums: Accumulator  # of Q·Kᵀ
    entering: Any = None  # in a work tile's first step, the facts of its rows

    def open(self, work: WorkTile) -> None:
        Consumer.open(self._entering(work), work)

    def advance(self, work: WorkTile, number: Int32, step: Int32, i: Int32) -> None:
        Consumer.advance(self, work, number, step, i)
        self.output.rows.after_block(self.out, i)

    def cross(self, work: WorkTile, following: WorkTile, number: Int32, step: Int32) -> None:
        Consumer.cross(self._entering(following), work, following, number, step)

    def _entering(self, work: WorkTile) -> "ByteConsumer":
        return replace(self, entering=self.params.facts(work, self.qk.warp_tile))

    def _start_scores(self, q: SmemTile, step: Index) -> None:
        Consumer._start_scores(replace(self, scores=self.sums), q, step)

    def _finish_scores(self, number: Index, step: Index, last: Any, pending: int) -> None:
        rows = self.output.rows
        if self.entering:
            rows.enter(self.entering)
        self.qk.wait(self.sums, pending=pending)
        self.buffers.q.pipeline.release(number, when=last)
        rows.to_floats(self.scores, self.sums)
        self.buffers.finish_keys(self.scores, step)
        rows.for_mods(self.scores)


@dataclass(frozen=True)
class FusingConsumer(ByteConsumer):
    """For two warpgroups and no score mod.

    Most blocks have no mask and raise no row max. They do their conversions, from integers and to
    e4m3, between the exponentials. P·V is still reading `weights` then, so the new ones wait in
    `staged`.
    """

    staged: Any = None

    @cute.jit
    def advance(self, work: WorkTile, number: Int32, step: Int32, i: Int32) -> None:
        block, rows = self.params.block(work, i), self.output.rows
        self._start_scores(self.buffers.q[number], step)
        self._start_output(step - 1, add=i > 1)
        is_special = self.params.changes_scores(self.qk.warp_tile, work, block)
        self.qk.wait(self.sums, pending=1)
        self.buffers.k.release(step)
        self.buffers.q.pipeline.release(number, when=work.blocks == i + 1)
        if cute.arch.vote_any_sync(self.softmax.is_passed_by(self.sums) | is_special):
            rows.to_floats(self.scores, self.sums)
            self.params.apply_mods_and_mask(self.scores, work, block)
            stale = self.softmax.advance(self.scores)
            self.staged.convert(self.scores)
            if stale:
                self.pv.wait(self.out)
                self.softmax.correct(self.out)
        else:
            rows.to_floats(self.scores, self.sums)
            self.softmax.extend(self.scores)
            self.staged.convert(self.scores)
        self._finish_output(step - 1)
        self.weights.assign(self.staged, ptx.here(number >> 31))
        rows.after_block(self.out, i)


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
        groups, keys = self.tile.warps // 4, self.tile.keys
        qk, pv = products(Wgmma, self.config, groups, warp)
        rows = Rows.of(params, qk.warp_tile, SharedCarry, buffers.out.address)
        consumer = ByteConsumer(
            params,
            Output(rows, store, buffers.out),
            buffers,
            PingPong(warp >> 2, groups),
            qk,
            pv,
            scores=qk.accumulator(of_floats=True),
            weights=ByteWeights.of(pv, keys),
            out=pv.accumulator(),
            softmax=rows.softmax,
            sums=qk.accumulator(),
        )
        if self.config.fuses:
            consumer = FusingConsumer(**vars(consumer), staged=ByteWeights.of(pv, keys))
        consume(buffers.queue, consumer)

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
