"""Few tiles and a long K: several CTAs share each tile's sum, and meet in a workspace."""

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import (
    MatmulCase,
    blank,
    check_equal,
    check_exact_product,
    check_fused,
    check_guards,
    check_matmul,
    integers,
    matmul,
    normal,
    on,
    operands,
    place,
)

SHAPES = [(3, 520, 8200), (40, 72, 16391), (250, 392, 8200)]
both_families = on("cpu", "mock", "native", "sm_80")
gpus = on("native", "sm_80")


def product(a, b):
    """Into aligned rows, so that all these tests share their kernels."""
    return ck.matmul(a, b, out=blank((a.shape[0], b.shape[1]), a.dtype, a.device))


@both_families
@pytest.mark.parametrize(
    "case",
    [
        *(MatmulCase(*shape) for shape in SHAPES),
        MatmulCase(250, 392, 8200, "tn", out_dtype=torch.float32),
        MatmulCase(40, 72, 4099, batch=(2, 3)),
    ],
    ids=lambda case: f"{case.m}x{case.n}x{case.k}-{case.layout}",
)
@pytest.mark.full_except(device="mock")
def test_products(device, case):
    check_matmul(matmul, case, device)


@both_families
def test_the_epilogue_applies_once_to_the_whole_sum(device):
    m, n, k = SHAPES[1]
    a, b = operands(integers, m, n, k, device)
    out, bias = place(integers(m, n, device=device)), integers(n, device=device)
    epilogue = {"alpha": 2, "beta": -1, "bias": bias, "activation": "relu"}
    before = out.clone()
    ck.matmul(a, b, c=out, out=out, **epilogue)
    check_fused(out, a, b, c=before, exact=True, **epilogue)
    check_guards(out)


@on("cpu", "mock", "native")
def test_the_gate_applies_to_the_whole_sum(device):
    m, n, k = SHAPES[0]
    (x, b), bias = operands(normal, m, n, k, device), normal(n, device=device)
    check_fused(ck.linear(x, b.T, bias, activation="swiglu"), x, b, bias=bias, activation="swiglu")


@gpus
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_repeats_are_bit_equal_on_two_streams_at_once(device, shape):
    calls = [operands(normal, *shape, device) for _ in range(2)]
    expected = [product(*call) for call in calls]
    outs = [blank(t.shape, t.dtype, device) for t in expected for _ in range(100)]
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # the launches queue up behind this, and so overlap
    for index in range(100):
        for which, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                ck.matmul(*calls[which], out=outs[100 * which + index])
    torch.cuda.synchronize()
    for which, first in enumerate(expected):
        results = torch.stack(outs[100 * which : 100 * (which + 1)])
        check_equal(results, first.expand_as(results))


@gpus
def test_graphs_replay_at_once_and_beside_eager_calls(device):
    """Both graphs are captured on one stream, yet replayed on two."""
    calls = [[operands(integers, *shape, device) for shape in SHAPES] for _ in range(2)]
    for call in calls[0]:
        product(*call)
    graphs, results = [torch.cuda.CUDAGraph() for _ in calls], []
    for graph, own_calls in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            results += [product(*call) for call in own_calls * 5]
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(3):
        for a, _ in calls[0] + calls[1]:
            a.copy_(a.roll(1, dims=1))
        torch.cuda.synchronize()
        # The later graph goes first: it must not rely on what the earlier one sets up.
        for graph, stream in zip(reversed(graphs), streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(2_000_000)
                graph.replay()
        eager = [product(*call) for call in calls[0]]
        torch.cuda.synchronize()
        for result, call in zip(
            results + eager, calls[0] * 5 + calls[1] * 5 + calls[0], strict=True
        ):
            check_exact_product(result, *call)


@both_families
def test_each_call_sees_the_result_of_the_last(device):
    """A kernel may start before the one ahead of it ends, but must not read or write early."""
    size, steps = 2048, 20
    order = torch.randperm(size).to(device)
    weight = torch.eye(size, dtype=torch.bfloat16, device=device)[order]
    x = expected = integers(3, size, device=device)
    ck.linear(x, weight)
    if x.is_cuda:
        torch.cuda._sleep(10_000_000)  # the launches queue up behind this
    for _ in range(steps):
        x = ck.linear(x, weight)
    for _ in range(steps):
        expected = expected[:, order]
    check_equal(x, expected)
