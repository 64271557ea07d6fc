"""`matmul` for autograd, tracers, modes and tensor subclasses. `linear` is the same op."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.gemm import gradients, plan
from cute_kernels.gemm.pointwise.ops import activate, activate_backward
from cute_kernels.gemm.validation import validate
from cute_kernels.runtime.autograd import differentiable, is_zero
from cute_kernels.runtime.dispatch import SUBCLASS_RULES, exports_onnx, subclass_rule
from cute_kernels.runtime.layout import dense

# A Scalar, unlike a float, may be symbolic, as one read from a tensor is.
_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? c, Tensor? bias, str activation, Scalar alpha, Scalar beta, "
    "ScalarType out_dtype"
)
_FROM_OUTPUT = ("", "relu")  # activations whose derivative does not need their input


def fused(
    a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, activation: str, *rest: Any
) -> Tensor:
    """One kernel, unless the backward will need the activation's input."""
    if SUBCLASS_RULES and (rule := subclass_rule("matmul", a, b, c, bias)):
        return rule(a, b, c, bias, activation, *rest)
    if exports_onnx():
        return _for_onnx(a, b, c, bias, activation, *rest)
    if activation not in _FROM_OUTPUT and torch.is_grad_enabled():
        if any(x is not None and x.requires_grad for x in (a, b, c, bias)):
            return activate(matmul(a, b, c, bias, "", *rest, None), activation)
    return matmul(a, b, c, bias, activation, *rest, None)


def _for_onnx(*inputs: Any) -> Tensor:
    a, b, c, bias, activation, alpha, beta, dtype = inputs
    validate(a, b, c, bias, activation, dtype, None)
    epilogue = {"c": c, "bias": bias, "activation": activation, "alpha": alpha, "beta": beta}
    return reference.matmul(a, b, **epilogue, out_dtype=dtype)


def _run(*inputs: Any) -> Tensor:
    a, b, c, bias, activation, alpha, beta, dtype, strides = inputs
    strides = None if strides is None else tuple(strides)
    return plan.run(a, b, c, bias, activation, float(alpha), float(beta), dtype, None, strides)


def _fake(*inputs: Any) -> Tensor:
    a, b, c, bias, activation, _, _, out_dtype, strides = inputs
    shape, dtype = validate(a, b, c, bias, activation, out_dtype, None)
    return a.new_empty_strided(shape, strides or dense(shape).strides, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, c, bias, ctx.activation, ctx.alpha, ctx.beta, ctx.out_dtype, _ = inputs
    ctx.inputs = [None if x is None else gradients.Input.of(x) for x in (a, b, c, bias)]
    if ctx.activation in _FROM_OUTPUT:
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
        before = matmul(a, b, *rest, "", ctx.alpha, ctx.beta, ctx.out_dtype, None)
        dout = activate_backward(before, dout, ctx.activation)
    needs = ctx.needs_input_grad
    results = gradients.compute(matmul, dout, a, b, ctx.inputs, needs, ctx.alpha, ctx.beta)
    return *results, None, None, None, None, None


matmul = differentiable(
    "matmul",
    f"({_ARGUMENTS}, SymInt[]? strides) -> Tensor",
    run=_run,
    fake=_fake,
    save=_save,
    backward=_backward,
)


@torch.library.custom_op(
    "cute_kernels::matmul_into",
    mutates_args=("result",),
    schema=f"({_ARGUMENTS}, Tensor(a!) result) -> ()",
)
def matmul_into(*inputs: Any) -> None:
    a, b, c, bias, activation, alpha, beta, out_dtype, result = inputs
    plan.run(a, b, c, bias, activation, float(alpha), float(beta), out_dtype, result)


@matmul_into.register_fake
def _(*inputs: Any) -> None:
    a, b, c, bias, activation, _, _, out_dtype, result = inputs
    validate(a, b, c, bias, activation, out_dtype, result)
