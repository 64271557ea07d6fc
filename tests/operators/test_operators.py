"""Configs, and what their operators compute and refuse."""

import dataclasses
import logging
import pickle

import numpy as np
import pytest
import torch

import cute_kernels as ck
from cute_kernels.operators.api import operator_for
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import TARGETS, forced_arch, named_gpu
from tests.support import harness

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GEMM, ATTENTION = ck.GemmConfig(), ck.AttentionConfig(heads=4, dim=64, kv_heads=2)
# The arithmetic has its own tests, so these run on one GPU back end.
BACK_ENDS = pytest.mark.parametrize(
    "device", [harness.param(name) for name in ("cpu", "mock", "native")], indirect=True
)


def unbuilt(config, device="cpu", **changes):
    """Its kernels compile as they are used, which spares a test all the others."""
    gpu = plans.gpu_for(torch.device(device, 0)) or TARGETS["sm_90"]
    return operator_for(dataclasses.replace(config, **changes), gpu)


def normal(*shape, dtype=BF16, device="cpu"):
    return torch.randn(shape, device=device).to(dtype)


def qkv(device="cpu"):
    return [normal(2, n, heads, 64, device=device) for n, heads in ((24, 4), (40, 2), (40, 2))]


def test_equal_problems_have_equal_configs():
    spelled = ck.AttentionConfig(
        heads=np.int64(4), dim=64, kv_heads=4, v_dim=64, dtype="float16", window=[3, None], scale=1
    )
    plain = ck.AttentionConfig(heads=4, dim=64, dtype=FP16, window=(3, None), scale=1.0)
    assert repr(spelled) == repr(plain) and len({spelled, plain}) == 1
    assert ck.GemmConfig(out_dtype=BF16) == pickle.loads(pickle.dumps(GEMM))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plain.heads = 8


@pytest.mark.parametrize(
    ("config", "field", "value"),
    [
        (GEMM, "dtype", FP32),
        (GEMM, "out_dtype", FP16),
        (GEMM, "a_layout", "nt"),
        (GEMM, "bias", True),
        (GEMM, "batched", 1),
        (GEMM, "alpha", "2"),
        (GEMM, "beta", 0.5),
        (GEMM, "activation", "tanh"),
        (ck.GemmConfig(b_layout="column_major", activation="geglu"), "batched", True),
        (ATTENTION, "heads", 0),
        (ATTENTION, "heads", 4.0),
        (ATTENTION, "kv_heads", 3),
        (ATTENTION, "dim", 520),
        (ATTENTION, "layout", "sbhd"),
        (ATTENTION, "causal", "bottom"),
        (ATTENTION, "scale", float("nan")),
        (ATTENTION, "window", (-1, 0)),
        (ATTENTION, "softcap", 0),
        (ATTENTION, "dropout_p", 2),
        (ATTENTION, "sinks", torch.zeros(4)),
        (ck.AttentionConfig(heads=1, dim=8, layout="thd"), "kv_valid", True),
    ],
)
def test_a_bad_field_is_named(config, field, value):
    with pytest.raises((TypeError, ValueError), match=field):
        dataclasses.replace(config, **{field: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": {"heads": 4}, "target": "sm_90"}, "GemmConfig or an AttentionConfig"),
        ({"config": GEMM}, "no CUDA GPU, so a target must be given"),
        ({"config": GEMM, "target": "sm_75"}, "target is 'sm_75'.*sm_80"),
        ({"config": GEMM, "target": "sm_80", "tune": "yes"}, "tune is 'yes'"),
        ({"config": GEMM, "target": "sm_80", "jobs": 0}, "jobs is 0"),
    ],
)
def test_compile_names_a_bad_argument(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises((TypeError, ValueError), match=message):
        ck.compile(**arguments)


def test_compile_builds_for_the_target_and_shows_what_it_built(caplog):
    config = ck.AttentionConfig(heads=2, dim=16, kv_valid=True)
    with forced_arch(None):
        op = ck.compile(config, target="sm_86")
    caplog.set_level(logging.INFO, "cute_kernels")
    caplog.clear()
    assert list(op.ptx) == list(op.resources) == [kernel.name for kernel in op.kernels]
    assert caplog.messages == []
    for name, ptx in op.ptx.items():
        assert ".target sm_86" in ptx and f".entry {name}_0(" in ptx
        assert 0 < op.resources[name].registers <= 255
    assert any("mma.sync" in ptx for ptx in op.ptx.values())


def test_a_named_target_is_narrowed_like_an_installed_one():
    with forced_arch("sm_86"):
        gpu = named_gpu("sm_90")
    assert (gpu.target, gpu.arch, gpu.smem_limit) == ("sm_90a", 80, 99 * 1024)


def test_an_operator_refuses_another_gpu(launches):
    with pytest.raises(ValueError, match=r"is sm_90a.*the operator's target is sm_80"):
        operator_for(GEMM, TARGETS["sm_80"])(normal(8, 8), normal(8, 8))
    assert launches == []


@pytest.mark.parametrize(
    ("field", "arguments"),
    [
        ("dtype", {"b": normal(16, 8, dtype=FP16)}),
        ("dtype", {"out": normal(3, 8, dtype=FP32)}),
        ("a_layout", {"a": normal(16, 3).T}),
        ("b_layout", {"b": normal(8, 16).T}),
        ("batched", {"a": normal(2, 3, 16)}),
        ("aligned", {"b": normal(16, 7)}),
        ("aligned", {"out": normal(3, 9)[:, :8]}),
        ("bias", {"bias": normal(8)}),
        ("c", {"c": normal(3, 8)}),
    ],
)
def test_a_gemm_names_the_field_that_an_input_does_not_match(field, arguments):
    with pytest.raises((TypeError, ValueError), match=f"but the config has {field}="):
        unbuilt(GEMM)(**{"a": normal(3, 16), "b": normal(16, 8)} | arguments)


@pytest.mark.parametrize(
    ("field", "changes", "arguments"),
    [
        ("dtype", {"dtype": FP16}, {}),
        ("dtype", {}, {"out": normal(2, 24, 4, 64, dtype=FP16)}),
        ("heads", {"heads": 8}, {}),
        ("kv_heads", {"kv_heads": 1}, {}),
        ("dim", {"dim": 32}, {}),
        ("v_dim", {"v_dim": 32}, {}),
        ("layout", {"layout": "thd"}, {}),
        ("layout", {}, {"cu_seqlens_q": torch.zeros(2, dtype=torch.int32)}),
        ("kv_valid", {"kv_valid": True}, {}),
        ("sinks", {}, {"sinks": normal(4)}),
        ("bias", {"bias": FP32}, {"bias": normal(24, 40)}),
    ],
)
def test_an_attention_names_the_field_that_an_input_does_not_match(field, changes, arguments):
    with pytest.raises((TypeError, ValueError), match=f"but the config has {field}="):
        unbuilt(ATTENTION, **changes)(*qkv(), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"causal": True}, "takes no causal"),
        ({"out": normal(2, 24, 4, 32)}, "out has shape"),
        ({"out": normal(1, 24, 4, 64).expand(2, -1, -1, -1)}, "share memory"),
        ({"out": normal(2, 24, 4, 64, device="meta")}, "out is on meta"),
        ({"out": normal(2, 24, 4, 64).requires_grad_()}, "out requires a gradient"),
    ],
)
def test_an_attention_refuses_other_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        unbuilt(ATTENTION)(*qkv(), **arguments)


def assert_same_with_gradients(op, function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = [(y := call(*leaves), *torch.autograd.grad(y, leaves, y)) for call in (op, function)]
    assert all(map(torch.equal, *results))


def test_a_gemm_is_matmul(launches):
    terms = {"alpha": 0.5, "beta": 2.0, "activation": "gelu", "out_dtype": FP32}
    op = unbuilt(GEMM, batched=True, bias=BF16, c=FP32, **terms)
    inputs = a, b, bias, c = normal(2, 3, 16), normal(2, 16, 8), normal(8), normal(2, 3, 8).float()
    assert_same_with_gradients(
        lambda a, b, bias, c: op(a, b, bias=bias, c=c),
        lambda a, b, bias, c: ck.matmul(a, b, bias=bias, c=c, **terms),
        inputs,
    )
    expected = ck.matmul(a, b, bias=bias, c=c, **terms)
    assert op(a, b, bias=bias, c=c, out=c) is c and torch.equal(c, expected)


def test_a_gated_gemm_is_linear(launches):
    op = unbuilt(GEMM, b_layout="column_major", activation="swiglu")
    x, weight, out = normal(3, 16), normal(32, 16), normal(3, 16)
    assert op(x, weight.T, out=out) is out
    assert torch.equal(out, ck.linear(x, weight, activation="swiglu"))
    assert_same_with_gradients(
        lambda x, w: op(x, w.T), lambda x, w: ck.linear(x, w, activation="swiglu"), [x, weight]
    )


def test_an_attention_is_flash_attention(launches):
    options = {"causal": "top_left", "scale": 0.3, "window": (9, 0), "softcap": 5.0}
    valid = torch.rand(2, 40) < 0.8
    op = unbuilt(ATTENTION, layout="bhsd", kv_valid=True, bias=BF16, **options)

    def transposed(q, k, v, bias, out=None):
        operands = [x.transpose(1, 2) for x in (q, k, v)]
        return op(*operands, out, kv_valid=valid, bias=bias).transpose(1, 2)

    def direct(q, k, v, bias):
        return ck.flash_attention(q, k, v, kv_valid=valid, bias=bias, **options)

    inputs = [*qkv(), normal(24, 40)]
    assert_same_with_gradients(transposed, direct, inputs)
    assert torch.equal(transposed(*inputs, normal(2, 4, 24, 64)), direct(*inputs))


@BACK_ENDS
@pytest.mark.parametrize("place", ["dense", "strided", "misaligned", "the queries"])
def test_attention_writes_out_and_nothing_beside_it(device, place):
    q, k, v = qkv(device)
    expected, expected_lse = ck.flash_attention(q, k, v, causal=True, return_lse=True)
    memory = torch.full((2, 4, 26, 80), 7.0, dtype=BF16, device=device).transpose(1, 2)
    out = {
        "dense": torch.empty_like(q),
        "strided": memory[:, 1:25, :, 8:72],
        "misaligned": memory[:, 1:25, :, 1:65],
        "the queries": q,
    }[place]
    version = out._version
    result, lse = unbuilt(ATTENTION, device, causal=True, return_lse=True)(q, k, v, out)
    assert result is out and out._version > version
    assert torch.equal(out, expected) and torch.equal(lse, expected_lse)
    out.fill_(7)
    assert (memory == 7).all()


def test_an_addressable_out_goes_to_the_kernel(launches):
    offsets = torch.tensor([0, 5, 24])
    q, out = normal(24, 4, 64), normal(24, 4, 64)
    op = unbuilt(ATTENTION, layout="thd", kv_heads=4, return_lse=True)
    _, lse = op(q, q, q, out, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert out.data_ptr() in launches[0].pointers
    expected = ck.flash_attention_varlen(q, q, q, offsets, offsets, return_lse=True)
    assert torch.equal(out, expected[0]) and torch.equal(lse, expected[1])


def test_inputs_are_matched_after_autocast():
    a, b, bias = (normal(*shape, dtype=FP32) for shape in ((3, 16), (16, 8), (8,)))
    with torch.autocast("cpu", BF16):
        assert torch.equal(unbuilt(GEMM, bias=BF16)(a, b, bias=bias), ck.matmul(a, b, bias=bias))
        with pytest.raises(TypeError, match=r"q is torch\.bfloat16.*dtype=torch\.float16"):
            unbuilt(ATTENTION, dtype=FP16)(*[x.half() for x in qkv()])


def test_operators_trace_as_one_graph():
    attend, multiply = unbuilt(ATTENTION, causal=True), unbuilt(GEMM)

    def model(q, k, v, weight):
        heads = attend(q, k, v) + attend(q, k, v, torch.empty_like(q))
        return multiply(heads.view(-1, 64), weight)

    inputs = *qkv(), normal(64, 8)
    traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(*inputs), model(*inputs))
