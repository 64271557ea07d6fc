"""Head dims beyond 256, and latent caches, whose values are the keys' leading columns.

A row is one token's query in one head. Forward tiles have 64 rows, or 32 or 16 in little shared
memory, and blocks 32 or 16 keys. The backward holds 64 to 16 tokens while 64 or 32 pass.
Cases share few kernels, and most run on only one of the two `mma.sync` budgets.
"""

from dataclasses import replace
from itertools import product

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import plans
from tests.support import kvcache_harness as cached
from tests.support.harness import (
    AttentionCase,
    attention_gradients,
    check_attention,
    check_attention_result,
    check_equal,
    check_gradients,
    check_gradients_result,
    gradients,
    normal,
    on,
)
from tests.support.option_harness import Case, Expected, Kit, guarded_allocations, run

everywhere = on("mock", "native", "sm_80", "sm_86")
on_sm_80, on_sm_86 = on("mock", "native", "sm_80"), on("mock", "native", "sm_86")
full = pytest.mark.full

WIDE = AttentionCase(97, 131, 512, heads=4, kv_heads=2)
PLAIN, PACKED = Kit("", 512), Kit("varlen", 512)
MASKS = Kit("q_valid kv_valid segment_ids attn_mask bias", 512)
SCORES = Kit("dropout_p alibi_slopes softcap sinks", 512, dtype=torch.float16)


def check_both_ways(device, *cases):
    for case in cases:
        check_attention(case, device)
        check_gradients(case, device)


def check_options(device, *cases):
    """As `option_harness.check_cases`, less the kernels of the deterministic backward."""
    for case, sharp in product(cases, (False, True) if device == "cuda" else (False,)):
        problem = case.draw(device)
        if sharp:
            problem = replace(problem.having(scale=4 * case.compiled.dim**-0.5), dlse=None)
        with guarded_allocations():
            results = run(problem)
        Expected(problem).check(results, f"{case}, {sharp=}")


# Without a cache.


@everywhere
@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.full_except(causal=True)
def test_lengths(device, causal):
    lengths = (2, 5), (5, 2), (33, 65), (129, 31)
    if device == "cuda":
        lengths += (1, 1), (15, 17), (64, 64), (63, 97), (300, 7), (257, 385)
    cases = [AttentionCase(q_len, k_len, 512, causal=causal, batch=1) for q_len, k_len in lengths]
    if device == "cuda":  # the largest error among 32 queries that see two keys is still luck
        cases[0] = replace(cases[0], batch=256)
    check_both_ways(device, *(case.with_enough_values() for case in cases))


@everywhere
@full
@pytest.mark.parametrize("heads, kv_heads", [(4, 2), (7, 1), (80, 1)])
def test_groups_of_heads(device, heads, kv_heads):
    """A tile may end inside a token, and a token may fill more than one."""
    case = replace(WIDE, q_len=19, k_len=70, heads=heads, kv_heads=kv_heads, causal=True)
    check_both_ways(device, case, replace(case, order="bhsd", scale=-0.05, batch=1))


@everywhere
@full
@pytest.mark.parametrize("q_len", [1, 40])
def test_split_keys(device, q_len):
    case = replace(WIDE, q_len=q_len, k_len=6001 if device == "cuda" else 300, batch=1)
    check_attention(case, device)
    check_attention(replace(case, causal=True), device)


@on("native", "sm_86")
def test_more_tiles_than_multiprocessors(device):
    check_both_ways(device, replace(WIDE, q_len=1100, k_len=1100, heads=8, causal=True))


@on("native", "sm_80")
@pytest.mark.memcheck
def test_tensors_that_end_with_their_allocation(device):
    check_both_ways(device, replace(WIDE, causal=True, guard=0))


@on_sm_80
@full
def test_head_dim_320(device):
    case = replace(WIDE, dim=320, dtype=torch.float16)
    check_both_ways(device, case, replace(case, causal=True), replace(case, dim=264))


@on("mock", "native")
@full
def test_narrow_values(device):
    check_both_ways(device, replace(WIDE, v_dim=64), replace(WIDE, v_dim=64, causal=True))


@everywhere
@full
def test_windows(device):
    masks = [(True, (3, None)), (True, (31, None)), (True, (33, None)), (False, (40, 5))]
    masks += [("top_left", (16, None)), (False, (None, 17))]
    case = Case(PLAIN, 97, 131, batch=1)
    check_options(device, *(replace(case, causal=causal, window=w) for causal, w in masks))


@on_sm_86
@full
def test_deterministic_gradients(device):
    case = replace(WIDE, causal=True, deterministic=True)
    check_gradients(case, device)
    case = replace(case, q_len=600, k_len=700) if device == "cuda" else case
    inputs = *case.draw(normal, device), *case.draw_incoming(normal, device)
    first, *others = (attention_gradients(*inputs, deterministic=True) for _ in range(4))
    check_equal(others, [first] * 3)


@on_sm_80
@full
def test_packed_sequences(device):
    case = Case(PACKED, q_lens=(70, 0, 1, 33, 5), k_lens=(65, 20, 130, 0, 31), margins=(3, 5))
    windowed = replace(case, k_lens=None, heads=3, kv_heads=1, window=(20, 2))
    check_options(device, replace(case, causal=True), replace(case, causal="top_left"), windowed)


@on_sm_80
@full
def test_every_mask_and_a_bias(device):
    case = Case(MASKS, 150, batch=3, heads=2, kv_heads=1)
    left = replace(case, padding="left", segments="recurring", mask="random", causal=True)
    broadcast = replace(case, padding="holes", segments="single", mask_dims="qk", bias_dims="h1k")
    check_options(device, case, replace(left, bias_hides="random"), broadcast)


@on_sm_86
@full
def test_tiles_take_the_blocks_of_their_lists(device):
    """Heads share tiles and lists unless their masks differ. Few tiles have their lists split."""
    case = Case(Kit("kv_valid attn_mask", 512), 150, 200, heads=6, kv_heads=2, mask_dims="b1qk")
    short = replace(case, q_len=3, k_len=700, padding="left")
    windowed = replace(case, batch=1, mask="random", mask_dims="qk", window=(40, 5))
    check_options(device, case, replace(case, mask_dims="hqk", causal=True), short, windowed)


@on_sm_86
@full
def test_dropout_and_every_change_of_scores(device):
    case = Case(SCORES, 97, 131)
    check_options(device, case, replace(case, q_len=150, causal=True, slope_dims="bh"))


@on("mock", "native")
@full
def test_the_sdpa_drop_in(device):
    def attend(*inputs):
        heads_first = (x.transpose(1, 2).contiguous() for x in inputs)
        out = ck.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return [out.transpose(1, 2)]

    inputs, (dout, _) = WIDE.draw(normal, device), WIDE.draw_incoming(normal, device)
    check_attention_result(*attend(*inputs), None, *inputs, "top_left")
    check_gradients_result(gradients(attend, inputs, [dout]), *inputs, dout, causal="top_left")


# On a cache.

# Queries and cached tokens: decodes, a chunk, a first prefill, drafts, and a sequence that rests.
STEP = (1, 150), (9, 60), (0, 20), (1, 0), (5, 0), (2, 127)
LATENT = cached.Case(576, 512, latent=True, heads=16, kv_heads=1, page_size=64, added=1)
PAGED = LATENT.mixing(*STEP, margins=(3, 5))
FLAT = LATENT.having(page_size=None, lengths=(130, 0, 31), q_len=2, added=2)


@on_sm_86
@full
def test_a_cache_of_head_dim_512(device):
    case = cached.Case(512, added=1).mixing(*STEP, (37, 30), margins=(3, 5))
    windowed = case.having(heads=7, kv_heads=1, window=(40, None), unseen_nan=True, pairs=64)
    cached.check_cases(device, case, windowed)


@on("cpu", "mock", "native", "sm_80", "sm_86")
@pytest.mark.parametrize("heads", [16, 128, 5])
@pytest.mark.full_except(heads=5)
def test_a_latent_step(device, heads):
    cached.check_cases(device, PAGED.having(heads=heads))


@everywhere
@full
def test_latent_keys_around_the_blocks(device):
    ends = [block + more for block in (16, 32, 64, 128, 160) for more in (-1, 0, 1)]
    cached.check_cases(device, PAGED.mixing(*[(1, end - 1) for end in ends], margins=(0, 0)))


@everywhere
@full
def test_latent_masks_hide_nan(device):
    masks = (False, None), ("top_left", None), (True, (33, None)), (False, (15, 2))
    case = PAGED.having(heads=5, unseen_nan=True)
    cached.check_cases(device, *(case.having(causal=causal, window=w) for causal, w in masks))


@everywhere
@full
def test_long_latent_sequences_are_split(device):
    length = 3001 if device == "cuda" else 301
    cached.check_cases(device, PAGED.mixing((2, length), (1, 40), heads=5))


@on_sm_80
@full
@pytest.mark.parametrize("page_size", [1, 5, 8, 48])
def test_latent_page_sizes(device, page_size):
    cached.check_cases(device, PAGED.having(page_size=page_size))


@on_sm_86
@full
def test_a_contiguous_latent_cache(device):
    long = FLAT.having(lengths=(2050 if device == "cuda" else 205,), q_len=1, added=0)
    cached.check_cases(device, FLAT, FLAT.having(heads=128, q_len=1, added=1), long)


@on("mock", "native")
@full
def test_latent_sinks(device):
    case = PAGED.having(sinks=True, dtype=torch.float16, heads=5)
    cached.check_cases(device, case, case.mixing((1, 1500 if device == "cuda" else 150), (2, 0)))


def apart(call):
    """The same call with values of their own, at the strides that latent ones have."""
    v_dim = call["v_cache"].shape[3]
    return call | {"v_cache": call["k_cache"].clone()[..., :v_dim], "v": call["k"][..., :v_dim]}


def dense(call, device):
    """A copy of a latent call without guard bands."""
    call = {name: x.to(device, copy=True) if torch.is_tensor(x) else x for name, x in call.items()}
    return call | cached.values_in_keys(call, call["v_cache"].shape[3])


@on_sm_86
@pytest.mark.parametrize("order", [("latent", "apart"), ("apart", "latent")], ids="-".join)
def test_latent_and_separate_caches_of_one_layout(device, order):
    """Only addresses tell the two calls apart. Their tiles may differ, and so the rounding."""
    plans.PLANS.clear()
    drawn = FLAT.having(lengths=(70, 0), heads=5).draw()
    calls = {"latent": dense(drawn, device), "apart": apart(dense(drawn, device))}
    expected, outs = cached.appended(drawn), {}
    for name in order:
        outs[name], lse = ck.flash_attention_kvcache(**calls[name], return_lse=True)
        cached.check_results(outs[name], lse, expected)
        for side in "k_cache", "v_cache":
            check_equal(cached.bits(calls[name][side]).cpu(), cached.bits(expected[side]))
    calls["apart"]["v_cache"].mul_(2)
    doubled = calls["apart"] | {"v": (2 * calls["apart"]["k"])[..., :512]}
    check_equal(ck.flash_attention_kvcache(**doubled), 2 * outs["apart"])


@on("cpu", "mock")
@full
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_a_latent_append(device, dynamic):
    def step(q, kv, lengths, k):
        return ck.flash_attention_kvcache(q, kv, kv[..., :512], lengths, k=k, return_lse=True)

    torch.compiler.reset()
    drawn = FLAT.draw()
    call, expected = dense(drawn, device), cached.appended(drawn)
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    results = compiled(*(call[name] for name in ("q", "k_cache", "cache_seqlens", "k")))
    cached.check_results(*results, expected)
    check_equal(cached.bits(call["k_cache"]), cached.bits(expected["k_cache"]))


@pytest.mark.parametrize(
    "values", [lambda kv: kv.clone()[..., :512], lambda kv: kv[..., 64:]], ids=["copy", "trailing"]
)
def test_keys_alone_need_a_latent_cache(launches, values):
    call = FLAT.having(lengths=(3,)).draw()
    with pytest.raises(ValueError, match="k is given but v is None"):
        ck.flash_attention_kvcache(**call | {"v_cache": values(call["k_cache"])})
    assert not launches


@pytest.mark.parametrize("dim, v_dim", [(584, 512), (576, 520)])
def test_a_cache_that_is_too_wide(launches, dim, v_dim):
    call = FLAT.having(dim=dim, v_dim=v_dim, lengths=(3,)).draw()
    with pytest.raises(ValueError, match="at most 512, or for the keys 576"):
        ck.flash_attention_kvcache(**call)
    assert not launches
