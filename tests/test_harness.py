"""The harness catches what it claims to."""

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import (
    AttentionCase,
    MatmulCase,
    check_attention,
    check_gradients,
    check_matmul,
    on,
    poison_free_memory,
)


def correct(a, b, out):
    out.copy_(a.float() @ b.float())


def wider(t, rows=0, columns=0):
    return t.as_strided((t.shape[0] + rows, t.shape[1] + columns), t.stride())


def skips_the_last_row(a, b, out):
    correct(a[:-1], b, out[:-1])


def writes_past_a_row(a, b, out):
    wider(out, columns=1).zero_()
    correct(a, b, out)


def writes_past_the_end(a, b, out):
    correct(wider(a, rows=1), b, wider(out, rows=1))


def reads_past_k(a, b, out):
    correct(wider(a, columns=1), torch.cat([b, torch.zeros_like(b[:1])]), out)


def sums_in_half_precision(a, b, out):
    out.zero_()
    for i in range(a.shape[1]):
        out += a[:, i, None] * b[i]


def rounds_before_widening(a, b, out):
    out.copy_(a @ b)


@pytest.mark.parametrize(
    "fn, out_dtype",
    [
        (skips_the_last_row, None),
        (writes_past_a_row, None),
        (writes_past_the_end, torch.float32),
        (reads_past_k, None),
        (sums_in_half_precision, None),
        (rounds_before_widening, torch.float32),
    ],
)
def test_a_faulty_matmul_fails(fn, out_dtype):
    case = MatmulCase(33, 24, 200, out_dtype=out_dtype)
    check_matmul(correct, case, "cpu")
    with pytest.raises(AssertionError):
        check_matmul(fn, case, "cpu")


def test_attention_that_drops_a_key_fails(monkeypatch):
    def faulty(q, k, v, **options):
        return ck.reference.flash_attention(q, k[:, :-1], v[:, :-1], **options)

    monkeypatch.setattr(ck, "flash_attention", faulty)
    with pytest.raises(AssertionError):
        check_attention(AttentionCase(65, 257), "cpu")


@pytest.mark.parametrize("faulty", range(3), ids=["dq", "dk", "dv"])
def test_a_gradient_that_is_off_in_one_row_fails(monkeypatch, faulty):
    def attend(*inputs, **options):
        factors = torch.ones_like(inputs[faulty])
        factors[-1, -1, -1] = 1.1
        inputs[faulty].register_hook(factors.mul)
        return ck.reference.flash_attention(*inputs, **options)

    monkeypatch.setattr(ck, "flash_attention", attend)
    with pytest.raises(AssertionError):
        check_gradients(AttentionCase(65, 70), "cpu")


@on("native")
def test_fresh_outputs_hold_nan(device):
    torch.zeros(5000, device=device)
    poison_free_memory(device, 20000)
    assert torch.empty(5000, device=device).isnan().all()
