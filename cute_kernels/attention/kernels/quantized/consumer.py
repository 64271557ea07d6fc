"""What Hopper's 8-bit kernels add to the forward's mainloop."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Float8E4M3FN, Int32

from cute_kernels.attention.kernels.forward.consumer import Consumer
from cute_kernels.attention.kernels.quantized.config import CODES, ByteChunkKernel
from cute_kernels.attention.kernels.quantized.halves import HalfWeights
from cute_kernels.attention.kernels.quantized.rows import ByteWeights, Rows
from cute_kernels.device import gmem
from cute_kernels.device.integers import Index
from cute_kernels.device.pipeline import PingPong
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.mma import HalfWgmma, Wgmma


def products(config: Any, warp: Index) -> tuple[Wgmma, Wgmma]:
    """Q·Kᵀ and P·V."""
    tile, grid = config.tile, (config.tile.warps // 4, 1)
    kind = HalfWgmma if config.in_steps and config.precision == "fp8" else Wgmma
    qk = kind(gmem.DTYPES[CODES[config.precision]], (tile.queries, tile.keys), grid, warp)
    count = 2 if isinstance(config, ByteChunkKernel) and config.v_dim > 192 else 1  # 512 threads
    return qk, Wgmma(Float8E4M3FN, (tile.queries, config.v_dim), grid, warp, instructions=count)


@dataclass(frozen=True)
class ByteConsumer(Consumer):
    """Its `output` also has `rows`, and `facts` for them."""

    sums: Accumulator  # of Q·Kᵀ
    entering: Any = None  # in a work tile's first step, the facts of its rows

    @classmethod
    def around(cls, output: Any, buffers: Any, warp: Index) -> Any:
        rows: Rows = output.rows
        config = rows.params.config
        qk, pv = products(config, warp)
        sums, usual = qk.accumulator(), vars(pv.fragment(config.tile.keys))
        weights = (
            HalfWeights(**usual, halves=rows.softmax.pairs)
            if config.in_steps
            else ByteWeights(**usual)
        )
        return cls(
            rows.params,
            output,
            buffers,
            PingPong(warp >> 2, config.tile.warps // 4),
            qk,
            pv,
            scores=sums if config.in_steps else qk.accumulator(of_floats=True),
            weights=weights,
            out=pv.accumulator(),
            softmax=rows.softmax,
            sums=sums,
        )

    def open(self, work: Any) -> None:
        Consumer.open(replace(self, entering=self._facts(work, 0)), work)

    def advance(self, work: Any, number: Int32, step: Int32, i: Int32) -> None:
        Consumer.advance(self, work, number, step, i)
        self.output.rows.after_block(self.out, i)

    def cross(self, work: Any, following: Any, number: Int32, step: Int32) -> None:
        entering = replace(self, entering=self._facts(following, number))
        Consumer.cross(entering, work, following, number, step)

    def _facts(self, work: Any, number: Index) -> Any:
        return self.params.facts(work, self.qk.warp_tile)

    def _start_scores(self, q: SmemTile, step: Index) -> None:
        Consumer._start_scores(replace(self, scores=self.sums), replace(q, itemsize=1), step)

    def _finish_scores(self, number: Index, step: Index, last: Any, pending: int) -> None:
        rows = self.output.rows
        if self.entering:
            rows.enter(self.entering)
        self.qk.wait(self.sums, pending=pending)
        self.buffers.q.pipeline.release(number, when=last)
        if not self.params.config.in_steps:
            rows.to_floats(self.scores, self.sums)
        self._finish_keys(step)
        rows.for_mods(self.scores)

    def _finish_keys(self, step: Index) -> None:
        self.buffers.finish_keys(self.scores, step)
