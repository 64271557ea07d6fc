"""What a warp keeps about its rows in the 8-bit kernels, with or without a cache.

Without a score mod, the scores stay in the units of the codes. A row's factor joins the exponent,
which multiplies anyway, and its shift joins the LSE.
"""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Constexpr, Float32, cute

from cute_kernels.attention.kernels.quantized.carry import SUMMED_KEYS, Carry
from cute_kernels.attention.kernels.quantized.config import E4M3
from cute_kernels.attention.kernels.quantized.halves import HalfSoftmax
from cute_kernels.attention.kernels.quantized.softmax import ByteSoftmax
from cute_kernels.attention.kernels.quantized.steps import STEPS
from cute_kernels.attention.kernels.softmax import INFINITY, Scale, Softmax
from cute_kernels.device import ptx
from cute_kernels.device.integers import Index, select
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment, WarpTile
from cute_kernels.gemm.blocks.quantize.codes import pack_fp8

MAGIC = 0x4B400000  # the bits of 1.5 * 2^23, to which a small integer adds itself
FACTOR, SHIFT, TOTAL = range(3)  # a row's terms; the last is the sum of its codes


@dataclass(frozen=True)
class ByteWeights(Fragment):
    """Of e4m3. A square is 32 keys wide, and no weight changes lanes, since V has their order."""

    def convert(self, source: Accumulator) -> None:
        for strip, col in list(self.warp_tile.squares())[::2]:
            places = [(2 * strip + r, col // 4 + c) for c in (0, 4) for r in (0, 1)]
            fours = [[source[r, c + i] for i in range(4)] for r, c in places]
            self.set_square(strip, col, [pack_fp8(E4M3, four, True) for four in fours])


@dataclass(frozen=True)
class ScaleInCodes(Scale):
    """For scores in steps. Q's codes have the scale's sign."""

    def apply_ahead(self, scores: Accumulator) -> None:
        pass


@dataclass(frozen=True)
class Rows:
    """What their codes stand for, and their sums so far."""

    params: Any
    warp_tile: Constexpr[WarpTile]
    softmax: Any  # a `ByteSoftmax` or a `HalfSoftmax`
    terms: cute.Tensor
    carry: Carry | None

    @staticmethod
    def of(params: Any, warp_tile: WarpTile, kind: Any = Carry, buffer: Any = None) -> "Rows":
        """With a `Carry` of that `kind` in this warp's `buffer`, if it has one."""
        config, terms = params.config, cute.make_rmem_tensor((2 * warp_tile.strips, 3), Float32)
        period = SUMMED_KEYS // config.tile.keys
        carry = None if buffer is None else kind(buffer + 16 * ptx.lane(), period)
        if not config.in_steps:
            return Rows(params, warp_tile, ByteSoftmax.of(params.scale, warp_tile), terms, carry)
        softmax = HalfSoftmax.of(STEPS[config.precision], warp_tile)
        params = replace(params, scale=ScaleInCodes(**vars(params.scale)))
        return Rows(params, warp_tile, softmax, terms, carry)

    def enter(self, facts: list[list[Float32]]) -> None:
        """Before a work tile's first block, with each row's terms."""
        for r, terms in enumerate(facts):
            for i, term in enumerate(terms[:3]):
                self.terms[r, i] = term
            self.softmax.set_unit(r, Float32(1.0) if self.params.score_mods else terms[FACTOR])

    def to_floats(self, scores: Accumulator, sums: Accumulator) -> None:
        if sums.values.kind is Float32:
            scores.set_all(sums.all())
        elif self.params.config.fp8_cores:
            scores.set_all([Float32(x) for x in sums.all()])
        else:  # an A100 converts in the unit that the exponentials need
            scores.set_all([(x + MAGIC).bitcast(Float32) - 1.5 * 2**23 for x in sums.all()])

    def for_mods(self, scores: Accumulator) -> None:
        if self.params.score_mods:
            scores.update(lambda x, r, c: ptx.fma(x, self.terms[r, FACTOR], self.terms[r, SHIFT]))

    def after_block(self, out: Accumulator, blocks: Index) -> None:
        """Once `out` has so many, and more follow."""
        if self.carry:
            self.carry.take_if_due(out, self.softmax.debts, blocks)

    def plain(self, shifts: list[Float32]) -> Softmax:
        """As a 16-bit kernel would end, but that the output is `top_weight` times as large."""
        own, scale = self.softmax, self.params.scale
        plain = Softmax.empty(Scale(**vars(scale)), self.warp_tile)
        for r, shift in enumerate(shifts):
            plain.row_max[r], plain.row_sum[r] = own.row_max[r], own.total(r) * (1 / own.top_weight)
            if not self.params.score_mods:
                unit = own.exponent(r) * cute.arch.rcp_approx(scale.exponent)
                top = ptx.fma(own.row_max[r], unit, shift * scale.ahead)
                plain.row_max[r] = select(own.row_max[r] == -INFINITY, own.row_max[r], top)
        return plain

    def debts(self) -> list[Float32]:
        """For `give_back`, which comes after the next tile's start."""
        return [self.softmax.debts[r] for r in self.warp_tile.thread_rows]

    def give_back(self, out: Accumulator, debts: list[Float32], blocks: Index) -> None:
        if self.carry:
            self.carry.give_back(out, debts, blocks)
