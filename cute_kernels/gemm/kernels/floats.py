"""fp32 operands on the tensor cores: rounded to TF32, or split into three parts of bf16.

The left operand goes through registers, so it is read as the caller has it, in either order. The
right one is contiguous along K, and `restage` has split it ahead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import BFloat16, Float32, Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, select
from cute_kernels.device.local import Carry
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.kernels.config import PART_DEPTH

SMALL_TERMS = ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1))  # the other three are below 2^-24


def parts_of(pair: Sequence[Float32]) -> list[Int32]:
    """Words whose sum is the pair. The first is cut off, since rounding it up could overflow."""
    words = ptx.asm("cvt.rz.bf16x2.f32 $0, $2, $1;", pair, [Int32], pure=True)
    for _ in range(2):
        pair = [_less(*xs) for xs in zip(pair, ptx.unpack(BFloat16, words[-1]), strict=True)]
        words.append(ptx.pack(BFloat16, *pair))
    return words


def _less(x: Float32, y: Float32) -> Float32:
    """Keeps subnormals, as `_plus` does."""
    return ptx.asm("sub.rn.f32 $0, $1, $2;", [x, y], [Float32], pure=True)[0]


def _plus(x: Float32, y: Float32) -> Float32:
    return ptx.asm("add.rn.f32 $0, $1, $2;", [x, y], [Float32], pure=True)[0]


@dataclass(frozen=True)
class Split:
    """Six products, in the steps that `mainloop` describes.

    Tensor cores cut their sums off, which adds up. So the first parts' product is summed apart and
    for one stage only, which is nearly exact, and is then added with rounding. It also has just the
    infinities and NaN of the true product, where the small terms have `inf - inf`. Those stay in
    the tensor cores for a run of stages. Runs are summed apart, so that a long K loses little more.
    """

    mma: Any
    acc: Accumulator
    large: Accumulator
    small: Accumulator
    carry: Carry
    swapped: bool

    run = 32

    @staticmethod
    def of(mma: Any, acc: Accumulator, swapped: bool) -> "Split":
        carry = Carry.of(len(acc.warp_tile.thread_rows) * len(acc.warp_tile.thread_cols))
        return Split(mma, acc, mma.accumulator(), mma.accumulator(), carry, swapped)

    def begin(self) -> None:
        self.small.clear()

    def take(self, stage: Any, half: int) -> None:
        """`b` has a stage's first parts, then its second, then its third."""
        left, k = self._split(stage.a, 16 * half), 16 * half
        right = [stage.b.rows(i * PART_DEPTH + k, 16) for i in range(3)]
        self.mma.issue(self.large, left[0], right[0], add=bool(half))
        # The same sum, whichever of the caller's operands is the left.
        terms = [(j, i) if self.swapped else (i, j) for i, j in SMALL_TERMS]
        self.mma.issue_all(self.small, [(left[i], right[j]) for i, j in terms])
        if half:
            self.mma.wait(self.large, pending=1)
            self.acc.update(lambda x, r, c: _plus(x, self.large[r, c]))
        else:
            self.mma.wait(pending=2)

    @cute.jit
    def end(self, follows: Flag, goes_on: Flag) -> None:
        self.mma.wait(self.small)
        _add_finite(self.acc, self.small)
        if follows:
            _add(self.acc, self.carry)
        if goes_on:
            self.carry.write(self.acc.all())
            self.acc.clear()

    def _split(self, a: SmemTile, k: int) -> list[Fragment]:
        left, lane = [self.mma.fragment(16) for _ in range(3)], ptx.lane()
        warp_tile, row, first = left[0].warp_tile, lane >> 2, 2 * (lane & 3)
        tile = a.rows(warp_tile.first_row, warp_tile.height)

        def read(down: int, k: int) -> list[Float32]:
            if not tile.transposed:
                return ptx.load(tile.address_of(row, first, (down, k)), Float32, 2)
            places = [tile.address_of(first + i, row, (k, down)) for i in (0, 1)]
            return [ptx.load(place, Float32)[0] for place in places]

        for strip in range(warp_tile.strips):
            pairs = [read(strip * warp_tile.pitch + i, k + j) for j in (0, 8) for i in (0, 8)]
            for part, square in zip(left, zip(*map(parts_of, pairs), strict=True), strict=True):
                part.set_square(strip, 0, list(square))
        return left


def _add_finite(acc: Accumulator, small: Accumulator) -> None:
    terms = [select(cute.math.absf(x) < float("inf"), x, Float32(0.0)) for x in small.all()]
    acc.set_all(list(map(_plus, acc.all(), terms)))


def _add(acc: Accumulator, carry: Carry) -> None:
    acc.set_all(list(map(_plus, acc.all(), carry.read(len(acc.all())))))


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
