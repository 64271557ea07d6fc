"""Which kernels are asked for, and when. The pool is a stand-in that compiles nothing."""

import io
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
import transformers

import cute_kernels as ck
from benchmarks import cold_start
from cute_kernels.runtime import ahead, compiler, notice, plans, pool
from cute_kernels.runtime.compiler import Urgency
from cute_kernels.runtime.gpu import TARGETS


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Lists each order by its urgency, and each "load" and "launch", with the kernel's config."""
    events = []

    def submit(key, config, target, urgency, count):
        events.append((urgency, config))
        future = Future()
        future.set_result(None)
        return future

    def load(config, target, built):
        events.append(("load", config))
        compiler._launchers[config, target] = lambda *_: events.append(("launch", config))
        return compiler._launchers[config, target]

    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUTE_KERNELS_JOBS", "16")
    monkeypatch.setattr(pool, "submit", submit)
    monkeypatch.setattr(compiler, "_load", load)
    monkeypatch.setattr(compiler, "_launchers", {})
    monkeypatch.setattr(compiler, "_ordered_ahead", set())
    monkeypatch.setattr(compiler.COLD, "plans", 0)
    monkeypatch.setattr(ahead, "_guessed", set())
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS["sm_90"])
    plans.PLANS.clear()
    yield events
    plans.PLANS.clear()


def of(events, *kinds):
    return {config for kind, config in events if kind in kinds}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def padded_attention():
    valid = torch.ones(2, 700, dtype=torch.bool)
    q, k = empty(2, 700, 8, 128), empty(2, 700, 2, 128)
    return ck.flash_attention(q, k, k, causal=True, kv_valid=valid)


def linear(rows=2800, size=1024):
    return ck.linear(empty(rows, size), empty(size, size))


def test_a_plans_kernels_are_all_ordered_then_all_loaded_then_launched(events):
    padded_attention()
    kinds = [kind for kind, _ in events if kind not in (Urgency.EXPECTED, Urgency.GUESSED)]
    assert kinds == [Urgency.NEEDED] * 2 + ["load"] * 2 + ["launch"] * 2


def test_a_plan_holds_the_kernels_themselves(events, monkeypatch):
    padded_attention()
    monkeypatch.setattr(compiler, "collect", None)
    events.clear()
    padded_attention()
    assert [kind for kind, _ in events] == ["launch"] * 2


def test_a_compile_error_comes_before_any_launch(events, monkeypatch):
    load = compiler._load

    def fail_second(*arguments):
        if of(events, "load"):
            raise RuntimeError("no registers")
        return load(*arguments)

    monkeypatch.setattr(compiler, "_load", fail_second)
    with pytest.raises(RuntimeError, match="no registers"):
        padded_attention()
    assert not of(events, "launch")


@pytest.mark.parametrize("call", [padded_attention, linear])
def test_the_forward_orders_the_backwards_kernels(events, call):
    out = call()
    expected = of(events, Urgency.EXPECTED) - of(events, Urgency.NEEDED)
    events.clear()
    out.backward(torch.empty_like(out))
    assert expected and expected == of(events, "launch")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_expects_no_backward(events, mode):
    with mode():
        padded_attention(), linear()
    assert of(events, Urgency.GUESSED) and not of(events, Urgency.EXPECTED)


@torch.no_grad()
def test_a_linear_orders_the_kernels_of_most_other_row_counts(events):
    """Not of all: where two kernels are about as fast, the choice changes every few rows."""
    linear(512, 4096)
    ordered = of(events, *Urgency)

    def share(counts):
        events.clear()
        for rows in counts:
            linear(rows, 4096)
        return sum(x in ordered for kind, x in events if kind == "launch") / len(counts)

    assert share(range(1, 9)) == 1
    assert share(range(9, 512, 7)) >= 0.9
    assert share(range(513, 16385, 101)) >= 0.8


@pytest.mark.parametrize("reason", ["warm", "one job"])
def test_nothing_is_looked_for_where_it_cannot_help(events, monkeypatch, reason):
    if reason == "warm":
        monkeypatch.setattr(compiler.cache, "holds", lambda key: True)
    else:
        monkeypatch.setenv("CUTE_KERNELS_JOBS", "1")
    monkeypatch.setattr(ahead, "_kernels_of", None)
    padded_attention(), linear()
    assert of(events, "launch") and not of(events, *Urgency)


@pytest.mark.parametrize("jobs", ["1", "16"])
def test_a_process_stops_being_cold(events, monkeypatch, jobs):
    monkeypatch.setenv("CUTE_KERNELS_JOBS", jobs)
    with torch.no_grad():
        for width in range(compiler.COLD_PLANS + 1):
            ck.quantize(empty(8, 128 + 8 * width), torch.int8, block=(1, None))
    assert of(events, "load") and compiler.COLD.plans == 0


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "variables", "lines"),
    [
        (Terminal, {}, 1),
        (Terminal, {notice.QUIET_VARIABLE: "1"}, 0),
        (Terminal, {"LOCAL_RANK": "3"}, 0),
        (io.StringIO, {}, 0),
    ],
)
def test_a_terminal_gets_one_line_for_a_wait(events, monkeypatch, stream, variables, lines):
    monkeypatch.delenv(notice.QUIET_VARIABLE, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stderr", stream())
    padded_attention(), padded_attention()
    text = sys.stderr.getvalue()
    assert text.count("\n") == text.count("compiling attention_forward") == lines


def test_a_stream_needs_nothing_but_write(events, monkeypatch):
    monkeypatch.delenv(notice.QUIET_VARIABLE, raising=False)
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=len))
    padded_attention()
    assert of(events, "launch")


def test_the_benchmark_lists_its_waits(events):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    text = cold_start.report("Empty cache", cold_start.run_case(config, (20, 9), "cpu"), False)
    assert "s for attention_forward" in text and "generation done" in text
    assert "failed" not in text
