"""How `grouped_matmul` plans, what it refuses, and what it owes PyTorch."""

import re

import pytest
import torch
from torch.autograd import forward_ad

import cute_kernels as ck
from cute_kernels.gemm.heuristics import search
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.gemm.test_grouped import BF16, EXPERTS, FORMS, UNALIGNED, ends, placed, shapes
from tests.support.harness import E4M3, check_equal, integers, on
from tests.support.signatures import checking_load


def inputs(form, device, sizes=UNALIGNED):
    a, b = placed(*(integers(*shape, device=device) for shape in shapes(form, sizes)), guard=0)
    return a.requires_grad_(), b.requires_grad_(), ends(sizes, device)


def step(a, b, offs, product=ck.grouped_matmul):
    out = product(a, b, offs)
    return out.detach(), *torch.autograd.grad(out.sum(), (a, b))


@pytest.mark.parametrize("form", FORMS)
def test_each_product_is_one_launch_in_place(launches, form):
    a, b, offs = inputs(form, "cpu")
    step(a, b, offs)
    assert len(launches) == 3
    assert {x.data_ptr() for x in (a, b, offs)} <= set(launches[0].pointers)


@pytest.mark.parametrize("form", FORMS)
def test_it_agrees_with_torch(form):
    sizes = [16, 0, 35]  # with the spare lines, a multiple of 8
    a, b, offs = (x.detach() for x in inputs(form, "cpu", sizes))
    ours, theirs = ck.grouped_matmul(a, b, offs), torch.nn.functional.grouped_mm(a, b, offs=offs)
    covered = {"rows": slice(51), "depth": slice(None), "columns": (slice(None), slice(51))}[form]
    check_equal(ours[covered], theirs[covered])


def test_the_kernels_of_a_hundred_lengths_are_few(launches):
    for tokens in range(100):
        ck.grouped_matmul(*inputs("rows", "cpu", [tokens] * (1 + tokens % 3)))
    assert len({search.choose(TARGETS["sm_90"], x.config).kernel for x in launches}) <= 4


@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
def test_launches_fit_their_kernels(target, monkeypatch):
    launched = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[target])
    monkeypatch.setattr(compiler, "load", checking_load(launched))
    plans.PLANS.clear()
    a, b, offs = inputs("rows", "cpu")
    ck.grouped_matmul(a, b, offs, bias=torch.zeros(72, requires_grad=True)).sum().backward()
    ck.grouped_matmul(*(x.detach().to(E4M3) for x in (a, b)), offs, scale_a=1.0, scale_b=2.0)
    plans.PLANS.clear()
    assert [config.groups for config in launched] == ["rows", "rows", "depth", "depth", "rows"]


def zeros(*shape, dtype=BF16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


FP8 = {"a": zeros(9, 16, dtype=E4M3), "b": zeros(3, 16, 8, dtype=E4M3)}
WRONG = [
    ({"offs": [1, 2, 9]}, TypeError, "offs must be a torch.Tensor"),
    ({"offs": None}, ValueError, "offs is None"),
    ({"offs": zeros(3)}, TypeError, "offs is torch.bfloat16"),
    ({"offs": zeros(4, dtype=torch.int32)}, ValueError, "offs must be (3,)"),
    ({"offs": zeros(3, 1, dtype=torch.int32)}, ValueError, "offs has shape (3, 1)"),
    ({"offs": zeros(3, dtype=torch.int32, device="meta")}, ValueError, "offs is on meta"),
    ({"a": zeros(3, 9, 16)}, ValueError, "offs is given"),
    ({"a": zeros(2, 9, 16), "offs": None}, ValueError, "a has shape (2, 9, 16)"),
    ({"a": zeros(9, 15)}, ValueError, "a has shape (9, 15)"),
    ({"a": zeros(16)}, ValueError, "a has shape (16,)"),
    ({"a": zeros(9, 16, dtype=torch.float16)}, TypeError, "the same dtype"),
    ({"a": FP8["a"]}, TypeError, "fp8 x fp8"),
    ({"bias": zeros(2, 8)}, ValueError, "it must be (3, 8), (1, 8) or (8,)"),
    ({"bias": zeros(8, dtype=torch.int32)}, TypeError, "bias is torch.int32"),
    ({"a": zeros(3, 9, 16), "b": zeros(16, 8), "bias": zeros(8)}, ValueError, "takes none"),
    ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16"),
    ({"scale_b": 2.0}, TypeError, "Pass scale_b=None"),
    (FP8 | {"scale_a": zeros(9)}, ValueError, "(1, 1), (1, 16), (9, 1), (9, 16)"),
    (FP8 | {"scale_b": zeros(3, 8)}, ValueError, "(3, 1, 1), (3, 1, 8), (3, 16, 1), (3, 16, 8)"),
    (FP8 | {"bias": zeros(8).requires_grad_()}, ValueError, "bias requires a gradient"),
]


@pytest.mark.parametrize("change, error, message", WRONG, ids=[row[2] for row in WRONG])
def test_bad_input_is_named_before_any_launch(launches, change, error, message):
    valid = {"a": zeros(9, 16), "b": zeros(3, 16, 8), "offs": zeros(3, dtype=torch.int32)}
    with pytest.raises(error, match=re.escape(message)):
        ck.grouped_matmul(**valid | change)
    assert not launches


def test_a_tangent_is_not_silently_dropped():
    a, b, offs = (x.detach() for x in inputs("rows", "cpu"))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        ck.grouped_matmul(forward_ad.make_dual(a, a), b, offs)


def test_autocast(launches):
    a, b, offs = inputs("rows", "cpu")
    wide = [x.detach().float().requires_grad_() for x in (a, b)]
    with torch.autocast("cpu", BF16):
        results = step(*wide, offs)
    assert [x.dtype for x in results] == [BF16, torch.float32, torch.float32]
    check_equal(results, step(a, b, offs), check_dtype=False)


@on("mock")
@pytest.mark.parametrize("form", FORMS)
def test_opcheck(device, form):
    a, b, offs = inputs(form, device, [5, 0, 9])
    bias = None if form == "columns" else integers(3, 72, device=device).requires_grad_()
    arguments = a, b, offs.clone(), None, None, bias, None
    torch.library.opcheck(torch.ops.cute_kernels.grouped_matmul.default, arguments)


@pytest.mark.full
def test_compile_with_dynamic_shapes(launches):
    torch.compiler.reset()
    compiled = torch.compile(ck.grouped_matmul, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in [5, 0, 9], [70, 1, 0, 2]:
        a, b, offs = tensors = inputs("rows", "cpu", sizes)
        check_equal(step(*tensors, compiled), step(*tensors), check_stride=True)
    a, b = (x.detach().to(E4M3) for x in (a, b))
    scales = {"scale_a": torch.rand(len(a), 1), "scale_b": 0.5}
    check_equal(compiled(a, b, offs, **scales), ck.grouped_matmul(a, b, offs, **scales))


@on("native", "sm_86")
def test_a_graph_follows_offsets_that_change(device):
    a, b, offs = inputs("rows", device, EXPERTS)
    side = torch.cuda.Stream()  # autograd runs a leaf's backward on the stream of its first use
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(a, b, offs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = step(a, b, offs)
    for sizes in EXPERTS[::-1], [0, 0, 0, 0, 0, 1], [3000, 5, 0, 0, 1, 299]:
        offs.copy_(ends(sizes, device))
        graph.replay()
        check_equal(results, step(a, b, offs, ck.reference.grouped_matmul))
