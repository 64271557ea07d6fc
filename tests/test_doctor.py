import os
from importlib import metadata
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from cute_kernels import doctor
from cute_kernels.cli import app
from cute_kernels.runtime import cache, gpu, toolchain


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUTE_KERNELS_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path


@pytest.fixture
def healthy(folders, monkeypatch):
    """A machine with one H100."""
    monkeypatch.delenv("CUTE_KERNELS_ARCH", raising=False)
    monkeypatch.setattr(toolchain, "has_driver", lambda: True)
    monkeypatch.setattr(gpu, "driver_cuda_version", lambda: (13, 0))
    monkeypatch.setattr(gpu, "device_count", lambda: 1)
    monkeypatch.setattr(gpu, "_installed_gpu", lambda index: gpu.TARGETS["sm_90"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Mock H100")
    monkeypatch.setattr(doctor, "_product_is_right", lambda device: True)


def run():
    return CliRunner().invoke(app, ["doctor"], catch_exceptions=False, env={"COLUMNS": "300"})


def failing(error):
    def fail(*arguments):
        raise error

    return fail


def test_a_healthy_machine_is_described(healthy, folders):
    cache.fetch(f"kernel-sm_90a-{0:032}-cu13", lambda: os.urandom(300_000))
    result = run()
    assert result.exit_code == 0 and "Nothing to fix" in result.output
    for fact in "Mock H100: sm_90a", "CUDA 13.0", f"{folders}/cache: 1 kernels, 0.3 MB":
        assert fact in result.output


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="asks the real, absent driver")
def test_having_no_gpu_is_no_fault(folders):
    result = run()
    assert result.exit_code == 0, result.output
    assert "CPU tensors run the reference" in result.output
    assert list(folders.iterdir()) == []


def test_a_hidden_gpu_is_no_fault(healthy, monkeypatch):
    monkeypatch.setattr(gpu, "device_count", failing(RuntimeError("CUDA_ERROR_NO_DEVICE")))
    result = run()
    assert result.exit_code == 0 and "CPU tensors run the reference" in result.output


@pytest.mark.parametrize(
    ("owner", "name", "value", "fix"),
    [
        (gpu, "driver_cuda_version", lambda: (11, 8), "driver for CUDA 12"),
        (gpu, "device_count", failing(RuntimeError("MISMATCH")), "reinstall the NVIDIA driver"),
        (gpu, "_installed_gpu", failing(ValueError("needs sm_80")), "needs sm_80"),
        (torch.cuda, "is_available", lambda: False, "install a build of PyTorch"),
        (metadata, "version", lambda name: "4.10.0", "pip install 'nvidia-cutlass-dsl>=4.8"),
        (metadata, "version", failing(metadata.PackageNotFoundError()), "pip install 'apache"),
        (doctor, "_product_is_right", lambda device: False, "GEMM was wrong"),
        (doctor, "_product_is_right", failing(RuntimeError("no image")), "no image"),
    ],
)
def test_a_fault_comes_with_its_fix(healthy, monkeypatch, owner, name, value, fix):
    monkeypatch.setattr(owner, name, value)
    result = run()
    assert result.exit_code == 1 and fix in result.output.partition("To fix:")[2]


@pytest.mark.parametrize("dsl", ["4.8.0", "4.8.1", "4.9.0"])
def test_the_versions_that_servers_pin_need_no_fix(healthy, monkeypatch, dsl):
    versions = {"torch": "2.11.0+cu129", "nvidia-cutlass-dsl": dsl, "apache-tvm-ffi": "0.1.11"}
    monkeypatch.setattr(metadata, "version", versions.get)
    monkeypatch.setattr(gpu, "driver_cuda_version", lambda: (12, 8))
    result = run()
    assert result.exit_code == 0 and "Nothing to fix" in result.output


def test_all_bad_settings_are_reported_together(healthy, folders, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_ARCH", "sm_75")
    (folders / "cache").write_text("a file is in the way")
    (folders / "tuning.json").write_text("{")
    result = run()
    assert result.exit_code == 1
    for fix in "CUTE_KERNELS_ARCH is 'sm_75'", "set CUTE_KERNELS_CACHE_DIR", "is damaged":
        assert fix in result.output.partition("To fix:")[2]


def test_the_required_versions_are_the_projects():
    project = (Path(__file__).parents[1] / "pyproject.toml").read_text()
    project = project.replace("[cu13]", "")
    assert all(f'"{name}{wanted}",' in project for name, wanted in doctor.REQUIRED.items())


@pytest.mark.gpu
def test_on_a_gpu(folders):
    result = run()
    assert result.exit_code == 0, result.output
    assert f"{torch.cuda.get_device_name(0)}: {gpu.current_gpu(0).target}" in result.output
