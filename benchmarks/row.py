"""What a group of benchmarks is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from cute_kernels.runtime.timing import Call, Inputs

DEVICE = "cuda"


@dataclass(frozen=True)
class Row:
    """One problem, and the contenders that solve it as `call(*inputs)`.

    A result is right when `sample(result)` is close to `expected(*inputs)`, computed in fp32.
    """

    name: str
    make_inputs: Callable[[], Inputs]
    ours: dict[str, Call]
    peers: dict[str, Call]
    expected: Callable[..., torch.Tensor]
    sample: Callable[[Any], torch.Tensor]
    flops: float | None = None
    bytes: float | None = None  # Of operands and results, each moved once; no masks or scales.
    bits: int = 16  # Of what the tensor cores multiply.
    host: bool = False  # Time the eager launch instead of the kernel.
    optional: dict[str, Call] = field(default_factory=dict)  # Modes of ours, timed on request.


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def sampled(size: int) -> slice:
    """The indices to check: the last, and some in every tile, at ever different places in it."""
    step = 61
    return slice((size - 1) % step, None, step)
