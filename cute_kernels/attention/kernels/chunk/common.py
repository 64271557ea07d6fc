"""A chunk call as its kernels see it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Constexpr, cute

from cute_kernels.attention.kernels.block_info import diagonal
from cute_kernels.attention.kernels.chunk.config import ChunkKernel
from cute_kernels.attention.kernels.chunk.results import Results
from cute_kernels.attention.kernels.chunk.tiles import Item, Tiles
from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.dropout import Dropout
from cute_kernels.attention.kernels.mask import Bits, Mask, Tree, hide
from cute_kernels.attention.kernels.paged_kv import PagedKV, Token
from cute_kernels.attention.kernels.score_mod import ScoreMod
from cute_kernels.attention.kernels.softmax import INFINITY, Scale
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, remainder, select
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator


@dataclass(frozen=True)
class Params:
    """A block is known by its first key."""

    tiles: Tiles
    schedule: Any  # `Uniform` or `Listed`
    q: cute.Tensor
    paged_kv: PagedKV
    scale: Scale
    score_mods: tuple[ScoreMod, ...]
    masks: tuple[Mask, ...]  # that read tensors; without lists they are asked of every block
    dropout: Dropout | None
    readers: Divisor | None  # where heads may not share a tile: how many tiles read one KV head
    q_valid: Any
    kv_valid: Any
    tree_mask: Any
    results: Results
    config: Constexpr[ChunkKernel]

    def count(self) -> Index:
        """Of the items."""
        return self.schedule.counts()[0]

    def item(self, index: Index) -> Item:
        number, kv_head = self.tiles.kv_heads.divmod(index)
        return self.tiles.item(self.schedule.record(number), kv_head)

    def block(self, item: Item, i: Index) -> Index:
        return (item.last_block - i) * self.config.tile.keys

    # For those that load.

    def first_key(self, item: Item, i: Index) -> Index:
        return self.block(item, i)

    @cute.jit
    def load_queries(self, tile: SmemTile, item: Item, warp: Index, warps: int) -> None:
        """Starts this warp's part. Rows that do not exist, or are padding, are zeros."""
        run = math.gcd(tile.lines // warps, 32)
        for first in cutlass.range(warp * run, tile.lines, warps * run, unroll=1):
            query = self._query(item, first + remainder(ptx.lane(), run))
            query.copy_block(self.q, tile.rows(first, run), 32, when=True)

    def fetch_queries_to_l2(self, item: Item, when: Flag) -> None:
        for first in range(0, self.config.tile.queries, 32):
            self._query(item, first + ptx.lane()).fetch_to_l2(self.q, when)

    def _query(self, item: Item, row: Index) -> Token:
        place, exists = self.results.place(item, row)
        if self.q_valid is not None:
            exists &= gmem.read(self.q_valid, place[:2]) != 0
        return Token(place, exists)

    def seen_range(self, item: Item) -> tuple[Index, Index]:
        """The keys within reach of the sequence's queries."""
        band = self.tiles.band(item.q_len, item.k_len)
        return band.start(0), band.end(item.q_len - 1)

    def is_seen(self, item: Item, key: Index) -> Flag:
        """If not, it may be NaN."""
        start, end = self.seen_range(item)
        seen = (key >= start) & (key < end)
        if self.kv_valid is not None:
            seen &= gmem.read(self.kv_valid, (item.batch, key)) != 0
        if self.tree_mask is not None:
            seen &= self._tree(item).is_seen(key, self.tiles.band(item.q_len, item.k_len))
        return seen

    def may_be_unseen(self, item: Item, block: Index) -> Flag:
        start, end = self.seen_range(item)
        unseen = (block < start) | (block + self.config.tile.keys > end)
        return unseen | (self.kv_valid is not None) | self._meets_tree(item, block)

    def kv_head(self, item: Item) -> Index:
        return item.kv_head if self.readers is None else self.readers.divmod(item.kv_head)[0]

    def token(self, item: Item, key: Index, exists: Flag) -> Token:
        batch, key, head, _ = self.tiles.sides(item)[1].place(key, self.kv_head(item))
        return self.paged_kv.token(batch, head, key, exists)

    def seen_token(self, item: Item, key: Index) -> Token:
        return self.token(item, key, self.is_seen(item, key))

    # For those that multiply.

    def apply_mods_and_mask(self, scores: Accumulator, item: Item, block: Index) -> None:
        """From Q·Kᵀ to what the softmax takes."""
        self._mask(
            scores, item, self._apply_mods(scores, item, block), self._is_partial(item, block)
        )

    def _apply_mods(self, scores: Accumulator, item: Item, block: Index) -> Coords:
        group, shift = self.tiles.group, diagonal(self.tiles.window, item.q_len, item.k_len)
        place = item.batch, item.kv_head * group.value, item.first_row, block
        first_query = item.k_len - item.q_len if "lengths" in self.config.cache else None
        coords = Coords(scores.warp_tile, *place, shift, group=group, first_query=first_query)
        self.scale.apply_ahead(scores)
        for score_mod in self.score_mods:
            score_mod.apply(scores, coords)
        return coords

    def drop(self, weights: Accumulator, item: Item, block: Index) -> None:
        if self.dropout:
            coords = Coords(weights.warp_tile, item.batch, item.kv_head, item.first_row, block)
            hide(weights, self.dropout.kept(coords), 0.0)

    @cute.jit
    def _mask(self, scores: Accumulator, item: Item, coords: Coords, partial: Flag) -> None:
        band, (top, tokens) = (
            self.tiles.band(item.q_len, item.k_len),
            self.tiles.tokens(item.first_row, item.q_len),
        )
        covered = band.covers(top, tokens, coords.first_col, self.config.tile.keys)
        if (covered ^ True) | partial:
            ptx.keep_branch()
            self._hide(scores, item, replace(coords, first_row=ptx.here(coords.first_row)))

    def _hide(self, scores: Accumulator, item: Item, coords: Coords) -> None:
        visible = self.tiles.band(item.q_len, item.k_len).visible(coords, check_rows=False)
        for allowed in self._allowed(item, coords):
            visible = {at: visible[at] & bits for at, bits in allowed.items()}
        hide(scores, visible, -INFINITY)

    def _is_partial(self, item: Item, block: Index) -> Flag:
        """Whether a mask that reads a tensor may hide some of it."""
        return len(self.masks) > 0 or self._meets_tree(item, block)

    def _allowed(self, item: Item, coords: Coords) -> list[Bits]:
        """By each mask that reads a tensor."""
        masks: list[Any] = [*self.masks, *([] if self.tree_mask is None else [self._tree(item)])]
        return [mask.visible(coords) for mask in masks]

    def _tree(self, item: Item) -> Tree:
        """For a sequence that is too long for the mask, it starts past every key."""
        first = select(item.q_len > self.tiles.tree_columns, 2**30, item.k_len - item.q_len)
        return Tree(self.tree_mask, self.tiles.sides(item)[0], first)

    def _meets_tree(self, item: Item, block: Index) -> Flag:
        return self.tree_mask is not None and block + self.config.tile.keys > self._tree(item).first
