"""Which scores are visible. All masks intersect.

A kernel's score tile has rows and columns: queries and keys, or the reverse where it holds keys.

Every kernel has a `Band`, which is arithmetic. The others follow `Mask`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from typing import Any, Protocol

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.attention.kernels.config import CELL
from cute_kernels.attention.kernels.coords import BlockStart, Coords
from cute_kernels.attention.kernels.mask_function import MaskFunction
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kernels.seqlen import Sequence
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import (
    Flag,
    Index,
    ceil_div,
    clamp,
    maximum,
    minimum,
    quotient,
    select,
)
from cute_kernels.device.lowering import Function
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile

# Bit `c % 32` of the word at `(r, c // 32)` stands for a thread's `r`-th row and `c`-th column.
LOWEST_SUM = -(2**22)  # among sums of int8 products, it stands for -inf
Bits = dict[tuple[int, int], Int32]


class Mask(Protocol):
    """A whole warp calls each method."""

    def classify(self, start: BlockStart, tile: tuple[int, int]) -> tuple[Flag, Flag]:
        """Whether some of a block is visible, and whether all is. `ListBlocks` asks ahead."""

    def visible(self, coords: Coords) -> Bits:
        """This thread's part of a block that is visible in part."""


def words_of(warp_tile: WarpTile) -> list[tuple[int, int]]:
    return [(r, word) for r in warp_tile.thread_rows for word in range(-(-warp_tile.cols // 128))]


def hide(scores: Accumulator, visible: Bits, hidden: float) -> None:
    """Tests of constant bits cost less than comparisons: one instruction sets many predicates."""

    def bit(word: Int32, index: int) -> Flag:
        return word < 0 if index == 31 else (word & (1 << index)) != 0

    def hiding(score: Any, r: int, c: int) -> Any:
        value = Float32(hidden) if type(score) is Float32 else Int32(max(hidden, LOWEST_SUM))
        return select(bit(visible[r, c // 32], c % 32), score, value)

    scores.update(hiding)


@dataclass(frozen=True)
class Band:
    """In a matrix of `rows` x `cols`, row `i` sees the columns from `i + low` to `i + high`."""

    rows: Index
    cols: Index
    low: Index
    high: Index

    @property
    def T(self) -> "Band":
        return Band(self.cols, self.rows, -self.high, -self.low)

    def start(self, row: Index) -> Index:
        return maximum(row + self.low, 0)

    def end(self, row: Index) -> Index:
        return minimum(row + self.high + 1, self.cols)

    def blocks(self, first_row: Index, tile: tuple[int, int]) -> tuple[Index, Index]:
        """The first block of columns that a tile of rows sees, and how many it sees."""
        start, end = self.start(first_row), self.end(minimum(first_row + tile[0], self.rows) - 1)
        first, sees = quotient(start, tile[1]), (start < end) & (first_row < self.rows)
        return first, select(sees, ceil_div(maximum(end, 0), tile[1]) - first, 0)

    def covers(self, first_row: Index, rows: int, first_col: Index, cols: int) -> Flag:
        """Whether a rectangle is visible, as far as the matrix has its rows."""
        starts_inside = first_row + rows - 1 + self.low <= first_col
        return starts_inside & (first_col + cols <= self.end(first_row))

    def visible(self, coords: Coords, check_rows: bool) -> Bits:
        """With `check_rows`, rows past the end see nothing."""
        bits, col = {}, coords.warp_col
        for r, word in words_of(coords.warp_tile):
            row = coords.row(r)
            bits[r, word] = self.row_bits(row, col, word, row < self.rows if check_rows else True)
        return bits

    def row_bits(self, row: Index, first_col: Index, word: int = 0, exists: Flag = True) -> Int32:
        limits = row + self.low, select(exists, self.end(row), 0)
        counts = (thread_cols_before(x - first_col, ptx.lane() & 3) for x in limits)
        before, upto = (ptx.low_bits(maximum(count - 32 * word, 0)) for count in counts)
        return upto & ~before


def thread_cols_before(end: Index, quad_lane: Index) -> Index:
    """How many of a thread's columns lie before column `end`; not above 0 if `end` is not."""
    return 2 * (end >> 3) + clamp((end & 7) - 2 * quad_lane, 0, 2)


def masks_of(options: Options, transposed: bool, forward: bool) -> tuple[Mask, ...]:
    valid = (
        (options.kv_valid, options.q_valid) if transposed else (options.q_valid, options.kv_valid)
    )
    is_padded = any(side is not None for side in valid)
    masks: list[Mask] = [Padding(*valid, hides_rows=not forward)] * is_padded
    masks += [Segments(options.segment_ids)] * (options.segment_ids is not None)
    masks += [TensorMask(options.mask_bits, options.mask_cells)] * (options.mask_bits is not None)
    if options.mask_mod is not None:
        masks.append(MaskFunction(Function.of(*options.mask_mod), transposed))
    return tuple(masks)


def _read_run(tokens: cute.Tensor, batch: Index, first: Index, count: int) -> list[Int32]:
    """`count` tokens' values, spread over the warp."""
    offsets = (minimum(i + ptx.lane(), count - 1) for i in range(0, count, 32))
    return [gmem.read(tokens, (batch, first + offset)) for offset in offsets]


@dataclass(frozen=True)
class Padding:
    """A flag for each token, as (batch, tokens). Either side may have none.

    In the forward no row affects another. Padded rows are left to compute junk there and are zeroed
    at the end, so that they do not make every block of their tile partial.
    """

    rows: cute.Tensor | None
    cols: cute.Tensor | None
    hides_rows: Constexpr[bool]

    def classify(self, start: BlockStart, tile: tuple[int, int]) -> tuple[Flag, Flag]:
        some, every = True, True
        sides = (self.rows, start.row, self.hides_rows), (self.cols, start.col, True)
        for (valid, first, hides), count in zip(sides, tile, strict=True):
            if valid is not None:
                flags = [value != 0 for value in _read_run(valid, start.batch, first, count)]
                some = cute.arch.vote_any_sync(reduce(or_, flags)) & some
                if hides:
                    every = cute.arch.vote_all_sync(reduce(and_, flags)) & every
        return some, every

    def visible(self, coords: Coords) -> Bits:
        bits = dict.fromkeys(words_of(coords.warp_tile), Int32(-1))
        if self.cols is not None:
            bits = column_bits(coords, lambda col: gmem.read(self.cols, (coords.batch, col)) != 0)
        if self.rows is not None and self.hides_rows:
            for r, word in bits:
                valid = gmem.read(self.rows, (coords.batch, coords.row(r)))
                bits[r, word] = select(valid != 0, bits[r, word], 0)
        return bits


def column_bits(coords: Coords, is_visible: Callable[[Index], Flag]) -> Bits:
    """Of a mask that is the same in all rows."""

    def word_from(first: Index) -> Int32:
        """For each place in a quad, lane `c` reads that place's `c`-th column, and all vote."""
        lane, word = ptx.lane(), Int32(0)
        col = first + 8 * (lane >> 1) + (lane & 1)
        for place, flag in enumerate([is_visible(col + 2 * place) for place in range(4)]):
            word = select((lane & 3) == place, Int32(cute.arch.vote_ballot_sync(flag)), word)
        return word

    words = [word_from(coords.warp_col + col) for col in range(0, coords.warp_tile.cols, 128)]
    return {(r, word): words[word] for r, word in words_of(coords.warp_tile)}


@dataclass(frozen=True)
class Segments:
    """A token sees those with its own id. Blocks are told apart by their ranges of ids."""

    ids: cute.Tensor

    def classify(self, start: BlockStart, tile: tuple[int, int]) -> tuple[Flag, Flag]:
        ranges = []
        for first, count in (start.row, tile[0]), (start.col, tile[1]):
            ids = _read_run(self.ids, start.batch, first, count)
            ranges += [ptx.over_warp("min", reduce(minimum, ids))]
            ranges += [ptx.over_warp("max", reduce(maximum, ids))]
        row_low, row_high, col_low, col_high = ranges
        some = (row_low <= col_high) & (col_low <= row_high)
        return some, (row_low == col_high) & (col_low == row_high)

    def visible(self, coords: Coords) -> Bits:
        own = [
            gmem.read(self.ids, (coords.batch, coords.row(r))) for r in coords.warp_tile.thread_rows
        ]
        bits = {}
        for word, col in enumerate(range(0, coords.warp_tile.cols, 128)):
            first, count = coords.col(0) + col, min(coords.warp_tile.cols - col, 128) // 4
            for r, matches in enumerate(self._matches(own, coords.batch, first, count)):
                bits[r, word] = matches
        return bits

    @cute.jit
    def _matches(self, own: list[Int32], batch: Index, first: Index, count: int) -> list[Int32]:
        words = [Int32(0)] * len(own)
        for c in cutlass.range(count, unroll=4):
            other = gmem.read(self.ids, (batch, first + 8 * (c >> 1) + (c & 1)))
            words = _set_where_equal(words, own, other, Int32(1) << c)
        return words


def _set_where_equal(words: list[Int32], own: list[Int32], other: Int32, bit: Int32) -> list[Int32]:
    return [select(mine == other, word | bit, word) for word, mine in zip(words, own, strict=True)]


@dataclass(frozen=True)
class TensorMask:
    """Any mask, as `block_sparse` packs it: bits in the threads' order, and a summary of cells."""

    bits: cute.Tensor
    cells: cute.Tensor

    def classify(self, start: BlockStart, tile: tuple[int, int]) -> tuple[Flag, Flag]:
        # The lanes sample a grid of 8 x 4 points, close enough to meet every cell under the block.
        row = start.row + minimum((ptx.lane() >> 2) * CELL, tile[0] - 1)
        col = start.col + minimum((ptx.lane() & 3) * CELL, tile[1] - 1)
        cell = gmem.read(
            self.cells, (start.batch, start.head, quotient(row, CELL), quotient(col, CELL))
        )
        found = ptx.over_warp("or", cell)
        return (found & 1) != 0, (found & 2) == 0

    def visible(self, coords: Coords) -> Bits:
        bits = {}
        for r, word in words_of(coords.warp_tile):
            row, col = coords.row(r), coords.warp_col + 128 * word
            # A block whose width does not divide 128 may lie across two words.
            spanned = (0, 0) if 128 % coords.warp_tile.cols == 0 else (0, 1)
            at = [
                (coords.batch, coords.head(r), row, (col >> 7) + i, ptx.lane() & 3) for i in spanned
            ]
            low = gmem.read(self.bits, at[0])
            high = gmem.read(self.bits, at[1]) if spanned[1] else low
            text = "shf.r.wrap.b32 $0, $1, $2, $3;"
            (bits[r, word],) = ptx.asm(text, [low, high, col >> 2], [Int32], pure=True)
        return bits


@dataclass(frozen=True)
class Tree:
    """Which of its sequence's last `q_len` keys a query sees. It sees all earlier ones."""

    flags: cute.Tensor  # (batch, queries, columns)
    queries: Sequence
    first: Index  # the key of column 0

    def visible(self, coords: Coords) -> Bits:
        bits = {}
        for r, word in words_of(coords.warp_tile):
            count = min(coords.warp_tile.cols - 128 * word, 128) // 4
            bits[r, word] = self._word(coords.row(r), coords.col(0) + 128 * word, count)
        return bits

    @cute.jit
    def is_seen(self, key: Index, band: Band) -> Flag:
        """By any query that has it in reach. Its own comes first, and as a rule ends the search."""
        row, end = maximum(key - band.high, 0), minimum(key - band.low + 1, band.rows)
        seen = (key < self.first) | (key >= band.cols) | self._sees(key - self.first, key)
        while (seen ^ True) & (row < end):
            row, seen = row + 1, self._sees(row, key)
        return seen

    @cute.jit
    def _word(self, row: Index, first_col: Index, count: int) -> Int32:
        word = Int32(0)
        for c in cutlass.range(count, unroll=4):
            key = first_col + 8 * (c >> 1) + (c & 1)
            word |= select((key < self.first) | self._sees(row, key), Int32(1) << c, 0)
        return word

    def _sees(self, row: Index, key: Index) -> Flag:
        batch, token, _, _ = self.queries.place(maximum(row, 0), 0)
        return gmem.read(self.flags, (batch, token, maximum(key - self.first, 0))) != 0
