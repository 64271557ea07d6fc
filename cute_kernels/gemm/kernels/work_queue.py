"""Hopper: which parts a persistent cluster computes. It claims them as it gets to them.

So when another kernel holds some SMs, the clusters that do run share out all but the first unit of
those that must wait. `Units` has the arithmetic. One warp of the cluster's first CTA claims, and
posts to a slot in each CTA, from which every other warp reads.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.device import counter, ptx
from cute_kernels.device.integers import Flag, Index, select
from cute_kernels.device.pipeline import Pipeline, in_cta
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.kernels.scheduler import Units


class Place(NamedTuple):
    """Where a warp is in its cluster's series of parts, which ends at an index past the last."""

    index: Index
    round: Index


@dataclass(frozen=True)
class WorkQueue:
    units: Units
    counter: Int64  # its address; with 0, a cluster's first unit has all rounds
    slot: Int32
    pipeline: Pipeline  # of one stage; only the first CTA's *empty* is used
    count: Index = 0  # of parts

    @staticmethod
    def allocate(
        smem: SharedMemory, units: Units, address: Int64, readers: int, ctas: Index
    ) -> "WorkQueue":
        return WorkQueue(units, address, smem.take(16), Pipeline.allocate(smem, 1, readers, ctas))

    def of(self, count: Index) -> "WorkQueue":
        return replace(self, count=count)

    @property
    def is_dynamic(self) -> Flag:
        return (self.counter != 0) & (self.count > self.units.stride)

    @cute.jit
    def after(self, place: Place, claims: Flag = False) -> Place:
        """Every reading warp goes through every place. One that also `claims` does so here."""
        index, round, shift = place.index + self.units.clusters.value, place.round + 1, self.shift
        ends_unit = (round >> shift << shift == round) | (index >= self.count)
        if self.is_dynamic & ends_unit & (place.index < self.count):
            number = place.round >> shift
            if claims:
                self._refill(number)
            index, round = self._take(number), (number + 1) << shift
        return Place(index, round)

    @property
    def shift(self) -> Index:
        return self.units.log_rounds

    @cute.jit
    def claim_all(self) -> None:
        """The whole life of a claiming warp that does nothing else."""
        number, more = Int32(0), Boolean(self.is_dynamic)
        while more:
            more = self._refill(number) < self.count
            number += 1

    def _refill(self, number: Index) -> Index:
        """Once every reader has begun the unit before. Each cluster's last claim finds nothing."""
        self.pipeline.reserve(number)
        units, lane = self.units.count(self.count), ptx.lane()
        ctas: Index = self.pipeline.ctas
        unit = self.units.clusters.value + counter.claim(self.counter, units, number == 0)
        index = select(unit < units, self.units.first(unit), self.count)
        ptx.store(self.slot, [index], when=lane == 0)
        self.pipeline.expect(0, 0)
        # `st.async` serves only other CTAs, but needs no fence on either side.
        slot, full = (in_cta(x, lane & (ctas - 1)) for x in (self.slot, self.pipeline.full(0)))
        others = (lane > 0) & (lane < ctas)
        ptx.asm("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [$0], 4;", [full], when=others)
        text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
        ptx.asm(text, [slot, index, full], when=others)
        return index

    def _take(self, number: Index) -> Index:
        """The end of the series is not released, since the first CTA may have left by then."""
        self.pipeline.wait(number)
        index = cute.arch.make_warp_uniform(ptx.load(self.slot, Int32)[0])
        self.pipeline.release_to_first(0, when=index < self.count)
        return index
