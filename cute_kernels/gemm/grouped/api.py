"""The public grouped product."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.grouped import ops, plan
from cute_kernels.gemm.scaled.arguments import as_factor, autocast_floats
from cute_kernels.gemm.scaled.plan import by_name
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import is_plain, refuse_gradients, refuse_tangents


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    *,
    scale_a: Tensor | float | None = None,
    scale_b: Tensor | float | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A product for each of G groups, in one kernel. Differentiable with 16-bit operands.

        (M, K) @ (G, K, N) -> (M, N)         `offs` cuts M; rows past the last end are 0
        (M, K) @ (K, N) -> (G, M, N)         `offs` cuts K
        (G, M, K) @ (K, N) -> (M, N)         `offs` cuts N; columns past the last end are 0
        (G, M, K) @ (G, K, N) -> (G, M, N)   `offs` is None

    Args:
        a, b: fp16 or bf16, or a pair that `scaled_matmul` takes, at any strides.
        offs: (G,) int32 or int64 on the operands' device: where each group ends. Groups may have
            any size, 0 included.
        scale_a, scale_b: of 8-bit operands, by `scaled_matmul`'s rule.
        bias: (G, N), (1, N) or (N,), in fp16, bf16 or fp32. The form that cuts N takes none.
        out_dtype: by default `a`'s, or bf16 if that has 8 bits. It may be fp32, and with an 8-bit
            operand also fp16 or bf16.
    """
    inputs: tuple[Any, ...] = a, b, offs, scale_a, scale_b, bias
    if is_plain(a, b, *[x for x in inputs[2:] if x is not None]):
        return plan.run(inputs, out_dtype)

    check_tensors(a=a, b=b)
    scales = as_factor(scale_a, a), as_factor(scale_b, a)
    tensors = by_name(plan.INPUTS, (a, b, offs, *scales, bias))
    check_tensors(**tensors)
    if b.itemsize == 1:
        refuse_gradients("grouped_matmul with an 8-bit operand", **tensors)
    refuse_tangents("grouped_matmul", **tensors)
    a, b = autocast_floats(a), autocast_floats(b)
    return ops.grouped_matmul(a, b, offs, *scales, bias, out_dtype)
