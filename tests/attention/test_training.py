"""Attention's gradients under the rest of PyTorch: autocast, checkpoints, tracers and graphs."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cute_kernels as ck
from cute_kernels.attention import backward
from cute_kernels.runtime import plans
from tests.support import mock_kernels
from tests.support.harness import (
    BUDGETS,
    ORDERS,
    AttentionCase,
    attention_gradients,
    check_equal,
    check_gradients_result,
    gradients,
    normal,
    on,
    place,
    wait_for_autograd,
)

host_side = on("cpu", "mock", "native")
attend = partial(ck.flash_attention, causal=True, deterministic=True, return_lse=True)


def draw(device, length=40, **case):
    """(q, k, v) and (dout, dlse)."""
    case = AttentionCase(length, length + 9, heads=4, kv_heads=2, **case)
    return case.draw(normal, device), case.draw_incoming(normal, device)


@contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


# Autograd.


@pytest.mark.parametrize("causal", [False, True, "top_left"])
def test_cpu_gradients_against_finite_differences(causal):
    case = AttentionCase(4, 3, 3, 2, batch=1, kv_heads=1, dtype=torch.float64)
    inputs = [t.requires_grad_() for t in case.draw(normal, "cpu")]
    assert torch.autograd.gradcheck(partial(ck.flash_attention, causal=causal, scale=0.7), inputs)


@host_side
def test_one_input_that_needs_a_gradient(device):
    inputs, incoming = draw(device)
    for i, expected in enumerate(gradients(attend, inputs, incoming)):
        weight = torch.nn.Parameter(inputs[i])
        results = attend(*inputs[:i], weight, *inputs[i + 1 :])
        for _ in range(2):
            torch.autograd.backward(results, incoming, retain_graph=True)
        check_equal(weight.grad, 2 * expected)


@host_side
@pytest.mark.parametrize("observer", [nullcontext, partial(torch.device, "cpu")])
def test_a_second_derivative_raises(device, observer):
    q, k, v = draw(device)[0]
    with observer():
        out = ck.flash_attention(q.requires_grad_(), k, v)
        (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
        with pytest.raises(NotImplementedError, match="flash_attention has no second derivative"):
            (dq.square().sum() + q.sum()).backward()


def test_changing_a_saved_tensor_raises():
    q, k, v = draw("cpu")[0]
    out = ck.flash_attention(q.requires_grad_(), k, v)
    k.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("when", ["never", "argument", "forward", "backward"])
@pytest.mark.parametrize("observer", [nullcontext, partial(torch.device, "cpu")])
def test_what_asks_for_determinism(launches, when, observer):
    q, k, v = draw("cpu")[0]
    ck.flash_attention(q.requires_grad_(), k, v).sum().backward()  # its plan must not be reused
    with observer(), deterministic_algorithms() if when == "forward" else nullcontext():
        out = ck.flash_attention(q, k, v, deterministic=when == "argument")
    with observer(), deterministic_algorithms() if when == "backward" else nullcontext():
        out.sum().backward()
    assert launches[-1].config.deterministic == (when != "never")


@on(*BUDGETS)
def test_deterministic_algorithms_give_the_deterministic_gradients(device):
    inputs, incoming = draw(device, 700)
    expected = gradients(attend, inputs, incoming)
    with deterministic_algorithms():  # which also fills new tensors with NaN
        check_equal(attention_gradients(*inputs, *incoming, causal=True), expected)


def test_eager_training_skips_the_ops_and_is_planned_once(launches, monkeypatch):
    gradients(attend, *draw("cpu"))
    monkeypatch.setattr(backward.op, "check", None)
    monkeypatch.setattr(torch.library.CustomOpDef, "__call__", None)
    gradients(attend, *draw("cpu"))
    assert len(launches) == 4


@on("mock", "native")
def test_saved_tensors_may_come_back_in_another_layout(device):
    inputs, incoming = draw(device)
    expected = gradients(attend, inputs, incoming)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().cpu(), lambda t: place(t.to(device), range(t.ndim)[::-1], shift=1)
    ):
        check_equal(gradients(attend, inputs, incoming), expected)


@host_side
def test_no_tensor_is_kept_alive(device):
    plans.PLANS.clear()
    gc.disable()
    try:
        inputs, incoming = draw(device)
        tensors = [*inputs, *incoming, *gradients(attend, inputs, incoming)]
        tensors += attend(*(t.requires_grad_() for t in inputs))  # a graph that is never run
        storages = [StorageWeakRef(t.untyped_storage()) for t in tensors]
        del inputs, incoming, tensors
        wait_for_autograd(device)
        assert all(storage.expired() for storage in storages)
    finally:
        gc.enable()


@host_side
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_with_fp32_parameters(device, backward_inside):
    inputs, incoming = draw(device)
    weights = [torch.nn.Parameter(t.float()) for t in inputs]
    with torch.autocast(device, torch.bfloat16):
        results = attend(*weights)
    with torch.autocast(device, torch.bfloat16, enabled=backward_inside):
        torch.autograd.backward(results, incoming)
    expected = gradients(attend, inputs, incoming)
    check_equal([t.grad for t in weights], [t.float() for t in expected])


# Checkpoints.


def block(q, k, v):
    out, lse = attend(2 * q, k, v)
    return out.sin(), lse.sin()


def selective(*saved):
    contexts = partial(create_selective_checkpoint_contexts, list(saved))
    return {"use_reentrant": False, "context_fn": contexts}


@host_side
@pytest.mark.parametrize(
    "options, forward_launches",
    [
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False}, 2),
        (selective(torch.ops.aten.mul.Tensor), 2),
        (selective(torch.ops.cute_kernels.flash_attention.default), 1),
    ],
    ids=["reentrant", "non-reentrant", "selective, recomputed", "selective, saved"],
)
def test_checkpoint(device, options, forward_launches):
    def train(inputs, incoming):
        leaves = [t.detach().float().requires_grad_() for t in inputs]
        with torch.autocast(inputs[0].device.type, torch.bfloat16):
            results = checkpoint(block, *leaves, **options)
        torch.autograd.backward(results, incoming)
        return [t.grad.bfloat16() for t in leaves]

    inputs, incoming = draw(device)
    check_equal(train(inputs, incoming), gradients(block, inputs, incoming))
    with mock_kernels.installed() as launches:
        train(*draw("cpu"))
    assert len(launches) == forward_launches + 1


# Tracers, transforms and subclasses.


@host_side
@pytest.mark.full
def test_compile_with_dynamic_shapes_and_scales(device):
    def fn(q, k, v, scale):
        return ck.flash_attention(q, k, v, causal=True, scale=scale, deterministic=True), None

    torch.compiler.reset()
    compiled = torch.compile(fn, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, scale in (20, 0.5), (33, 0.25), (9, None), (20, torch.tensor(0.5)):
        inputs, (dout, _) = draw(device, length)
        results = [gradients(partial(f, scale=scale), inputs, (dout, None)) for f in (compiled, fn)]
        check_equal(*results)


def test_compile_a_checkpoint_under_autocast(launches):
    def fn(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(block, *(t.float() for t in inputs), use_reentrant=False)

    torch.compiler.reset()
    inputs, incoming = draw("cpu")
    compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")
    check_equal(gradients(compiled, inputs, incoming), gradients(block, inputs, incoming))


@on("mock", "native")
def test_inductor_agrees_on_strides(device):
    torch.compiler.reset()
    (q, k, v), incoming = draw(device)
    inputs = q, k, place(v, ORDERS["bhsd"], guard=0)
    # A cached graph would hide a change to the ops.
    with torch.compiler.config.patch(force_disable_caches=True):
        actual = gradients(torch.compile(attend, fullgraph=True), inputs, incoming)
    check_equal(actual, gradients(attend, inputs, incoming), check_stride=True)


def test_a_program_exported_without_gradients_trains(launches):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return (ck.flash_attention(q, k, v),)

    inputs, (dout, _) = draw("cpu")
    program = torch.export.export(Attention(), tuple(inputs))
    check_equal(gradients(program.module(), inputs, [dout]), gradients(Attention(), inputs, [dout]))


def test_subclasses_and_torch_func(launches):
    def vjp(q, k, v, dout, dlse):
        return torch.func.vjp(attend, q, k, v)[1]((dout, dlse))

    calls = draw("cpu"), draw("cpu")
    expected = [gradients(attend, *call) for call in calls]
    one, other = ([*inputs, *incoming] for inputs, incoming in calls)
    check_equal(vjp(*one), expected[0])
    with torch.no_grad():
        check_equal(vjp(*one), expected[0])

    pairs = list(map(TwoTensor, one, other))
    results = gradients(attend, pairs[:3], pairs[3:])
    check_equal([[t.a for t in results], [t.b for t in results]], expected)

    stacked = list(map(torch.stack, zip(one, other, strict=True)))
    expected = list(map(torch.stack, zip(*expected, strict=True)))
    check_equal(torch.vmap(vjp)(*stacked), expected)
    check_equal(gradients(torch.vmap(attend), stacked[:3], stacked[3:]), expected)


def test_meta_tensors():
    inputs, incoming = draw("cpu")
    meta = gradients(attend, *([t.to("meta") for t in tensors] for tensors in (inputs, incoming)))
    assert [(t.is_meta, t.shape) for t in meta] == [(True, t.shape) for t in inputs]


# Graphs, streams and threads.


@on(*BUDGETS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_graph_replay(device, deterministic):
    def tensors_for(length):
        inputs, incoming = draw(device, length, dim=61, v_dim=64)  # widened copies too
        return [*inputs, *incoming]

    step = partial(attention_gradients, causal=True, deterministic=deterministic)
    tensors = tensors_for(300)
    step(*tensors)
    graph = torch.cuda.CUDAGraph()
    plans.PLANS.clear()  # planning is safe during capture
    with torch.cuda.graph(graph):
        results = step(*tensors)
    for _ in range(2):
        for tensor, fresh in zip(tensors, tensors_for(300), strict=True):
            tensor.copy_(fresh)
        step(*tensors_for(33))
        graph.replay()
        check_gradients_result(results, *tensors, causal=True)
        if deterministic:
            check_equal(results, step(*tensors))


@on(*BUDGETS)
def test_backward_runs_on_the_stream_of_its_forward(device):
    inputs, (dout, dlse) = draw(device)
    expected = gradients(attend, inputs, (dout, dlse))
    late = torch.zeros_like(dout)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on another stream would see zeros
        results = gradients(attend, inputs, (late.copy_(dout), dlse))
    torch.cuda.synchronize()
    check_equal(results, expected)


@on("cpu", "mock", "native", "sm_80")
def test_first_calls_from_eight_new_threads(device):
    calls = [draw(device, 40 + i % 2) for i in range(8)]
    plans.PLANS.clear()
    start = threading.Barrier(8)

    def train(call):
        start.wait()
        return gradients(attend, *call)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(train, calls))
    check_equal(results, [gradients(attend, *call) for call in calls])
