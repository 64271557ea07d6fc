"""`matmul` as `torch.library` ops, for tracers, modes and tensor subclasses."""

import torch
from torch import Tensor

from cute_kernels.gemm import plan


@torch.library.custom_op("cute_kernels::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return plan.run(a, b, None, out_dtype)


@matmul.register_fake
def _(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    shape, dtype = plan.validate(a, b, None, out_dtype)
    return a.new_empty(shape, dtype=dtype)


@torch.library.custom_op("cute_kernels::matmul_into", mutates_args=("result",))
def matmul_into(a: Tensor, b: Tensor, result: Tensor, out_dtype: torch.dtype) -> None:
    plan.run(a, b, result, out_dtype)


@matmul_into.register_fake
def _(a: Tensor, b: Tensor, result: Tensor, out_dtype: torch.dtype) -> None:
    plan.validate(a, b, result, out_dtype)
