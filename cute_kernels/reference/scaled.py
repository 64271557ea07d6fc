"""What `scaled_matmul` computes."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.reference.gemm import matmul
from cute_kernels.reference.quantize import dequantized


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Any,
    scale_b: Any,
    *,
    zero_a: Any = None,
    zero_b: Any = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> Tensor:
    """The product of `scale * (values - zero)`, in fp64, where sums of int8 products are exact."""
    a, b = in_fp64(a, scale_a, zero_a), in_fp64(b, scale_b, zero_b)
    return matmul(a, b, bias=bias, activation=activation, out=out, out_dtype=out_dtype)


def in_fp64(values: Tensor, scale: Any, zero: Any = None) -> Tensor:
    """What an operand stands for."""
    if values.itemsize > 1:
        return values.double()
    scale, zero = (
        x
        if x is None
        else torch.atleast_1d(torch.as_tensor(x, dtype=torch.float64)).to(values.device)
        for x in (scale, zero)
    )
    return dequantized(values, scale, zero).double()
