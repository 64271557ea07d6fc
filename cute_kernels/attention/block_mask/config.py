"""The packed mask's sizes, and what its kernels are compiled for. No size of a mask is part of it.

`bits` is int32 (batch, heads, rows, groups, 4), a group being 128 columns. Bit `2g + e` of word `q`
is the group's column `8g + 2q + e`: one word holds the very columns that one thread of a quad has
in an MMA's accumulator. Bits past the last column are 0, except that a mask of one column, which
broadcasts, has its value in every bit.

`cells` is uint8 (batch, heads, rows / 64, cols / 64), each `SOME_VISIBLE | SOME_HIDDEN` or less.
"""

from dataclasses import dataclass

GROUP = 128
CELL = 64
SOME_VISIBLE, SOME_HIDDEN = 1, 2


@dataclass(frozen=True)
class PackKernel:
    """Called as `kernel(mask, bits, cells, vectors)`, with no size 0.

    `vectors` is 1 if the rows of the 4-D `mask` are contiguous, aligned bytes, and 0 otherwise.
    """

    dtype: str
    arch: int

    program = "cute_kernels.attention.block_mask.kernels:Pack"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"mask_pack_sm{self.arch}_{self.dtype}"


@dataclass(frozen=True)
class TransposeKernel:
    """Called as `kernel(bits, cells, transposed)`, with no size 0."""

    arch: int

    program = "cute_kernels.attention.block_mask.kernels:Transpose"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"mask_transpose_sm{self.arch}"
