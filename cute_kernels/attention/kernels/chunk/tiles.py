"""A sequence's rows in tiles, and a tile's keys in splits.

A *row* is one token's query in one head. The heads that share a KV head take turns along the rows,
so a tile reads each key once for all of them. One tile of one KV head with one split of its keys is
an *item*, which is what a CTA takes on.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Constexpr, Int32

from cute_kernels.attention.kernels.block_info import band_of
from cute_kernels.attention.kernels.mask import Band
from cute_kernels.attention.kernels.params import Window
from cute_kernels.attention.kernels.seqlen import Sequence, Sequences
from cute_kernels.device.integers import (
    Divisor,
    Flag,
    Index,
    ceil_div,
    clamp,
    maximum,
    minimum,
    quotient,
    remainder,
    select,
)


class Record(NamedTuple):
    """Stands for one item in each KV head."""

    batch: Index
    tile: Index
    split: Index
    splits: Index
    slot: Index  # of its partials, or -1 if the tile has a single split
    extents: tuple[Index, ...]  # the last four of `Item`


class Item(NamedTuple):
    """All integers, so that one warp can pass it to the others."""

    batch: Index = 0
    kv_head: Index = 0
    first_row: Index = 0
    last_block: Index = 0  # where it starts: the nearest keys tend to have the highest scores
    blocks: Index = 0
    slot: Index = 0
    q_start: Index = 0
    q_len: Index = 0
    k_start: Index = 0
    k_len: Index = 0

    @property
    def follows(self) -> Flag:
        """Whether its CTA carries sums from the segment before."""
        return (self.slot < 0) & (~self.slot & 1 != 0)

    @property
    def goes_on(self) -> Flag:
        """Whether it carries them on to the next."""
        return self.slot < -2


@dataclass(frozen=True)
class Tiles:
    sequences: Sequences
    window: Window
    tree_columns: Any  # of a tree mask; a sequence with more queries is causal
    group: Divisor  # query heads for each KV head
    kv_heads: Divisor
    shape: Constexpr[tuple[int, int]]  # rows, and the keys of a block
    segment: Constexpr[int]  # as in `ChunkKernel`

    def count(self, q_len: Index) -> Index:
        return ceil_div(q_len * self.group.value, self.shape[0])

    def band(self, q_len: Index, k_len: Index) -> Band:
        window = self.window
        if self.tree_columns is not None:
            window = window._replace(right=select(q_len > self.tree_columns, 0, window.right))
        return band_of(window, q_len, k_len, False)

    def tokens(self, first_row: Index, q_len: Index) -> tuple[Index, Index]:
        """A tile's first, and how many it has rows of."""
        top, bottom = (self.group.divmod(first_row + i)[0] for i in (0, self.shape[0] - 1))
        return top, minimum(bottom + 1, q_len) - top

    def blocks(self, tile: Index, q_len: Index, k_len: Index) -> tuple[Index, Index]:
        """The first that a tile sees, and how many."""
        top, count = self.tokens(tile * self.shape[0], q_len)
        return self.band(q_len, k_len).blocks(top, (count, self.shape[1]))

    def extents(self, batch: Index) -> tuple[Index, ...]:
        queries = self.sequences.queries.sequence(batch)
        sides = queries, self.sequences.keys_of(queries)
        return tuple(
            Int32(0 if x is None else x) for side in sides for x in (side.start, side.length)
        )

    def item(self, record: Record, kv_head: Index) -> Item:
        first, count = self.blocks(record.tile, *record.extents[1::2])
        start, blocks = part_of(count, record.split, record.splits)
        if self.segment:
            own = self._in_segment(first, count, record.split)
            start, blocks = (
                select(record.splits > 1, *x) for x in zip(own, (0, count), strict=True)
            )
        slot = record.slot * self.kv_heads.value + kv_head * self.slots(record.extents[1])
        slot = select(record.slot < 0, -1, slot)
        # The tokens before the first offset are sequence -1, which no table has a row for.
        place = maximum(record.batch, 0), kv_head, record.tile * self.shape[0]
        return Item(*place, first + start + blocks - 1, blocks, slot, *record.extents)

    def slots(self, q_len: Index) -> Index:
        """That one partial of a sequence takes."""
        return minimum(q_len * self.group.value, self.shape[0]) if self.segment else 1

    def segments(self, first: Index, blocks: Index) -> Index:
        """That some blocks meet. No block counts as one."""
        last = first + maximum(blocks, 1) - 1
        return quotient(last, self.segment) - quotient(first, self.segment) + 1

    def links(self, item: Item) -> Index:
        """The segments that the item's CTA takes in turn."""
        return self.segments(item.last_block + 1 - item.blocks, item.blocks)

    def link(self, item: Item, number: Index) -> Item:
        """One of those, as an item of its own."""
        first = item.last_block + 1 - item.blocks
        start, blocks = self._in_segment(first, item.blocks, number)
        slot = item.slot - select(number > 0, 1, 0) - select(start + blocks < item.blocks, 2, 0)
        return item._replace(last_block=first + start + blocks - 1, blocks=blocks, slot=slot)

    def _in_segment(self, first: Index, count: Index, number: Index) -> tuple[Index, Index]:
        """As `part_of`, for the `number`-th segment that the blocks meet."""
        edge = number * self.segment - remainder(first, self.segment)
        start, end = clamp(edge, 0, count), clamp(edge + self.segment, 0, count)
        return start, end - start

    def streams(self, q_len: Index) -> Flag:
        """Whether a sequence has one tile, so each key is read once and memory is the limit."""
        return q_len * self.group.value <= self.shape[0]

    def sides(self, item: Item) -> tuple[Sequence, Sequence]:
        """Its queries and its keys."""
        q_start = item.q_start if self.sequences.is_packed else None
        k_start = None if self.sequences.keys.offsets is None else item.k_start
        return Sequence(item.batch, q_start, item.q_len), Sequence(item.batch, k_start, item.k_len)

    def row(self, item: Item, row: Index) -> tuple[Index, Index]:
        """The token and the head of one of the tile's."""
        token, head = self.group.divmod(item.first_row + row)
        return token, item.kv_head * self.group.value + head


def part_of(count: Index, part: Index, parts: Index) -> tuple[Index, Index]:
    """Where it starts, and its size."""
    each = quotient(count, parts)
    longer = count - each * parts
    return part * each + minimum(part, longer), each + select(part < longer, 1, 0)
