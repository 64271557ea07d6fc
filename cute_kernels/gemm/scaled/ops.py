"""`scaled_matmul` for tracers, modes and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.scaled import plan
from cute_kernels.gemm.scaled.validation import validate
from cute_kernels.runtime.layout import dense

_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? zero_a, Tensor? zero_b, "
    "Tensor? bias, str activation, bool fast_accum, ScalarType out_dtype"
)
_COUNT = len(plan.INPUTS)


@torch.library.custom_op(
    "cute_kernels::scaled_matmul", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor"
)
def scaled_matmul(*arguments: Any) -> Tensor:
    return plan.run(arguments[:_COUNT], *arguments[_COUNT:])


@scaled_matmul.register_fake
def _(*arguments: Any) -> Tensor:
    shape, dtype = validate(plan.by_name(plan.INPUTS, arguments[:_COUNT]), arguments[-1], None)
    return arguments[0].new_empty_strided(*dense(shape), dtype=dtype)


@torch.library.custom_op(
    "cute_kernels::scaled_matmul_into",
    mutates_args=("result",),
    schema=f"({_ARGUMENTS}, Tensor(a!) result) -> ()",
)
def scaled_matmul_into(*arguments: Any) -> None:
    plan.run(arguments[:_COUNT], *arguments[_COUNT:])


@scaled_matmul_into.register_fake
def _(*arguments: Any) -> None:
    validate(plan.by_name(plan.INPUTS, arguments[:_COUNT]), *arguments[-2:])
