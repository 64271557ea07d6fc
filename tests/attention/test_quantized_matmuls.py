"""Attention's two products on int8 with a scale and a zero point for each token of each head."""

from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import (
    Quantized,
    ScaledCase,
    check_scaled,
    check_scaled_matmul,
    integers,
    normal,
    on,
    quantized,
    scaled_matmul,
)

every_layout = pytest.mark.parametrize("bshd", [True, False], ids=["bshd", "bhsd"])
every_dim = pytest.mark.parametrize("dim", [3, 16, 17, 33])
LENGTHS = [(7, 7), (8, 8), (9, 9), (16, 16), (7, 16), (8, 7), (9, 8), (16, 9)]
ROW, COLUMN = (1, None), (None, 1)


def scores(q_len, k_len, dim, heads, bshd):
    case = ScaledCase(q_len, k_len, dim, "nt", torch.int8, torch.float32, (2, heads), bshd)
    return replace(case, scale_a=ROW, zero_a=ROW, scale_b=COLUMN, zero_b=COLUMN)


def values(q_len, k_len, dim, heads, bshd):
    case = ScaledCase(q_len, dim, k_len, "nn", batch=(2, heads), bshd=bshd, bshd_out=True)
    return replace(case, b_dtype=torch.int8, scale_b=ROW, zero_b=ROW, rounds=True)


@on("cpu", "mock", "native", "sm_86")
@pytest.mark.parametrize("product", [scores, values])
@every_layout
@every_dim
@pytest.mark.full_except(device="mock")
def test_small_sizes(device, product, bshd, dim):
    for heads in 7, 8:
        for q_len, k_len in LENGTHS:
            check_scaled_matmul(product(q_len, k_len, dim, heads, bshd), device)


@on("native", "sm_86")
@pytest.mark.parametrize("product", [scores, values])
def test_a_real_size(device, product):
    for bshd in True, False:
        check_scaled_matmul(product(1024, 1000, 128, 8, bshd), device)


def heads_of(length, dim, bshd, device):
    """(batch, heads, seq, dim), as a model holds it: with an odd head dim, rows are misaligned."""
    shape = (2, length, 7, dim) if bshd else (2, 7, length, dim)
    drawn = quantized(integers, shape, torch.int8, device, ROW, ROW)
    return Quantized(*(x.transpose(1, 2) if bshd else x for x in drawn))


@on("cpu", "mock", "native")
@every_layout
@every_dim
def test_both_products_with_no_padding(device, bshd, dim):
    q, k, v = (heads_of(length, dim, bshd, device) for length in (7, 9, 9))
    k = Quantized(*(x.mT for x in k))
    check_scaled(scaled_matmul(q, k, out_dtype=torch.float32), q, k, exact=True)
    p = Quantized(integers(2, 7, 7, 9, device=device))
    out = p.values.new_full((2, 7, 7, dim), torch.nan).transpose(1, 2)
    check_scaled(scaled_matmul(p, v, out=out), p, v, exact=True)


@every_layout
def test_heads_of_a_multiple_of_16_are_not_copied(launches, bshd):
    q, k, v = (heads_of(16, 32, bshd, "cpu") for _ in range(3))
    p, out = normal(2, 7, 16, 16, device="cpu"), normal(2, 16, 7, 32, device="cpu")
    scaled_matmul(q, Quantized(*(x.mT for x in k)), out_dtype=torch.float32)
    ck.scaled_matmul(p, v.values, None, v.scale, zero_b=v.zero, out=out.transpose(1, 2))
    for launch, tensors in zip(launches, [(*q[:2], *k[:2]), (p, *v[:2], out)], strict=True):
        assert {x.data_ptr() for x in tensors} <= set(launch.pointers)
