"""Scales, zero points and biases, at any strides. Those of the K loop travel with its stages."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cutlass import Constexpr, Float32, Int32, Int64, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, quotient
from cute_kernels.device.smem import Run
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.config import Granularity


@dataclass(frozen=True)
class ScaleTensor:
    values: cute.Tensor  # (across, along, *batch)
    granularity: Constexpr[Granularity]

    def read(self, across: Index, batch: Sequence[Index]) -> Float32:
        """Of one that is the same all along K."""
        return gmem.read_at(self.values.element_type, self._address(across, 0, batch))

    def prefetch(self, across: Index, batch: Sequence[Index]) -> None:
        ptx.prefetch(self._address(across, 0, batch))

    def copy(
        self, run: Run, start: Sequence[Index], pitch: int, thread: Index, threads: int
    ) -> None:
        """Starts gathering a stage's values: for each k if they differ, else by `pitch` lines."""
        count, sources = run.nbytes // 4, self._sources(start, pitch, thread, threads)
        for first, (address, exists) in zip(range(0, count, threads), sources, strict=False):
            wanted = (first + threads <= count or first + thread < count) & exists
            text = "cp.async.ca.shared.global [$0], [$1], 4;"
            ptx.asm(text, [run.address + 4 * (first + thread), address], when=wanted)

    def _sources(
        self, start: Sequence[Index], pitch: int, thread: Index, threads: int
    ) -> Iterator[tuple[Int64, Flag]]:
        """Of a thread's values, one after another."""
        across, k, *batch = start
        if self.granularity.across == "each" and self.granularity.along != "each":
            # One addition each: on Hopper a lone warp gathers, and with more it would set the pace.
            # Lines past the end keep what the stage held, and only reach results that are dropped.
            address, left = self._address(across + thread, k, batch), self.values.shape[0] - across
            for first in itertools.count(0, threads):
                yield address, first < left - thread
                address += 4 * threads * self.values.stride[0]
        for first in itertools.count(0, threads):
            i = first + thread
            at = (across, k + i) if self.granularity.along == "each" else (across + i * pitch, k)
            yield self._address(*at, batch), True

    def _address(self, across: Index, k: Index, batch: Sequence[Index]) -> Int64:
        place = [
            {"one": 0, "each": index, "blocks": quotient(index, BLOCK)}[kind]
            for index, kind in ((across, self.granularity.across), (k, self.granularity.along))
        ]
        return gmem.nearest_address(self.values, (*place, *batch))


@dataclass(frozen=True)
class Staged:
    """A scale tensor's values in one stage."""

    address: Int32
    granularity: Granularity

    def read(self, index: Index, count: int = 1) -> list[Float32]:
        return ptx.load(self.address + 4 * index, Float32, count)
