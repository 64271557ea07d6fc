"""The checks and conversions of arguments that every function shares."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.runtime.dispatch import refuse_gradients
from cute_kernels.runtime.layout import MAX_SIZE

_INTEGERS: tuple[type, ...] = (int, torch.SymInt)
_HALF = (torch.float16, torch.bfloat16)
# A model under test on the CPU is often left in full precision.
DTYPES = {"cuda": _HALF, "meta": _HALF, "cpu": (*_HALF, torch.float32, torch.float64)}
WITH_FP32 = DTYPES | dict.fromkeys(("cuda", "meta"), (*_HALF, torch.float32))


def check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def check_operands(dtypes: dict[str, Any] = DTYPES, /, **operands: Tensor) -> None:
    """All on one supported device, in one of its `dtypes`."""
    pairs = iter(operands.items())
    first_name, first = next(pairs)
    device, dtype = first.device, first.dtype
    for name, tensor in pairs:
        if tensor.device != device:
            raise ValueError(
                f"{first_name} is on {first.device} but {name} is on {tensor.device}; "
                "they must be on the same device"
            )
        if tensor.dtype != dtype:
            raise TypeError(
                f"{first_name} is {first.dtype} but {name} is {tensor.dtype}; "
                "they must have the same dtype"
            )
    supported = dtypes.get("cuda" if first.is_cuda else "cpu" if first.is_cpu else device.type)
    if supported is None:
        raise ValueError(f"{first_name} is on {first.device}; use a CUDA or CPU tensor")
    if dtype not in supported:
        raise TypeError(
            f"{first_name} is {first.dtype}; on {first.device.type} the supported dtypes are "
            + ", ".join(map(str, supported))
        )


def check_devices(beside: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None and tensor.device != beside.device:
            raise ValueError(
                f"{name} is on {tensor.device}; it must be on the inputs' device, {beside.device}"
            )


def check_destination(
    out: Tensor, beside: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> None:
    check_devices(beside, out=out)
    if tuple(out.shape) != tuple(shape):
        raise ValueError(f"out has shape {tuple(out.shape)}; the result has shape {tuple(shape)}")
    if out.dtype != dtype:
        raise TypeError(f"out is {out.dtype}; the result is {dtype}")


def check_size(name: str, tensor: Tensor) -> None:
    if max(tensor.shape, default=0) > MAX_SIZE:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; on a GPU each size must be at most "
            "2^31 - 2^16, so compute it in parts"
        )


def as_float(name: str, value: Any) -> float:
    return value if type(value) is float else torch.sym_float(as_number(name, value))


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
