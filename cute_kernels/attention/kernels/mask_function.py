"""The mask that runs a user's `mask_mod`.

Interval arithmetic settles most blocks from their corners. A block that it leaves open is evaluated
strip by strip, until one element has been found visible and one hidden.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from cute_kernels.attention.kernels.coords import BlockStart, Coords
from cute_kernels.attention.kernels.indices import indices_of, position
from cute_kernels.device import ptx
from cute_kernels.device.bounds import bounds_of
from cute_kernels.device.integers import Flag, Index, clamp, minimum, select
from cute_kernels.device.intervals import Interval
from cute_kernels.device.lowering import Evaluator, Function, Shifted
from cute_kernels.device.registers import Registers
from cute_kernels.gemm.blocks.fragments import WarpTile
from cute_kernels.gemm.blocks.pointwise import Grid, Line, evaluate

STEP = 16  # columns in one turn of a loop; a thread has four of them


@dataclass(frozen=True)
class MaskFunction:
    function: Function
    transposed: Constexpr[bool]

    def bound(self, start: BlockStart, tile: tuple[int, int]) -> tuple[Flag, Flag]:
        """As `classify`, by intervals alone. It says `True, False` if those cannot tell."""
        ends = start.row, minimum(start.row + tile[0], start.rows) - 1
        rows = Interval(*(position(row, start.first_query) for row in ends))
        cols = Interval(start.col, minimum(start.col + tile[1], start.cols) - 1)
        box = dict(enumerate((cols, rows) if self.transposed else (rows, cols), 2))
        evaluator, fixed = self.function.evaluator(), [Shifted(start.batch), Shifted(start.head)]
        (result,) = bounds_of(evaluator, fixed, box, [self.function.program.result])
        return Boolean(result.high != 0), Boolean(result.low != 0)

    @cute.jit
    def classify(self, start: BlockStart, tile: tuple[int, int]) -> tuple[Flag, Flag]:
        some, every = self.bound(start, tile)
        if some & (every ^ True):
            some, every, row = Boolean(False), Boolean(True), start.row
            while (row < minimum(start.row + tile[0], start.rows)) & ((some ^ True) | every):
                in_part, in_whole = self._classify_strip(start, row, tile[1])
                some, every, row = some | in_part, every & in_whole, row + 16
        return some, every

    def _classify_strip(self, start: BlockStart, row: Index, cols: int) -> tuple[Flag, Flag]:
        place = WarpTile(0, 0, 1, 16, cols), start.batch, start.head, row, start.col
        coords = Coords(*place, transposed=self.transposed, first_query=start.first_query)
        visible, hidden, rest = [], [], start.cols - start.col
        count = 2 * (rest >> 3) + clamp((rest & 7) - 2 * (ptx.lane() & 3), 0, 2)
        for (r, word), bits in self.visible(coords).items():
            own = clamp(minimum(count, cols // 4) - 32 * word, 0, 32)
            exists = select(coords.row(r) < start.rows, ptx.low_bits(own), 0)
            visible.append(bits & exists)
            hidden.append(~bits & exists)
        some = cute.arch.vote_any_sync(reduce(or_, visible) != 0)
        return some, cute.arch.vote_all_sync(reduce(or_, hidden) == 0)

    def visible(self, coords: Coords) -> dict[tuple[int, int], Int32]:
        bits, whole = dict[tuple[int, int], Int32](), coords.warp_tile
        for word, col in enumerate(range(0, whole.cols, 128)):
            part = replace(whole, first_col=whole.first_col + col, cols=min(whole.cols - col, 128))
            words = self._words(Grid(part, indices_of(replace(coords, warp_tile=part))))
            bits |= {(r, word): words[r] for r in whole.thread_rows}
        return bits

    def _words(self, grid: Grid) -> Registers:
        program, rows = self.function.program, grid.warp_tile.thread_rows
        words = Registers.empty(len(rows), Int32)

        def body(evaluator: Evaluator) -> None:
            needed = evaluator.needed([program.result])
            ahead = [i for i in needed if "cols" not in grid.directions(evaluator, i)]
            for r in rows:
                evaluator.values(grid.at(r, 0), ahead)
                words[r] = Int32(0)
            _for_each_step(partial(_add_step, evaluator, grid, words), grid.warp_tile.cols // STEP)

        evaluate(self.function, grid, [program.result], body)
        return words


def _add_step(ahead: Evaluator, whole: Grid, words: Registers, number: Int32) -> None:
    """Adds the bits of `STEP` columns to each row's word."""
    evaluator, warp_tile = ahead.fork(), replace(whole.warp_tile, cols=STEP)
    lines = [
        Line.of_cols(warp_tile, x.at(0, 0).base + STEP * number) if x and x.along == "cols" else x
        for x in whole.lines
    ]
    grid, result = Grid(warp_tile, lines), [evaluator.program.result]
    for r in warp_tile.thread_rows:
        flags = [evaluator.values(grid.at(r, c), result)[0] for c in warp_tile.thread_cols]
        bits = reduce(or_, [select(flag, 1 << c, 0) for c, flag in enumerate(flags)])
        words[r] |= bits << (number * len(flags))


@cute.jit
def _for_each_step(step: Any, count: int) -> None:
    for number in cutlass.range(count, unroll=1):
        step(number)
