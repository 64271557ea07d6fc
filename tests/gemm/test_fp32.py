"""fp32 operands, at each of PyTorch's precisions. `test_every_tile` has the tiles."""

from itertools import product

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.kernels.config import FP32, PARTS, TF32, RestageKernel
from tests.support.harness import (
    ACTIVATIONS,
    check_equal,
    clean,
    fp32_precision,
    integers,
    normal,
    on,
    place,
)
from tests.support.harness_8bit import relative_error

INF, NAN, LARGEST = torch.inf, torch.nan, torch.finfo(torch.float32).max
everywhere = on("mock", "native", "sm_80")
on_gpus = on("native", "sm_80")


@pytest.fixture(params=["highest", "high"])
def precision(request):
    with fp32_precision(request.param):
        yield request.param


def floats(*shape, device):
    return normal(*shape, device=device, dtype=torch.float32)


def laid_out(a, b, layout):
    orders = {"n": None, "t": (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)}
    return place(a, orders[layout[0]]), place(b, orders[layout[1]])


def rounded_to_tf32(x):
    return ((clean(x).view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def check(a, b, precision):
    """cuBLAS rounds to TF32 only where it likes to, so that bound is worked out in fp64."""
    exact = a.double() @ b.double()
    if precision == "highest":
        baseline = a @ b
    else:
        baseline = rounded_to_tf32(a).double() @ rounded_to_tf32(b).double()
    found = ck.matmul(a, b)
    assert found.dtype == torch.float32
    assert relative_error(found, exact) <= 2 * relative_error(baseline, exact), (a.shape, b.shape)


@everywhere
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_the_error_is_within_twice_pytorchs(device, precision, layout):
    for m, n, k in (300, 200, 1000), (200, 300, 77), (130, 140, 1), (150, 120, 8):
        a, b = floats(m, k, device=device), floats(k, n, device=device)
        check(*laid_out(a, b, layout), precision)
        factors = 2 ** (80 * torch.rand(k).to(device) - 40)
        check(*laid_out(a * factors, b / factors[:, None], layout), precision)


@on_gpus
def test_long_k_and_sums_that_only_grow(device, precision):
    for m, n, k in (64, 64, 2**20), (1536, 1536, 2**15), (1, 4096, 4096), (8, 4096, 4096):
        a, b = torch.randn(m, k, device=device), torch.randn(n, k, device=device)
        check(a, b.T, precision)
        if precision == "highest":
            check(a.abs(), b.abs().T, precision)


@on_gpus
@pytest.mark.parametrize("shape", [(70, 40), (40, 70)], ids=["b is split", "a is split"])
def test_infinities_and_nan_are_pytorchs(device, precision, shape):
    a, b = floats(shape[0], 100, device=device), floats(shape[1], 100, device=device)
    for i, x in enumerate((a, b)):
        x[0, 3], x[1, 5 + i], x[2, 7], x[3, 3], x[4, 50] = INF, -INF, NAN, 0, 1e30
        x[5, 9 + i], x[5, 70], x[6, 3] = INF, -INF, 1
    found, expected = ck.matmul(a, b.T), (a.double() @ b.double().T).float()
    check_equal(*(x.where(~x.isfinite(), 0) for x in (found, expected)), equal_nan=True)


@on_gpus
def test_full_precision_keeps_every_bit(device):
    x = floats(150, 96, device=device) * 2 ** (200 * torch.rand(150, 96).to(device) - 90)
    x[0, :2], one = torch.tensor([LARGEST, -LARGEST]), torch.eye(96, device=device)
    for rows in 150, 20:
        check_equal(ck.matmul(x[:rows], one), x[:rows])
        check_equal(ck.matmul(one, x[:rows].T), x[:rows].T)


@pytest.mark.memcheck
@everywhere
def test_input_as_users_have_it(device, precision):
    a, b = (integers(2, 3, *x, device=device, dtype=torch.float32) for x in ((37, 45), (45, 21)))
    for left, right in (
        (a, b),
        (a[0, 0], b[:, :1]),
        (a.transpose(0, 1), b[0, 0]),
        (place(a[0, 0], shift=1), torch._neg_view(b[0, 0])),
        (a[0, 0, :, ::3], b[0, 0, ::3]),
        (a[0, 0, 0], b[0, 0]),
        (a[0, 0], b[0, 0, :, 0]),
        (a[0, 0, :, :0], b[0, 0, :0]),
        (a[0, 0, :0], b[0, 0]),
    ):
        check_equal(ck.matmul(left, right), (left.double() @ right.double()).float())


@everywhere
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
def test_a_layer_and_its_gradients(device, precision, activation):
    *leaves, dy = (floats(*x, device=device) for x in ((3, 50, 72), (88, 72), [88], (3, 50, 88)))

    def unfused(x, weight, bias, activation):
        return ACTIVATIONS.get(activation, torch.clone)(x @ weight.T + bias)

    def results(function, dtype):
        own = [x.detach().to(dtype).requires_grad_() for x in leaves]
        with torch.no_grad():
            alone = function(*own, activation=activation)
        y = function(*own, activation=activation)
        return alone, y, *torch.autograd.grad(y, own, dy[..., : y.shape[-1]].to(dtype))

    for pair in zip(
        results(ck.linear, torch.float32), results(unfused, torch.float64), strict=True
    ):
        assert relative_error(*pair) < (1e-6 if precision == "highest" else 1e-3)


@on("cpu", "native", "sm_80")
def test_every_term_of_the_epilogue(device, precision):
    a, b, c, bias = (
        integers(*x, device=device, dtype=torch.float32)
        for x in ((50, 40), (96, 40), (50, 96), [96])
    )
    options = {"bias": bias, "c": c, "alpha": 2, "beta": -1, "activation": "relu"}
    expected = (2 * a.double() @ b.double().T - c + bias).relu().float()
    shifted = ck.matmul(a, b.T, **options, epilogue=lambda value, i, j: value + i - 2 * j)
    check_equal(shifted[7, 9:], expected[7, 9:] + 7 - 2 * torch.arange(9, 96, device=device))
    check_equal(ck.matmul(a, b.T, **options, out=c), expected)
    gated = ck.linear(a, b, bias, activation="swiglu", epilogue=lambda value, i, j: -value)
    torch.testing.assert_close(gated, -ck.linear(a, b, bias, activation="swiglu"))


def test_each_call_follows_the_setting(launches):
    a, b = floats(2, 64, 64, device="cpu")
    for name, dtypes in ("highest", (FP32, PARTS)), ("high", (TF32,) * 2), ("medium", (TF32,) * 2):
        with fp32_precision(name):
            ck.matmul(a, b)
            assert launches[-1].config.dtypes == dtypes
            ck.matmul(a, b[0])
            assert launches[-1].config.dtypes == (FP32, PARTS)


def test_the_larger_operand_is_read_in_place(launches, precision):
    for rows, layout in product((8, 900), ("nt", "nn", "tn", "tt")):
        operands = laid_out(floats(rows, 64, device="cpu"), floats(64, 200, device="cpu"), layout)
        launches.clear()
        ck.matmul(*operands)
        *copies, last = launches
        assert [type(x.config) for x in copies] == [RestageKernel] * (
            precision == "highest" or layout == "tn"
        )
        assert type(last.config) is GemmProblem
        assert operands[rows < 200].data_ptr() in last.pointers
