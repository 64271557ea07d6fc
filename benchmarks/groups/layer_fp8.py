"""A linear layer's three products from bf16 tensors: tokens x outputs x inputs.

Quantizing counts in our time. cuBLAS computes in bf16.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Call, Inputs

TOLERANCE = 0.08  # of two roundings to e4m3


def products(layer: Call, x: Tensor, weight: Tensor, dy: Tensor) -> Inputs:
    leaves = [y.detach().requires_grad_() for y in (x, weight)]
    y = layer(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def layer_row(m: int, n: int, k: int) -> Row:
    def sample(found: Inputs) -> Tensor:
        return torch.cat([x[sampled(len(x))].flatten() / x.float().std() for x in found])

    return Row(
        name=f"{m}x{n}x{k}",
        make_inputs=lambda: (normal(m, k), normal(n, k), normal(m, n)),
        ours={"ours": partial(products, partial(ck.linear, precision="fp8"))},
        peers={"cublas": partial(products, linear)},
        optional={"bf16": partial(products, ck.linear)},
        expected=lambda *inputs: sample(products(linear, *[x.float() for x in inputs])),
        sample=sample,
        flops=6 * m * n * k,
        bits=8,
        tolerance=TOLERANCE,
    )


ROWS = [layer_row(16384, 14336, 4096), layer_row(8192, 4096, 4096)]
