"""`cute-kernels doctor`: what this machine has, and what must be fixed before kernels can run."""

import os
import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import NamedTuple

import torch
import typer
from packaging.specifiers import SpecifierSet
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

import cute_kernels as ck
from cute_kernels import cache_command
from cute_kernels.operators import tuning_file
from cute_kernels.runtime import cache, gpu, pool, toolchain

# As in pyproject.toml, which a checkout that is not installed has no metadata from.
REQUIRED = {
    "torch": ">=2.11",
    "nvidia-cutlass-dsl": ">=4.8.0,<4.10",
    "apache-tvm-ffi": ">=0.1.11,<0.2",
}
REINSTALL = f"pip install 'nvidia-cutlass-dsl[cu13]{REQUIRED['nvidia-cutlass-dsl']}'"


class Finding(NamedTuple):
    subject: str
    found: str
    fix: str = ""


NO_GPU = Finding("GPU", "none; CPU tensors run the reference, and a build needs a target")


def doctor() -> None:
    """Report the GPU, driver, versions and cache. Exit with 1 if something must be fixed."""
    checks: list[Callable[[], Iterator[Finding]]] = [_versions, _dsl, _gpus, _cache, _tuning]
    findings = [finding for check in checks for finding in check()]
    table = Table("", Column("", overflow="fold"), "", box=box.SIMPLE, show_header=False)
    for subject, found, fix in findings:
        table.add_row(subject, Text(found), "[red]fix" if fix else "")
    Console().print(table)
    fixes = [f"{subject}: {fix}" for subject, _, fix in findings if fix]
    print("\n".join(["To fix:", *fixes]) if fixes else "Nothing to fix.")
    raise typer.Exit(1 if fixes else 0)


def _versions() -> Iterator[Finding]:
    yield Finding("cute-kernels", ck.__version__)
    yield Finding("Python", f"{platform.python_version()}, {platform.machine()}")
    for name, wanted in REQUIRED.items():
        fix = f"pip install '{name}{wanted}'"
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield Finding(name, "not installed", fix)
        else:
            fits = SpecifierSet(wanted).contains(version, prereleases=True)
            yield Finding(name, version, "" if fits else fix)


def _dsl() -> Iterator[Finding]:
    try:
        cuda = toolchain.load().CUDA_VERSION
    except ValueError as error:
        yield Finding("compiler", "does not load", str(error))
    except Exception as error:
        yield Finding("compiler", f"does not load: {error}", REINSTALL)
    else:
        yield Finding("compiler", f"for CUDA {cuda.major}.{cuda.minor}")
    for name, value in toolchain.settings().items():
        yield Finding(name, f"{value}; kernels that were cached without it are not used")


def _gpus() -> Iterator[Finding]:
    if not toolchain.has_driver():
        fix = "put the NVIDIA driver's libcuda.so.1 on the library path"
        yield Finding("driver", "none", fix if os.path.exists("/dev/nvidiactl") else "")
        yield NO_GPU
        return
    try:
        (major, minor), count = gpu.driver_cuda_version(), gpu.device_count()
    except (ImportError, RuntimeError) as error:
        hidden = "CUDA_ERROR_NO_DEVICE" in str(error)
        fix = "reinstall the NVIDIA driver and cuda-python"
        yield NO_GPU if hidden else Finding("driver", str(error), fix)
        return
    fix = f"install an NVIDIA driver for CUDA {toolchain.OLDEST_CUDA} or newer"
    yield Finding("driver", f"for CUDA {major}.{minor}", fix * (major < toolchain.OLDEST_CUDA))
    if not torch.cuda.is_available():
        found = f"the driver sees {count}, but PyTorch sees none"
        yield Finding("GPU", found, "install a build of PyTorch for this driver's CUDA")
        return
    for index in range(count):
        yield _try_gpu(index)


def _try_gpu(index: int) -> Finding:
    subject, name = f"cuda:{index}", torch.cuda.get_device_name(index)
    try:
        facts = gpu.current_gpu(index)
    except ValueError as error:
        return Finding(subject, name, str(error))
    found = f"{name}: {facts.target}, sm{facts.arch} kernels, {facts.sm_count} SMs, "
    found += f"{facts.smem_limit // 1024} KiB of shared memory"
    try:
        right = _product_is_right(subject)
    except Exception as error:
        return Finding(subject, found, f"a small GEMM failed with {error!r}")
    return Finding(subject, found, "" if right else "a small GEMM was wrong; please report this")


def _product_is_right(device: str) -> bool:
    ones = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
    return bool((ck.matmul(ones, ones) == 64).all())


def _cache() -> Iterator[Finding]:
    try:
        found, workers = cache_command.summary(), pool.workers()
    except ValueError as error:
        yield Finding("cache", "a variable cannot be read", str(error))
        return
    yield Finding("compiles", f"{workers} at a time")
    if cache.is_writable():
        yield Finding("cache", found)
    else:  # a filled one may be read-only on purpose
        fix = "" if cache.entry_sizes() else "set CUTE_KERNELS_CACHE_DIR to a writable folder"
        yield Finding("cache", f"{found}; not writable, so new kernels are not kept", fix)


def _tuning() -> Iterator[Finding]:
    try:
        entries = tuning_file.read()["entries"]
    except (OSError, ValueError) as error:
        yield Finding("tuning", f"{tuning_file.path()}: cannot be used", str(error))
    else:
        yield Finding("tuning", f"{tuning_file.path()}: {len(entries)} entries")
