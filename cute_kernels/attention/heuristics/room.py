"""How far a chunk call's keys may be split, and the room that its records and partials need."""

from typing import NamedTuple

from cute_kernels.attention.heuristics.chunk import chunk_splits
from cute_kernels.attention.kernels.chunk.config import MIN_BLOCKS, SLOTS, SPLIT_COST, ChunkKernel
from cute_kernels.attention.kernels.decode.config import STATE
from cute_kernels.gemm.blocks.sizes import ceil_div

MOST_PARTIAL_BYTES = 2**27  # of a batch-invariant call; what would take more is not split
MOST_SEGMENTS = 2**15 - 1  # that a record can count


class Work(NamedTuple):
    batch: int
    packed: int  # sequences, or 0
    rows: int  # of one batch and KV head
    group: int
    kv_heads: int
    keys: int  # of a sequence, at most
    reach: int  # those of them that a tile sees

    def tiles(self, height: int) -> int:
        """At most. The tokens before the first offset and after the last have some too."""
        return self.batch * ceil_div(self.rows, height) + (self.packed and self.packed + 2)


class Room(NamedTuple):
    splits: int  # these three as in `Sizes`
    records: int
    slots: int
    listed: int  # the records, with those to merge


def room(config: ChunkKernel, work: Work, ctas: int) -> Room:
    tile, count = config.tile, ceil_div(work.rows, config.tile.queries)
    blocks = ceil_div(work.reach, tile.keys * tile.grain)
    if config.is_planned:
        tiles, most = work.tiles(tile.queries), SLOTS[config.arch] * ctas // work.kv_heads
        splits = max(min(blocks // MIN_BLOCKS, most), 1)
        slots = min(most, tiles * splits) * (splits > 1)
        return Room(splits, tiles + slots, slots, tiles + 2 * slots)
    parts = chunk_splits(work.batch * count * work.kv_heads, blocks, ctas)[0]
    return Room(count * parts, 0, work.batch * count * parts * (parts > 1), 0)


def room_by_segments(config: ChunkKernel, work: Work, ctas: int) -> Room:
    """A tile is split into all its segments, or not at all. Slots count rows."""
    tile, length = config.tile, config.segment * config.tile.keys
    segments = min(ceil_div(work.keys, length), ceil_div(work.reach, length) + 1)
    height, count = min(work.rows, tile.queries), ceil_div(work.rows, tile.queries)
    most = MOST_PARTIAL_BYTES // (4 * (config.v_dim + STATE) * work.kv_heads)
    if config.is_planned:
        # The plan shares the slots out by cost, and a short sequence needs twice its share.
        tiles, splits = work.tiles(tile.queries), min(segments, MOST_SEGMENTS)
        slots = min(most, 2 * tiles * (splits + 1) * height) * (splits > 1)
        partials = min(tiles * splits, slots // min(work.group, height))
        return Room(splits, tiles + partials, slots, 2 * tiles + partials)
    tiles, blocks = work.batch * count * work.kv_heads, ceil_div(work.reach, tile.keys)
    whole = ceil_div(tiles, ctas) * (blocks + tile.grain)
    apart = ceil_div(tiles * segments, ctas) * (config.segment + tile.grain * (1 + SPLIT_COST))
    slots = work.batch * count * segments * height
    pays = segments > 1 and apart < whole and slots <= most
    return Room(count * segments, 0, slots, 0) if pays else Room(count, 0, 0, 0)
