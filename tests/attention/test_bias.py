"""A bias in tiles, as a mask that hides blocks, and its gradient."""

import math
from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.attention.bias import with_aligned_bias
from cute_kernels.attention.heuristics.backward import bias_parts
from cute_kernels.attention.kernels.params import Options
from cute_kernels.runtime.staging import has_aligned_rows
from tests.support.harness import check_equal, on
from tests.support.option_harness import Case, Expected, Kit, check_cases, check_problem, kits, run

LOWEST = torch.finfo(torch.bfloat16).min
LONG = Case("bias", 640, batch=3, heads=2, kv_heads=1, bias_dims="b1qk")
FLOATS = Kit("bias", 32, bias_dtype=torch.float32)
HALVES = Kit("bias", 128, dtype=torch.float16, bias_dtype=torch.float16)
PADDED = Kit("kv_valid bias alibi_slopes softcap", 64)


def masked(problem, lowest, starts=(0, 0, 0), ends=(640, 300, 129), causal=True):
    """With an additive mask that shows each sequence's keys from its start to its end.

    The LSE gets no gradient: in a row that is wholly lowest, `torch.logsumexp`'s is wrong.
    """
    bias, i = problem.options["bias"], torch.arange(problem.q.shape[1])
    starts, ends = (torch.tensor(x)[:, None, None, None] for x in (starts, ends))
    hidden = (i < starts) | (i >= ends) | ((i > i[:, None]) & causal)
    bias = torch.zeros_like(bias).masked_fill(hidden.to(bias.device), lowest)
    return replace(problem.having(bias=bias), dlse=None)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[..., 1:],
        lambda x: x.mT,
        lambda x: x[..., :1].expand(x.shape),
        lambda x: x[:1, :, :1, 3:].expand(2, 3, 16, 13),
    ],
)
def test_an_aligned_bias_has_the_same_values_and_is_not_expanded(view):
    bias = view(torch.randn(2, 3, 16, 16))
    aligned = with_aligned_bias(Options(bias=bias)).bias
    assert torch.equal(aligned.expand(bias.shape), bias) and has_aligned_rows(aligned)
    assert all(n == 1 for n, step in zip(aligned.shape, bias.stride(), strict=True) if not step)


def test_the_parts_of_a_gradient_fill_the_gpu_and_each_has_a_visit():
    assert bias_parts((16, 12, 16, 16), (True, False, False, False), 396) == 1
    assert bias_parts((4096, 3, 1, 1), (True, False, False, False), 396) == 132
    assert bias_parts((1, 3, 1, 1), (True, False, False, False), 396) == 1


@on("native", "sm_80")
@pytest.mark.parametrize("kit", [FLOATS, HALVES], ids=["fp32", "fp16"])
def test_other_types_in_every_broadcast(device, kit):
    case = Case(kit, 200, 139, causal=True)
    check_cases(device, *(replace(case, bias_dims=x) for x in ("1hqk", "b11k", "hq1", "bhqk")))


@on("native", "sm_80")
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "kit", ["bias", Kit("q_valid kv_valid bias", 160)], ids=["plain", "padded"]
)
def test_a_bias_that_many_sequences_share(device, kit):
    case = Case(kit, 300, 139, batch=9, bias_dims="hqk")
    check_cases(device, case, replace(case, bias_dims="k", causal=True))
    problem = case.draw(device)
    expected = run(problem, deterministic=True)
    for name, tensors in ("q_valid", "q dout"), ("kv_valid", "k v"):
        for tensor in tensors.split() * (name in problem.options):
            getattr(problem, tensor)[~problem.options[name]] = math.nan
    check_equal(run(problem, deterministic=True)["dbias"], expected["dbias"])


@on("native")
def test_many_windows_that_share_a_bias(device):
    case = Case(FLOATS, 49, batch=200, heads=3, kv_heads=3, bias_dims="1hqk")
    others = [replace(case, bias_dims=dims) for dims in ("bhqk", "b11k", "q1")]
    check_cases(device, case, *others, replace(case, q_len=64, kv_heads=1, causal=True))
    check_cases(device, replace(case, batch=4, q_len=64, bias_dims="bhqk", causal=True))


@on("native")
@pytest.mark.parametrize("kit", ["mix_ab", "mix_bc"])
def test_many_short_sequences_with_other_options(device, kit):
    check_cases(device, Case(kit, 27, batch=140, bias_dims="hqk", mask="random", padding="holes"))


@kits("bias", hosts=())
def test_a_shared_bias_has_a_gradient_that_repeats(device, kit):
    problem = Case(kit, 100, batch=40, bias_dims="11qk").draw(device)
    check_equal(run(problem)["dbias"], run(problem)["dbias"])


@kits("bias", hosts=())
@pytest.mark.parametrize("lowest", [-math.inf, LOWEST])
def test_hidden_blocks_are_not_read(device, kit, lowest):
    """Were they, their NaN would reach the results through weights of 0."""
    problem = masked(LONG.draw(device), lowest)
    clean = run(problem, deterministic=True)
    Expected(problem).check(clean, problem.label)
    problem.v[1:, 384:] = math.nan
    found = run(problem, deterministic=True)
    for name in "out", "lse", "dq", "dk", "dv":
        check_equal(found[name], clean[name])


@on("native", "sm_80")
@pytest.mark.parametrize("kit", ["bias", FLOATS, PADDED], ids=["bf16", "fp32", "padded"])
def test_rows_that_are_wholly_lowest_have_the_formulas_gradients(device, kit):
    """Under left padding, and where a causal flag leaves a row only such keys."""
    for causal in False, True:
        problem = replace(LONG, kit=kit, causal=causal).draw(device)
        spans = (0, 150, 640), (640,) * 3, not causal
        check_problem(masked(problem, LOWEST, *spans))
        own = torch.finfo(problem.options["bias"].dtype).min
        found = [run(masked(problem, x, *spans), deterministic=True) for x in (LOWEST, own)]
        for name in "out", "dq", "dk", "dv", "dbias":
            check_equal(found[0][name], found[1][name])


@kits("bias", hosts=("cpu",))
def test_a_few_queries_that_are_wholly_lowest(device, kit):
    """Their keys are split, and the splits' sums merged."""
    problem = Case(kit, 3, 2000, batch=1, bias_dims="11qk").draw(device)
    problem.options["bias"][..., 1, :] = LOWEST
    check_problem(replace(problem, dlse=None))


@on("native", "sm_80")
def test_the_lowest_fp16_hides_blocks_but_rounds_no_score_away(device):
    problem = masked(replace(LONG, kit=HALVES).draw(device), -65504, starts=(0, 150, 0))
    expected = ck.reference.flash_attention(
        *(x.float() for x in (problem.q, problem.k, problem.v)), bias=problem.options["bias"]
    )
    found = run(problem)
    torch.testing.assert_close(found["out"].float(), expected, atol=1e-2, rtol=0)
    assert all(x.isfinite().all() for x in found.values())


@on("native")
def test_a_wide_head_under_an_additive_mask(device):
    problem = replace(LONG, kit=Kit("bias", 320), q_len=512).draw(device)
    check_problem(masked(problem, LOWEST, (0, 70, 0)))
