"""Attention by `indices`. Each query token counts as a sequence with the keys that it names.

So a tile holds one token's heads, all tiles have as many blocks, and the keys are gathered.
"""

from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

from cutlass import cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.tiles import Item, Record, Tiles
from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.mask import Bits, column_bits
from cute_kernels.attention.kernels.paged_kv import Token
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, maximum, quotient

AHEAD = 64  # indices, which are fetched to L1


@dataclass(frozen=True)
class OneToken:
    """In place of an item's `Sequence` of queries."""

    batch: Index
    token: Index

    def place(self, token: Index, head: Index) -> tuple[Index, Index, Index, int]:
        return self.batch, self.token, head, 0


@dataclass(frozen=True)
class SparseTiles(Tiles):
    """A record's `batch` numbers the tokens.

    An item's is the real sequence, its `q_start` the token, and its `k_start` the cached length.
    """

    def item(self, record: Record, kv_head: Index) -> Item:
        batch = quotient(record.batch, self.sequences.queries.tokens)
        token = record.batch - batch * self.sequences.queries.tokens
        owner, _ = self.sequences.queries.owner(batch, token)
        item = super().item(record, kv_head)
        length = self.sequences.keys_of(owner).length
        return item._replace(batch=maximum(owner.batch, 0), q_start=token, k_start=length)

    def sides(self, item: Item) -> tuple[Any, Any]:
        return OneToken(0 if self.sequences.is_packed else item.batch, item.q_start), None


@dataclass(frozen=True)
class SparseParams(Params):
    indices: cute.Tensor

    def is_seen(self, item: Item, key: Index) -> Flag:
        position = gmem.read(self.indices, self._place(item, key))
        return (key < item.k_len) & (position >= 0) & (position < item.k_start)

    def token(self, item: Item, key: Index, exists: Flag) -> Token:
        position = gmem.read(self.indices, self._place(item, key))
        ptx.prefetch(gmem.nearest_address(self.indices, self._place(item, maximum(key - AHEAD, 0))))
        return self.paged_kv.token(item.batch, item.kv_head, maximum(position, 0), exists)

    def _is_partial(self, item: Item, block: Index) -> Flag:
        keys = [block + first + ptx.lane() for first in range(0, self.config.tile.keys, 32)]
        return cute.arch.vote_all_sync(reduce(and_, [self.is_seen(item, x) for x in keys])) ^ True

    def _allowed(self, item: Item, coords: Coords) -> list[Bits]:
        return [column_bits(coords, lambda key: self.is_seen(item, key))]

    def _place(self, item: Item, key: Index) -> tuple[Index, ...]:
        return *self.tiles.sides(item)[0].place(0, 0)[:2], key
