"""The instructions for each of a program's operations, on one value in a register."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32, Int64, cute
from cutlass._mlir.dialects import arith

from cute_kernels.device import ptx
from cute_kernels.device.integers import floor_divmod, maximum, minimum, raw, select
from cute_kernels.device.intervals import LIMITS, Interval
from cute_kernels.device.program import FLOAT_FUNCTIONS

_SHARED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq")},
    "where": select,
}


def _convert(text: str, kind: Any, x: Any) -> Any:
    return ptx.asm(f"cvt.{text} $0, $1;", [x], [kind], pure=True)[0]


def _divide(a: Float32, b: Float32) -> Float32:
    """The DSL would divide two constants in Python, which raises for a 0."""
    return Float32(arith.divf(raw(a), raw(b)))


# By the kind of the last operand.
FLOATS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    **{
        name: getattr(cute.math, name)
        for name in (*FLOAT_FUNCTIONS, "floor", "ceil", "trunc", "pow")
    },
    "div": _divide,
    "fmod": cute.math.rem,
    "abs": cute.math.absf,
    "round": cute.math.roundeven,
    "min": partial(cute.arch.fmin, nan=True),
    "max": partial(cute.arch.fmax, nan=True),
    "to_int": partial(_convert, "rzi.s64.f32", Int64),
    "rough_tanh": ptx.tanh,
    "rough_exp2": ptx.exp2,
    "rough_reciprocal": cute.arch.rcp_approx,
}
BOOLS: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": lambda x: x ^ True,
    "where": select,
}


def _truncated(a: Any, b: Any) -> Any:
    return type(a)(arith.divsi(raw(a), raw(b)))


def _shift_left(a: Any, count: Any) -> Any:
    own = count & (a.width - 1)
    return select(own == count, a << own, type(a)(0))


def _shift_right(a: Any, count: Any) -> Any:
    return a >> select(count & (a.width - 1) == count, count, type(a)(a.width - 1))


# Both operands have the same width.
INTEGERS: dict[str, Callable[..., Any]] = {
    **_SHARED,
    **{name: BOOLS[name] for name in ("and", "or", "xor")},
    "abs": lambda x: maximum(x, -x),
    "min": minimum,
    "max": maximum,
    "truncdiv": _truncated,
    "shl": _shift_left,
    "shr": _shift_right,
    "to_float": Float32,
}


def divide(a: Any, b: Any, a_range: Interval, b_range: Interval) -> tuple[Any, Any]:
    """As Python's `divmod`. The ranges spare most calls the steps for signs."""
    size = b_range.low
    if size == b_range.high and size > 0 and size & (size - 1) == 0:
        return a >> (size.bit_length() - 1), a & (size - 1)
    if a_range.low >= 0 and size >= 0:
        whole = type(a)(arith.divui(raw(a), raw(b)))
        return whole, a - whole * b
    return floor_divmod(a, b)


def wrap(x: Any, dtype: str) -> Int32:
    low, high = LIMITS[dtype]
    return Int32(x) if dtype == "int32" else ((Int32(x) - low) & (high - low)) + low


def narrow(x: Float32, dtype: str) -> Float32:
    kind = {"float16": Float16, "bfloat16": BFloat16}[dtype]
    return ptx.unpack(kind, ptx.pack(kind, x, x))[0]


def position(index: Any, size: Int32, index_range: Interval) -> Int32:
    """Along a dimension. A negative index counts from the end, and any is clamped."""
    last = type(index)(size - 1)
    if index_range.low >= 0:
        return Int32(minimum(index, last))
    inside = Int32(minimum(maximum(index, -1 - last), last))
    return Int32(arith.minui(raw(inside), raw(inside + size)))


def read(dtype: str, address: Int64) -> Any:
    """One element, as a bool or in at least 32 bits."""
    if dtype in ("float16", "bfloat16"):
        kind = Float16 if dtype == "float16" else BFloat16
        return ptx.unpack(kind, ptx.load_unsigned(address, 16))[0]
    if dtype in ("int8", "int16"):
        return ptx.asm(f"ld.global.s{dtype[3:]} $0, [$1];", [address], [Int32])[0]
    if dtype in ("bool", "uint8"):
        byte = ptx.load_unsigned(address, 8)
        return byte != 0 if dtype == "bool" else byte
    return ptx.load(address, {"float32": Float32, "int32": Int32, "int64": Int64}[dtype])[0]
