"""The softmax for weights of e4m3, on scores with a unit for each row.

e4m3 spans 2^-9 to 448, so a weight of 1 is lifted towards the top, and the row max has less slack.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import ClassVar

from cutlass import Boolean, Float32, cute

from cute_kernels.attention.kernels.softmax import LARGE_EXPONENT, Scale, Softmax
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile

LIFT, SLACK = 6.0, 2.75  # in powers of two; together they stay below 448


@dataclass(frozen=True)
class ByteSoftmax(Softmax):
    exponents: cute.Tensor
    slacks: cute.Tensor
    debts: cute.Tensor  # the corrections that `Carry` has yet to get

    top_weight: ClassVar[float] = 2**LIFT

    @staticmethod
    def of(scale: Scale, warp_tile: WarpTile) -> "ByteSoftmax":
        tensors = [cute.make_rmem_tensor(len(warp_tile.thread_rows), Float32) for _ in range(7)]
        return ByteSoftmax(scale, *tensors)

    def set_unit(self, r: int, unit: Float32) -> None:
        """Starts a row whose scores are multiples of `unit`."""
        self.exponents[r] = cute.arch.fmax(self.scale.exponent * unit, Float32(1e-30), nan=True)
        self.slacks[r] = SLACK * cute.arch.rcp_approx(self.exponents[r])
        self.debts[r] = Float32(0.0)

    def correct(self, out: Accumulator) -> None:
        super().correct(out)
        for r in self.rows:
            self.debts[r] *= self.correction[r]

    def total(self, r: int) -> Float32:
        return self.row_sum[r]

    def exponent(self, r: int) -> Float32:
        return self.exponents[r]

    def _slack(self, r: int) -> Float32:
        return self.slacks[r]

    def _addend(self, r: int) -> Float32:
        return LIFT - self.offset[r]

    def _is_large(self, r: int, row_max: Float32) -> Boolean:
        return cute.math.absf(row_max) * self.exponents[r] > LARGE_EXPONENT

    def _any_is_large(self, row_maxes: list[Float32]) -> Boolean:
        return reduce(or_, map(self._is_large, self.rows, row_maxes))
