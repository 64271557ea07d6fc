"""Host time of one eager call on tiny inputs, against `torch.mm` and SDPA."""

from dataclasses import replace

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import cute_kernels as ck
from benchmarks.attention import Shape, exact
from benchmarks.gemm import gemm_row
from benchmarks.measure import host_times
from benchmarks.row import Row
from cute_kernels.runtime.timing import Inputs

SHAPE = Shape(batch=2, length=128, heads=4, kv_heads=4, dim=64, causal=True)


def in_both_layouts() -> Inputs:
    """Q, K and V, then their views for SDPA: a transpose per call would count against it."""
    qkv = SHAPE.make_inputs()
    return *qkv, *(tensor.transpose(1, 2) for tensor in qkv)


ROWS = [
    replace(
        gemm_row((128, 128, 128), "nt"),
        name="matmul against mm",
        peers={"torch": torch.mm},
        flops=None,
        bytes=None,
        eager=host_times,
    ),
    Row(
        name="flash_attention against SDPA",
        make_inputs=in_both_layouts,
        ours={"ours": lambda q, k, v, qt, kt, vt: ck.flash_attention(q, k, v, causal=True)},
        peers={"torch": lambda q, k, v, qt, kt, vt: sdpa(qt, kt, vt, is_causal=True)},
        expected=lambda q, k, v, *_: exact(q, k, v, causal=True),
        sample=lambda out: out if out.shape[1] == SHAPE.length else out.transpose(1, 2),
        eager=host_times,
    ),
]
