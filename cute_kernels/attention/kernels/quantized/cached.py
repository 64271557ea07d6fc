"""8-bit products on an 8-bit cache, as both architectures' chunk kernels see them.

K is multiplied as it is stored. No pass comes before the kernel: each warp rounds its own queries
where they lie in shared memory. A scale for a whole head joins a row's factor, or its output's.
"""

from dataclasses import dataclass, replace
from operator import add
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.paged_kv import Token
from cute_kernels.attention.kernels.quantized import queries
from cute_kernels.attention.kernels.quantized.config import ByteChunkKernel
from cute_kernels.attention.kernels.quantized.rows import TOTAL, Rows
from cute_kernels.attention.kernels.softmax import scale_rows
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile, over_quad
from cute_kernels.gemm.blocks.quantize.codes import exactly


@dataclass(frozen=True)
class Side:
    """K or V. In shared memory, a block's *factors* are its scales, then its zero points."""

    source: Any  # `Pieces` or a `Gather`
    scale: Any
    zero: Any
    per_token: Constexpr[bool]
    keys: Constexpr[int]

    @staticmethod
    def both(config: ByteChunkKernel, sources: Any, cache: Cache) -> tuple["Side", ...]:
        given = [x if x is None else gmem.broadcast(x) for x in cache[2:]]
        return tuple(
            Side(sources[i], given[i], given[i + 2], name in config.per_token, config.tile.keys)
            for i, name in enumerate("kv")
        )

    def of_head(self, head: Index) -> Float32:
        """The scale that the factors lack."""
        if self.per_token or self.scale is None:
            return Float32(1.0)
        return gmem.read(self.scale, (0, 0, head, 0))

    def copy_factors(self, factors: Index, line: Index, token: Token, when: Flag = True) -> None:
        """Starts that. Those of a token that does not exist are zeros."""
        places = factors + 4 * line, gmem.address_of(self.scale, token.place), token.exists ^ True
        ptx.asm("cp.async.ca.shared.global [$0], [$1], 4, $2;", places, when=when)
        if self.zero is not None:
            ptx.store(factors + 4 * (self.keys + line), [Float32(token.read(self.zero))], when=when)

    def factors_at(self, factors: Index, line: Index) -> list[list[Float32]]:
        """Of two neighbouring tokens: the scales, then any zero points."""
        starts = range(0, self.keys * (1 + (self.zero is not None)), self.keys)
        return [ptx.load(factors + 4 * (start + line), Float32, 2) for start in starts]


@dataclass(frozen=True)
class Output:
    rows: Rows
    k: Side
    v: Side | None  # unless it is widened with its scales
    unit: cute.Tensor  # of the values in the output so far

    @staticmethod
    def of(rows: Rows, k: Side, v: Side | None) -> "Output":
        unit = cute.make_rmem_tensor(1, Float32)
        unit.fill(1.0)
        return Output(rows, k, v, unit)

    def encode_queries(self, q: SmemTile, item: Item) -> list[list[Float32]]:
        """The codes take the first half of each line. Returns the rows' terms."""
        k_scale, warp_tile = self.k.of_head(self.rows.params.kv_head(item)), self.rows.warp_tile
        return [self._encode(q, ptx.here(warp_tile.row(r)), k_scale) for r in warp_tile.thread_rows]

    def _encode(self, q: SmemTile, line: Index, k_scale: Float32) -> list[Float32]:
        """It reads twice, since the output leaves no registers for a wide row."""
        config, offset, cols = self.rows.params.config, 4 * (ptx.lane() & 3), range(0, q.width, 16)

        def four(col: int) -> list[Float32]:
            words = ptx.load(q.address_of(line, offset, (0, col)), Int32, 2)
            return [x for word in words for x in ptx.unpack(gmem.DTYPES[config.dtype], word)]

        factor, per_step = queries.scaling(config.precision, [x for i in cols for x in four(i)])
        per_step, total = exactly("copysign", k_scale, per_step), Int32(0)
        for col in cols:
            codes = queries.packed(config.precision, [x * per_step for x in four(col)])
            cute.arch.sync_warp()
            ptx.store(replace(q, itemsize=1).address_of(line, offset, (0, col)), [codes])
            total = _with_bytes(total, codes)
        total = Int32(0) if self.k.zero is None else over_quad(add, total)
        return [factor * cute.math.absf(k_scale), Float32(0.0), Float32(total)]

    def scale_keys(self, scores: Accumulator, factors: Index) -> None:
        for c in scores.warp_tile.thread_cols[::2]:
            loaded = self.k.factors_at(factors, scores.warp_tile.col(c))
            for i, (scale, *zeros) in enumerate(zip(*loaded, strict=True)):
                for r in scores.warp_tile.thread_rows:
                    for zero in zeros:
                        scores[r, c + i] -= zero * self.rows.terms[r, TOTAL]
                    scores[r, c + i] *= scale

    @cute.jit
    def change_unit(self, out: Accumulator, unit: Float32) -> None:
        """To that of the next block of V, which is 0 if any will do."""
        if (unit != self.unit[0]) & (unit > 0.0):
            self._change_unit(out, unit)

    def _change_unit(self, out: Accumulator, unit: Float32) -> None:
        ptx.keep_branch()
        ratio, self.unit[0] = self.unit[0] * cute.arch.rcp_approx(unit), unit
        scale_rows(out, [ratio] * len(self.rows.warp_tile.thread_rows))
        for r in self.rows.warp_tile.thread_rows:
            self.rows.softmax.debts[r] *= ratio

    def finish(self, softmax: Any, warp_tile: WarpTile, item: Item) -> tuple[Any, ...]:
        rows, unit = self.rows, self.unit[0] * (1 / self.rows.softmax.top_weight)
        plain = rows.plain([Float32(0.0)] * len(warp_tile.thread_rows))
        if self.v:
            unit *= self.v.of_head(rows.params.kv_head(item))
        return rows.params.results.finish(plain, warp_tile, item), unit, rows.debts()

    def write(self, out: Accumulator, item: Item, ending: tuple[Any, ...]) -> None:
        factors, unit, debts = ending
        self.rows.give_back(out, debts, item.blocks)
        scale_rows(out, [unit] * len(factors))
        self.rows.params.results.write(out, item, factors)


def _with_bytes(total: Int32, word: Int32) -> Int32:
    return ptx.asm("dp4a.s32.s32 $0, $1, 0x01010101, $2;", [word, total], [Int32], pure=True)[0]
