"""Dropout's statistics, and its seed under checkpoints and graphs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cute_kernels as ck
from tests.support.option_harness import Case, attend, check_same, kits, run


def kept(device, p, batch=4, heads=4, q_len=300):
    """Even weights on an identity for V: (batch, q_len, heads, 64), true where a weight stays."""
    q = torch.zeros(batch, q_len, heads, 64, dtype=torch.bfloat16, device=device)
    v = torch.eye(64, dtype=q.dtype, device=device)[:, None].expand(batch, 64, heads, 64)
    return ck.flash_attention(q, q[:, :64], v, dropout_p=p) > 0


def check_rate(events, rate, label):
    """Within five standard deviations, for independent events."""
    deviation = (rate * (1 - rate) / events.numel()) ** 0.5
    assert events.double().mean().item() == pytest.approx(rate, abs=5 * deviation), label


@kits("dropout")
@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_weights_are_dropped_independently(device, kit, p):
    first, second = kept(device, p), kept(device, p)
    check_rate(first, 1 - p, "kept")
    check_rate(first & second, (1 - p) ** 2, "kept by two calls")
    for dim, steps in enumerate([(1, 2), (1, 2, 8, 16, 64, 128), (1, 2), (1, 2, 8, 16, 32)]):
        for step in steps:
            pairs = first.unfold(dim, 2 * step, 2 * step)
            both = pairs[..., :step] & pairs[..., step:]
            check_rate(both, (1 - p) ** 2, f"kept {step} apart in dimension {dim}")


@kits("dropout", hosts=("cpu", "mock"))
def test_p_of_zero_and_one(device, kit):
    problem = replace(Case(kit, 150).draw(device), dlse=None)
    plain = run(problem, deterministic=True, dropout_p=0.0)
    without = replace(problem, options={})
    check_same(plain, run(without, deterministic=True))
    dropped = run(problem, dropout_p=1.0)
    torch.testing.assert_close(dropped.pop("lse"), plain.pop("lse"))
    check_same(dropped, {name: torch.zeros_like(t) for name, t in plain.items()})


def _selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@kits("dropout", "varlen_all", hosts=("cpu", "mock"), gpus=("native",))
@pytest.mark.parametrize(
    "mode",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": _selective},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_a_checkpoint_drops_the_same_weights(device, kit, mode):
    problem = Case(kit, 150, q_lens=(130, 20)).draw(device)
    layer = partial(attend, deterministic=True, **problem.options)
    leaves = [t.float().requires_grad_() for t in (problem.q, problem.k, problem.v)]
    torch.manual_seed(1)
    with torch.autocast(device, torch.bfloat16):
        results = checkpoint(layer, *leaves, **mode)
    torch.rand(9, device=device)  # later layers draw too
    torch.autograd.backward(results, (problem.dout, problem.dlse))
    actual = {f"d{name}": t.grad for name, t in zip("qkv", leaves, strict=True)}
    expected = run(problem, deterministic=True)
    check_same(actual, {name: expected[name] for name in actual}, problem.label)


@kits("dropout", hosts=())
def test_each_replay_of_a_graph_drops_anew(device, kit):
    problem = Case(kit).draw(device)
    run(problem, deterministic=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(problem, seed=None, deterministic=True)
    torch.manual_seed(1)
    graph.replay()
    first = {name: t.clone() for name, t in results.items()}
    graph.replay()
    assert not torch.equal(results["out"], first["out"])
    check_same(first, run(problem, deterministic=True), "the first replay")
    check_same(results, run(problem, seed=None, deterministic=True), "the second replay")
