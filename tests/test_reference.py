"""`ck.reference` against formulas that share no code with it."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch

import cute_kernels as ck
from tests.support.harness import AttentionCase, check_equal, normal


def test_matmul_agrees_with_numpy():
    a, b = torch.randn(2, 1, 5, 7).double(), torch.randn(3, 7, 4).double()
    check = np.einsum("amk,bkn->abmn", a[:, 0].numpy(), b.numpy())
    torch.testing.assert_close(ck.reference.matmul(a, b), torch.from_numpy(check))


def test_matmul_sums_in_fp32_even_under_autocast():
    ones = torch.ones(1001, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert ck.reference.matmul(ones, ones, out_dtype=torch.float32).item() == 1001


@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.parametrize("q_len, k_len", [(2, 5), (5, 2), (4, 4), (3, 0)])
@pytest.mark.parametrize("scale", [None, 0, -0.7])
def test_attention_agrees_with_a_loop(causal, q_len, k_len, scale):
    case = AttentionCase(q_len, k_len, 3, 5, heads=6, kv_heads=2, dtype=torch.float64)
    q, k, v = case.draw(normal, "cpu")
    out, lse = ck.reference.flash_attention(q, k, v, causal=causal, scale=scale, return_lse=True)
    scale = 1 / math.sqrt(3) if scale is None else scale
    for b, i, h in itertools.product(range(2), range(q_len), range(6)):
        last = {False: k_len, True: k_len - (q_len - i), "top_left": i}[causal]
        keys = [j for j in range(k_len) if j <= last]
        weights = [math.exp(scale * q[b, i, h].dot(k[b, j, h // 3])) for j in keys]
        row = torch.zeros(5, dtype=torch.float64)
        for j, weight in zip(keys, weights, strict=True):
            row += weight / sum(weights) * v[b, j, h // 3]
        torch.testing.assert_close(out[b, i, h], row)
        assert lse[b, h, i].item() == pytest.approx(math.log(sum(weights)) if keys else -math.inf)


def test_a_query_that_sees_nothing_has_no_gradient():
    case = AttentionCase(5, 2, 4, dtype=torch.float64)
    q, k, v = (t.requires_grad_() for t in case.draw(normal, "cpu"))
    ck.reference.flash_attention(q, k, v, causal=True).sum().backward()
    check_equal(q.grad[:, :3], torch.zeros_like(q[:, :3]))
    assert all(t.grad.isfinite().all() and t.grad.any() for t in (q, k, v))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_has_two_right_derivatives(causal):
    case = AttentionCase(3, 4, 2, 3, batch=1, kv_heads=1, dtype=torch.float64)
    inputs = [t.requires_grad_() for t in case.draw(normal, "cpu")]
    attend = partial(ck.reference.flash_attention, causal=causal, return_lse=True)
    assert torch.autograd.gradcheck(attend, inputs)
    assert torch.autograd.gradgradcheck(attend, inputs)


def test_merged_parts_equal_the_whole():
    q, k, v = AttentionCase(5, 9, 4, dtype=torch.float64).draw(normal, "cpu")
    attend = partial(ck.reference.flash_attention, q, return_lse=True)
    parts = map(attend, k.split([2, 0, 7], dim=1), v.split([2, 0, 7], dim=1))
    merged = ck.reference.merge_attention(*zip(*parts, strict=True))
    torch.testing.assert_close(merged, attend(k, v))
