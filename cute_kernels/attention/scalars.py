"""The numbers among attention's arguments, from Python, NumPy or 0-d CPU tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from cute_kernels.runtime.checks import as_float, as_number

_INTEGERS: tuple[type, ...] = (int, torch.SymInt)


def as_count(name: str, value: Any) -> int | None:
    """An integer from 0 up, or None."""
    if value is None:
        return None
    count: int = as_number(name, value)
    if not isinstance(count, _INTEGERS):
        raise TypeError(f"{name} is {value!r}; it must be an integer, or None for no limit")
    if count < 0:
        raise ValueError(f"{name} is {count}; it must be at least 0, or None for no limit")
    return count


def check_bound(name: str, value: Any) -> None:
    """A bound that nothing uses may also stay on the device, as `lengths.max()` does."""
    if not isinstance(value, Tensor) or value.ndim != 0 or value.is_floating_point():
        as_count(name, value)


def window_sides(window: Any) -> tuple[int | None, int | None]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be a pair (left, right), or None")
    return as_count("window[0]", window[0]), as_count("window[1]", window[1])


def softcap(value: Any) -> float | None:
    if value is None:
        return None
    cap = as_float("softcap", value)
    if not 0 < cap < math.inf:
        raise ValueError(f"softcap is {cap}; it must be positive and finite, or None for no cap")
    return cap


def dropout_p(value: Any) -> float | None:
    """None for no dropout."""
    p = as_float("dropout_p", value)
    if not 0 <= p <= 1:
        raise ValueError(f"dropout_p is {p}; it must be from 0 to 1")
    return p if p > 0 else None
