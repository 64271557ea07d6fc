import os
import subprocess
import sys
from pathlib import Path

import cutlass
import pytest
from cutlass.base_dsl.env_manager import EnvironmentVarManager

from cute_kernels.runtime import compiler, toolchain
from tests.runtime.toy import ScaleKernel

BUILD = """
from cute_kernels.runtime import compiler, toolchain
print(toolchain.load().CUDA_VERSION.major)
from tests.runtime.toy import ScaleKernel
print(compiler.is_cached(ScaleKernel(), "sm_80"))
compiler.load(ScaleKernel(), "sm_80")
"""


def build_with(cuda, cache):
    """The CUDA version that a new process took, and whether it found the kernel."""
    variables = {"CUTE_KERNELS_CUDA": cuda, "CUTE_KERNELS_CACHE_DIR": str(cache)}
    command, root = [sys.executable, "-c", BUILD], Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, env=os.environ | variables, text=True).split()


@pytest.mark.full
@pytest.mark.skipif(toolchain.has_driver(), reason="builds as a machine without a driver does")
def test_a_cache_built_without_a_driver_serves_every_cuda(tmp_path):
    assert build_with("", tmp_path) == ["12", "False"]
    assert build_with("13", tmp_path) == ["13", "True"]


def test_a_kernel_of_a_newer_cuda_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cutlass, "CUDA_VERSION", type(cutlass.CUDA_VERSION)("13.0"))
    compiler.build(ScaleKernel(), "sm_80")
    assert compiler.is_cached(ScaleKernel(), "sm_80")
    monkeypatch.setattr(cutlass, "CUDA_VERSION", type(cutlass.CUDA_VERSION)("12.9"))
    assert not compiler.is_cached(ScaleKernel(), "sm_80")


def test_a_cuda_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CUDA", "11")
    with pytest.raises(ValueError, match=r"CUTE_KERNELS_CUDA is '11', but .* for CUDA 1[23]"):
        toolchain.load.__wrapped__()


def test_only_variables_that_change_code_count(monkeypatch):
    """By the DSL's own table, but for those that every compile here sets or does not use."""
    overridden = {"ARCH", "ENABLE_TVM_FFI", "WARNINGS_AS_ERRORS", "LIBS"}
    table = [x for x in EnvironmentVarManager._ENV_VAR_SPEC if isinstance(x.source, str)]
    for name in *(x.source for x in table), "KEEP", "KEEP_PTX", "DUMP_DIR", "LIBS", "NEW":
        monkeypatch.setenv(f"CUTE_DSL_{name}", "1")
    counted = {name.removeprefix("CUTE_DSL_") for name in toolchain.settings()}
    counted.discard("PYIR_VERIFY_SCANS")  # for debugging DSL 4.9, and counted as any new one is
    assert counted == {x.source for x in table if x.affects_compile} - overridden | {"NEW"}
    assert "LINEINFO" in counted and "LOG_LEVEL" not in counted
