"""Each row's largest score, as one more result. The softmax's own row max may lag behind it."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

from cutlass import Boolean, Float32, cute

from cute_kernels.attention.kernels.chunk.results import Results
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.softmax import INFINITY, Scale, Softmax
from cute_kernels.device import gmem, ptx
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile


@dataclass(frozen=True)
class PeakSoftmax(Softmax):
    peak: cute.Tensor  # over this thread's columns only

    def reset(self) -> None:
        super().reset()
        self.peak.fill(-INFINITY)

    def start(self, scores: Accumulator) -> None:
        self.peak.fill(-INFINITY)
        self._raise_peaks(scores)
        super().start(scores)

    def advance(self, scores: Accumulator) -> Boolean:
        self._raise_peaks(scores)
        return super().advance(scores)

    def _raise_peaks(self, scores: Accumulator) -> None:
        for r in self.rows:
            self.peak[r] = reduce(cute.arch.fmax, scores.row(r), self.peak[r])


@dataclass(frozen=True)
class PeakResults(Results):
    max_logits: cute.Tensor  # like the LSE, and -inf at first

    def softmax(self, scale: Scale, warp_tile: WarpTile) -> PeakSoftmax:
        peak = cute.make_rmem_tensor(len(warp_tile.thread_rows), Float32)
        return PeakSoftmax(**vars(super().softmax(scale, warp_tile)), peak=peak)

    def finish(self, softmax: Any, warp_tile: WarpTile, item: Item) -> list[Float32]:
        """One atomic max joins a row's threads and its splits."""
        for r in softmax.rows:
            (batch, token, head, _), exists = self.place(item, ptx.here(warp_tile.row(r)))
            logit = softmax.peak[r] * (softmax.scale.exponent * math.log(2))
            ptx.raise_to(gmem.address_of(self.max_logits, (batch, head, token)), logit, exists)
        return super().finish(softmax, warp_tile, item)
