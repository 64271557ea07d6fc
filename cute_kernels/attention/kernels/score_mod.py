"""Score mods: what happens to the scores between Q·Kᵀ and the mask, in order.

Modified scores are kept in multiples of a `unit`: the cap if there is one, else 1. Multiplying by
the cap then falls to the exponential, which multiplies anyway.
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Protocol

from cutlass import Float32, Int64, const_expr, cute

from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kernels.score_function import ScoreFunction
from cute_kernels.attention.kernels.softmax import Scale
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, clamp
from cute_kernels.gemm.blocks.fragments import Accumulator


class ScoreMod(Protocol):
    def apply(self, scores: Accumulator, coords: Coords) -> None:
        """Changes a thread's scores in place."""


def score_mods_of(options: Options, scale: Float32) -> tuple[Scale, tuple[ScoreMod, ...]]:
    unit = Float32(1.0) if options.softcap is None else options.softcap
    score_mods: list[ScoreMod] = [] if options.softcap is None else [Softcap()]
    ahead = scale
    if options.bias is not None and options.softcap is None:
        ahead = Float32(1.0)
        score_mods.append(Bias(options.bias, Float32(1.0), scale))
    elif options.bias is not None:
        score_mods.append(Bias(options.bias, 1.0 / unit, None))
    if options.alibi_slopes is not None:
        score_mods.append(Alibi(options.alibi_slopes, 1.0 / unit))
    split = Scale.in_units(ahead, unit) if score_mods else Scale.of(scale)
    if options.score_mod is not None:
        unit, ahead = (unit, split.ahead) if score_mods else (scale, Float32(1.0))
        split, function = ScoreFunction.of(unit, *options.score_mod)
        return replace(split, ahead=ahead), (*score_mods, function)
    return split, tuple(score_mods)


@dataclass(frozen=True)
class Softcap:
    def apply(self, scores: Accumulator, coords: Coords) -> None:
        scores.update(lambda score, r, c: ptx.tanh(score))

    def differentiate(self, gradient: Accumulator, capped: Accumulator) -> None:
        gradient.update(lambda g, r, c: g * ptx.fma(-capped[r, c], capped[r, c], Float32(1.0)))


@dataclass(frozen=True)
class Bias:
    values: cute.Tensor
    per_unit: Float32
    scale: Float32 | None  # as the first mod, whose unit is 1, it also scales the scores

    @staticmethod
    def among(score_mods: tuple[ScoreMod, ...]) -> "Bias":
        return next(x for x in score_mods if isinstance(x, Bias))

    @cute.jit
    def apply(self, scores: Accumulator, coords: Coords) -> None:
        if const_expr(coords.transposed):
            self._add_elements(scores, coords)
        elif self._lies_in_pairs(coords.warp_col + scores.warp_tile.cols):
            self._add_pairs(scores, coords)
        else:
            self._add_elements(scores, coords)

    def added(self, score: Float32, value: Float32) -> Float32:
        if self.scale is None:
            return ptx.fma(value, self.per_unit, score)
        return ptx.fma(score, self.scale, value)

    def _lies_in_pairs(self, end: Index) -> Flag:
        """Whether a thread's two neighbouring keys, up to `end`, are one aligned word."""
        *outer, inner = self.values.stride
        first = gmem.address_of(self.values, [0] * 4) >> gmem.itemsize(self.values) // 2
        return (end <= self.values.shape[3]) & (inner == 1) & (reduce(or_, outer, first) & 1 == 0)

    def _add_pairs(self, scores: Accumulator, coords: Coords) -> None:
        warp_tile, dtype = scores.warp_tile, self.values.element_type
        for r in warp_tile.thread_rows:
            address = self._address(coords, r)
            for c in warp_tile.thread_cols[::2]:
                pair = gmem.read_pair(dtype, address + c * dtype.width // 2)
                for i, value in enumerate(pair):
                    scores[r, c + i] = self.added(scores[r, c + i], value)

    def _add_elements(self, scores: Accumulator, coords: Coords) -> None:
        warp_tile, mode = scores.warp_tile, 2 if coords.transposed else 3
        room = self.values.shape[mode] - 1 - ptx.here(coords.col(0))
        pitch = self.values.stride[mode] * gmem.itemsize(self.values)
        addresses = [self._address(coords, r) for r in warp_tile.thread_rows]
        for c in warp_tile.thread_cols:
            if c and c * len(addresses) % 16 == 0:
                ptx.end_block()  # the addresses of more loads in flight would spill
            offset = Int64(clamp(room, 0, c // 2 * 8 + c % 2)) * pitch
            for r, address in enumerate(addresses):
                value = gmem.read_at(self.values.element_type, address + offset)
                scores[r, c] = self.added(scores[r, c], value)

    def _address(self, coords: Coords, r: int) -> Int64:
        """Of the first element in a thread's row."""
        coords = replace(coords, first_row=ptx.here(coords.first_row))
        place = coords.batch, coords.head(r), coords.q_idx(r, 0), coords.kv_idx(r, 0)
        return gmem.nearest_address(self.values, [ptx.here(x) for x in place])


@dataclass(frozen=True)
class Alibi:
    """Subtracts the head's slope for each step away from the diagonal."""

    slopes: cute.Tensor
    per_unit: Float32

    def apply(self, scores: Accumulator, coords: Coords) -> None:
        rows, first = scores.warp_tile.thread_rows, coords.col(0) - coords.diagonal
        slopes = [
            -gmem.read(self.slopes, (coords.batch, coords.head(r))) * self.per_unit for r in rows
        ]
        firsts = [Float32(first - coords.row(r)) for r in rows]

        def biased(score: Float32, r: int, c: int) -> Float32:
            distance = cute.math.absf(firsts[r] + float(c // 2 * 8 + c % 2))
            return ptx.fma(distance, slopes[r], score)

        scores.update(biased)
