"""`flash_attention_kvcache` against fp64. Cases share the few kernels that those on top compile."""

import math
from random import Random

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import E4M3, E5M2, VIEWS, check_equal, clean, on, param
from tests.support.kvcache_harness import (
    STORED,
    Case,
    appended,
    bits,
    check_cache,
    check_cases,
    check_results,
    fill_unused,
    rows_of,
    run,
)

PAGED, SMALL = Case(), Case(dim=64)
FLAT, FLAT_F16 = Case(page_size=None), Case(dim=64, dtype=torch.float16, page_size=None)
INT8 = Case(cache_dtype=torch.int8, scales="token", zeros=True)
FP8 = Case(cache_dtype=E4M3, scales="token")
KINDS = {"paged": PAGED, "flat": FLAT, "int8": INT8, "fp8": FP8}
SEVERAL = {"q_len": 5, "added": 5}  # more than 16 rows

usual = on("cpu", "mock", "native")
kernels = on("mock", "native")


def each(cases, also_sm_86=(), hosts=("cpu", "mock")):
    """Decorator: run with each named `case`."""
    pairs = [(device, name) for name in cases for device in (*hosts, "native")]
    pairs += [("sm_86", name) for name in also_sm_86]
    values = [param(device, cases[name], id=f"{device}-{name}") for device, name in pairs]
    return pytest.mark.parametrize("device, case", values, indirect=["device"])


@each(KINDS, ["paged", "int8", "fp8"], hosts=["mock"])
def test_one_query_or_several(device, case):
    appending = [case.having(q_len=n, added=n) for n in (1, 3, 5)]
    check_cases(device, case, *appending, case.having(q_len=70, added=70, lengths=(130, 0, 63)))


@usual
def test_queries_and_new_tokens_differ_in_number(device):
    counts = (5, 0), (5, 2), (1, 40), (70, 0)
    check_cases(device, *(SMALL.having(q_len=q_len, added=added) for q_len, added in counts))


@kernels
@pytest.mark.parametrize("group", [1, 4, 7, 8, 32])
def test_groups_of_heads(device, group):
    case = SMALL.having(heads=3 * group, kv_heads=3, lengths=(130, 0, 1, 77))
    check_cases(device, case, case.having(q_len=3, added=3), case.having(heads=group, kv_heads=1))


@each(
    {
        "256": Case(dim=256),
        "80": Case(dim=80),
        "192/128": Case(dim=192, v_dim=128),
        "33": Case(dim=33),
        "33/57": Case(dim=33, v_dim=57),
        "64 fp16": FLAT_F16,
    },
    ["256"],
    hosts=["mock"],
)
def test_head_dims(device, case):
    check_cases(device, case.having(added=1), case.having(**SEVERAL))


@each(
    {
        "dim 1": Case(dim=1, v_dim=3, lengths=(2, 1, 0, 2) * 8, q_len=2),
        "int8 256": INT8.having(dim=256),
        "int8 80": INT8.having(dim=80, **SEVERAL),
        "int8 40/33": INT8.having(dim=40, v_dim=33, added=1),
        "int8 symmetric": FLAT_F16.having(cache_dtype=torch.int8, scales="token", added=1),
        "e4m3 unscaled": FLAT_F16.having(cache_dtype=E4M3, added=1),
        "e5m2": FLAT_F16.having(cache_dtype=E5M2, scales="token", **SEVERAL),
    },
    ["e5m2"],
)
@pytest.mark.full_except(device="mock")
def test_other_formats(device, case):
    check_cases(device, case)


@each({"int8": INT8, "fp8": FP8})
@pytest.mark.full_except(device="mock")
def test_static_scales(device, case):
    check_cases(device, *(case.having(scales=x, added=2) for x in ("head", "tensor", "expanded")))


@each({"paged": SMALL, "int8": INT8}, ["int8"], hosts=["mock"])
def test_any_page_size(device, case):
    case = case.having(lengths=(130, 0, 259, 15), added=3)
    sized = [case.having(page_size=size) for size in (1, 3, 24, 64, 256)]
    check_cases(device, *sized, case.having(page_size=7, **SEVERAL))


@usual
def test_shared_pages(device):
    case = SMALL.having(lengths=(48, 130, 49, 200), shared_pages=3, added=2)
    check_cases(device, case, case.having(**SEVERAL), case.having(lengths=(48, 20, 33), added=0))


@each({"paged": PAGED}, ["paged"])
@pytest.mark.full_except(device="mock")
def test_masks(device, case):
    masks = [(False, None), ("top_left", None), (False, (40, 2)), ("top_left", (2, None))]
    masks += [(True, (left, None)) for left in (0, 31, 100)]
    case = case.having(lengths=(130, 0, 2, 200))
    cases = [case.having(causal=causal, window=window) for causal, window in masks]
    check_cases(device, *cases, *(x.having(q_len=7, added=3) for x in cases))


@usual
@pytest.mark.parametrize("left", [3, 15, 31, 63, 127])
def test_a_window_weighs_exactly_its_keys(device, left):
    lengths = torch.tensor([128, 129, 200, 255], dtype=torch.int32, device=device)
    zeros = torch.zeros(4, 256, 1, 64, dtype=torch.float16, device=device)
    marks = torch.eye(64).repeat(4, 1).to(zeros)[:, None].expand_as(zeros)
    out = ck.flash_attention_kvcache(zeros[:, :1], zeros, marks, lengths, window=(left, 0))
    expected = [marks[0, n - 1 - left : n].mean(0, keepdim=True) for n in lengths.tolist()]
    check_equal(out, torch.stack(expected))


@each(
    {
        "all": PAGED.having(softcap=2.5, alibi="bh", sinks=True, added=1, window=(200, None)),
        "all, several": PAGED.having(softcap=2.5, alibi="h", sinks=True, q_len=7, added=2),
        "sinks": PAGED.having(sinks=True, q_len=3),
        "sinks fp16": FLAT_F16.having(sinks=True, **SEVERAL),
        "alibi": FLAT_F16.having(alibi="h", q_len=3, causal=False),
        "alibi top left": FLAT_F16.having(alibi="bh", q_len=4, causal="top_left"),
        "softcap int8": INT8.having(softcap=2.5, added=1),
        "scale 0": PAGED.having(scale=0.0, q_len=3),
        "negative scale": INT8.having(scale=-0.2, q_len=3),
        "sharp": PAGED.having(scale=0.4, **SEVERAL),
    },
    ["all"],
)
@pytest.mark.full_except(device="mock")
def test_score_options(device, case):
    check_cases(device, case)


@each({"paged": SMALL}, hosts=["mock"])
@pytest.mark.full
def test_very_uneven_lengths(device, case):
    random = Random(0)
    lengths = [int(2 ** random.uniform(0, 9)) for _ in range(70)]
    lengths[0] = lengths[31] = lengths[32] = lengths[69] = 0
    lengths[40] = 3000
    case = case.having(lengths=tuple(lengths), heads=4, kv_heads=1, page_size=48, added=1)
    check_cases(device, case, case.having(lengths=case.lengths[8:42], q_len=5, added=0))


@each({"flat": FLAT, "int8": INT8}, ["int8"], hosts=["mock"])
def test_one_long_sequence_is_split(device, case):
    case = case.having(lengths=(9001 if device == "cuda" else 2001,), heads=4, kv_heads=1, added=1)
    check_cases(device, case, case.having(window=(1500, None), **SEVERAL))


@each(KINDS, ["paged", "fp8"], hosts=["mock"])
def test_nan_past_the_lengths_changes_no_bit(device, case):
    for more in {}, SEVERAL:
        own = case.having(lengths=(32, 64, 96, 48), capacity=128, **more)
        poisoned, padded = own.draw(), own.draw()
        fill_unused(padded, 0)
        check_equal(run(own, poisoned, device), run(own, padded, device))


@each(KINDS)
def test_lengths_of_zero_give_zeros(device, case):
    case = case.having(lengths=(0, 0, 0), sinks=True)
    out, lse = run(case, case.draw(), device)
    assert not out.any() and (lse == -math.inf).all()


@pytest.mark.memcheck
@each(KINDS, ["paged", "int8"])
@pytest.mark.full_except(device="mock")
def test_wrong_indices_stay_inside_the_cache(device, case):
    lengths = 96, 97, 2**31 - 1, -1, -(2**31), 94, 50
    case = case.having(lengths=lengths, capacity=96, bad_pages=bool(case.page_size))
    bare = case.having(guard=0)  # for the sanitizer
    check_cases(device, case.having(added=1), bare.having(added=1), bare.having(**SEVERAL))


@usual
def test_more_new_tokens_than_fit(device):
    check_cases(device, SMALL.having(lengths=(0, 5, 32), capacity=32, added=50, q_len=3))


@each({"flat": FLAT, "int8": INT8}, hosts=["mock"])
def test_layouts(device, case):
    case = case.having(added=2, lengths=(130, 0, 77))
    ordered = [case.having(order=order) for order in ("bhsd", "sbhd")]
    check_cases(device, *ordered, case.having(shift=1))


@kernels
@pytest.mark.parametrize("view", VIEWS)
def test_views_equal_their_copies(device, view):
    call = FLAT_F16.having(lengths=(40, 0, 77), added=2, q_len=2).draw()
    fill_unused(call, 0)
    call = FLAT_F16.placed(call, device)
    for names in ("q", "k", "v"), ("k_cache", "v_cache"):
        viewed = call | {name: VIEWS[view](call[name]) for name in names}
        if "k" not in names:
            del viewed["k"], viewed["v"]
        copied = {name: clean(x) if torch.is_tensor(x) else x for name, x in viewed.items()}
        check_equal(ck.flash_attention_kvcache(**viewed), ck.flash_attention_kvcache(**copied))
        check_equal(viewed["v_cache"], copied["v_cache"])


@usual
def test_indices_at_any_stride_and_width(device):
    case = SMALL.having(lengths=(40, 0, 77, 2**31 - 1), capacity=96, added=1, bad_pages=True)
    call = case.draw()
    expected = run(case, call, device)[0]

    def wide(x):  # out of range in 64 bits, though not in its low 32
        return x.long().where(x != 2**31 - 1, 2**32 + 1)

    for change in (
        wide,
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: torch._neg_view(-wide(x)),
    ):
        placed = case.placed(call, device)
        placed |= {name: change(placed[name]) for name in ("cache_seqlens", "page_table")}
        check_equal(ck.flash_attention_kvcache(**placed), expected)
        check_cache(placed, appended(call))


@each({"flat": FLAT_F16, "paged": SMALL.having(page_size=128)}, hosts=["mock"])
def test_a_batch_stride_of_2_to_the_30(device, case, big_memory):
    case = case.having(lengths=(100, 20, 127) if case.page_size is None else (127,), capacity=128)
    call = case.having(added=1).draw()
    if case.page_size:
        call["page_table"].fill_(2)
        call["k_cache"][2], call["v_cache"][2] = torch.randn(2, *call["k_cache"].shape[1:])
    placed, shape = case.placed(call, device), call["k_cache"].shape
    memory = torch.empty(2**31 + 2**16, dtype=case.dtype, device=device)
    for name, start in ("k_cache", 0), ("v_cache", 2**15):
        placed[name] = memory.as_strided(shape, (2**30, 128, 64, 1), start)
        bits(placed[name]).copy_(bits(call[name]))
    after = appended(call)
    check_results(*ck.flash_attention_kvcache(**placed, return_lse=True), after)
    assert all(torch.equal(bits(placed[name]).cpu(), bits(after[name])) for name in STORED[:2])


@kernels
@pytest.mark.full_except(device="native")
@pytest.mark.parametrize("batch", [33, 100, 1100])
def test_uneven_lengths_in_a_large_batch(device, batch):
    """A lane then has the sum of 32 lengths, and from 1025 on of more."""
    lengths = tuple(Random(0).choices([0, 1, 40, 170], k=batch))
    check_cases(device, SMALL.having(heads=3, kv_heads=1, lengths=lengths))


@pytest.mark.memcheck
@each(
    {
        "sinks": PAGED.having(sinks=True, q_len=3),
        "several": PAGED.having(**SEVERAL),
        "narrow": SMALL.having(dim=40),
        "int8": INT8.having(dim=120),
        "packed": FP8,
    },
    ["sinks", "packed"],
    hosts=["mock"],
)
@pytest.mark.full_except(device="native")
def test_whole_and_cut_sequences(device, case):
    """More sequences than splits. The second call finds the first one's notes in its workspace."""
    random, batch = Random(0), 80 if device == "cuda" else 10
    for _ in range(2):
        lengths = random.choices([0, 1, 40, 100, 450], [9, 9, 9, 9, 2], k=batch)
        drawn = case.having(heads=64, kv_heads=16, lengths=tuple(lengths))
        if case is FP8:
            drawn = drawn.having(q_lens=tuple(random.choices([0, 1, 2, 9], k=batch)))
        check_cases(device, drawn)


@kernels
def test_more_than_65535_sequences(device):
    batch = 65600 if device == "cuda" else 40
    k, v = torch.randn(2, batch, 1, 1, 64, device=device, dtype=torch.float16)
    k_cache, v_cache = torch.full((2, batch, 2, 1, 64), math.nan, device=device, dtype=k.dtype)
    check_equal(ck.flash_attention_kvcache(k / 4, k_cache, v_cache, 0, k=k, v=v), v)


@usual
def test_extreme_logits(device):
    """Beside such a score an LSE loses its count of keys, and the parts' counts differ."""
    v = (torch.arange(256, device=device) // 8).bfloat16()[:, None, None].repeat(2, 1, 1, 128)
    lengths = torch.tensor([256, 201], dtype=torch.int32, device=device)
    means = torch.stack([v[0].float().mean(0), v[1, :201].float().mean(0)])[:, None]
    for q_value, k_value in (133120, 133120), (128, -128):
        q, k = torch.full_like(v[:, :1], q_value), torch.full_like(v, k_value)
        out = ck.flash_attention_kvcache(q, k, v, lengths)
        torch.testing.assert_close(out.float(), means, rtol=2**-8, atol=0)


@on("native", "sm_86")
def test_results_repeat_beside_another_stream(device):
    case = INT8.having(lengths=(3000, 0, 17, 900, 2047), added=1)
    placed, other = case.placed(case.draw(), device), torch.cuda.Stream()
    noise = torch.zeros(2**24, device=device)
    results = []
    torch.cuda.synchronize()
    for _ in range(200):
        with torch.cuda.stream(other):
            noise.add_(1)
        results.append(ck.flash_attention_kvcache(**placed, return_lse=True))
    torch.cuda.synchronize()
    for repeats in map(torch.stack, zip(*results, strict=True)):
        check_equal(repeats, repeats[:1].expand_as(repeats))


@usual
@pytest.mark.parametrize("empty", ["batch", "q_len", "heads", "capacity", "added", "width"])
def test_a_size_of_zero(device, empty):
    sizes = {"batch": 2, "q_len": 1, "heads": 2, "capacity": 4, "added": 1, "width": 2} | {empty: 0}
    batch, q_len, heads, page_size, added, width = sizes.values()

    def ones(*shape):
        return torch.ones(*shape, 64, dtype=torch.bfloat16, device=device)

    caches, new = 0 * ones(2, 4, page_size, heads), ones(batch, added, heads)
    table = torch.arange(batch * width, dtype=torch.int32, device=device).view(batch, width)
    out, lse = ck.flash_attention_kvcache(
        ones(batch, q_len, heads), *caches, 0, k=new, v=new, page_table=table, return_lse=True
    )
    assert out.shape == (batch, q_len, heads, 64) and lse.shape == (batch, heads, q_len)
    assert not out.any() and (lse == -math.inf).all()
    assert caches.sum() == (2 * new.numel() if empty == "q_len" else 0)


@usual
@pytest.mark.parametrize("pages, dim, v_dim", [(0, 64, 64), (2, 0, 8), (2, 8, 0)])
def test_no_pages_or_no_columns(device, pages, dim, v_dim):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, device=device)

    caches = zeros(pages, 4, 1, dim), zeros(pages, 4, 1, v_dim)
    new = {"k": zeros(1, 1, 1, dim), "v": zeros(1, 1, 1, v_dim)}
    table = torch.tensor([[1, 0]], dtype=torch.int32, device=device)
    out, lse = ck.flash_attention_kvcache(
        zeros(1, 1, 2, dim), *caches, 5, **new, page_table=table, return_lse=True
    )
    check_equal(out, zeros(1, 1, 2, v_dim))
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(6)))


@on("cpu", "mock", "native", "sm_86")
@pytest.mark.parametrize(
    "rule, unseen",
    [({"window": (100, 0)}, slice(0, 333 - 3 - 100)), ({"causal": "top_left"}, slice(3, 333))],
    ids=["left of the window", "past the diagonal"],
)
def test_keys_that_no_query_sees_may_be_nan(device, rule, unseen):
    case = SMALL.having(lengths=(333,), q_len=3, **rule)
    call = case.draw()
    expected = run(case, call, device)
    page, slot, _ = (x[unseen] for x in rows_of(call, 0))
    call["k_cache"][page, slot] = call["v_cache"][page, slot] = math.nan
    check_equal(run(case, call, device), expected)


@on("cpu", "native")
@pytest.mark.parametrize("cache_dtype, size", [(E5M2, 1e-3), (torch.int8, 1e-4)])
def test_value_scales_too_small_for_fp16(device, cache_dtype, size):
    q, k, v = torch.randn(3, 2, 200, 2, 64, dtype=torch.float16)
    (k, k_scale, _), (v, v_scale, _) = (
        ck.reference.quantize(x, cache_dtype, block=(1, None)) for x in (k, (v + 4) * size)
    )
    call = {"q": q[:, :1], "k_cache": k, "v_cache": v, "k_scale": k_scale, "v_scale": v_scale}
    exact = ck.reference.flash_attention_kvcache(
        **call | {"q": q[:, :1].double()}, cache_seqlens=200
    )
    out = ck.flash_attention_kvcache(
        **{name: x.to(device) for name, x in call.items()}, cache_seqlens=200
    )
    torch.testing.assert_close(out.cpu().double(), exact, rtol=2**-9, atol=0)
