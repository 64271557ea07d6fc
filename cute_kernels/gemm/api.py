"""The public GEMM functions."""

from typing import SupportsFloat

import torch
from torch import Tensor

from cute_kernels.gemm import ops, plan
from cute_kernels.gemm.int4.api import int4_linear
from cute_kernels.gemm.int4.weight import Int4Weight
from cute_kernels.gemm.validation import (
    ACTIVATIONS,
    LINEAR_ACTIVATIONS,
    check_activation,
    check_linear,
    result_dtype,
)
from cute_kernels.runtime.checks import as_float, check_tensors
from cute_kernels.runtime.dispatch import (
    SUBCLASS_RULES,
    autocast,
    is_observed,
    is_plain,
    refuse_gradients,
    refuse_tangents,
    subclass_rule,
)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    alpha: SupportsFloat = 1.0,
    c: Tensor | None = None,
    beta: SupportsFloat = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(alpha * a @ b + beta * c + bias)` in one kernel, summed in fp32. Differentiable.

    Args:
        a, b: fp16 or bf16, at any strides, with `torch.matmul`'s shapes and broadcasting. CPU
            tensors run `reference.matmul`, and may also be fp32 or fp64.
        bias: a vector along the result's last dimension, in fp16, bf16 or fp32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        alpha, beta: Python or NumPy numbers, or 0-d CPU tensors.
        c: broadcasts to the result; fp16, bf16 or fp32. With `beta=0` it is not read.
        out: where to write the result: any view of its shape, even `c` or one that overlaps an
            input. Such a call has no gradient.
        out_dtype: the inputs' dtype or `torch.float32`. By default `out`'s, else the inputs'.
    """
    activation = "" if activation is None else check_activation(activation, ACTIVATIONS)
    if type(alpha) is not float:
        alpha = as_float("alpha", alpha)
    if type(beta) is not float:
        beta = as_float("beta", beta)
    if c is None and bias is None:
        plain = is_plain(a, b) if out is None else is_plain(a, b, out)
    else:
        plain = is_plain(a, b, *[x for x in (c, bias, out) if x is not None])
    if plain:
        return plan.run(a, b, c, bias, activation, alpha, beta, out_dtype, out)

    tensors = {"a": a, "b": b, **_given(c=c, bias=bias, out=out)}
    check_tensors(**tensors)
    if out is None:
        refuse_tangents("matmul", **tensors)
        a, b = autocast(a), autocast(b)
        if out_dtype != torch.float32:  # an fp32 sum keeps its precision
            c, bias = _autocast(c), _autocast(bias)
        return ops.fused(a, b, c, bias, activation, alpha, beta, result_dtype(a, None, out_dtype))

    # Like torch's, a call with out= is not autocast.
    refuse_gradients("matmul with out=", **tensors)
    if not is_observed(tuple(tensors.values())):
        return plan.run(a, b, c, bias, activation, alpha, beta, out_dtype, out)
    ops.matmul_into(a, b, c, bias, activation, alpha, beta, result_dtype(a, out, out_dtype), out)
    return out


def linear(
    x: Tensor,
    weight: Tensor | Int4Weight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)` in one kernel, summed in fp32. Differentiable.

    Args:
        x, weight: (..., in_features) and (out_features, in_features), as `matmul` takes them.
            The weight may also be an `Int4Weight`; such a call has no gradient.
        bias: (out_features,), in fp16, bf16 or fp32.
        activation: one of `matmul`'s, "swiglu" or "geglu". With these two the first half of the
            weight's rows is the gate, and the result is half as wide.
    """
    activation = "" if activation is None else check_activation(activation, LINEAR_ACTIVATIONS)
    if isinstance(weight, Int4Weight):
        return int4_linear(x, weight, bias, activation)
    if is_plain(x, weight) if bias is None else is_plain(x, weight, bias):
        return plan.run_linear(x, weight, bias, activation)

    tensors = {"x": x, "weight": weight, **_given(bias=bias)}
    check_tensors(**tensors)
    refuse_tangents("linear", **tensors)
    x, weight = autocast(x), autocast(weight)
    check_linear(x, weight, activation)
    if SUBCLASS_RULES and (rule := subclass_rule("linear", x, weight, bias)):
        return rule(x, weight, _autocast(bias), activation)
    return ops.fused(x, weight.t(), None, _autocast(bias), activation, 1.0, 1.0, x.dtype)


def _given(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _autocast(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else autocast(tensor)
