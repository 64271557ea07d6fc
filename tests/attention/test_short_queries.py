"""Few queries on many keys, where a group's heads share a tile and the keys are split.

The kits are those whose backward kernels other tests compile. The hosts get a tenth of the keys.
"""

import math
from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import AttentionCase, check_attention, check_equal, on
from tests.support.option_harness import (
    Case,
    Expected,
    attend,
    check_cases,
    check_same,
    guarded_allocations,
    kits,
    run,
)

pytestmark = pytest.mark.full


def sized(device, kit, q_len, k_len, **fields):
    fields = {"batch": 1, "heads": 8, "kv_heads": 2} | fields
    return Case(kit, q_len, k_len if device == "cuda" else k_len // 10, **fields)


@on("mock", "native", "sm_80")
@pytest.mark.parametrize(
    "q_len, k_len, heads, kv_heads",
    [(17, 20001, 8, 2), (43, 4097, 3, 1), (200, 2000, 7, 1), (33, 5000, 32, 1), (129, 3000, 2, 2)],
)
def test_groups_of_heads(device, q_len, k_len, heads, kv_heads):
    k_len = k_len if device == "cuda" else k_len // 10
    case = AttentionCase(q_len, k_len, 128, heads=heads, kv_heads=kv_heads, batch=1)
    check_attention(case, device)
    check_attention(replace(case, causal=True, batch=2, order="bhsd", scale=-0.2), device)


@kits("plain128", "alibi")
def test_causal_masks_and_windows(device, kit):
    masks = [(False, None), (True, None), ("top_left", None), (True, (1500, None))]
    masks += [(False, (700, 5)), ("top_left", (3, None)), (False, (None, 0)), (True, (0, None))]
    case = sized(device, kit, 50, 4099, batch=2, slope_dims="bh")
    check_cases(device, *(replace(case, causal=causal, window=window) for causal, window in masks))


@kits("mask")
@pytest.mark.parametrize("q_len, k_len", [(1, 9000), (17, 20001), (200, 2050)])
def test_boolean_masks(device, kit, q_len, k_len):
    """Under a sparse mask, most splits hold nothing for most rows."""
    case = sized(device, kit, q_len, k_len, batch=2, heads=6)
    broadcast = [replace(case, mask_dims=dims) for dims in ("b1qk", "h1k", "qk")]
    others = [replace(case, mask=mask, causal=True) for mask in ("sparse", "none")]
    check_cases(device, case, *broadcast, *others)


@kits("bias")
@pytest.mark.parametrize("q_len, k_len", [(1, 9000), (17, 8191), (200, 2050)])
def test_biases(device, kit, q_len, k_len):
    case = sized(device, kit, q_len, k_len, batch=2, heads=6)
    broadcast = [replace(case, bias_dims=dims) for dims in ("b1qk", "h1k")]
    check_cases(device, case, *broadcast, replace(case, bias_hides="blocks", causal=True))


@kits("padding", "tall")
@pytest.mark.parametrize("style", ["left", "right", "holes"])
def test_padding(device, kit, style):
    case = sized(device, kit, 50, 5001, batch=3, padding=style)
    windowed = replace(case, q_len=17, causal=True, window=(2000, None))
    check_cases(device, case, windowed, replace(case, q_len=1))


@kits("padding", "tall")
@pytest.mark.parametrize("style", ["left", "holes"])
def test_nan_in_the_padding_changes_no_bit(device, kit, style):
    problem = sized(device, kit, 40, 6001, batch=3, padding=style).draw(device)
    expected = run(problem, deterministic=True)
    for tokens, name in (problem.q, "q_valid"), (problem.k, "kv_valid"), (problem.v, "kv_valid"):
        tokens[~problem.options[name]] = math.nan
    check_same(run(problem, deterministic=True), expected)


@kits("mix_ac")
def test_segments_with_few_tiles(device, kit):
    """Segments need as many queries as keys, so here it is the heads that are few."""
    length = 2050 if device == "cuda" else 205
    case = Case(kit, length, batch=1, heads=2, kv_heads=1, mask="random")
    short = replace(case, q_len=100, heads=8, segments="scattered")
    check_cases(device, case, replace(case, segments="recurring", causal=True), short)


def packed(device, kit, **fields):
    k_lens = 6001, 900, 0, 2049, 3000, 20
    k_lens = tuple(n if device == "cuda" else n // 10 for n in k_lens)
    fields = {"q_lens": (17, 0, 5, 70, 1, 33), "heads": 6, "margins": (3, 5)} | fields
    return Case(kit, k_lens=k_lens, **fields)


@kits("varlen")
def test_packed_sequences(device, kit):
    case = packed(device, kit)
    masks = (True, None), ("top_left", None), (True, (1100, None)), (False, (300, 4))
    cases = [replace(case, causal=causal, window=window) for causal, window in masks]
    decodes = replace(case, q_lens=(1,) * 6, heads=16, causal=True, margins=(0, 0))
    check_cases(device, case, *cases, decodes)


@kits("varlen")
def test_nan_outside_the_offsets_changes_no_bit(device, kit):
    problem = packed(device, kit, causal=True).draw(device)
    expected = run(problem, deterministic=True)
    for tokens in problem.q, problem.k, problem.v:
        tokens[:, :3] = tokens[:, -5:] = math.nan
    check_same(run(problem, deterministic=True), expected)


@kits("varlen_all", gpus=("native", "sm_80"))
def test_packed_sequences_with_score_options(device, kit):
    """Forward only: without its dropout, the kit would need backward kernels of its own."""
    problem = packed(device, kit, causal=True, slope_dims="bh").draw(device)
    del problem.options["dropout_p"]
    with guarded_allocations():
        out, lse = attend(problem.q, problem.k, problem.v, **problem.options)
    Expected(problem).check({"out": out, "lse": lse})


@kits("plain128", "mask", "bias")
@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize("order", ["bhsd", "bshd"])
def test_heads_first(device, kit, q_len, order):
    def sdpa(q, k, v, attn_mask=None, bias=None, **unused):
        tensors = (x.transpose(1, 2) for x in (q, k, v))
        mask = attn_mask if bias is None else bias
        return ck.scaled_dot_product_attention(*tensors, mask, enable_gqa=True).transpose(1, 2), q

    problem = replace(sized(device, kit, q_len, 5001, batch=2, order=order).draw(device), dlse=None)
    with guarded_allocations():
        results = run(problem, sdpa)
    del results["lse"]
    Expected(problem).check(results)


@kits("plain128", "mask", "varlen", hosts=())
def test_results_repeat(device, kit):
    case = packed(device, kit) if kit == "varlen" else sized(device, kit, 33, 20001)
    problem = case.draw(device)
    results = [attend(problem.q, problem.k, problem.v, **problem.options) for _ in range(100)]
    for repeats in map(torch.stack, zip(*results, strict=True)):
        check_equal(repeats, repeats[:1].expand_as(repeats))
