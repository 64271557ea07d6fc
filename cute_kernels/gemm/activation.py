"""An activation on its own, for a product whose backward needs its input."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.checks import activated_shape
from cute_kernels.gemm.kernels.config import GATES, ActivationKernel
from cute_kernels.reference.gemm import ACTIVATIONS
from cute_kernels.runtime import compiler
from cute_kernels.runtime.autograd import gradients_of, is_zero, no_second_derivative
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, outline, shared
from cute_kernels.runtime.staging import has_usable_pointer


def _likeness(x: Tensor, *rest: Any) -> Hashable:
    others = [_rows_likeness(dy) for dy in rest[:-1]]
    is_recut = x.ndim and x.shape[-1] % ALIGNMENT and x.numel() * x.itemsize % ALIGNMENT == 0
    return _rows_likeness(x), *others, is_recut, rest[-1]


def _rows_likeness(x: Tensor) -> Hashable:
    return outline(x, x.ndim - 1)


def _prepare(gpu: Gpu, result: Tensor, *arguments: Any) -> Launch:
    """For `x`, in the backward `dy`, and the activation."""
    *inputs, activation = arguments
    y = inputs[1] if len(inputs) == 2 else result
    per_vector, width = ALIGNMENT // y.itemsize, y.shape[-1] if y.ndim else 1
    # Without a gate rows mean nothing, so odd ones are cut anew.
    if width % per_vector and activation not in GATES and y.numel() % per_vector == 0:
        width = per_vector
    aligned = all(has_usable_pointer(x) for x in inputs if x.is_contiguous())
    vectors, rows = aligned and width % per_vector == 0, y.numel() // width
    widths = [x.numel() // rows for x in (*inputs, result)]
    config = ActivationKernel(dtype_name(y.dtype), activation, vectors, len(inputs) == 2)
    kernel = compiler.load(config, gpu.target)

    def launch(result: Tensor, *arguments: Any) -> None:
        pairs = zip(arguments[:-1], widths, strict=False)
        inputs = [x.resolve_neg().contiguous().view(-1, width) for x, width in pairs]
        kernel(*inputs, result.view(-1, widths[-1]))

    return shared(launch)


def _reference(x: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](_widened(x))


def _reference_backward(x: Tensor, dy: Tensor, activation: str) -> Tensor:
    return gradients_of(lambda x: [_reference(x, activation)], [_widened(x)], [_widened(dy)])[0]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    x, ctx.activation = inputs
    ctx.save_for_backward(x)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
    (x,) = ctx.saved_tensors
    return torch.zeros_like(x) if is_zero(dy) else activate_backward(x, dy, ctx.activation), None


activate = define_op(
    "activate",
    "(Tensor x, str activation) -> Tensor",
    check=lambda x, activation: [Result(activated_shape(tuple(x.shape), activation), x.dtype)],
    likeness=_likeness,
    out_likeness=_rows_likeness,
    prepare=_prepare,
    reference=_reference,
    save=_save,
    backward=_backward,
)
activate_backward = define_op(
    "activate_backward",
    "(Tensor x, Tensor dy, str activation) -> Tensor",
    check=lambda x, dy, activation: [Result(tuple(x.shape), x.dtype)],
    likeness=_likeness,
    prepare=_prepare,
    reference=_reference_backward,
    backward=no_second_derivative("linear or matmul with an activation"),
)
