"""GEMM rows and their peers."""

import math
import random
from dataclasses import replace
from typing import Any, cast

import torch

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Call, Inputs

MAX_RANDOM_FLOPS = 2**39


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
        bytes=2 * math.prod(batch) * (m * k + k * n + m * n),
    )


def cublas_row(sizes: tuple[int, ...], layout: str) -> Row:
    """A `gemm_row` with no other peer."""
    return replace(gemm_row(sizes, layout), peers={"cublas": torch.matmul})


def at_precision(precision: str, function: Call) -> Call:
    def call(*inputs: torch.Tensor) -> Any:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(precision)
        try:
            return function(*inputs)
        finally:
            torch.set_float32_matmul_precision(before)

    return call


def fp32_row(sizes: tuple[int, ...], layout: str, precision: str) -> Row:
    row, is_full = gemm_row(sizes, layout), precision == "highest"
    return replace(
        row,
        # Values that bf16 holds would leave most of the tensor cores' bits at rest.
        make_inputs=lambda: tuple(
            torch.randn_like(x, dtype=torch.float32) for x in row.make_inputs()
        ),
        ours={"ours": at_precision(precision, ck.matmul)},
        peers={"cublas": at_precision(precision, torch.matmul)},
        bytes=2 * (row.bytes or 0),
        bits=6 * 16 if is_full else 32,
        tolerance=2e-5 if is_full else 2e-3,
    )


def random_shapes(seed: int, count: int) -> list[tuple[tuple[int, int, int], str]]:
    """((M, N, K), layout) as models have them: any number of tokens, and aligned rows."""
    generator = random.Random(seed)

    def size(least: int, step: int) -> int:
        log_uniform = least * (16384 / least) ** generator.random()
        return step * max(1, round(log_uniform / step))

    shapes: list[tuple[tuple[int, int, int], str]] = []
    while len(shapes) < count:
        layout = generator.choice(["nt", "nn", "tn"])
        sizes = size(1, 8 if layout == "tn" else 1), size(128, 8), size(128, 8)
        if 2 * math.prod(sizes) <= MAX_RANDOM_FLOPS:
            shapes.append((sizes, layout))
    return shapes
