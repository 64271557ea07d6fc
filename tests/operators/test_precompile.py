"""`ck.precompile`."""

import io
import sys

import pytest
import torch

import cute_kernels as ck
from cute_kernels.operators import build
from cute_kernels.operators.api import operator_for
from cute_kernels.runtime import cache, compiler, notice
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.overrides import DryRun
from tests.support.op_table import SIZES, TABLE


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def kernels_of(monkeypatch):
    def kernels_of(function):
        found = []
        monkeypatch.setattr(build, "fill_or_raise", lambda jobs, processes: found.extend(jobs))
        ck.precompile(function, target="sm_90")
        return {config for config, _ in found}

    return kernels_of


def leaf(*shape, device="meta"):
    return torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True)


@pytest.mark.parametrize("name", TABLE)
def test_it_finds_every_op_and_its_backward(name, kernels_of):
    function, described = TABLE[name]
    inputs = [x.draw(SIZES[0], "cpu") for x in described]
    with DryRun(TARGETS["sm_90"]).active() as whole_step:
        out = function(*inputs)
        out = out if isinstance(out, torch.Tensor) else out[0]
        if out.requires_grad:
            out.backward(torch.empty_like(out))
    assert whole_step.kernels and kernels_of(lambda: function(*inputs)) >= set(whole_step.kernels)


def test_the_backward_counts_once_and_only_where_there_is_one(kernels_of):
    x, weight = leaf(300, 256), leaf(256, 512)
    forward = kernels_of(torch.no_grad()(lambda: ck.matmul(x, weight)))
    both = kernels_of(lambda: ck.matmul(x, weight))
    assert len(forward) == 1 and len(both) == 3 and x.grad is None
    assert kernels_of(lambda: (2 * ck.matmul(x, weight)).sum().backward()) == both


def test_results_are_safe_to_read_and_later_calls_are_real(kernels_of):
    x, seen = leaf(8, 8, device="cpu"), []
    kernels_of(lambda: seen.append(ck.matmul(x, x)))
    assert (seen[0] == 0).all() and (ck.matmul(x, x) == 8).all()


def test_a_default_device_hides_nothing(kernels_of):
    x = leaf(64, 64, device="cpu")
    with torch.device("cpu"):
        under_a_mode = kernels_of(lambda: ck.matmul(x, x))
    assert under_a_mode == kernels_of(lambda: ck.matmul(x, x))


def test_finding_nothing_gives_a_warning(caplog):
    ck.precompile(lambda: None, target="sm_90")
    assert "found no call" in caplog.text


def test_a_capture_is_refused(kernels_of, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="capture afterwards"):
        kernels_of(lambda: ck.matmul(leaf(8, 8), leaf(8, 8)))


def test_a_limit_that_evicts_an_earlier_kernel_is_reported(monkeypatch):
    x = leaf(8, 128).detach()
    ck.precompile(lambda: ck.quantize(x, torch.int8, block=(1, None)), target="sm_80")
    (size,) = cache.entry_sizes()
    monkeypatch.setattr(cache, "limit", lambda: 1.5 * size)
    with pytest.raises(OSError, match=r"1 kernels could not be kept .* CUTE_KERNELS_CACHE_MB"):
        ck.precompile(
            lambda: [ck.quantize(y, torch.int8, block=(1, None)) for y in (x, x.half())],
            target="sm_80",
            jobs=1,
        )


def test_an_operator_is_not_tuned_on_kernels_that_do_nothing(kernels_of, tuned):
    op = operator_for(ck.GemmConfig(), TARGETS["sm_90"], tune=True)
    x = leaf(256, 256, device="cpu").detach()
    assert kernels_of(lambda: op(x, x)) and not tuned.exists()


def test_it_fills_the_cache_with_a_progress_bar(monkeypatch):
    @torch.no_grad()
    def call():
        for x in leaf(8, 128), leaf(8, 128).half():
            ck.quantize(x, torch.int8, block=(1, None))

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv(notice.QUIET_VARIABLE, raising=False)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    ck.precompile(call, target="sm_80", jobs=2)
    assert "Compiling 2 kernels" in sys.stderr.getvalue() and len(cache.entry_sizes()) == 2
    with DryRun(TARGETS["sm_80"]).active() as dry_run:
        call()
    assert all(compiler.is_cached(config, "sm_80") for config in dry_run.kernels)


def test_bad_arguments_are_named(monkeypatch, folder):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TypeError, match="function is a Tensor"):
        ck.precompile(leaf(1), target="sm_90")
    with pytest.raises(ValueError, match="jobs is 0"):
        ck.precompile(print, target="sm_90", jobs=0)
    with pytest.raises(ValueError, match="a target must be given"):
        ck.precompile(print)
    folder.write_text("a file is in the way")
    with pytest.raises(OSError, match="CUTE_KERNELS_CACHE_DIR"):
        ck.precompile(lambda: ck.matmul(leaf(8, 8), leaf(8, 8)), target="sm_90")


@pytest.mark.gpu
def test_a_step_on_the_gpu_compiles_nothing_afterwards(monkeypatch):
    x = leaf(2, 200, 2, 64, device="cuda")

    def step():
        ck.flash_attention(x, x, x, causal=True).square().sum().backward()

    ck.precompile(step, jobs=4)
    monkeypatch.setattr(compiler, "collect", None)
    monkeypatch.setattr(compiler, "_launchers", {})
    x.grad = None
    step()
    assert x.grad.isfinite().all() and x.grad.any()
