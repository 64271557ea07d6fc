"""The `b`, `h`, `q_idx` and `kv_idx` that a user's function gets for each of a thread's scores."""

from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.device.integers import Index, maximum
from cute_kernels.device.lowering import Shifted
from cute_kernels.gemm.blocks.pointwise import Line


def indices_of(coords: Coords) -> list[Line]:
    warp_tile = coords.warp_tile
    cols = Line.of_cols(warp_tile, coords.col(0))
    if coords.group is None and coords.first_query is None:
        heads, rows = Line.of(coords.first_head), Line.of_rows(warp_tile, coords.row(0))
    else:
        heads = Line([Shifted(coords.head(r)) for r in warp_tile.thread_rows], "rows")
        rows = Line(
            [Shifted(position(coords.row(r), coords.first_query)) for r in warp_tile.thread_rows],
            "rows",
        )
    return [Line.of(coords.batch), heads, *((cols, rows) if coords.transposed else (rows, cols))]


def position(row: Index, first_query: Index | None) -> Index:
    """A sequence may have more queries than its cache has keys. The surplus ones count as 0."""
    return row if first_query is None else maximum(first_query + row, 0)
