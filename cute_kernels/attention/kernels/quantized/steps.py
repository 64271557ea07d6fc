"""Scores as 16-bit *steps*, two to a register, and the scale of Q's codes that makes them so.

A step is 256 in a sum of int8 products, or 1 in a sum of e4m3 products. That is less than the
rounding of Q and K has blurred. A row's *slope* says what a step adds to the bits of an fp16
weight, in which 1024 is a factor of 2. Q's codes are scaled so that it is a whole number.
"""

import math
from functools import reduce
from operator import add
from typing import Any

from cutlass import Float16, Float32, Int32, cute

from cute_kernels.attention.kernels.quantized.config import LARGEST
from cute_kernels.device import narrow, ptx
from cute_kernels.device.integers import select
from cute_kernels.gemm.blocks.fragments import Accumulator, HalfAccumulator, over_quad
from cute_kernels.gemm.blocks.quantize.codes import E4M3, exactly, nearest_integer

OCTAVE = 1024
TOP = 20 * OCTAVE + 114  # the bits for a row's max; `halves` has the reason
LEAST_SLOPE = 16.0  # then the steps up to `TOP` fit in the 11 bits that fp16 holds exactly
LOWEST = -12288  # in steps: below every int8 score up to head dim 192, and far above a hidden one


def larger(a: Float32, b: Float32) -> Float32:
    """NaN if either is."""
    return cute.arch.fmax(a, b, nan=True)


def steps_to_top(slope: Float32) -> Float32:
    """An even number, to which a tie rounds."""
    return 2 * exactly("cvt.rmi.f32", (TOP + 0.5) / 2 * cute.arch.rcp_approx(slope))


def whole_slope(least: Float32) -> Float32:
    """One from `least` on, whose steps leave less than a quarter octave of `TOP` over."""
    slope = larger(exactly("cvt.rpi.f32", least), Float32(LEAST_SLOPE))
    count = steps_to_top(slope)
    fitting = exactly("cvt.rmi.f32", (TOP + 0.5) * cute.arch.rcp_approx(count))
    return select(count > 0.0, fitting, slope)


def in_steps(steps: Any, values: list[Float32], scale: Float32) -> tuple[Float32, ...]:
    """By a quad, for a query.

    Its slope, the factor from its elements to their codes, and what its scores lose on average.
    """
    least, per_factor = (
        steps.least_factor(list(map(cute.math.absf, values))),
        scale * (steps.size * OCTAVE * math.log2(math.e)),
    )
    slope = whole_slope(least * cute.math.absf(per_factor))
    dropped = steps.dropped * exactly("copysign", scale, least)
    return slope, per_factor * cute.arch.rcp_approx(slope), dropped


def largest_of_pairs(pairs: list[Int32]) -> Int32:
    """As 16-bit integers, for each half. One instruction takes three."""
    text = "{ .reg .b32 t; max.s16x2 t, $1, $2; max.s16x2 $0, t, $3; }"
    while len(pairs) > 1:
        pairs = [*pairs[3:], ptx.asm(text, (pairs * 2)[:3], [Int32], pure=True)[0]]
    return pairs[0]


def twice(half: Int32) -> Int32:
    return narrow.permute(half, 0, 0x1010)


class IntegerSteps:
    size, dropped = 256.0, 127.5  # the second is what `pairs` cuts from a sum on average

    @staticmethod
    def least_factor(sizes: list[Float32]) -> Float32:
        """What a code stands for at least, in a query with elements of these sizes."""
        return over_quad(larger, reduce(larger, sizes)) * (1 / LARGEST["int8"])

    @staticmethod
    def pairs(sums: Accumulator, r: int) -> list[Int32]:
        cols = sums.warp_tile.thread_cols[::2]
        return [narrow.permute(sums[r, c], sums[r, c + 1], 0x6521) for c in cols]

    @staticmethod
    def largest(pairs: list[Int32]) -> Int32:
        return largest_of_pairs(pairs)

    @staticmethod
    def floats(pair: Int32) -> list[Float32]:
        return [Float32(pair << 16 >> 16), Float32(pair >> 16)]

    @staticmethod
    def addend(count: Float32) -> Int32:
        return twice(nearest_integer(count))

    @staticmethod
    def heights(pair: Int32, addend: Int32) -> Int32:
        """The sums as 16-bit integers, or 0 if they are negative."""
        text = "{ .reg .b32 t, z; mov.b32 z, 0; add.s16x2 t, $1, $2; max.s16x2 $0, t, z; }"
        return ptx.asm(text, [pair, addend], [Int32], pure=True)[0]


class FloatSteps:
    """The tensor cores sum them in fp16. Below 2^-13, its bits count its multiples of 2^-24."""

    size, dropped = 1.0, 0.0

    @staticmethod
    def least_factor(sizes: list[Float32]) -> Float32:
        """No sum can then pass 2048 by much."""
        return over_quad(add, reduce(add, sizes)) * (LARGEST[E4M3] / 2048)

    @staticmethod
    def pairs(sums: HalfAccumulator, r: int) -> list[Int32]:
        return sums.words(r)

    @staticmethod
    def largest(pairs: list[Int32]) -> Int32:
        text = "max.f16x2 $0, $1, $2;"
        return reduce(lambda *two: ptx.asm(text, two, [Int32], pure=True)[0], pairs)

    @staticmethod
    def floats(pair: Int32) -> list[Float32]:
        return [exactly("cvt.rni.f32", x) for x in ptx.unpack(Float16, pair)]

    @staticmethod
    def addend(count: Float32) -> Int32:
        return ptx.pack(Float16, *[count * 2.0**-24] * 2)

    @staticmethod
    def heights(pair: Int32, addend: Int32) -> Int32:
        text = "{ .reg .b32 c; mov.b32 c, 0x10001; fma.rn.relu.f16x2 $0, $1, c, $2; }"
        return ptx.asm(text, [pair, addend], [Int32], pure=True)[0]


STEPS: dict[str, Any] = {"int8": IntegerSteps, "fp8": FloatSteps}
