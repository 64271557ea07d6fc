"""`pack_int4`, its format, and `linear` on the result."""

import copy
import io
import itertools
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm import launch
from cute_kernels.gemm.int4 import format
from cute_kernels.gemm.int4.weight import dequantize
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support import signatures
from tests.support.harness import (
    ACTIVATIONS,
    VIEWS,
    check_equal,
    check_exact_product,
    check_fused,
    check_product,
    clean,
    integers,
    normal,
    on,
    param,
    place,
    poison_free_memory,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def draw_codes(n, k, group_size):
    """Scales are powers of two, so that products with `integers` are exact."""
    groups = n, -(-k // group_size)
    return torch.randint(16, (n, k)), torch.randint(-2, 2, groups).exp2(), torch.randint(16, groups)


def stands_for(codes, scale, zero, group_size):
    group = torch.arange(codes.shape[1]) // group_size
    return scale[:, group].double() * (codes - zero[:, group])


def mock_prepare(gpu, call):
    """Asserts what the kernel relies on."""
    assert min(call.m, call.n, call.k) > 0 and not call.epilogue.gated

    def kernel(x, words, out, aux):
        (bias,) = aux or [None]
        sizes = call.n, call.k, call.quantization.group_size
        assert x.shape == (call.m, call.k) and x.stride(1) == 1 and x.stride(0) % 8 == 0
        assert words.shape == format.words_shape(*sizes) and words.is_contiguous()
        assert all(t.data_ptr() % 16 == 0 and not t.is_neg() for t in (x, words, out))
        assert out.shape == (call.m, call.n) and out.is_contiguous()
        assert call.out_aligned == (call.n % 8 == 0 or 1 in (call.m, call.n))
        assert bias is None or (bias.shape == (call.n,) and not bias.is_neg())
        assert call.epilogue.bias == ("" if bias is None else plans.dtype_name(bias.dtype))
        weight = dequantize(words, *sizes, x.dtype)
        out.copy_(ck.reference.linear(x, weight, bias, activation=call.epilogue.activation))

    return kernel, ("bias",) * bool(call.epilogue.bias)


@pytest.fixture
def device(device):
    """The shared mock kernels know no packed weight."""
    if device == "cuda" or plans.gpu_for(torch.device(device)) is None:
        yield device
        return
    with patch.object(launch, "prepare_kernel", mock_prepare):
        yield device


# The format.


def test_version_1_is_pinned():
    rows, columns = torch.meshgrid(torch.arange(16), torch.arange(128), indexing="ij")
    codes = (3 * rows + columns + columns // 16 + rows // 8) % 16
    scale = torch.arange(1.0, 33.0).view(16, 2)
    state = ck.Int4Weight.from_codes(codes, scale, codes[:, :2], 64).state_dict()
    assert list(state) == ["words", "header"] and state["header"].tolist() == [1, 16, 128, 64]
    assert state["words"].shape == (1, 1, 288) and state["words"].dtype == torch.int32
    words = [word & 0xFFFFFFFF for word in state["words"].flatten().tolist()]
    assert [words[i] for i in (0, 1, 4, 16, 128)] == [
        0x29A11890,
        0x3AB229A1,
        0x4BC33AB2,
        0x5CD44BC3,
        0x6DE55CD4,
    ]
    assert [words[i] for i in (256, 257, 258, 272)] == [
        0x3F800000,
        0x41880009,
        0x40400003,
        0x40000001,
    ]


@settings(max_examples=15)
@given(st.integers(1, 35), st.integers(1, 400), st.sampled_from([32, 64, 128, 256, 384]))
def test_words_read_as_the_manual_says(n, k, group_size):
    torch.manual_seed(0)
    parts = draw_codes(n, k, group_size)
    with patch.object(format, "_CHUNK", 1):
        weight = ck.Int4Weight.from_codes(*parts, group_size)
        check_equal(weight.dequantize(torch.float64), stands_for(*parts, group_size))
    steps, strips, _ = weight.words.shape
    step, strip, h, lane, j, i, e = torch.meshgrid(
        *map(torch.arange, (steps, strips, 2, 32, 4, 4, 2)), indexing="ij"
    )
    g, q, r = lane // 4, lane % 4, i % 2
    column = 64 * h + 16 * j + 8 * (i // 2) + 2 * q + e
    code = weight.words[step, strip, 128 * h + 4 * lane + j] >> 4 * (i + 4 * e) & 15
    factor = weight.words[step, strip, 256 + 16 * (column // min(group_size, 128)) + 2 * g + r]
    value = (factor & ~15).view(FP32).double() * (code - (factor & 15))
    expected = torch.zeros(16 * strips, 128 * steps, dtype=torch.float64)
    expected[:n, :k] = stands_for(*parts, group_size)
    check_equal(value, expected[16 * strip + g + 8 * r, 128 * step + column])


@on("cpu", "native")
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("group_size", [32, 128, 256])
def test_packing_is_within_half_a_step(device, dtype, group_size):
    weight = normal(37, 300, device=device, dtype=dtype)
    weight[0], weight[1], weight[2], weight[3] = 0, weight[1].abs() + 9, -3, weight[3] * 2**-22
    packed = ck.pack_int4(torch.nn.Parameter(weight), group_size=group_size)
    restored = packed.dequantize(torch.float64)
    check_equal(packed.dequantize(dtype), restored.to(dtype))
    info = torch.finfo(dtype)
    for exact, rounded in zip(
        *(x.split(group_size, 1) for x in (weight.double(), restored)), strict=True
    ):
        step = (exact.amax(1).clamp(min=0) - exact.amin(1).clamp(max=0)) / 15
        step = step * (1 + max(info.eps, 2**-17)) + info.tiny * info.eps
        assert ((rounded - exact).abs().amax(1) <= step / 2).all()
    assert not restored[0].any()


def test_a_weight_on_the_grid_is_kept_at_any_strides():
    weight = (torch.arange(20 * 64).view(20, 64) % 16 - 5).to(BF16) * 0.375
    for view in weight, weight.T.contiguous().T:
        check_equal(ck.pack_int4(view, group_size=32).dequantize(), weight)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_group(value):
    weight = torch.ones(2, 64)
    weight[1, 40] = value
    finite = ck.pack_int4(weight, group_size=32).dequantize().isfinite()
    assert finite[0].all() and finite[1, :32].all() and not finite[1, 32:].any()


def test_a_model_is_saved_loaded_and_cast():
    def model(weight):
        layer = ck.nn.Linear(200, 24)
        del layer.weight
        layer.weight = weight
        return torch.nn.Sequential(layer).half().requires_grad_(False)

    packed = ck.pack_int4(torch.randn(24, 200), group_size=64)
    words, source = packed.words.clone(), model(packed)
    check_equal(packed.words, words)
    torch.save(source.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    x = normal(3, 200, device="cpu", dtype=FP16)
    for weight, assign in [
        (ck.Int4Weight(24, 200, 64), False),
        (ck.Int4Weight(24, 200, 64, device="meta"), True),
        (ck.Int4Weight.from_state_dict(state, "0.weight."), False),
    ]:
        (loaded := model(weight)).load_state_dict(state, assign=assign)
        check_equal(copy.deepcopy(loaded)(x), source(x))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"header": torch.tensor([3, 16, 128, 128])}, "format's version"),
        ({"header": torch.tensor([1, 32, 128, 128])}, "words is torch.int32 of shape"),
        ({"header": torch.tensor([1, 16, 128, 48])}, "group_size is 48"),
        ({"words": torch.zeros(1, 1, 272)}, "words is torch.float32"),
        ({"header": None}, "has no 'header'"),
    ],
)
def test_a_bad_state_is_refused(change, message):
    weight = ck.Int4Weight(16, 128)
    state = {key: x for key, x in (weight.state_dict() | change).items() if x is not None}
    for load in ck.Int4Weight.from_state_dict, lambda x: weight.load_state_dict(x, strict=False):
        with pytest.raises(ValueError, match=message):
            load(state)


def test_other_sizes_are_refused_even_where_the_words_would_fit():
    with pytest.raises(ValueError, match=r"\(15, 100, 256\), but this Int4Weight has"):
        ck.Int4Weight(16, 128).load_state_dict(ck.Int4Weight(15, 100, 256).state_dict())


# The product.


def check_linear(m, n, k, group_size, dtype, device):
    parts = draw_codes(n, k, group_size)
    weight = ck.Int4Weight.from_codes(*parts, group_size).to(device)
    x = integers(m, k, device=device, dtype=dtype)
    poison_free_memory(device, 2 * m * n)
    check_exact_product(ck.linear(place(x), weight), x, stands_for(*parts, group_size).to(device).T)
    weight = ck.pack_int4(normal(n, k, device=device, dtype=dtype), group_size=group_size)
    x = normal(m, k, device=device, dtype=dtype)
    check_product(ck.linear(place(x, guard=0), weight), x, weight.dequantize(dtype).T)


@on("cpu", "mock", "native", "sm_86")
@pytest.mark.parametrize(
    "m, n, k, group_size, dtype",
    [
        (1, 512, 384, 128, BF16),
        (16, 264, 1024, 256, BF16),
        (300, 136, 320, 64, BF16),
        pytest.param(7, 131, 333, 32, FP16, marks=pytest.mark.memcheck),
        pytest.param(7, 1, 1, 32, FP16, marks=pytest.mark.memcheck),
    ],
)
def test_products(device, m, n, k, group_size, dtype):
    check_linear(m, n, k, group_size, dtype, device)


@on("native", "sm_86")
def test_a_decode_step_of_real_size(device):
    check_linear(64, 4096, 4096, 128, BF16, device)


@pytest.mark.parametrize(
    "device, activation",
    [param(*pair) for pair in itertools.product(["cpu", "mock"], [None, *ACTIVATIONS])]
    + [param("native", "gelu"), param("sm_86", "swiglu")],
    indirect=["device"],
)
def test_bias_and_activation(device, activation):
    weight = ck.pack_int4(normal(144, 256, device=device) / 16)
    x, bias = normal(2, 8, 256, device=device), normal(144, device=device)
    for view in bias, bias[None], bias[:1], torch._neg_view(bias), bias.repeat(2)[::2]:
        out = ck.linear(x, weight, view, activation=activation)
        check_fused(out, x, weight.dequantize().T, bias=view, activation=activation)


@on("cpu", "mock", "native")
def test_views(device):
    weight = ck.pack_int4(normal(264, 256, device=device))
    x = normal(2, 4, 2, 256, device=device)
    expected = ck.linear(x, weight)
    for view in VIEWS.values():
        check_product(ck.linear(view(x), weight), clean(view(x)), weight.dequantize().T)
    weight.words = torch.stack([weight.words] * 2, dim=3)[..., 1]
    check_equal(ck.linear(x, weight), expected)


@on("cpu", "native")
def test_vectors_and_empty_sizes(device):
    for *batch, n, k in (8, 40), (0, 8, 40), (3, 0, 40), (2, 3, 8, 0):
        weight = ck.pack_int4(normal(n, k, device=device))
        x, bias = normal(*batch, k, device=device), normal(n, device=device)
        check_fused(ck.linear(x, weight, bias), x, weight.dequantize().T, bias=bias)


@pytest.mark.parametrize("gpu", ["sm_86", "sm_90"])
def test_calls_fit_the_real_kernels_and_copy_no_aligned_view(gpu):
    weight, launched = ck.Int4Weight(100, 256, 64), []
    x = torch.empty(2, 8, 512, dtype=BF16)[..., :256]
    with (
        patch.object(plans, "gpu_for", lambda device: TARGETS[gpu]),
        patch.object(compiler, "load", signatures.checking_load(launched)),
        patch.object(torch.Tensor, "copy_", None),
        patch.dict(plans.PLANS, clear=True),
    ):
        ck.linear(x, weight)
        ck.linear(x[0, 0], weight, torch.empty(100), activation="geglu")
    assert len(launched) == 3


@on("cpu", "native")
def test_autocast_and_compiled_calls(device):
    weight = ck.pack_int4(normal(264, 256, device=device))
    x = normal(16, 256, device=device, dtype=FP32)
    expected = ck.linear(x.to(BF16), weight)
    torch.compiler.reset()
    compiled = torch.compile(ck.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autocast(device, BF16):
        check_equal(ck.linear(x, weight), expected)
        check_equal(compiled(x, weight), expected)


@on("native")
def test_cuda_graph(device):
    weight = ck.pack_int4(normal(264, 256, device=device))
    x = normal(16, 256, device=device)
    ck.linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ck.linear(x, weight)
    x.normal_()
    graph.replay()
    check_equal(out, ck.linear(x, weight))


def test_errors():
    weight, x = ck.Int4Weight(7, 64), torch.ones(2, 64)
    codes, scale, zero = draw_codes(4, 64, 32)
    build = ck.Int4Weight.from_codes
    for call, error, message in [
        (lambda: ck.pack_int4(x.int()), TypeError, "weight is torch.int32"),
        (lambda: ck.pack_int4(x[0]), ValueError, r"weight has shape \(64,\)"),
        (lambda: ck.pack_int4(x, group_size=96), ValueError, "group_size is 96"),
        (lambda: ck.pack_int4(x, group_size=None), TypeError, "group_size must be an int"),
        (lambda: build(codes - 8, scale, zero, 32), ValueError, "codes has values from -8"),
        (lambda: build(codes, scale, zero.float(), 32), TypeError, "zero is torch.float32"),
        (lambda: build(codes, scale.T, zero, 32), ValueError, r"scale has shape \(2, 4\)"),
        (lambda: weight.dequantize(torch.int8), TypeError, "dtype is torch.int8"),
        (lambda: ck.linear(x[:, :63], weight), ValueError, r"x has shape \(2, 63\)"),
        (lambda: ck.linear(x.int(), weight), TypeError, "x is torch.int32"),
        (lambda: ck.linear(x.half().to("meta"), weight), ValueError, "weight is on cpu"),
        (lambda: ck.linear(x, weight, x[0]), ValueError, "bias has shape"),
        (lambda: ck.linear(x, weight, 1.0), TypeError, "bias must be a torch.Tensor"),
        (lambda: ck.linear(x, weight, activation="swiglu"), ValueError, "even number of rows"),
    ]:
        with pytest.raises(error, match=message):
            call()
