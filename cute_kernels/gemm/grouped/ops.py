"""`grouped_matmul` for autograd, tracers, modes and tensor subclasses.

Whatever the offsets cut, `da = dy @ b.mT` and `db = a.mT @ dy` are grouped products over the same
offsets, whose form again follows from their ranks.
"""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.gradients import Input
from cute_kernels.gemm.grouped import plan
from cute_kernels.gemm.grouped.validation import validate
from cute_kernels.gemm.scaled.plan import by_name
from cute_kernels.runtime.autograd import differentiable, is_zero
from cute_kernels.runtime.layout import dense


def _fake(*arguments: Any) -> Tensor:
    shape, dtype = validate(by_name(plan.INPUTS, arguments[:-1]), arguments[-1])
    return arguments[0].new_empty_strided(*dense(shape), dtype=dtype)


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
        return grouped_matmul(y.mT, x.mT, offs, None, None, None, None).mT
    return grouped_matmul(x, y, offs, None, None, None, None)


def _bias_gradient(dy: Tensor, offs: Tensor | None, like: Input) -> Tensor:
    """A row of ones times each group's rows."""
    ones = dy.new_ones(dy.shape[-2]).expand(*dy.shape[:-2], 1, -1)
    wide = torch.promote_types(dy.dtype, torch.float32)
    sums = grouped_matmul(ones, dy, offs if dy.ndim == 2 else None, None, None, None, wide)
    return sums.squeeze(1).sum_to_size(like.shape).to(like.dtype)


grouped_matmul = differentiable(
    "grouped_matmul",
    "(Tensor a, Tensor b, Tensor? offs, Tensor? scale_a, Tensor? scale_b, Tensor? bias, "
    "ScalarType? out_dtype) -> Tensor",
    run=lambda *arguments: plan.run(arguments[:-1], arguments[-1]),
    fake=_fake,
    save=_save,
    backward=_backward,
)
