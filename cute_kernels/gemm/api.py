"""The public GEMM function."""

import torch
from torch import Tensor

from cute_kernels.gemm import ops, plan
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast, is_observed, is_plain, refuse_gradients


def matmul(
    a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`a @ b` with `torch.matmul`'s shapes and broadcasting, summed in fp32.

    Args:
        a, b: fp16 or bf16, at any strides. CPU tensors run `reference.matmul`, and may also be
            fp32 or fp64.
        out: where to write the result: any view of its shape, even one that overlaps an input.
        out_dtype: the inputs' dtype or `torch.float32`. By default `out`'s, else the inputs'.
    """
    if is_plain(a, b) if out is None else is_plain(a, b, out):
        return plan.run(a, b, out, out_dtype)
    check_tensors(a=a, b=b)
    if out is None:
        return _matmul(autocast(a), autocast(b), out_dtype)
    return _matmul_into(a, b, out, out_dtype)  # like torch's, a call with out= is not autocast


def _matmul(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    refuse_gradients("matmul", a=a, b=b)
    if is_observed((a, b)):
        return ops.matmul(a, b, plan.result_dtype(a, None, out_dtype))
    return plan.run(a, b, None, out_dtype)


def _matmul_into(a: Tensor, b: Tensor, out: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    check_tensors(out=out)
    refuse_gradients("matmul with out=", a=a, b=b, out=out)
    if is_observed((a, b, out)):
        ops.matmul_into(a, b, out, plan.result_dtype(a, out, out_dtype))
        return out
    return plan.run(a, b, out, out_dtype)
