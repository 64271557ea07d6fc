"""The arguments of scaled and grouped products, on the way to their ops."""

from typing import Any, cast

import torch
from torch import Tensor

from cute_kernels.runtime.dispatch import autocast


def as_factor(value: Any, a: Tensor) -> Any:
    """A number becomes a tensor by a fill, which needs no sync and can be captured."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        dtype = torch.int32 if isinstance(value, (int, torch.SymInt)) else torch.float32
        if isinstance(value, (int, float)) and not torch.compiler.is_compiling():
            return a.new_full((), value, dtype=dtype)
        # `full` would be traced anew for each value.
        return a.new_ones((), dtype=dtype) * cast(float, value)
    if not isinstance(value, Tensor) and getattr(value, "ndim", None) == 0:  # NumPy's numbers
        return as_factor(value.item(), a)
    return value


def autocast_floats(tensor: Tensor) -> Tensor:
    """Quantized values keep their dtype."""
    return autocast(tensor) if tensor.itemsize > 1 else tensor
