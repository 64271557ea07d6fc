"""How a kernel walks over the scores: tiles of rows, each through the blocks of columns it sees.

Rows are queries, or keys in the backward passes that hold keys.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr

from cute_kernels.attention.mask import Band
from cute_kernels.attention.schedule import Schedule, Work
from cute_kernels.device.integers import Index, ceil_div
from cute_kernels.gemm.blocks.fragments import Accumulator


class Job(NamedTuple):
    """One tile of rows."""

    batch: Index
    head: Index
    first_row: Index
    first_block: Index
    blocks: Index

    @property
    def origin(self) -> tuple[Index, ...]:
        """Of the tile, in a `per_head` view."""
        return self.first_row, 0, self.head, self.batch


@dataclass(frozen=True)
class Walk:
    band: Band
    schedule: Schedule
    tile: Constexpr[tuple[int, int]]
    by_keys: Constexpr[bool]

    @staticmethod
    def of(
        band: Band,
        batch: Index,
        heads: Index,
        ctas: Index,
        tile: tuple[int, int],
        by_keys: bool = False,
    ) -> "Walk":
        """`band` has queries for rows, whichever the walk has."""
        uneven = band.high < band.cols - 1
        band = band.T if by_keys else band
        schedule = Schedule.of(batch, heads, ceil_div(band.rows, tile[0]), ctas, uneven)
        return Walk(band, schedule, tile, by_keys)

    def job(self, work: Work) -> Job:
        # Under a causal mask the last queries cost the most, but the first keys.
        tile = self.schedule.tiles.value - 1 - work.tile if self.by_keys else work.tile
        first_row = tile * self.tile[0]
        return Job(work.batch, work.head, first_row, *self.band.blocks(first_row, self.tile))

    def first_col(self, job: Job, i: Index) -> Index:
        """Of the job's `i`-th block. The walk starts at the causal diagonal and leads away."""
        return (job.first_block + (i if self.by_keys else job.blocks - 1 - i)) * self.tile[1]

    def mask(self, scores: Accumulator, job: Job, first_col: Index, hidden: float) -> None:
        # Queries past the end only give rows that are never stored. Keys past the end add to dQ.
        self.band.apply(scores, (job.first_row, first_col), hidden, check_rows=self.by_keys)
