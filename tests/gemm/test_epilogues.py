"""`activation(alpha * a @ b + beta * c + bias)`, each part alone and all together.

Each epilogue is another kernel to compile, so the tests share one shape where they can.
"""

import numpy as np
import pytest
import torch

import cute_kernels as ck
from tests.support.harness import (
    blank,
    check_equal,
    check_fused,
    check_guards,
    integers,
    normal,
    on,
    operands,
    place,
    poison_free_memory,
)

M, N, K = 133, 77, 203
both_families = on("cpu", "mock", "native", "sm_80")
own_kernels = on("cpu", "mock", "native")


def check(a, b, *, exact=True, out_dtype=None, **epilogue):
    out = blank((*a.shape[:-1], b.shape[-1]), out_dtype or a.dtype, a.device)
    assert ck.matmul(a, b, out=out, **epilogue) is out
    check_fused(out, a, b, exact=exact, **epilogue)
    check_guards(out)


@own_kernels
def test_alpha(device):
    for alpha in 0.5, -4, 0, np.float32(2):
        check(*operands(integers, M, N, K, device), alpha=alpha)
    check(*operands(normal, M, N, K, device), alpha=0.3, exact=False)


C_VIEWS = {
    "padded": place,
    "odd pitch": lambda c: c,
    "one element in": lambda c: place(c, shift=1),
    "transposed": lambda c: place(c, (1, 0)),
    "no unit stride": lambda c: c.repeat_interleave(2, dim=1)[:, ::2],
    "one row": lambda c: place(c[0]),
    "one column": lambda c: place(c[:, :1]),
    "one element": lambda c: c[0, 0],
    "expanded": lambda c: c[:1].expand_as(c),
    "negative bit": torch._neg_view,
}


@both_families
@pytest.mark.parametrize("view", C_VIEWS)
def test_c_in_any_layout(device, view):
    a, b = operands(integers, M, N, K, device)
    c = C_VIEWS[view](integers(M, N, device=device))
    check(a, b, c=c)
    check(a, b, c=c, beta=-0.5)


@both_families
def test_beta_zero_does_not_read_c(device):
    a, b = operands(integers, M, N, K, device)
    c = place(integers(M, N, device=device))
    check(a, b, c=c, beta=2)  # the plan for this one must not serve the next
    c.fill_(torch.nan)
    check(a, b, c=c, beta=0)
    check_fused(ck.matmul(a, b, c=c, beta=0.0, out=c), a, b, exact=True)


@both_families
def test_accumulating_in_place_in_fp32(device):
    """A weight gradient over several batches, on top of values that bf16 cannot hold."""
    total = place(integers(N, K, dtype=torch.float32, device=device) + 2**20)
    expected = total.double()
    for _ in range(3):
        dy, x = place(integers(M, N, device=device)), place(integers(M, K, device=device))
        assert ck.matmul(dy.T, x, c=total, out=total) is total
        expected += dy.T.double() @ x.double()
    check_equal(total.double(), expected)
    check_guards(total)


@both_families
@pytest.mark.parametrize("view", ["itself", "transposed", "a row up", "its first row"])
def test_c_may_overlap_out(device, view):
    a, b = operands(integers, 136, 136, K, device)
    memory = integers(137, 136, device=device)
    out = memory[1:]
    c = {"itself": out, "transposed": out.T, "a row up": memory[:-1], "its first row": out[0]}[view]
    before = c.clone()
    ck.matmul(a, b, c=c, out=out)
    check_fused(out, a, b, c=before, exact=True)


BIAS_VIEWS = {
    "padded": place,
    "one element in": lambda bias: place(bias, shift=1),
    "no unit stride": lambda bias: bias.repeat_interleave(3)[::3],
    "expanded": lambda bias: bias[:1].expand_as(bias),
    "negative bit": torch._neg_view,
}


@own_kernels
@pytest.mark.parametrize("view", BIAS_VIEWS)
def test_bias_in_any_layout(device, view):
    bias = BIAS_VIEWS[view](integers(N, device=device))
    check(*operands(integers, M, N, K, device), bias=bias)


@own_kernels
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations(device, activation):
    for draw in integers, normal:
        a, b = operands(draw, M, N, K, device)
        check(a, b, bias=draw(N, device=device), activation=activation, exact=draw is integers)


@own_kernels
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_activations_over_the_whole_range(device, activation):
    """Each stretch has its own bound: below -1, it tells the two GELUs apart."""
    identity = place(torch.eye(N, dtype=torch.float16, device=device)).T
    for low, high in (-6, -1), (-1, 1), (1, 6), (-60000, 60000):
        values = torch.linspace(low, high, M * N, device=device).view(M, N).half()
        check(place(values), identity, activation=activation)


def whole_epilogue(draw, m, n, device):
    """With `c` and `bias` each in a dtype of its own."""
    c = draw(m, n, dtype=torch.float32, device=device)
    return {"alpha": -2, "c": c, "beta": 0.5, "bias": draw(n, device=device), "activation": "relu"}


@both_families
@pytest.mark.parametrize("m", [3, M])
def test_everything_at_once(device, m):
    for draw in integers, normal:
        a, b = operands(draw, m, N, K, device)
        check(a, b, exact=draw is integers, **whole_epilogue(draw, m, N, device))


@both_families
@pytest.mark.full_except(device="mock")
def test_everything_at_once_over_more_tiles_than_sms(device):
    m, n = 4100, 2101
    check(*operands(integers, m, n, 72, device), **whole_epilogue(integers, m, n, device))


@own_kernels
def test_bias_follows_the_columns_of_a_column_major_out(device):
    a, b = operands(integers, N, N, K, device)
    epilogue = whole_epilogue(integers, N, N, device)
    out = blank((N, N), a.dtype, device, (1, 0))
    check_fused(ck.matmul(a, b, out=out, **epilogue), a, b, exact=True, **epilogue)
    check_guards(out)


@own_kernels
@pytest.mark.parametrize("c_shape", [(2, 3, 70, 41), (3, 1, 41), (2, 1, 70, 1), (70, 41)], ids=str)
def test_c_broadcasts_over_batches(device, c_shape):
    a, c = integers(2, 3, 70, 96, device=device), integers(*c_shape, device=device)
    bias = integers(41, dtype=torch.float32, device=device)
    check(a, integers(2, 3, 41, 96, device=device).mT, c=c, bias=bias)


@on("cpu", "mock")
@pytest.mark.parametrize("c_shape", [(2, 3, 70, 41), (3, 1, 41), (70, 41), (41,)], ids=str)
def test_c_when_batches_could_fold_into_rows(device, c_shape):
    a, b = integers(2, 3, 70, 96, device=device), integers(41, 96, device=device).T
    c = integers(*c_shape, device=device)
    check_fused(ck.matmul(a, b, c=c), a, b, c=c, exact=True)


def check_gated(device, activation, m, width, with_bias):
    for draw in integers, normal:
        x, b = operands(draw, m, 2 * width, K, device)
        bias = place(draw(2 * width, device=device)) if with_bias else None
        poison_free_memory(device, m * width * x.itemsize)
        result = ck.linear(x, b.T, bias, activation=activation)
        assert result.dtype == x.dtype
        check_fused(result, x, b, bias=bias, activation=activation)


@both_families
@pytest.mark.parametrize("m, width", [(1, 333), (5, 77), (M, 72), (M, 5), (2100, 1096)])
@pytest.mark.full_except(m=[1, 5, M])
def test_swiglu(device, m, width):
    check_gated(device, "swiglu", m, width, with_bias=True)


@own_kernels
@pytest.mark.parametrize("m, width", [(5, 72), (2100, 1091)])
@pytest.mark.full_except(m=5)
def test_geglu(device, m, width):
    check_gated(device, "geglu", m, width, with_bias=False)


@both_families
@pytest.mark.parametrize("m, width", [(5, 77), (M, 72), (2100, 1096)])
def test_each_gate_meets_its_own_column(device, m, width):
    """From 32 up SiLU is the identity to within fp32, so the result is one exact product."""
    x, weight = integers(m, 8, device=device), integers(2 * width, 8, device=device)
    bias = integers(2 * width, device=device)
    bias[:width] += 128
    gate, up = (x.double() @ weight.T.double() + bias).chunk(2, dim=1)
    check_equal(ck.linear(x, weight, bias, activation="swiglu"), (gate * up).to(x.dtype))


@pytest.mark.memcheck
@on("mock", "native", "sm_80")
def test_epilogue_tensors_that_end_with_their_allocation(device):
    for m in 3, M:
        a, b = operands(integers, m, N, K, device)
        check(a, b, **whole_epilogue(integers, m, N, device))
    x, weight, bias = (normal(*shape, device=device) for shape in ((5, 200), (154, 200), (154,)))
    result = ck.linear(x, weight, bias, activation="swiglu")
    check_fused(result, x, weight.T, bias=bias, activation="swiglu")
