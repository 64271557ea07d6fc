"""`grouped_matmul`: one product for each group of rows, of columns or of K.

Whatever the offsets cut, `da = dy @ b.mT` and `db = a.mT @ dy` are grouped products over the same
offsets, whose form again follows from their ranks.
"""

from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.gemm import launch
from cute_kernels.gemm.checks import (
    check_addend_dtype,
    check_factors,
    check_out_dtype,
    check_pair,
    result_dtype,
)
from cute_kernels.gemm.gradients import Input
from cute_kernels.gemm.launch import Product
from cute_kernels.gemm.operands import Arguments
from cute_kernels.gemm.scaled import as_factor, autocast_floats
from cute_kernels.runtime.autograd import is_zero
from cute_kernels.runtime.checks import check_devices, check_operands, check_tensors
from cute_kernels.runtime.dispatch import is_plain, refuse_gradients
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import Op, define_op
from cute_kernels.runtime.plans import Launch, Result, signature

# What the offsets cut, by the ranks of a and b.
FORMS = {(2, 3): "rows", (2, 2): "depth", (3, 2): "columns", (3, 3): ""}
_OTHER_SIDE = {"a": "b", "b": "a", "scale_a": "scale_b", "scale_b": "scale_a"}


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
    others: Any = offs, scale_a, scale_b, bias
    if is_plain(a, b, *[x for x in others if x is not None]):
        return op.run(a, b, *others, out_dtype)

    check_tensors(a=a, b=b)
    others = offs, as_factor(scale_a, a), as_factor(scale_b, a), bias
    if b.itemsize == 1:
        named = zip(op.names, (a, b, *others), strict=False)
        tensors = {name: x for name, x in named if isinstance(x, Tensor)}
        refuse_gradients("grouped_matmul with an 8-bit operand", **tensors)
    return op(autocast_floats(a), autocast_floats(b), *others, out_dtype)


def _check(
    a: Tensor, b: Tensor, offs: Any, scale_a: Any, scale_b: Any, bias: Any, out_dtype: Any
) -> list[Result]:
    dtype = _result_dtype(a, b, out_dtype)
    check_devices(a, offs=offs, bias=bias)
    form = FORMS.get((a.ndim, b.ndim))
    if form is None or a.shape[-1] != b.shape[-2] or (not form and a.shape[0] != b.shape[0]):
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; "
            "they must be (M, K) or (groups, M, K), and (K, N) or (groups, K, N)"
        )
    groups = _count_groups(a, b, offs)
    check_factors(a=a, b=b, scale_a=scale_a, scale_b=scale_b)
    m, n = a.shape[-2], b.shape[-1]
    if bias is not None:
        _check_bias(bias, form, groups, n)
    return [Result((groups, m, n) if a.ndim == b.ndim else (m, n), dtype)]


def _result_dtype(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if a.itemsize > 1 and b.itemsize > 1:
        check_operands(a=a, b=b)
        return result_dtype(a, None, out_dtype)
    check_pair(a, b)
    if out_dtype is None:
        return a.dtype if a.itemsize > 1 else torch.bfloat16
    return check_out_dtype("out_dtype", out_dtype)


def _count_groups(a: Tensor, b: Tensor, offs: Tensor | None) -> int:
    if a.ndim == b.ndim == 3:
        if offs is not None:
            raise ValueError("offs is given, but a and b both have three dimensions; pass None")
        return a.shape[0]
    if offs is None:
        raise ValueError("offs is None, but an operand has two dimensions; pass its groups' ends")
    if offs.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offs is {offs.dtype}; it must be torch.int32 or torch.int64")
    if offs.ndim != 1:
        raise ValueError(f"offs has shape {tuple(offs.shape)}; it must be (groups,)")
    for name, operand in ("a", a), ("b", b):
        if operand.ndim == 3 and operand.shape[0] != offs.shape[0]:
            raise ValueError(
                f"offs has shape {tuple(offs.shape)} and {name} {tuple(operand.shape)}; "
                f"offs must be ({operand.shape[0]},), the end of each group"
            )
    return offs.shape[0]


def _check_bias(bias: Tensor, form: str, groups: int, n: int) -> None:
    if form == "columns":
        raise ValueError("bias is given, but a 3-D a times a 2-D b takes none; pass bias=None")
    check_addend_dtype("bias", bias)
    if not any(tuple(bias.shape) == shape for shape in ((groups, n), (1, n), (n,))):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; it must be {(groups, n)}, {(1, n)} or {(n,)}"
        )


def _constant(a: Tensor, b: Tensor, offs: Tensor | None, *rest: Any) -> list[float] | None:
    return [0] if offs is not None and len(offs) == 0 else None


def _prepare(gpu: Gpu, *values: Any) -> Launch:
    arguments = dict(zip(("out", *op.names), values, strict=True))
    form = FORMS[arguments["a"].ndim, arguments["b"].ndim]
    if not form and arguments["bias"] is not None:
        return launch.after(_with_bias_as_c, Product(gpu), arguments)
    if form == "columns":
        return launch.after(_transposed, Product(gpu, groups="rows"), arguments)
    return launch.prepare(Product(gpu, groups=form), arguments)


def _with_bias_as_c(arguments: Arguments) -> Arguments:
    """Without groups, the kernel's bias is the same for every batch."""
    return arguments | {"c": arguments["bias"].unsqueeze(-2), "beta": 1.0, "bias": None}


def _transposed(arguments: Arguments) -> Arguments:
    return {
        _OTHER_SIDE.get(name, name): x.mT if isinstance(x, Tensor) and x.ndim > 1 else x
        for name, x in arguments.items()
    }


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, offs, _, _, bias, _ = inputs
    ctx.inputs = [None if x is None else Input.of(x) for x in (a, b, bias)]
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offs)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, offs), (like_a, like_b, like_bias) = ctx.saved_tensors, ctx.inputs
    if like_b.dtype.itemsize == 1:  # a graph traced without gradients is being run with them
        raise NotImplementedError("grouped_matmul has no gradient with 8-bit operands")
    if is_zero(dy):
        dy = torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)
    dy, needs = dy.to(like_a.dtype), ctx.needs_input_grad
    da = _gradient(dy, b.mT, offs, like_a) if needs[0] else None
    db = _gradient(a.mT, dy, offs, like_b) if needs[1] else None
    dbias = _bias_gradient(dy, offs, like_bias) if like_bias and needs[5] else None
    return da, db, None, None, None, dbias, None


def _gradient(x: Tensor, y: Tensor, offs: Tensor | None, like: Input) -> Tensor:
    """`x @ y` in the input's dimension order, so that a transposed weight costs no copy."""
    if like.strides[-2] == 1 and like.strides[-1] != 1:
        return op(y.mT, x.mT, offs, None, None, None, None).mT
    return op(x, y, offs, None, None, None, None)


def _bias_gradient(dy: Tensor, offs: Tensor | None, like: Input) -> Tensor:
    """A row of ones times each group's rows."""
    ones = dy.new_ones(dy.shape[-2]).expand(*dy.shape[:-2], 1, -1)
    wide = torch.promote_types(dy.dtype, torch.float32)
    sums = op(ones, dy, offs if dy.ndim == 2 else None, None, None, None, wide)
    return sums.squeeze(1).sum_to_size(like.shape).to(like.dtype)


op: Op = define_op(
    "grouped_matmul",
    "(Tensor a, Tensor b, Tensor? offs, Tensor? scale_a, Tensor? scale_b, Tensor? bias, "
    "ScalarType? out_dtype) -> Tensor",
    key=lambda *arguments: (*[x is not None and signature(x) for x in arguments[:6]], arguments[6]),
    likeness=lambda *arguments: (launch.likeness(*arguments[:6]), arguments[6]),
    check=_check,
    constant=_constant,
    prepare=_prepare,
    reference=lambda *x: reference.grouped_matmul(**dict(zip(op.names, x, strict=True))),
    save=_save,
    backward=_backward,
    no_onnx="multiply group by group",
)
