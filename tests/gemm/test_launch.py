"""The model's choices are whole and sensible, and a launch passes what its kernel takes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm import cost, tiles
from cute_kernels.gemm.config import Call
from cute_kernels.gemm.split import Split
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.signatures import checking_load


def call(m, n, k):
    return Call(m, n, k, 1, "bfloat16", "bfloat16", True, True, False, "rows", True)


@given(sizes=st.tuples(*[st.integers(1, 1500)] * 3), target=st.sampled_from(["sm_90", "sm_86"]))
def test_the_parts_of_any_choice_cover_every_step_once(sizes, target):
    for choice in tiles.choices(TARGETS[target], call(*sizes)):
        if choice.tails and choice.whole < 140:
            count, steps = choice.whole + choice.tails, cost.ceil_div(sizes[2], choice.tile.k)
            split = Split.of(count, steps, choice.whole, choice.parts, None)
            ends = dict.fromkeys(range(count), 0)
            for part in map(split.part, range(split.count)):
                assert part.steps > 0 and part.first_step == ends[part.tile]
                ends[part.tile] += part.steps
            assert set(ends.values()) == {steps}


@pytest.mark.parametrize("target", TARGETS)
def test_few_rows_are_swapped_and_few_tiles_are_split(target):
    gpu = TARGETS[target]
    assert tiles.choose(gpu, call(4, 8192, 8192)).swapped
    assert tiles.choose(gpu, call(256, 256, 65536)).parts > 1
    assert tiles.choose(gpu, call(8192, 8192, 8192)).tile.m == 128


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
def test_launches_fit_their_kernels(target, monkeypatch):
    launched = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[target])
    monkeypatch.setattr(compiler, "load", checking_load(launched))
    plans.PLANS.clear()
    x, weight = (torch.zeros(rows, 16384, dtype=torch.float16) for rows in (3, 48))
    ck.matmul(x[:, :64], weight[:, :64].T)
    ck.matmul(x, weight.T, alpha=2, c=torch.zeros(48), beta=3, bias=torch.zeros(48))
    ck.matmul(x.view(2, 3, 8, 1024), weight.view(2, 3, 1024, 128))
    ck.linear(x, weight, weight[:, 0], activation="geglu")
    plans.PLANS.clear()
    assert [config.split for config in launched[:2]] == [False, True]
    assert launched[2].batched and launched[3].epilogue.gated
