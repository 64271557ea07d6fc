"""The order in which a GEMM's tiles are computed, and how clusters claim them."""

from dataclasses import dataclass

from cute_kernels.device.integers import (
    Divisor,
    Index,
    ceil_div,
    maximum,
    minimum,
    quotient,
    remainder,
    select,
)
from cute_kernels.gemm.kernels.config import BAND, SHALLOW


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
