"""A config's fields: checks of their values, their form in a file, and an input's mismatch."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NoReturn

import torch

from cute_kernels.runtime.plans import dtype_name

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}


def settle(config: Any, **values: Any) -> None:
    """Gives a frozen config the one spelling of each value, so that equal problems are equal."""
    for name, value in values.items():
        object.__setattr__(config, name, value)


def one_of(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if not any(type(value) is type(option) and value == option for option in allowed):
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")
    return value


def dtype(name: str, value: Any, allowed: Sequence[torch.dtype | None]) -> Any:
    """Also by its name, as a file has it."""
    return one_of(name, _DTYPES.get(value, value) if isinstance(value, str) else value, allowed)


def count(name: str, value: Any, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not 1 <= int(value) <= most:
        bounds = "at least 1" if most == math.inf else f"from 1 to {most}"
        raise ValueError(f"{name} is {value}; it must be {bounds}")
    return int(value)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def check_flags(config: Any) -> None:
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.type is bool and not isinstance(value, bool):
            raise TypeError(f"{field.name} is {value!r}; it must be True or False")


def to_json(config: Any) -> dict[str, Any]:
    """Without the fields at their defaults, so that a new field changes no stored config."""
    values = {field: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {field.name: _json(value) for field, value in values.items() if value != field.default}


def _json(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return list(value) if isinstance(value, tuple) else value


def refuse(config: Any, field: str, found: str, error: type[Exception] = ValueError) -> NoReturn:
    raise error(f"{found}, but the config has {field}={getattr(config, field)!r}")


def match_dtype(config: Any, field: str, name: str, tensor: Any) -> None:
    """A field of None stands for a tensor that is not given."""
    if tensor is None:
        if getattr(config, field) is not None:
            refuse(config, field, f"{name} is not given", TypeError)
    elif not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    elif tensor.dtype != getattr(config, field):
        refuse(config, field, f"{name} is {tensor.dtype}", TypeError)
