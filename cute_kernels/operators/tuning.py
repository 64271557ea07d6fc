"""Timing the candidates for one call, and the terms in which a winner is kept."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_kernels.runtime import overrides, timing
from cute_kernels.runtime.gpu import ARCH_VARIABLE

MAX_CANDIDATES = 24
TINY_BYTES = 2**16  # it would take thousands of copies of such inputs to fill the L2 cache


def size_class(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16... Stored entries depend on these very steps."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return size + -size % step


def card() -> str:
    name, arch = torch.cuda.get_device_name(), os.environ.get(ARCH_VARIABLE)
    return f"{name} as {arch}" if arch else name


def matches(stored: Any, offered: Any) -> bool:
    """A field that is newer than the stored choice may have any value."""
    if isinstance(stored, dict) and isinstance(offered, dict):
        return all(name in offered and matches(stored[name], offered[name]) for name in stored)
    return stored == offered


def shortlist(choices: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first few that differ, from a list that has the likeliest first."""
    found: list[dict[str, Any]] = []
    for choice in choices:
        if choice not in found:
            found.append(choice)
        if len(found) == MAX_CANDIDATES:
            break
    return found


@contextmanager
def aside(beside: Tensor) -> Iterator[None]:
    """For calls that leave no trace: no graph for autograd, and no number drawn for dropout."""
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "cannot tune while a CUDA graph is captured; call the operator at these sizes before"
        )
    with torch.no_grad(), torch.random.fork_rng([beside.device] if beside.is_cuda else []):
        yield


def times(
    run: Callable[..., Any], choosers: Sequence[overrides.TileOverride], inputs: tuple[Any, ...]
) -> list[float]:
    """The microseconds that `run(out, *inputs)` takes under each picker."""
    # A copy's storage is its own size, where a view's may be that of a whole cache.
    first = tuple(x.clone() for x in inputs[:2])
    tiny = sum(x.nbytes for x in first) < TINY_BYTES
    sets = [first] if tiny else timing.input_sets(lambda: first)
    result = run(None, *inputs)
    out = result[0] if isinstance(result, tuple) else result  # or each graph would keep its own

    def call(override: overrides.TileOverride, *operands: Tensor) -> None:
        overrides.overridden(override, run, out, *operands, *inputs[2:])

    contenders = {str(i): partial(call, override) for i, override in enumerate(choosers)}
    return list(timing.gpu_times(contenders, sets).values())
