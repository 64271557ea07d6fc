"""What `scaled_matmul` accepts. This also runs on fake tensors, with symbolic sizes."""

from itertools import product

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.config import FACTORS
from cute_kernels.gemm.validation import check_devices, result_shape
from cute_kernels.runtime.checks import check_operands

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def validate(
    inputs: dict[str, Tensor], out_dtype: torch.dtype, out: Tensor | None
) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and dtype. `inputs` holds the tensors that were given, by name."""
    a, b = inputs["a"], inputs["b"]
    check_pair(a, b)
    if a.ndim < 2 or b.ndim < 2:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; "
            "both need at least two dimensions"
        )
    shape = result_shape(a, b, None, inputs.get("bias"), "", out)
    check_factors(inputs)
    if out is None:
        return shape, check_out_dtype("out_dtype", out_dtype)
    if out_dtype not in (torch.bfloat16, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; they must agree")
    return shape, check_out_dtype("out", out.dtype)


def check_pair(a: Tensor, b: Tensor) -> None:
    if a.device.type not in ("cuda", "cpu", "meta"):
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


def check_factors(inputs: dict[str, Tensor]) -> None:
    """The scales and zero points among them."""
    for name in FACTORS:
        if name in inputs:
            factor, operand = inputs[name], inputs[name[-1]]
            if factor.ndim or not factor.is_cpu:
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
    allowed = [(size, 1, (size + BLOCK - 1) // BLOCK) for size in operand]
    fits = (any(own == n for n in sizes) for own, sizes in zip(shape, allowed, strict=True))
    if shape and not (len(shape) == len(operand) and all(fits)):
        matrices = sorted(set(product(*([int(n) for n in sizes] for sizes in allowed[-2:]))))
        shapes = ", ".join(str((*operand[:-2], *matrix)) for matrix in matrices)
        batches = f", where a batch size may also be 1 or its blocks of {BLOCK}"
        raise ValueError(
            f"{name} has shape {shape} and {name[-1]} has shape {operand}; {name} must be 0-d or "
            f"have one of the shapes {shapes}{batches if len(operand) > 2 else ''}"
        )
