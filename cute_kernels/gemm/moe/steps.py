"""A mixture of experts, launch by launch. `kernels.moe.config` has the terms.

Only the device knows how many rows each expert has, so nothing here waits for it.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import BLOCK, ceil_div, round_up
from cute_kernels.gemm.fp8.codes import E4M3, Codes, by_blocks, transposed_squares
from cute_kernels.gemm.kernels.config import GATES
from cute_kernels.gemm.kernels.moe.config import (
    MOST_SORTERS,
    CombineKernel,
    GateKernel,
    SortKernel,
    SpreadKernel,
)
from cute_kernels.gemm.launch import Product
from cute_kernels.gemm.quantize import quantize
from cute_kernels.gemm.steps import kernel, multiply
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT
from cute_kernels.runtime.plans import dtype_name
from cute_kernels.runtime.staging import has_aligned_rows

PAIRS_FOR_A_SORTER = 1024
WIDEST_GATHERED = 4096


class Experts(NamedTuple):
    """One of their two layers."""

    weight: Tensor
    shape: tuple[int, int, int]  # experts, outputs, inputs
    bias: Tensor | None = None
    scale: Tensor | None = None  # of an e4m3 weight
    group_size: int = 0  # with one, the weight is int4 words

    @property
    def is_wide(self) -> bool:
        return self.scale is None and not self.group_size

    @property
    def T(self) -> "Experts":
        return Experts(self.weight.mT, (self.shape[0], self.shape[2], self.shape[1]))

    def narrowed(self, gpu: Gpu) -> "Experts":
        """In e4m3, and contiguous along the inputs where that takes no other pass."""
        if self.weight.stride(2) != 1 and has_aligned_rows(self.weight.mT):
            weight, scale = transposed_squares(gpu, self.weight.mT)
        else:
            weight, scale, _ = quantize(self.weight, E4M3, block=(BLOCK, BLOCK))
        return self._replace(weight=weight, scale=scale)


def _rows(like: Tensor, count: int, width: int) -> Tensor:
    """With an aligned pitch."""
    pitch = round_up(width, ALIGNMENT // like.itemsize)
    rows = like.new_empty(count, pitch)
    return rows if pitch == width else rows[:, :width]


def _with_contiguous_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 and not x.is_neg() else x.new_empty(x.shape).copy_(x)


def _piece(*matrices: Tensor) -> int:
    """The most bytes that are whole and aligned in all rows."""
    sizes = [n * x.itemsize for x in matrices for n in (x.stride(0), x.shape[1])]
    return math.gcd(ALIGNMENT, *sizes, *[x.data_ptr() for x in matrices])


def _elements(*matrices: Tensor) -> int:
    return 8 if _piece(*matrices) == ALIGNMENT else 1


@dataclass(frozen=True)
class Routing:
    gpu: Gpu
    ends: Tensor  # of each expert's rows
    order: Tensor
    tokens: Tensor
    slots: Tensor  # (tokens, top)

    @staticmethod
    def of(gpu: Gpu, ids: Tensor, experts: int) -> "Routing":
        pairs, config = ids.numel(), SortKernel(dtype_name(ids.dtype), 1024)
        if experts > config.experts:
            config = SortKernel(config.dtype, 1 << (experts - 1).bit_length())
        ctas = min(ceil_div(pairs, PAIRS_FOR_A_SORTER), MOST_SORTERS)
        sizes = [experts, pairs, pairs, pairs, ctas * (experts + 1)]
        *found, counts = ids.new_empty(sum(sizes), dtype=torch.int32).split(sizes)
        flat, top = ids.resolve_neg().reshape(-1), ids.shape[1]
        kernel(gpu, config)(flat, top, tuple(found), counts.view(ctas, -1))
        return Routing(gpu, found[0], found[1], found[2], found[3].view(ids.shape))

    def spread(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        rows = _rows(x, len(self.order), x.shape[1]) if rows is None else rows
        x = _with_contiguous_rows(x)
        spread = kernel(self.gpu, SpreadKernel(_piece(x, rows)))
        spread(x.view(torch.uint8), self.slots, rows.view(torch.uint8))
        return rows

    def combine(self, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
        kind = "" if weights is None else dtype_name(weights.dtype)
        config = CombineKernel(dtype_name(rows.dtype), kind, _elements(rows, out))
        kernel(self.gpu, config)(rows, self.slots, weights, out)

    def gate(self, pre: Tensor, inner: Tensor, activation: tuple[str, bool], gradient: Any) -> None:
        piece = _elements(pre, inner, *(gradient or ())[:1])
        config = GateKernel(dtype_name(pre.dtype), *activation, piece, gradient is not None)
        kernel(self.gpu, config)(pre, inner, self.ends, gradient)

    def multiply(
        self, out: Tensor, given: Any, experts: Experts, kind: Any = None, **others: Any
    ) -> Tensor:
        """`given @ weight.T + bias`. With an e4m3 weight, that is codes and their scales."""
        if experts.scale is not None:
            given, others["scale_a"], others["scale_b"] = given[0], given[1], experts.scale.mT
        usual = Product(self.gpu, groups="rows", group_size=experts.group_size, leaves_rest=True)
        weight = experts.weight if experts.group_size else experts.weight.mT
        multiply(
            usual._replace(**kind or {}),
            out,
            given,
            weight,
            offs=self.ends,
            bias=experts.bias,
            **others,
        )
        return out

    def sum_products(self, out: Tensor, left: Any, right: Any) -> None:
        """Each expert's `left @ right.T`, of tensors or `Codes`, whose columns are the slots.

        An `out` with contiguous columns costs no more.
        """
        if out.stride(2) != 1:
            out, left, right = out.mT, right, left
        right, scales = right.mT, {}
        if isinstance(left, Codes):
            (left, scales["scale_a"]), (right, scales["scale_b"]) = left, right
        multiply(Product(self.gpu, groups="depth"), out, left, right, offs=self.ends, **scales)

    def both_ways(self, rows: Tensor, wanted: tuple[bool, bool], in_fp8: bool) -> list[Any]:
        """A gradient and its transpose, as the products take them."""
        return by_blocks(self.gpu, rows, wanted, self.ends[-1:]) if in_fp8 else [rows, rows.T]

    def transposed(self, rows: Tensor, in_fp8: bool) -> Any:
        """A layer's input, for its weight's gradient."""
        return transposed_squares(self.gpu, rows, self.ends[-1:]) if in_fp8 else rows.T


def _quantized(x: Tensor) -> Codes:
    return Codes(*quantize(x, E4M3, block=(1, BLOCK))[:2])


def forward(
    routing: Routing,
    inputs: tuple[Tensor, Tensor],
    layers: tuple[Experts, Experts],
    activation: tuple[str, bool],
    results: tuple[Tensor, Tensor | None],
) -> None:
    """From `x` and the pairs' weights to the output, and the pre-activation if that is wanted."""
    (x, weights), (up, down), (out, pre), pairs = inputs, layers, results, len(routing.order)
    inner = _rows(x, pairs, down.shape[2])
    _first_layer(routing, x, up, activation, (inner, pre))
    given = inner if down.scale is None else _quantized(inner)
    outputs = routing.multiply(_rows(x, pairs, x.shape[1]), given, down)
    routing.combine(outputs, weights.resolve_neg(), out)


def _first_layer(
    routing: Routing,
    x: Tensor,
    up: Experts,
    activation: tuple[str, bool],
    results: tuple[Tensor, Any],
) -> None:
    """Where it can, the product gathers the tokens and applies the gate itself."""
    (inner, pre), others = results, dict[str, Any]()
    given: Any = x
    if up.scale is not None:
        given = [*map(routing.spread, _quantized(x))]
    elif up.is_wide and routing.gpu.arch == 90 and _is_gathered(x, len(inner), up):
        others["rows"] = routing.tokens
    else:
        given = routing.spread(x)
    kind = {"leaves_rest": pre is None}
    is_usual = (
        up.is_wide and activation[0] in GATES and not activation[1] and up.weight.stride(2) == 1
    )
    can_keep = routing.gpu.arch == 90 and inner.shape[1] % 8 == 0  # others would spill
    if is_usual and (pre is None or can_keep):
        others |= {} if pre is None else dict(zip(("gate", "up"), pre.chunk(2, 1), strict=True))
        routing.multiply(
            inner,
            given,
            up,
            kind | {"activation": activation[0], "keeps": pre is not None},
            **others,
        )
    else:
        pre = _rows(x, len(inner), up.shape[1]) if pre is None else pre
        routing.gate(routing.multiply(pre, given, up, kind, **others), inner, activation, None)


def _is_gathered(x: Tensor, pairs: int, up: Experts) -> bool:
    """Each tile of columns gathers anew, so for a wide expert one copy ahead costs less."""
    is_plain = (
        x.stride(1) == 1 and _piece(x) == ALIGNMENT and x.stride(0) < 2**30 and not x.is_neg()
    )
    return is_plain and up.shape[1] <= WIDEST_GATHERED


def backward(
    routing: Routing,
    saved: tuple[Tensor, Tensor, Tensor, Tensor],
    layers: tuple[Experts, Experts],
    activation: tuple[str, bool],
    results: list[Any],
    in_fp8: bool,
) -> None:
    """`saved` is dy, `x`, the weights and the pre-activation. An unwanted gradient is None."""
    (dy, x, weights, pre), (up, down) = saved, layers
    dx, dw_up, dw_down, dweights, dbias_up, dbias_down = results

    def turned(layer: Experts) -> Experts:
        return layer.T.narrowed(routing.gpu) if in_fp8 else layer.T

    rows, pairs, weights = routing.spread(dy), len(routing.order), weights.float().flatten()
    inner, dpre = _rows(x, pairs, down.shape[2]), _rows(x, pairs, pre.shape[1])
    by_row, by_column = routing.both_ways(rows, (True, dw_down is not None), in_fp8)
    routing.multiply(inner, by_row, turned(down))
    dots = torch.zeros_like(weights)
    routing.gate(pre, inner, activation, (dpre, routing.order, weights.resolve_neg(), dots))
    if dweights is not None:
        dweights.copy_(dots.view(dweights.shape))
    if dw_down is not None:
        routing.sum_products(dw_down, by_column, routing.transposed(inner, in_fp8))
    if dbias_down is not None:
        order = routing.order.clamp(0, pairs - 1)  # a dry run has sorted nothing
        routing.sum_products(dbias_down[:, None], weights[None, order].to(x.dtype), rows.T)
    if dbias_up is not None:
        routing.sum_products(dbias_up[:, None], x.new_ones(1, pairs), dpre.T)
    del inner, by_row, by_column
    by_row, by_column = routing.both_ways(dpre, (dx is not None, dw_up is not None), in_fp8)
    if dw_up is not None:
        routing.sum_products(dw_up, by_column, routing.transposed(routing.spread(x, rows), in_fp8))
    if dx is not None:
        routing.combine(routing.multiply(rows, by_row, turned(up)), None, dx)
