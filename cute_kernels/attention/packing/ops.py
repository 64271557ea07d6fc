"""Packing as `torch.library` ops. Gathering and scattering are each other's gradient."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.packing import plan
from cute_kernels.runtime.autograd import differentiable, is_zero

number_tokens = torch.library.custom_op("cute_kernels::number_tokens", plan.scan, mutates_args=())
number_tokens.register_fake(plan.new_numbers)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sizes = inputs[0].shape[:2]


def _gather_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
    if is_zero(gradient):
        return None, None
    return scatter_rows(gradient, *ctx.saved_tensors, *ctx.sizes), None


def _scatter_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None]:
    result = None if is_zero(gradient) else gather_rows(gradient, *ctx.saved_tensors)
    return result, None, None, None


gather_rows = differentiable(
    "gather_rows",
    "(Tensor padded, Tensor indices) -> Tensor",
    plan.gather,
    plan.new_packed,
    _save,
    _gather_backward,
)
scatter_rows = differentiable(
    "scatter_rows",
    "(Tensor packed, Tensor indices, SymInt batch, SymInt seqlen) -> Tensor",
    plan.scatter,
    plan.new_padded,
    _save,
    _scatter_backward,
)
