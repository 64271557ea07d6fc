"""Under the masks that read tensors, a tile takes only the blocks of its list.

The lists are `ListBlocks`', for as many tokens as a tile has rows. The tiles of a group of heads
thus share one, and so the masks must be the same in those heads.
"""

from dataclasses import dataclass

from cutlass import cute

from cute_kernels.attention.kernels.block_info import list_entry, list_place
from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.tiles import Item, Record, Tiles, part_of
from cute_kernels.attention.kernels.seqlen import first_slot
from cute_kernels.device.integers import Index, minimum
from cute_kernels.gemm.blocks.fragments import Accumulator


@dataclass(frozen=True)
class MaskedTiles(Tiles):
    """An item's `last_block` is the place of its first entry."""

    lists: cute.Tensor

    def item(self, record: Record, kv_head: Index) -> Item:
        batch, slot = record.batch, self.group.divmod(record.tile)[0]
        if self.sequences.is_packed:
            batch, slot = 0, first_slot(batch + 1, record.extents[0], self.shape[0], 0) + slot
        place = list_place(self.lists, batch, kv_head, slot)
        start, blocks = part_of(list_entry(self.lists, place), record.split, record.splits)
        return super().item(record, kv_head)._replace(last_block=place + 1 + start, blocks=blocks)


@dataclass(frozen=True)
class MaskedParams(Params):
    """A block is known by its entry: its first key, plus 1 if it is partly hidden."""

    tiles: MaskedTiles

    def block(self, item: Item, i: Index) -> Index:
        return cute.arch.make_warp_uniform(list_entry(self.tiles.lists, item.last_block + i))

    def first_key(self, item: Item, i: Index) -> Index:
        """Ampere also asks for the block after the last."""
        return self.block(item, minimum(i, item.blocks - 1)) & ~1

    def apply_mods_and_mask(self, scores: Accumulator, item: Item, block: Index) -> None:
        partial = (block & 1 != 0) | self._meets_tree(item, block & ~1)
        self._mask(scores, item, self._apply_mods(scores, item, block & ~1), partial)

    def drop(self, weights: Accumulator, item: Item, block: Index) -> None:
        super().drop(weights, item, block & ~1)
