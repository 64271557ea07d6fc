"""The gradients of `x` and `bias` through a weight in int4, int8 or fp8."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm.int4.unpack import unpack
from tests.gemm.test_int4 import draw_codes
from tests.support.harness import E4M3, check_equal, integers, normal, on
from tests.support.harness_8bit import relative_error
from tests.support.option_harness import guarded_allocations

every_kernel = on("cpu", "native", "sm_80")


def gradients(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(*leaves)
    dy = (torch.arange(y.numel(), device=y.device) % 5 - 2).view(y.shape).to(y.dtype)
    return torch.autograd.grad(y, leaves, dy)


def check_exact(function, matrix, x, bias):
    exact = gradients(lambda x, bias: x @ matrix.double() + bias, x.double(), bias.double())
    check_equal(gradients(function, x, bias), (exact[0].to(x.dtype), exact[1].to(bias.dtype)))


@on("native", "sm_80")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_unpacked_matrix_is_the_dequantized_one(device, dtype):
    for n, k, size in (40, 300, 32), (17, 128, 64), (100, 700, 256):
        weight = ck.pack_int4(normal(n, k, device=device, dtype=torch.float32), group_size=size)
        with guarded_allocations():
            found = unpack(weight.words, size, dtype)
        check_equal(found[:n, :k], weight.dequantize(dtype))


@every_kernel
def test_int4(device):
    for shape, n in ((3, 7, 200), 45), ((200,), 48), ((0, 200), 48), ((5, 200), 0), ((5, 0), 8):
        weight = ck.Int4Weight.from_codes(*draw_codes(n, shape[-1], 64), 64).to(device)
        x, bias = integers(*shape, device=device), integers(n, device=device).float()
        check_exact(lambda x, bias, w=weight: ck.linear(x, w, bias), weight.dequantize().T, x, bias)


@every_kernel
@pytest.mark.parametrize(
    "dtype, sizes", [(torch.int8, (1, 144)), (E4M3, (2, 2)), (E4M3, ())], ids=str
)
def test_8_bits(device, dtype, sizes):
    values = integers(144, 256, device=device).to(dtype).T
    scale = torch.randint(-2, 2, sizes, device=device).exp2()
    zero = torch.randint(-3, 4, sizes, device=device) if dtype == torch.int8 else None
    matrix = ck.reference.scaled_matmul(
        torch.eye(256, device=device), values, None, scale, zero_b=zero, out_dtype=torch.float32
    )

    def layer(x, bias):
        return ck.scaled_matmul(x, values, None, scale, zero_b=zero, bias=bias)

    check_exact(layer, matrix, integers(2, 30, 256, device=device), integers(144, device=device))


def test_a_batch_of_weights_and_a_wider_result():
    b, x = integers(3, 16, 8, device="cpu").char(), integers(5, 16, device="cpu")

    def layer(x, bias):
        return ck.scaled_matmul(x, b, None, 0.5, bias=bias, out_dtype=torch.float32)

    check_exact(layer, b / 2, x, integers(8, device="cpu"))


@on("cpu", "native")
def test_activations(device):
    """An op keeps its activation in a graph that was traced without gradients."""
    weight = ck.pack_int4(normal(48, 128, device=device) / 8)
    values, scale, _ = ck.quantize(weight.dequantize().T, torch.int8, block=(None, 1))
    x, bias, ops = normal(20, 128, device=device), normal(48, device=device), torch.ops.cute_kernels
    factors = None, scale, None, None
    for activation, layer in [
        ("swiglu", lambda x, b: ck.linear(x, weight, b, activation="swiglu")),
        ("gelu", lambda x, b: ops.int4_linear(x, weight.words, b, *weight.sizes, "gelu")),
        ("silu", lambda x, b: ck.scaled_matmul(x, values, None, scale, bias=b, activation="silu")),
        ("silu", lambda x, b: ops.scaled_matmul(x, values, *factors, b, "silu", False, x.dtype)),
    ]:

        def exact(x, bias, activation=activation):
            return ck.reference.linear(x, weight.dequantize().double(), bias, activation=activation)

        pairs = gradients(layer, x, bias), gradients(exact, x.double(), bias.double())
        assert max(map(relative_error, *pairs)) < 0.015


def test_an_adapter_below_an_int4_layer_learns():
    weight, x = ck.pack_int4(torch.randn(16, 32) / 6), torch.randn(64, 32)
    target, adapter = ck.linear(2 * x, weight), torch.zeros(32, 32, requires_grad=True)
    optimizer, losses = torch.optim.Adam([adapter], 0.03), []
    for _ in range(60):
        with torch.autocast("cpu"):
            losses.append((ck.linear(x + x @ adapter, weight) - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 50
