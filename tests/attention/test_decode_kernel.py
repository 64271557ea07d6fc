"""How streams cover a batch, and `flash_attention`'s own use of the decode kernels."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.attention.heuristics.decode import combine_lanes, decode_splits
from cute_kernels.attention.kernels.decode.config import DecodeKernel
from cute_kernels.attention.kernels.decode.split_kv import span_of
from cute_kernels.device.integers import Divisor
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support.harness import AttentionCase, check_attention, check_gradients, normal, on
from tests.support.option_harness import Case, check_cases, padding
from tests.support.signatures import checking_load


@given(sizes=st.lists(st.integers(1, 50), min_size=1, max_size=40), splits=st.integers(1, 200))
def test_streams_cover_every_block_once_and_parts_have_their_own_slots(sizes, splits):
    sequence_of = [sequence for sequence, size in enumerate(sizes) for _ in range(size)]
    spans = [
        range(*span_of(split, Divisor.of(splits), len(sequence_of))) for split in range(splits)
    ]
    assert [block for span in spans for block in span] == list(range(len(sequence_of)))
    assert sorted(map(bool, spans), reverse=True) == list(map(bool, spans))
    partials = {(split, sequence_of[block]) for split, span in enumerate(spans) for block in span}
    slots = {split + sequence for split, sequence in partials}
    assert len(slots) == len(partials) and max(slots) < splits + len(sizes)


@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
@pytest.mark.parametrize(
    "q_len, k_len, kernels",
    [(1, 512, "decode"), (16, 900, "decode"), (17, 9000, "chunk"), (1, 100, "list forward")],
)
def test_short_queries_split_their_keys(target, q_len, k_len, kernels, monkeypatch):
    launched = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[target])
    monkeypatch.setattr(compiler, "load", checking_load(launched))
    plans.PLANS.clear()
    q, k = torch.zeros(2, q_len, 8, 64).half(), torch.zeros(2, k_len, 2, 64).half()
    heads, valid = torch.zeros(8), torch.ones(2, k_len, dtype=torch.bool)
    ck.flash_attention(q, k, k, softcap=5.0, sinks=heads, alibi_slopes=heads, kv_valid=valid)
    plans.PLANS.clear()
    names = [config.name.split("_")[1] for config in launched]
    assert names == kernels.split()


@given(splits=st.integers(1, 1056), batch=st.integers(1, 4096), outputs=st.integers(8, 2**16))
def test_the_merge_cuts_rows_finely_only_while_the_sms_have_room(splits, batch, outputs):
    gpu = TARGETS["sm_90"]
    lanes = combine_lanes(gpu, splits, batch, outputs)
    assert lanes in (2, 4, 8, 16, 32)
    warps = min(splits, batch) * outputs / (4 * lanes * gpu.sm_count)
    assert lanes == 32 or warps <= splits / batch / (32 // lanes)


@pytest.mark.parametrize(
    "batch, keys, kv_heads, splits, lanes",
    [(49, 1024, 2, 245, 32), (8, 1104, 2, 264, 8), (1, 8192, 2, 132, 2), (1, 4096, 8, 66, 2)],
)
def test_large_groups_of_heads_leave_little_to_merge(batch, keys, kv_heads, splits, lanes):
    gpu, config = TARGETS["sm_90"], DecodeKernel("bfloat16", "bfloat16", 128, 128, 1, 90)
    assert decode_splits(gpu, config.fitted(gpu.smem_limit), kv_heads, batch, keys) == splits
    assert combine_lanes(gpu, splits, batch, 32 * 128) == lanes


@pytest.mark.memcheck
@on("native")
@pytest.mark.parametrize("lanes", [2, 4, 8, 16, 32])
def test_subwarps_of_any_width_merge_alike(device, lanes, monkeypatch):
    monkeypatch.setattr("cute_kernels.attention.decode.combine_lanes", lambda *sizes: lanes)
    check_attention(AttentionCase(1, 4099, 128, heads=7, kv_heads=1, batch=3), device)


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


@on("mock", "native", "sm_86")
@pytest.mark.parametrize("style", ["left", "right", "holes"])
def test_short_queries_over_padded_keys(device, style):
    case = Case("kv_valid", 1, 777, batch=3, padding=style)
    check_cases(device, case, replace(case, q_len=13, causal=True, window=(300, None)))


@pytest.mark.memcheck
@on("native")
def test_nan_in_padded_keys_changes_nothing(device):
    q, k, v = (normal(3, length, 2, 128, device=device).clone() for length in (2, 601, 601))
    valid = padding("holes", 3, 601).to(device)
    expected = ck.flash_attention(q, k, v, kv_valid=valid)
    k[~valid], v[~valid] = torch.nan, torch.nan
    assert torch.equal(ck.flash_attention(q, k, v, kv_valid=valid), expected)
    assert expected[:2].any() and not expected[2].any()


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
