"""The chunk kernel on Hopper, for head dims beyond 256 and for latent attention.

64 rows of such an output fill the registers of two warpgroups, so each holds half of its columns.

Warps
    leader      One warpgroup runs the usual mainloop, with the first half of V. As it starts a
                block's P·V, it hands over the weights.
    follower    The other multiplies those by the second half of V. Its product and the leader's
                run during the leader's next softmax.
    producers   As in `sm90`. Latent values are the keys' leading columns, so nobody loads them.
                Four warps, in a second warpgroup too, widen an 8-bit latent cache.

Barriers
    handover    One step for each block. The others are as in `sm90`.
"""

from dataclasses import dataclass, replace
from typing import Any, cast

import cutlass
from cutlass import Boolean, Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.config import WideTile
from cute_kernels.attention.kernels.chunk.latent import scale_values
from cute_kernels.attention.kernels.chunk.load import scale_keys
from cute_kernels.attention.kernels.chunk.sm90 import Buffers, Chunk, Queue, Stages
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.forward.consumer import Consumer, consume
from cute_kernels.attention.kernels.softmax import Softmax
from cute_kernels.device import gmem, ptx
from cute_kernels.device.handover import WARP_BYTES, Handover
from cute_kernels.device.integers import Index, maximum, quotient, remainder
from cute_kernels.device.pipeline import (
    PingPong,
    follow_previous_kernel,
    publish_barriers,
)
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma

# By the warpgroups that produce, the registers for a thread of the leader, the follower and those.
REGISTERS = {1: (256, 192, 56), 2: (232, 168, 56)}
STATE = 4  # a thread's two row maxes, then its two row sums; they go over before the weights


@dataclass(frozen=True)
class LeadingColumns:
    """The values in the keys' stages. A stage is free once they have been read."""

    keys: Any
    width: int

    def initialize(self) -> None:
        pass

    def wait(self, step: Index) -> SmemTile:
        return self.keys.wait(step).cols(0, self.width)

    def release(self, step: Index) -> None:
        self.keys.release(step)


@dataclass(frozen=True)
class LatentBuffers(Buffers):
    def finish_keys(self, scores: Accumulator, step: Index) -> None:
        if isinstance(self.k, Stages) and self.k.scales:
            scale_keys(scores, self.k.scales_at(step))


@dataclass(frozen=True)
class Leader(Consumer):
    """With so few keys, reading Q bounds Q·Kᵀ. So it keeps Q's first columns in registers."""

    handover: Handover
    held: Fragment

    def open(self, work: Item) -> None:
        self._hold(0)
        super().open(work)

    def cross(self, work: Item, following: Item, number: Int32, step: Int32) -> None:
        self._hold(number)
        super().cross(work, following, number, step)

    def _hold(self, number: Index) -> None:
        self.held.load(self.buffers.q.wait(number))

    def _start_scores(self, q: SmemTile, step: Index) -> None:
        k, held = self.buffers.k.wait(step).T, self.held.warp_tile.cols
        parts: list[Any] = [(self.held, k.rows(0, held))]
        if rest := q.width - held:
            parts.append((q.cols(held, rest), k.rows(held, rest)))
        for i, (left, right) in enumerate(parts):
            self.qk.issue(self.scores, left, right, add=i > 0)

    def _finish_weights(self, work: Item, block: Index, step: Index) -> None:
        super()._finish_weights(work, block, step)
        if self.params.config.defers_scales:
            scale_values(self.scores, self.buffers.k.scales_at(step))

    def _start_output(self, step: Index, add: Boolean) -> None:
        state = [x[r] for x in (self.softmax.row_max, self.softmax.row_sum) for r in (0, 1)]
        self.handover.give(step, [*state, *self.weights.all()])
        super()._start_output(step, add)


@dataclass(frozen=True)
class Follower:
    values: Any
    handover: Handover
    pv: Wgmma
    weights: Fragment
    out: Accumulator
    softmax: Softmax

    @cute.jit
    def advance(self, step: Index) -> None:
        words = self.handover.take(step, Int32, STATE + self.weights.warp_tile.cols // 4)
        state = [word.bitcast(Float32) for word in words[:STATE]]
        self.weights.set_all(words[STATE:])
        if self.softmax.follow(state[:2], state[2:]):
            self.softmax.correct(self.out)
        self.pv.issue(self.out, self.weights, self.values.wait(step), add=True)
        self.pv.wait(self.out)
        self.values.release(step)


class Wide(Chunk):
    @property
    def loaders(self) -> tuple[int, int]:
        if not self.config.is_latent:
            return 1, 1
        return (2 - self.config.by_tma) * self.sharers, 0

    @property
    def sharers(self) -> int:
        return 1 + (self.config.is_latent and self.config.widens)

    @cute.jit
    def gather(
        self, params: Params, item: Item, block: Index, side: tuple, warp: Index, step: Index
    ) -> None:
        """Two teams of warps take the blocks in turn, so that two are on their way at once."""
        teams = self.loaders[0] // self.sharers
        if remainder(step, teams) == quotient(warp, self.sharers):
            if const_expr(self.sharers > 1):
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

    @cute.kernel
    def kernel(self, params: Params, k: Any, v: Any) -> None:
        warp, smem = ptx.warp(), SharedMemory(self.config.smem_bytes)
        buffers = self.allocate(smem, k, v, scorers=4)
        handed = smem.run(WARP_BYTES * (STATE + self.tile.keys // 4), 4)
        handover = Handover.allocate(smem, handed.stage(warp & 3).address)
        if warp == self.tile.warps:
            buffers.initialize()
            handover.pipeline.initialize()
        publish_barriers()
        follow_previous_kernel()

        registers = REGISTERS[self.producers]
        if warp < 4:
            cute.arch.setmaxregister_increase(registers[0])
            consume(buffers.queue, self.leader(params, buffers, handover, warp & 3))
        elif warp < 8:
            cute.arch.setmaxregister_increase(registers[1])
            self.follow(params, buffers.queue, self.follower(params, buffers, handover, warp & 3))
        else:
            cute.arch.setmaxregister_decrease(registers[2])
            self.produce(params, buffers, k, v, warp - 8)

    def leader(self, params: Params, buffers: Buffers, handover: Handover, warp: Index) -> Leader:
        qk, pv = self._product(self.tile.keys, 1, warp), self._product(self.config.v_dim, 2, warp)
        if self.config.is_latent:
            buffers = LatentBuffers(buffers.queue, buffers.q, buffers.k, buffers.v)
        registers = qk.accumulator(), pv.fragment(self.tile.keys), pv.accumulator()
        softmax = params.results.softmax(params.scale, qk.warp_tile)
        held = min(self.config.dim, cast(WideTile, self.tile).held, 256 // self.producers)
        own = handover, qk.fragment(held)
        return Leader(
            params, params.results, buffers, PingPong(0, 1), qk, pv, *registers, softmax, *own
        )

    def follower(
        self, params: Params, buffers: Buffers, handover: Handover, warp: Index
    ) -> Follower:
        pv = self._product(self.config.v_dim, 2, warp + 4)
        registers = pv.fragment(self.tile.keys), pv.accumulator()
        return Follower(
            buffers.v, handover, pv, *registers, Softmax.empty(params.scale, pv.warp_tile)
        )

    @cute.jit
    def follow(self, params: Params, queue: Queue, follower: Follower) -> None:
        """It writes the same LSE as the leader."""
        number, step, item = Int32(0), Int32(0), queue.take(0)
        while item.blocks > 0:
            follower.out.clear()
            follower.softmax.reset()
            for i in cutlass.range(item.blocks, unroll=1):
                follower.advance(step + i)
            factors = params.results.finish(follower.softmax, follower.out.warp_tile, item)
            params.results.write(follower.out, item, factors)
            number, step = number + 1, step + item.blocks
            item = queue.take(number)

    def _product(self, cols: int, parts: int, warp: Index) -> Wgmma:
        dtype, shape = gmem.DTYPES[self.config.dtype], (self.tile.queries, cols)
        instructions = self.producers if cols > 384 else 1
        return Wgmma(dtype, shape, (1, parts), warp, instructions=instructions)
