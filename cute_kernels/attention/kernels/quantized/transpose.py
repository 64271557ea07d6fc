"""From a block of V as the cache has it to the operand of an e4m3 product; `encode` has that.

`ldmatrix` transposes pairs of bytes. It gives a lane two channels of keys 2t and 2t + 1 in one
word, and those of keys 2t + 8 and 2t + 9 in the next. So one permutation completes a channel's four
keys, in the order of the weights.
"""

from functools import reduce
from typing import Any

from cutlass import Float16, Float32, Int32, cute

from cute_kernels.attention.kernels.quantized.cached import Side
from cute_kernels.attention.kernels.quantized.config import DEPTH
from cute_kernels.attention.kernels.quantized.halves import pack_halves
from cute_kernels.device import narrow, ptx
from cute_kernels.device.integers import Index, quotient, remainder, select
from cute_kernels.device.smem import SmemTile

WARPS = 4
LEAST_UNIT = 2.0**-63  # then the ratio of two is finite


def transpose(source: SmemTile, target: SmemTile, warp: Index, convert: Any = None) -> None:
    """A warp takes 32 keys, in as many channels as that leaves to each."""
    lane, panels = ptx.lane(), target.panels
    width = source.width * panels // WARPS
    key, first = DEPTH * remainder(warp, panels), width * quotient(warp, panels)
    # Half of the lanes store their odd channel first, or two lines would meet in each bank.
    flips, row = int(convert is None), lane & 7
    selectors = select(lane < 16, 0x6420, 0x7531), select(lane < 16, 0x7531, 0x6420)
    channel = first + 2 * row + (lane >> 3 ^ row >> 2 & flips) % 2
    pairs = convert and convert.pairs(key + 2 * (lane & 3))
    for col in range(0, width, 16):
        raw = ptx.load_matrices(_chunk(source, key + lane, first + col), transposed=True)
        if convert is None:
            words = [narrow.permute(raw[i], raw[i + 1], x) for i in (0, 2) for x in selectors]
        else:
            halves = list(map(convert.halves, raw, pairs))
            words = [pack_halves(halves[i][x], halves[i + 1][x]) for i in (0, 2) for x in (0, 1)]
        ptx.store_matrices(target.cols(key, DEPTH).address_of(channel, lane & 16, (col, 0)), words)


def _chunk(tile: SmemTile, line: Index, col: Index) -> Index:
    return tile.cols(col, 16).address_of(line, 0)


class Conversion:
    """For values that are int8, or have a scale for each token. They are rounded to e4m3 anew."""

    def __init__(self, side: Side, factors: Index, dtype: str) -> None:
        self.side, self.factors, self.dtype = side, factors, dtype
        scales = ptx.load(factors + side.keys // 8 * ptx.lane(), Float32, side.keys // 32)
        own = reduce(cute.arch.fmax, map(cute.math.absf, scales), Float32(0.0))
        top = ptx.over_warp("max", own.bitcast(Int32))
        # A power of four, so that few blocks change it. It is 0 if all scales are.
        unit = ((top + 0xFF_FFFF) & 0x7F00_0000).bitcast(Float32)
        self.unit = select(top > 0, cute.arch.fmax(unit, Float32(LEAST_UNIT)), unit)
        self.per_unit = cute.arch.rcp_approx(cute.arch.fmax(unit, Float32(LEAST_UNIT)))

    def pairs(self, first: Index) -> list[list[Int32]]:
        """The scales and any zero points, of two keys in each eight of the 32 from `first` on."""
        found = []
        for line in range(0, DEPTH, 8):
            scales, *zeros = self.side.factors_at(self.factors, first + line)
            scales = [x * self.per_unit for x in scales]
            found.append([ptx.pack(Float16, *two) for two in (scales, *zeros)])
        return found

    def halves(self, word: Int32, pairs: list[Int32]) -> list[Int32]:
        """For each of a word's channels."""
        halves = narrow.even_and_odd(self.dtype, Float16, word, True)
        for zero in pairs[1:]:
            halves = [narrow.subtract(Float16, x, zero) for x in halves]
        return [narrow.multiply(Float16, x, pairs[0]) for x in halves]
