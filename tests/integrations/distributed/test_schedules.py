"""One process runs every rank's schedule. Together they equal a single call."""

from functools import partial

import pytest
import torch

from benchmarks.ring import LocalLink
from cute_kernels.attention.kernels.config import MergeKernel
from cute_kernels.integrations.distributed import steps
from cute_kernels.integrations.distributed.merging import Merger
from cute_kernels.integrations.distributed.schedule import Schedule
from cute_kernels.integrations.distributed.sequence import joined, shard_of
from cute_kernels.integrations.distributed.steps import Keys, Queries, Results, Settings
from tests.support.harness import check_error, normal, on
from tests.support.mock_kernels import Backward, Forward
from tests.support.option_harness import Case, Expected, check_same, run

LAYOUTS = "zigzag", "contiguous"


def run_ranks(problem, ranks, layout, deterministic=False):
    """As `option_harness.run`."""
    options = problem.options

    def shard(x, rank, dim=1):
        return None if x is None else shard_of(x, rank, ranks, dim, layout)

    keys = [
        Keys(*(shard(x, rank) for x in (problem.k, problem.v, options.get("kv_valid"))))
        for rank in range(ranks)
    ]
    sums, found = [each.new_sums() for each in keys], []
    settings = Settings(options["scale"], deterministic=deterministic)
    for rank in range(ranks):
        queries = Queries(shard(problem.q, rank), shard(options.get("q_valid"), rank))
        schedule = Schedule(rank, ranks, queries.q.shape[1], options["causal"], layout)
        link = LocalLink(schedule, keys, sums)
        out, lse = steps.forward(schedule, queries, link, settings)
        results = Results(out, shard(problem.dout, rank), lse, shard(problem.dlse, rank, 2))
        found.append((out, lse, steps.backward(schedule, queries, link, settings, results)[0]))
    columns = [*zip(*found, strict=True), *zip(*sums, strict=True)]
    whole = {
        name: joined(torch.stack(column), 2 if name == "lse" else 1, layout)
        for name, column in zip(("out", "lse", "dq", "dk", "dv"), columns, strict=True)
    }
    return whole | {name: whole[name].to(problem.q.dtype) for name in ("dk", "dv")}


@on("cpu", "mock", "native", "sm_80")
@pytest.mark.parametrize("kit", ["plain128", "padding"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.full_except(device="mock", kit="padding")
def test_schedules_equal_a_single_call(device, kit, causal):
    """They meet a single call's bound against fp64, and against that call but for a rounding."""
    length = 1200 if device == "cuda" else 96  # chunks end inside tiles
    problem = Case(kit, length, batch=3, causal=causal, padding="holes").draw(device)
    expected, single = Expected(problem), run(problem)
    for ranks, layout in (2, "zigzag"), (8, "zigzag"), (12, "zigzag"), (4, "contiguous"):
        results, label = run_ranks(problem, ranks, layout), f"{ranks} ranks, {layout}"
        expected.check(results, label)
        for name in "out", "dq", "dk", "dv":
            bounds = {"atol": expected.allowed[name].max().item(), "rtol": 2**-7}
            torch.testing.assert_close({name: results[name]}, {name: single[name]}, **bounds)


@on("native")
def test_deterministic_schedules_repeat(device):
    problem = Case("plain128", 2048, batch=1, causal=True).draw(device)
    first, second = (run_ranks(problem, 4, "zigzag", deterministic=True) for _ in range(2))
    Expected(problem).check(first)
    check_same(first, second)


def scores_of(schedule):
    """How often it computes each score of the whole sequence."""
    total = schedule.ranks * schedule.length
    positions = partial(shard_of, torch.arange(total), ranks=schedule.ranks, dim=0)
    counts, rows = torch.zeros(total, total), positions(schedule.rank, layout=schedule.layout)
    for source, block in zip(schedule.sources, schedule.blocks, strict=True):
        if block is not None:
            i, j = rows[block.rows], positions(source, layout=schedule.layout)[block.cols]
            ones = torch.ones(len(i), len(j))
            counts[i[:, None], j] += ones.tril() if block.causal else ones
    return counts


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_each_visible_score_is_computed_once(ranks, causal, layout):
    counts = [scores_of(Schedule(rank, ranks, 6, causal, layout)) for rank in range(ranks)]
    visible = torch.ones_like(counts[0])
    assert sum(counts).equal(visible.tril() if causal else visible)
    is_balanced = len({each.sum().item() for each in counts}) == 1
    assert is_balanced == (layout == "zigzag" or not causal or ranks == 1)


def test_one_call_a_step_and_few_merges(launches):
    run_ranks(Case("plain", 32, batch=1).draw("cpu"), 8, "zigzag")
    kinds = [type(launch.config) for launch in launches]
    assert [kinds.count(kind) / 8 for kind in (Forward, Backward, MergeKernel)] == [8, 8, 3]


def test_merging_many_parts_keeps_its_precision():
    torch.manual_seed(0)
    outs, merger = normal(256, 1, 64, 2, 64, device="cpu") + 4, Merger()
    for out in outs:
        merger.add(out, torch.zeros(1, 2, 64))
    exact = outs.double().mean(0)
    check_error(merger.result()[0], exact, exact.bfloat16())
