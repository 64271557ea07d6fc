"""A bad `ck.matmul` call raises before any launch, and names the cause."""

import pytest
import torch

import cute_kernels as ck
from tests.harness import check_exact_product, integers, on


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
    ],
)
def test_bad_call(launches, changes, error, message):
    good = {"a": t(4, 16), "b": t(16, 8)}
    ck.matmul(**good)  # its plan must not let the bad call through
    with pytest.raises(error, match=message):
        ck.matmul(**good | changes)
    assert len(launches) == 1


@on("native")
def test_bad_call_on_a_gpu(device):
    a = t(8, 8, device=device)
    with pytest.raises(TypeError, match=r"a is torch\.float32.*float16, torch\.bfloat16$"):
        ck.matmul(a.float(), a.float())
    with pytest.raises(ValueError, match="a is on cuda:0 but b is on cpu"):
        ck.matmul(a, a.cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_cpu_also_takes_full_precision(dtype):
    a, b = integers(5, 7, dtype=dtype, device="cpu"), integers(7, 3, dtype=dtype, device="cpu")
    result = ck.matmul(a, b)
    assert result.dtype == dtype
    check_exact_product(result, a, b)
