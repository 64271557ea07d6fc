"""`matmul` and `linear` on DTensors: split by batch, row, column, or the dimension summed over."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.gemm.activation import activate
from cute_kernels.gemm.checks import activated_shape, result_shape
from cute_kernels.gemm.kernels.config import GATES
from cute_kernels.gemm.matmul import fused
from cute_kernels.integrations.distributed.split import (
    Labels,
    Operand,
    Split,
    broadcast_labels,
    reduced,
)
from cute_kernels.runtime.checks import WITH_FP32, check_operands
from cute_kernels.runtime.torch_internals import all_to_all

ROWS, COLUMNS, INNER = "rows", "columns", "the inner dimension"
_HINT = "matmul and linear take Replicate, Partial, or Shard of a dimension that does not broadcast"


def matmul(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    activation: str,
    alpha: float,
    beta: float,
    dtype: torch.dtype,
    strides: None,
) -> Tensor:
    """Takes over the op, whose `strides` only a local gradient has."""
    check_operands(WITH_FP32, a=a, b=b)
    shape = result_shape(a, b, c, bias, "")
    product = _Product.of(shape, a.shape[-1], has_rows=a.ndim > 1, has_columns=b.ndim > 1)
    factors = product.operand("a", a, product.left), product.operand("b", b, product.right)
    split, a, b, c, bias = product.divide(factors, c, bias, activation)
    local = fused(a, b, c, bias, _early(split, activation), alpha, beta, dtype)
    return product.finish(split, local, activation)


def linear(x: Tensor, weight: Tensor, bias: Any, activation: str, narrow: Any = None) -> Tensor:
    """Transposes only this rank's part, since inference mode allows no view of a DTensor weight.

    `narrow` computes that part in another precision.
    """
    transposed = torch.empty((), dtype=x.dtype, device=x.device).expand(weight.shape[::-1])
    shape, dtype = result_shape(x, transposed, None, bias, ""), x.dtype
    product = _Product.of(shape, x.shape[-1], has_rows=x.ndim > 1, has_columns=weight.ndim > 1)
    left = product.operand("x", x, product.left)
    right = product.operand("weight", weight, product.right[-weight.ndim :][::-1])
    split, a, b, c, bias = product.divide((left, right), None, bias, activation)
    if narrow:
        local = narrow(a, b, bias, _early(split, activation))
    else:
        local = fused(a, b.t(), c, bias, _early(split, activation), 1.0, 1.0, dtype)
    return product.finish(split, local, activation)


class _Product(NamedTuple):
    """The labels of the two factors and of their product, and each label's size."""

    left: Labels
    right: Labels
    labels: Labels
    shape: tuple[int, ...]
    sizes: dict[str, int]

    @staticmethod
    def of(shape: tuple[int, ...], inner: int, has_rows: bool, has_columns: bool) -> "_Product":
        rows, columns = (ROWS,) * has_rows, (COLUMNS,) * has_columns
        batch = tuple(f"batch dimension {i}" for i in range(len(shape) - len(rows + columns)))
        labels = batch + rows + columns
        sizes = {**dict(zip(labels, shape, strict=True)), INNER: inner}
        return _Product((*batch, *rows, INNER), (*batch, INNER, *columns), labels, shape, sizes)

    def operand(self, name: str, tensor: Tensor, labels: Labels) -> Operand:
        return Operand(name, tensor, broadcast_labels(tensor.shape, labels, self.sizes))

    def divide(
        self, factors: Sequence[Operand], c: Tensor | None, bias: Tensor | None, activation: str
    ) -> tuple[Split, Any, Any, Any, Any]:
        """The split, and this rank's parts of the factors, `c` and `bias`."""
        named = ("c", c), ("bias", bias)
        addends = {name: self.operand(name, x, self.labels) for name, x in named if x is not None}
        split = Split([*factors, *addends.values()], self.sizes, _HINT)
        if _is_unpaired(split, activation):
            _check_halves(split, activation)
        a, b = (split.local(factor) for factor in factors)
        return split, a, b, _addend(split, addends.get("c")), _addend(split, addends.get("bias"))

    def finish(self, split: Split, local: Tensor, activation: str) -> Tensor:
        """Applies an activation that had to wait for other ranks."""
        late = activation != _early(split, activation)
        if late:
            local = reduced(split.result(local, self.labels, self.shape)).to_local()
            local = _paired(split, local) if _is_unpaired(split, activation) else local
            local = activate(local, activation)
        shape = activated_shape(self.shape, activation)
        return split.result(local, self.labels, shape, is_reduced=late)


def _early(split: Split, activation: str) -> str:
    """The activation, if the kernel may apply it: not to a partial sum, nor to gates alone."""
    return "" if split.axes(INNER) or _is_unpaired(split, activation) else activation


def _is_unpaired(split: Split, activation: str) -> bool:
    return activation in GATES and split.ranks(split.axes(COLUMNS)) > 1


def _addend(split: Split, operand: Operand | None) -> Tensor | None:
    """Of the ranks whose products are summed, the first adds it. Each gets its whole gradient."""
    if operand is None:
        return None
    axes = split.axes(INNER)
    local = split.local(operand, same_gradient=axes)
    return _Zeroed.apply(local) if any(split.coordinate[axis] for axis in axes) else local


class _Zeroed(torch.autograd.Function):
    """Zeros that pass their gradient on. `x - x.detach()` would turn -inf into NaN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _check_halves(split: Split, activation: str) -> None:
    axes, rows = split.axes(COLUMNS), split.sizes[COLUMNS]
    if len(axes) > 1 or rows % (2 * split.ranks(axes)):
        raise ValueError(
            f"the weight's {rows} rows are split among {split.ranks(axes)} ranks on the mesh "
            f"dimensions {axes}; {activation} needs one mesh dimension that divides each half"
        )


def _paired(split: Split, local: Tensor) -> Tensor:
    """The first half of the ranks computed the gates. Each rank gets a piece of both halves.

    Of 2n pieces, rank r holds 2r and 2r + 1, and needs r and n + r.
    """
    (axis,) = split.axes(COLUMNS)
    rank, ranks = split.coordinate[axis], split.mesh.size(axis)
    targets, sources = (2 * rank % ranks, (2 * rank + 1) % ranks), (rank // 2, (ranks + rank) // 2)
    pieces = local.chunk(2, dim=-1)
    outgoing = torch.stack(pieces if targets[0] < targets[1] else pieces[::-1])
    sent, received = ([int(r in peers) for r in range(ranks)] for peers in (targets, sources))
    arrived = all_to_all(outgoing, received, sent, (split.mesh, axis))
    return torch.cat(arrived.unbind(), dim=-1)
