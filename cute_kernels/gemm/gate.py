"""The op `gate`: `activation(gate) * up` for two tensors, where a model has a layer for each."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.kernels.config import ApartKernel
from cute_kernels.reference.gemm import ACTIVATIONS
from cute_kernels.runtime import compiler
from cute_kernels.runtime.autograd import gradients_of, is_zero, no_second_derivative
from cute_kernels.runtime.checks import WITH_FP32, check_operands
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, shared
from cute_kernels.runtime.staging import has_usable_pointer


def fits(gate: Tensor, up: Tensor) -> bool:
    return gate.shape == up.shape and gate.dtype == up.dtype != torch.float64 and gate.ndim > 0


def _check(gate: Tensor, *others: Any) -> list[Result]:
    for x in others[:-1]:
        check_operands(WITH_FP32, gate=gate, up=x)
        if not fits(gate, x):
            raise ValueError(f"gate has shape {tuple(gate.shape)} but up {tuple(x.shape)}")
    return [Result(tuple(gate.shape), gate.dtype)] * (len(others) - 1)


def _likeness(*arguments: Any) -> tuple[Any, ...]:
    *inputs, activation = arguments
    x, aligned = inputs[0], all(has_usable_pointer(x) for x in inputs if x.is_contiguous())
    vectors = aligned and x.shape[-1] * x.itemsize % ALIGNMENT == 0
    return dtype_name(x.dtype), activation, vectors, len(inputs) == 3, x.device, x.numel() > 0


def _prepare(count: int, gpu: Gpu, *values: Any) -> Launch:
    """For so many results."""
    kernel = compiler.load(ApartKernel(*_likeness(*values[count:])[:4]), gpu.target)

    def launch(*values: Any) -> None:
        width = values[0].shape[-1]
        rows = [x.resolve_neg().contiguous().view(-1, width) for x in values[:-1]]
        kernel(rows[count], tuple(rows[count + 1 :]), tuple(rows[:count]))

    return shared(launch)


def _reference(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gate.float()) * up.float()


def _reference_backward(gate: Tensor, up: Tensor, dy: Tensor, activation: str) -> Any:
    inputs = [gate.float(), up.float()]
    return gradients_of(lambda x, y: [_reference(x, y, activation)], inputs, [dy.float()])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.activation = inputs[2]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, up = ctx.saved_tensors
    return *backward(x, up, torch.zeros_like(up) if is_zero(dy) else dy, ctx.activation), None


gated = define_op(
    "gate",
    "(Tensor gate, Tensor up, str activation) -> Tensor",
    check=_check,
    likeness=_likeness,
    prepare=lambda *like: _prepare(1, *like),
    reference=_reference,
    save=_save,
    backward=_backward,
)
backward = define_op(
    "gate_backward",
    "(Tensor gate, Tensor up, Tensor dy, str activation) -> (Tensor, Tensor)",
    check=_check,
    likeness=_likeness,
    prepare=lambda *like: _prepare(2, *like),
    reference=_reference_backward,
    backward=no_second_derivative("a gated MLP"),
)
