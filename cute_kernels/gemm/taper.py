"""How many of a GEMM's last tiles are narrower, and by how much. `TileOrder` then places them."""

from cute_kernels.gemm.config import BAND, SHALLOW
from cute_kernels.gemm.cost import ceil_div


def taper(
    shape: tuple[int, int], depth: int, tile: tuple[int, int], clusters: int, trims: range
) -> tuple[int, int]:
    """The `wide` and the `trim` that save the most, without another wave. `trims` start at 0."""
    rows, cols = map(ceil_div, shape, tile)
    band = 1 if depth <= SHALLOW else BAND << (tile[1] >= 2 * tile[0])
    last_band, waves = min(rows, band + rows % band), ceil_div(rows * cols, clusters)

    def columns_within(waves: int) -> int:
        """Of the last band."""
        return (waves * clusters - (rows - last_band) * cols) // last_band

    best = 0, 0, 0
    for trim in trims[1:]:
        for narrow_waves in range(1, waves):
            wide = columns_within(waves - narrow_waves)
            if wide < 0 or wide * trim + columns_within(waves) * (tile[1] - trim) < shape[1]:
                break
            best = max(best, (narrow_waves * trim, wide, trim))
    return best[1:]
