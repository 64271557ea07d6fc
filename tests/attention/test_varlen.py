"""`flash_attention_varlen`, forward and backward."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support.option_harness import (
    Case,
    Expected,
    check_cases,
    check_problem,
    check_same,
    guarded_allocations,
    kits,
    run,
)

VARLEN = "varlen_all", "varlen", "varlen128"
UNEQUAL = {"q_lens": (130, 40, 0, 1, 270, 0), "k_lens": (17, 0, 50, 260, 300, 0)}


@kits(*VARLEN, hosts=("cpu", "mock"))
@pytest.mark.full_except(device="mock")
def test_varlen(device, kit):
    check_cases(device, Case(kit), Case(kit, causal=True, kv_heads=4, order="bhsd"))


@kits(*VARLEN)
@pytest.mark.full
def test_unequal_queries_and_keys(device, kit):
    case = Case(kit, heads=2, kv_heads=1, slope_dims="bh", **UNEQUAL)
    check_cases(
        device,
        case,
        replace(case, causal=True),
        replace(case, causal="top_left", window=(100, None)),
        replace(case, window=(64, 20)),
    )


@kits("varlen128", "plain128", hosts=(), gpus=("native",))
def test_wide_steps_under_windows_and_packing(device, kit, long_work):
    case = Case(kit, 430, 290, heads=2, kv_heads=1, margins=(5, 200), **UNEQUAL)
    many = replace(case, batch=40, q_lens=(170, 0, 81, 9) * 20, k_lens=(130, 5, 300, 9) * 20)
    check_cases(device, case, replace(case, causal=True), replace(case, window=(64, 20)), many)


@kits(*VARLEN)
def test_tokens_outside_every_sequence(device, kit):
    case = Case(kit, heads=2, kv_heads=1, q_lens=(128, 150), causal=True)
    check_cases(
        device,
        replace(case, margins=(0, 300)),
        replace(case, margins=(141, 3)),
        replace(case, margins=(5, 200), q_lens=(0, 0)),
    )


@kits("varlen", "varlen128")
def test_keys_without_queries(device, kit, big_memory):
    shrink = 1 if device == "cuda" else 16
    q_lens, k_lens = (0, 1208, 840, 0), (2538, 1742, 840, 3072)
    q_lens, k_lens = (tuple(n // shrink for n in lengths) for lengths in (q_lens, k_lens))
    check_cases(device, Case(kit, heads=2, kv_heads=1, q_lens=q_lens, k_lens=k_lens, causal=True))


@kits(*VARLEN, hosts=())
def test_many_sequences(device, kit, big_memory):
    lengths = (*(i * 7 % 23 for i in range(150)), 400, *[0] * 70, 1, 129)
    check_cases(device, Case(kit, q_lens=lengths, causal=True, slope_dims="bh"))


@kits("varlen", hosts=())
def test_more_sequences_than_a_grid_has_rows(device, kit, big_memory):
    count, length = 65537, 3
    dense = Case("plain", length, batch=count, heads=1, kv_heads=1, causal=True).draw(device)
    offsets = torch.arange(count + 1, dtype=torch.int32, device=device) * length
    packed = replace(
        dense.having(cu_seqlens_q=offsets, cu_seqlens_k=offsets),
        **{name: getattr(dense, name).flatten(0, 1)[None] for name in ("q", "k", "v", "dout")},
        dlse=dense.dlse.view(1, 1, -1),
    )
    expected = Expected(dense)
    expected.check({name: t.reshape_as(expected.exact[name]) for name, t in run(packed).items()})


@kits("varlen")
def test_max_seqlen_is_only_an_upper_bound(device, kit):
    problem = Case(kit, causal=True).draw(device)
    for bound in 300, 10**6:
        bounded = run(problem, deterministic=True, max_seqlen_q=bound, max_seqlen_k=bound)
        check_same(bounded, run(problem, deterministic=True), f"max_seqlen {bound}")


@kits(*VARLEN)
def test_nan_in_other_sequences_changes_no_bit(device, kit):
    lengths = 70, 9, 130, 60, 1, 200, 140
    case = Case(kit, heads=2, kv_heads=1, q_lens=lengths, margins=(3, 50))
    for causal in False, True:
        problem = replace(case, causal=causal).draw(device)
        position = torch.arange(problem.q.shape[1], device=device)
        own = (position[:, None] >= problem.options["cu_seqlens_q"]).sum(1) % 2 == 1
        tokens = own[:, None, None]

        def results(fill, deterministic, problem=problem, own=own, tokens=tokens):
            names = "q", "k", "v", "dout"
            filled = {name: getattr(problem, name).where(tokens, fill) for name in names}
            filled["dlse"] = problem.dlse.where(own, fill)
            found = run(replace(problem, **filled), deterministic=deterministic)
            own_results = {name: found[name].where(tokens, 0) for name in ("out", "dq", "dk", "dv")}
            return own_results | {"lse": found["lse"].where(own, 0)}

        check_same(results(math.nan, True), results(0, True), problem.label)
        poisoned = [name for name, t in results(math.nan, False).items() if t.isnan().any()]
        assert not poisoned, f"{problem.label}, not deterministic"


def _with_offsets(problem, q_offsets, k_offsets):
    q_offsets, k_offsets = torch.tensor([q_offsets, k_offsets]).int().to(problem.q.device)
    return problem.having(cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets)


@kits(*VARLEN)
def test_offsets_out_of_range_are_clamped(device, kit):
    problem = Case(kit, heads=2, kv_heads=1, q_lens=(100, 100, 100)).draw(device)
    wrong = _with_offsets(problem, [-5, 140, 301, 2**31 - 1], [-(2**31), 20, 290, 10**6])
    clamped = _with_offsets(problem, [0, 140, 300, 300], [0, 20, 290, 300])
    with guarded_allocations():
        results = run(wrong, deterministic=True)
    check_same(results, run(clamped, deterministic=True), problem.label)


DISORDERED = [
    [300, 200, 100, 0, 0, 0],
    [0, 300, 0, 300, 0, 300],  # sequences that overlap, with more tiles than the tokens allow
    [2**31 - 1, -(2**31), 2**31 - 1, 7, -1, 299],
]


@kits(*VARLEN)
def test_offsets_out_of_order_write_nothing_outside(device, kit):
    problem = Case(kit, heads=2, kv_heads=1, q_lens=(60,) * 5, causal=True).draw(device)
    right = problem.options["cu_seqlens_q"].tolist()
    for offsets in DISORDERED:
        for pair, deterministic in ((offsets, offsets), False), ((offsets, right), True):
            print("offsets", pair)  # shown if the GPU faults
            with guarded_allocations() as buffers:
                out = run(_with_offsets(problem, *pair), deterministic=deterministic)["out"]
            assert out.untyped_storage().data_ptr() in [t.data_ptr() for _, t in buffers]
    check_problem(problem)


@pytest.mark.memcheck
@kits("varlen_all", gpus=("native", "sm_86"))
def test_sequences_that_end_with_their_allocation(device, kit):
    case = Case(kit, heads=2, kv_heads=1, q_lens=(130, 0, 1, 9, 63), slope_dims="bh", guard=0)
    problem = case.draw(device)
    for offsets in DISORDERED[1:]:
        run(_with_offsets(problem, offsets, offsets))
    Expected(problem).check(run(problem), problem.label)
