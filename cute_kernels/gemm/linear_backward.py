"""The gradients of a layer that trains, under one plan: for a small one, the host is the limit.

The products are those of `gradients.of_linear`, and so are the kernels.
"""

from typing import Any

from torch import Tensor

from cute_kernels.gemm.gradients import as_rows, of_linear, with_aligned_rows
from cute_kernels.gemm.launch import Product
from cute_kernels.gemm.matmul import op as matmul
from cute_kernels.gemm.steps import Repeated
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT
from cute_kernels.runtime.plans import Launch, Planned, Result, signature


def _check(dy: Tensor, x: Tensor, weight: Tensor, has_bias: bool) -> list[Result | None]:
    """`x` and the weight are contiguous, and nothing is empty."""
    dx, dweight, dbias = (Result(y, dy.dtype) for y in (x.shape, weight.shape, weight.shape[:1]))
    return [dx, dweight, dbias if has_bias else None]


def _prepare(gpu: Gpu, *like: Any) -> Launch:
    for_x, for_weight, for_bias = (Repeated(Product(gpu)) for _ in range(3))
    (outputs, inputs), itemsize = like[1].shape, like[1].itemsize
    count, is_odd = like[0].numel() // inputs, outputs * itemsize % ALIGNMENT != 0

    def launch(dx: Tensor, dweight: Tensor, dbias: Any, dy: Tensor, x: Tensor, *rest: Any) -> None:
        rows = as_rows(with_aligned_rows(dy) if is_odd else dy)
        if dbias is not None:
            for_bias(dbias, dy.new_ones(count), rows)
        for_x(dx.view(count, inputs), rows, rest[0])
        for_weight(dweight.t(), x.as_strided((inputs, count), (1, inputs)), rows)

    return launch


linear_gradients = Planned(
    ["dy", "x", "weight", "has_bias"],
    _check,
    _prepare,
    lambda dy, x, weight, bias: of_linear(matmul.run, dy, x, weight, (True, True, bias), dy.dtype),
    key=lambda dy, x, weight, has_bias: (signature(dy), signature(x), signature(weight), has_bias),
    returns_one=False,
)
