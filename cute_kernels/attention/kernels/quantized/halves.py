"""A softmax for Hopper without exponentials, on two scores at a time.

Up to head dim 128, the unit for exponentials takes as long as both 8-bit products. But the bits of
an fp16 are nearly its logarithm: where they rise evenly, its value is 2^x with straight lines
between the powers of two, and up to 6% too large. The sum of two such curves, half an octave
apart, is within 1% of a multiple of 2^x. e4m3 then rounds by up to 6%.

At `TOP` that sum has its mean error, and is exactly 72, which e4m3 holds. So the LSE has no bias,
and a row that sees one key gives that key's value.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add, or_
from typing import Any, ClassVar

from cutlass import Boolean, Constexpr, Float16, Float32, Int32, cute

from cute_kernels.attention.kernels.quantized.steps import (
    LOWEST,
    OCTAVE,
    TOP,
    largest_of_pairs,
    steps_to_top,
    twice,
)
from cute_kernels.attention.kernels.softmax import scale_rows
from cute_kernels.device import ptx
from cute_kernels.device.integers import select
from cute_kernels.gemm.blocks.fragments import (
    Accumulator,
    Fragment,
    HalfAccumulator,
    WarpTile,
    over_quad,
)
from cute_kernels.gemm.blocks.quantize.codes import nearest_integer

SLACK = 2.6 * OCTAVE  # above `TOP`; the weights stay below 448
ROOT_OF_HALF = 0x39A8_39A8


@dataclass(frozen=True)
class HalfSoftmax:
    """As `ByteSoftmax`. A score's *height* is its steps above the one whose weight vanishes."""

    steps: Constexpr[Any]
    pairs: HalfAccumulator  # the block's steps, and then its weights
    slopes: cute.Tensor
    row_max: cute.Tensor  # in steps
    row_sum: cute.Tensor
    correction: cute.Tensor
    debts: cute.Tensor
    # The rest are integers. A weight's bits are `height * gain + rest`.
    gains: cute.Tensor
    rests: cute.Tensor
    addends: cute.Tensor  # from steps to heights
    limits: cute.Tensor  # of the heights

    top_weight: ClassVar[float] = 72.0

    @staticmethod
    def of(steps: Any, warp_tile: WarpTile) -> "HalfSoftmax":
        kinds, rows = [Float32] * 5 + [Int32] * 4, len(warp_tile.thread_rows)
        tensors = [cute.make_rmem_tensor(rows, kind) for kind in kinds]
        return HalfSoftmax(steps, HalfAccumulator.empty(warp_tile), *tensors)

    @property
    def rows(self) -> range:
        return self.pairs.warp_tile.thread_rows

    def set_unit(self, r: int, slope: Float32) -> None:
        """Starts a row. Beyond the largest gain, one step still costs a factor of 1000."""
        gain = cute.arch.fmin(slope, Float32(TOP // 2))
        count = steps_to_top(gain)
        self.slopes[r], self.debts[r], self.gains[r] = slope, Float32(0.0), nearest_integer(gain)
        self.rests[r] = twice(nearest_integer(TOP - count * gain))
        self.limits[r] = twice(Int32(count + SLACK * cute.arch.rcp_approx(gain)))

    def start(self, scores: Accumulator) -> None:
        for r, pair in enumerate(self._largest(scores)):
            own = reduce(cute.arch.fmax, self.steps.floats(pair), Float32(LOWEST))
            self._set_row_max(r, over_quad(cute.arch.fmax, own))
        self._weigh(first=True)

    @cute.jit
    def advance(self, scores: Accumulator) -> Boolean:
        largest = self._largest(scores)
        stale = cute.arch.vote_any_sync(reduce(or_, map(self._passes, self.rows, largest)))
        if stale:
            self._raise_row_maxes(largest)
        self._weigh(first=False)
        return stale

    def correct(self, out: Accumulator) -> None:
        ptx.keep_branch()
        scale_rows(out, self.correction)
        for r in self.rows:
            self.debts[r] *= self.correction[r]

    def total(self, r: int) -> Float32:
        """Over this thread's columns. The slope carries any NaN of the query or the keys."""
        return ptx.fma(self.slopes[r], Float32(0.0), self.row_sum[r])

    def exponent(self, r: int) -> Float32:
        return self.slopes[r] * (1 / OCTAVE)

    def _largest(self, scores: Accumulator) -> list[Int32]:
        """Takes a block's steps, and gives a pair with this thread's largest for each row."""
        for r in self.rows:
            self.pairs.set_words(r, self.steps.pairs(scores, r))
        return [self.steps.largest(self.pairs.words(r)) for r in self.rows]

    def _passes(self, r: int, pair: Int32) -> Boolean:
        heights = self.steps.heights(pair, self.addends[r])
        return largest_of_pairs([self.limits[r], heights]) != self.limits[r]

    def _set_row_max(self, r: int, row_max: Float32) -> None:
        self.row_max[r] = row_max
        self.addends[r] = self.steps.addend(steps_to_top(Float32(self.gains[r])) - row_max)

    def _raise_row_maxes(self, largest: list[Int32]) -> None:
        """Only where needed, as in `Softmax`."""
        ptx.keep_branch()
        for r, pair in enumerate(largest):
            own = cute.arch.fmax(*self.steps.floats(pair))
            own = select(self._passes(r, pair), own, self.row_max[r])
            top = over_quad(cute.arch.fmax, own)
            self.correction[r] = ptx.exp2((self.row_max[r] - top) * self.exponent(r))
            self.row_sum[r] *= self.correction[r]
            self._set_row_max(r, top)

    def _weigh(self, first: bool) -> None:
        for r in self.rows:
            heights = [self.steps.heights(pair, self.addends[r]) for pair in self.pairs.words(r)]
            self.pairs.set_words(r, [_power(x * self.gains[r] + self.rests[r]) for x in heights])
        self.pairs.pin()
        for r in self.rows:
            terms = ptx.unpack(Float16, _sum(self.pairs.words(r)))
            self.row_sum[r] = reduce(add, terms if first else [self.row_sum[r], *terms])


@dataclass(frozen=True)
class HalfWeights(Fragment):
    """As `ByteWeights`, but from a `HalfSoftmax`'s, which are apart from the scores."""

    halves: HalfAccumulator

    def convert(self, source: Accumulator) -> None:
        for strip, col in list(self.warp_tile.squares())[::2]:
            places = [(2 * strip + r, col // 4 + c) for c in (0, 4) for r in (0, 1)]
            words = [pack_halves(self.halves[r, c], self.halves[r, c + 2]) for r, c in places]
            self.set_square(strip, col, words)


def pack_halves(low: Int32, high: Int32) -> Int32:
    """From two pairs of fp16 to four of e4m3."""
    cvt = "cvt.rn.satfinite.e4m3x2.f16x2"
    text = f"{{ .reg .b16 a, b; {cvt} a, $1; {cvt} b, $2; mov.b32 $0, {{a, b}}; }}"
    return ptx.asm(text, [low, high], [Int32], pure=True)[0]


def _power(bits: Int32) -> Int32:
    """At a height of 0 both terms are subnormal, and are flushed."""
    text = f"{{ .reg .b32 c; mov.b32 c, {ROOT_OF_HALF}; fma.rn.ftz.f16x2 $0, $1, c, $2; }}"
    return ptx.asm(text, [bits + 0x1_0001 * OCTAVE // 2, bits], [Int32], pure=True)[0]


def _sum(pairs: list[Int32]) -> Int32:
    """As a tree, which rounds least."""
    while len(pairs) > 1:
        pairs = [*pairs[2:], ptx.asm("add.f16x2 $0, $1, $2;", pairs[:2], [Int32], pure=True)[0]]
    return pairs[0]
