"""What the quantization kernels are compiled for. No size is part of it."""

from dataclasses import dataclass

from cute_kernels.gemm.blocks.sizes import BLOCK

WARP = 32
SHARED_BLOCK = 128  # threads in a CTA of thread groups that are no larger than a warp
MAX_GROUP = 512
REDUCE_BYTES = 4 * WARP  # of shared memory, for each value that a thread group reduces

PIECE = 8  # elements that a thread of `QuantizeKernel` reads together
SHORT_PIECES, LONG_PIECES = 4, 8  # that it holds
SHORT_ROW = 8192  # the longest that takes SHORT_PIECES
LONG_ROW = MAX_GROUP * LONG_PIECES * PIECE  # the longest that one thread group holds
ROW_PART = 16384  # what a thread group takes of a longer one
SQUARE_GROUP = BLOCK * BLOCK // (LONG_PIECES * PIECE)
ALONE, MEASURE, APPLY = range(3)  # the steps of `QuantizeKernel`


def thread_group_size(threads: int) -> int:
    """The least that has so many: a power of two within a warp, or else whole warps."""
    return 1 << (threads - 1).bit_length() if threads <= WARP else threads + -threads % WARP


@dataclass(frozen=True)
class QuantizeKernel:
    """Called as `kernel(x, values, scale, zero, bounds, group_threads, step)` on tensors of rank 4.

    A thread group holds a tile of `x` in registers. `values` is bytes. `scale` has an element
    for each tile, or for each column of one, and `zero` (or None) has the same layout.

    Where a block is one tile, the step is ALONE. Otherwise its tiles share their scale by a stride
    of 0, and the steps are MEASURE, then APPLY. `bounds` then starts a buffer of zeros, with
    `self.bounds` floats for each scale.
    """

    dtype: str
    values_dtype: str
    symmetric: bool
    tile: str  # part of a "row", a "square" of BLOCK, or such a square's "columns"
    pieces: int
    vectors: bool  # every piece is whole, contiguous and aligned
    fp8_instructions: bool

    program = "cute_kernels.gemm.blocks.quantize.kernels:Quantize"

    @property
    def bounds(self) -> int:
        """The largest magnitude, or those above and below 0."""
        return 1 if self.symmetric else 2

    @property
    def resident(self) -> int:
        """Threads that must fit an SM's registers, so that some CTAs load while others store."""
        if not self.vectors:
            return MAX_GROUP if self.tile == "row" else SQUARE_GROUP
        if self.dtype == "float32" and self.pieces == LONG_PIECES:
            return MAX_GROUP
        return 3 * SQUARE_GROUP if self.tile == "columns" else 2 * MAX_GROUP

    @property
    def smem_bytes(self) -> int:
        if self.tile == "columns":
            return self.bounds * (SQUARE_GROUP // WARP + 1) * BLOCK * 4
        return self.bounds * REDUCE_BYTES

    @property
    def name(self) -> str:
        values = self.values_dtype + "_zero" * (not self.symmetric)
        access = "vectors" if self.vectors else "scalars"
        return f"quantize_{self.dtype}_{values}_{self.tile}_{self.pieces}_{access}"


@dataclass(frozen=True)
class BothWaysKernel:
    """Called as `kernel(x, sides, end)`, where `x` is (batch, rows, columns) with aligned rows.

    Each side is `(values, scale)`, as (batch, lines, along). `values` is bytes, whose lines are
    aligned and padded. The rows of `x` from `end[0]` on count as zeros.

    A `span` of "line" takes two launches, no batch and no `end`. A side then also has `bounds`, a 0
    for each line, and the `factors` by which the elements along each line are multiplied first.
    """

    dtype: str
    sides: tuple[int, ...]  # 0 for the rows, 1 for the columns
    span: str  # of a scale: a whole "line", a "block" of one, or a "square"
    fp8_instructions: bool

    program = "cute_kernels.gemm.blocks.quantize.both_ways:BothWays"
    smem_bytes = 2 * BLOCK * BLOCK + 2 * 4 * BLOCK

    @property
    def name(self) -> str:
        sides = "_".join(("rows", "columns")[side] for side in self.sides)
        return f"quantize_{self.dtype}_{sides}_by_{self.span}"
