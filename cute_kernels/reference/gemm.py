"""What `matmul` and `linear` compute."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from cute_kernels.reference.fp8 import rounded
from cute_kernels.reference.pointwise import Epilogue, indices_of, pointwise


def _gated(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return function(gate) * up


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "silu": silu,
    "swiglu": partial(_gated, silu),
    "geglu": partial(_gated, gelu),
}


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: Any = 1.0,
    c: Tensor | None = None,
    beta: Any = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: Epilogue | None = None,
) -> Tensor:
    """`activation(alpha * a @ b + beta * c + bias)`, in at least fp32 and rounded once."""
    wide = torch.promote_types(a.dtype, torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        result = a.to(wide) @ b.to(wide) * alpha
        if c is not None:
            # With beta = 0 its values are not read, but it still has a gradient.
            result = result + (c.to(wide) * beta if beta != 0 else c.to(wide).flatten()[:0].sum())
        if bias is not None:
            result = result + bias.to(wide)
        if activation:
            result = ACTIVATIONS[activation](result)
        if epilogue:
            places = places_of(result, result.shape[-2] if a.ndim > 1 else 1)
            result = pointwise(epilogue, result, *places)
    return result.to(out_dtype or a.dtype) if out is None else out.copy_(result)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    epilogue: Epilogue | None = None,
    precision: str | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)`, in at least fp32 and rounded once."""
    a, b = (rounded(x), rounded(weight)) if precision else (x, weight)
    return matmul(a, b.t(), bias=bias, activation=activation, out_dtype=x.dtype, epilogue=epilogue)


def places_of(result: Tensor, height: int) -> list[Tensor]:
    """The rows and the columns of a result whose matrices have `height` rows."""
    row, column = indices_of((height, result.shape[-1]), result.device)
    return [row if result.ndim > 1 else row[0], column]
