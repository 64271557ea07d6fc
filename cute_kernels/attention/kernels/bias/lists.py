"""`ListBlocks` under a bias, which may be a mask of 0 and -inf or `finfo.min`.

A block of -inf is hidden. A block of `finfo.min` is hidden too, unless one of its queries has a
floor (see `floors`). The backward knows those. The forward finds them: such blocks lie *dormant* in
the list until the others are known, and wake if those leave a query without a key.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import cutlass
from cutlass import BFloat16, Boolean, Float16, Float32, Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.bias.floors import LOW, row_maxima, visible_bias
from cute_kernels.attention.kernels.block_sparse import HIDDEN, LIST_WARPS, ListBlocks
from cute_kernels.attention.kernels.coords import BlockStart, Coords
from cute_kernels.attention.kernels.mask import Band, Mask
from cute_kernels.attention.kernels.params import Options, Window
from cute_kernels.attention.kernels.score_mod import Bias
from cute_kernels.attention.kernels.softmax import INFINITY
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, minimum, quotient, remainder, select
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile

LOWEST = {Float16: -65504.0, BFloat16: -3.38e38, Float32: -3.38e38}  # also bf16's, widened
DORMANT = HIDDEN - 1  # less the entry
IN_FLIGHT = 8  # vectors of a lane


@dataclass(frozen=True)
class Biased:
    band: Band
    bias: cute.Tensor  # with aligned rows
    floors: cute.Tensor | None


class ListBiasedBlocks(ListBlocks):
    def extent(self, q_len: Index, k_len: Any, window: Window, options: Options) -> Biased:
        return Biased(super().extent(q_len, k_len, window, options), options.bias, options.floors)

    def locate(
        self, extent: Any, batch: Index, head: Index, slot: Index
    ) -> tuple[Band, BlockStart]:
        return super().locate(extent.band, batch, head, slot)

    def classify(self, extent: Any, masks: tuple[Mask, ...], start: BlockStart) -> Index:
        entry = super().classify(extent, masks, start)
        block = start.T if self.config.transposed else start
        top, if_lowest = self._top(extent.bias, block, entry != HIDDEN), DORMANT - entry
        if extent.floors is not None:
            rows = [block.row + i + ptx.lane() for i in range(0, self.queries, 32)]
            places = [(block.batch, block.head, minimum(row, block.rows - 1)) for row in rows]
            has_floor = reduce(or_, [gmem.read(extent.floors, at) != 0.0 for at in places])
            if_lowest = select(cute.arch.vote_any_sync(has_floor), entry, HIDDEN)
        is_lowest = cute.arch.vote_all_sync(top <= LOWEST[extent.bias.element_type])
        entry = select(is_lowest, if_lowest, entry)
        return select(cute.arch.vote_all_sync(top == -INFINITY), HIDDEN, entry)

    @property
    def queries(self) -> int:
        return self.config.tile[self.config.transposed]

    @property
    def keys(self) -> int:
        return self.config.tile[not self.config.transposed]

    @cute.jit
    def _top(self, bias: cute.Tensor, block: BlockStart, wanted: Flag) -> Float32:
        """The largest bias in this lane's part, or 0 if one element shows that it hides nothing.

        That is the last query's first key, which a causal mask hides last. A block that ends inside
        a vector is not read either.
        """
        corner = gmem.read(bias, (block.batch, block.head, block.row + self.queries - 1, block.col))
        vector, top = 16 // gmem.itemsize(bias), Float32(0.0)
        is_whole = (block.col + self.keys <= bias.shape[3]) | (bias.shape[3] & vector - 1 == 0)
        if wanted & is_whole & (corner <= LOWEST[bias.element_type]):
            top, count = Float32(-INFINITY), self.queries * self.keys // vector
            for first in cutlass.range(ptx.lane(), count, 32 * IN_FLIGHT, unroll=1):
                top = self._raised(top, bias, block, first, count)
        return top

    def _raised(
        self, top: Float32, bias: cute.Tensor, block: BlockStart, first: Index, count: int
    ) -> Float32:
        kind, vector, words = bias.element_type, 16 // gmem.itemsize(bias), []
        for i in [minimum(first + 32 * step, count - 1) for step in range(IN_FLIGHT)]:
            row, col = quotient(i, self.keys // vector), vector * remainder(i, self.keys // vector)
            at = block.row + row, minimum(block.col + col, bias.shape[3] - vector)
            address = gmem.nearest_address(bias, (block.batch, block.head, *at))
            words += ptx.load(address, Float32 if kind is Float32 else Int32, 4)
        values = words if kind is Float32 else [x for w in words for x in ptx.unpack(kind, w)]
        return reduce(partial(cute.arch.fmax, nan=True), values, top)

    @cute.jit
    def review(self, extent: Any, masks: tuple, tile: BlockStart, listed: tuple) -> None:
        if const_expr(extent.floors is None):
            (entries, count), has_dormant = listed, Boolean(False)
            for i in cutlass.range(ptx.lane(), count, 32, unroll=1):
                has_dormant |= _entry(entries, i) <= DORMANT
            end = select(cute.arch.vote_any_sync(has_dormant), tile.row + self.queries, 0)
            for row in cutlass.range(
                tile.row + 16 * ptx.warp(), minimum(end, tile.rows), 16 * LIST_WARPS, unroll=1
            ):
                if self._lacks_keys(extent, masks, tile._replace(row=row), listed):
                    _wake(entries, count)
            cute.arch.sync_threads()

    @cute.jit
    def _lacks_keys(self, extent: Biased, masks: tuple, strip: BlockStart, listed: tuple) -> Flag:
        """Whether one of 16 queries has none above `LOW`. Most often the first block settles it."""
        (entries, count), warp_tile = listed, WarpTile(0, 0, 1, 16, self.keys)
        tops = [select(strip.row + warp_tile.row(r) < strip.rows, -INFINITY, 0.0) for r in (0, 1)]
        i, lacks = Int32(0), Boolean(True)
        while lacks & (i < count):
            entry = cute.arch.make_warp_uniform(_entry(entries, i))
            if entry >= 0:
                tops = row_maxima(self._bias(extent, masks, strip._replace(col=entry & ~1)), tops)
            i, lacks = i + 1, cute.arch.vote_any_sync(cute.arch.fmin(*tops) < LOW)
        return lacks

    def _bias(self, extent: Biased, masks: tuple, strip: BlockStart) -> Accumulator:
        coords = Coords(WarpTile(0, 0, 1, 16, self.keys), *strip[:4])
        return visible_bias(Bias(extent.bias, Float32(1.0), None), extent.band, masks, coords)


def _entry(entries: Int64, i: Index) -> Int32:
    return ptx.load(entries + Int64(4 * i), Int32)[0]


@cute.jit
def _wake(entries: Int64, count: Index) -> None:
    """Several warps may, and write the same."""
    for i in cutlass.range(ptx.lane(), count, 32, unroll=1):
        entry = _entry(entries, i)
        ptx.store(entries + Int64(4 * i), [DORMANT - entry], when=entry <= DORMANT)
