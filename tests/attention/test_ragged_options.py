"""Masks, biases and functions where only the device knows the lengths: packed, and on a cache."""

import math
from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from tests.support import kvcache_harness, option_harness
from tests.support.harness import check_equal, normal, on
from tests.support.option_harness import Kit, check_problem, check_same, run

PACKED = option_harness.Case(Kit("varlen attn_mask bias", 64), heads=2, kv_heads=1, margins=(3, 5))
MIX = (1, 700), (150, 0), (0, 40), (3, 333), (140, 260), (5, 0)


def sawtooth(score, b, h, q_idx, kv_idx):
    return score + ((q_idx - kv_idx + h) % 4 - (q_idx + b) % 3) / 2


def first_and_near(b, h, q_idx, kv_idx):
    return (kv_idx < 4) | (q_idx - kv_idx < 70 + 30 * b)


def by_head(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx < 20 + 60 * h) | (kv_idx % 50 == h)


FUNCTIONS = kvcache_harness.Case(score_mod=sawtooth, mask_mod=first_and_near, added=1)
TENSORS = kvcache_harness.Case(dim=64, bias="1hqk", mask="b1qk", added=1)


@on("cpu", "native", "sm_80")
@pytest.mark.memcheck
def test_packed_sequences_take_their_own_corner(device):
    option_harness.check_cases(
        device,
        PACKED,
        replace(PACKED, k_lens=(7, 40, 0, 420, 77), causal=True, bias_dims="hqk", mask_dims="qk"),
        replace(PACKED, bias_dims="b11k", mask_dims="b1q1"),
    )


@on("native")
@pytest.mark.slow
def test_packed_sequences_of_wide_heads(device):
    case = replace(PACKED, kit=Kit("varlen attn_mask bias", 320), bias_dims="hqk")
    option_harness.check_cases(device, case, replace(case, mask_dims="b1qk", causal=True))


@on("cpu", "native")
def test_a_larger_tensor_than_the_sequences_need(device):
    problem = replace(PACKED, bias_dims="hqk", mask_dims="qk").draw(device)
    bias, mask = problem.options["bias"], problem.options["attn_mask"]
    larger = [torch.nn.functional.pad(x, (0, 131, 0, 70), value=1) for x in (bias, mask)]
    check_problem(problem.having(bias=larger[0], attn_mask=larger[1]))
    expected = run(problem, deterministic=True)
    check_same(run(problem, attn_mask=ck.prepare_mask(mask), deterministic=True), expected)


@on("native")
@pytest.mark.memcheck
def test_a_sequence_that_is_too_long_for_them_harms_no_other(device):
    problem = replace(PACKED, bias_dims="hqk", mask_dims="qk", margins=(0, 0)).draw(device)
    small = {name: problem.options[name][..., :130, :130].clone() for name in ("bias", "attn_mask")}
    found, expected = run(problem, **small, deterministic=True), run(problem, deterministic=True)
    for name in "out", "dq", "dk", "dv":
        check_equal(found[name][:, :131], expected[name][:, :131])


def test_the_reference_takes_them_too():
    problem = replace(PACKED, q_lens=(30, 0, 7)).draw("cpu")
    option_harness.Expected(problem).check(run(problem, library=ck.reference))


@on("cpu", "native", "sm_80")
@pytest.mark.memcheck
@pytest.mark.parametrize("case", [FUNCTIONS, TENSORS], ids=["functions", "tensors"])
def test_on_a_cache(device, case):
    cases = [case, case.having(q_len=5, added=0, causal=False), case.mixing(*MIX, margins=(2, 3))]
    if device != "cpu":
        cases.append(case.having(q_len=150, added=150, window=(200, None)))
    kvcache_harness.check_cases(device, *cases)


@on("cpu", "native")
def test_masks_that_differ_between_the_heads_of_a_cache(device):
    case = kvcache_harness.Case(dim=64, heads=4, mask="1hqk", mask_mod=by_head, added=1)
    kvcache_harness.check_cases(device, case, case.having(q_len=100, added=100))


@on("cpu", "native")
def test_under_a_tree_on_8_bits(device):
    case = FUNCTIONS.having(cache_dtype=torch.int8, scales="token", tree="each", q_len=6, added=6)
    kvcache_harness.check_cases(device, case.having(mask="b11k"))


@on("native", "sm_80")
def test_on_a_latent_cache(device):
    case = FUNCTIONS.having(dim=576, v_dim=512, latent=True, heads=16, kv_heads=1, page_size=64)
    kvcache_harness.check_cases(device, case.mixing(*MIX))


@on("native", "sm_80")
def test_a_cache_is_not_read_where_a_function_hides_it(device):
    q, (k, v) = normal(2, 1, 8, 128, device=device), normal(2, 2, 2048, 2, 128, device=device)
    lengths = torch.tensor([2048, 1500], dtype=torch.int32, device=device)
    expected = ck.flash_attention_kvcache(q, k, v, lengths, mask_mod=first_and_near)
    v[:, 128:1280] = math.nan
    check_equal(ck.flash_attention_kvcache(q, k, v, lengths, mask_mod=first_and_near), expected)


@pytest.mark.parametrize("name, dtype", [("bias", torch.float32), ("attn_mask", torch.bool)])
def test_what_does_not_fit_is_refused(name, dtype):
    q, offsets = torch.zeros(2, 3, 4, 8), torch.tensor([0, 2, 3])
    for shape in (3, 1, 3, 3), (2, 3, 3, 3), (3, 0):
        given = {name: torch.ones(shape, dtype=dtype)}
        with pytest.raises(ValueError, match=f"{name} has shape"):
            ck.flash_attention_varlen(q[0], q[0], q[0], offsets, offsets, **given)
        with pytest.raises(ValueError, match=f"{name} has shape"):
            ck.flash_attention_kvcache(q, q, q, 3, **given)
    with pytest.raises(ValueError, match=f"{name} has shape"):
        ck.flash_attention_kvcache(q, q, q, 3, **{name: torch.ones(2, 3, dtype=dtype)})
    given = {name: torch.ones(3, dtype=dtype), "indices": torch.zeros(2, 3, 1, dtype=torch.int32)}
    with pytest.raises(ValueError, match=f"{name} is given with indices"):
        ck.flash_attention_kvcache(q, q, q, 3, **given)
