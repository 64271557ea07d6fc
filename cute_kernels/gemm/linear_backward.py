"""The gradients of a layer with a contiguous input and weight, and a whole bias.

They have one plan, since for a small layer the host is the limit. Where nothing saved `x` or the
weight, None stands for it, and the other one's gradient is not wanted.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from cute_kernels.gemm import gradients
from cute_kernels.gemm.gradients import Input, as_rows, with_aligned_rows
from cute_kernels.gemm.launch import Product
from cute_kernels.gemm.matmul import op as matmul
from cute_kernels.gemm.steps import Repeated
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, dense
from cute_kernels.runtime.plans import Launch, Planned, Result, signature


def by_matmul(dy: Tensor, x: Any, weight: Any, bias_dtype: Any) -> tuple[Tensor | None, ...]:
    """The same products through the op, for what observes or differentiates them."""
    outputs, inputs = dy.shape[-1], next((y.shape[-1] for y in (x, weight) if y is not None), 0)
    like_x = Input(*dense((*dy.shape[:-1], inputs)), dy.dtype)
    like_weight = Input(*dense((outputs, inputs)).transposed, dy.dtype)
    likes = like_x, like_weight, None, Input((outputs,), (1,), bias_dtype)
    needs = weight is not None, x is not None, False, bias_dtype is not None
    turned = None if weight is None else weight.t()
    dx, dweight, _, dbias = gradients.compute(matmul, dy, x, turned, likes, needs, 1.0, 1.0)
    return dx, None if dweight is None else dweight.t(), dbias


def _key(dy: Tensor, x: Any, weight: Any, bias_dtype: Any) -> Hashable:
    saved = x is not None and signature(x), weight is not None and signature(weight)
    return signature(dy), saved, bias_dtype


def _check(dy: Tensor, x: Any, weight: Any, bias_dtype: Any) -> list[Result | None]:
    """There is a weight. Nothing is empty, and a bias has the dtype of the rest."""
    return [
        Result((*dy.shape[:-1], weight.shape[1]), dy.dtype),
        None if x is None else Result(weight.shape, dy.dtype),
        bias_dtype and Result(weight.shape[:1], dy.dtype),
    ]


def _prepare(gpu: Gpu, dx: Tensor, dweight: Any, dbias: Any, dy: Tensor, *rest: Any) -> Launch:
    for_x, for_weight, for_bias = (Repeated(Product(gpu)) for _ in range(3))
    inputs, count = dx.shape[-1], dx.numel() // dx.shape[-1]
    pads = dy.shape[-1] * dy.itemsize % ALIGNMENT and not (dweight is None and dbias is None)

    def launch(dx: Tensor, dweight: Any, dbias: Any, dy: Tensor, x: Any, *rest: Any) -> None:
        rows = as_rows(with_aligned_rows(dy) if pads else dy)
        if dbias is not None:
            for_bias(dbias, dy.new_ones(count), rows)
        for_x(dx.view(count, inputs), rows, rest[0])
        if dweight is not None:  # as the transpose, which takes the kernels that `by_matmul` does
            for_weight(dweight.t(), x.as_strided((inputs, count), (1, inputs)), rows)

    return launch


planned = Planned(
    ["dy", "x", "weight", "bias_dtype"], _check, _prepare, by_matmul, key=_key, returns_one=False
)
