"""What happens to a tile's fp32 sums before they are stored: a tuple of steps, applied in order.

A step takes the accumulator and its place in the output, and returns the accumulator to go on with.
The activation functions come last; the kernels in `activation` use them too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from operator import add, mul
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.kernels.config import GATES, GemmKernel
from cute_kernels.gemm.kernels.function import Apply
from cute_kernels.gemm.kernels.head.step import Exponentiate
from cute_kernels.gemm.kernels.scales import ScaleTensor

Terms = Callable[[int, int], Any]  # of a thread's row and column


def steps_of(
    config: GemmKernel,
    given: dict[str, Any],
    vectors: dict[str, "Vector"],
    width: Index,
    depth: Index,
) -> tuple[Any, ...]:
    """`given` holds the aux by name, with `c` as (row, col, *batch) of the kernel's product."""
    epilogue, steps = config.epilogue, list[Any]()
    if config.dtypes == ("int8", "int8") and config.method == "direct":
        names = "zero_a", "zero_b", "sums_a", "sums_b"
        steps.append(FromIntegers(tuple(vectors.get(name) for name in names), depth))
    scales = ("scale_a", "scale_b")[:: -1 if config.swapped else 1]  # in the caller's order
    steps += [Combine(vectors[name], "*") for name in scales if name in vectors]
    if epilogue.alpha:
        steps.append(Scale(given["alpha"]))
    if epilogue.c:
        steps.append(Add(given["c"], given["beta"]))
    if epilogue.bias and epilogue.gated:
        steps.append(GatedBias(vectors["bias"], width))
    elif epilogue.bias:
        steps.append(Combine(vectors["bias"], "+"))
    if config.rounds_first:
        steps.append(Round(config.out_dtype))
    if epilogue.gated:
        steps.append(Gate(GATES[epilogue.activation]))
    elif epilogue.activation:
        steps.append(Activate(epilogue.activation))
    if epilogue.function:
        steps.append(
            Apply.of(epilogue.function, given["captures"], given["height"], config.swapped)
        )
    if epilogue.logits:
        steps.append(Exponentiate(*(*given["logits"], width, epilogue.logits)))
    return tuple(steps)


@dataclass(frozen=True)
class Vector:
    """A value for each of the output's rows, or each of its columns."""

    tensor: ScaleTensor
    by_row: Constexpr[bool]

    def prefetch(self, warp_tile: WarpTile, origin: Sequence[Index]) -> None:
        """Before the K loop, so that the tensor cores do not idle while memory answers."""
        rows, cols = (warp_tile.first_row, warp_tile.height), (warp_tile.first_col, warp_tile.cols)
        first, count = rows if self.by_row else cols
        line = origin[not self.by_row] + first + ptx.lane() * -(-count // 32)
        self.tensor.prefetch(line, origin[2:])

    def terms(self, warp_tile: WarpTile, origin: Sequence[Index], kind: Any = Float32) -> Terms:
        """A thread has many columns. The warp reads each once, and its lanes pass them around."""

        def read(line: Index) -> Any:
            return kind(self.tensor.read(line, origin[2:]))

        if self.tensor.granularity.across == "one":
            value = read(0)
            return lambda r, c: value
        if self.by_row:
            rows = [read(origin[0] + warp_tile.row(r)) for r in warp_tile.thread_rows]
            return lambda r, c: rows[r]
        first, pair = origin[1] + warp_tile.first_col + ptx.lane(), 2 * (ptx.lane() & 3)
        held = [read(first + col) for col in range(0, warp_tile.cols, 32)]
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
        result = Accumulator.empty(acc.warp_tile)
        zero_a, zero_b, sums_a, sums_b = (
            vector.terms(acc.warp_tile, origin, Int32) if vector else lambda r, c: 0
            for vector in self.vectors
        )
        for c, r in product(acc.warp_tile.thread_cols, acc.warp_tile.thread_rows):
            column = sums_b(r, c) - self.depth * zero_b(r, c)
            result[r, c] = Float32(acc[r, c] - zero_b(r, c) * sums_a(r, c) - zero_a(r, c) * column)
        return result


@dataclass(frozen=True)
class Combine:
    vector: Vector
    operation: Constexpr[str]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        """Column by column, so that few terms are in registers at once."""
        term = self.vector.terms(acc.warp_tile, origin)
        operation = {"+": add, "*": mul}[self.operation]
        for c, r in product(acc.warp_tile.thread_cols, acc.warp_tile.thread_rows):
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
        warp_tile, (row, col, *batch) = acc.warp_tile, origin
        for c in warp_tile.thread_cols:
            if c * len(warp_tile.thread_rows) % 32 == 0:
                ptx.end_block()  # more loads in flight would spill
            for r in warp_tile.thread_rows:
                at = row + warp_tile.row(r), col + warp_tile.col(c), *batch
                term = gmem.read(self.matrices, at)
                acc[r, c] = ptx.settled(ptx.fma(term, self.beta, acc[r, c]))
        return acc


@dataclass(frozen=True)
class Round:
    dtype: Constexpr[str]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        kind = gmem.DTYPES[self.dtype]
        for r, c in product(acc.warp_tile.thread_rows, acc.warp_tile.thread_cols[::2]):
            acc[r, c], acc[r, c + 1] = ptx.unpack(kind, ptx.pack(kind, acc[r, c], acc[r, c + 1]))
        return acc


@dataclass(frozen=True)
class Activate:
    name: Constexpr[str]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        for strip, col in acc.warp_tile.squares():
            if col % 32 == 0:
                ptx.end_block()  # or ptxas interleaves so many that it runs out of registers
            for at in acc.positions(strip, col, 16):
                acc[at] = ptx.settled(FUNCTIONS[self.name](acc[at]))
        return acc


# Under a gate, the left half of each warp's columns is the gate and the right half is its partner.


def _halved(warp_tile: WarpTile) -> WarpTile:
    return replace(warp_tile, first_col=warp_tile.first_col >> 1, cols=warp_tile.cols // 2)


def halves_of(acc: Accumulator) -> list[Accumulator]:
    """The same registers, each half in the place of the output."""
    half = _halved(acc.warp_tile)
    pieces = [acc.piece(0, half.strips * half.pitch, col, half.cols) for col in (0, half.cols)]
    return [replace(piece, warp_tile=half) for piece in pieces]


@dataclass(frozen=True)
class GatedBias:
    vector: Vector
    width: Index  # of the output

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        for side, half in enumerate(halves_of(acc)):
            start = origin[0], origin[1] + side * self.width, *origin[2:]
            Combine(self.vector, "+").apply(half, start)
        return acc


@dataclass(frozen=True)
class Gate:
    name: Constexpr[str]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        result, function = Accumulator.empty(_halved(acc.warp_tile)), FUNCTIONS[self.name]
        partner = len(result.warp_tile.thread_cols)
        for r in result.warp_tile.thread_rows:
            for c in result.warp_tile.thread_cols:
                result[r, c] = function(acc[r, c]) * acc[r, partner + c]
        return result


def sigmoid(x: Float32) -> Float32:
    return _logistic(x * -math.log2(math.e))


def _logistic(negated_power: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + ptx.exp2(negated_power))


def relu(x: Float32) -> Float32:
    return cute.arch.fmax(x, 0.0, nan=True)


def silu(x: Float32) -> Float32:
    return x * sigmoid(x)


def gelu(x: Float32) -> Float32:
    half = 0.5 * x
    return ptx.fma(half, cute.math.erf(x * math.sqrt(0.5)), half)


def gelu_tanh(x: Float32) -> Float32:
    """By `(1 + tanh(u)) / 2 = sigmoid(2u)`: the hardware's tanh has too few bits in the tail."""
    linear = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return x * _logistic(x * ptx.fma(x * x, Float32(0.044715 * linear), Float32(linear)))


FUNCTIONS = {"relu": relu, "gelu": gelu, "gelu_tanh": gelu_tanh, "silu": silu}
