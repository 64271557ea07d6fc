"""How a tensor and its blocks meet the quantization kernel. Pure Python.

The kernel wants four dimensions, of which the last is the contiguous one. Which four does not
matter to it, so dimensions are reordered and merged, and no transposed view is ever copied.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from cute_kernels.gemm.blocks.quantize import config
from cute_kernels.gemm.blocks.quantize.config import PIECE, thread_group_size
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.runtime.layout import ALIGNMENT, MAX_SIZE, Layout, dense, order_in_memory

Block = Sequence[int | None]


class Dim(NamedTuple):
    size: int
    extent: int | None  # of a block
    strides: tuple[int, ...]  # in x, values and scale


class Tiling(NamedTuple):
    """The kernel's views of the tensors, and the arguments that follow from them."""

    x: Layout
    values: Layout
    scale: Layout
    tile: str
    pieces: int
    group_threads: int
    spans: tuple[int, int]  # the rows and columns that one element of `scale` stands for
    alone: bool  # no block has more than one tile

    def has_vectors(self, itemsize: int) -> bool:
        """If `x` starts aligned."""
        whole = self.x.shape[3] % PIECE == 0 and self.x.has_aligned_rows(itemsize)
        return whole and self.values.has_aligned_rows(ALIGNMENT // PIECE)


_UNIT = Dim(1, 1, (0, 0, 0))


def result_layouts(x: Layout, block: Block) -> tuple[Layout, Layout]:
    """Of the values and the scale: without gaps, and with x's dimensions in the same order."""
    shape, strides = x
    order = order_in_memory(shape, strides, len(shape))
    counts = list(map(_count, shape, _extents(len(shape), block)))
    return dense(shape, order), dense(counts, order)


def tiling(x: Layout, block: Block) -> Tiling | None:
    """For a tensor that is not empty. None if it takes more than four dimensions."""
    dims = _merged(x, block)
    cut, free = ([dim for dim in dims if (dim.extent == 1) == whole] for whole in (False, True))
    if len(cut) == 2:
        tile, dims = "square", free + cut
    elif cut and cut[0] is not dims[-1]:
        tile, dims = "columns", [*free[:-1], *cut, free[-1]]
    else:
        tile, dims = "row", free + (cut or [_UNIT])
    if len(dims) > 4:
        return None
    dims = [_UNIT] * (4 - len(dims)) + dims
    pieces, group_threads = config.LONG_PIECES, config.SQUARE_GROUP
    spans = BLOCK, BLOCK if tile == "square" else 1
    if tile == "row":
        pieces, group_threads = _row_group(dims[3].extent or dims[3].size)
        spans = 1, group_threads * pieces * PIECE
    shape = tuple(dim.size for dim in dims)
    counts = tuple(map(_count, shape, (1, 1, *spans)))
    if prod(counts[:3]) * _count(counts[3], BLOCK if tile == "columns" else 1) > MAX_SIZE:
        raise ValueError(f"x has shape {x.shape}, which is too many blocks; the limit is 2^31")
    alone = all(dim.extent or count == 1 for dim, count in zip(dims, counts, strict=True))
    strides = zip(*(dim.strides for dim in dims), strict=True)
    x, values, scale = map(Layout, (shape, shape, counts), strides)
    return Tiling(x, values, scale, tile, pieces, group_threads, spans, alone)


def _row_group(length: int) -> tuple[int, int]:
    """The pieces that each thread holds, and the threads."""
    length = length if length <= config.LONG_ROW else config.ROW_PART
    pieces = config.SHORT_PIECES if length <= config.SHORT_ROW else config.LONG_PIECES
    return pieces, thread_group_size(_count(length, pieces * PIECE))


def _merged(x: Layout, block: Block) -> list[Dim]:
    """The dimensions that matter, from the outermost."""
    values, scale = result_layouts(x, block)
    strides = zip(x.strides, values.strides, scale.steps, strict=True)
    dims: list[Dim] = []
    given = map(Dim, x.shape, _extents(len(x.shape), block), strides)
    for dim in sorted((dim for dim in given if dim.size > 1), key=lambda dim: -dim.strides[1]):
        if dim.extent == BLOCK >= dim.size:
            dim = dim._replace(extent=None)
        if dims and _continues(dims[-1], dim):
            dim = dim._replace(size=dims.pop().size * dim.size)
        dims.append(dim)
    return dims


def _continues(outer: Dim, inner: Dim) -> bool:
    adjacent = outer.strides == tuple(stride * inner.size for stride in inner.strides)
    return (
        adjacent and outer.extent == inner.extent != BLOCK and outer.size * inner.size <= MAX_SIZE
    )


def _extents(rank: int, block: Block) -> list[int | None]:
    return [*[1] * rank, *block][-rank:]


def _count(size: int, extent: int | None) -> int:
    return 1 if extent is None else (size + extent - 1) // extent
