"""Changes to the scores between Q·Kᵀ and the mask, applied in order.

Changed scores are kept in multiples of a `unit`: the cap if there is one, else 1. Multiplying by
the cap then falls to the exponential, which multiplies anyway.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Float32, cute

from cute_kernels.attention.extras import Extras
from cute_kernels.attention.mask import Corner
from cute_kernels.attention.softmax import Scale
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.gemm.blocks.fragments import Accumulator


def changes_of(extras: Extras, scale: Float32, by_keys: bool) -> tuple[Scale, tuple[Any, ...]]:
    unit = Float32(1.0) if extras.softcap is None else extras.softcap
    changes: list[Any] = [] if extras.softcap is None else [Softcap()]
    if extras.bias is not None:
        changes.append(Bias(extras.bias, 1.0 / unit, by_keys))
    if extras.alibi_slopes is not None:
        changes.append(Alibi(extras.alibi_slopes, 1.0 / unit))
    return Scale.in_units(scale, unit) if changes else Scale.of(scale), tuple(changes)


@dataclass(frozen=True)
class Softcap:
    def apply(self, scores: Accumulator, corner: Corner, diagonal: Index) -> None:
        scores.update(lambda score, r, c: ptx.tanh(score))

    def differentiate(self, gradient: Accumulator, capped: Accumulator) -> None:
        gradient.update(lambda g, r, c: g * ptx.fma(-capped[r, c], capped[r, c], Float32(1.0)))


@dataclass(frozen=True)
class Bias:
    values: cute.Tensor
    per_unit: Float32
    by_keys: Constexpr[bool]

    def apply(self, scores: Accumulator, corner: Corner, diagonal: Index) -> None:
        share = scores.share
        first_row, first_col = ptx.here(corner.row), corner.col
        for c in share.thread_cols:
            for r in share.thread_rows:
                at = first_row + share.row(r), first_col + share.col(c)
                value = gmem.read(
                    self.values, (corner.batch, corner.head, *(at[::-1] if self.by_keys else at))
                )
                scores[r, c] = ptx.fma(value, self.per_unit, scores[r, c])


@dataclass(frozen=True)
class Alibi:
    """Subtracts the head's slope for each step away from the diagonal."""

    slopes: cute.Tensor
    per_unit: Float32

    def apply(self, scores: Accumulator, corner: Corner, diagonal: Index) -> None:
        share = scores.share
        slope = -gmem.read(self.slopes, (corner.batch, corner.head)) * self.per_unit
        col = corner.col + share.col(0) - diagonal
        firsts = [Float32(col - (corner.row + share.row(r))) for r in share.thread_rows]
        scores.update(
            lambda s, r, c: ptx.fma(cute.math.absf(firsts[r] + float(c // 2 * 8 + c % 2)), slope, s)
        )
