"""From a kernel config to a function that takes torch tensors.

There is one path: compile to an object file, keep that in the disk cache, load it. A cold process
thus runs the same code as a warm one, and keeps no traced object alive.

What the pool's workers do not deliver is compiled here. So a compile error is always raised in
this process, with its own type and traceback.
"""

import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple, TypeVar

from cute_kernels.runtime import builder, cache, notice, overrides, pool, toolchain
from cute_kernels.runtime.builder import Build, KernelConfig
from cute_kernels.runtime.worker import Urgency

__all__ = ["Build", "KernelConfig", "Urgency"]

log = logging.getLogger(__name__)

T = TypeVar("T")

COLD_PLANS = 32


class Order(NamedTuple):
    """A kernel that the cache lacks."""

    config: KernelConfig
    target: str
    future: "Future[Build | None] | None"  # None if no worker has it


@dataclass
class Cold:
    """For how many more plans the process counts as cold. Each new kernel starts the count anew."""

    plans: int = 0


COLD = Cold()
# While this holds a list, `load` adds its orders to it and does not wait.
ORDERS: ContextVar[list[Order] | None] = ContextVar("orders", default=None)

# Never evicted: a captured CUDA graph refers to the code for as long as it lives.
_launchers: dict[Hashable, Callable[..., None]] = {}
_ordered_ahead: set[Hashable] = set()


def load(config: KernelConfig, target: str) -> Callable[..., None]:
    """The kernel's launcher, which runs on its tensors' device and torch's current stream."""
    if dry_run := overrides.DRY_RUN.get():
        return dry_run.load(config)
    if (launcher := _launchers.get((config, target))) is not None:
        return launcher
    missing = order(config, target, Urgency.NEEDED, pool.workers())
    if missing or (config, target) in _ordered_ahead:
        COLD.plans = COLD_PLANS
    if not missing:
        return _on_dsl_thread(_load, config, target, None)
    if (orders := ORDERS.get()) is None:
        collect([missing])
        return _launchers[config, target]
    orders.append(missing)

    def launch_when_loaded(*arguments: Any) -> None:
        collect([missing])
        _launchers[config, target](*arguments)

    return launch_when_loaded


def build(config: KernelConfig, target: str) -> Build:
    """The kernel compiled for `target`, whatever GPU is present, if any."""
    return _on_dsl_thread(builder.build, config, target)


def is_cached(config: KernelConfig, target: str) -> bool:
    return cache.holds(_on_dsl_thread(builder.cache_key, config, target))


def order(config: KernelConfig, target: str, urgency: Urgency, workers: int) -> Order | None:
    """None if the cache has the kernel. If not, a worker starts on it, where there can be one.

    No worker imports a program from outside the package, whose module may be the user's script.
    """
    is_pooled = workers > 1 and builder.is_ours(config.program)
    if is_pooled and not toolchain.is_loaded() and not cache.holds_any(f"{config.name}-{target}-"):
        pool.start()  # the key needs the DSL, and so both processes import it at once
    key = _on_dsl_thread(builder.cache_key, config, target)
    if cache.holds(key):
        return None
    future = pool.submit(key, config, target, urgency, workers) if is_pooled else None
    return Order(config, target, future)


def order_ahead(config: KernelConfig, target: str, urgency: Urgency) -> None:
    """Nobody waits for it, and a failure is met only by the call that needs the kernel."""
    if (config, target) not in _launchers and order(config, target, urgency, pool.workers()):
        _ordered_ahead.add((config, target))


def collect(orders: Sequence[Order]) -> None:
    """Waits for the kernels, and loads them."""
    wanted = {(x.config, x.target): x for x in orders if (x.config, x.target) not in _launchers}
    if not wanted:
        return
    names, start = [config.name for config, _ in wanted], time.perf_counter()
    notice.announce(names)
    for config, target, future in wanted.values():
        _on_dsl_thread(_load, config, target, future and future.result())
    log.debug("waited %.2f s for %s", time.perf_counter() - start, ", ".join(names))


def _on_dsl_thread(function: Callable[..., T], *arguments: Any) -> T:
    thread, lock = _dsl_thread(os.getpid())

    def run() -> T:
        with lock:
            return function(*arguments)

    try:
        future = thread.submit(run)
    except RuntimeError:  # executors close when the main thread ends, though others may go on
        return run()
    return future.result()


@functools.cache
def _dsl_thread(process: int) -> tuple[ThreadPoolExecutor, threading.Lock]:
    """The one thread that runs the DSL; a forked child needs its own.

    The DSL keeps the state of a compile in globals. It also leaves cycles that hold its stack's
    frames, which on the caller's thread would keep the caller's tensors alive.
    """
    return ThreadPoolExecutor(1, "cute_kernels"), threading.Lock()


def _load(config: KernelConfig, target: str, built: Build | None) -> Callable[..., None]:
    if (config, target) not in _launchers:
        host_object = (built or builder.build(config, target)).host_object
        with NamedTemporaryFile(suffix=".o") as file:
            Path(file.name).write_bytes(host_object)
            module = toolchain.load().runtime.load_module(file.name, enable_tvm_ffi=True)
            _launchers[config, target] = module[builder.SYMBOL]
    return _launchers[config, target]
