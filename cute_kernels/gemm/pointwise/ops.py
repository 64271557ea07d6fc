"""An activation for autograd, tracers, modes and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.pointwise import plan
from cute_kernels.runtime.autograd import (
    differentiable,
    is_zero,
    no_second_derivative,
    save_nothing,
)


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    x, ctx.activation = inputs
    ctx.save_for_backward(x)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
    (x,) = ctx.saved_tensors
    return torch.zeros_like(x) if is_zero(dy) else activate_backward(x, dy, ctx.activation), None


activate = differentiable(
    "activate",
    "(Tensor x, str activation) -> Tensor",
    run=plan.run,
    fake=plan.new_result,
    save=_save,
    backward=_backward,
)

activate_backward = differentiable(
    "activate_backward",
    "(Tensor x, Tensor dy, str activation) -> Tensor",
    run=plan.run_backward,
    fake=lambda x, dy, activation: x.new_empty(x.shape),
    save=save_nothing,
    backward=no_second_derivative("linear or matmul with an activation"),
)
