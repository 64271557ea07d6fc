"""A user's function in a kernel: its program, with the tensors and numbers of the launch.

A thread evaluates it for many elements, and an `Evaluator` emits each operation once for each set
of operands. So what depends on the row alone is computed once for a row. An integer is kept as a
register plus a constant, and so the elements of a diagonal share all that follows from `q - kv`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from cute_kernels.device import gmem, scalars
from cute_kernels.device.intervals import LIMITS, ranges_of
from cute_kernels.device.program import Program, parse
from cute_kernels.device.relax import LAUNCHER_OPS, relax


class Shifted(NamedTuple):
    """An integer: a register, or None, plus a constant."""

    base: Any
    offset: int = 0


def fake_captures(text: str) -> tuple[Any, ...] | None:
    """What a launch takes for a function: its tensors, then its floats, then its integers."""
    program, tensors = parse(text), []
    for dtype, rank in program.tensors:
        dtype = "uint8" if dtype == "bool" else dtype
        tensors.append(gmem.fake_tensor(dtype, rank, align=gmem.DTYPES[dtype].width // 8))
    floats = [Float32(0.0) for _ in range(program.floats)]
    return (*tensors, *floats, *[Int32(0) for _ in range(program.integers)]) or None


@dataclass(frozen=True)
class Function:
    program: Constexpr[Program]
    tensors: tuple[cute.Tensor, ...]
    uniforms: tuple[Any, ...]  # the values of `_uniform_nodes`

    @staticmethod
    def of(text: str, captures: Sequence[Any] | None) -> "Function":
        """In a launcher."""
        return Function._bound(relax(parse(text)).program, captures or ())

    @staticmethod
    def in_units(
        text: str, captures: Sequence[Any] | None, unit: Float32
    ) -> tuple["Function", Float32 | None]:
        """For a first argument in multiples of `unit`. Also gives the result's, if it has one."""
        (program, result_unit), given = relax(parse(text), in_units=True), list(captures or ())
        given.insert(len(given) - program.integers, unit)
        function = Function._bound(program, given)
        uniforms = dict(zip(_uniform_nodes(program), function.uniforms, strict=True))
        return function, None if result_unit is None else uniforms[result_unit]

    @staticmethod
    def _bound(program: Program, captures: Sequence[Any]) -> "Function":
        count, evaluator = len(program.tensors), Evaluator(Function(program, (), ()), {})
        first = {"float": count, "integer": count + program.floats}
        given = {
            i: captures[first[node.op] + node.value]
            for i, node in enumerate(program.nodes)
            if node.op in first
        }
        uniforms = evaluator.values((), _uniform_nodes(program), given)
        return Function(program, tuple(captures[:count]), tuple(uniforms))

    def evaluator(self, known: Mapping[int, Any] | None = None) -> "Evaluator":
        """It may be used only in the region of the kernel where it was made."""
        uniforms = dict(zip(_uniform_nodes(self.program), self.uniforms, strict=True))
        return Evaluator(self, {**uniforms, **(known or {})})


def _uniform_nodes(program: Program) -> list[int]:
    """Those that the launcher computes, from its numbers alone."""
    found: list[int] = []
    for i, node in enumerate(program.nodes):
        if node.op in LAUNCHER_OPS and set(found).issuperset(node.inputs):
            found.append(i)
    return [
        i for i in found if program.nodes[i].op != "constant" or program.nodes[i].kind == "float"
    ]


class Evaluator:
    """Not a dataclass, or the DSL would carry all that it remembers through each loop."""

    def __init__(self, function: Function, known: Mapping[int, Any]) -> None:
        self.function, self.program = function, function.program
        self.ranges, self.overflows = ranges_of(self.program)
        self._known = self._wrapped(known)
        self._emitted: dict[Any, tuple[Any, Any]] = {}

    def fork(self, known: Mapping[int, Any] | None = None) -> "Evaluator":
        """For a loop's body or a branch, whose values are of no use after it."""
        inner = Evaluator(self.function, {**self._known, **(known or {})})
        inner._emitted.update(self._emitted)
        return inner

    def needed(self, outputs: Sequence[int]) -> list[int]:
        """The nodes that it computes for them."""
        return self.program.needed(outputs, self._known)

    def values(
        self,
        arguments: Sequence[Any],
        outputs: Sequence[int],
        known: Mapping[int, Any] | None = None,
    ) -> list[Any]:
        """Of these nodes, for one element. Integer arguments are `Shifted`."""
        found = self._evaluate(arguments, outputs, known)
        return [self._plain(i, found[i]) for i in outputs]

    def address(self, arguments: Sequence[Any], load: int, tensor: cute.Tensor) -> Int64:
        """Of what `load` would read in another tensor of the same shape."""
        found = self._evaluate(arguments, self.program.nodes[load].inputs, None)
        return self._address(load, tensor, found)

    def width(self, *nodes: int) -> Any:
        """The type that holds all their values."""
        fit = all(self.ranges[i].within(LIMITS["int32"]) for i in nodes)
        return Int32 if fit else Int64

    def _wrapped(self, known: Mapping[int, Any]) -> dict[int, Any]:
        return {i: Shifted(x) if isinstance(x, (Int32, Int64)) else x for i, x in known.items()}

    def _evaluate(
        self, arguments: Sequence[Any], outputs: Sequence[int], known: Mapping[int, Any] | None
    ) -> dict[int, Any]:
        found = self._known | self._wrapped(known or {})
        for i in self.program.needed(outputs, found):
            node = self.program.nodes[i]
            found[i] = arguments[node.value] if node.op == "argument" else self._node(i, found)
        return found

    def _once(self, label: Any, operands: Sequence[Any], emit: Callable[[], Any]) -> Any:
        key = label, *[(id(x.base), x.offset) if type(x) is Shifted else id(x) for x in operands]
        if key not in self._emitted:
            self._emitted[key] = emit(), operands  # which keeps their ids from being reused
        return self._emitted[key][0]

    def _plain(self, i: int, value: Any) -> Any:
        if type(value) is not Shifted:
            return value
        (base, offset), kind = value, self.width(i)
        if base is None:
            return kind(offset)
        return self._once(kind, [value], lambda: kind(base) + offset) if offset else base

    def _node(self, i: int, found: dict[int, Any]) -> Any:
        node = self.program.nodes[i]
        operands = [found[x] for x in node.inputs]
        if node.op == "constant" and node.kind == "int":
            return Shifted(None, node.value)
        if (
            node.kind == "int"
            and node.op in ("add", "sub")
            and self.width(i, *node.inputs) is Int32
        ):
            return self._shifted_sum(node.op, *operands)
        value = self._once(i, operands, lambda: self._emit(i, found))
        return Shifted(value) if node.kind == "int" else value

    def _shifted_sum(self, op: str, a: Shifted, b: Shifted) -> Shifted:
        base, combine = a.base, scalars.INTEGERS[op]
        if b.base is not None:
            first = Int32(0) if base is None else base
            base = self._once(op, [base, b.base], lambda: combine(first, b.base))
        return Shifted(base, combine(a.offset, b.offset))

    def _emit(self, i: int, found: dict[int, Any]) -> Any:
        node = self.program.nodes[i]
        if node.op == "constant":
            return (Float32 if node.kind == "float" else Boolean)(node.value)
        if node.op == "load":
            address = self._address(i, self.function.tensors[node.value], found)
            return scalars.read(self.program.tensors[node.value][0], address)
        operands = [self._plain(x, found[x]) for x in node.inputs]
        if node.op == "narrow":
            return scalars.narrow(operands[0], node.value)
        if node.op == "wrap":
            return scalars.wrap(operands[0], node.value) if i in self.overflows else operands[0]
        kind = self.program.nodes[node.inputs[-1]].kind
        if kind != "int":
            return (scalars.FLOATS if kind == "float" else scalars.BOOLS)[node.op](*operands)
        wide = self.width(i, *node.inputs)
        operands = [x if isinstance(x, Boolean) else wide(x) for x in operands]
        if node.op in ("floordiv", "mod"):
            ranges = [self.ranges[x] for x in node.inputs]
            value = scalars.divide(*operands, *ranges)[node.op == "mod"]
        else:
            value = scalars.INTEGERS[node.op](*operands)
        return self.width(i)(value) if node.kind == "int" else value

    def _address(self, load: int, tensor: cute.Tensor, found: dict[int, Any]) -> Int64:
        """The indices that vary least come first, so that many elements share their sum."""
        indices = self.program.nodes[load].inputs
        address = self._once("start", [tensor], lambda: Int64(tensor.iterator.toint()))
        for dim in sorted(
            range(len(indices)), key=lambda d: sorted(self.program.reads[indices[d]])[::-1]
        ):
            address = self._step(address, tensor, dim, indices[dim], found[indices[dim]])
        return address

    def _step(self, start: Int64, tensor: cute.Tensor, dim: int, i: int, index: Shifted) -> Int64:
        def emit() -> Int64:
            place = scalars.position(self._plain(i, index), tensor.shape[dim], self.ranges[i])
            return start + Int64(Uint32(place)) * (tensor.stride[dim] * gmem.itemsize(tensor))

        return self._once(("step", dim), [start, index], emit)
