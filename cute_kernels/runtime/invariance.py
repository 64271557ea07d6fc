"""The batch-invariant mode: one switch for the whole process, which every plan's key holds."""

from threading import Lock

import torch

from cute_kernels.runtime.torch_internals import break_graph
from cute_kernels.runtime.variables import switch

VARIABLE = "CUTE_KERNELS_BATCH_INVARIANT"


class _Mode:
    def __init__(self) -> None:
        self.lock, self.holders = Lock(), int(switch(VARIABLE))
        self.is_on = self.holders > 0

    def hold(self, change: int) -> None:
        with self.lock:
            self.holders += change
            self.is_on = self.holders > 0


MODE = _Mode()


class batch_invariant:
    """Inside it, the bits of a forward result's row depend only on that row's own inputs.

    It holds in every thread for as long as any thread is inside. A call that could not keep the
    promise raises. Enter it around a compiled function, and around the capture of a CUDA graph.
    """

    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():  # the graph would run after the mode has ended
            break_graph("enter batch_invariant() around the compiled function")
        MODE.hold(1)

    def __exit__(self, *error: object) -> None:
        MODE.hold(-1)


def guard_on_mode() -> bool:
    """Makes Dynamo keep a graph for each mode, and so Inductor a CUDA graph for each."""
    return not MODE.is_on


def refuse(what: str, reason: str) -> None:
    raise ValueError(f"{what} cannot be batch-invariant: {reason}")
