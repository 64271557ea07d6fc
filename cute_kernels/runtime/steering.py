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
Picker = Callable[[Any, Iterable[Any]], Any]


@dataclass
class Rehearsal:
    gpu: Gpu
    kernels: dict[Any, None] = field(default_factory=dict)  # an ordered set

    def load(self, config: Any) -> Callable[..., None]:
        self.kernels[config] = None
        return lambda *arguments: None


PICKER: ContextVar[Picker | None] = ContextVar("picker", default=None)
REHEARSAL: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)
current_picker = PICKER.get


def pick(rule: T, candidates: Iterable[T]) -> T:
    """`candidates` must hold all that the rule could choose at any size and SM count."""
    picker = PICKER.get()
    return rule if picker is None else picker(rule, candidates)


def steered(picker: Picker | None, function: Callable[..., T], *arguments: Any) -> T:
    token = PICKER.set(picker)
    try:
        return function(*arguments)
    finally:
        PICKER.reset(token)
