"""Score mods: what happens to the scores between Q·Kᵀ and the mask, in order.

Modified scores are kept in multiples of a `unit`: the cap if there is one, else 1. Multiplying by
the cap then falls to the exponential, which multiplies anyway.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from cutlass import Constexpr, Float32, Int64, const_expr, cute

from cute_kernels.attention.kernels.mask import Corner
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kernels.softmax import Scale
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, clamp
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile

Rows = list[tuple[Index, Index]]  # the position and head of each of a thread's rows


def score_mods_of(
    options: Options, scale: Float32, transposed: bool
) -> tuple[Scale, tuple[Any, ...]]:
    unit = Float32(1.0) if options.softcap is None else options.softcap
    score_mods: list[Any] = [] if options.softcap is None else [Softcap()]
    if options.bias is not None:
        score_mods.append(Bias(options.bias, 1.0 / unit, transposed))
    if options.alibi_slopes is not None:
        score_mods.append(Alibi(options.alibi_slopes, 1.0 / unit))
    return Scale.in_units(scale, unit) if score_mods else Scale.of(scale), tuple(score_mods)


@dataclass(frozen=True)
class Softcap:
    def apply(self, scores: Accumulator, corner: Corner, diagonal: Index) -> None:
        scores.update(lambda score, r, c: ptx.tanh(score))

    def apply_to_rows(
        self, scores: Accumulator, batch: Index, rows: Rows, first_col: Index
    ) -> None:
        scores.update(lambda score, r, c: ptx.tanh(score))

    def differentiate(self, gradient: Accumulator, capped: Accumulator) -> None:
        gradient.update(lambda g, r, c: g * ptx.fma(-capped[r, c], capped[r, c], Float32(1.0)))


@dataclass(frozen=True)
class Bias:
    values: cute.Tensor
    per_unit: Float32
    transposed: Constexpr[bool]

    @cute.jit
    def apply(self, scores: Accumulator, corner: Corner, diagonal: Index) -> None:
        if const_expr(self.transposed):
            self._add_elements(scores, corner)
        elif self._lies_in_pairs(corner.col + scores.warp_tile.first_col + scores.warp_tile.cols):
            self._add_pairs(scores, corner)
        else:
            self._add_elements(scores, corner)

    def _lies_in_pairs(self, end: Index) -> Flag:
        """Whether a thread's two neighbouring keys, up to `end`, are one aligned word."""
        *outer, inner = self.values.stride
        first = gmem.address_of(self.values, [0] * 4) >> gmem.itemsize(self.values) // 2
        return (end <= self.values.shape[3]) & (inner == 1) & (reduce(or_, outer, first) & 1 == 0)

    def _add_pairs(self, scores: Accumulator, corner: Corner) -> None:
        warp_tile, dtype = scores.warp_tile, self.values.element_type
        for r in warp_tile.thread_rows:
            address = self._address(corner, warp_tile, r)
            for c in warp_tile.thread_cols[::2]:
                pair = gmem.read_pair(dtype, address + c * dtype.width // 2)
                for i, value in enumerate(pair):
                    scores[r, c + i] = ptx.fma(value, self.per_unit, scores[r, c + i])

    def _add_elements(self, scores: Accumulator, corner: Corner) -> None:
        warp_tile, mode = scores.warp_tile, 2 if self.transposed else 3
        room = self.values.shape[mode] - 1 - ptx.here(corner.col + warp_tile.col(0))
        pitch = self.values.stride[mode] * gmem.itemsize(self.values)
        addresses = [self._address(corner, warp_tile, r) for r in warp_tile.thread_rows]
        for c in warp_tile.thread_cols:
            if c and c * len(addresses) % 16 == 0:
                ptx.end_block()  # the addresses of more loads in flight would spill
            offset = Int64(clamp(room, 0, c // 2 * 8 + c % 2)) * pitch
            for r, address in enumerate(addresses):
                value = gmem.read_at(self.values.element_type, address + offset)
                scores[r, c] = ptx.fma(value, self.per_unit, scores[r, c])

    def _address(self, corner: Corner, warp_tile: WarpTile, r: int) -> Int64:
        """Of the first element in a thread's row."""
        at = ptx.here(corner.row) + warp_tile.row(r), corner.col + warp_tile.col(0)
        place = corner.batch, corner.head, *(at[::-1] if self.transposed else at)
        return gmem.nearest_address(self.values, [ptx.here(x) for x in place])


@dataclass(frozen=True)
class Alibi:
    """Subtracts the head's slope for each step away from the diagonal."""

    slopes: cute.Tensor
    per_unit: Float32

    def apply(self, scores: Accumulator, corner: Corner, diagonal: Index) -> None:
        rows = [
            (corner.row + scores.warp_tile.row(r), corner.head)
            for r in scores.warp_tile.thread_rows
        ]
        self.apply_to_rows(scores, corner.batch, rows, corner.col - diagonal)

    def apply_to_rows(
        self, scores: Accumulator, batch: Index, rows: Rows, first_col: Index
    ) -> None:
        """`first_col` counts from the diagonal of position 0."""
        slopes = [-gmem.read(self.slopes, (batch, head)) * self.per_unit for _, head in rows]
        firsts = [Float32(first_col + scores.warp_tile.col(0) - position) for position, _ in rows]

        def biased(score: Float32, r: int, c: int) -> Float32:
            distance = cute.math.absf(firsts[r] + float(c // 2 * 8 + c % 2))
            return ptx.fma(distance, slopes[r], score)

        scores.update(biased)
