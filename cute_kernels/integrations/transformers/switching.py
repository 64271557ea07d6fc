"""How `accelerate` changes a module: it gets a subclass of its own class, under the same name.

Its parameters, hooks and place in the model stay, and so do checks by its class or name.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn


class Left(Exception):
    """Why a module stays as it is."""


@cache
def subclass(base: type, forward: Callable[..., Any]) -> type:
    """`forward(module, usual, ...)` also gets the base's own."""
    usual = base.forward  # type: ignore[attr-defined]

    @wraps(usual)  # Trainer and generate read its signature
    def method(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return forward(self, usual, *arguments, **keywords)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _blank, (base, forward), self.__getstate__()

    members = {"forward": method, "__reduce_ex__": reduce, "is_accelerated": True}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (base,), members | names)


def _blank(base: type, forward: Callable[..., Any]) -> Any:
    return object.__new__(subclass(base, forward))


def switch(module: Any, forward: Callable[..., Any], **attributes: Any) -> None:
    if "forward" in vars(module):
        raise Left("something has replaced its forward, as a device_map does")
    if not getattr(module, "is_accelerated", False):
        module.__class__ = subclass(module.__class__, forward)
    vars(module).update(attributes)


def precision_of(module: Any) -> Any:
    """Decoding in fp8 would quantize every weight for each token, so that is for training."""
    return module.precision if module.training or torch.is_grad_enabled() else None
