"""Mixture-of-experts layers: all the tokens x N x K, routed unevenly."""

import random
from collections import Counter
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Inputs


def group_sizes(experts: int, tokens: int) -> list[int]:
    """Each token picks an expert, whose popularity is log-normal."""
    generator = random.Random(0)
    popularity = [generator.lognormvariate(0, 0.5) for _ in range(experts)]
    picks = Counter(generator.choices(range(experts), popularity, k=tokens))
    return [picks[expert] for expert in range(experts)]


def quack(x: Tensor, weights: Tensor, ends: Tensor, bounds: Tensor) -> Tensor:
    from quack.gemm_interface import gemm

    return cast(Tensor, gemm(x, weights, cu_seqlens_m=bounds, tuned=False))


def grouped_row(experts: int, m: int, n: int, k: int) -> Row:
    def make_inputs() -> Inputs:
        """With the offsets in both forms, so that no contender has to convert them."""
        x, offsets = normal(m, k), [0, *accumulate(group_sizes(experts, m))]
        bounds = torch.tensor(offsets, dtype=torch.int32, device=x.device)
        return x, normal(experts, n, k).mT, bounds[1:].clone(), bounds

    def expected(*inputs: Tensor) -> Tensor:
        return ck.reference.grouped_matmul(*inputs[:3], out_dtype=torch.float32)[sampled(m)].clone()

    return Row(
        name=f"{experts} experts {m}x{n}x{k}",
        make_inputs=make_inputs,
        ours={"ours": lambda x, weights, ends, _: ck.grouped_matmul(x, weights, ends)},
        peers={
            "torch": lambda x, weights, ends, _: torch._grouped_mm(x, weights, ends),
            "quack": quack,
        },
        expected=expected,
        sample=lambda out: out[sampled(m)],
        flops=2 * m * n * k,
        bytes=2 * (m * k + sum(map(bool, group_sizes(experts, m))) * n * k + m * n),
    )


ROWS = [
    grouped_row(8, 16384, 14336, 4096),
    grouped_row(128, 32768, 1536, 2048),
    grouped_row(128, 512, 1536, 2048),
]
