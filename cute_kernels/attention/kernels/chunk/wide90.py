"""The chunk kernel on Hopper, for head dims beyond 256 and for latent attention.

64 rows of such an output fill the registers of two warpgroups, so each holds half of its columns.

Warps
    leader      One warpgroup runs the usual mainloop, with the first half of V. As it starts a
                block's P·V, it hands over the weights.
    follower    The other multiplies those by the second half of V. Its product and the leader's
                run during the leader's next softmax.
    producers   As in `sm90`. Latent values are the keys' leading columns, so nobody loads them.

Barriers
    handover    One step for each block. The others are as in `sm90`.
"""

from dataclasses import dataclass
from typing import Any, cast

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.config import WideTile
from cute_kernels.attention.kernels.chunk.sm90 import Buffers, Chunk, Queue
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.forward.consumer import Consumer, consume
from cute_kernels.attention.kernels.softmax import Softmax
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.device.pipeline import (
    WARPGROUP,
    PingPong,
    Pipeline,
    follow_previous_kernel,
    publish_barriers,
)
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma

LEADER_REGISTERS, FOLLOWER_REGISTERS, PRODUCER_REGISTERS = 256, 192, 56
VECTORS = 16 * WARPGROUP  # bytes, with four words for each thread


@dataclass(frozen=True)
class Handover:
    """A block's weights and the softmax's state, from each thread to its twin in the follower."""

    address: Int32
    pipeline: Pipeline

    @staticmethod
    def allocate(smem: SharedMemory, keys: int) -> "Handover":
        address = smem.take(VECTORS * (1 + keys // 16))
        own = address + 16 * (cute.arch.thread_idx()[0] & WARPGROUP - 1)
        return Handover(own, Pipeline.allocate(smem, 1, readers=4, writers=4))

    def give(self, step: Index, weights: Fragment, softmax: Softmax) -> None:
        self.pipeline.reserve(step)
        ptx.store(self.address, [x[r] for x in (softmax.row_max, softmax.row_sum) for r in (0, 1)])
        for i, square in enumerate(weights.warp_tile.squares(), 1):
            ptx.store(self.address + VECTORS * i, weights.square(*square))
        cute.arch.sync_warp()
        self.pipeline.expect(step, 0)

    def take(self, step: Index, weights: Fragment) -> list[Float32]:
        """Gives the two row maxes, then the two row sums."""
        self.pipeline.wait(step)
        state = ptx.load(self.address, Float32, 4)
        for i, square in enumerate(weights.warp_tile.squares(), 1):
            weights.set_square(*square, ptx.load(self.address + VECTORS * i, Int32, 4))
        cute.arch.sync_warp()
        self.pipeline.release(step)
        return state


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
        pass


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
        self.qk.issue(self.scores, self.held, k.rows(0, held))
        if rest := q.width - held:
            self.qk.issue(self.scores, q.cols(held, rest), k.rows(held, rest), add=True)

    def _start_output(self, step: Index, add: Boolean) -> None:
        self.handover.give(step, self.weights, self.softmax)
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
        state = self.handover.take(step, self.weights)
        if self.softmax.follow(state[:2], state[2:]):
            self.softmax.correct(self.out)
        self.pv.issue(self.out, self.weights, self.values.wait(step), add=True)
        self.pv.wait(self.out)
        self.values.release(step)


class Wide(Chunk):
    @property
    def loaders(self) -> tuple[int, int]:
        return (2 - self.config.by_tma, 0) if self.config.is_latent else (1, 1)

    @property
    def sharers(self) -> int:
        return 1

    @cute.jit
    def gather(
        self, params: Params, item: Item, block: Index, side: tuple, warp: Index, step: Index
    ) -> None:
        """Two warps take the blocks in turn, so that two are on their way at once."""
        if step & self.loaders[0] - 1 == warp:
            Chunk.gather(self, params, item, block, side, 0, step)

    def allocate_blocks(self, smem: SharedMemory, k: Any, v: Any, scorers: int) -> tuple[Any, Any]:
        if not self.config.is_latent:
            return super().allocate_blocks(smem, k, v, scorers)
        keys = self.stages(smem, k, self.config.dim, self.tile.warps, zero_fill=True)
        return keys, LeadingColumns(keys, self.config.v_dim)

    @cute.kernel
    def kernel(self, params: Params, k: Any, v: Any) -> None:
        warp, smem = ptx.warp(), SharedMemory(self.config.smem_bytes)
        buffers = self.allocate(smem, k, v, scorers=4)
        handover = Handover.allocate(smem, self.tile.keys)
        if warp == self.tile.warps:
            buffers.initialize()
            handover.pipeline.initialize()
        publish_barriers()
        follow_previous_kernel()

        if warp < 4:
            cute.arch.setmaxregister_increase(LEADER_REGISTERS)
            consume(buffers.queue, self.leader(params, buffers, handover, warp & 3))
        elif warp < 8:
            cute.arch.setmaxregister_increase(FOLLOWER_REGISTERS)
            self.follow(params, buffers.queue, self.follower(params, buffers, handover, warp & 3))
        else:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            self.produce(params, buffers, k, v, warp - 8)

    def leader(self, params: Params, buffers: Buffers, handover: Handover, warp: Index) -> Leader:
        qk, pv = self._product(self.tile.keys, 1, warp), self._product(self.config.v_dim, 2, warp)
        if self.config.is_latent:
            buffers = LatentBuffers(buffers.queue, buffers.q, buffers.k, buffers.v)
        registers = qk.accumulator(), pv.fragment(self.tile.keys), pv.accumulator()
        softmax = Softmax.empty(params.scale, qk.warp_tile)
        own = handover, qk.fragment(min(self.config.dim, cast(WideTile, self.tile).held))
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
        return Wgmma(gmem.DTYPES[self.config.dtype], (self.tile.queries, cols), (1, parts), warp)
