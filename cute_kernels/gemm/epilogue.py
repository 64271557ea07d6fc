"""What happens to a tile's fp32 sums before they are stored: a tuple of steps, applied in order.

A step takes the accumulator and its place in the output, and returns the accumulator to go on with.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Constexpr, Float32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.gemm.activations import FUNCTIONS
from cute_kernels.gemm.blocks.fragments import Accumulator, Share
from cute_kernels.gemm.config import GATES, GemmKernel


def steps_of(config: GemmKernel, given: dict[str, Any], width: Index) -> tuple[Any, ...]:
    """`given` holds the extras by name, with `c` as (row, col, *batch) of the kernel's product."""
    epilogue, steps = config.epilogue, list[Any]()
    if epilogue.alpha:
        steps.append(Scale(given["alpha"]))
    if epilogue.c:
        steps.append(Add(given["c"], given["beta"]))
    if epilogue.bias and epilogue.gated:
        steps.append(GatedBias(given["bias"], width))
    elif epilogue.bias:
        steps.append(Bias(given["bias"], config.swapped))
    if epilogue.gated:
        steps.append(Gate(GATES[epilogue.activation]))
    elif epilogue.activation:
        steps.append(Activate(epilogue.activation))
    return tuple(steps)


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
            for r in share.thread_rows:
                term = gmem.read(self.matrices, (row + share.row(r), col + share.col(c), *batch))
                acc[r, c] = ptx.fma(term, self.beta, acc[r, c])
        return acc


@dataclass(frozen=True)
class Bias:
    values: cute.Tensor
    by_row: Constexpr[bool]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        share = acc.share
        if self.by_row:
            terms = [gmem.read(self.values, [origin[0] + share.row(r)]) for r in share.thread_rows]
            acc.update(lambda value, r, c: value + terms[r])
        else:
            for c in share.thread_cols:
                _add_to_column(acc, c, gmem.read(self.values, [origin[1] + share.col(c)]))
        return acc


def _add_to_column(acc: Accumulator, c: int, term: Float32) -> None:
    for r in acc.share.thread_rows:
        acc[r, c] += term


@dataclass(frozen=True)
class Activate:
    name: Constexpr[str]

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        acc.update(lambda value, r, c: FUNCTIONS[self.name](value))
        return acc


# Under a gate, the left half of each warp's columns is the gate and the right half is its partner.


def _halved(share: Share) -> Share:
    return replace(share, first_col=share.first_col >> 1, cols=share.cols // 2)


@dataclass(frozen=True)
class GatedBias:
    values: cute.Tensor
    width: Index  # of the output

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        half = _halved(acc.share)
        for side in (0, 1):
            for c in half.thread_cols:
                term = gmem.read(self.values, [side * self.width + origin[1] + half.col(c)])
                _add_to_column(acc, side * len(half.thread_cols) + c, term)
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
