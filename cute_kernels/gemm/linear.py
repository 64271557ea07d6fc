"""`linear`. Whatever observes it sees `matmul`'s op.

It is a model's most frequent call. So otherwise it has a plan and a backward of its own, which make
no view that autograd would have to record.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm import epilogue as functions
from cute_kernels.gemm import launch, linear_backward
from cute_kernels.gemm.activation import activate, activate_backward
from cute_kernels.gemm.checks import (
    LINEAR_ACTIVATIONS,
    check_activation,
    check_linear,
    check_precision,
    linear_shape,
)
from cute_kernels.gemm.fp8.linear import fp8_linear
from cute_kernels.gemm.int4.linear import int4_linear
from cute_kernels.gemm.int4.weight import Int4Weight
from cute_kernels.gemm.matmul import FROM_OUTPUT, fused, op
from cute_kernels.reference.pointwise import Epilogue
from cute_kernels.runtime.autograd import is_zero
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast, is_observed, refuse_tangents, subclass_rule
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import eager_function
from cute_kernels.runtime.plans import Launch, Planned, Result, is_shared, shared, signature
from cute_kernels.runtime.torch_internals import is_any_autocast_enabled, is_forward_ad_active


def linear(
    x: Tensor,
    weight: Tensor | Int4Weight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    epilogue: Epilogue | None = None,
    precision: str | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)` in one kernel, summed in fp32. Differentiable.

    Args:
        x, weight: (..., in_features) and (out_features, in_features), as `matmul` takes them.
            The weight may also be an `Int4Weight`, which gets no gradient.
        bias: (out_features,), in fp16, bf16 or fp32.
        activation: one of `matmul`'s, "swiglu" or "geglu". With these two the first half of the
            weight's rows is the gate, and the result is half as wide.
        epilogue: as `matmul` has it. An `Int4Weight` takes none.
        precision: "fp8" runs the product and those of both gradients in e4m3, from 16-bit tensors.
            It takes no `epilogue`.
    """
    activation = "" if activation is None else check_activation(activation, LINEAR_ACTIVATIONS)
    if precision is not None:
        return _in_fp8(x, weight, bias, activation, epilogue, precision)
    if isinstance(weight, Int4Weight):
        if epilogue is not None:
            raise TypeError("weight is an Int4Weight; with an epilogue it must be a tensor")
        return int4_linear(x, weight, bias, activation)
    if is_any_autocast_enabled():
        x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if epilogue is None and not (is_observed(tensors) or is_forward_ad_active()):
        trains = x.requires_grad or weight.requires_grad or tensors[-1].requires_grad
        if not (trains and torch.is_grad_enabled()):
            return _planned.run(x, weight, bias, activation)
        if _is_usual(x, weight, bias):
            if activation in FROM_OUTPUT:
                return _planned.eager.apply(x, weight, bias, activation)
            check_linear(x, weight, activation)
            return activate(_planned.eager.apply(x, weight, bias, ""), activation)

    check_tensors(x=x, weight=weight)
    refuse_tangents("linear", x=x, weight=weight)
    check_linear(x, weight, activation)
    if epilogue is not None:
        arguments = x, weight.t(), None, bias, activation, 1.0, 1.0, x.dtype
        return functions.product(arguments, None, epilogue)
    if rule := subclass_rule("linear", x, weight, bias):
        return rule(x, weight, bias, activation)
    return fused(x, weight.t(), None, bias, activation, 1.0, 1.0, x.dtype)


def _in_fp8(x: Tensor, weight: Any, bias: Any, activation: str, *options: Any) -> Tensor:
    epilogue, precision = options
    check_precision(precision)
    if epilogue is not None or isinstance(weight, Int4Weight):
        given = "weight is an Int4Weight" if epilogue is None else "an epilogue is given"
        raise TypeError(f"precision is {precision!r}, but {given}; pass precision=None")
    check_tensors(x=x, weight=weight, **({} if bias is None else {"bias": bias}))
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    check_linear(x, weight, activation)
    if rule := subclass_rule("linear", x, weight, bias):
        return rule(x, weight, bias, activation, fp8_linear)
    return fp8_linear(x, weight, bias, activation)


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether each gradient is contiguous, and nothing is broadcast but along the rows."""
    if weight.ndim != 2 or not (x.is_contiguous() and weight.is_contiguous()):
        return False
    return bias is None or bias.shape == weight.shape[:1]


def _key(x: Tensor, weight: Tensor, bias: Any, activation: str) -> Hashable:
    return signature(x), signature(weight), bias is not None and signature(bias), activation


def _check(x: Tensor, weight: Tensor, bias: Any, activation: str) -> list[Result]:
    check_linear(x, weight, activation)
    return [Result(linear_shape(x, weight.shape, bias, activation), x.dtype)]


def _prepare(
    gpu: Gpu, out: Tensor, x: Tensor, weight: Tensor, bias: Any, activation: str
) -> Launch:
    arguments = {"out": out, "a": x, "b": weight.t(), "bias": bias}
    product = launch.prepare(launch.Product(gpu, activation), arguments)

    def transposing(out: Tensor, x: Tensor, weight: Tensor, bias: Any, activation: str) -> None:
        product(out, x, weight.t(), bias)

    return shared(transposing, when=is_shared(product))


def _reference(x: Tensor, weight: Tensor, bias: Any, activation: str) -> Tensor:
    return op.reference(x, weight.t(), None, bias, activation, 1, 1, None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    (x, weight, bias, activation), needs = inputs, ctx.needs_input_grad
    ctx.save_for_backward(
        x if needs[1] else None, weight if needs[0] else None, output if activation else None
    )
    ctx.bias_dtype = bias.dtype if needs[2] else None


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, output), bias_dtype = ctx.saved_tensors, ctx.bias_dtype
    if is_zero(dy):
        dy = torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)
    if output is not None:
        dy = activate_backward(output, dy, "relu")
    tensors = dy, dy if x is None else x, dy if weight is None else weight
    is_seen = torch.is_grad_enabled() or is_observed(tensors) or is_forward_ad_active()
    is_usual = weight is not None and dy.numel() and weight.numel()
    if is_usual and not is_seen and (bias_dtype is None or bias_dtype is dy.dtype):
        return *linear_backward.planned.run(dy, x, weight, bias_dtype), None
    return *linear_backward.by_matmul(dy, x, weight, bias_dtype), None


_planned = Planned(
    ["x", "weight", "bias", "activation"],
    _check,
    _prepare,
    _reference,
    launch.linear_likeness,
    _key,
)
_planned.eager = eager_function("linear", _planned, _save, _backward)
