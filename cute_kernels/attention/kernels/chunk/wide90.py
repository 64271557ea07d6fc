"""The chunk kernel on Hopper, for head dims beyond 256 and for latent attention.

64 rows of such an output fill the registers of two warpgroups, so each holds half of its columns.

Warps
    consumers   Two warpgroups, which take turns to *lead* a block: to compute its scores and their
                softmax. The leader hands the weights to the other, and both multiply them by their
                half of V. So while one is in its softmax, the other has products to run.
    producers   As in `sm90`. Latent values are the keys' leading columns, so nobody loads them.
                Four warps, in a second warpgroup too, widen an 8-bit latent cache.

Barriers
    relay       One step for each block: its weights, and the softmax's state after it.
                The others are as in `sm90`.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.config import WideTile
from cute_kernels.attention.kernels.chunk.latent import scale_values
from cute_kernels.attention.kernels.chunk.load import scale_keys
from cute_kernels.attention.kernels.chunk.sm90 import Buffers, Chunk, CopiedStages, Queue, Stages
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.softmax import Softmax
from cute_kernels.device import gmem, ptx
from cute_kernels.device.handover import WARP_BYTES, Relay
from cute_kernels.device.integers import Index, maximum, quotient, remainder
from cute_kernels.device.pipeline import follow_previous_kernel, publish_barriers
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma

# By the warpgroups that produce, the registers for a thread that consumes and for one of those.
REGISTERS = {1: (224, 56), 2: (208, 48)}
SPARSE_REGISTERS = REGISTERS | {1: (232, 40)}  # these consumers read the indices too
STATE = 4  # a thread's two row maxes, then its two row sums; they go over before the weights


@dataclass(frozen=True)
class LeadingColumns:
    """The values in the keys' stages. A stage is free once they have been read.

    There is nothing to wait for: whoever has a block's weights knows that its keys have arrived.
    """

    keys: Any
    width: int

    def initialize(self) -> None:
        pass

    def wait(self, step: Index) -> SmemTile:
        return self.keys[step].cols(0, self.width)

    def release(self, step: Index) -> None:
        self.keys.release(step)


@dataclass(frozen=True)
class LatentBuffers(Buffers):
    def finish_keys(self, scores: Accumulator, step: Index) -> None:
        if isinstance(self.k, Stages) and self.k.scales:
            scale_keys(scores, self.k.scales_at(step))


@dataclass(frozen=True)
class Half:
    """A consumer warpgroup's registers and steps. It leads the steps whose parity is its `side`."""

    params: Params
    buffers: Buffers
    relay: Relay
    side: Index
    qk: Wgmma
    pv: Wgmma
    held: Fragment | None  # with so few keys, reading Q bounds Q·Kᵀ; these are its first columns
    scores: Accumulator
    weights: Fragment
    out: Accumulator
    softmax: Softmax

    @cute.jit
    def attend(self, item: Item, number: Int32, step: Int32) -> None:
        """`number` counts the CTA's items, and `step` its blocks."""
        self.out.clear()
        self.softmax.reset()
        q, first = self.buffers.q.wait(number), (step ^ self.side) & 1
        if const_expr(self.held is not None):
            cast(Fragment, self.held).load(q)
        self.buffers.q.pipeline.release(number, when=first == item.blocks)
        if first == 0:
            self._start_scores(q, step)
            self._lead(item, number, step, 0, follows=False)
        for i in cutlass.range(2 - first, item.blocks, 2, unroll=1):
            self._start_scores(q, step + i)
            self._follow(step + i - 1)
            self._lead(item, number, step + i, i, follows=True)
        if (item.blocks ^ first) & 1 == 0:
            self._follow(step + item.blocks - 1)
            self._finish_output(step + item.blocks - 1)
        results = self.params.results
        results.write(self.out, item, results.finish(self.softmax, self.out.warp_tile, item))

    @cute.jit
    def _follow(self, step: Index) -> None:
        """Starts P·V for a block that the other has led."""
        words = self.relay.take(step, Int32, STATE + self.weights.warp_tile.cols // 4)
        state = [word.bitcast(Float32) for word in words[:STATE]]
        self.weights.set_all(words[STATE:])
        self.softmax.row_sum[0], self.softmax.row_sum[1] = state[2:]
        if self.softmax.differs(state[:2]):
            self.softmax.adopt(state[:2])
            self.softmax.correct(self.out)
        self._start_output(step)

    @cute.jit
    def _lead(self, item: Item, number: Index, step: Index, i: Index, follows: Constexpr) -> None:
        """The item's `i`-th block, whose Q·Kᵀ has started. If it `follows`, so has a P·V since."""
        params, block = self.params, self.params.block(item, i)
        self.qk.wait(self.scores, pending=int(follows))
        self.buffers.finish_keys(self.scores, step)
        self.buffers.q.pipeline.release(number, when=i + 2 >= item.blocks)
        params.apply_mods_and_mask(self.scores, item, block)
        stale = self.softmax.advance(self.scores)
        params.drop(self.scores, item, block)
        if const_expr(params.config.defers_scales):
            scale_values(self.scores, self.buffers.k.scales_at(step))
        if const_expr(follows):
            self._finish_output(step - 1)
        self.weights.convert(self.scores)
        state = [x[r] for x in (self.softmax.row_max, self.softmax.row_sum) for r in (0, 1)]
        self.relay.give(step, [*state, *self.weights.all()])
        if stale:
            self.softmax.correct(self.out)
        self._start_output(step)
        self._finish_output(step)

    def _start_scores(self, q: SmemTile, step: Index) -> None:
        k, held = self.buffers.k.wait(step).T, self.held.warp_tile.cols if self.held else 0
        parts: list[Any] = [(self.held, k.rows(0, held))] if held else []
        if rest := q.width - held:
            parts.append((q.cols(held, rest), k.rows(held, rest)))
        for i, (left, right) in enumerate(parts):
            self.qk.issue(self.scores, left, right, add=i > 0)

    def _start_output(self, step: Index) -> None:
        self.pv.issue(self.out, self.weights, self.buffers.v.wait(step), add=True)

    def _finish_output(self, step: Index) -> None:
        self.pv.wait(self.out)
        self.buffers.v.release(step)


class Wide(Chunk):
    @property
    def loaders(self) -> tuple[int, int]:
        if not self.config.is_latent:
            return 1, 1
        return self.sharers * (1 + self.config.widens), 0

    @property
    def sharers(self) -> int:
        return 1 + (self.config.is_latent and not self.config.by_tma)

    @cute.jit
    def gather(
        self, params: Params, item: Item, block: Index, side: tuple, warp: Index, step: Index
    ) -> None:
        """Where they widen, two teams of warps take the blocks in turn, so two are on their way."""
        teams = self.loaders[0] // self.sharers
        if remainder(step, teams) == quotient(warp, self.sharers):
            if const_expr(teams > 1):
                self._fetch(params, item, block - teams * self.tile.keys, side[0], warp & 1)
            Chunk.gather(self, params, item, block, side, remainder(warp, self.sharers), step)

    def _fetch(self, params: Params, item: Item, block: Index, keys: Any, warp: Index) -> None:
        """The team's next block, to L2. Widening leaves a stage too little time for memory."""
        is_own = block >= params.first_key(item, item.blocks - 1)
        for token in keys.tokens(warp, lambda x: params.seen_token(item, maximum(block, 0) + x)):
            keys.fetch_to_l2(token, when=is_own)

    def allocate_blocks(self, smem: SharedMemory, k: Any, v: Any, scorers: int) -> tuple[Any, Any]:
        if not self.config.is_latent:
            return super().allocate_blocks(smem, k, v, scorers)
        keys = self.stages(smem, k, self.config.dim, self.tile.warps, zero_fill=True)
        if self.config.defers_scales:
            keys = replace(keys, scales=smem.run(8 * self.tile.keys, self.tile.stages))
        return keys, LeadingColumns(keys, self.config.v_dim)

    def stages(
        self, smem: SharedMemory, side: Any, width: int, readers: int, zero_fill: bool
    ) -> Any:
        stages = super().stages(smem, side, width, readers, zero_fill)
        if self.config.by_tma or self.config.widens:
            return stages
        return CopiedStages(stages.tiles, replace(stages.pipeline, writers=32 * self.sharers))

    @cute.kernel
    def kernel(self, params: Params, k: Any, v: Any) -> None:
        warp, smem = ptx.warp(), SharedMemory(self.config.smem_bytes)
        buffers = self.allocate(smem, k, v, scorers=4)
        handed = smem.run(WARP_BYTES * (STATE + self.tile.keys // 4), 4)
        relay = Relay.allocate(smem, handed.stage(warp & 3).address)
        if warp == self.tile.warps:
            buffers.initialize()
            relay.pipeline.initialize()
        publish_barriers()
        follow_previous_kernel()

        registers = SPARSE_REGISTERS if "indices" in self.config.features else REGISTERS
        consumer_registers, producer_registers = registers[self.producers]
        if warp < self.tile.warps:
            cute.arch.setmaxregister_increase(consumer_registers)
            self.consume(buffers.queue, self.half(params, buffers, relay, warp))
        else:
            cute.arch.setmaxregister_decrease(producer_registers)
            self.produce(params, buffers, k, v, warp - self.tile.warps)

    def half(self, params: Params, buffers: Buffers, relay: Relay, warp: Index) -> Half:
        qk = self._product(self.tile.keys, 1, warp & 3)
        pv = self._product(self.config.v_dim, 2, warp)
        if self.config.is_latent:
            buffers = LatentBuffers(buffers.queue, buffers.q, buffers.k, buffers.v)
        held = min(self.config.dim, cast(WideTile, self.tile).held) * (self.producers == 1)
        registers = qk.accumulator(), pv.fragment(self.tile.keys), pv.accumulator()
        softmax = params.results.softmax(params.scale, qk.warp_tile)
        own = qk.fragment(held) if held else None, *registers, softmax
        return Half(params, buffers, relay, warp >> 2, qk, pv, *own)

    @cute.jit
    def consume(self, queue: Queue, half: Half) -> None:
        number, step, item = Int32(0), Int32(0), queue.take(0)
        while item.blocks > 0:
            half.attend(item, number, step)
            number, step = number + 1, step + item.blocks
            item = queue.take(number)

    def _product(self, cols: int, parts: int, warp: Index) -> Wgmma:
        dtype, shape = gmem.DTYPES[self.config.dtype], (self.tile.queries, cols)
        instructions = self.producers if cols > 384 else 1
        return Wgmma(dtype, shape, (1, parts), warp, instructions=instructions)
