"""Which items there are, and in which order CTAs take them: by arithmetic, or from `plan`'s lists.

Hopper's CTAs claim items until `next` gives -1. Its `state` starts at 0.
"""

from dataclasses import dataclass

from cutlass import Int32, Int64, cute

from cute_kernels.attention.kernels.chunk.config import HEADER, RECORD
from cute_kernels.attention.kernels.chunk.tiles import Record
from cute_kernels.attention.kernels.work_queue import LAST_ROUNDS
from cute_kernels.device import counter, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, select


@dataclass(frozen=True)
class Uniform:
    """For sequences that are all alike."""

    counter: Int64
    batch: Index
    kv_heads: Index
    extents: tuple[Index, ...]
    tiles: Divisor  # of a sequence
    splits: Divisor
    slots: Index = 1  # of a partial

    def counts(self) -> tuple[Index, Index]:
        """Of the items, and of the records to `merge`."""
        tiles = self.batch * self.tiles.value
        return tiles * self.splits.value * self.kv_heads, select(self.splits.value > 1, tiles, 0)

    def record(self, number: Index) -> Record:
        rest, split = self.splits.divmod(number)
        (batch, rank), splits = self.tiles.divmod(rest), self.splits.value
        slot = select(splits > 1, number * self.slots, -1)
        return Record(batch, self.tiles.value - 1 - rank, split, splits, slot, self.extents)

    def merge(self, number: Index) -> Record:
        """The first record of a tile that has several."""
        return self.record(number * self.splits.value)

    @cute.jit
    def next(self, state: Index) -> tuple[Index, Index]:
        """The first round is dealt, unless so many follow that a late CTA could be spared."""
        count, ctas, index = self.counts()[0], cute.arch.grid_dim()[0], cute.arch.block_idx()[0]
        dealt = select(count > LAST_ROUNDS * ctas, 0, ctas)
        if (state > 0) | (dealt == 0):
            index = count
            if count > ctas:
                index = dealt + counter.claim(self.counter, count - dealt + ctas, state < 2)
        return select(index < count, index, -1), state + 1


@dataclass(frozen=True)
class Listed:
    """The workspace starts with a header, then every record, then the records to `merge`.

    The header has the counts, then a counter for each of two queues, where the second starts, and
    how many CTAs begin with the first. That one has the sequences that compute most, and the second
    those that stream. So the tensor cores and memory are busy at the same time.
    """

    workspace: Int64
    room: Index  # for records

    def counts(self) -> tuple[Index, Index]:
        items, merges = ptx.load(self.workspace, Int32, 2)
        return items, merges

    def record(self, number: Index) -> Record:
        first, extents = (ptx.load(self._address(number) + i, Int32, 4) for i in (0, 16))
        batch, tile, both, slot = first
        return Record(batch, tile, both & 0xFFFF, both >> 16, slot, tuple(extents))

    def merge(self, number: Index) -> Record:
        return self.record(self.room + number)

    @cute.jit
    def next(self, state: Index) -> tuple[Index, Index]:
        """`state` is the number of queues that this CTA has found empty."""
        count, (second, ctas) = self.counts()[0], ptx.load(self.workspace + 16, Int32, 2)
        index = Int32(-1)
        while (index < 0) & (state < 2):
            streams = (cute.arch.block_idx()[0] >= ctas) ^ (state == 1)
            address = self.workspace + Int64(select(streams, 12, 8))
            text = "atom.relaxed.gpu.global.add.s32 $0, [$1], 1;"
            found = ptx.asm(text, [address], updates=[Int32(0)], when=ptx.lane() == 0)[0]
            found = cute.arch.make_warp_uniform(found)
            index = select(found < select(streams, count, second), found, -1)
            state += Int32(index < 0)
        return index, state

    def write_header(self, items: Index, merges: Index, second: Index, ctas: Index) -> None:
        ptx.store(self.workspace, [items, merges, 0, second])
        ptx.store(self.workspace + 16, [second, ctas])

    def write(self, number: Index, record: Record, when: Flag) -> None:
        words = [record.batch, record.tile, record.splits << 16 | record.split, record.slot]
        ptx.store(self._address(number), words, when=when)
        ptx.store(self._address(number) + 16, record.extents, when=when)

    def _address(self, number: Index) -> Int64:
        return self.workspace + 4 * (HEADER + RECORD * Int64(number))
