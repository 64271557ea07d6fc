"""Asking for kernels before they are launched, so that they compile side by side.

All the kernels of one plan are ordered together. A cold process also orders those of the plan's
backward, and some that are only likely. None of this has a say in which kernel a call runs.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from threading import Thread
from typing import Any

import torch
from torch import Tensor

from cute_kernels.runtime import cache, compiler, pool
from cute_kernels.runtime.compiler import COLD, ORDERS, Order, Urgency
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.overrides import DRY_RUN, OVERRIDE, DryRun
from cute_kernels.runtime.torch_internals import is_in_function_forward

log = logging.getLogger(__name__)

_guessed: set[Hashable] = set()


def prepare(planned: Any, gpu: Gpu, results: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """The launch that `planned.prepare` gives, with all its kernels loaded.

    The backward is known if `planned.eager` is the `autograd.Function` of the same arguments.
    """
    if (dry_run := DRY_RUN.get()) or OVERRIDE.get():
        launch = planned.prepare(gpu, *results, *arguments)
        if not (dry_run and dry_run.of_user_code):
            return launch
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph that is captured inside precompile would lack this package's "
                "kernels; precompile the plain call, and capture afterwards"
            )
        dry_run.kernels |= _of_backward(planned, dry_run.gpu, arguments)
        return _zeroing(launch, len(results))
    orders: list[Order] = []
    token = ORDERS.set(orders)
    try:
        launch = planned.prepare(gpu, *results, *arguments)
    finally:
        ORDERS.reset(token)
    if _looks_ahead():
        for config in _of_backward(planned, gpu, arguments):
            compiler.order_ahead(config, gpu.target, Urgency.EXPECTED)
    COLD.plans = max(COLD.plans - 1, 0)
    if not orders:
        return launch
    compiler.collect(orders)
    return planned.prepare(gpu, *results, *arguments)  # now around the kernels themselves


def guess(gpu: Gpu, key: Hashable, likely: Callable[..., object], *arguments: Any) -> None:
    """In a cold process, orders what a dry run of `likely(gpu, *arguments)` loads; once a key."""
    if not (DRY_RUN.get() or OVERRIDE.get() or (gpu, key) in _guessed) and _looks_ahead():
        _guessed.add((gpu, key))
        for config in _kernels_of(gpu, lambda: likely(gpu, *arguments)):
            compiler.order_ahead(config, gpu.target, Urgency.GUESSED)


def _looks_ahead() -> bool:
    return COLD.plans > 0 and pool.workers() > 1 and cache.is_writable()


def _of_backward(planned: Any, gpu: Gpu, arguments: Sequence[Any]) -> dict[Any, None]:
    """For a gradient of the first result, laid out like it."""
    function = getattr(planned, "eager", None)
    if function is None or not is_in_function_forward():
        return {}

    def differentiate() -> None:
        stand_ins = [_stand_in(x) if isinstance(x, Tensor) else x for x in arguments]
        results = function.apply(*stand_ins)
        first = results if isinstance(results, Tensor) else results[0]
        if first.requires_grad:
            with torch.autograd.set_multithreading_enabled(False):  # the dry run is this thread's
                first.backward(torch.empty_like(first))

    return _kernels_of(gpu, differentiate)


def _stand_in(tensor: Tensor) -> Tensor:
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return like.requires_grad_(tensor.requires_grad)


def _kernels_of(gpu: Gpu, function: Callable[[], object]) -> dict[Any, None]:
    """On a new thread, which has none of the caller's modes and hooks."""
    dry_run = DryRun(gpu)

    def run() -> None:
        try:
            with dry_run.active():
                function()
        except Exception:  # a call that nobody has made must not fail one that somebody has
            log.debug("a look ahead failed", exc_info=True)

    thread = Thread(target=run)
    thread.start()
    thread.join()
    return dry_run.kernels


def _zeroing(launch: Callable[..., object], count: int) -> Callable[..., None]:
    """Stale memory, read as indices or probabilities, could end the user's code in an error."""

    def launch_and_zero(*values: Any) -> None:
        launch(*values)
        for result in values[:count]:
            if result is not None:
                result.zero_()

    return launch_and_zero
