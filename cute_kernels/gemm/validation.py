"""What `matmul` and `linear` accept. This also runs on fake tensors, with symbolic sizes."""

from itertools import zip_longest
from math import prod

import torch
from torch import Tensor

from cute_kernels.gemm.kernels.config import GATES
from cute_kernels.runtime.checks import check_operands
from cute_kernels.runtime.layout import Layout

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
LINEAR_ACTIVATIONS = (*ACTIVATIONS, *GATES)
_ADDEND_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def validate(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    activation: str,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and dtype."""
    check_operands(a=a, b=b)
    return result_shape(a, b, c, bias, activation, out), result_dtype(a, out, out_dtype)


def result_shape(
    a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, activation: str, out: Tensor | None
) -> tuple[int, ...]:
    shape = product_shape(tuple(a.shape), tuple(b.shape))
    check_devices(a, c=c, bias=bias, out=out)
    if c is not None:
        _check_addend("c", c, shape)
    if bias is not None:
        _check_addend("bias", bias, shape)
        if prod(bias.shape[:-1]) != 1:
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}; it must be a vector. "
                "matmul adds any other shape as c"
            )
    shape = activated_shape(shape, activation)
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; the result has shape {shape}")
    return shape


def check_devices(a: Tensor, **others: Tensor | None) -> None:
    for name, tensor in others.items():
        if tensor is not None and tensor.device != a.device:
            raise ValueError(
                f"{name} is on {tensor.device}; it must be on the inputs' device, {a.device}"
            )


def check_writable(out: Layout) -> None:
    if out.overlaps_itself():
        raise ValueError(
            f"out, of shape {out.shape} and strides {out.strides}, has elements that share memory; "
            "pass a tensor that is not expanded or unfolded"
        )


def check_activation(activation: str | None, allowed: tuple[str, ...]) -> str:
    """Its name, which is empty for None."""
    if activation is None or activation in allowed:
        return activation or ""
    hint = ". Only linear has gated activations" if activation in LINEAR_ACTIVATIONS else ""
    raise ValueError(f"activation is {activation!r}; it must be None or one of {allowed}{hint}")


def check_linear(x: Tensor, weight: Tensor, activation: str) -> None:
    """What `validate` would find, under the names that `linear` gives its arguments."""
    check_operands(x=x, weight=weight)
    if x.ndim == 0 or weight.ndim not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}; "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    check_gate(activation, weight.shape)


def check_gate(activation: str, weight_shape: tuple[int, ...]) -> None:
    if activation in GATES and (len(weight_shape) != 2 or weight_shape[0] % 2):
        raise ValueError(
            f"weight has shape {tuple(weight_shape)}; {activation} needs an even number of rows, "
            "of which the first half is the gate"
        )


def activated_shape(shape: tuple[int, ...], activation: str) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // 2) if activation in GATES else shape


def result_dtype(a: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    if out is not None and out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; they must agree")
    name, dtype = ("out_dtype", out_dtype) if out is None else ("out", out.dtype)
    if dtype not in (None, a.dtype, torch.float32):
        raise TypeError(f"{name} is {dtype!r}; it must be the inputs' {a.dtype} or torch.float32")
    return a.dtype if dtype is None else dtype


def product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise ValueError(f"a has shape {a} and b {b}; both need at least one dimension")
    depth, columns = (b[0], ()) if len(b) == 1 else (b[-2], b[-1:])
    if a[-1] != depth:
        raise ValueError(
            f"a has shape {a} and b {b}; the inner sizes {a[-1]} and {depth} must be equal"
        )
    batch: tuple[int, ...] = ()
    for x, y in zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1):
        if x != 1 and y != 1 and x != y:
            raise ValueError(
                f"a has shape {a} and b {b}; the batch sizes {x} and {y} must be equal or 1"
            )
        batch = (y if x == 1 else x, *batch)
    return (*batch, *a[-2:-1], *columns)


def check_addend_dtype(name: str, tensor: Tensor) -> None:
    supported = (*_ADDEND_DTYPES, torch.float64) if tensor.is_cpu else _ADDEND_DTYPES
    if tensor.dtype not in supported:
        raise TypeError(
            f"{name} is {tensor.dtype}; on {tensor.device.type} the supported dtypes are "
            + ", ".join(map(str, supported))
        )


def _check_addend(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    check_addend_dtype(name, tensor)
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(own != 1 and own != size for own, size in sizes):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; it must broadcast to the product's, {shape}"
        )
