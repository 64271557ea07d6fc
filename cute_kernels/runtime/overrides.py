"""Two ways to steer planning from outside, for one thread and without touching its rules.

An override replaces the choice of a tile. A dry run plans as if any tensor were on some GPU,
launches nothing, and notes the kernels that the plans ask for. Both are part of every plan's key.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cute_kernels.runtime.gpu import Gpu

T = TypeVar("T")

TileOverride = Callable[[Any, Iterable[Any]], Any]  # takes the rule's choice and all candidates


@dataclass(eq=False)
class DryRun:
    gpu: Gpu
    kernels: dict[Any, None] = field(default_factory=dict)  # an ordered set
    of_user_code: bool = False  # which reads the results, and may leave the backward for later

    def load(self, config: Any) -> Callable[..., None]:
        self.kernels[config] = None
        return lambda *arguments: None

    @contextmanager
    def active(self) -> Iterator["DryRun"]:
        token = DRY_RUN.set(self)
        try:
            yield self
        finally:
            DRY_RUN.reset(token)


OVERRIDE: ContextVar[TileOverride | None] = ContextVar("override", default=None)
DRY_RUN: ContextVar[DryRun | None] = ContextVar("dry_run", default=None)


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
