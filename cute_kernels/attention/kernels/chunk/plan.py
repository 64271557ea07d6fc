"""Lists the items of a call whose lengths only the device knows. One CTA does it.

It splits the keys of sequences that would hold up the rest, and puts the longest items first. The
splits depend on the lengths alone, so results repeat bit for bit although the order may not.

The *cost* of a tile is its blocks and one more, which is about the time to begin and end it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels.chunk.config import (
    MIN_BLOCKS,
    ROUNDS,
    SLOTS,
    SPLIT_COST,
    ChunkKernel,
    Sizes,
)
from cute_kernels.attention.kernels.chunk.schedule import Listed
from cute_kernels.attention.kernels.chunk.tiles import Record, Tiles
from cute_kernels.device import ptx, search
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
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.device.smem import SharedMemory

THREADS = 256
RANKS = 32  # of a queue, into which sequences are sorted: four for each halving of an item's cost
FEW = 2  # records, which a thread writes alone
SMEM_BYTES = 512

inverse = cute.arch.rcp_approx


class Totals(NamedTuple):
    """Over all sequences, in one KV head."""

    cost: Any
    streamed: Any  # the part of it in the second queue
    tiles: Any


class Demand(NamedTuple):
    """Of one sequence in one KV head."""

    extents: tuple[Index, ...]
    tiles: Index
    cost: Float32  # of the middle tile
    streams: Flag


class Entry(NamedTuple):
    """All that a sequence's records follow from."""

    batch: Index
    tiles: Index
    splits: Index
    first: Index  # record
    slot: Index  # its first, or -1
    merge: Index  # its first record among those to merge


def splits_among_equals(cost: Float32, ctas: Float32, most: Index) -> Index:
    """The best number if all tiles were like this one, which is due so many `ctas`.

    For `r` rounds it gets `r * ctas` splits, rounded down. So in any mix, the partials are at most
    `ROUNDS` for each CTA.
    """
    best, least = Int32(1), cute.math.ceil(inverse(ctas)) * cost
    for rounds in range(1, ROUNDS + 1):
        splits = clamp(Int32(ctas * float(rounds)), 1, most)
        each = (cost - 1.0) * inverse(Float32(splits)) + (1.0 + SPLIT_COST)
        time = cute.math.ceil(Float32(splits) * inverse(ctas)) * each
        best, least = select(time < least, splits, best), minimum(time, least)
    return best


@dataclass(frozen=True)
class Planner:
    tiles: Tiles
    listed: Listed
    sizes: Sizes
    grain: Constexpr[int]
    arch: Constexpr[int]  # only Hopper's CTAs claim their items, and so can have two queues

    @property
    def span(self) -> tuple[int, Index]:
        """Of the sequences' numbers. The tokens outside all packed ones count as two more."""
        outer = int(self.tiles.sequences.is_packed)
        return -outer, self.tiles.sequences.count + outer

    def demand(self, batch: Index) -> Demand:
        extents = self.tiles.extents(batch)
        _, q_len, _, k_len = extents
        is_skipped = (q_len <= self.sizes.skipped) & self.tiles.sequences.queries.is_real(batch)
        tiles = select(is_skipped | (batch >= self.span[1]), 0, self.tiles.count(q_len))
        blocks = ceil_div(self.tiles.blocks(tiles >> 1, q_len, k_len)[1], self.grain)
        return Demand(extents, tiles, Float32(blocks + 1), self.tiles.streams(q_len))

    def decide(self, demand: Demand, totals: Totals) -> tuple[Index, Index]:
        """The splits of a sequence's tiles, and its rank.

        Streams of uneven lengths fill each other's gaps, so they only need a bound. It is some
        half of a CTA's share, or more if the partials are large, and keeps those within `SLOTS`.
        """
        per_head = Float32(self.sizes.ctas) * inverse(Float32(self.tiles.kv_heads.value))
        ctas = demand.cost * inverse(totals.cost) * per_head * 1.00001
        most = clamp(quotient(Int32(demand.cost) - 1, MIN_BLOCKS), 1, self.sizes.splits)
        is_small = 2 * demand.extents[1] * self.tiles.group.value <= self.tiles.shape[0]
        bounded = minimum(Int32(ctas * select(is_small, SLOTS[self.arch] / 2, 1.4)) + 1, most)
        is_usual = cute.math.absf(demand.cost * totals.tiles - totals.cost) < 0.05 * totals.cost
        among_equals = splits_among_equals(demand.cost, ctas, most)
        splits = select(demand.streams & (is_usual ^ True), bounded, among_equals)
        if self.tiles.segment:
            is_uneven = demand.streams & (is_usual ^ True)
            splits = self._all_or_none(demand, totals, ctas, (is_uneven, bounded))
        rank = clamp(Int32(4.0 * ptx.log2(2.0 * Float32(splits) * inverse(ctas))), 0, RANKS - 1)
        return splits, rank + select(demand.streams, RANKS * (self.arch == 90), 0)

    def _all_or_none(self, demand: Demand, totals: Totals, ctas: Float32, uneven: Any) -> Index:
        """Of a sequence's segments. It has a share of the slots that follows its cost."""
        tiles, (_, q_len, _, k_len) = self.tiles, demand.extents
        count = tiles.segments(*tiles.band(q_len, k_len).blocks(0, (q_len, tiles.shape[1])))
        each = tiles.segment // self.grain + 1.0 + SPLIT_COST
        apart = cute.math.ceil(Float32(count) * inverse(ctas)) * each
        pays = select(uneven[0], uneven[1] > 1, apart < cute.math.ceil(inverse(ctas)) * demand.cost)
        needed = Float32(count) * Float32(tiles.slots(q_len)) * totals.cost
        fits = needed <= 0.999 * Float32(self.sizes.slots) * demand.cost
        return select(pays & fits & (count <= self.sizes.splits), count, 1)

    @cute.jit
    def totals(self, scratch: Int32) -> Totals:
        """By all threads. The sums have a fixed order."""
        cost, streamed, tiles = Float32(0.0), Float32(0.0), Float32(0.0)
        for batch in cutlass.range(
            self.span[0] + cute.arch.thread_idx()[0], self.span[1], THREADS, unroll=1
        ):
            demand = self.demand(batch)
            own = Float32(demand.tiles) * demand.cost
            cost, tiles = cost + own, tiles + Float32(demand.tiles)
            streamed += select(demand.streams, own, 0.0)
        sums = [_sum(x, 32) for x in (cost, streamed, tiles)]
        ptx.store(scratch + 16 * ptx.warp(), [*sums, Float32(0.0)], when=ptx.lane() == 0)
        cute.arch.sync_threads()
        parts = ptx.load(scratch + 16 * (ptx.lane() & (THREADS // 32 - 1)), Float32, 4)
        cost, streamed, tiles = [_sum(x, THREADS // 32) for x in parts[:3]]
        return Totals(maximum(cost, 1.0), streamed, tiles)

    def entry(
        self, batch: Index, demand: Demand, splits: Index, first: Index, taken: Int32
    ) -> Entry:
        """`taken` counts slots and merges. Only offsets that overlap can ask for too many."""
        tiles = demand.tiles
        slots = select(splits > 1, tiles * splits * self.tiles.slots(demand.extents[1]), 0)
        slot = _add(taken, slots)
        is_merged = (splits > 1) & (slot + slots <= self.sizes.slots)
        merge = self.listed.room + _add(taken + 4, select(is_merged, tiles, 0))
        return Entry(batch, tiles, splits, first, select(is_merged, slot, -1), merge)

    @cute.jit
    def write(self, entry: Entry, extents: tuple[Index, ...]) -> None:
        """By a whole warp, with a sequence in each lane. All lanes share in a long one."""
        count = entry.tiles * entry.splits
        for i in cutlass.range(select(count > FEW, 0, count), unroll=1):
            self._write(entry, extents, i)
        waiting = Int32(cute.arch.vote_ballot_sync(count > FEW))
        while waiting != 0:
            lane = ptx.asm("bfind.u32 $0, $1;", [waiting], [Int32], pure=True)[0]
            fields = [cute.arch.shuffle_sync(x, lane) for x in (*entry, *extents)]
            other = Entry(*fields[: len(entry)])
            for i in cutlass.range(ptx.lane(), other.tiles * other.splits, 32, unroll=1):
                self._write(other, tuple(fields[len(entry) :]), i)
            waiting ^= Int32(1) << lane

    def _write(self, entry: Entry, extents: tuple[Index, ...], i: Index) -> None:
        """The costliest tile comes first."""
        rank, is_merged = quotient(i, entry.splits), entry.slot >= 0
        slot = select(is_merged, entry.slot + i * self.tiles.slots(extents[1]), -1)
        split = i - rank * entry.splits
        record = Record(entry.batch, entry.tiles - 1 - rank, split, entry.splits, slot, extents)
        self.listed.write(entry.first + i, record, entry.first + i < self.listed.room)
        self.listed.write(entry.merge + rank, record, is_merged & (split == 0))

    def write_header(self, ends: list[Index], merges: Index, totals: Totals) -> None:
        """`ends` are those of the two queues, which get CTAs by their cost."""
        second, items = (minimum(end, self.listed.room) * self.tiles.kv_heads.value for end in ends)
        part = (totals.cost - totals.streamed) * inverse(totals.cost)
        ctas = Int32(part * Float32(self.sizes.ctas) + 0.9)
        self.listed.write_header(items, merges, second, ctas)


class Plan:
    def __init__(self, config: ChunkKernel) -> None:
        self.config = config

    def launch(self, tiles: Tiles, listed: Listed, sizes: Sizes, stream: CUstream) -> None:
        launch(
            self.kernel,
            (Planner(tiles, listed, sizes, self.config.tile.grain, self.config.arch),),
            self.config.name_of("plan"),
            ctas=1,
            threads=THREADS,
            stream=stream,
            smem=SMEM_BYTES,
            preferred_smem_carveout=100,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(self, planner: Planner) -> None:
        smem, thread = SharedMemory(SMEM_BYTES), cute.arch.thread_idx()[0]
        scratch, ranks = smem.take(THREADS // 2), smem.take(8 * RANKS + 16)
        taken = ranks + 8 * RANKS
        ptx.store(ranks + 4 * thread, [0], when=thread < 2 * RANKS + 2)
        if const_expr(self.config.arch == 90):
            follow_previous_kernel()
        totals = planner.totals(scratch)

        # A counting sort: the first pass counts each rank's records, and the second places them.
        ends = [Int32(0), Int32(0)]
        for places in cutlass.range(2, unroll=1):
            for first in cutlass.range(
                planner.span[0] + 32 * ptx.warp(), planner.span[1], THREADS, unroll=1
            ):
                batch = first + ptx.lane()
                demand = planner.demand(batch)
                splits, rank = planner.decide(demand, totals)
                number = _add(ranks + 4 * rank, demand.tiles * splits)
                if places == 1:
                    planner.write(
                        planner.entry(batch, demand, splits, number, taken), demand.extents
                    )
            cute.arch.sync_threads()
            if (places == 0) & (thread < RANKS):
                ends = _counts_to_starts(ranks + 4 * thread)
            cute.arch.sync_threads()
        if thread == 0:
            planner.write_header(ends, ptx.load(taken + 4, Int32)[0], totals)


def _counts_to_starts(address: Int32) -> list[Int32]:
    """By one warp, with a rank of each queue in a lane. Gives where the queues end."""
    ends = [Int32(0)]
    for own in address, address + 4 * RANKS:
        count = ptx.load(own, Int32)[0]
        through = ends[-1] + search.running_sum(count)
        ptx.store(own, [through - count])
        ends.append(cute.arch.shuffle_sync(through, RANKS - 1))
    return ends[1:]


def _add(address: Int32, amount: Index) -> Int32:
    """Gives what was there, unless the amount is 0."""
    text = "atom.shared.add.s32 $0, [$1], $2;"
    return ptx.asm(text, [address, amount], updates=[Int32(0)], when=amount > 0)[0]


def _sum(value: Float32, lanes: int) -> Float32:
    for step in range(lanes.bit_length() - 1):
        value += cute.arch.shuffle_sync_bfly(value, 1 << step)
    return value
