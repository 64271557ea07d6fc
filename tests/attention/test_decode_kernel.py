"""How streams cover a batch, and `flash_attention`'s own use of the decode kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.attention.decode.streams import span_of
from cute_kernels.device.integers import Divisor
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.harness import AttentionCase, check_attention, check_gradients, normal, on
from tests.signatures import checking_load


@given(sizes=st.lists(st.integers(1, 50), min_size=1, max_size=40), streams=st.integers(1, 200))
def test_streams_cover_every_block_once_and_parts_have_their_own_slots(sizes, streams):
    sequence_of = [sequence for sequence, size in enumerate(sizes) for _ in range(size)]
    spans = [
        range(*span_of(stream, Divisor.of(streams), len(sequence_of))) for stream in range(streams)
    ]
    assert [block for span in spans for block in span] == list(range(len(sequence_of)))
    assert sorted(map(bool, spans), reverse=True) == list(map(bool, spans))
    parts = {(stream, sequence_of[block]) for stream, span in enumerate(spans) for block in span}
    slots = {stream + sequence for stream, sequence in parts}
    assert len(slots) == len(parts) and max(slots) < streams + len(sizes)


@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
@pytest.mark.parametrize(
    "q_len, k_len, decodes", [(1, 512, True), (16, 900, True), (17, 900, False), (1, 100, False)]
)
def test_short_queries_take_the_decode_kernels(target, q_len, k_len, decodes, monkeypatch):
    launched = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[target])
    monkeypatch.setattr(compiler, "load", checking_load(launched))
    plans.PLANS.clear()
    q, k = torch.zeros(2, q_len, 8, 64).half(), torch.zeros(2, k_len, 2, 64).half()
    ck.flash_attention(q, k, k, softcap=5.0, sinks=torch.zeros(8), alibi_slopes=torch.zeros(8))
    plans.PLANS.clear()
    names = [config.name.split("_")[1] for config in launched]
    assert names == (["decode", "gather"] if decodes else ["forward"])


@on("native", "sm_86")
@pytest.mark.parametrize(
    "case",
    [
        AttentionCase(1, 4099, 128, heads=8, kv_heads=2, batch=3),
        AttentionCase(1, 20000, 128, heads=16, kv_heads=1, batch=1, causal=True),
        AttentionCase(3, 513, 128, heads=5, kv_heads=1, batch=40, causal="top_left", order="bhsd"),
        AttentionCase(16, 777, 64, heads=14, kv_heads=2, causal=True, scale=-0.2),
    ],
    ids=["grouped", "one long", "top left", "several tiles"],
)
def test_short_queries(device, case):
    check_attention(case, device)


@on("native")
def test_gradients_after_a_short_query(device):
    check_gradients(AttentionCase(8, 600, 64, heads=8, kv_heads=2, causal=True, batch=4), device)


@on("native")
@pytest.mark.parametrize("q_value, k_value", [(133120, 133120), (128, -128)])
def test_extreme_logits_weigh_unequal_parts_by_their_keys(device, q_value, k_value):
    v = normal(2, 1001, 2, 128, device=device)
    q, k = torch.full_like(v[:, :1], q_value), torch.full_like(v, k_value)
    expected = v.double().mean(1, keepdim=True)
    torch.testing.assert_close(
        ck.flash_attention(q, k, v).double(), expected, rtol=2**-8, atol=1e-6
    )
