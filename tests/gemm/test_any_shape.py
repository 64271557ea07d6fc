"""Sizes, pitches and outputs that no tile fits: nothing is aligned, and a size may be 0 or 1."""

import itertools

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import (
    blank,
    check_equal,
    check_exact_product,
    check_fused,
    check_guards,
    check_product,
    integers,
    normal,
    on,
    poison_free_memory,
)

both_families = on("cpu", "mock", "native", "sm_80")
own_kernels = on("cpu", "mock", "native")


def strided(shape, strides, shift, dtype, device):
    """A view with exactly these strides, `shift` elements past an aligned address, within NaN."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return blank((span,), dtype, device, shift=shift).as_strided(shape, strides)


def check_into(out, k=200):
    *batch, m, n = out.shape
    a, b = integers(*batch, m, k, device=out.device), integers(*batch, n, k, device=out.device).mT
    assert ck.matmul(a, b, out=out) is out
    check_exact_product(out, a, b)
    check_guards(out)


OUT_STRIDES = {
    "rows": lambda m, n: (n, 1),
    "rows, one spare": lambda m, n: (n + 1, 1),
    "aligned pitch": lambda m, n: (n + -n % 8, 1),
    "columns": lambda m, n: (1, m),
    "no unit stride": lambda m, n: (3 * n, 3),
    "no unit stride, columns": lambda m, n: (2, 2 * m + 1),
}


@both_families
@pytest.mark.parametrize("strides", OUT_STRIDES)
@pytest.mark.parametrize("m, n", [(133, 77), (3, 77)])
def test_out_at_any_strides_and_address(device, m, n, strides):
    for shift in range(8):
        check_into(strided((m, n), OUT_STRIDES[strides](m, n), shift, torch.bfloat16, device))


@own_kernels
def test_fp32_out_at_any_address(device):
    for shift, pitch in itertools.product(range(4), (77, 78)):
        check_into(strided((133, 77), (pitch, 1), shift, torch.float32, device))


@both_families
def test_narrow_rows_that_share_their_16_bytes(device):
    for n in range(1, 10):
        check_into(strided((133, n), (n + 1, 1), 3, torch.bfloat16, device))


@own_kernels
def test_only_the_batch_stride_of_out_is_odd(device):
    check_into(strided((2, 3, 70, 40), (8411, 2803, 40, 1), 0, torch.bfloat16, device))


@both_families
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_odd_leading_dimensions(device, layout):
    def operand(draw, rows, columns, kind):
        strides = (columns + 2, 1) if kind == "n" else (1, rows + 2)
        view = strided((rows, columns), strides, 1, torch.bfloat16, device)
        return view.copy_(draw(rows, columns, device=device))

    for draw, check in (integers, check_exact_product), (normal, check_product):
        a, b = operand(draw, 133, 203, layout[0]), operand(draw, 203, 77, layout[1])
        poison_free_memory(device, a.nbytes, b.nbytes, 2**19)
        check(ck.matmul(a, b, out=blank((133, 77), a.dtype, device)), a, b)


@both_families
@pytest.mark.parametrize("m", [3, 259])
def test_gpt2s_output_layer(device, m):
    check_into(strided((m, 50257), (50257, 1), 0, torch.bfloat16, device), k=72)


@own_kernels
def test_every_mix_of_ones(device):
    for m, n, k in itertools.product((1, 19), repeat=3):
        x, weight = integers(m, k, device=device), integers(n, k, device=device)
        check_exact_product(ck.linear(x, weight), x, weight.T)


@own_kernels
@pytest.mark.parametrize(
    "x_shape, n", [((40,), 24), ((40,), 1), ((1, 40), 24), ((2, 1, 3, 40), 24)], ids=str
)
def test_shapes_of_linear(device, x_shape, n):
    x, weight, bias = (integers(*shape, device=device) for shape in (x_shape, (n, 40), (n,)))
    check_fused(ck.linear(x, weight, bias), x, weight.T, bias=bias, exact=True)


@own_kernels
@pytest.mark.parametrize("a, b", [((40,), (40,)), ((40,), (40, 24)), ((19, 40), (40,))], ids=str)
def test_vectors_with_c(device, a, b):
    a, b = integers(*a, device=device), integers(*b[::-1], device=device).t()
    c = integers(*a.shape[:-1], *b.shape[1:], device=device)
    check_fused(ck.matmul(a, b, c=c, beta=2), a, b, c=c, beta=2, exact=True)


@own_kernels
@pytest.mark.parametrize("m, n, k", [(0, 24, 8), (5, 0, 8), (5, 24, 0), (0, 0, 0)])
def test_a_size_of_zero_leaves_the_epilogue(device, m, n, k):
    a, b = integers(m, k, device=device), integers(n, k, device=device).T
    bias, c = integers(n, device=device), integers(m, n, dtype=torch.float32, device=device)
    epilogue = {"alpha": 2, "c": c, "beta": -0.5, "bias": bias, "activation": "relu"}
    poison_free_memory(device, c.nbytes // 2)
    check_fused(ck.matmul(a, b, **epilogue), a, b, exact=True, **epilogue)

    gated = ck.linear(a, b.T, bias, activation="swiglu")
    check_fused(gated, a, b, bias=bias, activation="swiglu")

    out = blank((m, n), a.dtype, device)
    check_equal(ck.matmul(a, b, c=out, beta=0, out=out), a.new_zeros(m, n))
    check_guards(out)


@pytest.mark.memcheck
@on("mock", "native", "sm_80")
def test_odd_tensors_that_end_with_their_allocation(device):
    for m, n, k in (133, 77, 203), (3, 77, 203), (40, 72, 16391):
        x, weight = integers(m, k, device=device), integers(n, k, device=device)
        check_exact_product(ck.linear(x, weight), x, weight.T)
