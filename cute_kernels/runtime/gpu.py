"""What tile choice and compilation need to know about a GPU."""

import functools
import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

ARCH_VARIABLE = "CUTE_KERNELS_ARCH"


@dataclass(frozen=True)
class Gpu:
    arch: int  # The kernel family: 90 (TMA, wgmma) or 80 (cp.async, mma.sync).
    target: str  # What to compile for. An sm_90 GPU can run the arch-80 kernels built for it.
    sm_count: int
    smem_limit: int  # Bytes of shared memory per block.
    fp8_cores: bool = True
    is_invariant: bool = False  # The plan is for the batch-invariant mode.


# An A100, an A10, an L40S and an H100, for compiling without a GPU.
TARGETS = {
    "sm_80": Gpu(arch=80, target="sm_80", sm_count=108, smem_limit=163 * 1024, fp8_cores=False),
    "sm_86": Gpu(arch=80, target="sm_86", sm_count=72, smem_limit=99 * 1024, fp8_cores=False),
    "sm_89": Gpu(arch=80, target="sm_89", sm_count=142, smem_limit=99 * 1024),
    "sm_90": Gpu(arch=90, target="sm_90a", sm_count=132, smem_limit=227 * 1024),
}

# An Orin, a B200, a B300, an RTX 5090 and a GB10 can be compiled for too, but have no tiles of
# their own.
_NAMED = TARGETS | {
    "sm_87": Gpu(arch=80, target="sm_87", sm_count=16, smem_limit=163 * 1024, fp8_cores=False),
    "sm_90a": TARGETS["sm_90"],
    "sm_100": Gpu(arch=80, target="sm_100", sm_count=148, smem_limit=227 * 1024),
    "sm_103": Gpu(arch=80, target="sm_103", sm_count=148, smem_limit=227 * 1024),
    "sm_120": Gpu(arch=80, target="sm_120", sm_count=170, smem_limit=99 * 1024),
    "sm_121": Gpu(arch=80, target="sm_121", sm_count=48, smem_limit=99 * 1024),
}

_plan_caches: list[OrderedDict[Any, Any]] = []


def current_gpu(device_index: int) -> Gpu:
    """The GPU behind a CUDA device index, narrowed by CUTE_KERNELS_ARCH if that is set."""
    return _narrowed(_installed_gpu(device_index))


def named_gpu(target: str) -> Gpu:
    """What `current_gpu` gives on a GPU of that kind, but for the SM count, which varies."""
    if target not in _NAMED:
        raise ValueError(f"target is {target!r}; it must be one of {', '.join(_NAMED)}")
    return _narrowed(_NAMED[target])


def driver_cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    (version,) = _call_driver("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def device_count() -> int:
    _call_driver("cuInit", 0)
    (count,) = _call_driver("cuDeviceGetCount")
    return count


def _narrowed(gpu: Gpu) -> Gpu:
    if name := os.environ.get(ARCH_VARIABLE):
        chip = _older_chip(name)
        limit, fp8_cores = min(chip.smem_limit, gpu.smem_limit), chip.fp8_cores and gpu.fp8_cores
        return replace(gpu, arch=chip.arch, smem_limit=limit, fp8_cores=fp8_cores)
    return gpu


def plan_cache() -> OrderedDict[Any, Any]:
    """A dictionary for results that depend on `current_gpu`, which `forced_arch` empties."""
    _plan_caches.append(OrderedDict())
    return _plan_caches[-1]


@contextmanager
def forced_arch(name: str | None) -> Iterator[None]:
    """Run as if CUTE_KERNELS_ARCH were `name`, or unset for None. It affects every thread."""
    if name:
        _older_chip(name)
    before = os.environ.get(ARCH_VARIABLE)
    _set_arch(name)
    try:
        yield
    finally:
        _set_arch(before)


def _set_arch(name: str | None) -> None:
    if name is None:
        os.environ.pop(ARCH_VARIABLE, None)
    else:
        os.environ[ARCH_VARIABLE] = name
    for plans in _plan_caches:
        plans.clear()


def _older_chip(name: str) -> Gpu:
    names = [key for key, chip in TARGETS.items() if chip.arch == 80]
    if name not in names:
        raise ValueError(f"{ARCH_VARIABLE} is {name!r}; use {', '.join(names)}, or leave it unset")
    return TARGETS[name]


@functools.cache
def _installed_gpu(device_index: int) -> Gpu:
    # None of these calls needs a context, so they are safe on any thread and during graph capture.
    _call_driver("cuInit", 0)
    (device,) = _call_driver("cuDeviceGet", device_index)
    major = _attribute(device, "COMPUTE_CAPABILITY_MAJOR")
    minor = _attribute(device, "COMPUTE_CAPABILITY_MINOR")
    if major < 8:
        raise ValueError(
            f"cuda:{device_index} is an sm_{major}{minor} GPU; "
            "cute_kernels needs sm_80 (Ampere) or newer"
        )
    # wgmma exists on Hopper alone: later GPUs go back to mma.sync.
    hopper = (major, minor) == (9, 0)
    return Gpu(
        arch=90 if hopper else 80,
        target="sm_90a" if hopper else f"sm_{major}{minor}",
        sm_count=_attribute(device, "MULTIPROCESSOR_COUNT"),
        smem_limit=_attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        fp8_cores=(major, minor) >= (8, 9),
    )


def _attribute(device: Any, name: str) -> int:
    from cuda.bindings import driver

    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    (value,) = _call_driver("cuDeviceGetAttribute", attribute, device)
    return value


def _call_driver(function: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver's {function} failed with {status.name}")
    return results
