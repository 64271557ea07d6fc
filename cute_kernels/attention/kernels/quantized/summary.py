"""What a thread knows about eight channels of some keys and values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.attention.kernels.quantized.config import E4M3, LARGEST
from cute_kernels.attention.kernels.quantized.sources import OCTET
from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index, select
from cute_kernels.device.registers import Registers

# K's sums, minima and maxima, then the number of keys, V's largest size and its guessed unit. In
# memory, each eight of these start a row.
SUMS, LOWS, HIGHS, COUNT, TOP, GUESS, END = 0, 8, 16, 24, 25, 26, 28
_NOTHING = [0.0] * OCTET + [math.inf] * OCTET + [-math.inf] * OCTET + [0.0] * 4


def _rule(i: int) -> Callable[[Float32, Float32], Float32]:
    return add if i < LOWS or i == COUNT else cute.arch.fmin if i < HIGHS else cute.arch.fmax


@dataclass(frozen=True)
class Summary:
    """Only the sums keep a NaN."""

    values: Constexpr[Registers]

    @staticmethod
    def empty(guess: Any = 0.0) -> "Summary":
        values = Registers.empty(END, Float32)
        for i, x in enumerate(_NOTHING):
            values[i] = Float32(x)
        values[GUESS] = Float32(guess)
        return Summary(values)

    def add_keys(self, eight: list[Float32], is_real: Flag) -> None:
        """They are zeros unless real."""
        absent = select(is_real, Float32(0.0), Float32(math.nan))
        for i, x in enumerate(eight):
            self._take(SUMS + i, x)
            self._take(LOWS + i, x + absent)
            self._take(HIGHS + i, x + absent)
        self._take(COUNT, select(is_real, Float32(1.0), Float32(0.0)))

    def add_values(self, eight: list[Float32]) -> None:
        self._take(TOP, reduce(cute.arch.fmax, map(cute.math.absf, eight)))

    def merge_lanes(self, apart: int) -> None:
        """Over those that are a multiple of this power of two apart."""
        for distance in [x for x in (4, 8, 16) if x >= apart]:
            for i in range(GUESS + 1):
                self._take(i, cute.arch.shuffle_sync_bfly(self.values[i], distance))

    def store(self, address: Any, pitch: Index, when: Flag = True) -> None:
        for i in range(0, END, 4):
            ptx.store(_vector(address, pitch, i), [self.values[i + j] for j in range(4)], when=when)

    def merge(self, address: Any, pitch: Index) -> None:
        """With one that was stored."""
        stored = [ptx.load(_vector(address, pitch, i), Float32, 4) for i in range(0, END, 4)]
        for i in range(GUESS + 1):
            self._take(i, stored[i // 4][i % 4])

    def unit(self) -> tuple[Float32, Flag]:
        """By a warp: V's, and whether that is more than the guess."""
        needed, guess = unit_for(self.values[TOP]), self.values[GUESS]
        return cute.arch.fmax(needed, guess), needed > guess

    def _take(self, i: int, value: Float32) -> None:
        self.values[i] = _rule(i)(self.values[i], value)


def unit_for(size: Float32) -> Float32:
    """By a warp: the least power of two in which e4m3 holds every lane's size."""
    least = cute.arch.fmax(_over_warp(size) * (1 / LARGEST[E4M3]), Float32(2.0**-100))
    return ((least.bitcast(Int32) + 0x7FFFFF) & 0x7F800000).bitcast(Float32)


def channel_facts(summary: Summary, largest: float, balances: bool) -> tuple[list, list]:
    """By a warp: K's centres, and its steps for codes of up to `largest`."""
    values, fmax, zero = summary.values, cute.arch.fmax, Float32(0.0)
    per_key = cute.arch.rcp_approx(fmax(values[COUNT], Float32(1.0)))
    centres = [values[SUMS + i] * per_key for i in range(OCTET)]
    ranges = [
        fmax(fmax(values[HIGHS + i] - x, x - values[LOWS + i]), zero) for i, x in enumerate(centres)
    ]
    widest = _over_warp(reduce(fmax, ranges))
    if balances:
        return centres, [cute.math.sqrt(x) * (cute.math.sqrt(widest) / largest) for x in ranges]
    return centres, [widest / largest] * OCTET


def _over_warp(size: Float32) -> Float32:
    """The largest. Floats from 0 up have the order of their bits."""
    return ptx.over_warp("max", size.bitcast(Int32)).bitcast(Float32)


def _vector(address: Any, pitch: Index, i: int) -> Any:
    return address + 4 * (i // OCTET * pitch + i % OCTET)
