"""GEMM rows and their peers."""

import math
from typing import cast

import torch

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Inputs


def quack(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    from quack.gemm_interface import gemm

    return cast(torch.Tensor, gemm(a, b, tuned=False))


def gemm_row(sizes: tuple[int, ...], layout: str) -> Row:
    """`sizes` is ([batch,] M, N, K). A "t" in `layout` transposes A or B: "nt" is `x @ w.T`."""
    *batch, m, n, k = sizes

    def make_inputs() -> Inputs:
        a = normal(*batch, k, m).mT if layout[0] == "t" else normal(*batch, m, k)
        b = normal(*batch, n, k).mT if layout[1] == "t" else normal(*batch, k, n)
        return a, b

    return Row(
        name=f"{'x'.join(map(str, sizes))} {layout}",
        make_inputs=make_inputs,
        ours={"ours": ck.matmul},
        peers={"cublas": torch.matmul, "quack": quack},
        expected=lambda a, b: a[..., sampled(m), :].float() @ b.float(),
        sample=lambda out: out[..., sampled(m), :],
        flops=2 * math.prod(sizes),
    )
