"""From a `flash_attention` call to a launch: validate it, fit it to the kernel, remember how.

`mask` is "none", "bottom_right" or "top_left".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.attention import tiles
from cute_kernels.attention.config import MAX_DIM, ForwardKernel, padded_dim
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.checks import check_operands
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import Layout, dense, padded
from cute_kernels.runtime.plans import PLANS, dtype_name, remember, signature
from cute_kernels.runtime.staging import Repack, has_usable_pointer, layout_of

DIM_STEP = 8

# (q, k, v, out, lse, scale)
Write = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, float], object]


@dataclass(frozen=True, slots=True)
class Plan:
    out: Layout
    lse: Layout
    no_lse: Tensor  # empty: tells the kernel to write none
    default_scale: float
    write: Write


def run(
    q: Tensor, k: Tensor, v: Tensor, mask: str, scale: float | None, return_lse: bool
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, which is empty unless asked for."""
    key = ("flash_attention", signature(q), signature(k), signature(v), mask)
    plan: Plan = PLANS.get(key) or remember(key, _make_plan(q, k, v, mask))
    if scale is None:
        scale = plan.default_scale
    elif not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    out = q.new_empty_strided(*plan.out)
    lse = plan.no_lse.new_empty_strided(*plan.lse) if return_lse else plan.no_lse
    plan.write(q, k, v, out, lse, scale)
    return out, lse


def _make_plan(q: Tensor, k: Tensor, v: Tensor, mask: str) -> Plan:
    validate(q, k, v)
    gpu = plans.gpu_for(q.device)
    write: Write
    if 0 in q.shape[:3] or k.shape[1] == 0 or q.is_meta:
        write = _write_nothing_seen
    elif gpu is None:
        write = partial(_write_reference, mask)
    elif q.shape[3] == 0 or v.shape[3] == 0:
        write = partial(_write_widened, mask)
    else:
        write = _prepare_kernel(gpu, q, k, v, mask)
    out, lse = result_layouts(q, v, return_lse=True)
    no_lse = q.new_empty((0, 0, 0), dtype=torch.float32)
    return Plan(out, lse, no_lse, max(q.shape[3], 1) ** -0.5, write)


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
        if dim % DIM_STEP != 0 or dim > MAX_DIM:
            return f"a head dim must be a multiple of {DIM_STEP} up to {MAX_DIM}, not {dim}"
    return None


def result_layouts(q: Tensor, v: Tensor, return_lse: bool) -> tuple[Layout, Layout]:
    """The output, with batch, seq and heads in q's order in memory, and the LSE."""
    batch, q_len, heads, _ = q.shape
    # A size-1 or broadcast dimension has no place in memory, so it stays where it is.
    placed = [dim for dim in range(3) if q.shape[dim] > 1 and q.stride(dim) != 0]
    by_stride = iter(sorted(placed, key=q.stride, reverse=True))
    order = [next(by_stride) if dim in placed else dim for dim in range(4)]
    lse_shape = (batch, heads, q_len) if return_lse else (0, 0, 0)
    return dense((batch, q_len, heads, v.shape[3]), order), dense(lse_shape)


# The ways to write a result.


def _prepare_kernel(gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, mask: str) -> Write:
    batch, q_len, heads, _ = q.shape
    k_len, dim, v_dim = k.shape[1], padded_dim(q.shape[3]), padded_dim(v.shape[3])
    tile = tiles.choose_forward_tile(gpu, dim, v_dim, q_len, k_len, heads * batch, mask != "none")
    config = ForwardKernel(dtype=dtype_name(q.dtype), dim=dim, v_dim=v_dim, tile=tile)
    kernel, sm_count = compiler.load(config, gpu.target), gpu.sm_count
    diagonal = {"none": k_len, "bottom_right": k_len - q_len, "top_left": 0}[mask]
    q_repack, k_repack, v_repack = _repack(q), _repack(k), _repack(v)

    def launch(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> None:
        q = q_repack.read(q) if q_repack else q
        k = k_repack.read(k) if k_repack else k
        v = v_repack.read(v) if v_repack else v
        kernel(q, k, v, out, lse, scale, diagonal, sm_count)

    return launch


def _repack(tensor: Tensor) -> Repack | None:
    layout = layout_of(tensor)
    if has_usable_pointer(tensor) and layout.has_aligned_rows(tensor.itemsize):
        return None
    return Repack(layout, padded(layout.shape, tensor.itemsize))


def _write_nothing_seen(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> None:
    out.zero_()
    if lse.numel():
        lse.fill_(-math.inf)


def _write_reference(
    mask: str, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> None:
    causal: Any = {"none": False, "bottom_right": True, "top_left": "top_left"}[mask]
    result, sums = reference.flash_attention(q, k, v, causal=causal, scale=scale, return_lse=True)
    out.copy_(result)
    if lse.numel():
        lse.copy_(sums)


def _write_widened(
    mask: str, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> None:
    """A head dim of 0 still leaves a mean of V, or an LSE. Columns of zeros change neither."""
    q, k, v = (t if t.shape[3] else t.new_zeros(*t.shape[:3], DIM_STEP) for t in (q, k, v))
    result, sums = run(q, k, v, mask, scale, return_lse=True)
    out.copy_(result[..., : out.shape[3]])
    if lse.numel():
        lse.copy_(sums)
