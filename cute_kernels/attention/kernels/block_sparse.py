"""Ahead of attention: `Pack` and `Transpose` make a mask's bits, `ListBlocks` lists its blocks.

`bits` is int32 (batch, heads, rows, groups, 4), a group being 128 columns. Bit `2g + e` of word `q`
is the group's column `8g + 2q + e`: one word holds the very columns that one thread of a quad has
in an MMA's accumulator. Bits past the last column are 0, except that a mask of one column, which
broadcasts, has its value in every bit.

`cells` is uint8 (batch, heads, rows / 64, cols / 64), each `SOME_VISIBLE | SOME_HIDDEN` or less.

To pack or transpose, a warp takes one group of 128 columns and a run of rows. Warps share nothing.
Reads past an edge repeat what lies at the edge, so whole warps reach every shuffle, and the surplus
bits are cleared.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.arguments import fake_aux, fake_window
from cute_kernels.attention.kernels.block_info import band_of
from cute_kernels.attention.kernels.config import (
    CELL,
    GROUP,
    SOME_HIDDEN,
    SOME_VISIBLE,
    ListKernel,
    PackKernel,
    TransposeKernel,
)
from cute_kernels.attention.kernels.coords import BlockStart
from cute_kernels.attention.kernels.mask import Band, Mask, masks_of
from cute_kernels.attention.kernels.params import Options, Window
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import (
    Index,
    ceil_div,
    clamp,
    minimum,
    quotient,
    remainder,
    select,
)
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel

WARPS = 4  # of `Pack` and `Transpose`
STEPS = 4  # rows that a thread loads before it looks at any
LIST_WARPS = 8
HIDDEN = -1  # in a list, until its holes are closed; any negative entry is one


@dataclass(frozen=True)
class Patch:
    """A warp's part of the bits that it writes."""

    batch: Int32
    head: Int32
    row: Int32
    group: Int32

    @staticmethod
    def of_warp(bits: cute.Tensor, height: int) -> "Patch":
        """`batch` is past the end for the warps that are left over."""
        index, coordinates = cute.arch.block_idx()[0] * WARPS + ptx.warp(), []
        for size in bits.shape[3], ceil_div(bits.shape[2], height), bits.shape[1]:
            coordinates.append(remainder(index, size))
            index = quotient(index, size)
        group, run, head = coordinates
        return Patch(index, head, run * height, group)

    def store(self, bits: cute.Tensor, row: Int32, place: Index, words: Sequence[Int32]) -> None:
        address = gmem.address_of(bits, (self.batch, self.head, row, self.group, place))
        ptx.store(address, words, when=row < bits.shape[2])

    def existing(self, cols: Int32, place: Index) -> Int32:
        """The bits of word `place` that stand for a column."""
        rest = cols - self.group * GROUP
        count = 2 * (rest >> 3) + clamp((rest & 7) - 2 * place, 0, 2)
        return ptx.low_bits(count)

    def kept(self, cols: Int32, place: Index) -> Int32:
        """The bits that may be set. A single column fills them all."""
        return select(cols == 1, Int32(-1), self.existing(cols, place))


class Program:
    height: int

    def __init__(self, config: Any) -> None:
        self.config = config

    def launch(self, kernel: Any, bits: cute.Tensor, inputs: tuple, stream: CUstream) -> None:
        batch, heads, rows, groups, _ = bits.shape
        tiles = batch * heads * ceil_div(rows, self.height) * groups
        launch(
            kernel,
            inputs,
            self.config.name,
            ctas=ceil_div(tiles, WARPS),
            threads=32 * WARPS,
            stream=stream,
            min_blocks_per_mp=1,
            use_pdl=self.config.arch == 90,
        )

    def start(self, bits: cute.Tensor) -> Patch:
        tile = Patch.of_warp(bits, self.height)
        if self.config.arch == 90:
            follow_previous_kernel()
        return tile


class Pack(Program):
    """A quad takes a row, and each of its lanes ends up with one of the four words."""

    config: PackKernel
    height = CELL

    def arguments(self) -> tuple[Any, ...]:
        mask = gmem.fake_tensor(self.config.dtype, 4, align=1)
        return mask, gmem.fake_tensor("int32", 5), gmem.fake_tensor("uint8", 4), Int32(0)

    @cute.jit
    def __call__(
        self,
        mask: cute.Tensor,
        bits: cute.Tensor,
        cells: cute.Tensor,
        vectors: Int32,
        stream: CUstream,
    ) -> None:
        self.launch(self.kernel, bits, (mask, bits, cells, vectors), stream)

    @cute.kernel
    def kernel(
        self, mask: cute.Tensor, bits: cute.Tensor, cells: cute.Tensor, vectors: Int32
    ) -> None:
        tile, cols = self.start(bits), mask.shape[3]
        if tile.batch < bits.shape[0]:
            # A row that ends inside a vector may end its allocation there too.
            whole = ((cols & 15) == 0) | (cols - tile.group * GROUP >= GROUP)
            visible, hidden = Int32(0), Int32(0)
            if (vectors != 0) & whole:
                visible, hidden = self.pack(mask, bits, tile, _words_from_vectors, STEPS)
            else:
                visible, hidden = self.pack(mask, bits, tile, _words_from_elements, 1)
            existing = tile.existing(cols, ptx.lane() & 3)
            store_cells(cells, tile, visible & existing, hidden & existing)

    @cute.jit
    def pack(
        self,
        mask: cute.Tensor,
        bits: cute.Tensor,
        tile: Patch,
        read: cutlass.Constexpr,
        steps: cutlass.Constexpr,
    ) -> tuple[Int32, Int32]:
        """Returns the bits that are set in some word of this lane, and those clear in some."""
        place, visible, hidden = ptx.lane() & 3, Int32(0), Int32(0)
        kept = tile.kept(mask.shape[3], place)
        for first in cutlass.range(0, minimum(mask.shape[2] - tile.row, CELL), 8 * steps, unroll=1):
            rows = _every_eighth(tile.row + first + (ptx.lane() >> 2), steps)
            words = read(mask, tile, rows)
            for i in cutlass.range_constexpr(steps):
                tile.store(bits, rows[i], place, [words[i] & kept])
                visible, hidden = visible | words[i], hidden | ~words[i]
        return visible, hidden


def _every_eighth(first: Int32, count: int) -> list[Int32]:
    return [first + 8 * i for i in range(count)]


@cute.jit
def _words_from_elements(mask: cute.Tensor, tile: Patch, rows: list[Int32]) -> list[Int32]:
    (row,), word = rows, Int32(0)
    for bit in cutlass.range(32, unroll=16):
        col = tile.group * GROUP + _column(bit, ptx.lane() & 3)
        word |= Int32(gmem.read(mask, (tile.batch, tile.head, row, col)) != 0) << bit
    return [word]


def _column(bit: Index, place: Index) -> Index:
    """Where in its group a bit of word `place` lies."""
    return 8 * (bit >> 1) + 2 * place + (bit & 1)


def _words_from_vectors(mask: cute.Tensor, tile: Patch, rows: list[Int32]) -> list[Int32]:
    """Lane `j` of a quad reads 32 columns, which make byte `j` of each of the four words."""
    first = tile.group * GROUP + 32 * (ptx.lane() & 3)
    cols = [Int64(minimum(first + offset, mask.shape[3] - 16)) for offset in (0, 16)]
    starts = [
        gmem.address_of(mask, (tile.batch, tile.head, minimum(row, mask.shape[2] - 1), 0))
        for row in rows
    ]
    vectors = [[ptx.load(start + col, Int32, 4) for col in cols] for start in starts]
    return [_transpose_bytes(_nibbles(low) | _nibbles(high) << 4) for low, high in vectors]


def _nibbles(vector: list[Int32]) -> Int32:
    """Of 16 columns, byte `q` gets those of word `q`: 2q, 2q + 1, 2q + 8 and 2q + 9."""
    flags = [_nonzero_bytes(word) for word in vector]
    low, high = flags[0] | flags[2] << 2, flags[1] | flags[3] << 2
    return _permute(low, high, 0x6420) | _permute(low, high, 0x7531) << 1


def _nonzero_bytes(word: Int32) -> Int32:
    """Each byte as 0 or 1. Adding 127 carries any of its low bits into its highest."""
    return (((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) >> 7 & 0x01010101


def _transpose_bytes(word: Int32) -> Int32:
    """Within a quad, byte `j` of lane `q` trades places with byte `q` of lane `j`."""
    for distance, in_lower, in_upper in (1, 0x6240, 0x3715), (2, 0x5410, 0x3276):
        selector = select((ptx.lane() & distance) == 0, in_lower, in_upper)
        word = _permute(word, cute.arch.shuffle_sync_bfly(word, distance), selector)
    return word


def _permute(low: Int32, high: Int32, selector: Index) -> Int32:
    """Four of the eight bytes, each picked by a hexadecimal digit."""
    return ptx.asm("prmt.b32 $0, $1, $2, $3;", [low, high, selector], [Int32], pure=True)[0]


def store_cells(cells: cute.Tensor, tile: Patch, visible: Int32, hidden: Int32) -> None:
    """A patch has two cells, one in each half of the words."""
    lane, cell = ptx.lane(), Int32(0)
    for flag, found in (SOME_VISIBLE, visible), (SOME_HIDDEN, hidden):
        half = ptx.over_warp("or", found) >> 16 * (lane & 1) & 0xFFFF
        cell |= select(half != 0, flag, 0)
    col = 2 * tile.group + lane
    address = gmem.address_of(cells, (tile.batch, tile.head, quotient(tile.row, CELL), col))
    exists = (lane < 2) & (col < cells.shape[3])
    ptx.asm("st.global.u8 [$0], $1;", [address, cell], when=exists)


class Transpose(Program):
    """Lane `b` reads the four rows, and writes the four, that bit `b` of the words stands for.

    The words of each place, in the rows of each place, are thus a matrix of 32 x 32 bits.
    """

    config: TransposeKernel
    height = GROUP

    def arguments(self) -> tuple[Any, ...]:
        cells = gmem.fake_tensor("uint8", 4, align=1)
        return gmem.fake_tensor("int32", 5), cells, gmem.fake_tensor("int32", 5)

    @cute.jit
    def __call__(
        self, bits: cute.Tensor, cells: cute.Tensor, transposed: cute.Tensor, stream: CUstream
    ) -> None:
        self.launch(self.kernel, transposed, (bits, cells, transposed), stream)

    @cute.kernel
    def kernel(self, bits: cute.Tensor, cells: cute.Tensor, transposed: cute.Tensor) -> None:
        tile, lane = self.start(transposed), ptx.lane()
        if tile.batch < transposed.shape[0]:
            row, col = 2 * tile.group + (lane & 1), quotient(tile.row, CELL) + (lane >> 1 & 1)
            found = ptx.over_warp("or", gmem.read(cells, (tile.batch, tile.head, row, col)))
            if found == SOME_VISIBLE | SOME_HIDDEN:
                _store_rows(transposed, tile, bits.shape[2], _transposed_words(bits, tile))
            else:
                word = select(found == SOME_VISIBLE, -1, 0)
                _store_rows(transposed, tile, bits.shape[2], [[word] * 4] * 4)


def _transposed_words(bits: cute.Tensor, tile: Patch) -> list[list[Int32]]:
    sources, group = [], quotient(tile.row, GROUP)
    for place in range(4):
        row = minimum(tile.group * GROUP + _column(ptx.lane(), place), bits.shape[2] - 1)
        address = gmem.address_of(bits, (tile.batch, tile.head, row, group, 0))
        sources.append(ptx.load(address, Int32, 4))
    return [[_transpose_bits(words[place]) for words in sources] for place in range(4)]


def _transpose_bits(word: Int32) -> Int32:
    """Bit `b` of lane `l` trades places with bit `l` of lane `b`, in blocks of halving size."""
    for size, low in (16, 0xFFFF), (8, 0xFF00FF), (4, 0xF0F0F0F), (2, 0x33333333), (1, 0x55555555):
        other, is_lower = cute.arch.shuffle_sync_bfly(word, size), (ptx.lane() & size) == 0
        own = select(is_lower, low, ~low)
        word = word & own | select(is_lower, other << size, other >> size) & ~own
    return word


def _store_rows(bits: cute.Tensor, tile: Patch, cols: Int32, rows: list[list[Int32]]) -> None:
    kept = [tile.kept(cols, place) for place in range(4)]
    for place, words in enumerate(rows):
        row = tile.row + _column(ptx.lane(), place)
        tile.store(bits, row, 0, [word & keep for word, keep in zip(words, kept, strict=True)])


class ListBlocks:
    """Lists, for each tile of rows, the blocks of columns that the masks leave something of.

    One CTA writes one list. Its warps classify a block each at a time, and the first then closes
    the holes that hidden blocks leave. The attention kernel loads no other block, and masks only
    the partial ones.
    """

    def __init__(self, config: ListKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        lists = gmem.fake_tensor("int32", 4, align=4)
        return lists, Int32(0), Int32(0), fake_window(), fake_aux(self.config.features)

    @cute.jit
    def __call__(
        self,
        lists: cute.Tensor,
        q_len: Int32,
        k_len: Any,
        window: tuple,
        aux: tuple,
        stream: CUstream,
    ) -> None:
        config, options = self.config, self.config.features.restore(aux)
        extent = self.extent(q_len, k_len, Window(*window), options)
        masks = masks_of(options, config.transposed, config.forward)
        launch(
            self.kernel,
            (extent, masks, lists),
            config.name,
            ctas=lists.shape[0] * lists.shape[1] * lists.shape[2],
            threads=32 * LIST_WARPS,
            stream=stream,
            use_pdl=config.arch == 90,
        )

    def extent(self, q_len: Index, k_len: Any, window: Window, options: Options) -> Any:
        """What `locate` takes."""
        lengths = (k_len, q_len) if self.config.transposed else (q_len, k_len)
        return band_of(window, *lengths, self.config.transposed)

    def locate(
        self, extent: Any, batch: Index, head: Index, slot: Index
    ) -> tuple[Band, BlockStart]:
        """The band and the corner of a list's tile."""
        row = slot * self.config.tile[0]
        return extent, BlockStart(batch, head, row, 0, extent.rows, extent.cols)

    @cute.kernel
    def kernel(self, extent: Any, masks: tuple, lists: cute.Tensor) -> None:
        if const_expr(self.config.arch == 90):
            follow_previous_kernel()
        tile, index = self.config.tile, cute.arch.block_idx()[0]
        head, slot = quotient(index, lists.shape[2]), remainder(index, lists.shape[2])
        batch, head = quotient(head, lists.shape[1]), remainder(head, lists.shape[1])
        start = gmem.address_of(lists, (batch, head, slot, 0))

        band, corner = self.locate(extent, batch, head, slot)
        first, count = band.blocks(corner.row, tile)
        for i in cutlass.range(ptx.warp(), count, LIST_WARPS, unroll=2):
            # Counted from the causal diagonal.
            col = (first + select(self.config.transposed, i, count - 1 - i)) * tile[1]
            entry = self.classify(extent, masks, corner._replace(col=col))
            ptx.store(start + Int64(4 + 4 * i), [entry], when=ptx.lane() == 0)
        cute.arch.sync_threads()
        self.review(extent, masks, corner, (start + 4, count))
        if ptx.warp() == 0:
            ptx.store(start, [self.close_holes(start + 4, count)], when=ptx.lane() == 0)

    def classify(self, extent: Any, masks: tuple[Mask, ...], start: BlockStart) -> Index:
        some, every = True, True
        for mask in masks:
            in_part, in_whole = mask.classify(start, self.config.tile)
            some, every = in_part & some, in_whole & every
        return select(some, start.col + select(every, 0, 1), HIDDEN)

    def review(self, extent: Any, masks: tuple, tile: BlockStart, listed: tuple) -> None:
        """By all threads, once the list has its entries. `listed` is their address and count."""

    @cute.jit
    def close_holes(self, entries: Int64, count: Index) -> Index:
        lane, kept = ptx.lane(), Int32(0)
        for i in cutlass.range(0, count, 32, unroll=1):
            entry = Int32(HIDDEN)
            if i + lane < count:
                entry = ptx.load(entries + Int64(4 * (i + lane)), Int32)[0]
            keepers = Int32(cute.arch.vote_ballot_sync(entry >= 0))
            place = kept + Int32(cute.arch.popc(keepers & ptx.low_bits(lane)))
            ptx.store(entries + Int64(4 * place), [entry], when=entry >= 0)
            kept += Int32(cute.arch.popc(keepers))
        return kept
