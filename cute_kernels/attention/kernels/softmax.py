"""The online softmax: scores arrive one block of keys at a time and become unnormalised weights.

Each row keeps a reference score, its `row_max`, and the `row_sum` of
`exp(scale * (score - row_max))`. The result is the same for any reference, which only has to keep
the exponentials in range. So it is raised only when a score passes it by more than `SLACK`. That is
rare, and most blocks then skip both the exchange of maxima between lanes and the rescaling of the
output.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add, or_

from cutlass import Boolean, Float32, Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import select
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile, over_quad

SLACK = 8.0  # in powers of two: a weight reaches 256 at most, well within fp16
# One FMA computes `score * scale - row_max * scale`, but the second product is rounded. Beyond this
# size that error would show, and in the end overflow, so the row max is subtracted first.
LARGE_EXPONENT = 1024.0
INFINITY = float("inf")


@dataclass(frozen=True)
class Scale:
    """The scale, split so that its part in the exponent is positive and keeps maxima and -inf."""

    ahead: Float32  # multiplies the scores first; 1 unless the scale is 0 or negative
    exponent: Float32  # the rest, times log2(e)
    slack: Float32  # SLACK and LARGE_EXPONENT in units of scores
    large: Float32

    @staticmethod
    def of(scale: Float32) -> "Scale":
        usual, one = scale > 1e-20, Float32(1.0)
        exponent = select(usual, scale, one) * math.log2(math.e)
        return Scale(
            select(usual, one, scale), exponent, SLACK / exponent, LARGE_EXPONENT / exponent
        )

    @staticmethod
    def in_units(scale: Float32, unit: Float32) -> "Scale":
        """For scores under score mods: all of the scale goes ahead, but for `unit`."""
        return replace(Scale.of(unit), ahead=scale / unit)

    @cute.jit
    def apply_ahead(self, scores: Accumulator) -> None:
        if self.ahead != 1.0:
            ptx.keep_branch()
            scale_rows(scores, [self.ahead] * len(scores.warp_tile.thread_rows))


@dataclass(frozen=True)
class Softmax:
    """One value for each of the thread's rows in every tensor."""

    scale: Scale
    row_max: cute.Tensor
    offset: cute.Tensor  # what is subtracted from scaled scores
    row_sum: cute.Tensor  # over this thread's columns only, until `finish`
    correction: cute.Tensor  # what the output so far must be multiplied by

    @staticmethod
    def empty(scale: Scale, warp_tile: WarpTile) -> "Softmax":
        tensors = [cute.make_rmem_tensor(len(warp_tile.thread_rows), Float32) for _ in range(4)]
        return Softmax(scale, *tensors)

    @property
    def rows(self) -> range:
        return range(cute.size(self.row_max))

    def reset(self) -> None:
        """Lets a tile begin with `advance`, from an output of zeros."""
        self.row_max.fill(-INFINITY)
        self.row_sum.fill(0.0)

    def start(self, scores: Accumulator) -> None:
        """Turns a tile's first block of scores into weights."""
        self._set_row_maxes(scores, [over_quad(cute.arch.fmax, top) for top in _maxima(scores)])
        self._exponentiate(scores, first=True)

    @cute.jit
    def advance(self, scores: Accumulator) -> Boolean:
        """Turns a later block into weights. Returns whether the output needs `correct`."""
        stale = cute.arch.vote_any_sync(self._may_be_stale(scores))
        if stale:
            self._raise_row_maxes(scores, _maxima(scores))
        self._exponentiate(scores, first=False)
        return stale

    def differs(self, row_maxes: list[Float32]) -> Boolean:
        """Whether the warp must `adopt` these."""
        moved = reduce(or_, [row_maxes[r] != self.row_max[r] for r in self.rows])
        return cute.arch.vote_any_sync(moved)

    def adopt(self, row_maxes: list[Float32]) -> None:
        """Those of a softmax that went on elsewhere. The output then needs `correct`."""
        for r in self.rows:
            drop = self.row_max[r] - finite(row_maxes[r])
            self.correction[r] = ptx.exp2(drop * self.exponent(r))
            self.row_max[r] = row_maxes[r]
            self.offset[r] = finite(row_maxes[r]) * self.exponent(r)

    def correct(self, out: Accumulator) -> None:
        ptx.keep_branch()
        scale_rows(out, self.correction)

    def row_sums(self) -> list[Float32]:
        return [over_quad(add, self.row_sum[r]) for r in self.rows]

    def finish(self) -> tuple[list[Float32], list[Float32]]:
        """Each row's normalising factor and log-sum-exp: 0 and -inf for a row that saw nothing."""
        factors, lse, units = [], [], [self.exponent(r) * math.log(2) for r in self.rows]
        for r, row_sum in enumerate(self.row_sums()):
            factors.append(select(row_sum == 0.0, Float32(0.0), cute.arch.rcp_approx(row_sum)))
            lse.append(ptx.fma(self.row_max[r], units[r], ptx.log2(row_sum) * math.log(2)))
        return factors, lse

    def _may_be_stale(self, scores: Accumulator) -> Boolean:
        """Compares floats as integers, of which Hopper takes three in one instruction.

        That order is wrong among negative numbers, so a negative limit always counts as passed. So
        does a row max that is large or still -inf.
        """
        passed = []
        for r in self.rows:
            top = largest([Int32(0), *(score.bitcast(Int32) for score in scores.row(r))])
            passed.append(top > (self.row_max[r] + self._slack(r)).bitcast(Int32))
        return reduce(or_, passed) | self._any_is_large([self.row_max[r] for r in self.rows])

    def exponent(self, r: int) -> Float32:
        return self.scale.exponent

    def _slack(self, r: int) -> Float32:
        return self.scale.slack

    def _addend(self, r: int) -> Float32:
        return -self.offset[r]

    def _is_large(self, r: int, row_max: Float32) -> Boolean:
        return self._any_is_large([row_max])

    def _any_is_large(self, row_maxes: list[Float32]) -> Boolean:
        return reduce(cute.arch.fmax, map(cute.math.absf, row_maxes)) > self.scale.large

    def _raise_row_maxes(self, scores: Accumulator, maxima: list[Float32]) -> None:
        row_maxes = []
        for r in self.rows:
            # Only where needed, and by the very test of `_may_be_stale`: a row's rounding must not
            # depend on its neighbours.
            top = over_quad(cute.arch.fmax, maxima[r])
            row_maxes.append(select(top > self.row_max[r] + self._slack(r), top, self.row_max[r]))
            drop = self.row_max[r] - finite(row_maxes[r])
            self.correction[r] = ptx.exp2(drop * self.exponent(r))
            self.row_sum[r] *= self.correction[r]
        self._set_row_maxes(scores, row_maxes)

    def _set_row_maxes(self, scores: Accumulator, row_maxes: list[Float32]) -> None:
        for r in self.rows:
            self.row_max[r] = row_maxes[r]
            self.offset[r] = finite(row_maxes[r]) * self.exponent(r)
        self._subtract_if_large(scores, [finite(row_max) for row_max in row_maxes])

    @cute.jit
    def _subtract_if_large(self, scores: Accumulator, row_maxes: list[Float32]) -> None:
        if cute.arch.vote_any_sync(self._any_is_large(row_maxes)):
            ptx.keep_branch()
            self._subtract_large(scores, row_maxes)

    def _subtract_large(self, scores: Accumulator, row_maxes: list[Float32]) -> None:
        zero, large = Float32(0.0), list(map(self._is_large, self.rows, row_maxes))
        scores.update(lambda score, r, c: score - select(large[r], row_maxes[r], zero))
        for r in self.rows:
            self.offset[r] = select(large[r], zero, self.offset[r])

    def _exponentiate(self, scores: Accumulator, first: bool) -> None:
        terms_of = [(self.exponent(r), self._addend(r)) for r in self.rows]
        scores.update(lambda score, r, c: ptx.exp2(ptx.fma(score, *terms_of[r])))
        scores.pin()
        for r in self.rows:
            terms = scores.row(r) if first else [self.row_sum[r], *scores.row(r)]
            self.row_sum[r] = reduce(add, terms)


def scale_rows(acc: Accumulator, factors: list[Float32] | cute.Tensor) -> None:
    acc.update(lambda value, r, c: value * factors[r])


def add_sink(lse: Float32, sink: Float32) -> tuple[Float32, Float32]:
    """The LSE with the sink, and the share of the weight that stays with the keys."""
    top = cute.arch.fmax(lse, sink)
    keys, rest = (ptx.exp2((x - top) * math.log2(math.e)) for x in (lse, sink))
    empty = lse == -INFINITY
    with_sink = select(empty, lse, ptx.fma(ptx.log2(keys + rest), Float32(math.log(2)), top))
    return with_sink, select(empty, Float32(0.0), keys * cute.arch.rcp_approx(keys + rest))


def largest(integers: list[Int32]) -> Int32:
    while len(integers) > 1:
        integers = [*integers[3:], ptx.max_of_three(*(integers * 2)[:3])]
    return integers[0]


def _maxima(scores: Accumulator) -> list[Float32]:
    """Over this thread's columns, in two chains per row: one alone would wait on itself."""
    rows = [scores.row(r) for r in scores.warp_tile.thread_rows]
    fmax = cute.arch.fmax
    return [fmax(reduce(fmax, row[0::2]), reduce(fmax, row[1::2])) for row in rows]


def finite(row_max: Float32) -> Float32:
    """While a row has seen nothing, its scores are all -inf, and -inf minus -inf would be NaN."""
    return select(row_max == -INFINITY, Float32(0.0), row_max)
