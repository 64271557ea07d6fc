"""A row's sums over one split of its keys, as they lie in a workspace and as they are merged.

A partial is the unnormalised output in fp32, then `STATE` floats: row max, row sum and exponent.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int64, cute

from cute_kernels.attention.kernels.softmax import INFINITY, add_sink, finite
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, minimum, select


def write_state(end: Int64, row_max: Any, row_sum: Any, exponent: Float32, when: Flag) -> None:
    """By a quad, after a row's output. It fills a sector, which L2 then need not fetch first."""
    quad_lane, state = ptx.lane() & 3, [row_max, row_sum, exponent, Float32(0.0)]
    ptx.store(end + Int64(16 * quad_lane), state, when=when & (quad_lane < 2))


def write_lse(lse: cute.Tensor, value: Float32, place: tuple[Index, ...], when: Flag) -> None:
    """`place` is the row's in the output. An empty `lse` is not wanted."""
    address = gmem.address_of(lse, (place[0], place[2], place[1]))
    ptx.store(address, [value], when=when & (lse.shape[2] > 0))


def weighted(shares: Sequence[Float32], x: Float32, y: Float32) -> Float32:
    """Spelled out, or the compiler might fuse the other product in another kernel."""
    return ptx.fma(shares[0], x, shares[1] * y)


class Sums(NamedTuple):
    """As `Softmax` keeps them. An LSE instead would round away the row sum of huge scores."""

    row_max: Float32
    row_sum: Float32
    exponent: Float32  # the same in all partials
    values: tuple[Float32, ...]  # some neighbouring columns

    @staticmethod
    def empty(cols: int) -> "Sums":
        return Sums(Float32(-INFINITY), Float32(0.0), Float32(1.0), (Float32(0.0),) * cols)

    def shares(self, other: "Sums") -> list[Float32]:
        """By which the two are multiplied as they are merged."""
        row_max = finite(cute.arch.fmax(self.row_max, other.row_max))
        return [ptx.exp2((x.row_max - row_max) * self.exponent) for x in (self, other)]

    def merged(self, other: "Sums") -> "Sums":
        """It keeps its own exponent, so that must be a partial's if the other has seen a key."""
        row_max, shares = cute.arch.fmax(self.row_max, other.row_max), self.shares(other)
        pairs = zip((self.row_sum, *self.values), (other.row_sum, *other.values), strict=True)
        row_sum, *values = (weighted(shares, x, y) for x, y in pairs)
        return Sums(row_max, row_sum, self.exponent, tuple(values))

    def with_partials(
        self,
        first: Int64,
        pitch: Int64,
        numbers: list[Index],
        count: Index,
        cols: tuple[Index, int],
    ) -> "Sums":
        """Those below `count`, which lie `pitch` bytes apart. `cols` is (first, width)."""
        rows = [first + Int64(minimum(number, count - 1)) * pitch for number in numbers]
        states = [ptx.load(row + 4 * cols[1], Float32, 4) for row in rows]
        starts = [Int64(4 * cols[0]) + 4 * i for i in range(0, len(self.values), 4)]
        runs = [[x for start in starts for x in ptx.load(row + start, Float32, 4)] for row in rows]
        ptx.end_block()  # or ptxas saves registers, and loads one partial after another
        sums = self._replace(exponent=states[0][2])
        for number, (row_max, row_sum, exponent, _), run in zip(numbers, states, runs, strict=True):
            row_max = select(number < count, row_max, -INFINITY)
            sums = sums.merged(Sums(row_max, row_sum, exponent, tuple(run)))
        return sums

    def of_lane_at(self, distance: Index) -> "Sums":
        fields = self.row_max, self.row_sum, *self.values
        row_max, row_sum, *values = (cute.arch.shuffle_sync_bfly(x, distance) for x in fields)
        return Sums(row_max, row_sum, self.exponent, tuple(values))

    def normalised(self, sinks: Any, head: Index) -> tuple[list[Float32], Float32]:
        """The output and the LSE."""
        factor, lse = self.normaliser(sinks, head)
        return [value * factor for value in self.values], lse

    def normaliser(self, sinks: Any, head: Index) -> tuple[Float32, Float32]:
        """The factor for the output, and the LSE."""
        factor = select(self.row_sum == 0.0, Float32(0.0), cute.arch.rcp_approx(self.row_sum))
        unit = self.exponent * math.log(2)  # in powers of two, `finfo.min` would overflow
        lse = ptx.fma(self.row_max, unit, ptx.log2(self.row_sum) * math.log(2))
        if sinks is not None:
            lse, left = add_sink(lse, gmem.read(sinks, [head]))
            factor *= left
        return factor, lse
