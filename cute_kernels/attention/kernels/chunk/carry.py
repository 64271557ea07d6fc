"""The results of a batch-invariant call, whose keys are cut at fixed places into *segments*.

Each segment is an item with a softmax of its own, and a row's segments are merged from the first
on. Either `join` does that, or one CTA takes them all in turn and carries the sums along. Both take
the steps of `Sums`, so the bits are the same, and a plan may choose as the load requires.

A thread's carry is in its local memory: the registers are full, and no other thread needs it.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int64, cute

from cute_kernels.attention.kernels.chunk.results import Results
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.config import WIDE
from cute_kernels.attention.kernels.partials import Sums, weighted, write_lse
from cute_kernels.attention.kernels.softmax import INFINITY, Scale, Softmax
from cute_kernels.device import ptx
from cute_kernels.device.integers import Index, select
from cute_kernels.device.local import Carry
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile

IN_FLIGHT = 32  # floats of the carry


@dataclass(frozen=True)
class CarryingSoftmax(Softmax):
    carry: Carry  # each row's max and sum, and then the output's sums


@dataclass(frozen=True)
class CarriedResults(Results):
    """A slot counts rows, since a long decode has many partials of few."""

    def softmax(self, scale: Scale, warp_tile: WarpTile) -> Softmax:
        cols = self.width // (4 + 4 * (self.width > WIDE))  # two warps share a wide head's
        carry = Carry.of(len(warp_tile.thread_rows) * (2 + cols))
        return CarryingSoftmax(**vars(Softmax.empty(scale, warp_tile)), carry=carry)

    def partial(self, slot: Index, row: Index) -> Int64:
        return self.partials + Int64(slot + row) * self.row_bytes

    @cute.jit
    def finish(self, softmax: Any, warp_tile: WarpTile, item: Item) -> list[Any]:
        """Gives each row's factor, the shares of the carry and of this segment, and the carry."""
        if item.slot >= 0:
            self._write_states(softmax, warp_tile, item)
        return self._merge_states(softmax, warp_tile, item)

    def _merge_states(self, softmax: CarryingSoftmax, warp_tile: WarpTile, item: Item) -> list[Any]:
        found, ends = [], (item.slot < 0) & (item.goes_on ^ True)
        for r, row_sum in enumerate(softmax.row_sums()):
            carry, exponent = softmax.carry.after(2 * r), softmax.scale.exponent
            top, total = (
                select(item.follows, *x) for x in zip(carry.read(2), (-INFINITY, 0.0), strict=True)
            )
            carried = Sums(top, total, exponent, ())
            own = Sums(softmax.row_max[r], row_sum, exponent, ())
            sums = carried.merged(own)
            carry.write(sums[:2], when=item.goes_on)
            place, exists = self.place(item, ptx.here(warp_tile.row(r)))
            factor, lse = sums.normaliser(self.sinks, place[2])
            write_lse(self.lse, lse, place, exists & ends & (ptx.lane() & 3 == 0))
            found.append((factor, *carried.shares(own)))
        return [*zip(*found, strict=True), softmax.carry.after(2 * len(found))]

    @cute.jit
    def write(self, out: Accumulator, item: Item, factors: list[Any]) -> None:
        if item.follows:
            _add_carry(out, *factors[1:])
        if item.goes_on:
            factors[3].write(out.all())
        elif item.slot >= 0:
            self._write_partials(out, item)
        else:
            self._write_rows(out, item, factors[0])


def _add_carry(out: Accumulator, carried: Any, own: Any, carry: Carry) -> None:
    places = [(r, c) for r in out.warp_tile.thread_rows for c in out.warp_tile.thread_cols]
    for first in range(0, len(places), IN_FLIGHT):
        ptx.end_block()  # more loads in flight would spill
        run = places[first : first + IN_FLIGHT]
        for (r, c), value in zip(run, carry.after(first).read(len(run)), strict=True):
            out[r, c] = ptx.settled(weighted((carried[r], own[r]), value, out[r, c]))
