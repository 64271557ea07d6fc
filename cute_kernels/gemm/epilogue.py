"""What happens to a tile's fp32 sums before they are stored: a tuple of steps, applied in order.

A step takes the accumulator and its place in the output, and returns the accumulator to go on with.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from operator import add, mul
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.gemm.activations import FUNCTIONS
from cute_kernels.gemm.blocks.fragments import Accumulator, Share
from cute_kernels.gemm.config import GATES, GemmKernel
from cute_kernels.gemm.factors import Factor

Terms = Callable[[int, int], Any]  # of a thread's row and column


def steps_of(
    config: GemmKernel,
    given: dict[str, Any],
    vectors: dict[str, "Vector"],
    width: Index,
    depth: Index,
) -> tuple[Any, ...]:
    """`given` holds the extras by name, with `c` as (row, col, *batch) of the kernel's product."""
    epilogue, steps = config.epilogue, list[Any]()
    if config.dtypes == ("int8", "int8") and config.method == "direct":
        names = "zero_a", "zero_b", "sums_a", "sums_b"
        steps.append(FromIntegers(tuple(vectors.get(name) for name in names), depth))
    steps += [Combine(vectors[name], "*") for name in ("scale_a", "scale_b") if name in vectors]
    if epilogue.alpha:
        steps.append(Scale(given["alpha"]))
    if epilogue.c:
        steps.append(Add(given["c"], given["beta"]))
    if epilogue.bias and epilogue.gated:
        steps.append(GatedBias(vectors["bias"], width))
    elif epilogue.bias:
        steps.append(Combine(vectors["bias"], "+"))
    if epilogue.gated:
        steps.append(Gate(GATES[epilogue.activation]))
    elif epilogue.activation:
        steps.append(Activate(epilogue.activation))
    return tuple(steps)


@dataclass(frozen=True)
class Vector:
    """A value for each of the output's rows, or each of its columns."""

    factor: Factor
    by_row: Constexpr[bool]

    def prefetch(self, share: Share, origin: Sequence[Index]) -> None:
        """Before the K loop, so that the tensor cores do not idle while memory answers."""
        first, count = (
            (share.first_row, share.height) if self.by_row else (share.first_col, share.cols)
        )
        line = origin[not self.by_row] + first + ptx.lane() * -(-count // 32)
        self.factor.prefetch(line, origin[2:])

    def terms(self, share: Share, origin: Sequence[Index], kind: Any = Float32) -> Terms:
        """A thread has many columns. The warp reads each once, and its lanes pass them around."""

        def read(line: Index) -> Any:
            return kind(self.factor.read(line, origin[2:]))

        if self.factor.spread.across == "one":
            value = read(0)
            return lambda r, c: value
        if self.by_row:
            rows = [read(origin[0] + share.row(r)) for r in share.thread_rows]
            return lambda r, c: rows[r]
        first, pair = origin[1] + share.first_col + ptx.lane(), 2 * (ptx.lane() & 3)
        held = [read(first + col) for col in range(0, share.cols, 32)]
        column = cache(
            lambda c: cute.arch.shuffle_sync(held[c // 8], pair + (c // 2 % 4 * 8 + c % 2))
        )
        return lambda r, c: column(c)


@dataclass(frozen=True)
class FromIntegers:
    """`(a - za) @ (b - zb)` is `a @ b - zb * sum(a) - za * (sum(b) - K * zb)`, exact in int32."""

    vectors: tuple[Vector | None, ...]  # za, zb, sum(a), sum(b)
    depth: Index

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        result = Accumulator.empty(acc.share)
        zero_a, zero_b, sums_a, sums_b = (
            vector.terms(acc.share, origin, Int32) if vector else lambda r, c: 0
            for vector in self.vectors
        )
        for c, r in product(acc.share.thread_cols, acc.share.thread_rows):
            column = sums_b(r, c) - self.depth * zero_b(r, c)
            result[r, c] = Float32(acc[r, c] - zero_b(r, c) * sums_a(r, c) - zero_a(r, c) * column)
        return result


@dataclass(frozen=True)
class Combine:
    vector: Vector
    operation: Constexpr[str]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        """Column by column, so that few terms are in registers at once."""
        term, operation = self.vector.terms(acc.share, origin), {"+": add, "*": mul}[self.operation]
        for c, r in product(acc.share.thread_cols, acc.share.thread_rows):
            acc[r, c] = operation(acc[r, c], term(r, c))
        return acc


@dataclass(frozen=True)
class Scale:
    alpha: Float32

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        acc.update(lambda value, r, c: value * self.alpha)
        return acc


@dataclass(frozen=True)
class Add:
    """The matrix may be the output itself: what is stored of a tile depends on that tile alone."""

    matrices: cute.Tensor
    beta: Float32

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        share, (row, col, *batch) = acc.share, origin
        for c in share.thread_cols:
            if c * len(share.thread_rows) % 32 == 0:
                ptx.end_block()  # more loads in flight would spill
            for r in share.thread_rows:
                term = gmem.read(self.matrices, (row + share.row(r), col + share.col(c), *batch))
                acc[r, c] = ptx.settled(ptx.fma(term, self.beta, acc[r, c]))
        return acc


@dataclass(frozen=True)
class Activate:
    name: Constexpr[str]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        for strip, col in acc.share.squares():
            if col % 32 == 0:
                ptx.end_block()  # or ptxas interleaves so many that it runs out of registers
            for at in acc.positions(strip, col, 16):
                acc[at] = ptx.settled(FUNCTIONS[self.name](acc[at]))
        return acc


# Under a gate, the left half of each warp's columns is the gate and the right half is its partner.


def _halved(share: Share) -> Share:
    return replace(share, first_col=share.first_col >> 1, cols=share.cols // 2)


@dataclass(frozen=True)
class GatedBias:
    vector: Vector
    width: Index  # of the output

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        half = _halved(acc.share)
        for side in (0, 1):
            piece = acc.piece(0, half.strips * half.pitch, side * half.cols, half.cols)
            start = origin[0], origin[1] + side * self.width
            Combine(self.vector, "+").apply(replace(piece, share=half), start)
        return acc


@dataclass(frozen=True)
class Gate:
    name: Constexpr[str]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        result, function = Accumulator.empty(_halved(acc.share)), FUNCTIONS[self.name]
        partner = len(result.share.thread_cols)
        for r in result.share.thread_rows:
            for c in result.share.thread_cols:
                result[r, c] = function(acc[r, c]) * acc[r, partner + c]
        return result
