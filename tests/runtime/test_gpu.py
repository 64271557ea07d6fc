import os

import pytest
import torch
from cuda.bindings import driver

from cute_kernels.runtime import gpu
from cute_kernels.runtime.gpu import TARGETS, Gpu, current_gpu, forced_arch, plan_cache

KIB = 1024
H100 = (9, 0, 132, 227 * KIB)
A10 = (8, 6, 72, 99 * KIB)


@pytest.fixture(autouse=True)
def unforced():
    gpu._installed_gpu.cache_clear()
    with forced_arch(None):
        yield
    gpu._installed_gpu.cache_clear()


@pytest.fixture
def install(monkeypatch):
    """Puts devices, each (major, minor, SMs, shared memory), behind a mock driver."""
    attributes = [
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    ]
    success = driver.CUresult.CUDA_SUCCESS

    def install(*devices):
        def get_device(index):
            if index >= len(devices):
                return driver.CUresult.CUDA_ERROR_INVALID_DEVICE, None
            return success, driver.CUdevice(index)

        def get_attribute(attribute, device):
            return success, devices[int(device)][attributes.index(attribute)]

        monkeypatch.setattr(driver, "cuInit", lambda flags: (success,))
        monkeypatch.setattr(driver, "cuDeviceGet", get_device)
        monkeypatch.setattr(driver, "cuDeviceGetAttribute", get_attribute)

    return install


@pytest.mark.parametrize(
    ("major", "minor", "arch", "target"),
    [
        (8, 0, 80, "sm_80"),
        (8, 6, 80, "sm_86"),
        (8, 9, 80, "sm_89"),
        (9, 0, 90, "sm_90a"),
        (10, 0, 80, "sm_100"),
        (12, 0, 80, "sm_120"),
    ],
)
def test_each_gpu_gets_its_kernel_family(install, major, minor, arch, target):
    install((major, minor, 58, 101 * KIB))
    assert current_gpu(0) == Gpu(
        arch, target, sm_count=58, smem_limit=101 * KIB, fp8_cores=(major, minor) >= (8, 9)
    )


def test_each_device_has_its_own_facts(install):
    install(H100, A10)
    assert [current_gpu(0), current_gpu(1)] == [TARGETS["sm_90"], TARGETS["sm_86"]]


def test_a_gpu_before_ampere_is_refused(install):
    install((7, 5, 40, 64 * KIB))
    with pytest.raises(ValueError, match=r"cuda:0 is an sm_75 GPU.*sm_80"):
        current_gpu(0)


def test_a_driver_error_is_named(install):
    install(H100)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_DEVICE"):
        current_gpu(1)


@pytest.mark.parametrize(("name", "kib"), [("sm_80", 163), ("sm_86", 99), ("sm_89", 99)])
def test_an_older_arch_keeps_the_real_target(install, name, kib):
    install(H100)
    os.environ["CUTE_KERNELS_ARCH"] = name
    assert current_gpu(0) == Gpu(
        80, "sm_90a", sm_count=132, smem_limit=kib * KIB, fp8_cores=name == "sm_89"
    )


def test_a_forced_arch_never_raises_the_limit(install):
    install(A10)
    with forced_arch("sm_80"):
        assert current_gpu(0).smem_limit == 99 * KIB


@pytest.mark.parametrize("name", ["80", "sm_75", "sm_90"])
def test_an_unknown_arch_is_refused(install, name):
    install(H100)
    message = f"CUTE_KERNELS_ARCH is '{name}'; use sm_80, sm_86, sm_89"
    with pytest.raises(ValueError, match=message), forced_arch(name):
        pass
    os.environ["CUTE_KERNELS_ARCH"] = name
    with pytest.raises(ValueError, match=message):
        current_gpu(0)


def test_forced_arch_nests_and_drops_plans(install):
    install(H100)
    plans = plan_cache()
    with forced_arch("sm_86"):
        plans["shape"] = "for sm_86"
        with forced_arch(None):
            assert (current_gpu(0).arch, plans) == (90, {})
            plans["shape"] = "for sm_90"
        assert (current_gpu(0).arch, plans) == (80, {})
    assert "CUTE_KERNELS_ARCH" not in os.environ


@pytest.mark.gpu
def test_the_real_driver_agrees_with_torch():
    found, expected = current_gpu(0), torch.cuda.get_device_properties(0)
    assert found.target.removesuffix("a") == f"sm_{expected.major}{expected.minor}"
    assert found.sm_count == expected.multi_processor_count
    assert found.smem_limit == expected.shared_memory_per_block_optin
