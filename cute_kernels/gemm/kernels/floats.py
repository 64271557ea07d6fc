"""fp32 operands on the tensor cores: rounded to TF32, or split into three parts of bf16.

The left operand goes through registers, so it is read as the caller has it, in either order. The
right one is contiguous along K, and `restage` has split it ahead.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from cutlass import BFloat16, Float32, Int32

from cute_kernels.device import ptx
from cute_kernels.device.integers import select
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment

PIECE = 64  # columns; a piece takes two more accumulators
SMALL_TERMS = ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1))  # the other three are below 2^-24


def parts_of(pair: Sequence[Float32]) -> list[Int32]:
    """Words whose sum is the pair. The first is cut off, since rounding it up could overflow."""
    words = ptx.asm("cvt.rz.bf16x2.f32 $0, $2, $1;", pair, [Int32], pure=True)
    for _ in range(2):
        pair = [_less(*xs) for xs in zip(pair, ptx.unpack(BFloat16, words[-1]), strict=True)]
        words.append(ptx.pack(BFloat16, *pair))
    return words


def _less(x: Float32, y: Float32) -> Float32:
    """Keeps subnormals."""
    return ptx.asm("sub.rn.f32 $0, $1, $2;", [x, y], [Float32], pure=True)[0]


def add_split(mma: Any, acc: Accumulator, a: SmemTile, b: SmemTile, swapped: bool) -> None:
    """Six products. `b` has a stage's first parts, then its second, then its third.

    Tensor cores cut their sums off, so each sum starts anew here and is added with rounding. That
    of the first parts stays apart from the small terms, and is then nearly exact. It also has just
    the infinities and NaN of the true product, where the small terms have `inf - inf`.
    """
    depth, cols = a.shape[1], min(mma.cols, PIECE)
    left = [mma.fragment(depth) for _ in range(3)]
    _split(left, a)
    piece = replace(mma, shape=(mma.rows, cols), grid=(1, 1))
    for col in range(0, mma.cols, cols):
        if col:
            acc.pin()
            ptx.end_block()  # or ptxas starts this piece early, in registers that it lacks
        right = [b.cols(mma.origin[1] + col, cols).rows(i * depth, depth) for i in range(3)]
        large, small = piece.accumulator(), piece.accumulator()
        piece.issue(large, left[0], right[0])
        for term, parts in enumerate(SMALL_TERMS):
            i, j = parts[:: -1 if swapped else 1]  # the same sum, whichever operand is the larger
            piece.issue(small, left[i], right[j], add=term > 0)
        piece.wait(large, small)
        total = acc.piece(0, mma.rows, col, cols)
        for at in product(total.warp_tile.thread_rows, total.warp_tile.thread_cols):
            total[at] = _add_finite(total[at], large[at], small[at])


def _add_finite(total: Float32, large: Float32, small: Float32) -> Float32:
    text = """{
        .reg .pred finite;
        .reg .f32 term;
        abs.f32 term, $3;
        setp.lt.f32 finite, term, 0f7F800000;
        mov.f32 term, $2;
        @finite add.rn.f32 term, term, $3;
        add.rn.f32 $0, $1, term;
        }"""
    return ptx.asm(text, [total, large, small], [Float32], pure=True)[0]


def _split(left: list[Fragment], a: SmemTile) -> None:
    warp_tile, lane = left[0].warp_tile, ptx.lane()
    tile, row, first = a.rows(warp_tile.first_row, warp_tile.height), lane >> 2, 2 * (lane & 3)

    def read(down: int, k: int) -> list[Float32]:
        if not tile.transposed:
            return ptx.load(tile.address_of(row, first, (down, k)), Float32, 2)
        return [ptx.load(tile.address_of(first + i, row, (k, down)), Float32)[0] for i in (0, 1)]

    for strip, k in warp_tile.squares():
        corners = [(strip * warp_tile.pitch + i, k + j) for j in (0, 8) for i in (0, 8)]
        words = zip(*[parts_of(read(*corner)) for corner in corners], strict=True)
        for part, square in zip(left, words, strict=True):
            part.set_square(strip, k, list(square))


class Tf32Fragment(Fragment):
    """A square is 8 deep, and a lane has its columns `l % 4` and `l % 4 + 4`."""

    @staticmethod
    def of_columns(mma: Any, a: SmemTile) -> "Tf32Fragment":
        """From a tile with contiguous columns, which no instruction transposes at this width."""
        left, lane = Tf32Fragment(**vars(mma.fragment(2 * a.shape[1]))), ptx.lane()
        warp_tile, is_odd = left.warp_tile, lane & 1 == 1
        tile = a.rows(warp_tile.first_row, warp_tile.height)
        # Odd lanes read their second column first, so that no two lanes meet in a bank.
        lines = [(lane & 3) + 4 * ((lane + i) & 1) for i in (0, 1)]
        for strip, col in warp_tile.squares():
            steps = [(col // 2, strip * warp_tile.pitch + down) for down in (0, 8)]
            read = [
                [ptx.load(tile.address_of(line, lane >> 2, step), Int32)[0] for step in steps]
                for line in lines
            ]
            words = [select(is_odd, read[1 - i][j], read[i][j]) for i in (0, 1) for j in (0, 1)]
            left.set_square(strip, col, words)
        return left

    def square(self, strip: int, col: int) -> list[Int32]:
        return super().square(strip, 2 * col)
