"""The mainloop of the warpgroups that multiply, in Hopper's forward and chunk kernels.

A step starts Q·Kᵀ for one block of keys and P·V for the block before, and computes the softmax of
the first while the second runs. Steps run on across tiles: one tile's last P·V goes with the next
one's first Q·Kᵀ. Of a work tile, only its number of `blocks` matters here.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from cute_kernels.attention.kernels.softmax import Softmax
from cute_kernels.device import gmem
from cute_kernels.device.integers import Index
from cute_kernels.device.pipeline import PingPong
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma


def products(config: Any, warp: Int32) -> tuple[Wgmma, Wgmma]:
    """Q·Kᵀ and P·V."""
    tile, dtype, grid = config.tile, gmem.DTYPES[config.dtype], (config.tile.warps // 4, 1)
    qk = Wgmma(dtype, (tile.queries, tile.keys), grid, warp)
    return qk, Wgmma(dtype, (tile.queries, config.v_dim), grid, warp)


@dataclass(frozen=True)
class Consumer:
    """A consumer warpgroup's registers and steps.

    Between steps, `weights` holds the block whose P·V has yet to start. `number` counts the CTA's
    work tiles, and `step` its blocks.
    """

    params: Any  # has `block`, `apply_mods_and_mask` and `drop`
    output: Any  # has `finish` and `write`
    buffers: Any  # has the pipelines `q`, `k` and `v`, and `finish_keys`
    ping_pong: PingPong
    qk: Wgmma
    pv: Wgmma
    scores: Accumulator
    weights: Fragment
    out: Accumulator
    softmax: Softmax

    @staticmethod
    def of(config: Any, params: Any, output: Any, buffers: Any, warp: Int32) -> "Consumer":
        qk, pv = products(config, warp)
        return Consumer(
            params,
            output,
            buffers,
            PingPong(warp >> 2, config.tile.warps // 4),
            qk,
            pv,
            scores=qk.accumulator(),
            weights=pv.fragment(config.tile.keys),
            out=pv.accumulator(),
            softmax=Softmax.empty(params.scale, qk.warp_tile),
        )

    def open(self, work: Any) -> None:
        """The CTA's first block."""
        block = self.params.block(work, 0)
        self.ping_pong.start()
        self._start_scores(self.buffers.q.wait(0), 0)
        self.ping_pong.pass_on()
        self._finish_scores(0, 0, last=work.blocks == 1, pending=0)
        self.params.apply_mods_and_mask(self.scores, work, block)
        self.softmax.start(self.scores)
        self._finish_weights(work, block, 0)
        self.weights.convert(self.scores)

    @cute.jit
    def advance(self, work: Any, number: Int32, step: Int32, i: Int32) -> None:
        """The work tile's `i`-th block, for `i` > 0."""
        block = self.params.block(work, i)
        self._start_scores(self.buffers.q[number], step)
        self._start_output(step - 1, add=i > 1)
        self._finish_scores(number, step, last=work.blocks == i + 1, pending=1)
        self.params.apply_mods_and_mask(self.scores, work, block)
        stale = self.softmax.advance(self.scores)
        self._finish_weights(work, block, step)
        # The branch also keeps ptxas from lifting the wait for P·V above the exponentials.
        if stale:
            self.pv.wait(self.out)
            self.softmax.correct(self.out)
        self._finish_output(step - 1)
        self.weights.convert(self.scores)

    def cross(self, work: Any, following: Any, number: Int32, step: Int32) -> None:
        """The end of one tile and the first block of the following one."""
        block = self.params.block(following, 0)
        self._start_scores(self.buffers.q.wait(number), step)
        self._start_output(step - 1, add=work.blocks > 1)
        factors = self.output.finish(self.softmax, self.out.warp_tile, work)
        self._finish_scores(number, step, last=following.blocks == 1, pending=1)
        self.params.apply_mods_and_mask(self.scores, following, block)
        self.softmax.start(self.scores)
        self._finish_weights(following, block, step)
        self._finish_output(step - 1)
        self.weights.convert(self.scores)
        self.output.write(self.out, work, factors)

    def close(self, work: Any, step: Int32) -> None:
        """The end of the CTA's last tile."""
        self.ping_pong.wait()
        self._start_output(step - 1, add=work.blocks > 1)
        factors = self.output.finish(self.softmax, self.out.warp_tile, work)
        self.pv.wait(self.out)
        self.output.write(self.out, work, factors)

    def _start_scores(self, q: SmemTile, step: Index) -> None:
        k = self.buffers.k.wait(step)
        self.ping_pong.wait()
        self.qk.issue(self.scores, q, k.T)

    def _start_output(self, step: Index, add: Boolean) -> None:
        self.pv.issue(self.out, self.weights, self.buffers.v.wait(step), add)
        self.ping_pong.pass_on()

    def _finish_scores(self, number: Index, step: Index, last: Boolean, pending: int) -> None:
        self.qk.wait(self.scores, pending=pending)
        self.buffers.finish_keys(self.scores, step)
        self.buffers.q.pipeline.release(number, when=last)

    def _finish_weights(self, work: Any, block: Index, step: Index) -> None:
        self.params.drop(self.scores, work, block)

    def _finish_output(self, step: Index) -> None:
        self.pv.wait(self.out)
        self.buffers.v.release(step)


@cute.jit
def consume(queue: Any, consumer: Consumer) -> None:
    number, step, work = Int32(0), Int32(0), queue.take(0)
    if work.blocks > 0:
        consumer.open(work)
        while work.blocks > 0:
            for i in cutlass.range(1, work.blocks, unroll=1):
                consumer.advance(work, number, step + i, i)
            number, step = number + 1, step + work.blocks
            following = queue.take(number)
            if following.blocks > 0:
                consumer.cross(work, following, number, step)
            else:
                consumer.close(work, step)
            work = following
