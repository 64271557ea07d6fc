"""One tile product on the tensor cores: `acc (+)= a @ b`, with fp32 sums, or int32 of int8.

`a` is a `SmemTile` in shared memory or a `Fragment` in registers, and `b` is a `SmemTile`. Either
tile may be transposed. The result is split into a grid of equal parts, one for each *unit*: a
warpgroup for `Wgmma`, a warp for `WarpMma`. Callers pass whole tiles, and each unit picks out its
own part.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar

from cutlass import Float8E4M3FN, Float16, Float32, Int8, Int32, TFloat32
from cutlass.cute.nvgpu import warpgroup

from cute_kernels.device import narrow, ptx
from cute_kernels.device.integers import Flag, Index, quotient, remainder
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import (
    Accumulator,
    Fragment,
    HalfAccumulator,
    WarpTile,
    load_square,
)


@dataclass(frozen=True)
class Mma:
    """How a product of `shape` is shared out. `warp` counts from the first warp that takes part."""

    dtype: Any
    shape: tuple[int, int]
    grid: tuple[int, int]
    warp: Index
    b_dtype: Any = None  # if it is not `dtype`: the other kind of fp8
    fp8_cores: bool = True

    unit_warps: ClassVar[int]

    @property
    def depth(self) -> int:
        """Of one instruction."""
        return 256 // self.dtype.width

    @property
    def sums(self) -> Any:
        return Int32 if self.dtype is Int8 else Float32

    @property
    def _types(self) -> str:
        """As instructions name them."""
        return ".".join(
            ptx.TYPE_NAMES[x] for x in (self.sums, self.dtype, self.b_dtype or self.dtype)
        )

    @property
    def rows(self) -> int:
        return self.shape[0] // self.grid[0]

    @property
    def cols(self) -> int:
        return self.shape[1] // self.grid[1]

    @property
    def origin(self) -> tuple[Index, Index]:
        """Where this unit's part starts."""
        unit = quotient(self.warp, self.unit_warps)
        row = remainder(unit, self.grid[0]) * self.rows if self.grid[0] > 1 else 0
        col = quotient(unit, self.grid[0]) * self.cols if self.grid[1] > 1 else 0
        return row, col

    @property
    def warp_tile(self) -> WarpTile:
        row, col = self.origin
        pitch = 16 * self.unit_warps
        first_row = row + 16 * remainder(self.warp, self.unit_warps)
        return WarpTile(first_row, col, self.rows // pitch, pitch, self.cols)

    def accumulator(self, of_floats: bool = False) -> Accumulator:
        return Accumulator.empty(self.warp_tile, Float32 if of_floats else self.sums)

    def fragment(self, depth: int) -> Fragment:
        """Registers for this product's `a`."""
        return Fragment.empty(self.dtype, replace(self.warp_tile, first_col=0, cols=depth))


@dataclass(frozen=True)
class Wgmma(Mma):
    """Hopper's asynchronous product: `issue` starts it, and `wait` ends it."""

    # An instruction may name only as many registers as each thread has at launch.
    instructions: int = 1  # side by side, each with whole panels of `b`

    unit_warps = 4

    def narrowed(self, cols: int) -> "Wgmma":
        return replace(self, shape=(self.shape[0], cols))

    def issue(
        self, acc: Accumulator, a: SmemTile | Fragment, b: SmemTile, add: Flag = False
    ) -> None:
        """Starts one group of instructions. With `add`, the product is added to `acc`."""
        self.issue_all(acc, [(a, b)], add)

    def issue_all(self, acc: Accumulator, pairs: Sequence[tuple], add: Flag = True) -> None:
        """Likewise, for the sum of several products."""
        (row, col), cols = self.origin, self.cols // self.instructions
        pairs = [(a, b.cols(col, self.cols)) for a, b in pairs]
        warpgroup.fence()
        for i, (a, b) in enumerate(pairs):
            for strip, first in product(range(self.rows // 64), range(0, self.cols, cols)):
                left = a.rows(row + 64 * strip, 64) if isinstance(a, SmemTile) else a
                self._issue_strip(
                    acc, (strip, first, cols), left, b.cols(first, cols), i > 0 or add
                )
        warpgroup.commit_group()

    @staticmethod
    def wait(*finished: Accumulator, pending: int = 0) -> None:
        """Waits for all but the last `pending` groups; `finished` may be read afterwards."""
        warpgroup.wait_group(pending)
        for acc in finished:
            acc.pin()  # the compiler takes a result to be there once its instruction is issued

    def _issue_strip(
        self, acc: Accumulator, part: tuple, a: SmemTile | Fragment, b: SmemTile, add: Flag
    ) -> None:
        (strip, _, cols), positions = part, acc.positions(*part)
        count = len(positions)
        opcode = f"wgmma.mma_async.sync.aligned.m64n{cols}k{self.depth}.{self._types}"
        inputs = [Int32(add), _descriptor_start(b)]
        inputs += [_descriptor_start(a)] if isinstance(a, SmemTile) else []
        text = f"{{ .reg .pred add; .reg .b32 low; .reg .b64 a, b; setp.ne.b32 add, ${count}, 0;\n"
        for k in range(0, b.shape[0], self.depth):
            text += _descriptor("b", f"${count + 1}", b.T, k)
            if isinstance(a, SmemTile):
                text += _descriptor("a", f"${count + 2}", a, k)
                left, transposes = "a", f"{a.transposed:d}, {not b.transposed:d}"
            else:
                left, transposes = ptx.operands(count + len(inputs), 4), f"{not b.transposed:d}"
                inputs += a.square(strip, k)
            keep = "1" if k else "add"
            # Only floats can be negated, and only 16-bit ones transposed.
            flags = ", 1, 1" * (self.sums is not Int32) + f", {transposes}" * (
                self.dtype.width == 16
            )
            text += f"{opcode} {ptx.operands(0, count)}, {left}, b, {keep}{flags};\n"
        if add is False:
            values = ptx.asm(text + "}", inputs, [acc.values.kind] * count)
        else:
            values = ptx.asm(text + "}", inputs, updates=[acc[at] for at in positions])
        for at, value in zip(positions, values, strict=True):
            acc[at] = value


class HalfWgmma(Wgmma):
    """With sums in fp16, which take half the registers."""

    @property
    def sums(self) -> Any:
        return Float16

    def accumulator(self, of_floats: bool = False) -> Accumulator:
        return HalfAccumulator.empty(self.warp_tile)


def _descriptor_start(tile: SmemTile) -> Int32:
    """The address field of a matrix descriptor: within this CTA, in units of 16 bytes."""
    return ((tile.address + tile.skew) & 0x3FFFF) >> 4


def _descriptor(name: str, start: str, tile: SmemTile, k: int) -> str:
    """PTX that describes 32 bytes of the rows of `tile` from column `k` on.

    Beside the address, a descriptor holds the bytes from one panel to the next (bit 16) and from
    one group of 8 lines to the next (bit 32), and the swizzle (bit 62).
    """
    part = replace(tile, address=0, skew=0).cols(k, 32 // tile.itemsize)
    low = (part.address + part.skew >> 4) + (tile.panel_bytes >> 4 << 16)
    high = (8 * tile.span >> 4) + ({128: 1, 64: 2, 32: 3}[tile.span] << 30)
    return f"add.s32 low, {start}, {low}; mov.b64 {name}, {{low, {high:#x}}};\n"


class WarpMma(Mma):
    """Ampere's product: `ldmatrix` brings operands to registers, and `mma.sync` multiplies them."""

    unit_warps = 1

    def issue(
        self, acc: Accumulator, a: SmemTile | Fragment, b: SmemTile, add: bool = False
    ) -> None:
        """Computes the whole product. With `add`, it is added to `acc`."""
        if not add:
            acc.clear()
        for k in range(0, b.shape[0], self.depth):
            left = self.left_slice(a, k)
            for col in range(0, self.cols, 16):
                self._multiply_square(acc, left, self._right_square(b, k, col), col)

    def issue_all(self, acc: Accumulator, pairs: Sequence[tuple]) -> None:
        for a, b in pairs:
            self.issue(acc, a, b, add=True)

    @staticmethod
    def wait(*finished: Accumulator, pending: int = 0) -> None:
        """Nothing is left to wait for."""

    def left_slice(self, a: SmemTile | Fragment, k: int) -> list[list[Int32]]:
        """This warp's squares of `a` at depth `k`."""
        if isinstance(a, Fragment):
            return [self._rounded(a.square(strip, k)) for strip in range(self.rows // 16)]
        rows = a.rows(self.origin[0], self.rows)
        return [self._rounded(load_square(rows, row, k)) for row in range(0, self.rows, 16)]

    def right_slice(self, b: SmemTile, k: int) -> list[list[Int32]]:
        """This warp's squares of `b` at depth `k`."""
        return [self._right_square(b, k, col) for col in range(0, self.cols, 16)]

    def multiply(self, acc: Accumulator, left: list[list[Int32]], right: list[list[Int32]]) -> None:
        """Adds the product of two slices, for loops that load the next slices meanwhile."""
        for i, square in enumerate(right):
            self._multiply_square(acc, left, square, 16 * i)

    def _right_square(self, b: SmemTile, k: int, col: int) -> list[Int32]:
        return self._rounded(load_square(b.cols(self.origin[1], self.cols), k, col, right=True))

    def _rounded(self, square: list[Int32]) -> list[Int32]:
        """The tensor cores would cut fp32 off."""
        if self.dtype is not TFloat32:
            return square
        return [ptx.asm("cvt.rna.tf32.f32 $0, $1;", [x], [Int32], pure=True)[0] for x in square]

    def _multiply_square(
        self, acc: Accumulator, left: list[list[Int32]], right: list[Int32], col: int
    ) -> None:
        if self.dtype.width == 8 and self.sums is Float32 and not self.fp8_cores:
            self._multiply_as_halves(acc, left, right, col)
            return
        result, a, b = ptx.operands(0, 4), ptx.operands(4, 4), ptx.operands(8, 2)
        text = f"mma.sync.aligned.m16n8k{self.depth}.row.col.{self._types}"
        text += f".{ptx.TYPE_NAMES[self.sums]} {result}, {a}, {b}, {result};"
        for half in (0, 1):
            for strip, square in enumerate(left):
                positions = acc.positions(strip, col + 8 * half, 8)
                inputs = [*square, *right[2 * half : 2 * half + 2]]
                values = ptx.asm(text, inputs, updates=[acc[at] for at in positions], memory=False)
                for at, value in zip(positions, values, strict=True):
                    acc[at] = value

    def _multiply_as_halves(
        self, acc: Accumulator, left: list[list[Int32]], right: list[Int32], col: int
    ) -> None:
        """Each word gives two of fp16. That reorders K, but in both operands alike."""
        halves = replace(self, dtype=Float16, b_dtype=None)
        is_e4m3 = [dtype is Float8E4M3FN for dtype in (self.dtype, self.b_dtype or self.dtype)]
        for first in (0, 2):
            a = [
                [narrow.fp8_to_halves(is_e4m3[0], x, first, False) for x in square]
                for square in left
            ]
            b = [narrow.fp8_to_halves(is_e4m3[1], x, first, False) for x in right]
            halves._multiply_square(acc, a, b, col)
