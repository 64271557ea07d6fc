"""A server's step on a cache: packed queries, tree masks, rotary tables and `out=`.

A row is one token's query in one head. Tiles have 128 or 192 rows, and blocks 32 to 128 keys. Cases
share the few attention kernels that those on top compile.
"""

import math
from random import Random

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import compiler, plans
from tests.support.harness import E4M3, check_equal, on, param
from tests.support.kvcache_harness import (
    Case,
    appended,
    bits,
    check_bands,
    check_cache,
    check_cases,
    check_results,
    run,
    sequences,
    spans_of,
)
from tests.support.option_harness import guarded_allocations

# Queries and cached tokens: decodes, a chunk, a first prefill, drafts, and sequences that rest.
STEP = (1, 333), (70, 130), (0, 50), (1, 0), (33, 0), (5, 250), (0, 0), (4, 127), (1, 63)
SHORT_STEP = (1, 150), (40, 100), (0, 20), (3, 0), (5, 61)
DRAFTS = (7, 200), (1, 77), (0, 9), (4, 125), (40, 100), (2, 0), (33, 0)

PAGED = Case(added=1).mixing(*STEP, margins=(3, 5))
GATHERED = PAGED.having(page_size=5)  # pages that TMA cannot load
FLAT = PAGED.having(dim=64, dtype=torch.float16, page_size=None)
INT8 = PAGED.having(cache_dtype=torch.int8, scales="token", zeros=True)
FP8 = PAGED.having(cache_dtype=E4M3, scales="token")
TREE = PAGED.mixing(*DRAFTS, tree="each")
SCORES = INT8.mixing(*DRAFTS, tree="each", softcap=2.5, alibi="bh", sinks=True)
BATCH = Case(lengths=(130, 0, 63), q_len=70, added=70)
BATCH_TREE = BATCH.having(dim=64, dtype=torch.float16, page_size=None, tree="each")
KINDS = {"paged": PAGED, "gathered": GATHERED, "flat": FLAT, "int8": INT8, "fp8": FP8}

attend = ck.flash_attention_kvcache


def each(cases, gpus=("native", "sm_80"), hosts=("cpu", "mock"), quick=False):
    """Decorator: run with each named `case`. If `quick`, that tier has the first on the mock."""
    values = []
    for name, case in cases.items():
        for device in *hosts, *gpus:
            own = param(device, case, id=f"{device}-{name}")
            is_quick = quick and device == "mock" and name == next(iter(cases))
            marks = [*own.marks, *[pytest.mark.full] * (not is_quick)]
            values.append(pytest.param(*own.values, id=own.id, marks=marks))
    return pytest.mark.parametrize("device, case", values, indirect=["device"])


def kinds(*names):
    return {name: KINDS[name] for name in names}


# Packed queries.


@each(KINDS, quick=True)
def test_a_mixed_step(device, case):
    check_cases(device, case, case.having(added=0, margins=(0, 0)))


@each(kinds("paged", "flat"))
@pytest.mark.parametrize("group", [1, 3, 4, 7, 32])
def test_rows_around_the_tiles(device, case, group):
    """A tile may end inside a token, and the decode kernels take up to 16 rows."""
    q_lens = sorted({rows // group + more for rows in (16, 128, 192, 384) for more in (0, 1)})
    lengths = 31, 100, 0, 64, 129, 7, 95, 33
    kv_heads = 1 if group > 4 else 2
    case = case.having(heads=group * kv_heads, kv_heads=kv_heads)
    check_cases(device, case.mixing(*zip(q_lens, lengths, strict=False)))


@each(kinds("paged", "gathered", "flat", "int8"))
def test_keys_around_the_blocks(device, case):
    ends = [block + more for block in (32, 64, 96, 128, 192, 256) for more in (-1, 0, 1)]
    case = case.mixing(*[(19, end - 19) for end in ends], heads=3, kv_heads=1)
    check_cases(device, case, case.having(causal=False))


@each(kinds("paged", "int8"))
@pytest.mark.parametrize("sizes", [(8, 24, 48), (64, 160, 256), (1, 3, 12, 100)], ids=str)
def test_any_page_size(device, case, sizes):
    case = case.mixing((1, 300), (40, 259), (0, 20), (9, 0), heads=4, kv_heads=1)
    check_cases(device, *(case.having(page_size=size) for size in sizes))


@each(kinds("paged", "flat"))
def test_steps_of_one_kind(device, case):
    """Only decodes, one token, one chunk, and no query in any sequence."""
    mixes = [(1, 200), (1, 0), (1, 31)], [(1, 90)], [(150, 60)], [(0, 40), (0, 0)]
    cases = [case.mixing(*mix, margins=(0, 0)) for mix in mixes[:3]]
    check_cases(device, *cases, case.mixing(*mixes[3]), case.mixing(*mixes[0], margins=(70, 300)))


@each(kinds("paged", "flat"))
def test_more_queries_than_keys(device, case):
    case = case.mixing((100, 7), (3, 1), (40, 0), (60, 59), added=0)
    full = case.having(added=1, capacity=64, lengths=(7, 63, 2**31 - 1, -5))
    check_cases(device, case, case.having(causal="top_left"), full)


@each(kinds("paged", "gathered"))
def test_shared_pages(device, case):
    check_cases(device, case.mixing((1, 48), (40, 130), (20, 48), (2, 200), shared_pages=3))


@each(
    {
        "72": BATCH.having(dim=72),
        "192/128": BATCH.having(dim=192, v_dim=128),
        "256": PAGED.mixing(*SHORT_STEP, dim=256),
        "33/57": FLAT.having(dim=33, v_dim=57),
    },
    gpus=("native", "sm_86"),
)
def test_head_dims(device, case):
    check_cases(device, case, case.having(heads=7, kv_heads=1, window=(70, None), unseen_nan=True))


@each({"int8": INT8, "fp8": FP8}, gpus=("native",))
def test_static_scales(device, case):
    case = case.mixing(*SHORT_STEP)
    check_cases(device, *(case.having(scales=x) for x in ("head", "tensor", "expanded")))


@each({"int8": INT8}, gpus=("sm_86",), hosts=())
def test_an_8_bit_cache_in_little_shared_memory(device, case):
    check_cases(device, case)


@each({"paged": BATCH, "flat": FLAT})
def test_masks(device, case):
    masks = [(False, None), ("top_left", None), (False, (40, 2)), ("top_left", (2, None))]
    masks += [(False, (None, 70)), (True, (0, None)), (True, (127, None)), (True, (129, None))]
    case = case.having(heads=3, kv_heads=1, unseen_nan=True)
    check_cases(device, *(case.having(causal=causal, window=window) for causal, window in masks))


@each({"all": SCORES})
def test_score_options(device, case):
    causal = case.having(columns=1, alibi="h", window=(100, None), unseen_nan=True)
    check_cases(device, case, causal, case.having(scale=-0.2, added=0))


@each(kinds("paged", "int8"))
def test_any_scale(device, case):
    case = case.mixing(*SHORT_STEP)
    check_cases(device, *(case.having(scale=scale) for scale in (0.0, -0.2, 0.4)))


@each(kinds("paged"))
@pytest.mark.parametrize("q_value, k_value", [(133120, 133120), (128, -128)])
def test_extreme_logits_weigh_unequal_splits_by_their_keys(device, case, q_value, k_value):
    call = case.mixing((20, 2001), (1, 777), added=0, causal=False, margins=(0, 0)).draw()
    call["q"].fill_(q_value), call["k_cache"].fill_(k_value)
    means = torch.empty(call["q"].shape, dtype=torch.float64)
    for span, (_, v) in zip(spans_of(call), sequences(call), strict=True):
        means[span] = v.mean(1).repeat_interleave(case.heads // case.kv_heads, 1)
    out = run(case, call, device)[0]
    torch.testing.assert_close(out.cpu().double(), means, rtol=2**-8, atol=1e-6)


# The plan.


@each(KINDS)
def test_long_sequences_are_split_among_short_ones(device, case):
    case = case.mixing((20, 5001), (1, 3000), (0, 900), (40, 10), heads=4, kv_heads=1)
    check_cases(device, case)


@each({"paged": PAGED, "tree": TREE, "all": SCORES})
def test_splits_under_a_window(device, case):
    """Some splits of a tile hold no key that some of its rows see."""
    case = case.mixing((70, 3000), (2, 2000), heads=4, kv_heads=1, unseen_nan=True)
    check_cases(device, case.having(window=(1100, None)))


@each({"paged": BATCH})
def test_a_batch_of_uneven_lengths_is_split(device, case):
    check_cases(
        device, case.having(lengths=(4001, 0, 700), q_len=17, added=17, heads=7, kv_heads=1)
    )


@each(kinds("paged"), hosts=["mock"])
def test_a_long_prefill_beside_decodes(device, case):
    check_cases(device, case.mixing((1, 700), (1100, 100), (1, 40), heads=3, kv_heads=1))


@each(kinds("flat"), hosts=["mock"])
@pytest.mark.parametrize("batch", [513, 1100])
def test_more_sequences_than_the_plan_has_threads(device, case, batch):
    """They also have more tiles than the GPU has SMs."""
    random = Random(0)
    q_lens = [0, 1, 9, 12] + [0] * (batch // 200)
    mix = [(random.choice(q_lens), random.randrange(20)) for _ in range(batch - 1)]
    check_cases(device, case.mixing(*mix, (30, 20), heads=2, kv_heads=1))


# NaN that no query sees.


@each(kinds("paged", "gathered", "flat", "int8", "fp8"), quick=True)
def test_freed_pages_left_of_a_window_may_be_nan(device, case):
    case = case.mixing((1, 333), (40, 300), (0, 50), (5, 133), (9, 70), heads=4, kv_heads=1)
    case = case.having(window=(100, None))
    poisoned = case.having(unseen_nan=True)
    check_cases(device, poisoned)
    check_equal(run(case, poisoned.draw(), device), run(case, case.draw(), device))


@each(kinds("paged", "int8"))
def test_nan_in_one_sequence_reaches_no_other(device, case):
    call = case.draw()
    expected, spans = run(case, call, device)[0], spans_of(call)
    placed = case.placed(call, device)
    for i in 1, 7:
        for name in "qkv":
            placed[name][spans[i]] = math.nan
    out = attend(**placed)
    for i in 0, 3, 4, 5, 8:
        check_equal(out[spans[i]], expected[spans[i]])


# Tree masks.


@each({"packed": TREE, "batch": BATCH_TREE}, quick=True)
def test_tree_masks(device, case):
    check_cases(device, case.having(unseen_nan=True), case.having(added=0, unseen_nan=True))


@each({"packed": TREE, "batch": BATCH_TREE})
def test_a_tree_replaces_causal_but_not_a_window(device, case):
    case = case.having(heads=3, kv_heads=1, unseen_nan=True)
    windows = [case.having(window=window) for window in ((20, None), (90, 3))]
    check_cases(device, case.having(causal="top_left"), *windows)


@each({"packed": TREE})
def test_a_sequence_longer_than_the_tree_is_causal(device, case):
    case = case.having(heads=4, kv_heads=1, unseen_nan=True)
    check_cases(device, *(case.having(columns=columns) for columns in (1, 3, 7, 33, 64)))


@each({"packed": TREE})
def test_trees_over_several_tiles_and_blocks(device, case):
    case = case.mixing((150, 100), (65, 127), (16, 120), (32, 1500), heads=3, kv_heads=1)
    check_cases(device, case.having(unseen_nan=True), case.having(heads=1, kv_heads=1))


@each({"batch": BATCH_TREE})
def test_trees_of_a_batch(device, case):
    few = [case.having(q_len=n, added=n, unseen_nan=True) for n in (1, 4, 9)]
    check_cases(device, case.having(tree="shared"), *few, case.having(q_len=9, added=4))


@each({"batch": BATCH_TREE})
def test_each_draft_sees_what_its_own_branch_would(device, case):
    branches = [0, 1, 3], [0, 1, 4], [0, 2, 5, 6]
    case = case.having(q_len=7, added=7)
    call = case.draw()
    call["tree_mask"].zero_()
    for branch in branches:
        for depth, node in enumerate(branch):
            call["tree_mask"][:, node, branch[: depth + 1]] = True
    out, lse = run(case, call, device)
    del call["tree_mask"]
    for branch in branches:
        alone = call | {name: call[name][:, branch] for name in "qkv"}
        check_results(out[:, branch], lse[..., branch], appended(alone))


# Rotary tables. They compile only small kernels of their own.


@each({"halves": PAGED, "interleaved": PAGED.having(interleaved=True)}, quick=True)
def test_rotary(device, case):
    case = case.mixing(*SHORT_STEP, pairs=64)
    check_cases(device, case, case.having(added=0))


@each({"halves": FLAT, "interleaved": FLAT.having(interleaved=True)}, gpus=("native",))
def test_rotary_on_part_of_a_head(device, case):
    case = case.mixing(*SHORT_STEP, table_dtype=torch.float16, heads=4)
    cases = [case.having(pairs=pairs) for pairs in (1, 4, 13, 16, 31)]
    check_cases(device, *cases, case.having(dim=34, v_dim=57, pairs=17, shift=1))


@each(
    {
        "int8": INT8.having(pairs=24, table_dtype=torch.bfloat16),
        "fp8": FP8.having(pairs=64, interleaved=True),
        "static fp8": FP8.having(pairs=21, scales="head"),
        "256": PAGED.having(dim=256, pairs=128),
        "tree": TREE.having(pairs=32),
    },
    gpus=("native",),
)
def test_rotary_with_other_caches(device, case):
    check_cases(device, case.mixing(*SHORT_STEP))


@each({"batch": BATCH.having(pairs=48, table_dtype=torch.bfloat16)})
def test_rotary_in_a_batch(device, case):
    counts = (70, 70), (1, 1), (1, 0), (70, 2), (2, 40)
    check_cases(device, *(case.having(q_len=q_len, added=added) for q_len, added in counts))


@pytest.mark.memcheck
@each(kinds("paged"), gpus=("native",))
def test_positions_are_clamped_to_the_tables(device, case):
    case = case.mixing(*SHORT_STEP, pairs=64, guard=0)
    cases = case.having(positions=120), case.having(positions=1), case.having(capacity=112)
    check_cases(device, *cases)


# Layouts.


@each({"packed": PAGED.mixing(*SHORT_STEP), "batch": BATCH}, quick=True)
def test_out(device, case):
    call = case.draw()
    expected = run(case, call, device)
    check_results(*expected, appended(call))
    for out in "bshd", "bhsd", "shifted", "q":
        check_equal(run(case.having(out=out), call, device), expected, msg=f"out is {out}")


@each(kinds("flat"))
def test_out_with_an_odd_dim_or_rotated_queries(device, case):
    case = case.mixing(*SHORT_STEP)
    odd = case.having(dim=33, v_dim=57, out="bshd")
    check_cases(device, odd, case.having(out="q", pairs=16, table_dtype=torch.float16))


@each(KINDS)
def test_caches_as_halves_in_any_order(device, case):
    case = case.mixing(*SHORT_STEP, heads=4)
    call = case.draw()
    expected = run(case, call, device)
    check_results(*expected, appended(call))
    layouts = [{"order": order, "halves": True} for order in ("bshd", "bhsd", "sbhd", "hbsd")]
    for layout in *layouts, {"halves": True, "guard": 0}, {"order": "bhsd"}, {"shift": 1}:
        check_equal(run(case.having(**layout), call, device), expected, msg=str(layout))


@each(kinds("paged", "gathered"), hosts=["mock"])
def test_a_page_stride_of_2_to_the_30(device, case, big_memory):
    case = case.mixing((40, 80), page_size=128 if case is PAGED else 127, margins=(0, 0))
    call = case.draw()
    for name in "k_cache", "v_cache":
        call[name][2] = call[name][call["page_table"][0, 0]].clone()
    call["page_table"].fill_(2)
    placed, shape = case.placed(call, device), call["k_cache"].shape
    memory = torch.empty(2**31 + 2**17, dtype=case.dtype, device=device)
    for name, start in ("k_cache", 0), ("v_cache", 2**16):
        placed[name] = memory.as_strided(shape, (2**30, 256, 128, 1), start).copy_(call[name])
    check_results(*attend(**placed, return_lse=True), appended(call))


# Wrong indices.


@pytest.mark.memcheck
@each(kinds("paged", "gathered", "int8"))
def test_wrong_lengths_and_pages(device, case):
    mix = (40, 96), (1, 97), (9, 2**31 - 1), (33, -1), (1, -(2**31)), (20, 90), (3, 50)
    case = case.mixing(*mix, capacity=96, bad_pages=True)
    check_cases(device, case, case.having(guard=0))


@pytest.mark.memcheck
@each({"paged": PAGED.having(pairs=64), "flat": FLAT, "tree": TREE, "int8": INT8})
def test_wrong_offsets_write_nothing_outside_the_tensors(device, case):
    case = case.mixing((1, 900), (140, 100), (0, 20), (3, 0), (5, 61), margins=(0, 0), out="bshd")
    call, most = case.having(heads=4, kv_heads=1).draw(), 2**31 - 1
    expected = run(case, call, device)
    for offsets in (
        [149, 144, 141, 141, 1, 0],
        [0, 149, 0, 149, 0, 149],  # more tiles than the tokens could fill
        [-5, -1, 40, -70, 100, 149],
        [0, 1, 141, 150, 4000, 100000],
        [-most - 1, most, -most - 1, most, 0, most],
        [most] * 6,
    ):
        placed = case.placed(call | {"cu_seqlens_q": torch.tensor(offsets).int()}, device)
        with guarded_allocations():
            attend(**placed, return_lse=True)
        check_bands(placed)
    check_equal(run(case, call, device), expected)


# What a server relies on.

# Each has five sequences and at most 160 tokens.
MIXES = (
    [(1, 2000), (100, 3), (0, 0), (5, 700), (1, 1)],
    [(1, 9), (1, 2047), (1, 0), (1, 300), (1, 1500)],
    [(0, 100), (0, 0), (0, 5), (0, 0), (0, 0)],
    [(0, 0), (0, 7), (0, 0), (0, 0), (160, 1888)],
    [(32, 0), (32, 500), (32, 31), (32, 1024), (32, 96)],
)


@each({"paged": PAGED.having(pairs=64), "int8": INT8, "tree": TREE.having(columns=32)}, hosts=())
def test_one_graph_serves_any_mix(device, case):
    case, graph = case.having(capacity=2048, heads=4, kv_heads=1), torch.cuda.CUDAGraph()
    cases = [case.mixing(*mix, margins=(0, 160 - sum(n for n, _ in mix))) for mix in MIXES]
    static = case.placed(cases[1].draw(), device)
    attend(**static, max_seqlen_q=1, return_lse=True)
    with torch.cuda.graph(graph):
        results = attend(**static, max_seqlen_q=1, return_lse=True)
    for call in map(Case.draw, cases):
        eager, after = case.placed(call, device), appended(call)
        for name, tensor in eager.items():
            if torch.is_tensor(tensor):
                bits(static[name]).copy_(bits(tensor))
        for result in results:
            result.fill_(math.nan)
        graph.replay()
        check_results(*results, after)
        check_cache(static, after)
        check_equal(results, attend(**eager, return_lse=True))


@each(kinds("paged", "gathered", "int8"), hosts=())
def test_results_repeat_beside_another_stream(device, case):
    case = case.mixing((300, 1000), (20, 3000), *STEP * 2, heads=16)
    placed, other = case.placed(case.draw(), device), torch.cuda.Stream()
    noise, first = torch.zeros(2**24, device=device), attend(**placed, return_lse=True)
    differences = torch.zeros((), dtype=torch.int64, device=device)
    torch.cuda.synchronize()
    for _ in range(200):
        with torch.cuda.stream(other):
            noise.add_(1)
        for result, expected in zip(attend(**placed, return_lse=True), first, strict=True):
            differences += (result != expected).sum()
    torch.cuda.synchronize()
    assert differences.item() == 0


@on("native", "sm_80")
def test_memory_does_not_grow_with_the_batch_times_the_longest_query(device):
    """Padded to the longest, the queries would take 1 GiB and 8 GiB."""

    def extra_bytes(longest, decodes=255):
        q_lens = torch.tensor([0, longest] + [1] * decodes, device=device)
        q = torch.ones(longest + decodes, 32, 128, dtype=torch.bfloat16, device=device)
        cache = q.new_ones(256, 16, 8, 128)
        table = torch.arange(256, dtype=torch.int32, device=device).expand(1 + decodes, -1)
        options = {"page_table": table, "cu_seqlens_q": q_lens.cumsum(0).int()}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = attend(q, cache, cache, 4096, **options)
        peak = torch.cuda.max_memory_allocated()
        assert (out == 1).all()
        return peak - before - out.nbytes

    short, long = extra_bytes(512), extra_bytes(4096)
    assert long <= min(short + 2**24, 2**26)


@on("native", "sm_80")
def test_new_lengths_compile_nothing(device, monkeypatch):
    """The tile may follow the queries that a sequence has on average, but no other size."""
    configs, load = set(), compiler.load
    monkeypatch.setattr(compiler, "load", lambda *x: configs.add(x[0]) or load(*x))
    plans.PLANS.clear()
    counts = []
    for i, page_size in enumerate([16, 8, 48, 256, 64, 24]):
        mix = [(200 + 31 * i, 50 * i), (1, 150 * i)] * (1 + i // 2)
        case = PAGED.mixing(*mix, page_size=page_size, scale=0.1 * i, window=(10 + 100 * i, None))
        attend(**case.placed(case.draw(), device), max_seqlen_q=200 + 31 * i)
        counts.append(len(configs))
    assert counts[0] and counts == counts[:1] * 6
