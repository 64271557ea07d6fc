"""Bounds on a program's integers and bools, from bounds on its arguments.

On Python integers they say which values fit 32 bits, and which are never negative. In a kernel they
say what a function does throughout a tile, without a look at each element. A bool counts as 0 or 1.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

from cute_kernels.device.integers import Index, floor_divmod, maximum, minimum, select
from cute_kernels.device.program import MAX_INDEX, MAX_INTEGER, Program

OVERRUN = 2**16  # by which a tile's indices may pass the last


class Interval(NamedTuple):
    """Both ends belong to it."""

    low: Index
    high: Index

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high


LIMITS = {f"int{n}": Interval(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)}
LIMITS |= {"uint8": Interval(0, 255), "bool": Interval(0, 1)}


def _hull(values: Sequence[Index]) -> Interval:
    return Interval(reduce(minimum, values), reduce(maximum, values))


def _truth(always: Any, sometimes: Any) -> Interval:
    return Interval(select(always, 1, 0), select(sometimes, 1, 0))


def _equal(a: Interval, b: Interval) -> Interval:
    return _truth((a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high))


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    ends = [[select(x != 0, yes, no) for x in condition] for yes, no in zip(a, b, strict=True)]
    return Interval(minimum(*ends[0]), maximum(*ends[1]))


def _absolute(a: Interval) -> Interval:
    return Interval(maximum(maximum(a.low, -a.high), a.low * 0), maximum(a.high, -a.low))


def _modulo(a: Interval, divisor: Index) -> Interval:
    (first, low), (last, high) = (floor_divmod(x, divisor) for x in a)
    return Interval(select(first == last, low, low * 0), select(first == last, high, divisor - 1))


_RULES: dict[str, Callable[..., Interval]] = {
    "add": lambda a, b: Interval(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Interval(a.low - b.high, a.high - b.low),
    "mul": lambda a, b: _hull([x * y for x in a for y in b]),
    "neg": lambda a: Interval(-a.high, -a.low),
    "abs": _absolute,
    "min": lambda a, b: Interval(*map(minimum, a, b)),
    "max": lambda a, b: Interval(*map(maximum, a, b)),
    "lt": lambda a, b: _truth(a.high < b.low, a.low < b.high),
    "le": lambda a, b: _truth(a.high <= b.low, a.low <= b.high),
    "eq": _equal,
    "where": _where,
}
_LOGIC: dict[str, Callable[..., Interval]] = {
    "and": _RULES["min"],
    "or": _RULES["max"],
    "not": lambda a: Interval(1 - a.high, 1 - a.low),
}
_DIVISIONS: dict[str, Callable[..., Interval]] = {
    "floordiv": lambda a, b: Interval(*[floor_divmod(x, b.low)[0] for x in a]),
    "mod": lambda a, b: _modulo(a, b.low),
}


def rule_of(program: Program, i: int) -> Callable[..., Interval] | None:
    """From the intervals of a node's inputs to its own, provided that nothing overflows."""
    node = program.nodes[i]
    if any(program.nodes[x].kind == "float" for x in (i, *node.inputs)):
        return None
    if node.op in _DIVISIONS and (program.constant(node.inputs[1]) or 0) > 0:
        return _DIVISIONS[node.op]
    if node.op == "wrap":
        return lambda a: a
    return _LOGIC[node.op] if node.kind == "bool" and node.op in _LOGIC else _RULES.get(node.op)


class Ranges(NamedTuple):
    """Of each node, in any call. That of a float means nothing."""

    intervals: tuple[Interval, ...]
    overflows: frozenset[int]


@cache
def ranges_of(program: Program) -> Ranges:
    found: list[Interval] = []
    overflows = set()
    for i, node in enumerate(program.nodes):
        operands, rule = [found[x] for x in node.inputs], rule_of(program, i)
        own = rule(*operands) if rule else _without_rule(program, i, operands)
        limits = LIMITS[node.value if node.op == "wrap" else "int64"]
        if not own.within(limits):
            overflows.add(i)
        found.append(limits if i in overflows else own)
    return Ranges(tuple(found), frozenset(overflows))


def _without_rule(program: Program, i: int, operands: list[Interval]) -> Interval:
    node = program.nodes[i]
    if node.op == "constant" and node.kind != "float":
        return Interval(int(node.value), int(node.value))
    if node.kind != "int":
        return LIMITS["bool"]
    if node.op == "argument":
        return Interval(0, MAX_INDEX + OVERRUN)
    if node.op == "integer":
        return Interval(-MAX_INTEGER, MAX_INTEGER)
    if node.op == "load":
        return LIMITS[program.tensors[node.value][0]]
    sizes = [_absolute(x).high for x in operands]
    signed = any(x.low < 0 for x in operands)
    if node.op in ("floordiv", "truncdiv", "shr", "mod"):
        size = sizes[node.op == "mod"]
        return Interval(-size * signed, size)
    if node.op == "and" and any(x.low >= 0 for x in operands):
        return Interval(0, min(x.high for x in operands if x.low >= 0))
    if node.op in ("and", "or", "xor"):
        size = 2 ** max(sizes).bit_length()
        return Interval(-size * signed, size - 1)
    return LIMITS["int64"]
