"""`flash_attention` for autograd, tracers, modes and tensor subclasses.

Each function here takes its tensors, then the `FIELDS` of `Options`, or the first few of them.
"""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import backward_plan, plan
from cute_kernels.attention.options import FIELDS, SCHEMA, Options
from cute_kernels.runtime.autograd import (
    differentiable,
    is_zero,
    no_second_derivative,
    save_nothing,
)

_INPUTS = ("q", "k", "v", *FIELDS)
_BIAS, _SINKS = map(_INPUTS.index, ("bias", "sinks"))
_SEED = FIELDS[3:].index("seed")  # among the optional fields


def _attend(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    # Always with the LSE: a graph traced without gradients may be run with them.
    return plan.run(q, k, v, Options.from_flat(fields), return_lse=True)


def _fake_results(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    plan.validate(q, k, v)
    out, lse = plan.result_layouts(q, v)
    return q.new_empty_strided(*out), q.new_empty_strided(*lse, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    mask, scale, deterministic, *rest = inputs[3:]
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    # The seed is kept, not saved: a selective checkpoint would draw a saved one again, perhaps from
    # another state of the generator, while it reuses the output.
    ctx.places = [i for i, x in enumerate(rest) if isinstance(x, Tensor) and i != _SEED]
    ctx.save_for_backward(*inputs[:3], *output, *[rest[i] for i in ctx.places])
    ctx.set_materialize_grads(False)
    for i in ctx.places:
        rest[i] = None
    ctx.required, ctx.optional = (mask, scale, deterministic), rest


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *tensors = ctx.saved_tensors
    dout = torch.zeros_like(out) if is_zero(dout) else dout
    dlse = None if is_zero(dlse) else dlse
    needed = ctx.needs_input_grad
    wants_dbias = len(needed) > _BIAS and needed[_BIAS]
    rest = list(ctx.optional)
    for i, tensor in zip(ctx.places, tensors, strict=True):
        rest[i] = tensor
    *gradients, dbias, dsinks = flash_attention_backward(
        q, k, v, out, dout, lse, dlse, wants_dbias, *ctx.required, *rest
    )
    gradients += [None] * len(FIELDS)
    gradients[_BIAS], gradients[_SINKS] = dbias, dsinks
    return tuple(gradients[: len(needed)])


def _gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    q, k, v, out, dout, lse, dlse, wants_dbias = arguments[:8]
    options = Options.from_flat(arguments[8:])
    return backward_plan.run(q, k, v, out, dout, lse, dlse, options, wants_dbias)


def _fake_gradients(*arguments: Any) -> tuple[Tensor | None, ...]:
    (q, k, v), wants_dbias = arguments[:3], arguments[7]
    gradients = [q.new_empty_strided(*layout) for layout in backward_plan.result_layouts(q, k, v)]
    others = backward_plan.other_inputs(Options.from_flat(arguments[8:]), wants_dbias)
    return *gradients, *[None if t is None else t.new_empty(t.shape) for t in others]


flash_attention = differentiable(
    "flash_attention",
    f"(Tensor q, Tensor k, Tensor v, {SCHEMA}) -> (Tensor, Tensor)",
    run=_attend,
    fake=_fake_results,
    save=_save,
    backward=_backward,
)

# The last two results, the gradients of `bias` and `sinks`, may be None.
flash_attention_backward = differentiable(
    "flash_attention_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor output, Tensor dout, Tensor lse, Tensor? dlse, "
    f"bool wants_dbias, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_gradients,
    fake=_fake_gradients,
    save=save_nothing,
    backward=no_second_derivative("flash_attention"),
)
