"""How calls with options reach the GPU: no syncs, no recompiles, graphs, streams and threads."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from cute_kernels.runtime import compiler, plans
from tests.support.harness import wait_for_autograd
from tests.support.option_harness import Case, Expected, attend, check_same, kits, run

NATIVE = ("native",)


@kits("mask128", "mix_bc", "varlen_all", hosts=())
def test_new_contents_and_lengths_compile_nothing(device, kit, monkeypatch):
    loaded, load = set(), compiler.load
    monkeypatch.setattr(compiler, "load", lambda *key: loaded.add(key) or load(*key))
    plans.PLANS.clear()

    def step(i, **case):
        case = Case(kit, 40 + 19 * i, q_lens=(7 * i, 30, *[5] * i), kv_heads=4, **case)
        problem = case.draw(device, seed=i)
        numbers = {"softcap": 1.0 + i, "dropout_p": 0.1 + i / 20}
        run(problem, **{name: x for name, x in numbers.items() if name in problem.options})

    step(0)
    first = set(loaded)
    # The gradient of a bias that many heads share has a kernel of its own.
    step(1, mask="none", mask_dims="b11k", bias_dims="hqk", window=(np.int64(3), None))
    step(2, mask="all", padding="holes", segments="scattered", causal=True, scale=0.3)
    step(9, mask="sparse", mask_dims="qk", slope_dims="bh", causal="top_left", window=(9, 9))
    assert first
    assert loaded == first


@kits("mix_ab", "mix_ac", "varlen_all", hosts=())
def test_nothing_waits_for_the_device(device, kit):
    problem = Case(kit).draw(device)
    plans.PLANS.clear()  # nor does planning
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(problem)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    Expected(problem).check(results, problem.label)


@kits("mix_ab", "mix_ac", "varlen_all", hosts=())
def test_a_graph_follows_new_masks_and_offsets(device, kit):
    case = Case(kit, q_lens=(100, 200, 33))
    problem = case.draw(device)
    run(problem, deterministic=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(problem, seed=None, deterministic=True)
    for seed, lengths in enumerate([(0, 330, 3), (129, 4, 200)], start=1):
        fresh = replace(case, q_lens=lengths, padding="left").draw(device, seed)
        for tensor, values in zip(problem.tensors, fresh.tensors, strict=True):
            tensor.copy_(values)
        torch.manual_seed(1)
        graph.replay()
        check_same(results, run(fresh, deterministic=True), fresh.label)


@kits("mix_bc", hosts=("cpu", "mock"), gpus=NATIVE)
@pytest.mark.parametrize("name", ["bias", "sinks"])
def test_an_option_may_be_the_only_parameter(device, kit, name):
    problem = Case(kit, 150).draw(device)
    expected = run(problem, deterministic=True)
    weight = torch.nn.Parameter(problem.options[name])
    options = problem.options | {name: weight, "deterministic": True}
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        torch.manual_seed(1)
        with mode():
            out, lse = attend(problem.q, problem.k, problem.v, **options)
        check_same({"out": out.detach()}, {"out": expected["out"]}, mode.__name__)
    torch.autograd.backward((out, lse), (problem.dout, problem.dlse))
    check_same({name: weight.grad}, {name: expected[f"d{name}"]})


@kits("mix_ab", "mix_ac", "varlen_all", gpus=NATIVE)
def test_no_option_is_kept_alive(device, kit):
    plans.PLANS.clear()
    gc.disable()
    try:
        problem = Case(kit, 70, q_lens=(30, 40)).draw(device)
        tensors = [*problem.tensors, *run(problem).values()]
        storages = [StorageWeakRef(t.untyped_storage()) for t in tensors]
        del problem, tensors
        wait_for_autograd(device)
        assert [i for i, storage in enumerate(storages) if not storage.expired()] == []
    finally:
        gc.enable()


@kits("mix_ac", "varlen")
def test_first_calls_from_eight_new_threads(device, kit):
    problems = [Case(kit, 140, q_lens=(i, 140 - i)).draw(device, seed=i) for i in range(8)]
    plans.PLANS.clear()

    def train(problem):
        return run(problem, seed=None, deterministic=True)

    with ThreadPoolExecutor(8) as pool:
        for problem, results in zip(problems, list(pool.map(train, problems)), strict=True):
            check_same(results, train(problem), problem.label)


@kits("padding", "mask", "varlen128", hosts=())
def test_results_repeat_beside_a_competing_stream(device, kit):
    lengths = tuple(i * 97 % 500 for i in range(16))
    case = Case(kit, 520, batch=8, heads=8, kv_heads=8, q_lens=lengths, mask_dims="b1qk")
    problem, other = case.draw(device), torch.cuda.Stream()
    first = run(problem, deterministic=True)
    differs = torch.zeros(len(first), dtype=torch.bool, device=device)
    other.wait_stream(torch.cuda.current_stream())
    for _ in range(200):
        with torch.cuda.stream(other):  # the same plan, which must share no workspace
            attend(problem.q, problem.k, problem.v, **problem.options)
        again = run(problem, seed=None, deterministic=True)
        differs |= torch.stack([(again[name] != t).any() for name, t in first.items()])
    other.synchronize()
    assert [name for name, flag in zip(first, differs.tolist(), strict=True) if flag] == []
