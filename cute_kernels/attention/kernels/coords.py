"""Which query, key and head a score in a thread's registers belongs to.

A tile's rows are queries, or keys where a backward pass holds keys. With packed GQA the heads that
share a KV head take turns along the rows. Masks, score mods and dropout ask `Coords`, and so serve
every kernel with one method. What is not asked for costs nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr

from cute_kernels.device.integers import Divisor, Index
from cute_kernels.gemm.blocks.fragments import WarpTile


class BlockStart(NamedTuple):
    """Of a block of one head's scores."""

    batch: Index
    head: Index
    row: Index
    col: Index
    rows: Index  # that the sequence has
    cols: Index
    first_query: Index | None = None  # as in `Coords`

    @property
    def T(self) -> "BlockStart":
        return BlockStart(self.batch, self.head, self.col, self.row, self.cols, self.rows)


@dataclass(frozen=True)
class Coords:
    """`r` and `c` count a thread's own rows and columns. Heads are query heads."""

    warp_tile: Constexpr[WarpTile]
    batch: Index
    first_head: Index
    first_row: Index  # of the block; with a `group`, among the packed rows
    first_col: Index
    diagonal: Index = 0  # the column that lies on the diagonal of row 0
    transposed: Constexpr[bool] = False
    group: Divisor | None = None  # the heads that are packed into the rows
    first_query: Index | None = None  # on a cache, the position there of the sequence's first

    def head(self, r: int) -> Index:
        if self.group is None:
            return self.first_head
        return self.first_head + self.group.divmod(self.first_row + self.warp_tile.row(r))[1]

    def row(self, r: int) -> Index:
        """Its position in the sequence."""
        row = self.first_row + self.warp_tile.row(r)
        return row if self.group is None else self.group.divmod(row)[0]

    def col(self, c: int) -> Index:
        return self.first_col + self.warp_tile.col(c)

    def q_idx(self, r: int, c: int) -> Index:
        return self.col(c) if self.transposed else self.row(r)

    def kv_idx(self, r: int, c: int) -> Index:
        return self.row(r) if self.transposed else self.col(c)

    @property
    def warp_col(self) -> Index:
        """The first column of the warp's part."""
        return self.first_col + self.warp_tile.first_col
