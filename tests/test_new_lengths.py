"""A length that has not been seen costs little, and its kernels do not depend on earlier calls."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm.blocks.sizes import typical
from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support.harness import check_equal, normal, on
from tests.support.tiers import examples

E4M3 = torch.float8_e4m3fn


def trained(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())


def linear(n, new):
    return trained(ck.linear, new(1, n, 64), new(72, 64), new(72))


def scaled(n, new):
    a, b, scale = new(n, 128).to(E4M3), new(64, 128).to(E4M3), new(n, 1).float()
    return [ck.scaled_matmul(a, b.T, scale, new(1).float()[0])]


def grouped(n, new):
    a = new(n, 64)
    offs = torch.tensor([5, n], dtype=torch.int32, device=a.device)
    return trained(lambda a, b: ck.grouped_matmul(a, b, offs), a, new(2, 64, 32))


def padded_attention(n, new):
    valid = new(2, n) > 0
    options = {"kv_valid": valid, "causal": True, "deterministic": True}
    return trained(lambda q, k: ck.flash_attention(q, k, k, **options), *new(2, 2, n, 2, 64))


def varlen(n, new):
    q = new(n, 2, 64)
    offsets = torch.tensor([0, 9, n], dtype=torch.int32, device=q.device)
    return trained(
        lambda q: ck.flash_attention_varlen(q, q, q, offsets, offsets, deterministic=True), q
    )


def decode(n, new):
    k = new(1, 2, 512 + n, 64)
    return [ck.scaled_dot_product_attention(new(1, 2, 1, 64), k, k)]


def step(n, new):
    q, (k, v), caches = new(n, 4, 64), new(2, n, 2, 64), new(2, 2, 1100, 2, 64)
    offsets = torch.tensor([0, 1, n], dtype=torch.int32, device=q.device)
    named = {"k": k, "v": v, "cu_seqlens_q": offsets}
    outs = None, torch.empty_like(q)
    return [ck.flash_attention_kvcache(q, *caches, 70, **named, out=out) for out in outs]


CALLS = pytest.mark.parametrize(
    "call", [linear, scaled, grouped, padded_attention, varlen, decode, step]
)


@CALLS
@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_near_lengths_share_their_launches(call, target, monkeypatch):
    loads = Counter()
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[target])
    monkeypatch.setattr(compiler, "load", lambda *_: loads.update([n]) or (lambda *_: None))
    plans.PLANS.clear()
    for n in range(161, 177):
        call(n, lambda *shape: torch.zeros(shape, dtype=torch.bfloat16))
    plans.PLANS.clear()
    assert list(loads) == [161, 176]


@CALLS
@on("native", "sm_80")
def test_a_shared_launch_gives_the_bits_of_its_own(call, device):
    def results(n):
        torch.manual_seed(n)
        return call(n, lambda *shape: normal(*shape, device=device))

    for first, second in (129, 143), (143, 129), (1021, 1010):
        plans.PLANS.clear()
        own = results(second)
        plans.PLANS.clear()
        results(first)
        for found, expected in zip(results(second), own, strict=True):
            check_equal(found, expected)


@examples(100)
@given(
    rows=st.integers(1, 20000),
    others=st.tuples(*[st.integers(1, 1000)] * 2),
    is_depth=st.booleans(),
    target=st.sampled_from(["sm_90", "sm_86"]),
)
def test_a_products_choice_follows_the_typical_length(rows, others, is_depth, target):
    def choice(rows):
        x, y = (8 * size for size in others)
        sizes, k_major = ((x, y, rows), False) if is_depth else ((rows, x, y), True)
        dtypes = ("bfloat16",) * 2, "bfloat16"
        problem = GemmProblem(*sizes, 1, *dtypes, k_major, k_major, False, "rows", True)
        return search.choose(TARGETS[target], problem)

    assert choice(rows) == choice(typical(rows))


def test_thousands_of_lengths_take_few_searches():
    assert len({search._size_class(rows, False, True) for rows in range(1, 6000)}) < 110
