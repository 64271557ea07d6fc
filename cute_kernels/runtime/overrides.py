"""Two ways to steer planning from outside, for one thread and without touching its rules.

A picker overrides the choice of a tile. A rehearsal plans meta tensors as if they were on a GPU,
and notes the kernels that the plans ask for.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cute_kernels.runtime.gpu import Gpu

T = TypeVar("T")

# Takes the rule's choice and all candidates. It is part of the key of each plan that it can steer.
TileOverride = Callable[[Any, Iterable[Any]], Any]


@dataclass
class DryRun:
    gpu: Gpu
    kernels: dict[Any, None] = field(default_factory=dict)  # an ordered set

    def load(self, config: Any) -> Callable[..., None]:
        self.kernels[config] = None
        return lambda *arguments: None


OVERRIDE: ContextVar[TileOverride | None] = ContextVar("picker", default=None)
DRY_RUN: ContextVar[DryRun | None] = ContextVar("rehearsal", default=None)
current_override = OVERRIDE.get


def pick(rule: T, candidates: Iterable[T]) -> T:
    """`candidates` must hold all that the rule could choose at any size and SM count."""
    override = OVERRIDE.get()
    return rule if override is None else override(rule, candidates)


def overridden(override: TileOverride | None, function: Callable[..., T], *arguments: Any) -> T:
    token = OVERRIDE.set(override)
    try:
        return function(*arguments)
    finally:
        OVERRIDE.reset(token)
