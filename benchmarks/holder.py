"""Keep some SMs busy from another stream, as a collective does while it overlaps compute."""

import functools
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import benchmarks.row
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import current_gpu

LIMIT_MS = 3000  # The kernel then ends by itself, so whatever waits for it cannot hang.
# The kernel's state: a flag that ends it, and how many blocks have started and run out of time.
RELEASED, STARTED, EXPIRED = range(3)


class HoldError(Exception):
    pass


@dataclass(frozen=True)
class HolderKernel:
    smem_bytes: int  # All that a block may have. Threads alone would leave room for another block.

    program = "benchmarks.holder_kernel:Holder"
    name = "hold_sms"


@contextmanager
def holding(sms: int) -> Iterator[None]:
    """Holds `sms` SMs until all that the block queues on the current stream has run, or raises.

    The block must not synchronize the device, get or free its memory, or launch a kernel or a graph
    for the first time: each of these may wait for the holder.
    """
    state = torch.zeros(3, dtype=torch.int32, device=benchmarks.row.DEVICE)
    with _running(state, sms, limit_ms=0):  # This loads all that the real run launches.
        pass
    with _running(state, sms, LIMIT_MS):
        yield
    if state.tolist()[EXPIRED]:
        raise HoldError(
            f"the kernel that holds SMs ran out its {LIMIT_MS} ms before the timing ended; "
            "a contender may have waited for it"
        )


@contextmanager
def _running(state: torch.Tensor, sms: int, limit_ms: int) -> Iterator[None]:
    state.zero_()
    torch.cuda.synchronize()
    _launch(state, sms, limit_ms)
    was_collecting = gc.isenabled()
    gc.disable()  # A collection may destroy an earlier row's graphs, which frees memory.
    try:
        deadline = time.monotonic() + LIMIT_MS / 1000
        while (started := state.tolist()[STARTED]) < sms:
            if time.monotonic() > deadline:
                raise HoldError(f"only {started} of the {sms} blocks that hold SMs started")
        yield
    finally:
        if was_collecting:
            gc.enable()
        state[RELEASED].fill_(1)
        torch.cuda.synchronize()


def _launch(state: torch.Tensor, sms: int, limit_ms: int) -> None:
    device = state.get_device()
    with torch.cuda.stream(_side_stream(device)):
        _kernel(device)(state, sms, limit_ms)


@functools.cache
def _kernel(device: int) -> Callable[..., None]:
    properties: Any = torch.cuda.get_device_properties(device)
    smem_bytes = properties.shared_memory_per_block_optin  # CUTE_KERNELS_ARCH does not lower this.
    return compiler.load(HolderKernel(smem_bytes), current_gpu(device).target)


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Of high priority, as a collective's is. Like all of torch's, it ignores the default one."""
    return torch.cuda.Stream(device, priority=-1)
