"""`scaled_matmul`: products of 8-bit operands with scales and zero points."""

from typing import Any, cast

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.gemm import frozen, launch
from cute_kernels.gemm.activation import activate
from cute_kernels.gemm.checks import (
    ACTIVATIONS,
    check_activation,
    check_factors,
    check_out_dtype,
    check_pair,
    result_shape,
)
from cute_kernels.gemm.kernels.config import FACTORS
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast, is_plain, refuse_gradients
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, signature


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

    A 16-bit `a` has a gradient, and so has `bias`.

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
    if out is None:
        check_out_dtype("out_dtype", out_dtype)
    else:
        check_tensors(out=out)
        if out_dtype not in (torch.bfloat16, out.dtype):
            raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; they must agree")
        out_dtype = check_out_dtype("out", out.dtype)
    factors: Any = scale_a, scale_b, zero_a, zero_b
    rest = bias, activation, bool(fast_accum), out_dtype
    if is_plain(a, b, *[x for x in (*factors, bias, out) if x is not None]):
        return (
            op.run(a, b, *factors, *rest)
            if out is None
            else op.run_into(out, a, b, *factors, *rest)
        )

    check_tensors(a=a, b=b)
    factors = [as_factor(x, a) for x in factors]
    if out is not None:
        return op.into(out, a, b, *factors, *rest)  # like torch's, such a call is not autocast
    _refuse_quantized(a, b, *factors)
    if activation and frozen.are_wanted(a, bias):
        return activate(op(autocast_floats(a), b, *factors, bias, "", *rest[2:]), activation)
    return op(autocast_floats(a), b, *factors, *rest)


def _refuse_quantized(a: Tensor, *others: Any) -> None:
    named = zip(("a", "b", *FACTORS), (a.itemsize == 1 and a, *others), strict=True)
    tensors = {name: x for name, x in named if isinstance(x, Tensor)}
    refuse_gradients("scaled_matmul in its 8-bit operands and their factors", **tensors)


def as_factor(value: Any, a: Tensor) -> Any:
    """A number becomes a tensor by a fill, which needs no sync and can be captured."""
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        dtype = torch.int32 if isinstance(value, (int, torch.SymInt)) else torch.float32
        if isinstance(value, (int, float)) and not torch.compiler.is_compiling():
            return a.new_full((), value, dtype=dtype)
        # `full` would be traced anew for each value.
        return a.new_ones((), dtype=dtype) * cast(float, value)
    if not isinstance(value, Tensor) and getattr(value, "ndim", None) == 0:  # NumPy's numbers
        return as_factor(value.item(), a)
    return value


def autocast_floats(tensor: Tensor) -> Tensor:
    """Quantized values keep their dtype."""
    return autocast(tensor) if tensor.itemsize > 1 else tensor


def _check(a: Tensor, b: Tensor, *arguments: Any) -> list[Result]:
    *factors, bias, _, _, out_dtype = arguments
    check_pair(a, b)
    if a.ndim < 2 or b.ndim < 2:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; "
            "both need at least two dimensions"
        )
    shape = result_shape(a, b, None, bias, "")
    check_factors(a=a, b=b, **dict(zip(FACTORS, factors, strict=True)))
    return [Result(shape, check_out_dtype("out_dtype", out_dtype))]


def _prepare(gpu: Gpu, *values: Any) -> Launch:
    arguments = dict(zip(("out", *op.names), values, strict=True))
    return launch.prepare(
        launch.Product(gpu, arguments["activation"], arguments["fast_accum"]), arguments
    )


def _reference(*arguments: Any) -> Tensor:
    return reference.scaled_matmul(**dict(zip(op.names, arguments, strict=True)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, *tensors, ctx.activation, ctx.fast_accum, _ = inputs
    ctx.save_for_backward(a if ctx.activation else None, *tensors)
    ctx.shape, ctx.dtype = a.shape, a.dtype


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient of `a` is the same kind of product, with `b` and its factors transposed."""
    saved, needs, da = ctx.saved_tensors, ctx.needs_input_grad, None
    if any(needs[1:6]) or (needs[0] and ctx.dtype.itemsize == 1):
        raise NotImplementedError("scaled_matmul has gradients only for a 16-bit a and for bias")
    dy = frozen.before(dy, ctx.activation, lambda: op(*saved, "", ctx.fast_accum, dy.dtype))
    if needs[0]:
        b, _, scale, _, zero = (x if x is None or x.ndim == 0 else x.mT for x in saved[1:6])
        da = op(dy.to(ctx.dtype), b, None, scale, None, zero, None, "", False, ctx.dtype)
        da = da.sum_to_size(ctx.shape)
    return da, *[None] * 5, frozen.of_bias(dy, saved[6]) if needs[6] else None, *[None] * 3


_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? scale_a, Tensor? scale_b, Tensor? zero_a, Tensor? zero_b, "
    "Tensor? bias, str activation, bool fast_accum, ScalarType out_dtype"
)
op = define_op(
    "scaled_matmul",
    f"({_ARGUMENTS}) -> Tensor",
    into=f"({_ARGUMENTS}, Tensor(a!) result) -> ()",
    key=lambda *arguments: (
        *[x is not None and signature(x) for x in arguments[:7]],
        arguments[7:],
    ),
    likeness=lambda *arguments: (launch.likeness(*arguments[:7]), arguments[7:]),
    out_likeness=launch.rows_likeness,
    check=_check,
    prepare=_prepare,
    reference=_reference,
    save=_save,
    backward=_backward,
    no_onnx="export the model before it is quantized",
)
