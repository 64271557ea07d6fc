"""Index arithmetic that runs both in a kernel and on Python integers, where tests can check it."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, Uint64
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith

Index: TypeAlias = Any  # int or Int32
Flag: TypeAlias = Any  # bool or Boolean


def raw(number: Any) -> ir.Value:
    """As an operand without a sign. `ir_value` adds one, which is slow to trace."""
    return number.value if isinstance(number.value, ir.Value) else number.ir_value()


def select(condition: Flag, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, without a branch."""
    if isinstance(condition, bool):
        return yes if condition else no
    yes, no = cutlass.as_numeric(yes), cutlass.as_numeric(no)
    return type(yes)(arith.select(raw(Boolean(condition)), raw(yes), raw(no)))


def minimum(a: Index, b: Index) -> Index:
    return select(a < b, a, b)


def maximum(a: Index, b: Index) -> Index:
    return select(a > b, a, b)


def clamp(value: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(value, low), high)


def quotient(value: Index, divisor: Index) -> Index:
    """`value // divisor` for value >= 0. The signed `//` spends instructions on flooring."""
    if isinstance(value, int) and isinstance(divisor, int):
        return value // divisor
    return Int32(Uint32(value) // Uint32(divisor))


def remainder(value: Index, divisor: Index) -> Index:
    """`value % divisor` for value >= 0."""
    if isinstance(value, int) and isinstance(divisor, int):
        return value % divisor
    return Int32(Uint32(value) % Uint32(divisor))


def floor_divmod(value: Index, divisor: Index) -> tuple[Index, Index]:
    """Python's `divmod`, at any signs. The DSL turns two `//` in a row into one that truncates."""
    if isinstance(value, int):
        return divmod(value, divisor)
    whole = type(value)(arith.divsi(raw(value), raw(divisor)))
    rest = value - whole * divisor
    is_over = (rest != 0) & ((rest ^ divisor) < 0)
    return select(is_over, whole - 1, whole), select(is_over, rest + divisor, rest)


def ceil_div(value: Index, divisor: Index) -> Index:
    return quotient(value + (divisor - 1), divisor)


@dataclass(frozen=True)
class Divisor:
    """A run-time divisor. The host takes its reciprocal, so the kernel only multiplies."""

    value: Index
    reciprocal: Index

    @staticmethod
    def of(value: Index) -> "Divisor":
        if isinstance(value, int):
            return Divisor(value, 0xFFFFFFFF // value)
        return Divisor(value, Uint32(Int64(0xFFFFFFFF) // Int64(value)))

    def where(self, condition: Flag, otherwise: "Divisor") -> "Divisor":
        value = select(condition, self.value, otherwise.value)
        return Divisor(value, select(condition, self.reciprocal, otherwise.reciprocal))

    def divmod(self, dividend: Index) -> tuple[Index, Index]:
        """For dividends in [0, 2^31), where the estimate is at most one too small."""
        if isinstance(self.reciprocal, int):
            estimate = dividend * self.reciprocal >> 32
        else:
            estimate = Int32(Uint64(Uint32(dividend)) * Uint64(self.reciprocal) >> 32)
        rest = dividend - estimate * self.value
        short = rest >= self.value
        return select(short, estimate + 1, estimate), select(short, rest - self.value, rest)
