"""What every function owes PyTorch: autograd modes, autocast, tracing, graphs and threads."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cute_kernels as ck
from cute_kernels.runtime import plans
from tests.support.harness import (
    BUDGETS,
    AttentionCase,
    check_equal,
    integers,
    normal,
    on,
    param,
    place,
)
from tests.support.op_table import SIZES, TABLE, WITH_FUNCTIONS, draw, run

every_function = pytest.mark.parametrize("fn", [ck.matmul, ck.flash_attention])
host_side = on("cpu", "mock", "native")  # where the choice of kernel makes no difference


def inputs(fn, device, length=40):
    if fn is ck.matmul:
        return [integers(length, 64, device=device), integers(24, 64, device=device).T]
    return AttentionCase(length, length + 9).draw(integers, device)


PLAIN = {"plain_matmul": ck.matmul, "plain_flash_attention": ck.flash_attention}
UNMOCKED = "quantize", "int4_linear", "max_logits", "flash_attention_in_8_bits", *WITH_FUNCTIONS
UNMOCKED += "moe", "linear_cross_entropy"
MOCKED = [name for name in TABLE if name not in UNMOCKED]
ROWS = [param("mock" if name in MOCKED else "cpu", name) for name in TABLE]
PLAIN_CALLS = [param(device, name) for device in ("cpu", "mock", "native") for name in PLAIN]
every_row = pytest.mark.parametrize(("device", "name"), ROWS, indirect=["device"])
every_call = pytest.mark.parametrize(("device", "name"), PLAIN_CALLS + ROWS, indirect=["device"])


def call(name, device):
    """A function, tensors that want no gradient, and the places of those that could have one."""
    if name in PLAIN:
        tensors = inputs(PLAIN[name], device)
        return PLAIN[name], tensors, range(len(tensors))
    function, specs = TABLE[name]
    tensors = [x.detach() for x in draw(name, SIZES[0], device)]
    return function, tensors, [i for i, spec in enumerate(specs) if spec.trains]


def results(fn, tensors):
    """With the same dropout each time, and on copies, because some calls write in place."""
    torch.manual_seed(1)
    return tree_leaves(fn(*(x if x.requires_grad else x.clone() for x in tensors)))


def replaced(tensors, i, tensor):
    return [*tensors[:i], tensor, *tensors[i + 1 :]]


# Autograd and autocast.


@every_call
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters(device, name, mode):
    fn, tensors, differentiable = call(name, device)
    expected = results(fn, tensors)
    with mode():
        check_equal(results(fn, tensors), expected)
    for i in differentiable:
        arguments = replaced(tensors, i, torch.nn.Parameter(tensors[i]))
        with mode():
            check_equal(results(fn, arguments), expected)
        assert results(fn, arguments)[0].requires_grad


@host_side
def test_out_in_inference_mode(device):
    with torch.inference_mode():
        a, b = inputs(ck.matmul, device)
        check_equal(ck.matmul(a, b, out=a.new_empty(40, 24)), ck.matmul(a, b))


@pytest.mark.parametrize("name", [*PLAIN, *(x for x in TABLE if TABLE[x][1][0].trains)])
def test_no_derivative_is_silently_dropped(name):
    fn, (first, *rest), _ = call(name, "cpu")
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        fn(forward_ad.make_dual(first, first), *rest)
    with pytest.raises(ValueError, match="forward-mode"):
        torch.func.jvp(lambda x: fn(x, *rest), (first,), (first,))


def test_matmul_under_torch_func_grad():
    a, b = inputs(ck.matmul, "cpu")
    check_equal(torch.func.grad(lambda x: ck.matmul(x, b).sum())(a), b.sum(1).expand(40, 64))


@host_side
@every_function
def test_autocast(device, fn):
    first, *rest = inputs(fn, device)
    expected = fn(first, *rest)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        check_equal(fn(first.half(), *(torch.nn.Parameter(t.float()) for t in rest)), expected)


KEEP_DTYPES = "merge_attention", "gate", "rotary"
AUTOCAST = [name for name in TABLE if TABLE[name][1][0].trains and name not in KEEP_DTYPES]


@pytest.mark.parametrize(
    ("device", "name"), [row for row in ROWS if row.values[1] in AUTOCAST], indirect=["device"]
)
def test_autocast_trains_fp32_parameters(device, name):
    function, tensors = TABLE[name][0], draw(name, SIZES[0], "cpu")
    expected, _, gradients = run(function, tensors)
    wide = [x.float() if x.requires_grad else x for x in tensors]
    with torch.autocast("cpu", torch.bfloat16):
        actual, _, wide_gradients = run(function, wide)
    check_equal(actual, expected)
    assert {x.dtype for x in wide_gradients} == {torch.float32}
    # A bias stays in fp32, so its gradient is not rounded.
    check_equal([x.to(y.dtype) for x, y in zip(wide_gradients, gradients, strict=True)], gradients)


def test_autocast_leaves_alone_what_torch_does():
    a, b = inputs(ck.matmul, "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        assert ck.matmul(a.double(), b.double()).dtype == torch.float64
        a, b = a.float() / 3, b.float()
        ours, theirs = (f(a, b, out=torch.empty(40, 24)) for f in (ck.matmul, torch.matmul))
    check_equal(ours, theirs)


# The registered ops.


class Recorder:
    def __init__(self):
        super().__init__()
        self.names = []

    def record(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **kwargs or {})


class DispatchRecorder(Recorder, TorchDispatchMode):
    __torch_dispatch__ = Recorder.record


class FunctionRecorder(Recorder, TorchFunctionMode):
    __torch_function__ = Recorder.record


@every_function
@pytest.mark.parametrize("mode", [DispatchRecorder, FunctionRecorder])
def test_a_mode_sees_the_op(launches, fn, mode):
    tensors = inputs(fn, "cpu")
    with mode() as recorder:
        result = fn(*tensors)
    assert recorder.names.count(f"cute_kernels.{fn.__name__}.default") == 1
    check_equal(result, fn(*tensors))


@every_row
def test_both_kinds_of_mode_see_the_same_ops(device, name):
    fn, tensors, _ = call(name, "cpu")
    seen = []
    for mode in DispatchRecorder, FunctionRecorder:
        with mode() as recorder:
            actual = results(fn, tensors)
        check_equal(actual, results(fn, tensors))
        seen.append([op for op in recorder.names if op.startswith("cute_kernels.")])
    assert seen[0] == seen[1] != []


@pytest.mark.parametrize("name", MOCKED)
def test_a_second_call_skips_the_op_and_plans_nothing(launches, name, monkeypatch):
    fn, tensors, _ = call(name, "cpu")
    expected, count = results(fn, tensors), len(launches)
    monkeypatch.setattr(torch.library.CustomOpDef, "__call__", None)
    monkeypatch.setattr(plans.Planned, "_launch", None)
    check_equal(results(fn, tensors), expected)
    assert len(launches) == 2 * count > 0


@every_row
def test_subclasses(device, name):
    (fn, one, _), (_, other, _) = call(name, "cpu"), call(name, "cpu")
    pairs = results(fn, map(TwoTensor, one, other))
    check_equal([x.a for x in pairs], results(fn, one))
    check_equal([x.b for x in pairs], results(fn, other))


@every_function
def test_a_plain_call_skips_the_op_and_is_planned_once(launches, fn, monkeypatch):
    tensors = inputs(fn, "cpu")
    fn(*tensors)
    monkeypatch.setattr(torch.library.CustomOpDef, "__call__", None)
    monkeypatch.setattr(plans.Planned, "_plan", None)
    monkeypatch.setattr(torch.Tensor, "as_strided", None)
    fn(*inputs(fn, "cpu"))
    assert len(launches) == 2


@every_function
def test_subclasses_and_vmap(launches, fn):
    one, other = inputs(fn, "cpu"), inputs(fn, "cpu")
    expected = [fn(*one), fn(*other)]
    pair = fn(*map(TwoTensor, one, other))
    check_equal([pair.a, pair.b], expected)
    stacked = map(torch.stack, zip(one, other, strict=True))
    check_equal(torch.vmap(fn)(*stacked), torch.stack(expected))


# The weight of `int4_linear` is not among its inputs.
@pytest.mark.parametrize("name", [*PLAIN, *(x for x in TABLE if x != "int4_linear")])
def test_meta_tensors(name):
    """The results and the gradients."""
    fn, tensors, differentiable = call(name, "cpu")
    for trained in (), differentiable:
        layouts = []
        for device in "cpu", "meta":
            leaves = [
                x.to(device).detach().requires_grad_(i in trained) for i, x in enumerate(tensors)
            ]
            found = [*results(fn, leaves), *run(fn, leaves)[2]]
            assert {x.device.type for x in found} == {device}
            layouts.append([(x.shape, x.stride(), x.dtype) for x in found])
        assert layouts[0] == layouts[1]


def block(x, weight, scale=None):
    q, k, v = ck.matmul(x, weight.T).unflatten(2, (3, 2, 64)).unbind(2)
    out, lse = ck.flash_attention(q, k, v, causal=True, scale=scale, return_lse=True)
    result = x.new_empty(x.shape)
    ck.matmul(out.flatten(2), weight[:128], out=result)
    return result, lse


def block_inputs(device, length):
    return normal(2, length, 64, device=device), normal(384, 64, device=device) / 8


@on("mock", "native")
@pytest.mark.full
def test_compile_with_dynamic_shapes_and_scales(device):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, scale in (20, 0.5), (33, 0.25), (47, 2), (9, None):
        tensors = block_inputs(device, length)
        check_equal(compiled(*tensors, scale), block(*tensors, scale))


@pytest.mark.parametrize("scale", [np.float32(0.5), torch.tensor(0.5)], ids=["numpy", "tensor"])
def test_compile_with_a_scale_that_is_data(scale):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    tensors = block_inputs("cpu", 20)
    for value in scale, scale * 2:
        check_equal(compiled(*tensors, value), block(*tensors, value))


def test_compile_under_autocast():
    torch.compiler.reset()
    a, b = inputs(ck.matmul, "cpu")
    with torch.autocast("cpu", torch.bfloat16):
        result = torch.compile(ck.matmul, fullgraph=True, backend="aot_eager")(a.float(), b.half())
    check_equal(result, ck.matmul(a, b))


# Streams, threads, processes and memory.


@on(*BUDGETS)
@every_function
def test_graph_replay_equals_eager(device, fn):
    tensors = inputs(fn, device)
    tensors[1] = place(tensors[1], (1, 0) if fn is ck.matmul else None, shift=1)  # a repack too
    fn(*tensors)
    graph = torch.cuda.CUDAGraph()
    plans.PLANS.clear()  # planning is safe during capture
    with torch.cuda.graph(graph):
        result = fn(*tensors)
    for _ in range(2):
        for tensor, fresh in zip(tensors, inputs(fn, device), strict=True):
            tensor.copy_(fresh)
        fn(*inputs(fn, device, length=33))
        graph.replay()
        check_equal(result, fn(*tensors))


@on(*BUDGETS)
@every_function
def test_repeats_are_bit_equal_beside_a_competing_stream(device, fn):
    if fn is ck.matmul:
        tensors = [normal(4100, 328, device=device), normal(4104, 328, device=device).T]
    else:
        tensors = AttentionCase(600, 700, batch=4, heads=16).draw(normal, device)
    options = {} if fn is ck.matmul else {"causal": True}
    first, noise = fn(*tensors, **options), torch.zeros(2**22, device=device)
    differs = torch.zeros((), dtype=torch.bool, device=device)
    competitor = torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(1000):
        with torch.cuda.stream(competitor):
            noise.add_(1)
        differs |= (fn(*tensors, **options) != first).any()
    torch.cuda.synchronize()
    assert not differs


@on("cpu", "mock", "native", "sm_80")
@every_function
def test_first_calls_from_eight_new_threads(device, fn):
    calls = [inputs(fn, device, length=40 + i % 2) for i in range(8)]
    plans.PLANS.clear()
    start = threading.Barrier(8)

    def call(tensors):
        start.wait()
        return fn(*tensors)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, calls))
    check_equal(results, [fn(*tensors) for tensors in calls])


IMPORT_THEN_FORK = """
import os, sys, torch, cute_kernels as ck
assert not torch.cuda.is_initialized() and "cutlass" not in sys.modules
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
ones = torch.ones(40, 64, dtype=torch.bfloat16, device=sys.argv[1])
print(ck.matmul(ones, ones.T).unique().tolist())
"""


@on("cpu", "native")
@pytest.mark.slow
@pytest.mark.full
def test_import_then_fork(device):
    command = [sys.executable, "-c", IMPORT_THEN_FORK, device]
    root = Path(ck.__file__).parents[1]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert (child.returncode, child.stdout) == (0, "[64.0]\n"), child.stderr


@every_call
def test_no_tensor_is_kept_alive(device, name):
    plans.PLANS.clear()
    gc.disable()
    try:
        fn, tensors, _ = call(name, device)
        tensors += tree_leaves(fn(*tensors))
        storages = [StorageWeakRef(t.untyped_storage()) for t in tensors]
        tensors.clear()
        assert all(storage.expired() for storage in storages)
    finally:
        gc.enable()


def test_the_number_of_plans_is_bounded(launches, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 10)
    for length in range(1, 30):
        ck.matmul(*inputs(ck.matmul, "cpu", length))
        assert 0 < len(plans.PLANS) <= 10
