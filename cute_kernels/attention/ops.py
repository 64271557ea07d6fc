"""`flash_attention` for autograd, tracers, modes and tensor subclasses.

Each function here takes its tensors, then the fields of `Options`.
"""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import backward_plan, plan
from cute_kernels.attention.options import SCHEMA, Options
from cute_kernels.runtime.autograd import (
    differentiable,
    is_zero,
    no_second_derivative,
    save_nothing,
)


def _attend(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    # Always with the LSE: a graph traced without gradients may be run with them.
    return plan.run(q, k, v, Options(*options), return_lse=True)


def _fake_results(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    plan.validate(q, k, v)
    out, lse = plan.result_layouts(q, v)
    return q.new_empty_strided(*out), q.new_empty_strided(*lse, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.set_materialize_grads(False)
    ctx.options = Options(*inputs[3:])
    if torch.are_deterministic_algorithms_enabled():
        ctx.options = ctx.options._replace(deterministic=True)


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse = ctx.saved_tensors
    dout = torch.zeros_like(out) if is_zero(dout) else dout
    dlse = None if is_zero(dlse) else dlse
    gradients = flash_attention_backward(q, k, v, out, dout, lse, dlse, *ctx.options)
    return *gradients, *[None] * len(ctx.options)


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, out, dout, lse, dlse, *options = arguments
    return backward_plan.run(q, k, v, out, dout, lse, dlse, Options(*options))


def _fake_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(q.new_empty_strided(*layout) for layout in backward_plan.result_layouts(q, k, v))


flash_attention = differentiable(
    "flash_attention",
    f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor)",
    run=_attend,
    fake=_fake_results,
    save=_save,
    backward=_backward,
)

flash_attention_backward = differentiable(
    "flash_attention_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor output, Tensor dout, Tensor lse, Tensor? dlse, "
    f"{SCHEMA}) -> (Tensor, Tensor, Tensor)",
    run=_gradients,
    fake=_fake_gradients,
    save=save_nothing,
    backward=no_second_derivative("flash_attention"),
)
