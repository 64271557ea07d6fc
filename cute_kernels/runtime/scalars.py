"""Numbers as callers pass them."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.runtime.dispatch import refuse_gradients


def as_float(name: str, value: Any) -> float:
    return torch.sym_float(as_number(name, value))


def as_number(name: str, value: Any) -> Any:
    """A Python or NumPy number or a 0-d CPU tensor. Under a tracer the result may be symbolic."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return value
    if isinstance(value, Tensor):
        if value.ndim != 0 or value.device.type != "cpu":
            raise TypeError(
                f"{name} is a tensor of shape {tuple(value.shape)} on {value.device}; "
                "it must be a number or a 0-d CPU tensor"
            )
        refuse_gradients("that argument", **{name: value})
    elif getattr(value, "ndim", None) != 0:  # as NumPy's numbers have it
        raise TypeError(f"{name} is {value!r}; it must be a number or a 0-d CPU tensor")
    return value.item()
