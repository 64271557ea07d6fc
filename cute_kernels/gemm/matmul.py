"""`matmul`, and the op behind it and `linear`."""

from collections.abc import Hashable
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.gemm import epilogue as functions
from cute_kernels.gemm import gradients, launch
from cute_kernels.gemm.activation import activate, activate_backward
from cute_kernels.gemm.checks import (
    ACTIVATIONS,
    check_activation,
    result_dtype,
    result_shape,
)
from cute_kernels.reference.pointwise import Epilogue
from cute_kernels.runtime.autograd import is_zero
from cute_kernels.runtime.checks import WITH_FP32, as_float, check_operands, check_tensors
from cute_kernels.runtime.dispatch import autocast, is_plain, subclass_rule
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, signature

FROM_OUTPUT = ("", "relu")  # activations whose derivative does not need their input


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
    epilogue: Epilogue | None = None,
) -> Tensor:
    """`activation(alpha * a @ b + beta * c + bias)` in one kernel, summed in fp32. Differentiable.

    Args:
        a, b: fp16, bf16 or fp32, at any strides, with `torch.matmul`'s shapes and broadcasting.
            fp32 follows `torch.get_float32_matmul_precision()`. CPU tensors run
            `reference.matmul`, and may also be fp64.
        bias: a vector along the result's last dimension, in fp16, bf16 or fp32.
        activation: "relu", "gelu", "gelu_tanh" or "silu".
        alpha, beta: Python or NumPy numbers, or 0-d CPU tensors.
        c: broadcasts to the result; fp16, bf16 or fp32. With `beta=0` it is not read.
        out: where to write the result: any view of its shape, even `c` or one that overlaps an
            input. Such a call has no gradient.
        out_dtype: the inputs' dtype or `torch.float32`. By default `out`'s, else the inputs'.
        epilogue: `epilogue(value, row, column)` replaces each fp32 element, after `activation`. It
            is pointwise PyTorch, and may index tensors that it captures. Those have gradients.
    """
    activation = "" if activation is None else check_activation(activation, ACTIVATIONS)
    if type(alpha) is not float:
        alpha = as_float("alpha", alpha)
    if type(beta) is not float:
        beta = as_float("beta", beta)
    others = () if c is None and bias is None else [x for x in (c, bias) if x is not None]
    if epilogue is None and out is None and is_plain(a, b, *others):
        return op.run(a, b, c, bias, activation, alpha, beta, out_dtype)
    if epilogue is None and out is not None and is_plain(a, b, out, *others):
        dtype = (
            out.dtype if out.dtype is a.dtype and not out_dtype else result_dtype(a, out, out_dtype)
        )
        c = c if beta else None  # which is not read then, and so may overlap `out`
        return op.run_into(out, a, b, c, bias, activation, alpha, beta, dtype)

    check_tensors(a=a, b=b)
    if out is not None:  # like torch's, such a call is not autocast
        check_tensors(out=out)
    else:
        a, b = autocast(a), autocast(b)
        if out_dtype != torch.float32:  # an fp32 sum keeps its precision
            c, bias = autocast(c), autocast(bias)
    arguments = a, b, c, bias, activation, alpha, beta, result_dtype(a, out, out_dtype)
    if epilogue is not None:
        return functions.product(arguments, out, epilogue)
    return fused(*arguments) if out is None else op.into(out, *arguments)


def fused(a: Tensor, b: Tensor, c: Any, bias: Any, activation: str, *rest: Any) -> Tensor:
    """One kernel, unless the backward will need the activation's input."""
    if activation not in FROM_OUTPUT and torch.is_grad_enabled():
        trains = any(getattr(x, "requires_grad", False) for x in (a, b, c, bias))
        if trains and not subclass_rule("matmul", a, b, c, bias):
            return activate(op(a, b, c, bias, "", *rest, None), activation)
    return op(a, b, c, bias, activation, *rest, None)


# The op. Its last arguments are `out_dtype`, and the result's `strides` if it is not contiguous.


def _key(
    a: Tensor,
    b: Tensor,
    c: Any,
    bias: Any,
    activation: str,
    alpha: float,
    beta: float,
    out_dtype: Any,
    strides: Any = None,
) -> Hashable:
    return (
        signature(a),
        signature(b),
        c is not None and (signature(c), beta == 0),
        bias is not None and signature(bias),
        activation,
        alpha == 1,
        out_dtype,
        strides and tuple(strides),
    )


def _likeness(
    a: Tensor, b: Tensor, c: Any, bias: Any, activation: str, alpha: float, beta: float, *rest: Any
) -> Hashable:
    result = rest[0], len(rest) > 1 and rest[1] and tuple(rest[1])
    return launch.likeness(a, b, c, bias), activation, alpha == 1, beta == 0, result


def _check(
    a: Tensor,
    b: Tensor,
    c: Any,
    bias: Any,
    activation: str,
    alpha: Any,
    beta: Any,
    out_dtype: Any,
    strides: Any = None,
) -> list[Result]:
    check_operands(WITH_FP32, a=a, b=b)
    shape, dtype = result_shape(a, b, c, bias, activation), result_dtype(a, None, out_dtype)
    return [Result(shape, dtype, tuple(strides) if strides else None)]


def _prepare(gpu: Gpu, *values: Any) -> Launch:
    arguments = dict(zip(("out", *op.names), values, strict=False))
    return launch.prepare(launch.Product(gpu, arguments["activation"]), arguments)


def _reference(*arguments: Any) -> Tensor:
    a, b, c, bias, activation, alpha, beta, out_dtype = arguments[:8]
    epilogue = {"c": c, "bias": bias, "activation": activation, "alpha": alpha, "beta": beta}
    return reference.matmul(a, b, **epilogue, out_dtype=out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, c, bias, ctx.activation, ctx.alpha, ctx.beta, ctx.out_dtype, _ = inputs
    ctx.inputs = [None if x is None else gradients.Input.of(x) for x in (a, b, c, bias)]
    if ctx.activation in FROM_OUTPUT:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        kept = a if needs_b else None, b if needs_a else None, output if ctx.activation else None
        ctx.save_for_backward(*kept)
    else:
        ctx.save_for_backward(a, b, c, bias)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *rest = ctx.saved_tensors
    if is_zero(dout):
        dout = torch.zeros(dout.shape, dtype=dout.dtype, device=dout.device)
    if ctx.activation == "relu":
        dout = activate_backward(*rest, dout, "relu")
    elif ctx.activation:  # a graph traced without gradients is being run with them
        before = op(a, b, *rest, "", ctx.alpha, ctx.beta, ctx.out_dtype, None)
        dout = activate_backward(before, dout, ctx.activation)
    needs = ctx.needs_input_grad
    results = gradients.compute(op, dout, a, b, ctx.inputs, needs, ctx.alpha, ctx.beta)
    return *results, None, None, None, None, None


# A Scalar, unlike a float, may be symbolic, as one read from a tensor is.
_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? c, Tensor? bias, str activation, Scalar alpha, Scalar beta, "
    "ScalarType out_dtype"
)
op = define_op(
    "matmul",
    f"({_ARGUMENTS}, SymInt[]? strides) -> Tensor",
    into=f"({_ARGUMENTS}, Tensor(a!) result) -> ()",
    in_place="c",
    key=_key,
    likeness=_likeness,
    out_likeness=launch.rows_likeness,
    check=_check,
    prepare=_prepare,
    reference=_reference,
    save=_save,
    backward=_backward,
)
