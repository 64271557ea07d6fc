"""From the steps that a function took to its program.

The steps run once on real tensors of one element, and autograd then runs their backward. A dispatch
mode sees the aten operators of both, with PyTorch's type promotion. It lowers those in `operators`,
and sends the others through PyTorch's decompositions.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from cute_kernels.device.program import Builder, Program
from cute_kernels.pointwise.operators import Call, Value, cast, kind_of, lowering_of
from cute_kernels.runtime.plans import dtype_name
from cute_kernels.runtime.torch_internals import DispatchMode, decomposition_of

# ("argument", number, dtype), ("float" or "integer", number), ("load", tensor, dtype, indices) or
# ("call", function, operands, keywords). An operand is an earlier step, or a (type, constant).
Step = tuple[Any, ...]
T = TypeVar("T")

_NUMBERS = {"float": torch.float32, "integer": torch.int64}


@lru_cache(maxsize=1024)
def program_text(name: str, steps: tuple[Step, ...], result: int) -> str:
    """A function whose first argument is a float gives a float, and any other gives a bool."""
    return _apart(lambda: _Tracer(name).program(steps, result).text)


@lru_cache(maxsize=1024)
def dtype_of(name: str, steps: tuple[Step, ...]) -> torch.dtype:
    """Of the last step."""
    return _apart(lambda: _Tracer(name).replay(steps)[-1].dtype)


def _apart(function: Callable[[], T]) -> T:
    """On a new thread, which has none of the caller's modes, and no autocast."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


class _Tracer(DispatchMode):
    """Every tensor holds a 1, so that no integer is divided by 0."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.builder = name, Builder()
        self.nodes: dict[int, tuple[int, Tensor]] = {}  # by the tensor's id
        self.loads: list[Tensor] = []
        self.decomposing: list[Any] = []

    def program(self, steps: tuple[Step, ...], result: int) -> Program:
        values = self.replay(steps)
        first, last, slope, partials = values[0], values[result], None, []
        if first.is_floating_point():
            with self:
                last = last.float()
            slope, *others = self._derivatives(last, [first, *self.loads])
            partials = list(zip([self._value(x).node for x in self.loads], others, strict=True))
        elif last.dtype != torch.bool:
            raise TypeError(f"{self.name} returns {last.dtype}; it must return torch.bool")
        zero = self.builder.constant("float", 0)
        tensors = {x[1]: (dtype_name(x[2]), len(x[3])) for x in steps if x[0] == "load"}
        return Program(
            tuple(self.builder.nodes),
            tuple(tensors[slot] for slot in range(len(tensors))),
            sum(step[0] == "float" for step in steps),
            sum(step[0] == "integer" for step in steps),
            self._value(last).node,
            slope,
            tuple(pair for pair in partials if pair[1] != zero),
        ).pruned()

    def replay(self, steps: tuple[Step, ...]) -> list[Tensor]:
        values: list[Tensor] = []

        def operand(x: Any) -> Any:
            return values[x] if type(x) is int else x[1]

        for what, *fields in steps:
            if what == "argument":
                values.append(self._leaf(what, fields[1], fields[0]))
            elif what in _NUMBERS:  # with no dimension, it is promoted as a number is
                values.append(self._leaf(what, _NUMBERS[what], fields[0], shape=()))
            elif what == "load":
                values.append(self._load(fields[0], fields[1], list(map(operand, fields[2]))))
            else:
                keywords = {key: operand(x) for key, x in fields[2]}
                values.append(self._call(fields[0], list(map(operand, fields[1])), keywords))
        return values

    def _leaf(self, op: str, dtype: Any, value: int, *inputs: int, shape: Any = (1,)) -> Tensor:
        tensor = torch.ones(shape, dtype=dtype, device="cpu")
        tensor.requires_grad_(dtype.is_floating_point and op != "float")
        return self._bind(tensor, self.builder.add(op, kind_of(dtype), *inputs, value=value))

    def _load(self, slot: int, dtype: torch.dtype, indices: list[Any]) -> Tensor:
        values = list(map(self._value, indices))
        for x in values:
            if isinstance(x, Value) and kind_of(x.dtype) != "int":
                raise TypeError(f"{self.name} indexes a tensor with {x.dtype}; use an integer")
        nodes = [cast(self.builder, x, "int") for x in values]
        tensor = self._leaf(
            "load", torch.float32 if dtype.is_floating_point else dtype, slot, *nodes
        )
        self.loads += [tensor] * dtype.is_floating_point
        return tensor

    def _call(self, function: Any, operands: list[Any], keywords: dict[str, Any]) -> Tensor:
        name = function if isinstance(function, str) else function.__name__
        if name.endswith("_") and not name.startswith("_") and function is name:
            raise TypeError(f"{self.name} calls {name}; it must not change a tensor")
        has_derivative = name.strip("_") not in ("floordiv", "floor_divide")  # which PyTorch lacks
        with self, torch.set_grad_enabled(has_derivative):
            found = (getattr(Tensor, name) if function is name else function)(*operands, **keywords)
            if not isinstance(found, Tensor) or found.numel() != 1:
                raise TypeError(f"{self.name} calls {name}, which does not give one element")
            return found.reshape(1)

    def _derivatives(self, result: Tensor, leaves: list[Tensor]) -> list[int]:
        found: Any = [None] * len(leaves)
        if result.requires_grad:
            seed = self._bind(torch.ones_like(result), self.builder.constant("float", 1))
            with self:
                found = torch.autograd.grad(result, leaves, seed, allow_unused=True)
        return [cast(self.builder, self._value(0.0 if x is None else x), "float") for x in found]

    def _bind(self, tensor: Tensor, node: int) -> Tensor:
        self.nodes[id(tensor)] = node, tensor
        return tensor

    def _value(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if id(x) in self.nodes:
            return Value(self.nodes[id(x)][0], x.dtype)
        return Value(self.builder.constant(kind_of(x.dtype), x.item()), x.dtype)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        name, keywords = operator.overloadpacket.__name__, keywords or {}
        if lowering := lowering_of(name):
            result = operator(*args, **keywords)
            named = {key: self._value(x) for key, x in keywords.items()}
            if result.numel() == 1 and not result.is_complex():
                call = Call(self.builder, result.dtype)
                if (node := call.lower(lowering, list(map(self._value, args)), named)) is not None:
                    if result is not args[0]:
                        result = torch.ones_like(result)
                    elif name.endswith("_"):  # as derivatives use some
                        result.fill_(1)
                    return self._bind(result, node)
        elif operator not in self.decomposing:
            self.decomposing.append(operator)
            with self:
                result = (decomposition_of(operator) or operator.decompose)(*args, **keywords)
            if result is not NotImplemented:
                self.decomposing.pop()
                return result
        chain = ", and so ".join(map(str, dict.fromkeys([*self.decomposing[:1], operator])))
        raise TypeError(
            f"{self.name} uses {chain}, which cannot be lowered to a "
            "kernel; it may use pointwise operators and index the tensors that it captures"
        )
