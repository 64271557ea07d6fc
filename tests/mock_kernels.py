"""Stand-ins for the kernels, so that the host layer is tested without a GPU.

The real kernels check nothing. These assert all that they rely on, then compute in PyTorch.
"""

import math
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch

from cute_kernels.attention.config import ForwardKernel, padded_dim
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS


class Launch(NamedTuple):
    config: object
    shapes: list
    pointers: list


@contextmanager
def installed(gpu=TARGETS["sm_90"]):
    """Plan CPU tensors as if they were on `gpu`. Yields the list of launches."""
    launches = []

    def launch(config, *arguments):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        shapes, pointers = [tuple(t.shape) for t in tensors], [t.data_ptr() for t in tensors]
        launches.append(Launch(config, shapes, pointers))
        assert arguments[-1] == gpu.sm_count
        # Like a real kernel, write through `.data`, behind the back of the version counter.
        raw = [x.data if isinstance(x, torch.Tensor) else x for x in arguments[:-1]]
        with torch.autocast("cpu", enabled=False):
            {GemmKernel: _gemm, ForwardKernel: _attention}[type(config)](config, *raw)

    with (
        patch.object(plans, "gpu_for", lambda device: gpu),
        patch.object(compiler, "load", lambda config, target: partial(launch, config)),
        patch.dict(plans.PLANS, clear=True),
    ):
        yield launches


def _check_addressable(tensor, dtype, unit_dim):
    assert tensor.dtype == getattr(torch, dtype)
    assert tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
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
