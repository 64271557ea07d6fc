"""What a group of benchmarks is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from cute_kernels.runtime.timing import Call

DEVICE = "cuda"
# Rounding to bf16 costs 0.4% of a row's largest value, and attention rounds more than once.
TOLERANCE = 0.02

Arguments = tuple[Any, ...]  # Tensors, except in an eager row.
Timer = Callable[[Mapping[str, Call], Arguments], dict[str, float]]  # In microseconds per call.


@dataclass(frozen=True)
class Row:
    """One problem, and the contenders that solve it as `call(*inputs)`.

    A result is right when `sample(result)` is close to `expected(*inputs)`, computed in fp32.
    """

    name: str
    make_inputs: Callable[[], Arguments]
    ours: dict[str, Call]
    peers: dict[str, Call]
    expected: Callable[..., torch.Tensor]
    sample: Callable[[Any], torch.Tensor]
    flops: float | None = None
    bytes: float | None = None  # Of operands and results, each moved once; no masks or scales.
    bits: int = 16  # Of what the tensor cores multiply.
    tolerance: float = TOLERANCE
    eager: Timer | None = None  # Times the contenders, in place of CUDA graphs.
    least_sets: int = 1  # Of inputs. Where a contender reads only some, L2 needs more sets.
    held_sms: int = 0  # By another stream, while the graphs are timed.
    needs: str | None = None  # A package, without which the row is left out.
    routes_sdpa: bool = False
    shows_memory: bool = False  # The most that a call allocates, results included.
    optional: dict[str, Call] = field(default_factory=dict)  # Modes of ours, timed on request.


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def sampled(size: int) -> slice:
    """The indices to check: the last, and some in every tile, at ever different places in it."""
    step = 61
    return slice((size - 1) % step, None, step)
