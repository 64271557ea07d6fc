"""The gradients of `y = alpha * a @ b + beta * c + bias`, each as one more product.

    da = alpha * dy @ b.T      db = alpha * a.T @ dy      dbias = ones @ dy

What an input was broadcast over joins K, so the kernel sums it in fp32. Only views and the
differentiable op are used here, so a tracer can follow and a second derivative exists.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.runtime.dispatch import is_observed
from cute_kernels.runtime.layout import ALIGNMENT, padded, strides_like

Matmul = Callable[..., Tensor]  # `matmul`'s op
Sizes = tuple[int, ...]


class Input(NamedTuple):
    """What a gradient must match. The tensor itself may be freed."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Input":
        return Input(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def unsqueezed(self, *, row: bool) -> "Input":
        """A vector as a matrix of one row or one column."""
        shape = (1, *self.shape) if row else (*self.shape, 1)
        return Input(shape, self.strides * 2, self.dtype)


def compute(
    matmul: Matmul,
    dy: Tensor,
    a: Any,
    b: Any,
    inputs: Sequence[Any],
    needs: Sequence[bool],
    alpha: float,
    beta: float,
) -> tuple[Tensor | None, ...]:
    """For a, b, c and bias. `a` is read only for b's gradient, and `b` only for a's."""
    like_a, like_b, like_c, like_bias = inputs
    da = db = dc = dbias = None
    narrow = dy if dy.dtype == like_a.dtype else dy.to(like_a.dtype)
    if sum(needs[:4]) > 1:
        narrow = with_aligned_rows(narrow)
    if needs[2]:
        dc = of_addend(matmul, dy, narrow, like_c, beta)
    if needs[3]:
        dbias = of_addend(matmul, dy, narrow, like_bias, 1.0)

    a_vector, b_vector = len(like_a.shape) == 1, len(like_b.shape) == 1
    narrow = narrow.unsqueeze(-1) if b_vector else narrow
    narrow = narrow.unsqueeze(-2) if a_vector else narrow
    if needs[0]:
        like = like_a.unsqueezed(row=True) if a_vector else like_a
        da = _contract(matmul, narrow.mT, b.unsqueeze(0) if b_vector else b.mT, like, alpha)
        da = _shaped(da, like_a)
    if needs[1]:
        like = like_b.unsqueezed(row=False) if b_vector else like_b
        db = _contract(matmul, a.unsqueeze(0) if a_vector else a, narrow, like, alpha)
        db = _shaped(db, like_b)
    return da, db, dc, dbias


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.ndim > 1 else x.unsqueeze(0)


def _sum_of_rows(matmul: Matmul, rows: Tensor, wanted: torch.dtype, scale: float) -> Tensor:
    dtype = wanted if wanted == rows.dtype else torch.promote_types(rows.dtype, torch.float32)
    return matmul(rows.new_ones(rows.shape[0]), rows, None, None, "", scale, 1.0, dtype, None)


def with_aligned_rows(dy: Tensor) -> Tensor:
    """Pads odd rows once, where each product would. A symbolic width is not asked, nor guarded."""
    width = dy.shape[-1] if dy.ndim > 1 else 0
    if isinstance(width, int) and width * dy.itemsize % ALIGNMENT and dy.is_contiguous():
        return dy.new_empty_strided(*padded(tuple(dy.shape), dy.itemsize)).copy_(dy)
    return dy


def _contract(matmul: Matmul, x: Tensor, y: Tensor, like: Input, alpha: float) -> Tensor:
    """`alpha * x.mT @ y`, summed over the batches that `like` lacks, in its dimension order."""
    # Under a tracer sizes may be symbolic, and then cannot be keys.
    arrange = _arrange.__wrapped__ if is_observed((x, y)) else _arrange
    summed, strides = arrange(x.shape[:-2], y.shape[:-2], like.shape, like.strides)
    if summed:
        x, y = _fold(x, summed), _fold(y, summed)
    return matmul(x.mT, y, None, None, "", alpha, 1.0, like.dtype, strides)


@lru_cache(maxsize=1024)
def _arrange(x_batch: Sizes, y_batch: Sizes, shape: Sizes, strides: Sizes) -> tuple[Sizes, Sizes]:
    """The dimensions to sum over, counted from the end, and the strides of what remains."""
    rank = max(len(x_batch), len(y_batch)) + 2
    shape, strides = _widened(shape, rank), _widened(strides, rank)
    batches = zip(
        range(-rank, -2), _widened(x_batch, rank - 2), _widened(y_batch, rank - 2), strict=True
    )
    summed = tuple(d for d, m, n in batches if shape[d] == 1 and m * n != 1)
    kept = [d for d in range(-rank, 0) if d not in summed]
    # `strides_like` keeps the last dimension innermost, so it is given one more.
    sizes, steps = [*(shape[d] for d in kept), 1], [*(strides[d] for d in kept), 1]
    return summed, strides_like(sizes, steps)[:-1]


def _fold(x: Tensor, batches: Sizes) -> Tensor:
    """Makes these batch dimensions part of the rows: a view if strides allow, or else a copy."""
    first = -2 - len(batches)
    if batches[0] != first:
        x = x.movedim(batches, tuple(range(first, -2)))
    return x.flatten(first, -2)


def of_addend(matmul: Matmul, dy: Tensor, narrow: Tensor, like: Input, scale: float) -> Tensor:
    """`scale * dy`, summed to an addend's shape. `narrow` is `dy` in the kernel's input dtype."""
    shape = _widened(like.shape, dy.ndim)
    summed = [d for d in range(dy.ndim) if shape[d] == 1 and dy.shape[d] != 1]
    if summed:
        front = narrow.movedim(summed, list(range(len(summed)))).flatten(0, len(summed) - 1)
        rows = front.flatten(1) if front.ndim > 1 else front
        dy = _sum_of_rows(matmul, rows, like.dtype, scale)
    elif not (isinstance(scale, (int, float)) and scale == 1):
        dy = dy.to(torch.promote_types(dy.dtype, like.dtype)) * scale
    return _shaped(dy, like).to(like.dtype)


def _widened(sizes: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(sizes)) + tuple(sizes)


def _shaped(gradient: Tensor, like: Input) -> Tensor:
    return gradient if gradient.shape == like.shape else gradient.reshape(like.shape)
