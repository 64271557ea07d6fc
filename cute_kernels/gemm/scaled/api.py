"""The public quantized product."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.scaled import ops, plan
from cute_kernels.gemm.scaled.arguments import as_factor, autocast_floats
from cute_kernels.gemm.scaled.validation import check_out_dtype
from cute_kernels.gemm.validation import ACTIVATIONS, check_activation
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import is_observed, is_plain, refuse_gradients


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | float | None,
    scale_b: Tensor | float | None,
    *,
    zero_a: Tensor | int | None = None,
    zero_b: Tensor | int | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> Tensor:
    """`activation(a @ b + bias)`, where each operand stands for `scale * (values - zero)`.

    Args:
        a, b: (..., M, K) and (..., K, N), with batches that broadcast: fp8 x fp8, int8 x int8, or
            fp16 or bf16 x int8 or fp8. Two 8-bit operands are copied unless contiguous along K.
        scale_a, scale_b: a number, a 0-d tensor, or a tensor of its operand's rank, each of whose
            sizes is 1, the operand's, or that in blocks of 128, rounded up. None stands for 1,
            and is the only scale of a 16-bit `a`.
        zero_a, zero_b: of int8 operands, shaped by the same rule. Integers in int8 x int8.
        bias, activation: as in `matmul`.
        out: where to write the result: any view of its shape. Its dtype is then the result's.
        out_dtype: bf16, fp16 or fp32.
        fast_accum: leave the sums of fp8 x fp8 in the tensor cores, whose error grows with K.
    """
    activation = "" if activation is None else check_activation(activation, ACTIVATIONS)
    options = activation, bool(fast_accum), out_dtype
    factors = scale_a, scale_b, zero_a, zero_b
    if is_plain(a, b, *[x for x in (*factors, bias, out) if x is not None]):  # type: ignore[arg-type]
        return plan.run((a, b, *factors, bias), *options, out)

    check_tensors(a=a, b=b)
    check_out_dtype("out_dtype", out_dtype)
    if out is None:  # like torch's, a call with out= is not autocast
        a = autocast_floats(a)
    inputs: tuple[Any, ...] = a, b, *[as_factor(x, a) for x in factors], bias
    tensors = plan.by_name((*plan.INPUTS, "out"), (*inputs, out))
    check_tensors(**tensors)
    refuse_gradients("scaled_matmul", **tensors)
    if not is_observed(tuple(tensors.values())):
        return plan.run(inputs, *options, out)
    if out is None:
        return ops.scaled_matmul(*inputs, *options)
    ops.scaled_matmul_into(*inputs, *options, out)
    return out
