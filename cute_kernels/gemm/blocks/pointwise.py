"""A user's function on the elements of a warp tile that one thread holds."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from cutlass import cute

from cute_kernels.device import ptx
from cute_kernels.device.bounds import bounds_of
from cute_kernels.device.integers import Index, maximum, minimum
from cute_kernels.device.intervals import Interval, rule_of
from cute_kernels.device.lowering import Evaluator, Function, Shifted
from cute_kernels.gemm.blocks.fragments import WarpTile

RUN = 16  # elements whose loads may be in flight at once
LIGHT = 6  # operations for each element, of which ptxas may interleave any number
_FLATTENING = {"min", "max", "floordiv"}


class Line(NamedTuple):
    """An integer argument: one value, or one for each of a thread's "rows" or "cols"."""

    values: Sequence[Shifted]
    along: str = ""

    @staticmethod
    def of(value: Index) -> "Line":
        return Line([Shifted(ptx.here(value))])

    @staticmethod
    def of_rows(warp_tile: WarpTile, first: Index) -> "Line":
        """From that of the thread's first row."""
        first, pitch = ptx.here(first), warp_tile.pitch
        return Line(
            [Shifted(first, r // 2 * pitch + r % 2 * 8) for r in warp_tile.thread_rows], "rows"
        )

    @staticmethod
    def of_cols(warp_tile: WarpTile, first: Index) -> "Line":
        first = ptx.here(first)
        return Line([Shifted(first, c // 2 * 8 + c % 2) for c in warp_tile.thread_cols], "cols")

    def at(self, r: int, c: int) -> Shifted:
        return self.values[{"": 0, "rows": r, "cols": c}[self.along]]

    def hull(self) -> Interval:
        if all(x.base is self.values[0].base for x in self.values):
            return Interval(*[x.base + x.offset for x in (self.values[0], self.values[-1])])
        values = [x.base + x.offset for x in self.values]
        return Interval(reduce(minimum, values), reduce(maximum, values))


class Grid:
    """The arguments of each element. `lines` has None in the place of a float."""

    def __init__(self, warp_tile: WarpTile, lines: Sequence[Line | None]) -> None:
        self.warp_tile, self.lines = warp_tile, lines

    def at(self, r: int, c: int, value: Any = None) -> list[Any]:
        return [value if line is None else line.at(r, c) for line in self.lines]

    def directions(self, evaluator: Evaluator, node: int) -> set[str]:
        """In which it varies."""
        nodes = [evaluator.program.nodes[i] for i in evaluator.needed([node])]
        lines = [self.lines[x.value] for x in nodes if x.op == "argument"]
        return {x for line in lines for x in ([line.along] if line else ["rows", "cols"]) if x}

    def elements(self, evaluator: Evaluator, outputs: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Column by column, so that few of the columns' terms are in registers at once."""
        program, rows = evaluator.program, self.warp_tile.thread_rows
        nodes = [i for i in evaluator.needed(outputs) if "cols" in self.directions(evaluator, i)]
        is_heavy = len(nodes) > LIGHT or any(program.nodes[i].op == "load" for i in nodes)
        for c in self.warp_tile.thread_cols:
            if is_heavy and c and c * len(rows) % RUN == 0:
                ptx.end_block()  # or ptxas interleaves so many that registers spill
            yield from ((r, c) for r in rows)


def evaluate(
    function: Function, grid: Grid, outputs: Sequence[int], body: Callable[[Evaluator], None]
) -> None:
    """Calls `body`, which computes `outputs` for the elements and leaves them in registers.

    An index such as a clamped distance is the same throughout most tiles. Those tiles take another
    branch, which reads one element where the first reads one for each.
    """
    evaluator = function.evaluator()
    indices = _flattening_indices(evaluator, grid, outputs)
    if not indices:
        return body(evaluator)
    box = {i: line.hull() for i, line in enumerate(grid.lines) if line and line.along}
    bounds = bounds_of(evaluator, grid.at(0, 0), box, indices)
    is_flat = cute.arch.vote_all_sync(reduce(and_, [x.low == x.high for x in bounds]))
    flat = evaluator.fork({i: x.low for i, x in zip(indices, bounds, strict=True)})
    _either(is_flat, body, flat, evaluator)


@cute.jit
def _either(is_flat: Any, body: Any, flat: Any, usual: Any) -> None:
    if is_flat:
        body(flat)
    else:
        body(usual)


def _flattening_indices(evaluator: Evaluator, grid: Grid, outputs: Sequence[int]) -> list[int]:
    """Of the loads that differ for each element, the indices that intervals can show constant."""
    program = evaluator.program

    def may_be_flat(index: int) -> bool:
        nodes = [i for i in program.needed([index]) if grid.directions(evaluator, i)]
        steps = [i for i in nodes if program.nodes[i][:2] != ("argument", "int")]
        flattens = any(program.nodes[i].op in _FLATTENING for i in steps)
        return flattens and all(rule_of(program, i) for i in steps)

    found: list[int] = []
    for i in program.needed(outputs):
        if program.nodes[i].op == "load" and len(grid.directions(evaluator, i)) == 2:
            indices = program.nodes[i].inputs
            flat = [x for x in indices if grid.directions(evaluator, x) and may_be_flat(x)]
            if not any("cols" in grid.directions(evaluator, x) for x in indices if x not in flat):
                found += flat
    return found
