"""How `scaled_matmul` plans, what it refuses, and what it owes PyTorch."""

import gc
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

import cute_kernels as ck
from cute_kernels.gemm import scaled
from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.kernels.config import Granularity, Quantization
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.gemm.test_scaled import BF16, BLOCK, CASES, FP32, INT8, ROW
from tests.support import mock_kernels
from tests.support.harness import (
    E4M3,
    Quantized,
    check_equal,
    check_scaled,
    integers,
    on,
    quantized,
    scaled_matmul,
)
from tests.support.signatures import checking_load


def operands(a_shape, b_shape, a_block=ROW, device="cpu", dtype=E4M3):
    """`b` is a transposed weight."""
    *batch, k, n = b_shape
    weight = quantized(integers, (*batch, n, k), dtype, device, ROW)
    a = quantized(integers, a_shape, dtype, device, a_block)
    return a, Quantized(weight.values.mT, weight.scale.mT)


# Planning.


@pytest.mark.parametrize(
    "shape, block, m, batches",
    [
        ((5, 1, 32), ROW, 5, 1),
        ((5, 1, 32), (None, None), 5, 1),
        ((2, 3, 4, 32), ROW, 24, 1),
        ((5, 3, 32), (), 15, 1),
        ((5, 3, 32), (None, None), 3, 5),
        ((2, 130, 32), BLOCK, 130, 2),
    ],
)
def test_batches_fold_into_rows_where_scales_allow(launches, shape, block, m, batches):
    a, b = operands(shape, (32, 24), block)
    check_scaled(scaled_matmul(a, b), a, b, exact=True)
    (launch,) = launches
    assert (launch.config.m, launch.config.batches) == (m, batches)
    assert {x.data_ptr() for x in (*a[:2], *b[:2])} <= set(launch.pointers)


def test_a_scale_for_each_batch_of_a_shared_weight(launches):
    a, b = operands((5, 1, 32), (1, 32, 24))
    b = Quantized(b.values.expand(5, -1, -1), 2.0 ** integers(5, 1, 24, device="cpu").float())
    check_scaled(scaled_matmul(a, b), a, b, exact=True)


def test_broadcast_scales_are_not_expanded(launches):
    a, b = operands((40, 32), (32, 24))
    scaled_matmul(a._replace(scale=a.scale.half().expand(40, 32)), b._replace(scale=None))
    assert launches[0].config.quantization == Quantization(Granularity("each", "one"))


def test_blocks_of_batches(launches):
    a, b = operands((130, 2, 16), (16, 8))
    a = a._replace(scale=torch.tensor([1.0, 4.0]).view(2, 1, 1))
    check_scaled(scaled_matmul(a, b), a, b, exact=True)


@st.composite
def in_any_order(draw, tensor):
    order = draw(st.permutations(range(tensor.ndim)))
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


@st.composite
def any_operand(draw, batch, matrix, dtype):
    def some(choices):
        return [draw(st.sampled_from(sizes)) for sizes in choices]

    shape = (*some((n, 1) for n in batch[draw(st.integers(0, len(batch))) :]), *matrix)
    tensors = [integers(*shape, device="cpu", dtype=dtype)]
    for kind in (torch.float32, INT8)[: 0 if dtype == BF16 else draw(st.integers(1, 2))]:
        sizes = some((1, n, -(-n // 128)) for n in shape)
        tensors.append((2 ** torch.randint(2, sizes)).to(kind))
    return Quantized(*(draw(in_any_order(x)) for x in tensors))


@settings(max_examples=150)
@given(st.data(), st.lists(st.integers(1, 3), max_size=4), st.sampled_from([INT8, BF16]))
def test_any_batches_scales_and_strides(data, batch, dtype):
    m, n, k = (data.draw(st.sampled_from([1, 3, 16, 130])) for _ in range(3))
    a, b = data.draw(any_operand(batch, (m, k), dtype)), data.draw(any_operand(batch, (k, n), INT8))
    shape = (*torch.broadcast_shapes(a.values.shape[:-2], b.values.shape[:-2]), m, n)
    out = data.draw(in_any_order(torch.full(shape, torch.nan)))
    with mock_kernels.installed():
        check_scaled(scaled_matmul(a, b, out=out), a, b, exact=True)


def test_out_may_overlap_an_input(launches):
    a, b = operands((24, 32), (32, 24))
    out = torch.ones(24, 24)
    expected = scaled_matmul(a._replace(scale=None), b, bias=out[0], out_dtype=FP32)
    check_equal(scaled_matmul(a._replace(scale=out[:, :1]), b, bias=out[0], out=out), expected)
    assert out._version == 1


def test_a_repeated_call_is_not_planned_again_and_keeps_no_tensor(launches, monkeypatch):
    gc.disable()
    try:
        a, b = CASES["int8 zeros"].draw(integers, "cpu")
        storages = [StorageWeakRef(x.untyped_storage()) for x in (*a, *b, scaled_matmul(a, b))]
        del a, b
        assert all(storage.expired() for storage in storages)
    finally:
        gc.enable()
    monkeypatch.setattr(scaled.op, "check", None)
    a, b = CASES["int8 zeros"].draw(integers, "cpu")
    check_scaled(scaled_matmul(a, b), a, b, exact=True)


def test_the_kernels_of_a_hundred_lengths_and_scales_are_few(launches):
    for m in range(2, 102):
        a, b = operands((m, 256), (256, 128))
        ck.scaled_matmul(a.values, b.values, a.scale, 1 / m)
    assert len({search.choose(TARGETS["sm_90"], x.config).kernel for x in launches}) <= 6


@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
def test_launches_fit_their_kernels(target, monkeypatch):
    launched = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[target])
    monkeypatch.setattr(compiler, "load", checking_load(launched))
    plans.PLANS.clear()
    for case in CASES.values():
        scaled_matmul(*case.draw(integers, "cpu"), bias=torch.zeros(case.n))
    plans.PLANS.clear()
    assert sum(kernel.name.startswith("gemm") for kernel in launched) == len(CASES)


# Errors.


def zeros(*shape, dtype=FP32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


WRONG = [
    ({"a": [1]}, TypeError, "a must be a torch.Tensor"),
    ({"scale_b": "1"}, TypeError, "scale_b must be a torch.Tensor"),
    ({"a": zeros(300, 256, dtype=E4M3)}, TypeError, "fp8 x fp8, int8 x int8"),
    ({"b": zeros(256, 8, dtype=BF16)}, TypeError, "b is torch.bfloat16"),
    ({"b": zeros(256, 8, dtype=INT8, device="meta")}, ValueError, "b is on meta"),
    ({"a": zeros(256, dtype=INT8)}, ValueError, "at least two dimensions"),
    ({"a": zeros(300, 255, dtype=INT8)}, ValueError, "inner sizes 255 and 256"),
    ({"scale_a": zeros(300)}, ValueError, "(1, 1), (1, 2), (1, 256), (3, 1), (3, 2), (3, 256), "),
    ({"scale_b": zeros(8)}, ValueError, "(1, 1), (1, 8), (2, 1), (2, 8), (256, 1), (256, 8)"),
    ({"scale_b": zeros(8, 1)}, ValueError, "scale_b has shape (8, 1) and b has shape (256, 8)"),
    ({"scale_a": zeros(2, 2)}, ValueError, "scale_a has shape (2, 2)"),
    ({"scale_a": zeros(1, 1, 1)}, ValueError, "scale_a has shape (1, 1, 1)"),
    ({"zero_a": zeros(1, 300, dtype=INT8)}, ValueError, "zero_a has shape (1, 300)"),
    ({"scale_a": zeros(1, 1, device="meta")}, ValueError, "scale_a is on meta"),
    ({"scale_a": zeros(dtype=torch.complex64)}, TypeError, "scale_a is torch.complex64"),
    ({"zero_b": 0.5}, TypeError, "must have an integer dtype"),
    ({"a": zeros(300, 256, dtype=BF16), "scale_a": 1.0}, TypeError, "Pass scale_a=None"),
    ({"a": zeros(3, 256), "b": zeros(256, 8, dtype=E4M3), "zero_b": 1}, TypeError, "zero_b=None"),
    ({"bias": zeros(7)}, ValueError, "bias has shape (7,)"),
    ({"activation": "swiglu"}, ValueError, "Only linear"),
    ({"out_dtype": torch.int32}, TypeError, "out_dtype is torch.int32"),
    ({"out": zeros(300, 8, dtype=INT8)}, TypeError, "out is torch.int8"),
    ({"out": zeros(300, 8), "out_dtype": torch.float16}, TypeError, "they must agree"),
    ({"out": zeros(8, 300)}, ValueError, "out has shape (8, 300)"),
    ({"out": zeros(8).expand(300, 8)}, ValueError, "share memory"),
    ({"scale_a": zeros().requires_grad_()}, ValueError, "scale_a requires a gradient"),
    ({"a": zeros(3, 256, dtype=E4M3).requires_grad_()}, ValueError, "a requires a gradient"),
]


@pytest.mark.parametrize("change, error, message", WRONG, ids=[row[2] for row in WRONG])
def test_bad_input_is_named_before_any_launch(launches, change, error, message):
    valid = {"a": zeros(300, 256, dtype=INT8), "b": zeros(256, 8, dtype=INT8)}
    with pytest.raises(error, match=re.escape(message)):
        ck.scaled_matmul(**valid | {"scale_a": None, "scale_b": None} | change)
    assert not launches


# PyTorch.


def test_autocast_casts_only_a_float_operand(launches):
    a, b = operands((40, 32), (32, 24))
    wide = Quantized(a.values.float())
    with torch.autocast("cpu", torch.float16):
        check_scaled(scaled_matmul(a, b), a, b, exact=True)
        check_scaled(scaled_matmul(wide, b), wide, b, exact=True)
    assert [x.config.dtypes[0] for x in launches] == ["float8_e4m3fn", "float16"]


def test_parameters_and_meta_tensors(launches):
    a, b = operands((40, 32), (32, 24))
    with torch.no_grad():
        weight = Quantized(*map(torch.nn.Parameter, b[:2]))
        check_scaled(scaled_matmul(a, weight), a, b, exact=True)
    result = ck.scaled_matmul(a.values.to("meta"), b.values.to("meta"), 1.0, None)
    assert result.is_meta and result.shape == (40, 24)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.full_except(dynamic=False)
def test_compile(launches, dynamic):
    def layer(a, b, scale, number):
        hidden = ck.scaled_matmul(a, b, scale, number)
        return ck.scaled_matmul(hidden, b.T, None, None, out=hidden.new_empty(a.shape))

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for m, number in (200, 0.5), (300, 2.0):
        a, b = operands((2, m, 272), (272, 24), BLOCK)
        arguments = a.values, b.values, a.scale, number
        check_equal(compiled(*arguments), layer(*arguments), check_stride=True)


def test_a_scale_that_changes_is_not_traced_again_and_again():
    torch.compiler.reset()
    compiled = torch.compile(ck.scaled_matmul, fullgraph=True, backend="aot_eager")
    a, b = (x.values for x in operands((4, 16), (16, 8)))
    with torch._dynamo.config.patch(recompile_limit=2):
        for scale in 0.3, 0.7, 1.5, 2.5:
            check_equal(compiled(a, b, scale, None), ck.scaled_matmul(a, b, scale, None))


@on("native")
def test_a_graph_reads_new_values_and_scales(device):
    a, b = CASES["int8 zeros"].draw(integers, device)

    def call():
        return scaled_matmul(a, b, out_dtype=FP32), ck.scaled_matmul(a.values, b.values, 0.5, None)

    call()
    graph = torch.cuda.CUDAGraph()
    plans.PLANS.clear()
    with torch.cuda.graph(graph):
        results = call()
    for old, new in zip((*a, *b), sum(CASES["int8 zeros"].draw(integers, device), ()), strict=True):
        old.copy_(new)
    graph.replay()
    check_equal(results, call())
    check_scaled(results[0], a, b, exact=True)
