"""On Hopper, repeatable gradients sum dQ in turns. A wrong rank would hang, or lose a term."""

from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import compiler, plans
from tests.support import option_harness
from tests.support.harness import AttentionCase, check_equal, check_gradients, normal, on

pytestmark = on("native")


@pytest.fixture(autouse=True)
def in_turns(device, monkeypatch):
    """Small problems take them too."""
    if plans.gpu_for(torch.device(device, 0)).arch != 90:
        pytest.skip("only Hopper's tiles take turns")
    loaded, load = [], compiler.load
    monkeypatch.setattr("cute_kernels.attention.heuristics.backward.TURN_QUERIES", 0)
    monkeypatch.setattr(compiler, "load", lambda *x: loaded.append(x[0].name) or load(*x))
    plans.PLANS.clear()
    yield
    plans.PLANS.clear()
    assert any("_ordered_" in name for name in loaded)


def check_lengths(case, device):
    """With more queries than keys, whole blocks of a causal call meet no tile."""
    for q_len, k_len in (1, 300), (129, 513), (700, 260), (641, 641):
        for causal in False, True, "top_left":
            sized = replace(case, q_len=q_len, k_len=k_len, causal=causal)
            check_gradients(sized.with_enough_values(), device)
    for kv_heads in 1, 3:  # every SM gets several tiles
        many = replace(case, q_len=330, k_len=600, batch=19, heads=6, kv_heads=kv_heads)
        check_gradients(replace(many, causal=kv_heads > 1), device)


@pytest.mark.parametrize("dim", [40, 64, 128])
def test_gradients(device, dim):
    check_lengths(AttentionCase(0, 0, dim, deterministic=True), device)


def test_wide_steps(device, long_work):
    check_lengths(AttentionCase(0, 0, 128, deterministic=True), device)


@pytest.mark.memcheck
def test_tensors_that_end_with_their_allocation(device):
    check_gradients(AttentionCase(161, 403, 128, guard=0, deterministic=True), device)


@pytest.mark.parametrize("options", ["", "softcap sinks", "alibi_slopes dropout_p"])
def test_windows_and_options(device, options):
    case = option_harness.Case(option_harness.Kit(options, 64), q_len=700)
    windows = (200, 0), (0, 0), (None, 130), (70, 300)
    cases = [replace(case, window=x, k_len=k_len) for x in windows for k_len in (390, 900)]
    option_harness.check_cases(device, *cases[1::3] if options else cases)


@pytest.mark.parametrize("q_len, k_len, causal", [(5500, 5500, True), (330, 2600, False)])
def test_gradients_repeat(device, q_len, k_len, causal):
    """On few queries, each tile adds as soon as it may."""
    q, k = (normal(2, n, 9, 128, device=device).requires_grad_() for n in (q_len, k_len))
    out = ck.flash_attention(q, k, k, causal=causal, deterministic=True)
    first = torch.autograd.grad(out, q, q, retain_graph=True)[0]
    for _ in range(100_000 // q_len):
        check_equal(torch.autograd.grad(out, q, q, retain_graph=True)[0], first)
