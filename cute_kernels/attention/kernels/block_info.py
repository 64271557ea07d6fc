"""Which scores a kernel computes: work tiles of rows, and the blocks of columns that each sees.

Rows are queries, or keys in the backward passes that hold keys.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Constexpr, Int32, Int64, cute

from cute_kernels.attention.kernels.coords import BlockStart, Coords
from cute_kernels.attention.kernels.mask import Band, Mask, Padding, hide, masks_of
from cute_kernels.attention.kernels.params import Numbers, Options, Window
from cute_kernels.attention.kernels.scheduler import TileIndex, TileScheduler
from cute_kernels.attention.kernels.seqlen import SeqlenInfo, Sequence
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, maximum, minimum, select
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.operand import ZeroFill


class WorkTile(NamedTuple):
    """One tile of rows. It is all integers, so that one warp can pass it to the others."""

    batch: Index
    head: Index
    first_row: Index
    first_block: Index  # negated if the numbers fall; with lists, the place of the first entry
    blocks: Index
    extents: tuple[Index, ...] = ()  # if packed: start and length of the rows, then of the columns

    def here(self) -> "WorkTile":
        """See `ptx.here`."""
        return WorkTile._make((*map(ptx.here, self[:-1]), self.extents))


class Block(NamedTuple):
    first_col: Index
    partial: Flag = False  # under the masks that read tensors


def diagonal(window: Window, q_len: Index, k_len: Index) -> Index:
    """The key that the first query's window is measured from."""
    return window.bottom_right * (k_len - q_len)


def band_of(window: Window, rows: Index, cols: Index, transposed: bool) -> Band:
    if transposed:
        return band_of(window, cols, rows, False).T
    shift = diagonal(window, rows, cols)
    return Band(rows, cols, shift - window.left, shift + window.right)


def list_place(lists: cute.Tensor, batch: Index, head: Index, tile: Index) -> Index:
    """Where a tile's list starts, in entries. Batches and heads of size 1 broadcast."""
    batches, heads, tiles, entries = lists.shape
    head = minimum(batch, batches - 1) * heads + minimum(head, heads - 1)
    return (head * tiles + tile) * entries


def list_entry(lists: cute.Tensor, place: Index) -> Index:
    return ptx.load(gmem.address_of(lists, (0, 0, 0, place)), Int32)[0]


@dataclass(frozen=True)
class BlockInfo:
    rows: SeqlenInfo
    cols: SeqlenInfo
    window: Window
    masks: tuple[Mask, ...]
    lists: cute.Tensor | None  # for each tile a count, then `first_col + partial` of each block
    counter: Int64  # the address of the one by which CTAs claim work, or 0
    scheduler: TileScheduler
    tile: Constexpr[tuple[int, int]]
    transposed: Constexpr[bool]
    forward: Constexpr[bool]
    sums_rows: Constexpr[bool]  # if not, those past the end may hold junk, which is never stored

    @staticmethod
    def of(
        shape: tuple[Index, ...],
        numbers: Numbers,
        options: Options,
        tile: tuple[int, int],
        transposed: bool = False,
        forward: bool = False,
        sums_rows: bool = False,
    ) -> "BlockInfo":
        """`shape` is (batch, heads, q_len, k_len)."""
        (batch, heads, q_len, k_len), window = shape, Window(*numbers.window)
        sides = SeqlenInfo(q_len, options.cu_seqlens_q), SeqlenInfo(k_len, options.cu_seqlens_k)
        rows, cols = sides[::-1] if transposed else sides
        triangle = (window.right < q_len - 1) & (2 * window.left > k_len)
        uneven = triangle | (options.cu_seqlens_q is not None or options.block_lists is not None)
        scheduler = TileScheduler.of(batch, heads, rows.slots(tile[0]), numbers.ctas, uneven)
        masks, lists = masks_of(options, transposed, forward), options.block_lists
        kind = tile, transposed, forward, sums_rows
        return BlockInfo(rows, cols, window, masks, lists, numbers.counter, scheduler, *kind)

    @property
    def is_packed(self) -> bool:
        return self.rows.offsets is not None

    @property
    def is_regular(self) -> bool:
        """Whether the host knows what each tile costs."""
        return not self.is_packed and self.lists is None

    def work_tile(self, tile_index: TileIndex) -> WorkTile:
        # Under a causal mask the last queries cost the most, but the first keys.
        tile = tile_index.tile
        slot = self.scheduler.tiles.value - 1 - tile if self.transposed else tile
        rows, first_row = self.rows.locate(tile_index.batch, slot, self.tile[0])
        work = WorkTile(rows.batch, tile_index.head, first_row, 0, 0)
        if self.is_packed:
            cols = self.cols.sequence(rows.batch)
            paired = (rows.batch >= 0) & (rows.batch < self.rows.count)
            extents = rows.start, rows.length, cols.start, select(paired, cols.length, 0)
            work = work._replace(extents=extents)
        if self.lists is None:
            first_block, blocks = self.band(work).blocks(first_row, self.tile)
            turned = not self.forward and tile_index.turned
            first_block = select(turned ^ self.transposed, first_block, 1 - blocks - first_block)
        else:
            place = list_place(self.lists, tile_index.batch, work.head, slot)
            first_block, blocks = place + 1, self._entry(place)
        return work._replace(first_block=first_block, blocks=blocks)

    def sequences(self, work: WorkTile) -> tuple[Sequence, Sequence]:
        """The sequences of the work tile's rows and of its columns."""
        if work.extents:
            return Sequence(work.batch, *work.extents[:2]), Sequence(work.batch, *work.extents[2:])
        return self.rows.sequence(work.batch), self.cols.sequence(work.batch)

    def origin(self, work: WorkTile) -> tuple[Index, ...]:
        return self.sequences(work)[0].origin(work.first_row, work.head)

    def band(self, work: WorkTile) -> Band:
        rows, cols = self.sequences(work)
        return band_of(self.window, rows.length, cols.length, self.transposed)

    def start(self, work: WorkTile, block: Block, head: Index) -> BlockStart:
        lengths = (side.length for side in self.sequences(work))
        return BlockStart(work.batch, head, work.first_row, block.first_col, *lengths)

    def coords(self, warp_tile: WarpTile, work: WorkTile, block: Block, head: Index) -> Coords:
        rows, cols = self.sequences(work)
        shift = diagonal(self.window, rows.length, cols.length)
        place = work.batch, head, work.first_row, block.first_col
        return Coords(warp_tile, *place, shift, self.transposed)

    def block(self, work: WorkTile, i: Index) -> Block:
        if self.lists is None:
            number = work.first_block + i
            return Block(maximum(number, -number) * self.tile[1])
        entry = self._entry(work.first_block + i)
        return Block(entry & ~1, (entry & 1) != 0)

    def _entry(self, place: Index) -> Index:
        return cute.arch.make_warp_uniform(list_entry(self.lists, place))

    @cute.jit
    def mask(
        self,
        scores: Accumulator,
        work: WorkTile,
        block: Block,
        coords: Coords,
        hidden: float,
        twin: Accumulator | None = None,
    ) -> None:
        """Sets what is hidden to `hidden`, in a `twin` too. A warp that sees all only compares."""
        if not self.sees_all(work, coords) or block.partial:
            ptx.keep_branch()
            self._hide(
                (scores, twin), work, replace(coords, first_row=ptx.here(coords.first_row)), hidden
            )

    def sees_all(self, work: WorkTile, coords: Coords) -> Flag:
        warp_tile, band = coords.warp_tile, self.band(work)
        row, col = coords.first_row + warp_tile.first_row, coords.warp_col
        exists = row + warp_tile.height <= band.rows if self.sums_rows else True
        return band.covers(row, warp_tile.height, col, warp_tile.cols) & exists

    def _hide(
        self, tiles: tuple[Accumulator | None, ...], work: WorkTile, coords: Coords, hidden: float
    ) -> None:
        visible = self.band(work).visible(coords, check_rows=self.sums_rows)
        for mask in self.masks:
            allowed = mask.visible(coords)
            visible = {at: visible[at] & bits for at, bits in allowed.items()}
        for tile in filter(None, tiles):
            hide(tile, visible, hidden)

    def has_zero_fill(self, side: int) -> bool:
        """Whether tiles of rows (0) or of columns (1) may hold tokens that do not belong."""
        return self.is_packed or self._valid(side) is not None

    def zero_fill(self, work: WorkTile, block: Block | None = None) -> ZeroFill | None:
        """Those tokens, among the work tile's rows or in one of its blocks."""
        side = 0 if block is None else 1
        first, valid = work.first_row if block is None else block.first_col, self._valid(side)
        if self.is_packed:
            left = self.sequences(work)[side].length - first
            return ZeroFill(left < self.tile[side], lambda line: line >= left)
        if valid is None:
            return None
        possible = True if block is None else block.partial
        return ZeroFill(possible, lambda line: gmem.read(valid, (work.batch, first + line)) == 0)

    def _valid(self, side: int) -> cute.Tensor | None:
        return next(((m.rows, m.cols)[side] for m in self.masks if isinstance(m, Padding)), None)
