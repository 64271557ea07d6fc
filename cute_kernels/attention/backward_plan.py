"""From a `flash_attention` call's saved tensors and incoming gradients to a launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import backward_launch, on_cpu
from cute_kernels.attention.block_mask.api import transposed_bits
from cute_kernels.attention.kernels.params import Extras
from cute_kernels.attention.options import Options, extras_key
from cute_kernels.attention.plan import default_scale, has_no_scores
from cute_kernels.attention.repack import kernel_extras, staged, stand_ins
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import Layout, dense_like
from cute_kernels.runtime.plans import PLANS, remember, signature
from cute_kernels.runtime.staging import has_usable_pointer, layout_of

Others = tuple[Tensor | None, Tensor | None]  # bias and sinks, or their gradients


@dataclass(frozen=True, slots=True)
class Plan:
    gradients: tuple[Layout, ...]
    write: Callable[..., Others]  # (q, k, v, out, dout, lse, dlse, dq, dk, dv, options)


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    dlse: Tensor | None,
    options: Options,
    wants_dbias: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and `other_inputs`."""
    inputs = q, k, v, out, dout
    mask, _, deterministic, left, right, extras = options
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    choices = mask, left, right, extras and extras_key(extras), deterministic, wants_dbias
    key = ("flash_attention_backward", *map(signature, inputs), choices)
    plan: Plan = PLANS.get(key) or remember(
        key, _make_plan(inputs, options._replace(deterministic=deterministic), wants_dbias)
    )
    gradients = [q.new_empty_strided(*layout) for layout in plan.gradients]
    others = plan.write(*inputs, lse, dlse, *gradients, options)
    if extras is None:
        return *gradients, None, None
    return *gradients, *map(_gradient_for, other_inputs(options, wants_dbias), others)


def other_inputs(options: Options, wants_dbias: bool) -> Others:
    """The bias and the sinks, or None for one that gets no gradient."""
    extras = options.extras or Extras()
    return extras.bias if wants_dbias else None, extras.sinks


def _gradient_for(tensor: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    if gradient is None:
        return tensor.new_zeros(tensor.shape)
    return gradient.to(tensor.dtype).contiguous()


def _make_plan(inputs: tuple[Tensor, ...], options: Options, wants_dbias: bool) -> Plan:
    q, k, v = inputs[:3]
    gpu = plans.gpu_for(q.device)
    write: Callable[..., Others]
    if has_no_scores(q, k, options):
        write = _write_zeros
    elif gpu is None:
        write = _write_reference
    else:
        launch = _prepare_kernels(gpu, q, k, v, options, wants_dbias)
        write = staged(launch, inputs, outputs=range(7, 10))
    return Plan(result_layouts(q, k, v), write)


def result_layouts(q: Tensor, k: Tensor, v: Tensor) -> tuple[Layout, ...]:
    return tuple(dense_like(layout_of(t)) for t in (q, k, v))


def _prepare_kernels(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, options: Options, wants_dbias: bool
) -> Callable[..., Others]:
    default, lengths = default_scale(q), (q.shape[1], k.shape[1])
    q, k, v = stand_ins(q, k, v)
    extras = kernel_extras(options.extras or Extras())
    kernels = backward_launch.prepare(
        gpu, q, k, v, options.window, extras, options.deterministic, wants_dbias
    )
    no_dlse = q.new_empty((0, 0, 0), dtype=torch.float32)

    def launch(*arguments: Any) -> Others:
        *inputs, lse, dlse, dq, dk, dv, options = arguments
        dlse = no_dlse if dlse is None else _packed(dlse)
        scale = default if options.scale is None else options.scale
        extras, transposed = options.extras and kernel_extras(options.extras), None
        if extras and extras.mask_bits is not None:
            transposed = transposed_bits(extras.mask_bits, extras.mask_cells, *lengths)
        return kernels(*inputs, _packed(lse), dlse, dq, dk, dv, scale, extras, transposed)

    return launch


def _packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and has_usable_pointer(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _write_zeros(*arguments: Any) -> Others:
    *_, dq, dk, dv, _options = arguments
    for gradient in dq, dk, dv:
        gradient.zero_()
    return None, None


def _write_reference(*arguments: Any) -> Others:
    q, k, v, _out, dout, _lse, dlse, *gradients, options = arguments
    results = on_cpu.gradients(q, k, v, dout, dlse, options)
    for gradient, name in zip(gradients, "qkv", strict=True):
        gradient.copy_(results[name])
    return results.get("bias"), results.get("sinks")
