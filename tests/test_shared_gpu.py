"""Persistent kernels claim their work: with few SMs, beside another kernel, and on two streams."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

import cute_kernels as ck
from benchmarks.holder import holding
from cute_kernels.gemm.heuristics import search
from cute_kernels.runtime import plans
from tests.support import kvcache_harness, option_harness
from tests.support.harness import (
    AttentionCase,
    MatmulCase,
    ScaledCase,
    check_attention,
    check_equal,
    check_gradients,
    check_matmul,
    check_scaled_matmul,
    integers,
    matmul,
    normal,
    on,
)

pytestmark = on("native")
E4M3 = torch.float8_e4m3fn


@pytest.fixture
def few_sms(device, monkeypatch):
    """Small problems then take many rounds."""
    gpu = replace(plans.gpu_for(torch.device(device, 0)), sm_count=20)
    if gpu.arch != 90:
        pytest.skip("only Hopper's kernels are persistent")
    monkeypatch.setattr(plans, "gpu_for", lambda device: gpu)
    plans.PLANS.clear()
    yield
    plans.PLANS.clear()


@pytest.fixture
def prefer(few_sms, monkeypatch):
    """Makes products take a kind of tile and a cluster, if they can. They must then claim."""

    def set_way(ping_pong, cluster, split=False, height=128):
        def distance(x):
            shape, kernel = x.launch_shape, x.kernel
            unlike = kernel.tile.ping_pong != ping_pong, (shape.down, shape.across) != cluster
            return (
                kernel.swapped,
                not x.claims,
                kernel.split != split,
                *unlike,
                kernel.tile.m != height,
            )

        def choose(gpu, problem):
            chosen = min(search.ranked(gpu, problem), key=distance)
            assert chosen.claims
            return chosen

        monkeypatch.setattr(search, "choose", choose)
        plans.PLANS.clear()

    return set_way


@pytest.mark.parametrize(("ping_pong", "split"), [(False, False), (True, False), (False, True)])
def test_products(device, prefer, ping_pong, split):
    """A unit has from 16 rounds to one, and the last ones are cut short."""
    for cluster, k in product([(1, 1), (2, 1), (2, 2)], [64, 328, 1500]):
        prefer(ping_pong, cluster, split)
        check_matmul(matmul, MatmulCase(5000 if k == 64 else 2700, 3400, k), device)


def test_small_tiles_and_decoded_weights(device, prefer):
    prefer(False, (1, 2), height=64)
    check_matmul(matmul, MatmulCase(40, 30000, 1000), device)
    decoded = ScaledCase(40, 30000, 1024, b_dtype=torch.int8, scale_b=(None, 1))
    for cluster in (1, 1), (2, 1):
        prefer(False, cluster)
        check_scaled_matmul(decoded, device)


@pytest.mark.parametrize("scale_b", [(128, 128), (None, 1)])
def test_scaled_products(device, prefer, scale_b):
    """The warp that claims gathers the scales of `b` too, or has none to gather."""
    for cluster, k in product([(1, 1), (2, 1)], [256, 2560]):
        prefer(False, cluster)
        case = ScaledCase(2700, 2560, k, dtype=E4M3, scale_a=(1, 128), scale_b=scale_b)
        check_scaled_matmul(case, device)


@pytest.mark.parametrize("ping_pong", [False, True])
def test_groups_of_rows(device, prefer, ping_pong):
    """Tiles without a step follow the last group."""
    ends = [700, 700, 1901, 2000, 3333]
    offs = torch.tensor(ends, dtype=torch.int32, device=device)
    for cluster, k in product([(1, 1), (2, 1)], [256, 1280]):
        prefer(ping_pong, cluster)
        a, b = integers(5000, k, device=device), integers(5, 2000, k, device=device).mT
        expected = torch.zeros(5000, 2000, dtype=torch.float64, device=device)
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            expected[start:end] = a[start:end].double() @ b[group].double()
        check_equal(ck.grouped_matmul(a, b, offs), expected.bfloat16())


def test_groups_of_depth(device, prefer):
    prefer(False, (2, 1))
    ends = [700, 700, 1901, 2000, 5000]
    a, b = integers(5000, 1024, device=device), integers(5000, 1536, device=device)
    found = ck.grouped_matmul(a.T, b, torch.tensor(ends, dtype=torch.int32, device=device))
    parts = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    check_equal(found, torch.stack([a[x].double().T @ b[x].double() for x in parts]).bfloat16())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_attention(device, few_sms, causal, deterministic):
    """A causal call is dealt out, claims all but the first units, or claims all."""
    for batch in 1, 5, 11:
        case = AttentionCase(1100, 1100, 128, causal=causal, batch=batch, heads=7, kv_heads=7)
        check_attention(case, device)
        check_gradients(replace(case, deterministic=deterministic), device)


def test_attention_on_packed_sequences(device, few_sms):
    case = option_harness.Case("varlen", q_lens=(700, 0, 1, 1300, 77, 900), heads=8, causal=True)
    option_harness.check_cases(device, case)


@pytest.mark.parametrize("cache_dtype", [None, E4M3])
def test_short_decodes_with_spare_workers(device, monkeypatch, cache_dtype):
    monkeypatch.setattr("cute_kernels.attention.heuristics.decode.SPARED_BYTES", 0)
    plans.PLANS.clear()
    case = kvcache_harness.Case(cache_dtype=cache_dtype)
    kvcache_harness.check_cases(device, case, case.having(lengths=(5,)), case.having(added=1))
    kvcache_harness.check_cases(device, case.having(lengths=(300,) * 64, kv_heads=8))
    plans.PLANS.clear()


def calls(device):
    """Each takes several rounds on any GPU, and repeats bit for bit."""
    a, q = normal(6000, 4096, device=device), normal(4, 4096, 16, 128, device=device)

    def gradient(causal):
        leaf = q.detach().requires_grad_()
        out = ck.flash_attention(leaf, q, q, causal=causal, deterministic=True)
        return torch.autograd.grad(out, leaf, q)[0]

    cache = normal(8, 16384, 8, 128, device=device).to(E4M3)
    lengths = torch.randint(16384, (8,), dtype=torch.int32, device=device)
    return [
        partial(ck.linear, a, a),
        partial(ck.linear, a[:, :256], a[:, :256]),
        partial(ck.flash_attention, q, q, q, causal=True),
        partial(ck.flash_attention, q[:, :1], q, q),
        partial(ck.flash_attention_kvcache, q[0, :8, None], cache, cache, lengths),
        partial(gradient, True),
        partial(gradient, False),
    ]


def test_results_do_not_depend_on_which_sms_are_free(device):
    for call in calls(device):
        expected = call()
        call()  # the allocator then has all that the next call takes
        for sms in 1, 16, 37:
            with holding(sms):
                found = call()
            check_equal(found, expected)
            del found


def test_streams_and_graphs_share_no_counter(device):
    for call in calls(device)[:3]:
        expected, streams, graphs, results = call(), [torch.cuda.Stream() for _ in range(3)], [], []
        for _ in streams[1:]:
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                results.append(call())
        for _ in range(3):
            for graph, stream in zip([None, *graphs], streams, strict=True):
                with torch.cuda.stream(stream):
                    if graph is None:
                        results.append(call())
                    else:
                        graph.replay()
        torch.cuda.synchronize()
        for found in results:
            check_equal(found, expected)
