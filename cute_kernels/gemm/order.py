"""The order in which a GEMM's tiles are computed."""

from dataclasses import dataclass

from cute_kernels.device.integers import Divisor, Index, ceil_div, minimum, remainder, select

SHALLOW = 256  # up to this K, writing the output is the work, and that goes best row by row


def band_of(tile: tuple[Index, Index]) -> Index:
    """In rows of tiles."""
    return select(tile[1] >= 2 * tile[0], 16, 8)


@dataclass(frozen=True)
class TileOrder:
    """Numbers the output's tiles so that those in flight together form a patch that is near square.

    Such a patch needs the fewest operand bytes, so most loads hit L2. The order walks bands of rows
    one column after another, and every other band backwards, to start on columns still in L2.
    """

    count: Index
    per_matrix: Divisor
    per_band: Divisor
    band: Divisor  # rows of tiles
    last_band: Divisor
    inner_batch: Divisor | None
    tile_rows: Index
    tile_cols: Index
    tile: tuple[Index, Index]

    @staticmethod
    def of(shape: tuple[Index, ...], depth: Index, tile: tuple[Index, Index]) -> "TileOrder":
        """`shape` is (rows, cols), or (rows, cols, inner batch, outer batch)."""
        rows, cols = ceil_div(shape[0], tile[0]), ceil_div(shape[1], tile[1])
        inner, outer = shape[2:] or (1, 1)
        band = minimum(rows, select(depth > SHALLOW, band_of(tile), 1))
        last_band = remainder(rows - 1, band) + 1
        return TileOrder(
            count=rows * cols * inner * outer,
            per_matrix=Divisor.of(rows * cols),
            per_band=Divisor.of(band * cols),
            band=Divisor.of(band),
            last_band=Divisor.of(last_band),
            inner_batch=Divisor.of(inner) if shape[2:] else None,
            tile_rows=rows,
            tile_cols=cols,
            tile=tile,
        )

    def origin(self, index: Index) -> tuple[Index, ...]:
        """The (row, col, *batch) at which a tile starts."""
        batch: tuple[Index, ...] = ()
        if self.inner_batch is not None:
            matrix, index = self.per_matrix.divmod(index)
            batch = self.inner_batch.divmod(matrix)[::-1]
        band, index = self.per_band.divmod(index)
        first_row = band * self.band.value
        is_last = first_row + self.band.value >= self.tile_rows
        col, row = self.last_band.where(is_last, self.band).divmod(index)
        col = select((band & 1) == 1, self.tile_cols - 1 - col, col)
        return (first_row + row) * self.tile[0], col * self.tile[1], *batch
