"""An 8-bit forward as both architectures' kernels see it. `encode` has its operands.

Without a score mod, the scores stay in the units of the codes. A row's factor joins the exponent,
which multiplies anyway, and its shift joins the LSE.
"""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Constexpr, Float8E4M3FN, Float16, Float32, Int32, Int64, cute

from cute_kernels.attention.kernels.arguments import fake_aux, fake_numbers, seq_first
from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.forward.common import Params
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.quantized.carry import SUMMED_KEYS, Carry
from cute_kernels.attention.kernels.quantized.config import (
    CODES,
    DEPTH,
    E4M3,
    Encoded,
    QuantizedKernel,
)
from cute_kernels.attention.kernels.quantized.softmax import ByteSoftmax
from cute_kernels.attention.kernels.quantized.sources import fake_encoded, first_slot_of
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, quotient, select
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment, WarpTile
from cute_kernels.gemm.blocks.quantize.codes import pack_fp8

MAGIC = 0x4B400000  # the bits of 1.5 * 2^23, to which a small integer adds itself


def quantized_arguments(config: QuantizedKernel) -> tuple[Any, ...]:
    results = gmem.fake_tensor(config.dtype, 4), gmem.fake_tensor("float32", 3)
    return fake_encoded(config.has_key_scales), *results, fake_numbers(), fake_aux(config.features)


def by_head(codes: cute.Tensor) -> cute.Tensor:
    """As `per_head`, of Q's codes or of K's."""
    return gmem.matrices(codes, (2, 3, 1, 0))


@dataclass(frozen=True)
class QuantizedParams(Params):
    encoded: Encoded
    shift_scale: Float32  # the call's `scale`
    config: Constexpr[QuantizedKernel]

    @staticmethod
    def of_encoded(
        config: QuantizedKernel, encoded: Encoded, results: tuple, numbers: Numbers, aux: Any
    ) -> "QuantizedParams":
        q, k = seq_first(encoded[:2], Int32(1))
        usual = Params.of(config, (q, k, *results), numbers, aux)
        return QuantizedParams(
            **vars(usual), encoded=encoded, shift_scale=numbers.scale, config=config
        )

    def block_in(self, tensor: cute.Tensor, work: WorkTile, block: Block) -> Int64:
        """Its address in a tensor of slots."""
        keys = self.config.tile.keys
        batch, first = first_slot_of(self.block_info.sequences(work)[1], keys)
        head, slot = self.group.divmod(work.head)[0], first + quotient(block.first_col, keys)
        return gmem.address_of(tensor, (batch, head, slot, 0))

    def changes_scores(self, warp_tile: WarpTile, work: WorkTile, block: Block) -> Flag:
        """Whether `apply_mods_and_mask` does so in this warp, given that there is no mod."""
        coords = self.block_info.coords(warp_tile, work, block, work.head)
        is_masked = (self.block_info.sees_all(work, coords) ^ True) | block.partial
        return is_masked | (self.scale.ahead != 1.0)

    def facts(self, work: WorkTile, warp_tile: WarpTile) -> list[list[Float32]]:
        """For each of the thread's rows: the factor, the shift and the values' unit."""
        first, _, head, batch = self.block_info.origin(work)
        places = [(batch, head, first + warp_tile.row(r), 0) for r in warp_tile.thread_rows]
        return [ptx.load(gmem.nearest_address(self.encoded.rows, at), Float32, 4) for at in places]


def products(kind: Any, config: QuantizedKernel, units: int, warp: Index) -> tuple[Any, Any]:
    """Q·Kᵀ and P·V, as `Wgmma` or as `WarpMma`."""
    tile, weights = config.tile, Float8E4M3FN if config.fp8_cores else Float16
    qk = kind(gmem.DTYPES[CODES[config.precision]], (tile.queries, tile.keys), (units, 1), warp)
    return qk, kind(weights, (tile.queries, config.v_dim), (units, 1), warp)


def value_tiles(config: QuantizedKernel, smem: SharedMemory) -> SmemTile:
    """In stages. Their lines are channels."""
    tile, itemsize = config.tile, 1 if config.fp8_cores else 2
    return smem.tile(config.v_dim, tile.keys, tile.stages, itemsize=itemsize, span=DEPTH)


@dataclass(frozen=True)
class ByteWeights(Fragment):
    """Of e4m3. A square is 32 keys wide, and no weight changes lanes, since V has their order."""

    @staticmethod
    def of(pv: Any, keys: int) -> Fragment:
        usual = pv.fragment(keys)
        return usual if usual.dtype is Float16 else ByteWeights(**vars(usual))

    def convert(self, source: Accumulator) -> None:
        for strip, col in list(self.warp_tile.squares())[::2]:
            places = [(2 * strip + r, col // 4 + c) for c in (0, 4) for r in (0, 1)]
            fours = [[source[r, c + i] for i in range(4)] for r, c in places]
            self.set_square(strip, col, [pack_fp8(E4M3, four, True) for four in fours])

    def assign(self, source: Fragment, zero: Int32) -> None:
        """Adds a `zero` that ptxas cannot see, or it would give both the same registers."""
        for square in list(self.warp_tile.squares())[::2]:
            self.set_square(*square, [word + zero for word in source.square(*square)])


@dataclass(frozen=True)
class Rows:
    """A warp's rows of the work tile: what their codes stand for, and their sums so far."""

    params: QuantizedParams
    warp_tile: Constexpr[WarpTile]
    softmax: ByteSoftmax
    terms: cute.Tensor  # under a score mod, each row's factor and shift
    carry: Carry | None

    @staticmethod
    def of(params: QuantizedParams, warp_tile: WarpTile, kind: Any, buffer: Any) -> "Rows":
        """With a `Carry` of that `kind` in this warp's `buffer`, if it has one."""
        config, softmax = params.config, ByteSoftmax.of(params.scale, warp_tile)
        terms = cute.make_rmem_tensor((len(warp_tile.thread_rows), 2), Float32)
        period = SUMMED_KEYS // config.tile.keys
        carry = None if buffer is None else kind(buffer + 16 * ptx.lane(), period)
        return Rows(params, warp_tile, softmax, terms, carry)

    def enter(self, facts: list[list[Float32]]) -> None:
        """Before a work tile's first block."""
        for r, (factor, shift, *_) in enumerate(facts):
            self.terms[r, 0], self.terms[r, 1] = factor, shift
            self.softmax.set_unit(r, Float32(1.0) if self.params.score_mods else factor)

    def to_floats(self, scores: Accumulator, sums: Accumulator) -> None:
        if sums.values.kind is Float32:
            scores.set_all(sums.all())
        elif self.params.config.fp8_cores:
            scores.set_all([Float32(x) for x in sums.all()])
        else:  # an A100 converts in the unit that the exponentials need
            scores.set_all([(x + MAGIC).bitcast(Float32) - 1.5 * 2**23 for x in sums.all()])

    def for_mods(self, scores: Accumulator) -> None:
        if self.params.score_mods:
            scores.update(lambda x, r, c: ptx.fma(x, self.terms[r, 0], self.terms[r, 1]))

    def after_block(self, out: Accumulator, blocks: Index) -> None:
        """Once `out` has so many, and more follow."""
        if self.carry:
            self.carry.take_if_due(out, self.softmax.debts, blocks)

    def finish(self, work: WorkTile) -> tuple[list[Float32], ...]:
        """Writes the LSE. The result is for `normalise`, and outlasts the next tile's start."""
        params, facts = self.params, self.params.facts(work, self.warp_tile)
        shifts = [Float32(0.0) if params.score_mods else x[1] * params.shift_scale for x in facts]
        factors = params.finish(replace(self.softmax, shifts=shifts), self.warp_tile, work)
        units = [select(f == 0.0, f, f * x[2]) for f, x in zip(factors, facts, strict=True)]
        return units, [self.softmax.debts[r] for r in self.softmax.rows]

    def normalise(self, out: Accumulator, work: WorkTile, ending: tuple[Any, ...]) -> None:
        if self.carry:
            self.carry.give_back(out, ending[1], work.blocks)
        self.params.normalise(out, ending[0])
