"""A bad `ck.matmul` or `ck.linear` call raises before any launch, and names the cause."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import overrides
from cute_kernels.runtime.gpu import TARGETS
from tests.support.harness import check_exact_product, integers, on


def t(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"a": [[1.0]]}, TypeError, "a must be a torch.Tensor, got list"),
        ({"b": None}, TypeError, "b must be a torch.Tensor"),
        ({"out": 0}, TypeError, "out must be a torch.Tensor"),
        ({"a": t()}, ValueError, "at least one dimension"),
        ({"b": t(9, 8)}, ValueError, "inner sizes 16 and 9"),
        ({"b": t(9)}, ValueError, "inner sizes 16 and 9"),
        ({"a": t(2, 4, 16), "b": t(3, 16, 8)}, ValueError, "batch sizes 2 and 3"),
        ({"b": t(16, 8).half()}, TypeError, "a is torch.bfloat16 but b is torch.float16"),
        ({"a": t(4, 16).int(), "b": t(16, 8).int()}, TypeError, "supported dtypes are"),
        ({"b": t(16, 8, device="meta")}, ValueError, "a is on cpu but b is on meta"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16"),
        ({"out_dtype": "float32"}, TypeError, "out_dtype is 'float32'"),
        ({"out": t(4, 8).half()}, TypeError, "out is torch.float16"),
        ({"out": t(4, 8), "out_dtype": torch.float32}, TypeError, "must agree"),
        ({"out": t(1, 4, 8)}, ValueError, r"out has shape \(1, 4, 8\).*\(4, 8\)"),
        ({"out": t(4, 8, device="meta")}, ValueError, "out is on meta"),
        ({"out": t(8).expand(4, 8)}, ValueError, "share memory"),
        ({"out": t(20).unfold(0, 8, 4)}, ValueError, "share memory"),
        ({"out": t(4, 8).requires_grad_()}, ValueError, "out requires a gradient"),
        ({"out": t(4, 8), "bias": t(8).requires_grad_()}, ValueError, "bias requires a gradient"),
        ({"bias": 1.0}, TypeError, "bias must be a torch.Tensor"),
        ({"bias": t(4)}, ValueError, r"bias has shape \(4,\).*\(4, 8\)"),
        ({"bias": t(4, 8)}, ValueError, "must be a vector"),
        ({"bias": t(8).int()}, TypeError, "bias is torch.int32"),
        ({"bias": t(8, device="meta")}, ValueError, "bias is on meta"),
        ({"c": [0.0]}, TypeError, "c must be a torch.Tensor"),
        ({"c": t(1, 4, 8)}, ValueError, r"c has shape \(1, 4, 8\)"),
        ({"c": t(5, 8), "beta": 0}, ValueError, r"c has shape \(5, 8\)"),
        ({"c": t(4, 8).bool()}, TypeError, "c is torch.bool"),
        ({"c": t(4, 8, device="meta")}, ValueError, "c is on meta"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'.*gelu_tanh"),
        ({"activation": torch.relu}, ValueError, "must be None or one of"),
        ({"activation": "swiglu"}, ValueError, "Only linear"),
        ({"alpha": "2"}, TypeError, "alpha is '2'"),
        ({"alpha": t(1)}, TypeError, r"alpha is a tensor of shape \(1,\)"),
        ({"beta": None}, TypeError, "beta is None"),
        ({"beta": t().requires_grad_()}, ValueError, "beta requires a gradient"),
    ],
)
def test_bad_call(launches, changes, error, message):
    good = {"a": t(4, 16), "b": t(16, 8)}
    ck.matmul(**good)  # its plan must not let the bad call through
    with pytest.raises(error, match=message):
        ck.matmul(**good | changes)
    assert len(launches) == 1


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"x": None}, TypeError, "x must be a torch.Tensor"),
        ({"x": t()}, ValueError, r"x has shape \(\)"),
        ({"weight": t(16, 8)}, ValueError, r"x has shape \(4, 16\) and weight \(16, 8\)"),
        ({"weight": t(2, 8, 16)}, ValueError, "out_features, in_features"),
        ({"weight": t(8, 16).float()}, TypeError, "x is torch.bfloat16 but weight is"),
        ({"weight": t(7, 16), "activation": "geglu"}, ValueError, "even number of rows"),
        ({"bias": t(4), "activation": "swiglu"}, ValueError, r"bias has shape \(4,\)"),
        ({"activation": "glu"}, ValueError, "activation is 'glu'.*swiglu"),
    ],
)
def test_bad_linear(launches, training, changes, error, message):
    good = {"x": t(4, 16).requires_grad_(training), "weight": t(8, 16)}
    ck.linear(**good)
    with pytest.raises(error, match=message):
        ck.linear(**good | changes)
    assert len(launches) == 1


def test_bad_module():
    with pytest.raises(ValueError, match="activation is 'glu'"):
        ck.nn.Linear(8, 8, activation="glu")
    with pytest.raises(ValueError, match="even number of rows"):
        ck.nn.Linear(8, 7, activation="swiglu")


@on("native")
def test_bad_call_on_a_gpu(device):
    a = t(8, 8, device=device)
    with pytest.raises(TypeError, match=r"a is torch\.float64.*bfloat16, torch\.float32$"):
        ck.matmul(a.double(), a.double())
    with pytest.raises(TypeError, match=r"x is torch\.float64.*bfloat16, torch\.float32$"):
        ck.linear(a.double(), a.double())
    with pytest.raises(TypeError, match=r"c is torch\.float64.*bfloat16, torch\.float32$"):
        ck.matmul(a, a, c=a.double())
    with pytest.raises(ValueError, match="a is on cuda:0 but b is on cpu"):
        ck.matmul(a, a.cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_cpu_also_takes_full_precision(dtype):
    a, b = integers(5, 7, dtype=dtype, device="cpu"), integers(7, 3, dtype=dtype, device="cpu")
    result = ck.matmul(a, b)
    assert result.dtype == dtype
    check_exact_product(result, a, b)


def kernels_of(function, *shapes):
    """Planned for a GPU, on tensors without memory."""
    with overrides.DryRun(TARGETS["sm_90"]).active() as dry_run:
        function(*(t(*shape, device="meta") for shape in shapes))
    return list(dry_run.kernels)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2**31 - 1, 8), (8, 8)),
        ((8, 8), (8, 2**31)),
        ((8, 2**32), (2**32, 8)),
        ((2**31, 8, 8), (2**31, 8, 8)),
    ],
)
def test_a_size_past_32_bits_is_refused(shapes):
    with pytest.raises(ValueError, match=r"at most 2\^31 - 2\^16"):
        kernels_of(ck.matmul, *shapes)


def test_batches_fold_into_rows_only_below_the_limit():
    assert [kernel.batched for kernel in kernels_of(ck.matmul, (2, 2**29, 8), (8, 8))] == [False]
    assert [kernel.batched for kernel in kernels_of(ck.matmul, (4, 2**29, 8), (8, 8))] == [True]
