"""Hopper: which parts a persistent cluster computes. It claims them as it gets to them.

So when another kernel holds some SMs, the clusters that do run share out all but the first unit of
those that must wait. `Units` has the arithmetic. One warp of the cluster's first CTA claims, and
posts to a slot in each CTA, from which every other warp reads.

If all clusters run and parts cost the same, each keeps its place in every round. Neighbouring SMs
then share operands, which is worth 2%.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from cutlass import Boolean, Int32, Int64, const_expr, cute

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
class FixedOrder:
    """Stands in for the queue in a kernel that does not claim."""

    clusters: Index
    count: Index = 0

    def initialize(self) -> None:
        pass

    def of(self, count: Index) -> "FixedOrder":
        return replace(self, count=count)

    def is_odd(self, place: Place) -> Flag:
        return place.round & 1 == 1

    def after(self, place: Place, claims: Flag = False) -> Place:
        return Place(place.index + self.clusters, place.round + 1)


@dataclass(frozen=True)
class WorkQueue:
    units: Units
    counter: Int64  # the address of two; with 0, a cluster's first unit has all rounds
    slot: Int32
    pipeline: Pipeline  # of one stage; only the first CTA's *empty* is used
    count: Index = 0  # of parts

    @staticmethod
    def allocate(
        smem: SharedMemory, units: Units, address: Int64, readers: int, ctas: Index
    ) -> "WorkQueue":
        return WorkQueue(units, address, smem.take(16), Pipeline.allocate(smem, 1, readers, ctas))

    def initialize(self) -> None:
        self.pipeline.initialize()

    def of(self, count: Index) -> "WorkQueue":
        return replace(self, count=count)

    @property
    def is_dynamic(self) -> Flag:
        return (self.counter != 0) & (self.count > self.units.stride)

    def is_odd(self, place: Place) -> Flag:
        """Whether the part's round is, among all. That does not depend on who computes it."""
        return self.units.clusters.divmod(place.index)[0] & 1 == 1

    @cute.jit
    def after(self, place: Place, claims: Flag = False) -> Place:
        """Every reading warp goes through every place. One that also `claims` does so here."""
        index, round, shift = place.index + self.units.clusters.value, place.round + 1, self.shift
        if self.is_dynamic:
            ends_unit = (round >> shift << shift == round) | (index >= self.count)
            if ends_unit & (place.index < self.count):
                number = place.round >> shift
                if claims:
                    self._refill(number, keeps_place=False)
                index, round = self._take(number), (number + 1) << shift
        return Place(index, round)

    @property
    def shift(self) -> Index:
        return self.units.log_rounds

    @cute.jit
    def claim_all(self, equal_parts: bool) -> None:
        """The whole life of a claiming warp that has nothing else to do, and so time to wait."""
        if self.is_dynamic:
            cute.arch.griddepcontrol_wait()
            clusters = self.units.clusters.value
            keeps_place = (
                counter.all_run(self.counter + 8, clusters) if const_expr(equal_parts) else False
            )
            number, more = Int32(0), Boolean(True)
            while more:
                number, more = number + 1, self._refill(number, keeps_place) < self.count

    @cute.jit
    def _refill(self, number: Index, keeps_place: Flag) -> Index:
        """Once every reader has begun the unit before. Each cluster's last claim finds nothing."""
        self.pipeline.reserve(number)
        units, clusters = self.units.count(self.count), self.units.clusters.value
        unit = cute.arch.cluster_idx()[0] + (number + 1) * clusters
        if keeps_place ^ True:
            unit = clusters + counter.claim(self.counter, units, number == 0)
        return self._post(select(unit < units, self.units.first(unit), self.count))

    def _post(self, index: Index) -> Index:
        lane, ctas = ptx.lane(), cast(Index, self.pipeline.ctas)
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
