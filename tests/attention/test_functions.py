"""`score_mod` and `mask_mod` in the attention kernels, against the formula in fp64."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import cute_kernels as ck
from cute_kernels.attention.block_mask import evaluate
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.overrides import DryRun
from tests.support import functions
from tests.support.harness import check_attention_result, check_equal, normal, on, param, place
from tests.support.option_harness import Case, Expected, Kit, check_problem, check_same, run

KITS = {
    "alone": Kit("", 128),
    "built_in": Kit("kv_valid bias alibi_slopes softcap sinks dropout_p", 64, dtype=torch.float16),
    "varlen": Kit("varlen", 64),
    "wide": Kit("", 512),
}


def with_functions(case, device, seed=0):
    problem = case.draw(device, seed)
    sequences = len(case.q_lens) if "varlen" in case.compiled else case.batch
    ids = functions.document_ids(sequences, max(problem.q.shape[1], problem.k.shape[1]), device)
    table = place(functions.table_of(case.heads, device), (1, 0))
    mask_mod = functions.scattered(place(ids.int()))
    return problem.having(score_mod=functions.tangled, captured=table, mask_mod=mask_mod)


def on_both(*kits):
    cases = [
        param(device, kit, id=f"{device}-{kit}") for device in ("native", "sm_80") for kit in kits
    ]
    return pytest.mark.parametrize(
        "device, kit", [param("cpu", kits[0]), *cases], indirect=["device"]
    )


@on_both("alone", "built_in")
@pytest.mark.memcheck
@pytest.mark.slow
def test_dense(device, kit):
    case = Case(KITS[kit], bias_dims="hqk")
    check_problem(with_functions(case, device))
    if device != "cpu":
        check_problem(with_functions(replace(case, q_len=200, k_len=391, causal=True), device, 1))
        check_problem(with_functions(replace(case, k_len=130, window=(150, 3)), device, 2))


@on_both("varlen")
@pytest.mark.memcheck
@pytest.mark.slow
def test_packed_sequences_count_from_their_own_start(device, kit):
    case = Case(KITS[kit], heads=2, kv_heads=1, margins=(3, 5))
    check_problem(with_functions(case, device))
    if device != "cpu":
        check_problem(
            with_functions(replace(case, k_lens=(7, 40, 0, 420, 77), causal=True), device)
        )


@on("native")
@pytest.mark.slow
def test_wide_heads(device):
    check_problem(with_functions(Case(KITS["wide"], 150, heads=2, kv_heads=1), device))


@on("native")
def test_very_many_short_sequences(device):
    """The function is NaN in the rows past the end."""

    def score_mod(table, score, b, h, q_idx, kv_idx):
        return score * torch.sqrt(1 - q_idx / 21) + table[h, functions.distance(q_idx, kv_idx)]

    problem = Case("bias", 20, batch=140, bias_dims="h1k").draw(device)
    check_problem(problem.having(score_mod=score_mod, captured=functions.table_of(4, device)))


@on("native", "sm_80")
def test_short_queries(device):
    problem = with_functions(Case(KITS["alone"], 3, 700, causal=True, kv_heads=1), device)
    Expected(problem).check(run(problem))


@on("cpu", "native")
@pytest.mark.parametrize("cap", [2.5, -2.5])
def test_a_last_factor_may_have_any_sign(device, cap):
    problem = Case("plain", 150, heads=2).draw(device).having(score_mod=functions.capped(cap))
    Expected(problem).check(run(problem))


@on("cpu", "native")
def test_a_nan_that_the_mask_hides_stays_hidden(device):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score / torch.sqrt(q_idx - kv_idx + 1.0)

    problem = Case("plain", 150, heads=2, causal=True).draw(device).having(score_mod=score_mod)
    Expected(problem).check(run(problem))


@on("cpu", "native")
def test_minus_infinity_hides_as_a_mask_does(device):
    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where(q_idx - 20 >= kv_idx, score, -math.inf)

    problem = Case("plain", 150, heads=2).draw(device)
    expected = Expected(problem.having(mask_mod=lambda b, h, i, j: i - 20 >= j))
    expected.check(run(problem, score_mod=score_mod))


@on("cpu", "native")
def test_an_index_outside_a_tensor_reads_its_nearest_end(device):
    problem = Case("plain", 150, heads=2).draw(device)
    table = place(functions.table_of(2, device)[:, :50])  # with NaN all around

    def unchecked(table, score, b, h, q_idx, kv_idx):
        return score + table[h, (q_idx - kv_idx) * 2**31]

    def checked(table, score, b, h, q_idx, kv_idx):
        return score + table[h, ((q_idx - kv_idx) * 2**31).clamp(-50, 49)]

    expected = Expected(problem.having(score_mod=checked, captured=table))
    expected.check(run(problem, score_mod=unchecked, captured=table))


@on("native")
def test_gradients_repeat_on_request(device):
    problem = with_functions(Case(KITS["alone"], 700), device)
    first = run(problem, deterministic=True)
    for _ in range(3):
        check_same(run(problem, deterministic=True), first)


@on("native")
@pytest.mark.parametrize("factor", [2.0**-60, 0, 2.0**40])
def test_sums_in_fixed_point_follow_the_gradients_size(device, factor):
    problem = replace(with_functions(Case(KITS["alone"], 150), device), dlse=None)
    expected = run(problem, deterministic=True)["dcaptured"] * factor
    found = run(replace(problem, dout=problem.dout * factor), deterministic=True)["dcaptured"]
    check_equal(found, expected)


@on("native")
def test_a_graph_follows_the_captured_tensors(device):
    problem = Case(KITS["alone"]).draw(device)
    ids, table = functions.document_ids(2, 333, device).int(), functions.table_of(4, device)
    problem = problem.having(
        score_mod=functions.tangled, captured=table, mask_mod=functions.scattered(ids)
    )
    run(problem, deterministic=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(problem, seed=None, deterministic=True)
    ids.copy_(functions.document_ids(2, 333, device))
    table.copy_(functions.table_of(4, device))
    graph.replay()
    check_same(results, run(problem, deterministic=True))


@on("native")
def test_heads_that_share_a_mask_give_the_same_bits_either_way(device, monkeypatch):
    problem = Case("plain", 300, heads=8).draw(device)
    problem = problem.having(mask_mod=functions.variant("documents", 2, 8, 300, device).mask_mod)
    loaded, load = [], compiler.load
    monkeypatch.setattr(compiler, "load", lambda *key: loaded.append(key[0].name) or load(*key))
    results = []
    for sharers in 8, 9:
        monkeypatch.setattr(evaluate, "MIN_SHARERS", sharers)
        plans.PLANS.clear()
        loaded.clear()
        results.append(run(problem))
        assert any("evaluate" in name for name in loaded) == (sharers == 8)
    plans.PLANS.clear()
    check_equal(*[[x["out"], x["lse"]] for x in results])
    Expected(problem).check(results[1])


def test_a_plan_for_shared_bits_keeps_no_tensor_alive(monkeypatch):
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS["sm_90"])
    monkeypatch.setattr(compiler, "load", lambda config, target: lambda *arguments: None)
    plans.PLANS.clear()
    q, ids = normal(2, 40, 8, 64, device="cpu").requires_grad_(), torch.zeros(40)
    storage, mask_mod = StorageWeakRef(ids.untyped_storage()), partial(same, ids)
    ck.flash_attention(q, q, q, mask_mod=mask_mod).sum().backward()
    del ids, mask_mod
    expired = storage.expired()
    plans.PLANS.clear()
    assert expired


def same(ids, b, h, q_idx, kv_idx):
    return ids[q_idx] == ids[kv_idx]


@on("native")
def test_hidden_tiles_are_not_read(device):
    q, k, v = (normal(1, 1024, 1, 64, device=device) for _ in range(3))
    ids = (torch.arange(1024, device=device) >= 384)[None].long()  # at the edge of every tile
    attend = partial(
        ck.flash_attention, mask_mod=lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])
    )
    expected = attend(q, k, v)[:, 384:]
    v[:, :384] = math.nan
    check_equal(attend(q, k, v)[:, 384:], expected)


@pytest.mark.gpu
def test_a_mask_takes_far_less_than_a_bit_for_each_score(big_memory):
    length = 2**16
    q, k, v = (normal(1, length, 1, 64, device="cuda").requires_grad_() for _ in range(3))
    ids = functions.document_ids(1, length, "cuda") + torch.arange(length, device="cuda") // 999
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ck.flash_attention(
        q, k, v, mask_mod=lambda b, h, i, j: (i >= j) & (ids[b, i] == ids[b, j])
    )
    out.backward(out.detach())
    assert torch.cuda.max_memory_allocated() - before < length**2 / 8 / 4
    last = ids[0] == ids[0, -1]
    check_attention_result(
        out[:, last].detach(), None, *[x[:, last].detach() for x in (q, k, v)], causal=True
    )


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_new_closures_tensors_and_numbers_need_no_new_kernel(target):
    def kernels(step):
        q = normal(2, 200 + step, 4, 64, device="meta").requires_grad_()
        table = torch.empty(4, 50 + step, device="meta", requires_grad=True)
        factor, width = 1.5 + step, 100 + step
        with DryRun(TARGETS[target]).active() as dry_run:
            out = ck.flash_attention(
                q,
                q,
                q,
                score_mod=lambda score, b, h, i, j: score / factor + table[h, i - j],
                mask_mod=lambda b, h, i, j: i - j < width + h,
            )
            out.sum().backward()
        return set(dry_run.kernels)

    assert kernels(0) == kernels(1) == kernels(2)
    assert any("captured" in kernel.name for kernel in kernels(0))


@on("cpu")
@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_a_size_of_zero(device, shape):
    batch, q_len, k_len = shape
    q, k = (normal(batch, n, 2, 8, device=device).requires_grad_() for n in (q_len, k_len))
    table = functions.table_of(2, device).requires_grad_()
    for library in ck, ck.reference:
        out = library.flash_attention(
            q, k, k, score_mod=partial(functions.relative, table), mask_mod=lambda b, h, i, j: i > j
        )
        check_equal(out, torch.zeros_like(q))
        (gradient,) = torch.autograd.grad(out.sum(), table, materialize_grads=True)
        check_equal(gradient, torch.zeros_like(table))


def test_the_reference_takes_the_functions_themselves():
    problem = with_functions(Case(KITS["varlen"], q_lens=(30, 0, 7), margins=(2, 1)), "cpu")
    Expected(problem).check(run(problem, library=ck.reference))


def test_an_index_past_the_limit_is_refused():
    q, k = (torch.empty(1, n, 1, 64, dtype=torch.bfloat16, device="meta") for n in (1, 2**29 + 1))
    with DryRun(TARGETS["sm_90"]).active(), pytest.raises(ValueError, match=r"mask_mod .* 2\^29"):
        ck.flash_attention(q, k, k, mask_mod=lambda b, h, i, j: i < j)
