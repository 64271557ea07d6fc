"""A program in PyTorch, on whole tensors. It stands in for the kernels on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cute_kernels.device.program import Program, parse
from cute_kernels.reference.pointwise import OnWholeTensors

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "floordiv": torch.floor_divide,
    "truncdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "mod": torch.remainder,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "to_int": torch.Tensor.long,
}


@dataclass(frozen=True)
class Bound(OnWholeTensors):
    """A program with what it captured. It is called as the user's function is."""

    text: str
    tensors: Sequence[Tensor]
    floats: Sequence[float]
    integers: Sequence[int]

    def __call__(self, *arguments: Tensor) -> Tensor:
        program = parse(self.text)
        if program.slope is not None:
            return _Differentiable.apply(self, len(arguments), *arguments, *self.tensors)
        return self.values(arguments, [program.result])[program.result]

    def values(self, arguments: Sequence[Tensor], outputs: Sequence[int]) -> dict[int, Tensor]:
        program, found, first = parse(self.text), dict[int, Tensor](), arguments[0]
        is_double = any(x.dtype == torch.float64 for x in (first, *self.tensors))
        dtypes = {"float": torch.float64 if is_double else torch.float32}
        dtypes |= {"int": torch.int64, "bool": torch.bool}
        for i in program.needed(outputs):
            op, kind, inputs, value = program.nodes[i]
            operands = [found[x] for x in inputs]
            if op == "argument":
                result = arguments[value]
            elif op in ("constant", "float", "integer"):
                numbers = self.floats if op == "float" else self.integers
                number = value if op == "constant" else numbers[value]
                result = torch.tensor(number, dtype=dtypes[kind], device=first.device)
            elif op == "load":
                result = self.tensors[value][_inside(operands, self.tensors[value])]
            elif op in ("wrap", "narrow", "to_float"):
                result = operands[0].to(getattr(torch, value)) if value else operands[0]
            else:
                result = (_RENAMED.get(op) or getattr(torch, op))(*operands)
            found[i] = result.to(dtypes[kind])
        return found

    def gradients(self, arguments: Sequence[Tensor], incoming: Tensor) -> list[Tensor | None]:
        """Of the first argument, then of each tensor. An incoming 0 stops even a NaN."""
        program = parse(self.text)
        found = self.values(arguments, program.outputs)
        assert program.slope is not None

        def times(derivative: int) -> Tensor:
            return (incoming * found[derivative]).where(incoming != 0, 0)

        sums = [torch.zeros_like(x, dtype=incoming.dtype) for x in self.tensors]
        for load, derivative in program.partials:
            _scatter(program, load, found, times(derivative), sums)
        pairs = zip(sums, self.tensors, strict=True)
        return [
            times(program.slope),
            *[x.to(t.dtype) if t.is_floating_point() else None for x, t in pairs],
        ]


def _inside(indices: Sequence[Tensor], tensor: Tensor) -> tuple[Tensor, ...]:
    return tuple(i.clamp(-n, n - 1) for i, n in zip(indices, tensor.shape, strict=True))


def _scatter(
    program: Program, load: int, found: dict[int, Tensor], terms: Tensor, sums: list[Tensor]
) -> None:
    node = program.nodes[load]
    indices = _inside([found[i] for i in node.inputs], sums[node.value])
    sums[node.value].index_put_(indices, terms.sum_to_size(found[load].shape), accumulate=True)


class _Differentiable(torch.autograd.Function):
    """By the program's own derivatives, which are autograd's for the user's operators."""

    @staticmethod
    def forward(ctx: Any, bound: Bound, count: int, *tensors: Tensor) -> Tensor:
        ctx.bound, ctx.arguments, result = bound, tensors[:count], parse(bound.text).result
        found = bound.values(ctx.arguments, [result])[result]
        return torch.empty_like(tensors[0]).copy_(found)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        first, *others = ctx.bound.gradients(ctx.arguments, incoming)
        return None, None, first, *[None] * (len(ctx.arguments) - 1), *others
