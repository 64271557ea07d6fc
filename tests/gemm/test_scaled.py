"""`scaled_matmul` against fp64, for each pair of operands and each kind of scale."""

from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import (
    E4M3,
    E5M2,
    Quantized,
    ScaledCase,
    check_equal,
    check_scaled,
    check_scaled_matmul,
    integers,
    normal,
    on,
    place,
    quantized,
    scaled_matmul,
)

everywhere = on("cpu", "mock", "native", "sm_86")
host_side = on("cpu", "mock", "native")
INT8, FP16, BF16, FP32 = torch.int8, torch.float16, torch.bfloat16, torch.float32
TENSOR, ROW, COLUMN, BLOCK = (), (1, None), (None, 1), (128, 128)


def case(a, b, scale_a, scale_b, **rest):
    """Ragged in every size, and with several blocks in each."""
    return ScaledCase(200, 264, 409, dtype=a, b_dtype=b, scale_a=scale_a, scale_b=scale_b, **rest)


CASES = {
    "fp8 tensor": case(E4M3, E4M3, TENSOR, TENSOR),
    "fp8 row": case(E5M2, E4M3, ROW, COLUMN, out_dtype=FP32),
    "fp8 block": case(E4M3, E4M3, (1, 128), BLOCK),
    "fp8 other blocks": case(E4M3, E5M2, BLOCK, (128, 1), out_dtype=FP16),
    "fp8 fast": case(E5M2, E5M2, (128, None), (None, 128), fast_accum=True),
    "int8 row": case(INT8, INT8, ROW, COLUMN, bias=True, activation="gelu"),
    "int8 zeros": case(INT8, INT8, ROW, COLUMN, zero_a=ROW, zero_b=COLUMN, out_dtype=FP32),
    "int8 one zero": case(INT8, INT8, TENSOR, None, zero_a=TENSOR, out_layout="t"),
    "int8 block": case(INT8, INT8, (1, 128), BLOCK),
    "bf16 int8 along n": case(BF16, INT8, None, COLUMN, zero_b=COLUMN, bias=True),
    "fp16 int8 groups": case(FP16, INT8, None, (128, 1), zero_b=(128, 1), rounds=True),
    "fp16 fp8 along k": case(FP16, E5M2, None, ROW, layout="tn", out_dtype=FP16, rounds=True),
    "bf16 fp8 block": case(BF16, E4M3, None, BLOCK, activation="relu", rounds=True),
}
# The kernel does not apply these, so the operands are dequantized first.
UNFUSED = {
    "fp8 along k": case(E4M3, E4M3, COLUMN, ROW, rounds=True),
    "int8 zeros in blocks": case(INT8, INT8, (1, 128), COLUMN, zero_a=(1, 128), rounds=True),
    "bf16 int8 elementwise": case(BF16, INT8, None, (1, 1), rounds=True),
}


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_every_kind(device, name):
    check_scaled_matmul(CASES[name], device)


@on("sm_89")
@pytest.mark.parametrize("name", ["fp8 row", "fp8 block", "fp8 fast"])
def test_fp8_instructions_of_ada(device, name):
    check_scaled_matmul(CASES[name], device)


@everywhere
@pytest.mark.parametrize("name", ["fp8 block", "int8 zeros", "bf16 int8 along n"])
def test_few_rows(device, name):
    for m in 2, 7:
        check_scaled_matmul(replace(CASES[name], m=m, k=4100), device)


@host_side
@pytest.mark.parametrize("name", UNFUSED)
def test_scales_that_are_not_fused(device, name):
    check_scaled_matmul(UNFUSED[name], device)


@on("mock")
@pytest.mark.parametrize("name", CASES | UNFUSED)
def test_every_layout_and_narrow_size(device, name):
    base = (CASES | UNFUSED)[name]
    for layout, batch in ("nn", (2,)), ("tt", (2, 3)), ("tn", (2, 1, 3)):
        check_scaled_matmul(replace(base, m=9, n=130, k=129, layout=layout, batch=batch), device)
    for m, n, k in (1, 33, 140), (33, 1, 140), (33, 20, 1):
        check_scaled_matmul(replace(base, m=m, n=n, k=k), device)


@on("native", "sm_86")
@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["fp8 row", "fp8 block"])
def test_no_scale_or_bias_is_read_past_its_end(device, name):
    check_scaled_matmul(replace(CASES[name], m=8352, n=136, k=272, bias=True, guard=0), device)


@everywhere
def test_int8_sums_are_exact(device):
    """Beyond 2^24, where a sum in fp32 would round, with each term at its largest."""
    a, b = replace(CASES["int8 zeros"], m=7, k=4100).draw(normal, device)
    a.values[0], a.zero[0], b.values[:, 0], b.zero[:, 0] = -128, 127, 127, -128
    a.values[1], a.zero[1], b.values[:, 1], b.zero[:, 1] = a.values[1] | 64, -128, 126, -127
    a, b = (x._replace(scale=torch.ones_like(x.scale)) for x in (a, b))
    check_scaled(scaled_matmul(a, b, out_dtype=FP32), a, b, exact=True)


@on("cpu", "native", "sm_86", "sm_89")
def test_fp8_error_is_flat_in_k(device):
    """Products are multiples of 2^-8 and sums stay under 2^16, so only the tensor cores round."""

    def error(k):
        a, b = (Quantized((0.5 + torch.rand(64, k) / 2).to(E4M3).to(device)) for _ in "ab")
        b = Quantized(b.values.T)
        ratio = scaled_matmul(a, b, out_dtype=FP32) / (a.real() @ b.real())
        return (ratio - 1).abs().max().item()

    assert error(65536) <= min(2 * error(4096), 2**-10)


@host_side
@pytest.mark.parametrize("name", ["fp8 block", "bf16 int8 along n"])
def test_misaligned_operands(device, name):
    def misaligned(a, b, **options):
        shifted = a._replace(values=place(a.values, shift=1))
        odd_pitch = b._replace(values=b.values.T.contiguous().T)
        scaled_matmul(shifted, odd_pitch, **options)

    check_scaled_matmul(CASES[name], device, misaligned)


@host_side
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (INT8, INT8), (FP16, INT8)], ids=str)
@pytest.mark.parametrize("shape", [(0, 5, 8, 16), (2, 0, 8, 16), (2, 5, 0, 16), (2, 5, 8, 0)])
def test_a_size_of_0(device, dtypes, shape):
    batch, m, n, k = shape
    a = quantized(integers, (batch, m, k), dtypes[0], device, None if dtypes[0] == FP16 else ROW)
    b = quantized(integers, (k, n), dtypes[1], device, BLOCK)
    bias = integers(n, device=device)
    result = scaled_matmul(a, b, bias=bias, activation="relu")
    check_equal(result, bias.relu().expand(batch, m, n))


@host_side
def test_scales_of_any_type(device):
    a, b = CASES["fp8 tensor"].draw(integers, device)
    a, b = a.values, b.values
    two = torch.tensor(2.0, device=device)
    expected = ck.scaled_matmul(a, b, two, two)
    rows = two.expand(len(a), 1)
    for scale in (
        2,
        2.0,
        two.cpu().numpy()[()],
        two.cpu(),
        rows,
        rows.half(),
        torch._neg_view(-rows),
    ):
        check_equal(ck.scaled_matmul(a, b, scale, two.double()), expected)


@everywhere
@pytest.mark.parametrize("size_a, size_b", [(1e-36, 1), (1, 1e-36), (1e-18, 1e-18)])
@pytest.mark.parametrize(
    "dtype, block_a, block_b",
    [
        (E4M3, (1, 128), BLOCK),
        (E4M3, BLOCK, (128, 1)),
        (INT8, (1, 128), BLOCK),
        (E4M3, ROW, COLUMN),
    ],
    ids=["fp8 block", "fp8 other blocks", "int8 block", "fp8 row"],
)
def test_scales_whose_product_is_subnormal(device, dtype, block_a, block_b, size_a, size_b):
    a, b = size_a * torch.randn(256, 1024), size_b * torch.randn(128, 1024).T
    a, b = (
        Quantized(*(x.to(device) for x in ck.reference.quantize(real, dtype, block=block)[:2]))
        for real, block in ((a, block_a), (b, block_b))
    )
    exact = a.real() @ b.real()
    assert (scaled_matmul(a, b) - exact).norm() < 2**-8 * exact.norm()
