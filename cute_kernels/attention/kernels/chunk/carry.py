"""The results of a batch-invariant call, whose keys are cut at fixed places into *segments*.

Each segment is an item with a softmax of its own, and a row's segments are merged from the first
on. Either `join` does that, or one CTA takes them all in turn and carries the sums along. Both take
the steps of `Sums`, so the bits are the same, and a plan may choose as the load requires.

A thread's carry is in its local memory: the registers are full, and no other thread needs it.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.attention.kernels.chunk.results import Results
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.partials import Sums, weighted
from cute_kernels.attention.kernels.softmax import INFINITY, Scale, Softmax
from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index, select
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile

IN_FLIGHT = 32  # floats of the carry


@dataclass(frozen=True)
class CarryingSoftmax(Softmax):
    carry: Int32  # the address of each row's max and sum, and then of the output's sums


@dataclass(frozen=True)
class CarriedResults(Results):
    """A slot counts rows, since a long decode has many partials of few."""

    def softmax(self, scale: Scale, warp_tile: WarpTile) -> Softmax:
        size = 8 * len(warp_tile.thread_rows) + self.carried_bytes(warp_tile)
        text = f".local .align 16 .b8 carry[{size}]; mov.u32 $0, carry;"
        return CarryingSoftmax(
            **vars(Softmax.empty(scale, warp_tile)), carry=ptx.asm(text, outputs=[Int32])[0]
        )

    def carried_bytes(self, warp_tile: WarpTile) -> int:
        """Two warps share the columns of a wide head."""
        return len(warp_tile.thread_rows) * (self.width // (1 + (self.width > 256)))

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
            address, exponent = softmax.carry + 8 * r, softmax.scale.exponent
            state = _load(address, [-INFINITY, 0.0], item.follows)
            carried = Sums(state[0], state[1], exponent, ())
            own = Sums(softmax.row_max[r], row_sum, exponent, ())
            sums = carried.merged(own)
            _store(address, sums[:2], item.goes_on)
            place, exists = self.place(item, ptx.here(warp_tile.row(r)))
            factor, lse = sums.normaliser(self.sinks, place[2])
            self.write_lse(lse, place, exists & ends & (ptx.lane() & 3 == 0))
            found.append((factor, *carried.shares(own)))
        return [*zip(*found, strict=True), softmax.carry + 8 * len(found)]

    @cute.jit
    def write(self, out: Accumulator, item: Item, factors: list[Any]) -> None:
        if item.follows:
            _add_carry(out, *factors[1:])
        if item.goes_on:
            _keep(out, factors[3])
        elif item.slot >= 0:
            self._write_partials(out, item)
        else:
            self._write_rows(out, item, factors[0])


def _add_carry(out: Accumulator, carried: Any, own: Any, address: Int32) -> None:
    places = [(r, c) for r in out.warp_tile.thread_rows for c in out.warp_tile.thread_cols]
    for first in range(0, len(places), IN_FLIGHT):
        ptx.end_block()  # more loads in flight would spill
        run = places[first : first + IN_FLIGHT]
        starts = range(4 * first, 4 * (first + len(run)), 16)
        values = [x for start in starts for x in _load(address + start, [0.0] * 4, True)]
        for (r, c), value in zip(run, values, strict=True):
            out[r, c] = ptx.settled(weighted((carried[r], own[r]), value, out[r, c]))


def _keep(out: Accumulator, address: Int32) -> None:
    values = out.all()
    for i in range(0, len(values), 4):
        _store(address + 4 * i, values[i : i + 4], True)


def _load(address: Int32, otherwise: list[float], when: Flag) -> list[Float32]:
    count = len(otherwise)
    text = f"ld.local.v{count}.f32 {ptx.operands(0, count)}, [${count}];"
    values = ptx.asm(text, [address], [Float32] * count)
    return [select(when, x, Float32(y)) for x, y in zip(values, otherwise, strict=True)]


def _store(address: Int32, values: Any, when: Flag) -> None:
    text = f"st.local.v{len(values)}.f32 [$0], {ptx.operands(1, len(values))};"
    ptx.asm(text, [address, *values], when=when)
