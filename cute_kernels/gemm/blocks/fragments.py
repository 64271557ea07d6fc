"""Matrices held in registers.

`wgmma` and `mma.sync` lay them out alike. A warp holds strips of 16 rows. Lane `l` has rows `l / 4`
and `l / 4 + 8` of each strip, and in each group of 8 columns the two from `2 * (l % 4)`. So four
neighbouring lanes (a quad) share a row, and code written against this file serves both.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from cutlass import Constexpr, Float16, Float32, Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Index
from cute_kernels.device.registers import Registers
from cute_kernels.device.smem import SmemTile


@dataclass(frozen=True)
class WarpTile:
    """The part of a tile that one warp holds."""

    first_row: Index
    first_col: Index
    strips: int
    pitch: int  # rows from one strip to the next
    cols: int

    @property
    def height(self) -> int:
        """Rows from the first strip's first to the last strip's last."""
        return (self.strips - 1) * self.pitch + 16

    @property
    def thread_rows(self) -> range:
        return range(2 * self.strips)

    @property
    def thread_cols(self) -> range:
        return range(self.cols // 4)

    def row(self, r: int) -> Index:
        """The tile's row that is this thread's `r`-th."""
        return self.first_row + (ptx.lane() >> 2) + (r // 2 * self.pitch + r % 2 * 8)

    def col(self, c: int) -> Index:
        """The tile's column that is this thread's `c`-th."""
        return self.first_col + 2 * (ptx.lane() & 3) + (c // 2 * 8 + c % 2)

    def squares(self) -> Iterator[tuple[int, int]]:
        """The strip and first column of every 16 x 16 square."""
        return ((strip, col) for strip in range(self.strips) for col in range(0, self.cols, 16))


@dataclass(frozen=True)
class Accumulator:
    """A warp tile of sums. `acc[r, c]` is a thread's `r`-th row and `c`-th column."""

    values: Constexpr[Registers]  # in the instructions' order
    warp_tile: Constexpr[WarpTile]
    strip_size: int  # registers from one strip to the next

    @staticmethod
    def empty(warp_tile: WarpTile, kind: Any = Float32) -> "Accumulator":
        size = warp_tile.cols // 2
        return Accumulator(Registers.empty(warp_tile.strips * size, kind), warp_tile, size)

    def piece(self, row: int, rows: int, col: int, cols: int) -> "Accumulator":
        """The same registers, for some rows of the MMA unit's and some columns."""
        whole = self.warp_tile
        first, strips = row // whole.pitch, rows // whole.pitch
        part = WarpTile(whole.first_row + row, whole.first_col + col, strips, whole.pitch, cols)
        values = self.values.after(first * self.strip_size + col // 2)
        return Accumulator(values, part, self.strip_size)

    def __getitem__(self, at: tuple[int, int]) -> Float32:
        return self.values[self._index(*at)]

    def __setitem__(self, at: tuple[int, int], value: Float32) -> None:
        self.values[self._index(*at)] = value

    def _index(self, r: int, c: int) -> int:
        return r // 2 * self.strip_size + c // 2 * 4 + r % 2 * 2 + c % 2

    def row(self, r: int) -> list[Float32]:
        return [self[r, c] for c in self.warp_tile.thread_cols]

    def all(self) -> list[Float32]:
        return [x for r in self.warp_tile.thread_rows for x in self.row(r)]

    def set_all(self, values: list[Float32]) -> None:
        places = product(self.warp_tile.thread_rows, self.warp_tile.thread_cols)
        for at, value in zip(places, values, strict=True):
            self[at] = value

    def update(self, function: Callable[[Float32, int, int], Float32]) -> None:
        """Sets every element to `function(element, r, c)`."""
        for r in self.warp_tile.thread_rows:
            for c in self.warp_tile.thread_cols:
                self[r, c] = function(self[r, c], r, c)

    def pin(self) -> None:
        """Keeps the compiler from moving what computes or reads these values past this point."""
        for strip in range(self.warp_tile.strips):
            positions = self.positions(strip, 0, self.warp_tile.cols)
            values = ptx.asm("", updates=[self[at] for at in positions])
            for at, value in zip(positions, values, strict=True):
                self[at] = value

    def clear(self, zero: float = 0) -> None:
        for r, c in product(self.warp_tile.thread_rows, self.warp_tile.thread_cols):
            self[r, c] = self.values.kind(zero)

    @staticmethod
    def positions(strip: int, col: int, cols: int) -> list[tuple[int, int]]:
        """The `(r, c)` of `cols` columns of a strip, in the order that instructions take them."""
        groups = range(col // 8, (col + cols) // 8)
        return [(2 * strip + r, 2 * j + c) for j in groups for r in (0, 1) for c in (0, 1)]

    def square(self, dtype: Any, strip: int, col: int) -> list[Int32]:
        """A 16 x 16 square rounded to 16 bits, as the four words that `ldmatrix` would give."""
        values = [self[at] for at in self.positions(strip, col, 16)]
        return [ptx.pack(dtype, values[i], values[i + 1]) for i in range(0, 8, 2)]


@dataclass(frozen=True)
class HalfAccumulator(Accumulator):
    """Of fp16. For an even `c`, `acc[r, c]` is the word that holds that column and the next."""

    @staticmethod
    def empty(warp_tile: WarpTile, kind: Any = Int32) -> "HalfAccumulator":
        return HalfAccumulator(**vars(Accumulator.empty(warp_tile, kind)))

    @staticmethod
    def positions(strip: int, col: int, cols: int) -> list[tuple[int, int]]:
        return Accumulator.positions(strip, col, cols)[::2]

    def words(self, r: int) -> list[Int32]:
        return [self[r, c] for c in self.warp_tile.thread_cols[::2]]

    def set_words(self, r: int, words: list[Int32]) -> None:
        for i, word in enumerate(words):
            self[r, 2 * i] = word

    def update(self, function: Callable[[Float32, int, int], Float32]) -> None:
        for r, c in product(self.warp_tile.thread_rows, self.warp_tile.thread_cols[::2]):
            pair = [function(x, r, c + i) for i, x in enumerate(ptx.unpack(Float16, self[r, c]))]
            self[r, c] = ptx.pack(Float16, *pair)


@dataclass(frozen=True)
class Fragment:
    """A warp tile of 16-bit elements: the left operand of a product, held in registers."""

    words: cute.Tensor  # (4, cols / 16, strips)
    dtype: Any
    warp_tile: WarpTile

    @staticmethod
    def empty(dtype: Any, warp_tile: WarpTile) -> "Fragment":
        words = cute.make_rmem_tensor((4, warp_tile.cols // 16, warp_tile.strips), Int32)
        return Fragment(words, dtype, warp_tile)

    def square(self, strip: int, col: int) -> list[Int32]:
        return [self.words[i, col // 16, strip] for i in range(4)]

    def set_square(self, strip: int, col: int, words: list[Int32]) -> None:
        for i, word in enumerate(words):
            self.words[i, col // 16, strip] = word

    def all(self) -> list[Int32]:
        return [word for square in self.warp_tile.squares() for word in self.square(*square)]

    def set_all(self, words: list[Int32]) -> None:
        for i, square in enumerate(self.warp_tile.squares()):
            self.set_square(*square, words[4 * i : 4 * i + 4])

    def convert(self, source: Accumulator) -> None:
        """Makes one product's result the next one's operand. No value changes lanes."""
        for strip, col in self.warp_tile.squares():
            self.set_square(strip, col, source.square(self.dtype, strip, col))

    def load(self, tile: SmemTile) -> None:
        """Reads this warp's rows of a whole tile."""
        rows = tile.rows(self.warp_tile.first_row, self.warp_tile.height)
        for strip, col in self.warp_tile.squares():
            self.set_square(strip, col, load_square(rows, strip * self.warp_tile.pitch, col))

    def store(self, tile: SmemTile, stmatrix: bool) -> None:
        """Writes this warp's part of a whole tile. Only Hopper has `stmatrix`.

        A transposed tile needs it.
        """
        warp_tile, lane = self.warp_tile, ptx.lane()
        rows = tile.rows(warp_tile.first_row, warp_tile.height)
        part = rows.cols(warp_tile.first_col, warp_tile.cols)
        for strip, col in warp_tile.squares():
            row, words = strip * warp_tile.pitch, self.square(strip, col)
            if stmatrix:
                ptx.store_matrices(_square_address(part, row, col), words, part.transposed)
                continue
            for i, word in enumerate(words):
                step = (row + i % 2 * 8, col + i // 2 * 8)
                ptx.store(part.address_of(lane >> 2, (lane & 3) * 2, step), [word])


def over_quad(combine: Callable[[Float32, Float32], Float32], value: Float32) -> Float32:
    for distance in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


def load_square(tile: SmemTile, row: int, col: int, right: bool = False) -> list[Int32]:
    """The 16 x 16 square at `(row, col)`: its top left, bottom left, top right, bottom right.

    A word holds two neighbours in a row, or for the `right` operand of a product in a column. Of an
    8-bit tile it holds four, and the square is 32 deep.
    """
    return ptx.load_matrices(_square_address(tile, row, col), transposed=tile.transposed != right)


def _square_address(tile: SmemTile, row: int, col: int) -> Index:
    """Of the 16 bytes that this lane names to `ldmatrix` or `stmatrix`."""
    lane, chunk = ptx.lane(), 16 // tile.itemsize
    if tile.transposed:
        return tile.address_of((lane & 7) + (lane >> 4) * 8, (lane >> 3 & 1) * chunk, (col, row))
    return tile.address_of(lane & 15, (lane >> 4) * chunk, (row, col))
