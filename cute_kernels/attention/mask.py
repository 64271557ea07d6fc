"""Which scores are visible.

A kernel's score tile has rows and columns: queries and keys, or the reverse where it holds keys.
"""

from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from cute_kernels.device import ptx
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
from cute_kernels.gemm.blocks.fragments import Accumulator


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
        first = quotient(start, tile[1])
        return first, select(start < end, ceil_div(maximum(end, 0), tile[1]) - first, 0)

    def covers(self, first_row: Index, rows: int, first_col: Index, cols: int) -> Flag:
        """Whether a rectangle is visible, as far as the matrix has its rows."""
        return (first_row + rows - 1 + self.low <= first_col) & (
            first_col + cols <= self.end(first_row)
        )

    @cute.jit
    def apply(
        self, scores: Accumulator, corner: tuple[Int32, Int32], hidden: float, check_rows: bool
    ) -> None:
        """Sets what is not visible to `hidden`; with `check_rows` also the rows past the end.

        A warp that sees all of its share only makes a few comparisons.
        """
        share = scores.share
        row, col = corner[0] + share.first_row, corner[1] + share.first_col
        exists = row + share.height <= self.rows if check_rows else True
        if not (self.covers(row, share.height, col, share.cols) & exists):
            ptx.keep_branch()
            self._hide(scores, ptx.here(corner[0]), col, Float32(hidden), check_rows)

    def _hide(
        self, scores: Accumulator, first_row: Int32, col: Int32, hidden: Float32, check_rows: bool
    ) -> None:
        # Tests of constant bits cost less than comparisons: one instruction sets many predicates.
        share, quad_lane, visible = scores.share, ptx.lane() & 3, {}
        for r in share.thread_rows:
            row = first_row + share.row(r)
            end = select(row < self.rows, self.end(row), 0) if check_rows else self.end(row)
            low, high = (thread_cols_before(x - col, quad_lane) for x in (row + self.low, end))
            for word, c in enumerate(share.thread_cols[::32]):
                before, upto = (ptx.low_bits(maximum(x - c, 0)) for x in (low, high))
                visible[r, word] = upto & ~before
        scores.update(lambda s, r, c: select(_bit(visible[r, c // 32], c % 32), s, hidden))


def thread_cols_before(end: Index, quad_lane: Index) -> Index:
    """How many of a thread's columns lie before column `end`; not above 0 if `end` is not."""
    return 2 * (end >> 3) + clamp((end & 7) - 2 * quad_lane, 0, 2)


def _bit(word: Int32, index: int) -> Flag:
    return word < 0 if index == 31 else (word & (1 << index)) != 0
