"""What the products accept. This also runs on fake tensors, with symbolic sizes."""

from itertools import product, zip_longest
from math import prod
from operator import contains
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.config import FACTORS, GATES
from cute_kernels.runtime.checks import WITH_FP32, check_devices, check_operands

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
LINEAR_ACTIVATIONS = (*ACTIVATIONS, *GATES)
_ADDEND_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def result_shape(
    a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, activation: str
) -> tuple[int, ...]:
    shape = product_shape(tuple(a.shape), tuple(b.shape))
    if c is not None or bias is not None:
        _check_addends(a, c, bias, shape)
    return activated_shape(shape, activation)


def linear_shape(
    x: Tensor, weight_shape: tuple[int, ...], bias: Tensor | None, activation: str
) -> tuple[int, ...]:
    """After `check_linear`."""
    shape = tuple(x.shape)[:-1] + tuple(weight_shape)[:-1]
    if bias is not None:
        _check_addends(x, None, bias, shape)
    return activated_shape(shape, activation)


def _check_addends(
    a: Tensor, c: Tensor | None, bias: Tensor | None, shape: tuple[int, ...]
) -> None:
    check_devices(a, c=c, bias=bias)
    if c is not None:
        _check_addend("c", c, shape)
    if bias is not None:
        _check_addend("bias", bias, shape)
        if bias.ndim > 1 and prod(bias.shape[:-1]) != 1:
            raise ValueError(
                f"bias has shape {tuple(bias.shape)}; it must be a vector. "
                "matmul adds any other shape as c"
            )


def check_activation(activation: str | None, allowed: tuple[str, ...]) -> str:
    """Its name, which is empty for None."""
    if activation is None or activation in allowed:
        return activation or ""
    hint = ". Only linear has gated activations" if activation in LINEAR_ACTIVATIONS else ""
    raise ValueError(f"activation is {activation!r}; it must be None or one of {allowed}{hint}")


def check_precision(precision: str | None) -> str | None:
    if precision not in (None, "fp8"):
        raise ValueError(f"precision is {precision!r}; it must be None or 'fp8'")
    return precision


def check_linear(x: Tensor, weight: Tensor, activation: str) -> None:
    """What `matmul` would find, under the names that `linear` gives its arguments."""
    check_operands(WITH_FP32, x=x, weight=weight)
    weight_shape = weight.shape
    if x.ndim == 0 or len(weight_shape) not in (1, 2) or x.shape[-1] != weight_shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight_shape)}; "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    check_gate(activation, weight_shape)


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
    if len(b) <= 2:
        return a[:-1] + columns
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
    sizes = zip(tuple(tensor.shape)[::-1], shape[::-1], strict=False)
    if tensor.ndim > len(shape) or [own for own, size in sizes if own != 1 and own != size]:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; it must broadcast to the product's, {shape}"
        )


# Quantized operands.


def check_pair(a: Tensor, b: Tensor) -> None:
    if not (a.is_cuda or a.is_cpu or a.is_meta):
        raise ValueError(f"a is on {a.device}; use a CUDA or CPU tensor")
    check_devices(a, b=b)
    if b.dtype in (*_FP8, torch.int8) and a.is_floating_point() and a.itemsize > 1:
        check_operands(a=a)
    elif not (a.dtype == b.dtype == torch.int8 or (a.dtype in _FP8 and b.dtype in _FP8)):
        raise TypeError(
            f"a is {a.dtype} and b is {b.dtype}; the pairs that take scales are fp8 x fp8, "
            "int8 x int8, and fp16 or bf16 x int8 or fp8, where fp8 is float8_e4m3fn or float8_e5m2"
        )


def check_out_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in _OUT_DTYPES:
        raise TypeError(f"{name} is {dtype!r}; it must be one of {_OUT_DTYPES}")
    return dtype


def check_factors(**inputs: Any) -> None:
    """Takes `a`, `b`, and any of their scales and zero points."""
    for name in FACTORS:
        if (factor := inputs.get(name)) is not None:
            operand = inputs[name[-1]]
            if factor.device != operand.device and (factor.ndim or not factor.is_cpu):
                check_devices(operand, **{name: factor})
            _check_dtype(name, factor, operand, inputs["a"].dtype == torch.int8)
            _check_shape(name, tuple(factor.shape), tuple(operand.shape))


def _check_dtype(name: str, factor: Tensor, operand: Tensor, integer_sums: bool) -> None:
    is_zero = name.startswith("zero")
    if operand.itemsize > 1 or (is_zero and operand.dtype != torch.int8):
        kinds = "an int8 operand has a zero point" if is_zero else "an 8-bit operand has a scale"
        raise TypeError(
            f"{name} is given, but {name[-1]} is {operand.dtype}; only {kinds}. Pass {name}=None"
        )
    if factor.is_complex() or factor.dtype == torch.bool:
        raise TypeError(f"{name} is {factor.dtype}; it must have a floating or an integer dtype")
    if is_zero and integer_sums and factor.is_floating_point():
        raise TypeError(
            f"{name} is {factor.dtype}; int8 x int8 sums in integers, "
            "so it must have an integer dtype"
        )


def _check_shape(name: str, shape: tuple[int, ...], operand: tuple[int, ...]) -> None:
    if not shape:
        return
    allowed = [(size, 1, (size + BLOCK - 1) // BLOCK) for size in operand]
    if len(shape) != len(operand) or not all(map(contains, allowed, shape)):
        matrices = sorted(set(product(*([int(n) for n in sizes] for sizes in allowed[-2:]))))
        shapes = ", ".join(str((*operand[:-2], *matrix)) for matrix in matrices)
        batches = f", where a batch size may also be 1 or its blocks of {BLOCK}"
        raise ValueError(
            f"{name} has shape {shape} and {name[-1]} has shape {operand}; {name} must be 0-d or "
            f"have one of the shapes {shapes}{batches if len(operand) > 2 else ''}"
        )
