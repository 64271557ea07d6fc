import gc
import json
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import flex_attention
from typer.testing import CliRunner

import benchmarks.measure
import benchmarks.row
import cute_kernels as ck
from benchmarks import eager, headline, holder, pages, plots
from benchmarks.__main__ import app
from benchmarks.attention import Shape, forward_row, sdpa, uniform_lengths
from benchmarks.decode import LONG, Step, decode_row
from benchmarks.gemm import gemm_row, random_shapes
from benchmarks.groups import (
    attention_biased,
    attention_cache,
    attention_decode,
    attention_everyday,
    attention_flex,
    attention_forward,
    attention_latent,
    attention_masked,
    attention_options,
    attention_random,
    attention_serving,
    attention_short,
    attention_sparse,
    attention_train,
    attention_wide,
    crowded,
    eager_calls,
    eager_models,
    gemm_fused,
    gemm_grouped,
    gemm_large,
    gemm_scaled,
    host,
)
from benchmarks.measure import Result, WrongResultError, check, measure
from benchmarks.precompile import precompile
from benchmarks.row import sampled
from benchmarks.run import Run
from benchmarks.selection import GROUPS, rows_of, select
from cute_kernels.runtime import compiler, timing
from cute_kernels.runtime import gpu as gpus
from tests.support.simulated_gpu import SimulatedGpu


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(benchmarks.row, "DEVICE", "cpu")
    monkeypatch.setattr(benchmarks.measure, "HOST_CALLS", 2)
    monkeypatch.delenv("CUTE_KERNELS_ARCH", raising=False)
    for peer in "quack.gemm_interface", "flash_attn.cute":
        monkeypatch.setitem(sys.modules, peer, None)
    return SimulatedGpu(monkeypatch)


@pytest.fixture
def rows(gpu, monkeypatch):
    """Two rows in place of `gemm_large`'s: against the best peer we win one and lose one."""

    def taking(microseconds):
        return lambda a, b: gpu.launch(microseconds) or a @ b

    def row(m, ours, left, right):
        peers = {"left": taking(left), "right": taking(right)}
        return replace(
            gemm_row((m, 16, 8), "nt"), ours={"ours": taking(ours)}, peers=peers, flops=6e11
        )

    rows = [row(70, ours=1000, left=2000, right=8000), row(80, ours=4000, left=4000, right=800)]
    monkeypatch.setattr(gemm_large, "ROWS", rows)
    return rows


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def tables(result):
    """The printed table rows, each as its cells joined by single spaces."""
    lines = [line for line in result.stdout.splitlines() if line.startswith("| ")]
    return [" ".join(line.replace("|", " ").split()) for line in lines]


def test_table_shows_wins_losses_and_summaries(rows):
    result = run("gemm_large")
    assert result.exit_code == 0
    assert tables(result) == [
        "case µs speed left right best peer",
        "70x16x8 nt 1,000 600 TFLOP/s 2.00 8.00 2.00",
        "80x16x8 nt 4,000 150 TFLOP/s 1.00 **0.20** **0.20**",
        "geometric mean 1.41 1.26 **0.63**",
        "worst row 1.00 **0.20** **0.20**",
    ]


def test_a_long_group_shows_its_worst_rows_and_its_distribution(gpu, rows):
    def row(percent):
        peers = {"peer": lambda a, b: gpu.launch(100 * percent) or a @ b}
        ours = {"ours": lambda a, b: gpu.launch(10_000) or a @ b}
        return replace(rows[0], name=f"case{percent}", ours=ours, peers=peers)

    rows[:] = [row(percent) for percent in range(150, 49, -1)]
    header, *lines = tables(run("gemm_large"))
    assert header.startswith("the 10 worst of 101 cases")
    assert [line.split()[0] for line in lines[:10]] == [f"case{50 + i}" for i in range(10)]
    assert lines[11:] == [
        "worst row **0.50**",
        "5th percentile **0.55**",
        "25th percentile **0.75**",
        "median 1.00",
        "75th percentile 1.25",
        "95th percentile 1.45",
    ]


def rows_that_leave_a_file(folder):
    row = replace(gemm_row((8, 8, 8), "nt"), make_inputs=tuple)
    calls = {name: (folder / name).touch for name in "abc"}
    return [
        ("group", replace(row, ours={"broken": lambda: 1 / 0, "ours": call}))
        for call in calls.values()
    ]


@pytest.mark.full
def test_precompiling_calls_ours_in_every_row_despite_failures(tmp_path):
    precompile(partial(rows_that_leave_a_file, tmp_path), jobs=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


def test_a_saved_run_prints_the_same_report(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_ARCH", "sm_86")
    path = tmp_path / "new folder" / "run.json"
    live, again = run("gemm_large", "--json", path), run("--report", path)
    assert again.stdout in live.stdout
    assert "Simulated GPU, CUTE_KERNELS_ARCH=sm_86" in again.stdout
    assert tables(again) == tables(live) != []
    assert json.loads(path.read_text())["versions"]["torch"] == torch.__version__


H100 = "NVIDIA H100 80GB HBM3"


def saved(path, group, ours, card=H100, rows=slice(None)):
    """A file in which we take `ours` µs in each row, and cuBLAS 100."""
    times = {"ours": ours, "cublas": 100}
    results = [Result(group, x.name, None, ["ours"], ["cublas"], times) for x in rows_of(group)]
    Run(card, "2026-01-01", None, {}, results[rows]).save(path)
    return path


@pytest.mark.parametrize(
    ("card", "group", "row", "ours", "expected"),
    [
        (H100, "gemm_large", 1, 200, "4096x4096x4096 nt 200 687 TFLOP/s 69%"),
        (H100, "gemm_small", 0, 20, "1x6144x4096 nt 20.0 2.52 TB/s 75%"),
        ("NVIDIA H200", "gemm_small", 0, 20, "1x6144x4096 nt 20.0 2.52 TB/s 52%"),
        (H100, "gemm_scaled", 0, 1000, "8192x8192x8192 fp8 tensor 1,000 1,100 TFLOP/s 56%"),
        ("unknown", "gemm_large", 1, 200, "4096x4096x4096 nt 200 687 TFLOP/s"),
        ("unknown", "attention_decode", 1, 200, "b1 s131072 h32/8 d128 200 2.68 TB/s"),
    ],
)
def test_the_share_is_of_the_nearer_limit(tmp_path, card, group, row, ours, expected):
    result = run("--report", saved(tmp_path / "run.json", group, ours, card))
    assert tables(result)[1 + row].rpartition(" ")[0] == expected


@pytest.mark.parametrize(("card", "times"), [(H100, ["25.0", "50.0"]), ("other", ["25.0"])])
def test_a_later_file_wins_row_by_row_unless_its_card_differs(tmp_path, card, times):
    first = saved(tmp_path / "a.json", "gemm_unaligned", 50)
    second = saved(tmp_path / "b.json", "gemm_unaligned", 25, card, rows=slice(1))
    assert [line.split()[2] for line in tables(run("--report", first, second))[1:-2]] == times


@pytest.mark.parametrize("arguments", [["--report"], ["--report", __file__], ["--docs"]])
def test_a_report_needs_saved_runs(arguments):
    assert run(*arguments).exit_code == 2


def test_plots_repeat_byte_for_byte_and_colour_their_losses(tmp_path):
    files = saved(tmp_path / "a", "gemm_grouped", 50), saved(tmp_path / "b", "gemm_random", 200)
    drawn = []
    for folder in tmp_path / "first", tmp_path / "second":
        assert run("--report", *files, "--plots", folder).exit_code == 0
        drawn.append({path.stem: path.read_text() for path in folder.iterdir()})
    assert drawn[0] == drawn[1]
    losing = {name: plots.LOSS in svg for name, svg in drawn[0].items()}
    assert losing == {"gemm_grouped": False, "gemm_random": True, "headline": True}


@pytest.fixture
def rewritten(tmp_path, monkeypatch):
    """Rewrites empty pages in `tmp_path`, and gives the log and each file's text by its name."""

    def block(name):
        return f"Before.\n<!-- results: {name} -->\n<!-- end -->\nAfter.\n"

    def rewritten(*files):
        result = run("--report", *files, "--docs")
        assert result.exit_code == 0
        paths = [*tmp_path.rglob("*.md"), *tmp_path.rglob("*.svg")]
        return result.stdout, {path.name: path.read_text() for path in paths}

    monkeypatch.setattr(pages, "ROOT", tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / pages.PAGE).write_text(block("summary") + block("plots"))
    (tmp_path / pages.README).write_text(block("headline"))
    return rewritten


def test_a_new_group_gets_a_page_a_row_and_a_plot(tmp_path, rewritten):
    _, files = rewritten(saved(tmp_path / "run", "gemm_grouped", 50))
    assert gemm_grouped.__doc__.splitlines()[0] in files["gemm_grouped.md"]
    assert files["gemm_grouped.md"].count(" 2.00 |") == 5
    page = " ".join(files["performance.md"].split())
    assert f"| [gemm_grouped](results/gemm_grouped.md) | {H100} | cuBLAS | 2.00 | 2.00 |" in page
    assert "(plots/gemm_grouped.svg)" in page and "gemm_grouped.svg" in files
    assert page.count("Before.") == page.count("After.") == 2


def test_rewriting_the_docs_touches_only_whole_groups_of_the_run(tmp_path, rewritten):
    both = [saved(tmp_path / group, group, 50) for group in ("gemm_grouped", "gemm_unaligned")]
    _, old = rewritten(*both)
    (tmp_path / pages.RESULTS / "gemm_unaligned.md").write_text("Prose." + old["gemm_unaligned.md"])

    some = saved(tmp_path / "partial", "gemm_grouped", 20, rows=slice(2))
    log, new = rewritten(some, saved(tmp_path / "new", "gemm_unaligned", 25))
    assert "gemm_grouped: left alone" in log and "NOT redrawn" in log
    for name in "gemm_grouped.md", "gemm_grouped.svg", "headline.svg":
        assert new[name] == old[name]
    assert new["gemm_unaligned.md"].startswith("Prose.")
    assert new["gemm_unaligned.md"].count(" 4.00 |") == 4
    for name in "performance.md", "README.md":
        (changed,) = set(new[name].splitlines()) - set(old[name].splitlines())
        assert "unaligned" in changed and "4.00" in changed and "grouped" in new[name]


def test_a_summary_has_no_mean_over_rows_with_different_peers():
    rows = [
        Result("group", peer, None, ["ours"], [peer], {"ours": 100, peer: time})
        for peer, time in (("fa4", 200), ("copy", 50))
    ]
    found = headline.summary(Run(H100, "2026-01-01", None, {}, rows))
    assert found == [H100, "by row: FA4, copy", "-", "**0.50**"]


def test_the_docs_have_a_page_and_a_row_for_every_group():
    summary = dict(pages.BLOCK.findall((pages.ROOT / pages.PAGE).read_text()))["summary"]
    files = {path.stem: path.read_text() for path in (pages.ROOT / pages.RESULTS).iterdir()}
    assert sorted(files) == sorted(GROUPS)
    for group, text in files.items():
        assert [name for name, _ in pages.BLOCK.findall(text)] == [group]
        assert f"(results/{group}.md)" in summary


def test_an_interrupted_run_keeps_its_rows(rows, tmp_path):
    def interrupt(a, b):
        raise KeyboardInterrupt

    rows[1].peers["left"] = interrupt
    result = run("gemm_large", "--json", tmp_path / "run.json")
    (kept,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert kept["microseconds"] == pytest.approx({"ours": 1000, "left": 2000, "right": 8000})
    assert result.exit_code != 0
    assert "70x16x8 nt" in result.stdout


def test_an_absent_peer_is_named_once(gpu, monkeypatch):
    monkeypatch.setattr(gemm_large, "ROWS", [gemm_row((m, 16, 8), "nn") for m in (8, 16)])
    result = run("gemm_large")
    assert result.exit_code == 0
    assert result.stdout.count("quack was not timed in every row: ModuleNotFoundError") == 1
    assert tables(result)[0] == "case µs speed cuBLAS"


def test_a_wrong_peer_is_not_the_best_peer(rows):
    rows[1].peers["right"] = lambda a, b: -a @ b
    result = run("gemm_large")
    assert result.exit_code == 0
    assert "right was not timed in 80x16x8 nt: WrongResultError" in result.stdout
    assert tables(result)[-1] == "worst row 1.00 8.00 (1/2 rows) 1.00"


@pytest.mark.parametrize(
    "broken", [lambda a, b: a @ b * 1.05, lambda a, b: a @ b * torch.nan, lambda a, b: a @ a]
)
def test_a_failure_of_ours_fails_the_run(rows, broken):
    rows[0].ours["ours"] = broken
    result = run("gemm_large")
    assert result.exit_code == 1
    assert tables(result)[1] == "70x16x8 nt FAILED - - -"
    assert "ours FAILED in 70x16x8 nt" in result.stdout


def test_a_contender_cannot_pass_on_the_previous_answer(rows):
    inputs = rows[0].make_inputs()
    expected, out = rows[0].expected(*inputs), torch.matmul(*inputs)
    check(rows[0], lambda a, b: out, inputs, expected)
    with pytest.raises(WrongResultError):
        check(rows[0], lambda a, b: out, inputs, expected)


def test_rows_and_peers_can_be_selected(rows):
    result = run("gemm_large", "--match", "80x", "--peers", "right")
    assert tables(result)[:2] == [
        "case µs speed right",
        "80x16x8 nt 4,000 150 TFLOP/s **0.20**",
    ]
    result = run("gemm_large", "--match", "80x", "--peers", "")
    assert tables(result) == ["case µs speed", "80x16x8 nt 4,000 150 TFLOP/s"]


def test_arch_adds_a_contender(gpu, rows, monkeypatch):
    def ours(a, b):
        gpu.launch({90: 1000, 80: 2000}[gpus.current_gpu(0).arch])
        return a @ b

    monkeypatch.setattr(gpus, "_installed_gpu", lambda index: gpus.TARGETS["sm_90"])
    rows[0].ours["ours"] = ours
    result = run("gemm_large", "--match", "70x", "--peers", "left", "--arch", "sm_80")
    assert tables(result)[:2] == [
        "case µs speed left sm_80 vs left",
        "70x16x8 nt 1,000 600 TFLOP/s 2.00 1.00",
    ]


@pytest.mark.parametrize(
    "arguments",
    [["nothing"], ["--peers", "nothing"], ["--match", "nothing"], ["--arch", "nothing"]],
)
def test_a_bad_choice_is_named(arguments):
    result = run(*arguments)
    assert result.exit_code == 2
    assert "'nothing'" in result.output


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run("host")
    assert result.exit_code == 1
    assert "need a CUDA GPU" in result.output


@pytest.mark.parametrize(
    ("layout", "unit_strides"), [("nt", (2, 1)), ("nn", (2, 2)), ("tn", (1, 2))]
)
def test_gemm_rows_have_their_layout(gpu, layout, unit_strides):
    row = gemm_row((2, 130, 24, 40), layout)
    a, b = row.make_inputs()
    assert (a.shape, b.shape) == ((2, 130, 40), (2, 40, 24))
    assert (a.stride().index(1), b.stride().index(1)) == unit_strides
    assert row.bytes == a.nbytes + b.nbytes + (a @ b).nbytes
    assert set(measure("gemm", row).microseconds) == {"ours", "cublas"}


def test_random_shapes_follow_their_seed_and_limits():
    shapes = random_shapes(seed=0, count=500)
    assert shapes[:200] == random_shapes(0, 200) != random_shapes(1, 200)
    assert {layout for _, layout in shapes} == {"nt", "nn", "tn"}
    assert any(m % 2 for (m, _, _), _ in shapes)
    for (m, n, k), layout in shapes:
        assert 1 <= m <= 16384 and (layout != "tn" or m % 8 == 0)
        assert all(128 <= size <= 16384 and size % 8 == 0 for size in (n, k))
        assert 2 * m * n * k <= 2**39


@pytest.mark.parametrize("seed", range(5))
def test_random_attention_fits_no_tile_and_needs_few_kernels(seed):
    shapes = attention_random.random_shapes(seed, repeats=2)
    assert (
        shapes
        == attention_random.random_shapes(seed, 2)
        != attention_random.random_shapes(seed + 1, 2)
    )
    kinds = {(x.dim, x.heads / x.kv_heads, x.causal) for x in shapes}
    assert len(shapes) == 40 and len(kinds) <= 20
    assert {group for _, group, _ in kinds} == {1, 2, 4, 7, 8}
    for shape in shapes:
        assert 200 <= shape.length < 16384 and shape.length % 16
        assert 50 <= attention_random.rough_microseconds(shape) <= 2000


def test_a_random_attention_row_outlives_a_peer_that_refuses_it(gpu):
    result = measure("attention_random", forward_row(Shape(2, 203, 7, 1, 80, causal=True)))
    assert {"ours", "fa2"} <= set(result.microseconds)
    assert "fa4" in result.failures


def test_fused_rows_agree_with_their_peers(gpu, monkeypatch):
    monkeypatch.setattr(gemm_fused, "compiled", lambda function: function)
    for row in (
        gemm_fused.fused_row(70, 48, 32, "gelu_tanh", gemm_fused.GELU_PEERS, bias=True),
        gemm_fused.fused_row(70, 48, 32, "swiglu", gemm_fused.SWIGLU_PEERS, bias=False),
    ):
        assert set(measure("gemm_fused", row).microseconds) == {"ours", *row.peers}


@pytest.mark.parametrize("kind", gemm_scaled.KINDS)
def test_scaled_rows_check_every_set_of_inputs(gpu, kind, monkeypatch):
    monkeypatch.setattr(gemm_scaled, "compiled", lambda function: function)
    monkeypatch.setattr(torch.cuda.get_device_properties(0), "L2_cache_size", 2**17)
    row = gemm_scaled.scaled_row(64, 256, 512, kind)
    first, second = timing.input_sets(row.make_inputs)
    assert [(x.dtype, x.stride()) for x in first] == [(x.dtype, x.stride()) for x in second]
    check(row, row.ours["ours"], second, row.expected(*first))
    row.peers["unscaled"] = lambda a, b, *scales: ck.scaled_matmul(a, b, None, None)
    result = measure("gemm_scaled", row)
    # On the CPU, `torch._scaled_mm` takes no blocks, and in some builds no rows.
    refused = kind in ("fp8 row", "fp8 block") and "torch" in result.failures
    assert set(result.microseconds) == ({"ours"} if refused else {"ours", "torch"})
    assert not result.failures.get("torch", "").startswith("WrongResultError")
    assert result.failures["unscaled"].startswith("WrongResultError")


def test_grouped_rows_are_uneven_and_agree_with_torch(gpu):
    sizes = gemm_grouped.group_sizes(8, 16384)
    assert sum(sizes) == 16384 and max(sizes) > 2 * min(sizes)
    assert sizes == gemm_grouped.group_sizes(8, 16384)
    result = measure("gemm_grouped", gemm_grouped.grouped_row(8, 300, 24, 32))
    assert set(result.microseconds) == {"ours", "torch"}


@pytest.mark.parametrize("causal", [False, True])
def test_attention_rows_accept_only_their_own_mask(gpu, causal):
    row, other = (forward_row(Shape(2, 128, 4, 2, 64, mask)) for mask in (causal, not causal))
    row.peers["other mask"] = other.peers["fa2"]
    result = measure("attention", row)
    assert {"ours", "fa2"} <= set(result.microseconds)
    assert result.failures["other mask"].startswith("WrongResultError")


def test_training_is_timed_with_deterministic_mode_on_request(gpu, monkeypatch):
    row = attention_train.train_row(Shape(2, 128, 4, 2, 64, causal=True))
    monkeypatch.setattr(attention_train, "ROWS", [row])
    plain, both = run("attention_train"), run("attention_train", "--also", "deterministic")
    assert plain.exit_code == both.exit_code == 0
    assert "deterministic" not in plain.stdout
    assert tables(both)[0].endswith("deterministic vs default")


def test_training_rows_let_v_have_its_own_head_dim(gpu):
    row = attention_train.train_row(Shape(2, 128, 4, 2, 192, causal=True, own_v_dim=128))
    assert row.name == "b2 s128 h4/2 d192/128 causal"
    assert [tensor.shape[3] for tensor in row.make_inputs()] == [192, 192, 128, 128]
    assert "ours" in measure("attention_train_mla", row).microseconds


def test_training_counts_three_and_a_half_forwards():
    for train, forward in zip(attention_train.ROWS, attention_forward.ROWS, strict=True):
        assert train.flops == 3.5 * forward.flops


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("kind", attention_masked.MASKS)
def test_masked_rows_accept_only_their_own_mask(gpu, kind, monkeypatch):
    monkeypatch.setattr(attention_masked, "SPAN", 64)
    monkeypatch.setattr(attention_masked, "compiled_flex", lambda: flex_attention)
    shape = Shape(3, 256, 2, 2, 64, causal=False)
    forward = attention_masked.masked_row(kind, shape)
    forward.peers["no mask"] = lambda q, k, v, mask: ck.flash_attention(q, k, v)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or flex's tracer looks for it
    inputs = forward.make_inputs()
    assert forward.flops == pytest.approx(shape.flops * inputs[3].double().mean().item())
    check(forward, forward.peers.pop("flex"), inputs, forward.expected(*inputs))
    for row in forward, attention_train.with_backward(forward, shape):
        result = measure("attention_masked", row)
        assert "ours" in result.microseconds
        assert result.failures["no mask"].startswith("WrongResultError")


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("kind", attention_flex.VARIANTS)
@pytest.mark.full_except(kind="relative")
def test_flex_rows_accept_only_their_own_functions(gpu, kind, monkeypatch):
    monkeypatch.setattr(attention_flex, "compiled_flex", lambda: flex_attention)
    monkeypatch.setattr(attention_flex, "CAP", 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or flex's tracer looks for it
    shape = Shape(2, 192, 2, 2, 64, causal=kind == "capped")
    forward = attention_flex.flex_row(kind, shape)
    forward.peers["plain"] = partial(ck.flash_attention, causal=shape.causal)
    inputs = forward.make_inputs()
    check(forward, forward.peers.pop("flex"), inputs, forward.expected(*inputs))
    for row in forward, attention_flex.training(forward, kind, shape):
        result = measure("attention_flex", row)
        assert "ours" in result.microseconds
        assert result.failures["plain"].startswith("WrongResultError")


def test_option_rows_against_two_kinds_of_peer(gpu, monkeypatch):
    def dense(q, k, v, causal, window_size=None, softcap=None, learnable_sink=None):
        options = {"window": window_size, "softcap": softcap, "sinks": learnable_sink}
        return ck.reference.flash_attention(q, k, v, causal=causal, **options), None

    def packed(q, k, v, **options):
        return ck.reference.flash_attention_varlen(q, k, v, **options), None

    fa4 = SimpleNamespace(flash_attn_func=dense, flash_attn_varlen_func=packed)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", fa4)
    shape = Shape(3, 200, 2, 2, 64, causal=True)
    changed = [
        attention_options.window_row(shape, 50),
        attention_options.softcap_row(shape),
        attention_options.sinks_row(shape),
    ]
    for row in changed:
        row.peers["plain"] = lambda q, k, v, *_: ck.flash_attention(q, k, v, causal=True)
    rows = [attention_options.varlen_row(shape), *changed, attention_options.padded_row(shape)]
    monkeypatch.setattr(attention_options, "ROWS", rows)
    result = run("attention_options")
    assert result.exit_code == 0
    assert tables(result)[0] == "case µs speed FA4 varlen best peer"
    assert [line.split()[-3:] for line in tables(result)[1:]] == [
        *[["1.00", "-", "1.00"]] * 4,
        ["-", "1.00", "1.00"],
    ]
    assert all(f"plain was not timed in {row.name}: Wrong" in result.stdout for row in changed)


def test_decode_rows_accept_only_the_whole_cache(gpu):
    row = decode_row(Step(2, 64, 8, 2, 64), dict(attention_decode.PEERS))
    row.peers["short"] = lambda q, k, v, lengths: ck.flash_attention_kvcache(q, k, v, lengths - 1)
    result = measure("attention_decode", row)
    assert {"ours", "fa2"} <= set(result.microseconds)
    assert result.failures["short"].startswith("WrongResultError")


@pytest.mark.parametrize("page", attention_serving.PAGE_SIZES)
def test_serving_rows_accept_only_their_own_lengths_pages_and_mask(gpu, monkeypatch, page):
    def paged(q, k, v, *, seqused_k, max_seqlen_k, **options):
        assert max_seqlen_k == seqused_k.max() and options["page_table"].dtype == torch.int32
        return ck.reference.flash_attention_kvcache(q, k, v, seqused_k, **options), None

    def changed(q, k, v, lengths, table, offsets, shorter=0, roll=0, causal=True):
        options = {"page_table": table.roll(roll, 0), "cu_seqlens_q": offsets, "causal": causal}
        return ck.flash_attention_kvcache(q, k, v, lengths - shorter, **options)

    fa4 = SimpleNamespace(flash_attn_varlen_func=paged)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", fa4)
    requests = [attention_serving.Request(*x) for x in ((70, 150), (1, 16), (5, 33))]
    row = attention_serving.serving_row("mixed", requests, page, 4, 2, 64)
    wrong = {"shorter": 1, "roll": 1, "causal": False}
    row.peers.update({name: partial(changed, **{name: value}) for name, value in wrong.items()})
    result = measure("attention_serving", row)
    assert set(result.microseconds) == {"ours", "fa4"}
    assert all(result.failures[name].startswith("WrongResultError") for name in wrong)
    assert row.flops == 4 * 4 * 64 * (sum(range(81, 151)) + 16 + sum(range(29, 34)))


def test_short_rows_agree_with_torch_and_need_their_mask(gpu):
    shape = Shape(2, 3, 4, 2, 64, causal=False, own_keys=150)
    result = measure("attention_short", attention_short.short_row(shape))
    assert {"ours", "fa2"} <= set(result.microseconds)
    masked = attention_short.masked_row(shape)
    masked.peers["no mask"] = lambda *inputs: masked.peers["torch"](*inputs[:3])
    result = measure("attention_short", masked)
    assert set(result.microseconds) == {"ours", "torch"}
    assert result.failures["no mask"].startswith("WrongResultError")


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.full
def test_sparse_rows_accept_only_their_own_indices(gpu, monkeypatch, records):
    monkeypatch.setattr(attention_sparse, "NAMED", 40)
    row = attention_sparse.sparse_row(1, 2, 90, 4, records)
    row.ours.update({} if records else {"max logits": attention_sparse.with_max_logits})
    row.peers["next"] = lambda q, kv, indices, *rest: row.ours["ours"](q, kv, indices + 1, *rest)
    result = measure("attention_sparse", row)
    assert set(result.microseconds) == {*row.ours, "cublas"}
    assert result.failures["next"].startswith("WrongResultError")


@pytest.mark.parametrize("queries", [1, 3])
def test_latent_rows_accept_only_their_own_lengths_and_pages(gpu, queries):
    row = attention_latent.latent_row(2, queries, 128, 4)
    ours, caches = row.ours["ours"], set()
    row.ours["ours"] = lambda q, kv, *rest: caches.add(kv.data_ptr()) or ours(q, kv, *rest)
    row.peers["shorter"] = lambda q, kv, lengths, *rest: ours(q, kv, lengths - 1, *rest)
    row.peers["rolled"] = lambda q, kv, lengths, table, _: ours(q, kv, lengths, table.roll(1, 0))
    result = measure("attention_latent", row)
    assert set(result.microseconds) == {"ours", "cublas"} and len(caches) == 2
    assert all(failure.startswith("WrongResultError") for failure in result.failures.values())


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_wide_rows_give_their_peer_ungrouped_heads(gpu, monkeypatch, kv_heads):
    def on_the_cpu(q, k, v, *, causal, backend):
        assert backend == SDPBackend.EFFICIENT_ATTENTION and q.shape == k.shape == v.shape
        return sdpa(q, k, v, causal=causal, backend=SDPBackend.MATH)

    monkeypatch.setattr(attention_wide, "sdpa", on_the_cpu)
    shape = Shape(1, 20, 4, kv_heads, 512, causal=kv_heads == 2)
    for row in attention_wide.wide_row(shape), attention_wide.wide_train_row(shape):
        assert set(measure("attention_wide", row).microseconds) == {"ours", "efficient"}


def test_everyday_rows_take_fp16_and_keys_of_their_own(gpu):
    shape = Shape(2, 70, 2, 2, 40, causal=False, own_keys=13, dtype=torch.float16)
    for row in attention_everyday.dense_row(shape), attention_everyday.dense_train_row(shape):
        assert row.name.startswith("b2 q70 k13 h2/2 d40 fp16")
        assert {x.dtype for x in row.make_inputs()} == {torch.float16}
        assert {"ours", "fa2"} <= set(measure("attention_everyday", row).microseconds)


def test_everyday_packed_rows_accept_only_their_own_offsets(gpu):
    case = Shape(3, 64, 4, 2, 64, causal=True), [16, 61, 30]
    for row in attention_everyday.packed_row(*case), attention_everyday.packed_train_row(*case):
        row.peers["one sequence"] = lambda *x, ours=row.ours["ours"]: ours(*x[:-1], x[-1][::3])
        result = measure("attention_everyday", row)
        assert "ours" in result.microseconds
        assert result.failures["one sequence"].startswith("WrongResultError")


def test_cache_rows_agree_with_our_other_calls_and_with_a_read(gpu, launches):
    step = Step(8, 128, 4, 2, 64)
    quantized = [attention_cache.quantized_row(step, x) for x in (torch.int8, attention_cache.FP8)]
    uneven = attention_cache.uneven_row(step, shortest=2)
    for row in attention_cache.paged_row(step), *quantized, uneven:
        result = measure("attention_cache", row)
        assert set(result.microseconds) == {"ours", *row.peers}
    uneven.peers["less"] = lambda q, k, *_: k[0].sum()
    assert measure("attention_cache", uneven).failures["less"].startswith("WrongResultError")


def test_cache_rows_read_more_than_l2_holds():
    lengths = attention_cache.log_uniform_lengths(32, 100, 65536)
    assert (min(lengths), max(lengths)) == (100, 65536)
    assert 65536 < sum(lengths) <= 32 * 65536 // 2  # so that the read fits in the keys
    assert all(2 * x.batch * x.length * x.kv_heads * x.dim > 100 * 2**20 for x in LONG)


@pytest.mark.parametrize("row", host.ROWS, ids=lambda row: row.name)
def test_host_rows_run(gpu, row):
    assert set(measure("host", row).microseconds) == {"ours", "torch"}


def test_a_row_that_cannot_be_set_up_fails_and_the_next_one_runs(rows):
    rows[0] = replace(rows[0], make_inputs=lambda: 1 / 0)
    result = run("gemm_large")
    assert result.exit_code == 1
    assert "ours FAILED in 70x16x8 nt: ZeroDivisionError" in result.stdout
    assert tables(result)[2].startswith("80x16x8 nt 4,000")


def test_a_row_is_left_out_without_its_package(rows, caplog):
    rows[0] = replace(rows[0], needs="absent_package")
    result = run("gemm_large")
    assert result.exit_code == 0 and "70x16x8" not in result.stdout
    assert "70x16x8 nt is left out: it needs absent_package" in caplog.text
    assert run("gemm_large", "--match", "70x").exit_code == 2


def test_rows_that_route_sdpa_run_last(rows):
    rows[0] = replace(rows[0], routes_sdpa=True)
    *_, (_, last) = select(["gemm_large", "host"], [], None, [], [])
    assert last.name == rows[0].name


@pytest.mark.parametrize("group", GROUPS)
def test_rows_have_names_of_their_own(group):
    assert len({row.name for row in rows_of(group)}) == len(rows_of(group))


def test_wall_time_is_the_larger_of_the_hosts_and_the_gpus(monkeypatch):
    clock = SimpleNamespace(host=0.0, gpu=0.0)

    def call(host, gpu):
        clock.host += host
        clock.gpu = max(clock.gpu, clock.host) + gpu

    monkeypatch.setattr(time, "perf_counter", lambda: clock.host / 1e6)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: call(max(clock.gpu - clock.host, 0), 0))
    times = eager.wall_times({"host": partial(call, 300, 10), "gpu": partial(call, 20, 500)}, ())
    assert times == pytest.approx({"host": 300, "gpu": 500}, rel=0.01)
    assert clock.host < 500_000


@pytest.fixture
def one_round(monkeypatch):
    """Eager rows on the CPU. transformers cannot be imported under the simulated GPU."""
    monkeypatch.setattr(benchmarks.row, "DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(eager, "RUN_US", 0)
    monkeypatch.setattr(eager, "MIN_CALLS", 2)


FEW = eager_calls.Sizes(62, 8, 10, 2, 16)
WITH_BIAS = eager_calls.linear_row("bias", (1, 5, 16), (8, 16), (8,))


@pytest.mark.parametrize(
    "row",
    [
        WITH_BIAS,
        eager_calls.train_row(WITH_BIAS, (1, 5, 8)),
        eager_calls.attention_row("plain", FEW),
        eager_calls.attention_row("masked", FEW),
        eager_calls.attention_train_row("full mask", FEW),
    ],
    ids=lambda row: row.name,
)
def test_eager_rows_agree_with_torch(one_round, row):
    assert set(measure("eager_calls", row).microseconds) == {"ours", "torch"}


@pytest.mark.parametrize(("kind", "queries"), [("masked", 1), ("full mask", 8)])
def test_eager_rows_accept_only_their_own_mask(gpu, kind, queries):
    row = eager_calls.attention_train_row(kind, FEW)
    inputs = *_, (mask,) = row.make_inputs()
    assert (mask.shape, mask.dtype) == ((62, 1, queries, 10), torch.bool)
    with pytest.raises(WrongResultError):
        check(row, row.peers["torch"], (*inputs[:2], ()), row.expected(*inputs))


def test_each_contender_meets_each_new_length_once(gpu):
    met = {"ours": [], "torch": []}

    def noting(name):
        return {name: lambda x, weight: met[name].append(len(x)) or x @ weight.T}

    row = replace(eager_calls.new_lengths_row(8, 8), ours=noting("ours"), peers=noting("torch"))
    assert set(measure("eager_calls", row).microseconds) == set(met)
    checked, warmed, *timed = met["ours"]
    assert met["ours"] == met["torch"]
    assert timed == list(range(1000, checked)) and warmed < 1000 < checked


class ToyVit(torch.nn.Module):
    """As in timm's Swin, attention is not SDPA's until `fused_attn` is set."""

    num_classes, fused_attn = 48, False

    def __init__(self, name, drop_path_rate):
        super().__init__()
        self.pretrained_cfg = {"input_size": (2, 4, 16)}
        self.attn = torch.nn.ModuleDict({"qkv": torch.nn.Linear(16, 72)})

    def forward(self, images):
        qkv = self.attn.qkv(images).chunk(3, dim=3)
        attend = torch.nn.functional.scaled_dot_product_attention
        return (attend(*qkv) if self.fused_attn else sum(qkv)).mean(2).flatten(1)


def test_a_timm_row_runs_our_kernels_for_ours_alone(one_round, launches, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=ToyVit))
    row = eager_models.timm_row("toy", 3)
    assert set(measure("eager_models", replace(row, ours={})).microseconds) == {"torch"}
    assert not launches
    assert set(measure("eager_models", row).microseconds) == {"ours", "torch"}
    assert launches


@pytest.mark.full
def test_generate_runs_our_kernels_for_ours_alone(one_round, launches):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    row = eager_models.generate_row(12, 3, **sizes)
    assert set(measure("eager_models", replace(row, ours={})).microseconds) == {"torch"}
    assert not launches
    assert set(measure("eager_models", row).microseconds) == {"ours", "torch"}
    assert launches


@pytest.fixture
def holder_kernel(gpu, monkeypatch):
    """Stands in for the kernel: `missing` of its blocks never start, and `expired` give up."""
    kernel = SimpleNamespace(missing=0, expired=0, state=None)

    def launch(state, sms, limit_ms):
        gpu.launch(0, f"hold {sms}")
        kernel.state = state
        state[holder.STARTED], state[holder.EXPIRED] = sms - kernel.missing, kernel.expired

    monkeypatch.setattr(holder, "_launch", launch)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: gpu.launch(0, "synchronize"))
    return kernel


def test_a_crowded_row_is_timed_while_held_and_never_synchronizes(gpu, rows, holder_kernel):
    result = measure("crowded", crowded.crowded_row(rows[0], 16))
    assert result.microseconds == pytest.approx({"ours": 1000, "left": 2000, "right": 8000})
    since_held = gpu.launched[-gpu.launched[::-1].index("hold 16") :]
    assert since_held == [None] * timing.ROUNDS * (12 + 6 + 2) + ["synchronize"]
    assert holder_kernel.state[holder.RELEASED] == 1 and gc.isenabled()


@pytest.mark.parametrize(
    ("fault", "words"), [("expired", "ran out its 1 ms"), ("missing", "only 15 of the 16 blocks")]
)
def test_a_crowded_row_fails_unless_held_throughout(rows, holder_kernel, monkeypatch, fault, words):
    monkeypatch.setattr(holder, "LIMIT_MS", 1)
    setattr(holder_kernel, fault, 1)
    result = measure("crowded", crowded.crowded_row(rows[0], 16))
    assert not result.microseconds and words in result.failures["ours"]
    assert holder_kernel.state[holder.RELEASED] == 1


def test_the_holder_compiles_and_fits_an_sm():
    gpu = gpus.TARGETS["sm_90"]
    build = compiler.build(holder.HolderKernel(gpu.smem_limit), gpu.target)
    assert 1024 * build.resources.registers <= 2**16
    assert "nanosleep" in build.ptx and "%globaltimer" in build.ptx


@pytest.mark.gpu
def test_the_holder_lets_other_work_run_and_ends_by_itself(monkeypatch):
    x = torch.ones(4, device="cuda").neg_()
    with holder.holding(16):
        assert x.neg_().tolist() == [1] * 4
    monkeypatch.setattr(holder, "LIMIT_MS", 100)
    with pytest.raises(holder.HoldError, match="ran out"), holder.holding(1):
        torch.cuda.synchronize()


def test_the_crowded_group_has_a_mean_over_its_best_peers():
    rows = [
        Result("crowded", peer, None, ["ours"], [peer], {"ours": 100, peer: time})
        for peer, time in (("fa4", 128), ("cublas", 50))
    ]
    found = headline.summary(Run(H100, "2026-01-01", None, {}, rows))
    assert found == [H100, "best of FA4, cuBLAS", "**0.80**", "**0.50**"]


def test_flops_leave_out_hidden_scores():
    shape = Shape(3, 256, 2, 2, 64, causal=False)
    visible = (attention_biased.additive_mask(shape, "cpu") == 0).double().mean().item()
    ends = uniform_lengths(3, 16, 128)
    prefix = (256 * 257 + sum(n * (n - 1) for n in ends) / 3) / 2 / 256**2
    columns = sum(abs(i - j) <= 8 for i in range(64) for j in range(64))  # All 4 rows are near.
    for row, share in [
        (attention_biased.biased_row("additive", shape), visible),
        (attention_biased.biased_row("learned", shape), 1),
        (attention_flex.flex_row("relative", shape), 1),
        (attention_flex.flex_row("prefix", shape), prefix),
        (attention_flex.flex_row("neighbours", shape), columns / 64**2),
    ]:
        assert row.flops == pytest.approx(shape.flops * share), row.name


def test_flops_are_halved_when_causal():
    flops = {row.name: row.flops for row in attention_forward.ROWS}
    assert flops["b4 s4096 h16/16 d128 full"] == 2 * flops["b4 s4096 h16/16 d128 causal"] == 2**39


@pytest.mark.parametrize("size", [1, 64, 2048])
def test_the_checked_rows_reach_every_tile(size):
    indices = range(size)[sampled(size)]
    assert indices[-1] == size - 1
    assert {index // 64 for index in indices} == {index // 64 for index in range(size)}
