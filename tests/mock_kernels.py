"""Stand-ins for the kernels, so that the host layer is tested without a GPU.

The real kernels check nothing. These assert all that they rely on, then compute in PyTorch.
"""

import math
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cute_kernels.attention import backward_launch
from cute_kernels.attention.config import ForwardKernel, padded_dim
from cute_kernels.attention.merge.config import MergeKernel
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS


class Launch(NamedTuple):
    config: object
    shapes: list
    pointers: list


class Backward(NamedTuple):
    """The arguments of `backward_launch.prepare`, whose kernels count as one launch."""

    dtype: torch.dtype
    shapes: list
    diagonal: int
    deterministic: bool


@contextmanager
def installed(gpu=TARGETS["sm_90"]):
    """Plan CPU tensors as if they were on `gpu`. Yields the list of launches."""
    launches = []

    def launch(config, *arguments):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        shapes, pointers = [tuple(t.shape) for t in tensors], [t.data_ptr() for t in tensors]
        launches.append(Launch(config, shapes, pointers))
        if type(config) in (GemmKernel, ForwardKernel):
            *arguments, sm_count = arguments
            assert sm_count == gpu.sm_count
        # Like a real kernel, write through `.data`, behind the back of the version counter.
        raw = tree_map_only(torch.Tensor, lambda tensor: tensor.data, arguments)
        with torch.autocast("cpu", enabled=False):
            _KERNELS[type(config)](config, *raw)

    def prepare(gpu, q, k, v, diagonal, deterministic):
        shapes = [t.shape for t in (q, k, v)]
        return partial(launch, Backward(q.dtype, shapes, diagonal, deterministic))

    with (
        patch.object(plans, "gpu_for", lambda device: gpu),
        patch.object(compiler, "load", lambda config, target: partial(launch, config)),
        patch.object(backward_launch, "prepare", prepare),
        patch.dict(plans.PLANS, clear=True),
    ):
        yield launches


def _check_addressable(tensor, dtype, unit_dim):
    assert tensor.dtype == getattr(torch, dtype)
    assert tensor.data_ptr() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
    for dim in range(-tensor.ndim, 0):
        size, stride = tensor.shape[dim], tensor.stride(dim)
        assert size >= 1
        assert size == 1 or (stride == 1 if dim == unit_dim else stride * tensor.itemsize % 16 == 0)


def _check_apart(out, *inputs):
    def ends(t):
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr(), t.data_ptr() + (last + 1) * t.itemsize

    start, end = ends(out)
    assert all(other_end <= start or end <= other for other, other_end in map(ends, inputs))


def _gemm(config, a, b, out):
    assert config.dtype in ("float16", "bfloat16")
    assert config.out_dtype in (config.dtype, "float32")
    assert a.ndim == b.ndim == out.ndim == (4 if config.batched else 2)
    assert a.shape[:-2] == b.shape[:-2] == out.shape[:-2]
    assert out.shape[-2:] == (a.shape[-2], b.shape[-1])
    assert not config.batched or math.prod(out.shape[:2]) > 1
    _check_addressable(a, config.dtype, -1 if config.a_k_major else -2)
    _check_addressable(b, config.dtype, -2 if config.b_k_major else -1)
    _check_addressable(out, config.out_dtype, -1)
    _check_apart(out, a, b)
    out.copy_(a.float().contiguous() @ b.float().contiguous())


def _attention(config, q, k, v, out, lse, scale, diagonal):
    assert config.dtype in ("float16", "bfloat16")
    assert type(scale) is float and math.isfinite(scale) and type(diagonal) is int
    for tensor in q, k, v, out:
        assert tensor.ndim == 4 and tensor.shape[3] % 8 == 0 and tensor.shape[3] <= 256
        _check_addressable(tensor, config.dtype, -1)
    _check_apart(out, q, k, v)
    batch, q_len, heads, dim = q.shape
    assert (config.dim, config.v_dim) == (padded_dim(dim), padded_dim(v.shape[3]))
    assert out.shape == (batch, q_len, heads, v.shape[3])
    assert lse.dtype == torch.float32 and lse.is_contiguous()
    assert lse.shape in ((0, 0, 0), (batch, heads, q_len))

    kv_head = torch.arange(heads) // (heads // k.shape[2])
    q, k, v = (
        t.float().transpose(1, 2).contiguous() for t in (q, k[:, :, kv_head], v[:, :, kv_head])
    )
    hidden = torch.arange(k.shape[2]) > torch.arange(q_len)[:, None] + diagonal
    scores = (q @ k.mT * scale).masked_fill(hidden, -math.inf)
    weights = (scores - scores.amax(3, keepdim=True)).exp().masked_fill(hidden, 0)
    total = weights.sum(3, keepdim=True).clamp(min=1)
    out.copy_((weights.to(out.dtype).float() @ v / total).transpose(1, 2))
    if lse.numel():
        lse.copy_(scores.logsumexp(3))


def _attention_backward(config, q, k, v, out, dout, lse, dlse, dq, dk, dv, scale):
    """Rounds where the kernels do: the weights, the scores' gradient and each head's dK and dV."""
    assert type(scale) is float and type(config.diagonal) is int
    assert type(config.deterministic) is bool
    assert [q.shape, k.shape, v.shape] == [dq.shape, dk.shape, dv.shape] == config.shapes
    assert out.shape == dout.shape == (*q.shape[:3], v.shape[3])
    for tensor in q, k, v, out, dout, dq, dk, dv:
        assert tensor.shape[3] % 8 == 0 and tensor.shape[3] <= 256
        _check_addressable(tensor, plans.dtype_name(config.dtype), -1)
    batch, q_len, heads, _ = q.shape
    assert lse.shape == (batch, heads, q_len) and dlse.shape in (lse.shape, (0, 0, 0))
    for tensor in lse, dlse:
        assert tensor.dtype == torch.float32 and tensor.is_contiguous()
        assert tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
    assert dlse.data_ptr() or not dlse.numel()

    def rounded(x):
        return x.to(config.dtype).float()

    group = heads // k.shape[2]
    k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    q, k, v, out, dout = (t.float().transpose(1, 2).contiguous() for t in (q, k, v, out, dout))
    hidden = torch.arange(k.shape[2]) > torch.arange(q_len)[:, None] + config.diagonal
    weights = (q @ k.mT * scale - lse[..., None]).exp().masked_fill(hidden, 0)
    delta = (out * dout).sum(3) - (dlse if dlse.numel() else 0)
    dscores = rounded(weights * (dout @ v.mT - delta[..., None])).masked_fill(hidden, 0)
    dq.copy_((dscores @ k * scale).transpose(1, 2))
    for gradient, per_head in (dk, dscores.mT @ q * scale), (dv, rounded(weights).mT @ dout):
        gradient.copy_(rounded(per_head).unflatten(1, (-1, group)).sum(2).transpose(1, 2))


def _merge(config, outs, lses, out, lse, douts=(), dlses=()):
    """In a backward launch, `out` and `lse` are the incoming gradients."""
    assert type(outs) is type(lses) is type(douts) is type(dlses) is tuple
    assert len(outs) == len(lses) == config.stacks
    assert len(douts) == len(dlses) == config.stacks * config.backward
    assert lse.shape == (out.shape[0], out.shape[2], out.shape[1]) and lse.numel()
    parts = len(outs[0])
    assert all(t.shape == (parts, *out.shape) for t in outs + douts)
    assert all(t.shape == (parts, *lse.shape) for t in lses + dlses)
    assert all(t.dtype == torch.float32 and not t.is_neg() for t in (*lses, lse, *dlses))
    for tensor in *outs, out, *douts:
        assert tensor.dtype == getattr(torch, config.dtype) and not tensor.is_neg()
        if config.vectors and tensor.numel():
            assert tensor.shape[-1] * tensor.itemsize % 16 == 0
            _check_addressable(tensor, config.dtype, -1)

    logits = torch.cat(lses)
    absent = logits == -math.inf
    weights = logits.softmax(0)

    def weighted(rows):
        return (weights.mT[..., None] * rows).masked_fill(absent.mT[..., None], 0)

    values = torch.cat(outs).float()
    if not config.backward:
        out.copy_(weighted(values).sum(0))
        lse.copy_(logits.logsumexp(0))
        return
    dots = (values * out.float()).sum(4, keepdim=True)
    slopes = weighted(dots - weighted(dots).sum(0) + lse.mT[..., None])[..., 0].mT
    for stacks, gradient in (douts, weighted(out.float())), (dlses, slopes):
        for i, stack in enumerate(stacks):
            stack.copy_(gradient[i * parts : (i + 1) * parts])


_KERNELS = {
    GemmKernel: _gemm,
    ForwardKernel: _attention,
    Backward: _attention_backward,
    MergeKernel: _merge,
}
