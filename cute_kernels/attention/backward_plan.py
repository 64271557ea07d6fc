"""From a `flash_attention` call's saved tensors and incoming gradients to a launch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.attention import backward_launch
from cute_kernels.attention.options import Options
from cute_kernels.attention.plan import default_scale, has_no_scores
from cute_kernels.attention.staging import kernel_shape, staged
from cute_kernels.runtime import plans
from cute_kernels.runtime.autograd import gradients_of
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import Layout, dense_like
from cute_kernels.runtime.plans import PLANS, remember, signature
from cute_kernels.runtime.staging import has_usable_pointer, layout_of


@dataclass(frozen=True, slots=True)
class Plan:
    gradients: tuple[Layout, ...]
    write: Callable[..., object]  # (q, k, v, out, dout, lse, dlse, dq, dk, dv, options)


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    dlse: Tensor | None,
    options: Options,
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v."""
    inputs = q, k, v, out, dout
    deterministic = options.deterministic or torch.are_deterministic_algorithms_enabled()
    key = ("flash_attention_backward", *map(signature, inputs), options.mask, deterministic)
    plan: Plan = PLANS.get(key) or remember(key, _make_plan(inputs, options, deterministic))
    gradients = tuple(q.new_empty_strided(*layout) for layout in plan.gradients)
    plan.write(*inputs, lse, dlse, *gradients, options)
    return gradients


def _make_plan(inputs: tuple[Tensor, ...], options: Options, deterministic: bool) -> Plan:
    q, k, v = inputs[:3]
    gpu = plans.gpu_for(q.device)
    write: Callable[..., object]
    if has_no_scores(q, k):
        write = _write_zeros
    elif gpu is None:
        write = _write_reference
    else:
        launch = _prepare_kernels(gpu, q, k, v, options, deterministic)
        write = staged(launch, inputs, outputs=range(7, 10))
    return Plan(result_layouts(q, k, v), write)


def result_layouts(q: Tensor, k: Tensor, v: Tensor) -> tuple[Layout, ...]:
    return tuple(dense_like(layout_of(t)) for t in (q, k, v))


def _prepare_kernels(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, options: Options, deterministic: bool
) -> Callable[..., None]:
    diagonal, default = options.diagonal(q.shape[1], k.shape[1]), default_scale(q)
    q, k, v = (t.new_empty(()).expand(kernel_shape(t)) for t in (q, k, v))  # for their shapes
    kernels = backward_launch.prepare(gpu, q, k, v, diagonal, deterministic)
    no_dlse = q.new_empty((0, 0, 0), dtype=torch.float32)

    def launch(*arguments: Any) -> None:
        *inputs, lse, dlse, dq, dk, dv, options = arguments
        dlse = no_dlse if dlse is None else _packed(dlse)
        scale = default if options.scale is None else options.scale
        kernels(*inputs, _packed(lse), dlse, dq, dk, dv, scale)

    return launch


def _packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and has_usable_pointer(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _write_zeros(*arguments: Any) -> None:
    *_, dq, dk, dv, _options = arguments
    for gradient in dq, dk, dv:
        gradient.zero_()


def _write_reference(*arguments: Any) -> None:
    q, k, v, _out, dout, _lse, dlse, *gradients, options = arguments
    attend = partial(reference.flash_attention, return_lse=True, **options.for_reference())
    results = gradients_of(attend, (q, k, v), (dout, dlse))
    for gradient, result in zip(gradients, results, strict=True):
        gradient.copy_(result)
