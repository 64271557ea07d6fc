"""A pointwise function that a user wrote, as a list of nodes. Pure Python.

Ops and kernel configs hold it as text. Saved programs hold that text too, so an operation keeps its
name and its meaning.

A value is a "float", a "bool" or an "int". An int has 64 bits, and a narrower dtype shows as a
"wrap" after each operation.

| op | `value` | meaning |
|---|---|---|
| argument | its number | what the function is called with |
| float, integer | its number | a number that comes with the launch |
| constant | itself | |
| load | the tensor's number | the element at the inputs; negative ones wrap, and all are clamped |
| wrap | an integer dtype | the input, as that dtype holds it |
| narrow | a float dtype | the input, rounded to it |
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

MAX_INDEX = 2**29  # of an integer argument, so that a few of them add up within 32 bits
MAX_INTEGER = 2**28  # in size, of an integer that comes with the launch
MAX_TENSORS = 8  # that the functions of one call capture
FLOAT_FUNCTIONS = (  # named as in PyTorch
    "exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh erf erfc"
).split()


class Node(NamedTuple):
    op: str
    kind: str
    inputs: tuple[int, ...] = ()  # earlier nodes
    value: Any = None


@dataclass(frozen=True)
class Program:
    """A function whose first argument is a float has derivatives, as further nodes."""

    nodes: tuple[Node, ...]
    tensors: tuple[tuple[str, int], ...]  # the dtype and rank of each
    floats: int
    integers: int
    result: int
    slope: int | None  # by the first argument
    partials: tuple[tuple[int, int], ...]  # each load of a float, and the derivative by it

    @property
    def text(self) -> str:
        fields = [getattr(self, name) for name in self.__dataclass_fields__]
        return json.dumps(fields, separators=(",", ":"))

    @cached_property
    def reads(self) -> tuple[frozenset[int], ...]:
        """The arguments that each node depends on."""
        found: list[frozenset[int]] = []
        for node in self.nodes:
            own = [node.value] if node.op == "argument" else []
            found.append(frozenset(own).union(*[found[i] for i in node.inputs]))
        return tuple(found)

    def needed(self, outputs: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The nodes from which `outputs` follow, in order, given the values of some."""
        found, known = set(outputs), set(known)
        for i in reversed(range(len(self.nodes))):
            if i in found and i not in known:
                found.update(self.nodes[i].inputs)
        return sorted(found - known)

    def constant(self, i: int) -> Any:
        """The node's value, or None unless it is a constant."""
        return self.nodes[i].value if self.nodes[i].op == "constant" else None

    def renumbered(self, nodes: Iterable[Node], places: Any) -> "Program":
        """With other nodes, among which its `i`-th is the one at `places[i]`."""
        return replace(
            self,
            nodes=tuple(nodes),
            result=places[self.result],
            slope=None if self.slope is None else places[self.slope],
            partials=tuple((places[load], places[by]) for load, by in self.partials),
        )

    @property
    def outputs(self) -> list[int]:
        slopes = [] if self.slope is None else [self.slope]
        return [self.result, *slopes, *(i for pair in self.partials for i in pair)]

    def pruned(self) -> "Program":
        places = {i: place for place, i in enumerate(self.needed(self.outputs))}
        kept = [self.nodes[i] for i in places]
        nodes = [x._replace(inputs=tuple(places[i] for i in x.inputs)) for x in kept]
        return self.renumbered(nodes, places)


@dataclass(frozen=True)
class Scattered:
    """Which captured tensors a kernel sums the gradients of; see `gemm.blocks.scatter`."""

    slots: tuple[int, ...]
    fixed_point: bool

    @property
    def name(self) -> str:
        return "_captured" + "_fixed" * self.fixed_point


@cache
def parse(text: str) -> Program:
    def frozen(x: Any) -> Any:
        return tuple(map(frozen, x)) if isinstance(x, list) else x

    nodes, *rest = frozen(json.loads(text))
    return Program(tuple(Node(*node) for node in nodes), *rest)


class Builder:
    """Numbers nodes, and gives equal ones the same number."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[str, int] = {}

    def add(self, op: str, kind: str, *inputs: int, value: Any = None) -> int:
        if op == "mul":
            for one, other in inputs, inputs[::-1]:
                if self.nodes[one] == Node("constant", kind, (), 1):
                    return other
        node = Node(op, kind, inputs, value)
        number = self._numbers.setdefault(repr(node), len(self.nodes))  # 0.0 equals -0.0
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def constant(self, kind: str, value: Any) -> int:
        cast = {"float": float, "int": int, "bool": bool}[kind]
        return self.add("constant", kind, value=cast(value))
