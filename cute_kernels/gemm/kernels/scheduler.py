"""The order in which a GEMM's tiles are computed.

`TileScheduler` numbers the tiles of whole matrices. `RowGroups` and `DepthGroups` serve a grouped
GEMM, whose groups end at offsets that only the device knows. Those are clamped, so that wrong ones
give wrong results but touch nothing outside a tensor.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

from cute_kernels.device import gmem, ptx, search
from cute_kernels.device.integers import (
    Divisor,
    Index,
    ceil_div,
    clamp,
    maximum,
    minimum,
    quotient,
    remainder,
    select,
)
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.kernels.config import BAND, SHALLOW
from cute_kernels.gemm.kernels.split_k import Part


def band_of(tile: tuple[Index, Index]) -> Index:
    """In rows of tiles."""
    return select(tile[1] >= 2 * tile[0], 2 * BAND, BAND)


@dataclass(frozen=True)
class TileScheduler:
    """Numbers the output's tiles so that those in flight together form a patch that is near square.

    Such a patch needs the fewest operand bytes, so most loads hit L2. The order takes bands of rows
    one column after another, and every other band backwards, to start on columns still in L2.

    The last band goes forwards, and also takes the rows that fill no band. It may *taper*: after
    its `wide` columns of tiles come ones that are narrower by `trim`. More of them then share the
    last waves, which leaves fewer SMs idle and ends sooner. `heuristics.search` chooses the two.
    """

    count: Index
    per_matrix: Divisor
    per_band: Divisor
    band: Divisor  # rows of tiles
    last_band: Divisor
    bands: Index  # before the last
    inner_batch: Divisor | None
    tile_rows: Index
    tile_cols: Index
    tile: tuple[Index, Index]
    wide: Index
    trim: Index

    @staticmethod
    def of(
        shape: tuple[Index, ...],
        depth: Index,
        tile: tuple[Index, Index],
        wide: Index = 0,
        trim: Index = 0,
    ) -> "TileScheduler":
        """`shape` is (rows, cols), or (rows, cols, inner batch, outer batch) without a `trim`."""
        rows, cols = ceil_div(shape[0], tile[0]), ceil_div(shape[1], tile[1])
        inner, outer = shape[2:] or (1, 1)
        band = minimum(rows, select(depth > SHALLOW, band_of(tile), 1))
        bands, last_band = quotient(rows, band) - 1, band + remainder(rows, band)
        last_cols = wide + ceil_div(shape[1] - wide * tile[1], tile[1] - trim)
        per_matrix = bands * band * cols + last_band * last_cols
        return TileScheduler(
            count=per_matrix * inner * outer,
            per_matrix=Divisor.of(per_matrix),
            per_band=Divisor.of(band * cols),
            band=Divisor.of(band),
            last_band=Divisor.of(last_band),
            bands=bands,
            inner_batch=Divisor.of(inner) if shape[2:] else None,
            tile_rows=rows,
            tile_cols=cols,
            tile=tile,
            wide=wide,
            trim=trim,
        )

    def origin(self, index: Index) -> tuple[Index, ...]:
        """The (row, col, *batch) at which a tile starts."""
        batch: tuple[Index, ...] = ()
        if self.inner_batch is not None:
            matrix, index = self.per_matrix.divmod(index)
            batch = self.inner_batch.divmod(matrix)[::-1]
        band = minimum(self.per_band.divmod(index)[0], self.bands)
        index, is_last = index - band * self.per_band.value, band == self.bands
        col, row = self.last_band.where(is_last, self.band).divmod(index)
        col = select((self.bands - band) & 1 == 1, self.tile_cols - 1 - col, col)
        trimmed = select(is_last, maximum(col - self.wide, 0) * self.trim, 0)
        return (band * self.band.value + row) * self.tile[0], col * self.tile[1] - trimmed, *batch

    @property
    def first_narrow(self) -> Index:
        return self.bands * self.per_band.value + self.wide * self.last_band.value


@dataclass(frozen=True)
class Units:
    """What a cluster claims at once. Parts are numbered in *rounds* of `clusters` each.

    A unit is the same place in `2 ** log_rounds` successive rounds: enough work to hide a claim.
    Clusters of equal speed thus work on one round at a time, as `TileScheduler` wants them to.
    """

    clusters: Divisor
    log_rounds: Index

    @property
    def stride(self) -> Index:
        return self.clusters.value << self.log_rounds

    def count(self, parts: Index) -> Index:
        whole = self.clusters.divmod(parts)[0] >> self.log_rounds
        rest = parts - whole * self.stride
        return whole * self.clusters.value + minimum(rest, self.clusters.value)

    def first(self, unit: Index) -> Index:
        """Of its parts."""
        before, place = self.clusters.divmod(unit)
        return before * self.stride + place


def band_order(index: Index, rows: Index, cols: Index, band: Index) -> tuple[Index, Index]:
    """A tile's row and column, in bands like `TileScheduler`'s but equal, of about `band` rows."""
    band = ceil_div(rows, maximum(quotient(rows + (band >> 1), band), 1))
    first = quotient(index, band * cols) * band
    index, height = index - first * cols, minimum(rows - first, band)
    col = quotient(index, height)
    return first + index - col * height, col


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
    """Each group has its own `b`. The rows after the last one get tiles without a step."""

    offs: cute.Tensor
    rows: Index
    cols: Index  # of tiles
    height: Index  # of a tile
    width: Index
    steps: Index

    @property
    def most(self) -> Index:
        return (quotient(self.rows, self.height) + self.offs.shape[0] + 1) * self.cols

    @property
    def count(self) -> Index:
        return search.total(self._tiles, self.offs.shape[0] + 1)

    @property
    def leftover(self) -> Index:
        """The last tiles, which have no step."""
        return cute.arch.make_warp_uniform(self._tiles(self.offs.shape[0]))

    def part(self, index: Index) -> GroupPart:
        """By a whole warp."""
        group, before = search.locate(self._tiles, self.offs.shape[0] + 1, index)
        start, end = map(cute.arch.make_warp_uniform, _limits(self.offs, group, self.rows))
        index_in_group, rows = index - before, ceil_div(end - start, self.height)
        row, col = band_order(index_in_group, rows, self.cols, band_of((self.height, self.width)))
        last = self.offs.shape[0] - 1
        origin = start + row * self.height, col * self.width, minimum(group, last), 0
        steps = select(group > last, 0, self.steps)
        return GroupPart(index, 0, steps, origin=origin, start=start, end=end)

    def _tiles(self, group: Index) -> Index:
        start, end = _limits(self.offs, group, self.rows)
        return ceil_div(end - start, self.height) * self.cols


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
