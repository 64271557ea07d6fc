"""The tiles of a grouped GEMM, whose groups end at offsets that only the device knows.

Those are clamped, so that wrong ones give wrong results but touch nothing outside a tensor.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

from cute_kernels.device import gmem, ptx, search
from cute_kernels.device.integers import (
    Index,
    ceil_div,
    clamp,
    maximum,
    minimum,
    quotient,
    select,
)
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.kernels.scheduler import TileScheduler, band_of, band_order
from cute_kernels.gemm.kernels.split_k import Part


@dataclass(frozen=True)
class GroupPart(Part):
    origin: tuple[Index, ...] = ()
    start: Index = 0  # of the group's rows or depths
    end: Index = 0


def _limits(offs: cute.Tensor, group: Index, total: Index) -> tuple[Index, Index]:
    """What is left after the last group counts as one more."""
    start, end = (clamp(gmem.read(offs, [i]), 0, total) for i in (maximum(group - 1, 0), group))
    start, end = select(group == 0, Int32(0), start), select(group < offs.shape[0], end, total)
    return start, maximum(start, end)


@dataclass(frozen=True)
class RowGroups:
    """Each group has its own `b`. The rows after the last one get tiles without a step.

    Where the operands are swapped, the groups cut the kernel's columns, which is its `side` 1.
    """

    offs: cute.Tensor
    rows: Index
    cols: Index  # of tiles
    height: Index  # of a tile
    width: Index
    steps: Index
    groups: Index  # those rows count as one, if they get tiles
    table: Any  # where each group's tiles end, or None
    side: Constexpr[int]

    @staticmethod
    def of(
        offsets: tuple, tiles: TileScheduler, rows: Index, steps: Index, side: int
    ) -> "RowGroups":
        """`offsets` is `offs`, `groups` and `table`."""
        cols, sizes = (
            (tiles.tile_cols, tiles.tile_rows)[side],
            (tiles.tile[side], tiles.tile[1 - side]),
        )
        return RowGroups(offsets[0], rows, cols, *sizes, steps, offsets[1], offsets[2], side)

    @property
    def most(self) -> Index:
        return (quotient(self.rows, self.height) + self.offs.shape[0] + 1) * self.cols

    @property
    def count(self) -> Index:
        if self.table is None:
            return search.total(self.tiles, self.groups)
        return cute.arch.make_warp_uniform(self._end(self.groups - 1))

    @property
    def leftover(self) -> Index:
        """The last tiles, which have no step."""
        return cute.arch.make_warp_uniform(self.tiles(self.offs.shape[0]))

    def part(self, index: Index) -> GroupPart:
        """By a whole warp."""
        group, before = self._locate(index)
        start, end = map(cute.arch.make_warp_uniform, _limits(self.offs, group, self.rows))
        index_in_group, rows = index - before, ceil_div(end - start, self.height)
        row, col = band_order(index_in_group, rows, self.cols, band_of((self.height, self.width)))
        last = self.offs.shape[0] - 1
        corner = start + row * self.height, col * self.width
        origin = corner[self.side], corner[1 - self.side], minimum(group, last), 0
        steps = select(group > last, 0, self.steps)
        return GroupPart(index, 0, steps, origin=origin, start=start, end=end)

    def tiles(self, group: Index) -> Index:
        start, end = _limits(self.offs, group, self.rows)
        return select(group < self.groups, ceil_div(end - start, self.height) * self.cols, 0)

    def _locate(self, index: Index) -> tuple[Index, Index]:
        """A tile's group, and the first tile of that."""
        if self.table is None:
            return search.locate(self.tiles, self.groups, index)
        group = search.first_above(self._end, self.groups, index)
        before = select(group > 0, self._end(maximum(group - 1, 0)), 0)
        return group, cute.arch.make_warp_uniform(before)

    def _end(self, group: Index) -> Index:
        return gmem.read(self.table, [group])


class GroupTable:
    """One CTA writes it."""

    warps = 32

    def launch(self, groups: RowGroups, stream: Any) -> None:
        size = 4 * self.warps
        launch(self.kernel, (groups,), "gemm_group_table", 1, 32 * self.warps, stream, smem=size)

    @cute.kernel
    def kernel(self, groups: RowGroups) -> None:
        buffer, start = SharedMemory(4 * self.warps).take(4 * self.warps), Int32(0)
        for first in cutlass.range(0, groups.groups, 32 * self.warps, unroll=1):
            group = first + cute.arch.thread_idx()[0]
            own = groups.tiles(group)
            before, everyone = search.scan(own, buffer, self.warps)
            address = gmem.address_of(groups.table, [group])
            ptx.store(address, [start + before + own], when=group < groups.groups)
            start += everyone
            cute.arch.sync_threads()


@dataclass(frozen=True)
class DepthGroups:
    """Each group has its own output. Its first and last stages also hold its neighbours' depths."""

    offs: cute.Tensor
    scheduler: TileScheduler
    depth: Index
    stage_depth: Constexpr[int]

    @property
    def count(self) -> Index:
        return self.scheduler.count

    most = count

    def part(self, index: Index) -> GroupPart:
        origin = self.scheduler.origin(index)
        start, end = map(cute.arch.make_warp_uniform, _limits(self.offs, origin[2], self.depth))
        first = quotient(start, self.stage_depth)
        steps = select(end > start, ceil_div(end, self.stage_depth) - first, 0)
        return GroupPart(index, first, steps, origin=origin, start=start, end=end)


@cute.jit
def clear_outside(tile: SmemTile, k_major: bool, start: Index, end: Index, threads: int) -> None:
    """By `threads`: zeros at the depths outside `start` to `end`, which may hold NaN."""
    for byte in cutlass.range(16 * cute.arch.thread_idx()[0], tile.nbytes, 16 * threads, unroll=1):
        panel = quotient(byte, tile.panel_bytes)
        rest = byte - panel * tile.panel_bytes
        if const_expr(k_major):
            first = panel * tile.span + ((rest ^ rest >> 3) & (tile.span - 16))
            low, high = start * tile.itemsize - first, end * tile.itemsize - first
            words = ptx.load(tile.address + byte, Int32, 4)
            ptx.store(tile.address + byte, _keep_bytes(words, low, high))
        else:
            line = quotient(rest, tile.span)
            ptx.store(tile.address + byte, [0] * 4, when=(line < start) | (line >= end))


def _keep_bytes(words: list[Int32], low: Index, high: Index) -> list[Int32]:
    def below(end: Index, word: int) -> Int32:
        return ptx.low_bits(8 * clamp(end - 4 * word, 0, 4))

    return [word & (below(high, i) ^ below(low, i)) for i, word in enumerate(words)]
