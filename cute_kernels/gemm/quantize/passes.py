"""Small passes over 8-bit values that a scaled product may need first. No size is 0."""

from collections.abc import Callable

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.quantize.config import MAX_GROUP, thread_group_size
from cute_kernels.gemm.kernels.config import SUM_BYTES, DequantizeKernel, RowSumsKernel
from cute_kernels.reference.quantize import dequantized
from cute_kernels.runtime import compiler
from cute_kernels.runtime.plans import PLANS, dtype_name, gpu_for, remember


def row_sums(x: Tensor) -> Tensor:
    """int32 (..., 1), from int8 of rank 2 or 4 whose rows are contiguous and start aligned."""
    kernel = _load(RowSumsKernel(), x.device)
    if kernel is None:
        return x.sum(-1, keepdim=True, dtype=torch.int32)
    sums = x.new_empty((*x.shape[:-1], 1), dtype=torch.int32)
    group_threads = min(thread_group_size(-(-x.shape[-1] // SUM_BYTES)), MAX_GROUP)
    kernel(_batched(x), _batched(sums), group_threads)
    return sums


def dequantize(
    values: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`scale * (values - zero)` in fp16 or bf16, column-major if `values` is.

    All have rank 2, or all 4, at any strides. The factors are fp32 and follow the scale rule.
    """
    if values.stride(-2) < values.stride(-1):
        scale, zero = (None if x is None else x.mT for x in (scale, zero))
        return dequantize(values.mT, scale, zero, dtype).mT
    names = dtype_name(values.dtype), dtype_name(dtype)
    kernel = _load(DequantizeKernel(*names, scale is not None, zero is not None), values.device)
    out = values.new_empty(values.shape, dtype=dtype)
    if kernel is None:
        return out.copy_(dequantized(values, scale, zero))
    factors = (None if x is None else _batched(x.detach().resolve_neg()) for x in (scale, zero))
    kernel(_batched(values.resolve_neg().view(torch.uint8)), *factors, _batched(out))
    return out


def _batched(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x[None, None]


def _load(
    config: RowSumsKernel | DequantizeKernel, device: torch.device
) -> Callable[..., None] | None:
    if kernel := PLANS.get((config, device)):
        return kernel
    gpu = gpu_for(device)
    return remember((config, device), compiler.load(config, gpu.target)) if gpu else None
