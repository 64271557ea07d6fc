"""The aten operators that become a program's nodes. PyTorch decomposes the others into these."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from cute_kernels.device.program import FLOAT_FUNCTIONS, Builder
from cute_kernels.runtime.plans import dtype_name

MAX_POWER = 16  # of an exponent that becomes multiplications
_KINDS = "bool", "int", "float"


class Value(NamedTuple):
    """A tensor among an operator's arguments."""

    node: int
    dtype: torch.dtype


def kind_of(dtype: torch.dtype) -> str:
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


def _own_kind(x: Any) -> str:
    return kind_of(x.dtype) if isinstance(x, Value) else type(x).__name__


def cast(builder: Builder, x: Any, kind: str) -> int:
    """The node of a `Value` or a number."""
    if not isinstance(x, Value):
        return builder.constant(kind, x)
    node, own = builder.nodes[x.node], kind_of(x.dtype)
    if own == kind:
        return x.node
    if node.op == "constant":
        return builder.constant(kind, node.value)
    if own == "bool":
        return builder.add("where", kind, x.node, *[builder.constant(kind, n) for n in (1, 0)])
    if kind == "bool":
        return builder.add("not", kind, builder.add("eq", kind, x.node, builder.constant(own, 0)))
    return builder.add(f"to_{kind}", kind, x.node)


Lowering = Callable[..., int | None]  # takes a `Call` and the arguments; None if it cannot


@dataclass(frozen=True)
class Call:
    """Of an operator whose result has `dtype`. Operands are cast to its kind."""

    builder: Builder
    dtype: torch.dtype

    @property
    def kind(self) -> str:
        return kind_of(self.dtype)

    def lower(self, lowering: Lowering, arguments: list[Any], keywords: Any) -> int | None:
        node = lowering(self, *arguments, **keywords)
        if node is None or self.kind != "int" or self.dtype == torch.int64:
            return node
        return self.builder.add("wrap", "int", node, value=dtype_name(self.dtype))

    def node(self, x: Any, kind: str = "") -> int:
        return cast(self.builder, x, kind or self.kind)

    def value(self, op: str, *operands: Any) -> Value:
        return Value(self.add(op, *operands), self.dtype)

    def add(self, op: str, *operands: Any) -> int:
        if self.kind == "bool":
            op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
        return self.builder.add(op, self.kind, *map(self.node, operands))

    def test(self, op: str, a: Any, b: Any) -> Value:
        """`op` is one of the six comparisons."""
        kind = max(_own_kind(a), _own_kind(b), "int", key=_KINDS.index)
        nodes = [self.node(x, kind) for x in ((b, a) if op in ("gt", "ge") else (a, b))]
        node = self.builder.add({"gt": "lt", "ge": "le", "ne": "eq"}.get(op, op), "bool", *nodes)
        return Value(self.builder.add("not", "bool", node) if op == "ne" else node, torch.bool)

    def where(self, condition: Any, a: Any, b: Any) -> Value:
        nodes = self.node(condition, "bool"), self.node(a), self.node(b)
        return Value(self.builder.add("where", self.kind, *nodes), self.dtype)


def _plain(op: str, call: Call, *operands: Any) -> int:
    return call.add(op, *operands)


def _same(call: Call, x: Any, *rest: Any, **keywords: Any) -> int:
    return call.node(x)


def _converted(call: Call, x: Any, *rest: Any, **keywords: Any) -> int | None:
    """Only a conversion rounds to 16 bits. Arithmetic stays in fp32."""
    if call.kind != "float" or call.dtype.itemsize > 2:
        return call.node(x)
    if call.dtype.itemsize == 1:
        return None
    return call.builder.add("narrow", "float", call.node(x), value=dtype_name(call.dtype))


def _filled(value: Any, call: Call, *arguments: Any, **keywords: Any) -> int:
    """`value` is None if it is the last argument."""
    return call.node(arguments[-1] if value is None else value)


def _sum(op: str, call: Call, a: Any, b: Any, alpha: Any = 1) -> int:
    return call.add(op, a, call.value("mul", b, alpha))


def _nonzero(call: Call, divisor: Any) -> Any:
    """A tile computes indices past the end too, and a division by 0 would be undefined."""
    if isinstance(divisor, Value):
        return call.where(call.test("eq", divisor, 0), 1, divisor)
    return divisor


def _divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> int:
    if call.kind == "int":
        return call.add(
            "floordiv" if rounding_mode == "floor" else "truncdiv", a, _nonzero(call, b)
        )
    if rounding_mode == "floor":  # the quotient may have been rounded up to a whole number
        whole = call.value("sub", a, Value(_remainder(call, a, b), call.dtype))
        return call.add("round", call.value("div", whole, b))
    return call.add("trunc", call.value("div", a, b)) if rounding_mode else call.add("div", a, b)


def _fmod(call: Call, a: Any, b: Any) -> int:
    if call.kind == "float":
        return call.add("fmod", a, b)
    return call.add("sub", a, call.value("mul", call.value("truncdiv", a, _nonzero(call, b)), b))


def _remainder(call: Call, a: Any, b: Any) -> int:
    if call.kind == "int":
        return call.add("mod", a, _nonzero(call, b))
    rest = call.value("fmod", a, b)
    other_sign = call.test(
        "lt", call.where(call.test("lt", b, 0), call.value("neg", rest), rest), 0
    )
    return call.where(other_sign, call.value("add", rest, b), rest).node


def _power(call: Call, base: Any, exponent: Any) -> int | None:
    if not isinstance(exponent, Value) and exponent in range(MAX_POWER + 1):
        return call.node(reduce(partial(call.value, "mul"), [1, *[base] * int(exponent)]))
    if call.kind == "float":
        return call.add("pow", base, exponent)
    return call.add("shl", 1, exponent) if base == 2 else None


def _shift(op: str, by_constant: str, call: Call, a: Any, count: Any) -> int:
    """Intervals know products and quotients."""
    if not isinstance(count, Value) and 0 <= count < 63:
        return call.add(by_constant, a, 2**count)
    return call.add(op, a, count)


def _clamp(call: Call, x: Any, min: Any = None, max: Any = None) -> int:
    x = x if min is None else call.value("max", x, min)
    return call.node(x) if max is None else call.add("min", x, max)


def _whole(op: str, call: Call, x: Any, decimals: int = 0) -> int | None:
    return None if decimals else call.add(op, x) if call.kind == "float" else call.node(x)


def _sign(call: Call, x: Any) -> int:
    return call.add("sub", call.test("gt", x, 0), call.test("lt", x, 0))


def _reciprocal(call: Call, x: Any) -> int:
    return call.add("div", 1, x)


def _sigmoid(call: Call, x: Any) -> int:
    return call.add("div", 1, call.value("add", 1, call.value("exp", call.value("neg", x))))


_VIEWS = (
    "alias detach clone view view_of reshape expand squeeze unsqueeze broadcast_in_dim lift_fresh "
    "sum conj real"
)
_LOWERINGS: dict[str, Lowering] = {
    **{name: partial(_plain, name) for name in (*FLOAT_FUNCTIONS, "mul", "neg", "abs")},
    **dict.fromkeys(_VIEWS.split(), _same),
    **dict.fromkeys(("to_copy", "convert_element_type"), _converted),
    "copy": lambda call, _, source, *rest: _converted(call, source),
    **dict.fromkeys(("scalar_tensor", "full", "full_like", "new_full"), partial(_filled, None)),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), partial(_filled, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_filled, 1)),
    **{name: partial(_sum, name) for name in ("add", "sub")},
    "rsub": lambda call, a, b, alpha=1: _sum("sub", call, b, a, alpha),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": _fmod,
    "reciprocal": _reciprocal,
    "pow": _power,
    "sigmoid": _sigmoid,
    "log10": lambda call, x: call.add("div", call.value("log", x), call.value("log", 10)),
    **dict.fromkeys(("sign", "sgn"), _sign),
    **{name: partial(_whole, name) for name in ("floor", "ceil", "trunc", "round")},
    "minimum": partial(_plain, "min"),
    "maximum": partial(_plain, "max"),
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": lambda call, x, max: _clamp(call, x, None, max),
    "relu": lambda call, x: _clamp(call, x, 0),
    "where": lambda call, *operands: call.where(*operands).node,
    "masked_fill": lambda call, x, mask, value: call.where(mask, value, x).node,
    **{
        name: lambda call, a, b, name=name: call.test(name, a, b).node
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    },
    "isnan": lambda call, x: call.test("ne", x, x).node,
    **{
        f"{prefix}{name}": partial(_plain, name)
        for prefix in ("bitwise_", "logical_")
        for name in ("and", "or", "xor")
    },
    "logical_not": partial(_plain, "not"),
    "bitwise_not": lambda call, x: (
        call.add("not", x) if call.kind == "bool" else call.add("sub", -1, x)
    ),
    **dict.fromkeys(("lshift", "bitwise_left_shift"), partial(_shift, "shl", "mul")),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), partial(_shift, "shr", "floordiv")),
}


def lowering_of(name: str) -> Lowering | None:
    """An operator in place has that of its twin."""
    return _LOWERINGS.get(name.strip("_"))
