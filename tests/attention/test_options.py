"""Every option of `flash_attention`, alone and together, forward and backward."""

import math
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
import torch

import cute_kernels as ck
from tests.support.harness import check_equal, clean, normal, on, place
from tests.support.option_harness import (
    KITS,
    Case,
    Expected,
    attend,
    check_cases,
    check_problem,
    check_same,
    geometry,
    guarded_allocations,
    kits,
    run,
)

DENSE = [name for name, kit in KITS.items() if "varlen" not in kit]
MIXES = "mix_ab", "mix_ac", "mix_bc"
BROADCASTS = [*map("".join, product("b1", "h1", "q1", "k1")), "hqk", "qk", "k"]


# The harness itself.


def test_every_pair_of_options_meets_in_a_mix():
    for pair in combinations(KITS["everything"].options.split(), 2):
        assert any(all(option in KITS[mix] for option in pair) for mix in MIXES), pair


def test_one_wrong_bit_of_a_mask_is_found_and_located():
    problem = Case("mask", mask="random").draw("cpu")
    mask = problem.options["attn_mask"].clone()
    mask[1, 2, 300, 17] ^= True
    with pytest.raises(AssertionError, match=r"lse .* 1 wrong, 0 NaN, in \[1, 2, 300\]"):
        Expected(problem).check(run(problem, attn_mask=mask))


def test_a_write_past_an_allocation_is_found():
    with pytest.raises(AssertionError, match="4 bytes written after"), guarded_allocations():
        torch.empty(5).as_strided((6,), (1,)).zero_()


# Each kit.


@on("cpu", "mock")
@pytest.mark.parametrize("kit", KITS)
@pytest.mark.full_except(device="mock")
def test_options_on_the_host(device, kit):
    case = Case(kit, 140, q_lens=(70, 0, 31))
    check_cases(device, case, replace(case, q_len=70, causal=True, window=(30, None)))


@kits(*DENSE, hosts=())
def test_options(device, kit):
    check_cases(device, Case(kit), Case(kit, 290, causal=True, window=(150, None), order="bhsd"))


@kits(*(name for name in reversed(DENSE) if "segment_ids" not in KITS[name]))
def test_cross_attention(device, kit):
    check_cases(
        device,
        Case(kit, 150, 401, kv_heads=4, causal=True),
        Case(kit, 401, 150, kv_heads=1, causal=True),
        Case(kit, 150, 301, causal="top_left", window=(70, 5)),
    )


@kits(*MIXES, "everything", hosts=())
def test_mixes_in_other_styles(device, kit):
    case = Case(kit, 700, batch=3, slope_dims="bh", bias_hides="blocks")
    check_cases(
        device,
        replace(case, padding="left", segments="recurring", mask_dims="b1qk", causal=True),
        replace(case, padding="holes", segments="scattered", bias_dims="hqk", window=(200, 90)),
        replace(case, segments="single", mask="all", mask_dims="k", bias_dims="b11k", kv_heads=4),
    )


@kits("padding", "segments", "mask", "mask128", "mix_ac", "mix_bc", hosts=())
def test_many_more_tiles_than_sms(device, kit, big_memory):
    check_cases(device, Case(kit, 520, batch=12, heads=16, kv_heads=4, mask_dims="b1qk"))


@kits("plain", "padding", "segments", "mask", "mix_ab", hosts=())
def test_more_than_32_blocks_in_a_row(device, kit, big_memory):
    case = Case(kit, 4500, batch=1, heads=1, kv_heads=1, padding="holes", segments="recurring")
    check_cases(device, case, replace(case, window=(4300, 130), padding="left"))


# Windows.


@kits("plain", "plain128")
def test_windows(device, kit):
    case = Case(kit, 420, batch=1, heads=2, kv_heads=1)
    check_cases(
        device,
        *(replace(case, window=w) for w in [(0, 0), (127, 129), (None, 40), (40, None)]),
        replace(case, window=(2**40, 2**31)),
        replace(case, k_len=130, window=(20, 30)),  # the first queries see nothing
        replace(case, k_len=130, window=(20, None), causal="top_left"),  # nor do the last here
        replace(case, q_len=70, k_len=700, window=(128, 64), causal=True),
    )


@kits("plain", "plain128")
def test_a_window_is_not_off_by_one(device, kit):
    dim, length = KITS[kit].dim, 400
    position = torch.arange(length, device=device)
    v = (position[:, None] % dim == torch.arange(dim, device=device)).bfloat16()
    behind, zeros = position[:, None] - position, torch.zeros_like(v)[None, :, None]
    for left in 3, 63, 64, 65, 127, 128, 129, 191, 192, 193:
        out, lse = attend(zeros, zeros, v[None, :, None], causal=True, window=(left, None))
        seen = ((behind >= 0) & (behind <= left)).float()
        counts = seen.sum(1)
        actual = {"lse": lse[0, 0].exp().round(), "out": (out[0, :, 0] * counts[:, None]).round()}
        check_same(actual, {"lse": counts, "out": seen @ v.float()}, f"keys counted, {left=}")
        if left == 3:
            check_equal(out[0, 3:, 0], (seen @ v.float() / 4)[3:].bfloat16())


# Padding and segments.


@kits("padding", "q_valid", "kv_valid")
@pytest.mark.full
def test_padding(device, kit):
    case = Case(kit, 450, batch=4, heads=2, kv_heads=1)
    check_cases(
        device,
        replace(case, padding="right", causal=True),
        replace(case, padding="left", causal=True),
        replace(case, padding="holes"),
        replace(case, padding="left", q_len=140, k_len=520),
    )


def _filled(problem, names, value):
    """The problem with `value` in the padding of these tensors."""
    everywhere = torch.ones(problem.q.shape[:2], dtype=torch.bool, device=problem.q.device)
    queries, keys = (problem.options.get(name, everywhere) for name in ("q_valid", "kv_valid"))
    tokens = {"q": queries, "dout": queries, "k": keys, "v": keys}
    real = {name: valid[..., None, None] for name, valid in tokens.items()}
    real["dlse"] = queries[:, None]
    if "bias" in names and "bias" in problem.options:
        pairs = queries[:, None, :, None] & keys[:, None, None]
        problem = problem.having(bias=problem.options["bias"].where(pairs, value))
    filled = {n: getattr(problem, n).where(real[n], value) for n in real if n in names}
    return replace(problem, **filled)


@kits("mix_ab", "q_valid", "kv_valid", "padding", "everything")
@pytest.mark.parametrize("names", ["q k v", "dout dlse bias"])
def test_nan_in_padding_changes_no_bit(device, kit, names):
    for style, value in ("right", math.nan), ("left", math.inf), ("holes", math.nan):
        problem = Case(kit, 290, heads=2, kv_heads=1, padding=style).draw(device)
        poisoned, zeroed = (_filled(problem, names.split(), fill) for fill in (value, 0))
        label = f"{problem.label} with {value} in the padding of {names}"
        check_same(run(poisoned, deterministic=True), run(zeroed, deterministic=True), label)
        if device == "cuda":
            Expected(zeroed).check(run(poisoned), f"{label}, not deterministic")


@kits("segments", "mix_ac")
@pytest.mark.full
def test_segments(device, kit):
    case = Case(kit, 600, heads=2, kv_heads=1, mask="all")
    styles = {"sorted": True, "recurring": False, "scattered": True, "single": False}
    check_cases(device, *(replace(case, segments=s, causal=c) for s, c in styles.items()))


# Tensor masks and biases.


@kits("mask", "bias")
def test_every_broadcast(device, kit):
    case = Case(kit, 270, 390) if device == "cuda" else Case(kit, 70, 135)
    check_cases(device, *(replace(case, mask_dims=dims, bias_dims=dims) for dims in BROADCASTS))


@kits("mask", "mask128", "bias")
def test_patterns(device, kit):
    """Of what a mask shows, and of where a bias is -inf."""
    case = Case(kit, 300, 420, batch=1)
    styles = "blocks", "random", "sparse", "all", "none"
    check_cases(device, *(replace(case, mask=style, bias_hides=style) for style in styles))


@kits("mask", "mix_ac", hosts=("cpu", "mock"))
@pytest.mark.parametrize("dims", ["bhqk", "b11k", "qk"])
def test_a_prepared_mask_serves_many_layers(device, kit, dims):
    case = Case(kit, 200, mask_dims=dims)
    mask = case.draw(device).options["attn_mask"]
    prepared = ck.prepare_mask(mask)
    for layer, causal in enumerate([False, True]):
        problem = replace(case, causal=causal).draw(device, seed=layer)
        results = [run(problem, attn_mask=m, deterministic=True) for m in (prepared, mask)]
        check_same(*results, problem.label)


@kits("bias")
def test_a_bias_of_the_lowest_finite_value_hides_keys(device, kit):
    """As transformers writes its masks. Times log2(e), that value overflows."""
    problem = Case(kit, bias_dims="b1qk", bias_hides="blocks").draw(device)
    bias = problem.options["bias"]
    bias[..., -1] = 0  # every query keeps a key, which comes last
    Expected(problem).check(run(problem, bias=bias.nan_to_num()), problem.label)


def _shifted(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


OPTION_VIEWS = {
    "one element in": _shifted,
    "no unit stride": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "odd pitch": lambda t: torch.cat([t, t[..., :1]], dim=-1)[..., :-1],
    "reversed dimensions": lambda t: t.permute(*_reverse(t)).contiguous().permute(*_reverse(t)),
    "first dimension expanded": lambda t: t[:1].expand_as(t),
    "last dimension expanded": lambda t: t[..., :1].expand_as(t),
}


def _reverse(tensor):
    return range(tensor.ndim)[::-1]


@kits(*MIXES, "varlen_all")
def test_options_in_any_layout(device, kit):
    problem = Case(kit, 150, slope_dims="bh", q_lens=(130, 20)).draw(device)
    tensors = {name: t for name, t in problem.options.items() if isinstance(t, torch.Tensor)}
    for layout, view in OPTION_VIEWS.items():
        views = {name: view(t) for name, t in tensors.items()}
        copies = {name: clean(t) for name, t in views.items()}
        results = [run(problem, deterministic=True, **options) for options in (views, copies)]
        check_same(*results, f"{problem.label}, {layout}")


@kits("mix_ab", "mix_ac")
def test_options_in_other_types(device, kit):
    problem = Case(kit, 150, window=(40, 30)).draw(device)
    types = {"q_valid": torch.int64, "kv_valid": torch.uint8, "segment_ids": torch.int32}
    others = {name: t.to(types[name]) for name, t in problem.options.items() if name in types}
    others |= {"window": [np.int64(40), np.int32(30)], "softcap": np.float32(2.5)}
    check_same(run(problem, deterministic=True, **others), run(problem, deterministic=True))


@kits("mix_ab", "mix_ac")
def test_gradients_in_any_layout(device, kit):
    problem = Case(kit, 150).draw(device)
    for dout in problem.dout[:1, :1, :1, :1].expand_as(problem.dout), place(problem.dout, shift=1):
        results = [run(replace(problem, dout=t), deterministic=True) for t in (dout, clean(dout))]
        check_same(*results, f"{problem.label}, dout of strides {dout.stride()}")


@kits("mask", "bias", hosts=())
def test_a_mask_or_bias_beyond_32_bit_offsets(device, kit, big_memory):
    problem = Case(kit, 200, batch=3).draw(device)
    name = KITS[kit].options
    values = problem.options[name]
    strides = 2**30 + 2, *values.stride()[1:]
    far = values.new_empty_strided(values.shape, strides).copy_(values)
    check_same(run(problem, deterministic=True, **{name: far}), run(problem, deterministic=True))


# Scores.


@kits("alibi")
def test_alibi_slopes_for_each_batch(device, kit):
    check_cases(device, Case(kit, 200, 333, slope_dims="bh"))


@kits("sinks")
def test_sinks_far_from_the_scores(device, kit):
    problem = Case(kit, 300, 140, causal=True).draw(device)  # 160 queries see the sink alone
    check_problem(problem.having(sinks=torch.tensor([-200.0, 0, 6, 200], device=device)))


@kits("mask", "bias", "softcap", "mix_ac")
def test_scale_zero_or_negative(device, kit):
    case = Case(kit, 130, causal=True, bias_hides="random")
    check_cases(device, replace(case, scale=0.0), replace(case, scale=-0.1))


@kits("padding", "mask", "softcap", "varlen")
@pytest.mark.parametrize("q_value, k_value", [(133120, 133120), (128, -128)])
def test_extreme_logits_give_the_mean_of_v(device, kit, q_value, k_value):
    problem = Case(kit, 200, kv_heads=4).draw(device)
    q, k, v = problem.q.fill_(q_value), problem.k.fill_(k_value), problem.v
    seen = geometry(q, k, problem.options)[0].float()
    mean = torch.einsum("bhqk,bkhd->bqhd", seen / seen.sum(3, True).clamp(min=1), v.float())
    torch.testing.assert_close(attend(q, k, v, **problem.options)[0], mean.to(v.dtype))


# Sizes.


@kits("padding", "mask", "bias")
def test_narrow_problems(device, kit):
    sizes = (1, 1), (2, 5), (5, 2), (1, 129), (129, 1), (8, 127), (65, 63), (128, 128), (129, 257)
    cases = [
        Case(kit, q_len, k_len, batch=max(2, 32 // min(q_len, k_len, 32)), causal=causal)
        for (q_len, k_len), causal in zip(sizes, [False, True, "top_left"] * 3, strict=True)
    ]
    check_cases(device, *cases, Case(kit, 300, 7, batch=4, causal=True))


@kits("mix_ab", hosts=("cpu", "mock"), gpus=("native",))
@pytest.mark.parametrize("batch, q_len, k_len", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_a_size_of_zero(device, kit, batch, q_len, k_len):
    problem = Case(kit, 5, 7).draw(device)
    options = problem.options
    problem = replace(
        problem.having(
            q_valid=options["q_valid"][:batch, :q_len],
            kv_valid=options["kv_valid"][:batch, :k_len],
            **{name: options[name][:batch, :, :q_len, :k_len] for name in ("attn_mask", "bias")},
        ),
        **{name: getattr(problem, name)[:batch, :q_len] for name in ("q", "dout")},
        **{name: getattr(problem, name)[:batch, :k_len] for name in ("k", "v")},
        dlse=problem.dlse[:batch, :, :q_len],
    )
    like = {"out": problem.q, "dq": problem.q, "dk": problem.k, "dv": problem.v}
    zeros = {n: torch.zeros_like(t) for n, t in (like | {"dbias": problem.options["bias"]}).items()}
    check_same(run(problem), zeros | {"lse": torch.full_like(problem.dlse, -math.inf)})


@kits("mask", "mix_ac", hosts=())
@pytest.mark.parametrize("batch, heads", [(65537, 1), (1, 65537)])
def test_more_batches_or_heads_than_a_grid_has_rows(device, kit, batch, heads, big_memory):
    # Not a single key: PyTorch's error is exactly 0 then, but dropout leaves a rounding in our
    # delta.
    check_problem(Case(kit, 8, batch=batch, heads=heads, kv_heads=heads).draw(device))


@kits("mask", "mix_ab")
def test_head_dims_that_are_padded(device, kit):
    problem = Case(kit, 200).draw(device)
    q, k = (normal(*t.shape[:3], 61, dtype=t.dtype, device=device) for t in (problem.q, problem.k))
    check_problem(replace(problem, q=q, k=k, v=problem.v[..., :56], dout=problem.dout[..., :56]))


@pytest.mark.memcheck
@kits("mix_ab", "mix_bc", gpus=("native",))
def test_options_that_end_with_their_allocation(device, kit):
    problem = Case(kit, 139, heads=2, kv_heads=1, padding="holes", guard=0).draw(device)
    Expected(problem).check(run(problem), problem.label)
