"""The last step of an output layer's product: from sums to each row's partials.

The target's logit is taken out, so that a confident row's small loss and gradient do not cancel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, or_
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, quotient, select
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile, over_quad
from cute_kernels.gemm.kernels.head.config import HEADROOM, LEAST, SLOT, Logits

LOG2_E = math.log2(math.e)


def fake_logits() -> tuple[Any, ...]:
    """As the first fields of `Exponentiate`."""
    vectors = [gmem.fake_tensor(dtype, 1, 4) for dtype in ("int32", "float32", "float32")]
    return *vectors, gmem.fake_tensor("float32", 3), Float32(0.0), Float32(0.0)


def slope_of(capped: Float32) -> Float32:
    """Of tanh, at that value. It is 0 for -inf."""
    return ptx.asm("fma.rn.sat.f32 $0, $1, $2, 1.0;", [-capped, capped], [Float32], pure=True)[0]


@dataclass(frozen=True)
class Exponentiate:
    """A logit is `outer * sum`, or under a cap `outer * tanh(inner * sum)`."""

    targets: cute.Tensor
    references: cute.Tensor
    picked: cute.Tensor  # it is written where the target is among the columns
    partials: cute.Tensor  # (rows, slots, floats)
    inner: Float32
    outer: Float32
    width: Index
    kind: Constexpr[Logits]

    def prefetch(self, warp_tile: WarpTile, origin: Sequence[Index]) -> None:
        row = origin[0] + warp_tile.first_row + ptx.lane() * -(-warp_tile.height // 32)
        for vector in self.targets, self.references:
            ptx.prefetch(gmem.nearest_address(vector, [row]))

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator | None:
        warp_tile, first = acc.warp_tile, origin[1] + acc.warp_tile.first_col
        rows = [origin[0] + warp_tile.row(r) for r in warp_tile.thread_rows]
        targets = [gmem.read(self.targets, [row]) - first for row in rows]
        if self.kind.capped:
            self._cap(acc)
        totals = [self._total(acc, r, first) for r in warp_tile.thread_rows]
        inside = reduce(or_, [(x >= 0) & (x < warp_tile.cols) for x in targets])
        self._hide_if(inside | (first + warp_tile.cols > self.width), acc, first, (rows, targets))
        for r, row in enumerate(rows):
            ptx.end_block()  # or ptxas starts on all rows at once, and spills
            self._write_partial(
                warp_tile, row, first, [*self._exponentiate(acc, r, row), *totals[r]]
            )
        return None if self.kind.stores == "nothing" else acc

    def _cap(self, acc: Accumulator) -> None:
        """The hardware's tanh has too few bits for a cap of 30."""
        for strip, col in acc.warp_tile.squares():
            if col % 32 == 0:
                ptx.end_block()
            for at in acc.positions(strip, col, 16):
                share = cute.arch.rcp_approx(1.0 + ptx.exp2(acc[at] * (2 * LOG2_E * self.inner)))
                acc[at] = ptx.settled(ptx.fma(share, Float32(-2.0), Float32(1.0)))

    def _total(self, acc: Accumulator, r: int, first: Index) -> list[Float32]:
        if not self.kind.totals:
            return []
        room = self.width - first - 2 * (ptx.lane() & 3)
        own = [select(_offset(c) < room, x, 0.0) for c, x in enumerate(acc.row(r))]
        return [ptx.settled(over_quad(add, reduce(add, own)) * self.outer), Float32(0.0)]

    @cute.jit
    def _hide_if(self, condition: Any, acc: Accumulator, first: Index, places: tuple) -> None:
        if cute.arch.vote_any_sync(condition):
            self._hide(acc, first, *places)

    def _hide(self, acc: Accumulator, first: Index, rows: Any, targets: Any) -> None:
        """The targets, and the columns past the last."""
        ptx.keep_branch()
        own = 2 * (ptx.lane() & 3)
        for r, (row, target) in enumerate(zip(rows, targets, strict=True)):
            room, place, picked = ptx.here(self.width - first - own), target - own, Float32(0.0)
            for c in acc.warp_tile.thread_cols:
                picked = select(place == _offset(c), acc[r, c], picked)
                is_seen = (place != _offset(c)) & (_offset(c) < room)
                acc[r, c] = ptx.settled(select(is_seen, acc[r, c], -math.inf))
            is_own = (place >= 0) & (place < acc.warp_tile.cols) & (place & 6 == 0) & (place < room)
            address = gmem.address_of(self.picked, [row])
            ptx.store(address, [picked * self.outer], when=is_own & (row < self.picked.shape[0]))

    def _exponentiate(self, acc: Accumulator, r: int, row: Index) -> list[Float32]:
        """Returns the reference and the sum."""
        fmax, values = cute.arch.fmax, acc.row(r)
        top = over_quad(fmax, reduce(fmax, [reduce(fmax, values[i::2]) for i in (0, 1)]))
        top = fmax(top, Float32(LEAST))
        reference, sums = top * self.outer, [Float32(0.0)] * 2
        if self.kind.stores == "exponentials":
            given = gmem.read(self.references, [row])
            reference = select(reference - given <= HEADROOM, given, reference)
        for c, x in enumerate(values):
            power = ptx.exp2(ptx.fma(x, self.outer * LOG2_E, reference * -LOG2_E))
            sums[c % 2] += power
            if self.kind.stores == "exponentials":
                acc[r, c] = ptx.settled(power * slope_of(x) if self.kind.capped else power)
            elif self.kind.stores == "offsets":
                acc[r, c] = ptx.settled(x - top)
        return [reference, over_quad(add, add(*sums))]

    def _write_partial(self, warp_tile: WarpTile, row: Index, first: Index, floats: Any) -> None:
        """To each slot that the warp tile covers. The first has the sums."""
        lane = ptx.lane() & 3
        slot, (rows, slots, _) = quotient(first, SLOT) + lane, self.partials.shape
        floats = [floats[0], *[select(lane == 0, x, 0.0) for x in floats[1:]]]
        wanted = (row < rows) & (slot < slots) & (lane < warp_tile.cols // SLOT)
        ptx.store(gmem.address_of(self.partials, (row, slot, Int32(0))), floats, when=wanted)


def _offset(c: int) -> int:
    """Of a thread's `c`-th column from its first."""
    return c // 2 * 8 + c % 2
