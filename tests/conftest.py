"""Markers, and the `device` fixture that runs one test body everywhere."""

import gc
import os

import hypothesis
import pytest
import torch

from cute_kernels.runtime import plans, pool, toolchain
from cute_kernels.runtime.gpu import forced_arch
from tests.support import harness, mock_kernels, order, tiers

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")

# Without a driver, the builds are checked with the compiler that most GPUs would get.
os.environ.setdefault(toolchain.CUDA_VARIABLE, "" if toolchain.has_driver() else "13")
toolchain.load()
# Tests count compiles, and guesses would take the cores from other tests.
os.environ.setdefault(pool.JOBS_VARIABLE, "1")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_configure(config):
    tiers.is_full = config.getoption("full")
    config.addinivalue_line("markers", "full: takes long on a CPU, so it runs only with --full")
    config.addinivalue_line(
        "markers",
        "full_except(name=value or list): `full`, but for the cases with these parameters",
    )
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "memcheck: ragged shapes to run under compute-sanitizer")
    config.addinivalue_line("markers", "slow: takes long on a GPU, so it starts early")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not tiers.is_full:
        config.hook.pytest_deselected(items=[item for item in items if not tiers.is_quick(item)])
        items[:] = filter(tiers.is_quick, items)
    items[:] = order.spread(items, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    gc.freeze()  # or every compile's garbage has the collector walk all that is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=[harness.param(name) for name in harness.DEVICES])
def device(request, monkeypatch):
    """The device to put tensors on, with the back end that `harness.DEVICES` describes."""
    name = request.param
    torch.manual_seed(0)
    # Small problems then take the same backward as long ones; `deterministic` gives the other.
    monkeypatch.setattr("cute_kernels.attention.heuristics.backward.SHORT_ROW", 0)
    if name == "cpu":
        yield "cpu"
    elif name == "mock":
        with mock_kernels.installed():
            yield "cpu"
    else:
        with forced_arch(None if name == "native" else name):
            yield "cuda"
            torch.cuda.synchronize()  # so that a fault fails the test that caused it


@pytest.fixture
def launches():
    """Puts mock kernels behind CPU tensors, and lists what they are called with."""
    with mock_kernels.installed() as seen:
        yield seen


@pytest.fixture
def long_work(monkeypatch):
    """Small problems get the backward's tile for long ones."""
    monkeypatch.setattr("cute_kernels.attention.heuristics.backward.LONG_WORK", 0)
    plans.PLANS.clear()
    yield
    plans.PLANS.clear()


@pytest.fixture
def big_memory():
    """Hands a test's gigabytes back to the driver, because the workers share one GPU."""
    yield
    torch.cuda.empty_cache()
