"""The gradients of captured tensors, around a kernel that sums them; see `gemm.blocks.scatter`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.device.program import MAX_TENSORS, parse
from cute_kernels.runtime.plans import Result

RETURNS = ", ".join(["Tensor"] * MAX_TENSORS)  # of an op; those that nobody wants are None
_ROOM = 2.0**62  # in a sum of 64 bits


def wanted_of(needs: Sequence[bool]) -> int:
    """As an op takes it: a bit for each captured tensor."""
    return sum(1 << slot for slot, needed in enumerate(needs) if needed)


def results_of(wanted: int, captured: Sequence[Any]) -> list[Result | None]:
    return [
        Result(tuple(captured[slot].shape), captured[slot].dtype) if wanted >> slot & 1 else None
        for slot in range(MAX_TENSORS)
    ]


def add_up(
    kernel: Callable[[tuple[Tensor, ...]], object],
    gradients: Sequence[Tensor],
    fixed_point: bool,
    text: str,
    elements: int,
) -> None:
    """Fills `gradients`, for a program that is evaluated for so many `elements`."""
    dtype = torch.int64 if fixed_point else torch.float32
    sums = [torch.zeros_like(x, dtype=dtype) for x in gradients]
    if fixed_point:
        scales, peaks = gradients[0].new_zeros((2, len(sums)), dtype=torch.float32)
        kernel((*sums, scales, peaks))
        largest = _ROOM / (elements * max(len(parse(text).partials), 1))
        scales = (largest / peaks).clamp(max=torch.finfo(torch.float32).max)
        kernel((*sums, scales, peaks))
        sums = [x / scale for x, scale in zip(sums, scales, strict=True)]
    else:
        kernel(tuple(sums))
    for gradient, found in zip(gradients, sums, strict=True):
        gradient.copy_(found)
