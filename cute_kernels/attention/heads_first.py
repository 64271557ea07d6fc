"""Attention on (batch, heads, seq, dim), as PyTorch and transformers have it, with no view made.

A view costs host time, and under autograd a node that the backward has to run. So the ops have
twins whose kernels swap the two dimensions themselves. Whatever observes a call still sees the ops.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from cute_kernels.attention import api, backward, forward
from cute_kernels.attention.kernels.params import COMMON, Options
from cute_kernels.attention.options import common
from cute_kernels.runtime.checks import as_float
from cute_kernels.runtime.dispatch import autocast, is_observed
from cute_kernels.runtime.op import Op, eager_function
from cute_kernels.runtime.plans import Planned
from cute_kernels.runtime.torch_internals import (
    is_any_autocast_enabled,
    is_forward_ad_active,
    is_zero_tensor,
)

_WINDOW_END, _KV_VALID = len(COMMON), Options._fields.index("kv_valid")
_is_deterministic = torch.are_deterministic_algorithms_enabled


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: Any = False,
    scale: Any = None,
    window: Any = None,
    deterministic: Any = False,
    dropout_p: Any = 0.0,
    **named: Any,
) -> Tensor:
    """Takes the options of `api.flash_attention`."""
    fields = common(causal, scale, window, deterministic)
    given = {name: x for name, x in named.items() if x is not None}
    if len(given) == 1 and dropout_p == 0 and _is_usual_padding(given.get("kv_valid"), q, k):
        return attend_padded(q, k, v, given["kv_valid"], fields)
    if given or dropout_p != 0:
        fields = Options(*fields, dropout_p=as_float("dropout_p", dropout_p), **given)
    return attend(q, k, v, fields)


def _is_usual_padding(valid: Any, q: Tensor, k: Tensor) -> bool:
    if is_observed((valid, q, k)) or valid.dtype != torch.bool or valid.device != q.device:
        return False
    return valid.shape == (q.shape[0], k.shape[2])


def attend_padded(q: Tensor, k: Tensor, v: Tensor, kv_valid: Tensor, fields: Any) -> Tensor:
    """For a plain bool `kv_valid` that fits, and `common` fields. It skips the table's checks."""
    return attend(q, k, v, (*fields, *[None] * (_KV_VALID - len(fields)), kv_valid))


def attend(q: Tensor, k: Tensor, v: Tensor, options: Sequence[Any]) -> Tensor:
    """As `api.attend`, for the output alone. Its tensors have 4 dimensions.

    In place of `Options` it takes the op's own fields, if their tensors are plain and constant.
    """
    if is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    tensors: tuple[Tensor, ...] = q, k, v
    if type(options) is Options:
        tensors += tuple([x for x in options if x is not None and isinstance(x, Tensor)])
    if is_observed(tensors) or is_forward_ad_active():
        q, k, v = _swapped((q, k, v), 3)
        return api.attend(q, k, v, options, False).transpose(1, 2)
    if type(options) is Options:
        options = api.fields_of(q, k, v, options, heads_first=True)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                if len(options) <= _WINDOW_END:
                    return _Plain.apply(q, k, v, options)
                return _forward.eager.apply(q, k, v, *options)[0]
    return _forward.run_first(q, k, v, *options)


class _Plain(torch.autograd.Function):
    """For no option of the table's. Python runs slowest on autograd's thread, so this is all."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, fields: tuple[Any, ...]) -> Tensor:
        out, lse = _forward.run(q, k, v, *fields)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.fields = (*fields[:2], True, *fields[3:]) if _is_deterministic() else fields
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        dout = torch.zeros_like(out) if is_zero_tensor(dout) else dout
        return _gradients(q, k, v, out, dout, lse, None, False, *ctx.fields)[:4]


def _swapped(values: Sequence[Any], count: int) -> Any:
    """The first `count` of them."""
    return *[x.transpose(1, 2) for x in values[:count]], *values[count:]


def _twin(op: Op, inputs: int, outputs: int) -> Planned:
    """Of an op whose first `inputs` and `outputs` have the two dimensions."""
    constant = cast(Any, op.constant)
    return Planned(
        op.names,
        partial(op.check, heads_first=True),
        partial(op.prepare, heads_first=True),
        lambda *arguments: _swapped(op.reference(*_swapped(arguments, inputs)), outputs),
        partial(op.likeness, heads_first=True),
        op.key,
        lambda q, k, *rest: constant(*_swapped((q, k), 2), *rest),
        returns_one=False,
    )


def _gradients(*arguments: Any) -> Any:
    """Takes the arguments of `backward.op`."""
    if torch.is_grad_enabled() or is_observed(arguments[:6]) or is_forward_ad_active():
        return _swapped(backward.op(*_swapped(arguments, 5)), 3)
    return _backward.run(*arguments)


_forward, _backward = _twin(forward.op, 3, 1), _twin(backward.op, 5, 3)
_forward.eager = eager_function(
    forward.op.name, _forward, forward.save, partial(forward.differentiate, _gradients)
)
