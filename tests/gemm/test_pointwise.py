"""The activation kernels that training uses, on their own."""

import pytest
import torch

from cute_kernels.gemm.activation import activate
from cute_kernels.gemm.kernels.config import ActivationKernel
from cute_kernels.reference.gemm import ACTIVATIONS
from cute_kernels.runtime import compiler
from tests.support.harness import on


@on("cpu", "mock", "native")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "dtype, shape",
    [(torch.bfloat16, (3, 37, 112)), (torch.float16, (301, 26)), (torch.float32, (64, 18))],
)
def test_against_fp64(device, activation, dtype, shape):
    x = (4 * torch.randn(shape, device=device)).to(dtype).requires_grad_()
    exact_x = x.detach().double().requires_grad_()
    y, exact_y = activate(x, activation), ACTIVATIONS[activation](exact_x)
    dy = torch.randn_like(y)
    y.backward(dy)
    exact_y.backward(dy.double())
    torch.testing.assert_close(y, exact_y.to(dtype))
    torch.testing.assert_close(x.grad, exact_x.grad.to(dtype))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("backward", [False, True])
def test_the_widest_kernel_moves_whole_vectors_and_does_not_spill(target, backward):
    build = compiler.build(ActivationKernel("bfloat16", "geglu", True, backward), target)
    assert build.resources.spill_bytes == 0
    assert build.ptx.count("ld.global") == build.ptx.count("ld.global.v4") == 2 + backward
