"""A user's `epilogue` in `matmul` and `linear`."""

from functools import partial

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.overrides import DryRun
from tests.support.harness import (
    blank,
    check_equal,
    check_error,
    check_guards,
    gradients,
    integers,
    normal,
    on,
    operands,
    place,
    unfused_matmul,
)

everywhere = on("cpu", "native", "sm_80")


def gated(by_row, by_column, whole, value, row, column):
    return by_row[row] * torch.sigmoid(value * by_column[column]) + whole[row, column]


def marked(value, row, column):
    """Exact on small integers."""
    return torch.where(column > row + 100, -value, value + 1000 * row + column)


def places(result):
    rows = torch.arange(result.shape[-2], device=result.device)[:, None] if result.ndim > 1 else 0
    return rows, torch.arange(result.shape[-1], device=result.device)


@everywhere
@pytest.mark.parametrize(
    ("left", "right"),
    [((300, 72), (200, 72)), ((3, 100, 72), (200, 72)), ((5, 72), (520, 72)), ((72,), (520, 72))],
)
@pytest.mark.memcheck
def test_rows_and_columns_count_within_each_matrix(device, left, right):
    a, b = integers(*left, device=device), integers(*right, device=device).mT
    product = a.double() @ b.double()
    out = blank(product.shape, torch.float32, device)
    ck.matmul(a, b, out=out, epilogue=marked)
    check_equal(out, marked(product, *places(product)).float())
    check_guards(out)


@on("cpu", "native")
def test_batches_of_both_operands(device):
    a, b = integers(2, 3, 70, 64, device=device), integers(3, 90, 64, device=device).mT
    product = a.double() @ b.double()
    found = ck.matmul(a, b, out_dtype=torch.float32, epilogue=marked)
    check_equal(found, marked(product, *places(product)).float())


@everywhere
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.memcheck
@pytest.mark.slow
def test_results_and_gradients(device, activation, deterministic_algorithms):
    (x, weight), width = operands(normal, 2 * 75, 208, 128, device), 104 if activation else 208
    captured = [place(normal(*shape, device=device)) for shape in ([75], [width], [75, width])]
    inputs = x.unflatten(0, (2, 75)), weight.T, normal(208, device=device), *captured
    dy = normal(2, 75, width, device=device)

    def fused(x, weight, bias, *captured):
        return [
            ck.linear(x, weight, bias, activation=activation, epilogue=partial(gated, *captured))
        ]

    def unfused(x, weight, bias, *captured):
        value = unfused_matmul(x.dtype, x, weight.T, bias=bias, activation=activation)
        return [gated(*captured, value, *places(value))]

    def results(function, dtype):
        own = [t.to(dtype) for t in inputs]
        return *function(*own), *gradients(function, own, [dy.to(dtype)])

    exact, baseline = results(unfused, torch.float64), results(unfused, x.dtype)
    for is_deterministic in (False, True) if activation is None else (False,):
        deterministic_algorithms(is_deterministic)
        for triple in zip(results(fused, x.dtype), exact, baseline, strict=True):
            check_error(*triple)


@pytest.fixture
def deterministic_algorithms():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@everywhere
@pytest.mark.parametrize("width", [72, 77])
@pytest.mark.memcheck
def test_tensors_of_the_results_shape_have_exact_gradients(device, width):
    """One needs no sum. One is read twice, and one is too short, so that its last row repeats."""
    x, weight, dy = (integers(*n, device=device) for n in ((70, 8), (width, 8), (70, width)))
    whole = [integers(n, width, device=device, dtype=torch.float32) for n in (70, 70, 60)]

    def epilogue(once, twice, short, value, i, j):
        return value * once[i, j] + twice[i, j] - twice[i, -1 - j] + short[i, j]

    def fused(x, weight, *whole):
        return [ck.matmul(x, weight.T, out_dtype=torch.float32, epilogue=partial(epilogue, *whole))]

    def unfused(x, weight, once, twice, short):
        value, rows = x.float() @ weight.float().T, torch.arange(70, device=device).clamp(max=59)
        return [epilogue(once, twice, short[rows], value, *places(value))]

    inputs = x, weight, *whole
    check_equal(
        *[
            function(*[t.detach().requires_grad_() for t in inputs])[0].detach()
            for function in (fused, unfused)
        ]
    )
    check_equal(*[gradients(function, inputs, [dy.float()])[2:] for function in (fused, unfused)])


def test_only_a_tensor_of_the_results_shape_goes_without_a_sum():
    def kernel(batch, rows):
        x, whole = (
            torch.empty(*n, 64, dtype=torch.bfloat16, device="meta") for n in ((batch, 64), (rows,))
        )
        whole.requires_grad_()
        with DryRun(TARGETS["sm_90"]).active() as dry_run:
            ck.linear(x, x[0], epilogue=lambda value, i, j: value + whole[i, j]).sum().backward()
        return next(x for x in dry_run.kernels if "backward" in x.name)

    assert [kernel(*sizes).direct for sizes in ((1, 64), (2, 64), (1, 63))] == [(0,), (), ()]


def test_derivatives_against_finite_differences():
    shapes = (2, 5, 4), (4, 3), (5, 1), (3,), (5,), (3,), (5, 3)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(a, b, c, bias, *captured, library=ck):
        terms = {"c": c, "bias": bias, "alpha": 0.5, "beta": -2, "activation": "silu"}
        return library.matmul(a, b, **terms, epilogue=partial(gated, *captured))

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    torch.testing.assert_close(function(*inputs), function(*inputs, library=ck.reference))


@on("cpu", "native")
def test_a_captured_tensor_may_be_the_output(device):
    a, b = integers(300, 72, device=device), integers(200, 72, device=device).mT
    out = integers(300, 200, device=device, dtype=torch.float32)
    expected = (a.double() @ b.double() + out.flip(0)).float()
    ck.matmul(a, b, out=out, epilogue=lambda value, row, column: value + out[-1 - row, column])
    check_equal(out, expected)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (5, 0, 4), (5, 3, 0)])
def test_a_size_of_zero(m, n, k):
    a, b, shift = (torch.ones(shape, requires_grad=True) for shape in ((m, k), (k, n), (7,)))
    out = ck.matmul(a, b, epilogue=lambda value, row, column: value * 2 + shift[row])
    check_equal(out, torch.ones(m, n))
    out.sum().backward()
    check_equal(shift.grad, (torch.arange(7) < m) * float(n))


def test_a_backward_whose_derivatives_ignore_the_product_does_not_keep_it():
    def products(epilogue):
        x = torch.empty(256, 256, dtype=torch.bfloat16, device="meta", requires_grad=True)
        with DryRun(TARGETS["sm_90"]).active() as dry_run:
            ck.linear(x, x, epilogue=epilogue).sum().backward()
        return {getattr(kernel, "out_dtype", None) for kernel in dry_run.kernels}

    assert "float32" not in products(lambda value, row, column: value * row)
    assert "float32" in products(lambda value, row, column: value * value)


def test_what_takes_no_epilogue_is_named():
    x = torch.ones(4, 128, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="right operand is a vector"):
        ck.matmul(x, x[0], epilogue=marked)
    with pytest.raises(TypeError, match="Int4Weight"):
        ck.linear(x, ck.pack_int4(x), epilogue=marked)
    shift = torch.ones(4, requires_grad=True)
    with pytest.raises(ValueError, match="requires a gradient"):
        ck.matmul(x, x.T, out=x[:, :4].clone(), epilogue=lambda value, i, j: value + shift[i])
