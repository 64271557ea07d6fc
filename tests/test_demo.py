import pytest
import torch
from typer.testing import CliRunner

import cute_kernels as ck
from cute_kernels import demo
from cute_kernels.cli import app
from cute_kernels.runtime.gpu import TARGETS
from tests.support.simulated_gpu import SimulatedGpu


@pytest.fixture
def small_and_simulated(monkeypatch):
    SimulatedGpu(monkeypatch)
    for name, value in {"DEVICE": "cpu", "SIZE": 64, "BATCH": 1, "HEADS": 2}.items():
        monkeypatch.setattr(demo, name, value)


def run_demo():
    return CliRunner().invoke(app, ["demo"], catch_exceptions=False, env={"COLUMNS": "120"})


@pytest.mark.full
def test_without_a_gpu_both_kernels_compile_for_every_target(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run_demo()
    assert result.exit_code == 0
    assert "no CUDA GPU" in result.output
    for gpu in TARGETS.values():
        rows = [line.split() for line in result.output.splitlines() if f" {gpu.target} " in line]
        assert len(rows) == 2
        for _, _, registers, shared_kib in rows:
            assert 0 < int(registers) <= 255
            assert 0 < float(shared_kib) <= gpu.smem_limit / 1024


def test_each_kernel_is_shown_beside_its_peer(small_and_simulated):
    result = run_demo()
    assert result.exit_code == 0
    kernels = [word for word in result.output.split() if word in ("ours", "cuBLAS", "SDPA")]
    assert kernels == ["ours", "cuBLAS", "ours", "SDPA"]


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_wrong_result_fails_the_demo(small_and_simulated, monkeypatch, factor):
    monkeypatch.setattr(ck, "matmul", lambda a, b: a @ b * factor)
    result = run_demo()
    assert result.exit_code == 1
    assert "Wrong result for GEMM" in result.output


@pytest.mark.gpu
def test_on_a_gpu():
    result = run_demo()
    assert result.exit_code == 0, result.output
    assert "Both are right" in result.output
