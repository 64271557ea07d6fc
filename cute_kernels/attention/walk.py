"""How a kernel walks over the scores: tiles of rows, each through the blocks of columns it sees.

Rows are queries, or keys in the backward passes that hold keys.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Constexpr, Int32, cute

from cute_kernels.attention.extras import Extras, Window
from cute_kernels.attention.mask import Band, Corner, Padding, hide, masks_of
from cute_kernels.attention.schedule import Schedule, Work
from cute_kernels.attention.sequences import Sequences, Span
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, minimum, select
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.operand import Gaps


class Job(NamedTuple):
    """One tile of rows. It is all integers, so that one warp can pass it to the others."""

    batch: Index
    head: Index
    first_row: Index
    first_block: Index  # with lists, the place of the first entry among all
    blocks: Index
    extents: tuple[Index, ...] = ()  # if packed: start and length of the rows, then of the columns

    def here(self) -> "Job":
        """See `ptx.here`."""
        return Job._make((*map(ptx.here, self[:-1]), self.extents))


class Block(NamedTuple):
    first_col: Index
    partial: Flag = False  # under the masks that read tensors


def diagonal(window: Window, q_len: Index, k_len: Index) -> Index:
    """The key that the first query's window is measured from."""
    return window.bottom_right * (k_len - q_len)


def band_of(window: Window, rows: Index, cols: Index, by_keys: bool) -> Band:
    if by_keys:
        return band_of(window, cols, rows, False).T
    shift = diagonal(window, rows, cols)
    return Band(rows, cols, shift - window.left, shift + window.right)


@dataclass(frozen=True)
class Walk:
    rows: Sequences
    cols: Sequences
    window: Window
    masks: tuple[Any, ...]
    lists: cute.Tensor | None  # for each tile a count, then `first_col + partial` of each block
    counter: cute.Tensor | None
    schedule: Schedule
    tile: Constexpr[tuple[int, int]]
    by_keys: Constexpr[bool]

    @staticmethod
    def of(
        shape: tuple[Index, ...],
        window: Window,
        extras: Extras,
        ctas: Index,
        tile: tuple[int, int],
        by_keys: bool = False,
        forward: bool = False,
    ) -> "Walk":
        """`shape` is (batch, heads, q_len, k_len)."""
        batch, heads, q_len, k_len = shape
        sides = Sequences(q_len, extras.cu_seqlens_q), Sequences(k_len, extras.cu_seqlens_k)
        rows, cols = sides[::-1] if by_keys else sides
        triangle = (window.right < q_len - 1) & (2 * window.left > k_len)
        uneven = triangle | (extras.cu_seqlens_q is not None)
        schedule = Schedule.of(batch, heads, rows.slots(tile[0]), ctas, uneven)
        masks, lists = masks_of(extras, by_keys, forward), extras.block_lists
        return Walk(rows, cols, window, masks, lists, extras.counter, schedule, tile, by_keys)

    @property
    def is_packed(self) -> bool:
        return self.rows.offsets is not None

    def job(self, work: Work) -> Job:
        # Under a causal mask the last queries cost the most, but the first keys.
        slot = self.schedule.tiles.value - 1 - work.tile if self.by_keys else work.tile
        rows, first_row = self.rows.locate(work.batch, slot, self.tile[0])
        job = Job(rows.batch, work.head, first_row, 0, 0)
        if self.is_packed:
            cols = self.cols.span(rows.batch)
            paired = (rows.batch >= 0) & (rows.batch < self.rows.count)
            extents = rows.start, rows.length, cols.start, select(paired, cols.length, 0)
            job = job._replace(extents=extents)
        if self.lists is None:
            first_block, blocks = self.band(job).blocks(first_row, self.tile)
        else:
            batches, heads, tiles, entries = self.lists.shape
            head = minimum(job.batch, batches - 1) * heads + minimum(job.head, heads - 1)
            place = (head * tiles + slot) * entries
            first_block, blocks = place + 1, self._entry(place)
        return job._replace(first_block=first_block, blocks=blocks)

    def spans(self, job: Job) -> tuple[Span, Span]:
        """The sequences of the job's rows and of its columns."""
        if job.extents:
            return Span(job.batch, *job.extents[:2]), Span(job.batch, *job.extents[2:])
        return self.rows.span(job.batch), self.cols.span(job.batch)

    def origin(self, job: Job) -> tuple[Index, ...]:
        return self.spans(job)[0].origin(job.first_row, job.head)

    def band(self, job: Job) -> Band:
        rows, cols = self.spans(job)
        return band_of(self.window, rows.length, cols.length, self.by_keys)

    def diagonal(self, job: Job) -> Index:
        """The column that lies on the first row's diagonal."""
        rows, cols = self.spans(job)
        return diagonal(self.window, rows.length, cols.length)

    def block(self, job: Job, i: Index) -> Block:
        if self.lists is None:
            return Block(nth_block(job.first_block, job.blocks, i, self.by_keys) * self.tile[1])
        entry = self._entry(job.first_block + i)
        return Block(entry & ~1, (entry & 1) != 0)

    def _entry(self, place: Index) -> Index:
        address = gmem.address_of(self.lists, (0, 0, 0, place))
        return cute.arch.make_warp_uniform(ptx.load(address, Int32)[0])

    @cute.jit
    def mask(
        self, scores: Accumulator, job: Job, block: Block, corner: Corner, hidden: float
    ) -> None:
        """Sets what is not visible to `hidden`. A warp that sees all only compares."""
        if not self._sees_all(scores, job, corner) or block.partial:
            ptx.keep_branch()
            self._hide(scores, job, replace(corner, row=ptx.here(corner.row)), hidden)

    def _sees_all(self, scores: Accumulator, job: Job, corner: Corner) -> Flag:
        share, band = scores.share, self.band(job)
        row, col = corner.row + share.first_row, corner.col + share.first_col
        # Queries past the end only give rows that are never stored. Keys past the end add to dQ.
        exists = row + share.height <= band.rows if self.by_keys else True
        return band.covers(row, share.height, col, share.cols) & exists

    def _hide(self, scores: Accumulator, job: Job, corner: Corner, hidden: float) -> None:
        visible = self.band(job).visible(scores.share, corner, check_rows=self.by_keys)
        for mask in self.masks:
            visible = {
                at: visible[at] & bits for at, bits in mask.visible(scores.share, corner).items()
            }
        hide(scores, visible, hidden)

    def has_gaps(self, side: int) -> bool:
        """Whether tiles of rows (0) or of columns (1) may hold tokens that do not belong."""
        return self.is_packed or self._valid(side) is not None

    def gaps(self, job: Job, block: Block | None = None) -> Gaps | None:
        """Those tokens, among the job's rows or in one of its blocks."""
        side = 0 if block is None else 1
        first, valid = job.first_row if block is None else block.first_col, self._valid(side)
        if self.is_packed:
            left = self.spans(job)[side].length - first
            return Gaps(left < self.tile[side], lambda line: line >= left)
        if valid is None:
            return None
        possible = True if block is None else block.partial
        return Gaps(possible, lambda line: gmem.read(valid, (job.batch, first + line)) == 0)

    def _valid(self, side: int) -> cute.Tensor | None:
        return next(((m.rows, m.cols)[side] for m in self.masks if isinstance(m, Padding)), None)


def nth_block(first: Index, count: Index, i: Index, by_keys: bool) -> Index:
    """Counted from the causal diagonal."""
    return first + (i if by_keys else count - 1 - i)
