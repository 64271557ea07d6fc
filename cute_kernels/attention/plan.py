"""From a `flash_attention` call to a launch: validate it, fit it to the kernel, remember how."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from cute_kernels.attention import forward_launch, on_cpu
from cute_kernels.attention.kernels.config import MAX_DIM
from cute_kernels.attention.kernels.params import Extras
from cute_kernels.attention.options import Options, extras_key
from cute_kernels.attention.repack import kernel_extras, staged, stand_ins
from cute_kernels.runtime import plans
from cute_kernels.runtime.checks import check_operands
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import Layout, dense, dense_like
from cute_kernels.runtime.overrides import current_override
from cute_kernels.runtime.plans import PLANS, remember, signature


@dataclass(frozen=True, slots=True)
class Plan:
    shape: tuple[int, ...]  # of the output; unpacking a `Layout` would cost host time
    strides: tuple[int, ...]
    lse: Layout
    no_lse: Tensor  # empty: tells the kernel to write none
    write: Callable[..., object]  # (q, k, v, out, lse, options)


def run(
    q: Tensor, k: Tensor, v: Tensor, options: Options, return_lse: bool, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, which is empty unless asked for.

    A given `out` has the result's shape, is addressable, and shares no memory with an input.
    """
    mask, scale, _, left, right, extras = options
    shapes = extras and extras_key(extras)
    override = current_override()
    key = "attention", override, signature(q), signature(k), signature(v), mask, left, right, shapes
    plan: Plan = PLANS.get(key) or remember(key, _make_plan(q, k, v, options))
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    if out is None:
        out = q.new_empty_strided(plan.shape, plan.strides)
    lse = plan.no_lse.new_empty_strided(*plan.lse) if return_lse else plan.no_lse
    plan.write(q, k, v, out, lse, options)
    return out, lse


def _make_plan(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Plan:
    validate(q, k, v)
    gpu = plans.gpu_for(q.device)
    write: Callable[..., object]
    if has_no_scores(q, k, options):
        write = _write_nothing_seen
    elif gpu is None:
        write = _write_reference
    else:
        write = staged(_prepare_kernel(gpu, q, k, v, options), (q, k, v), outputs=range(3, 4))
    out, lse = result_layouts(q, v)
    return Plan(*out, lse, q.new_empty((0, 0, 0), dtype=torch.float32), write)


def has_no_scores(q: Tensor, k: Tensor, options: Options) -> bool:
    offsets = options.extras and options.extras.cu_seqlens_q
    no_sequences = offsets is not None and len(offsets) == 1
    return 0 in q.shape[:3] or k.shape[1] == 0 or no_sequences or plans.is_placeholder(q)


def default_scale(q: Tensor) -> float:
    return max(q.shape[3], 1) ** -0.5


# Validation and result layouts. They also run on fake tensors, whose sizes may be symbolic.


def validate(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_operands(q=q, k=k, v=v)
    if problem := _shape_problem(q, k, v):
        raise ValueError(
            f"q has shape {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}, "
            f"read as (batch, seq, heads, dim); {problem}"
        )


def _shape_problem(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not q.ndim == k.ndim == v.ndim == 4:
        return "each must have 4 dimensions"
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        return "their batch sizes must be equal"
    if k.shape[1:3] != v.shape[1:3]:
        return "k and v must have the same length and heads"
    heads, kv_heads = q.shape[2], k.shape[2]
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        return f"the {kv_heads} heads of k and v must divide the {heads} heads of q"
    if q.shape[3] != k.shape[3]:
        return "q and k must have the same head dim"
    for dim in q.shape[3], v.shape[3]:
        if dim > MAX_DIM:
            return f"a head dim must be at most {MAX_DIM}, not {dim}"
    return None


def result_layouts(q: Tensor, v: Tensor) -> tuple[Layout, Layout]:
    """The output, with batch, seq and heads in q's order in memory, and the LSE."""
    batch, q_len, heads, _ = q.shape
    out = dense_like(Layout((batch, q_len, heads, v.shape[3]), q.stride()))
    return out, dense((batch, heads, q_len))


# The ways to write a result.


def _prepare_kernel(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> Callable[..., None]:
    default = default_scale(q)
    q, k, v = stand_ins(q, k, v)
    extras = kernel_extras(options.extras or Extras())
    kernel = forward_launch.prepare(gpu, q, k, v, options.window, extras)

    def launch(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options) -> None:
        scale = default if options.scale is None else options.scale
        kernel(q, k, v, out, lse, scale, options.extras and kernel_extras(options.extras))

    return launch


def _write_nothing_seen(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options
) -> None:
    out.zero_()
    if lse.numel():
        lse.fill_(-math.inf)


def _write_reference(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options
) -> None:
    result, sums = on_cpu.results(q, k, v, options)
    out.copy_(result)
    if lse.numel():
        lse.copy_(sums)
