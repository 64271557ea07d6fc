"""The score mod that runs a user's `score_mod`.

Factors that are the same throughout a launch cost nothing at either end of it. The scale joins the
first of them, and the last becomes the unit that the exponential multiplies by.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Float32

from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.indices import indices_of
from cute_kernels.attention.kernels.softmax import Scale
from cute_kernels.device.lowering import Evaluator, Function
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.pointwise import Grid, evaluate
from cute_kernels.gemm.blocks.scatter import Scatter


@dataclass(frozen=True)
class ScoreFunction:
    function: Function
    unit: Scale | None  # of the result; the exponential takes it only if it is positive

    @staticmethod
    def of(unit: Float32, text: str, captures: Any) -> tuple[Scale, "ScoreFunction"]:
        """For scores in multiples of `unit`. Also gives the softmax's scale for the results."""
        function, result_unit = Function.in_units(text, captures, unit)
        scale = Scale.of(Float32(1.0) if result_unit is None else result_unit)
        return scale, ScoreFunction(function, None if result_unit is None else scale)

    def for_backward(self) -> tuple["ScoreFunction", Float32]:
        """It takes no maxima, so its exponent may have any sign. Also gives that one's factor."""
        return replace(self, unit=None), self.unit.ahead if self.unit else Float32(1.0)

    @property
    def has_slope(self) -> bool:
        """Other than 1."""
        program = self.function.program
        return program.slope is not None and program.constant(program.slope) != 1

    @property
    def is_capped(self) -> bool:
        program = self.function.program
        return program.nodes[program.result].op == "rough_tanh"

    def apply(self, scores: Accumulator, coords: Coords) -> None:
        self._update(scores, None, _grid(coords))
        if self.unit:
            self.unit.apply_ahead(scores)

    def apply_and_differentiate(
        self, scores: Accumulator, gradient: Callable[[], Accumulator], coords: Coords
    ) -> None:
        """Also multiplies `gradient` by the derivative. It asks for that as late as it can."""
        program, grid = self.function.program, _grid(coords)
        slope: Any = program.slope
        if not self.has_slope:
            self._update(scores, None, grid)
        elif any(
            program.nodes[i].op == "argument" for i in program.needed([slope], [program.result])
        ):
            self._update(scores, gradient(), grid)
        else:  # it follows from the result, as that of a cap does
            self._update(scores, None, grid)
            evaluator = self.function.evaluator()
            gradient().update(
                lambda g, r, c: g * evaluator.values((), [slope], {program.result: scores[r, c]})[0]
            )

    def scatter(
        self, sums: Scatter, given: Accumulator, gradient: Accumulator, coords: Coords
    ) -> None:
        """Adds to the gradients of the captured tensors."""
        sums.add(self.function, _grid(coords), given, gradient)

    def _update(self, scores: Accumulator, gradient: Accumulator | None, grid: Grid) -> None:
        program = self.function.program
        outputs: Any = [program.result, program.slope] if gradient else [program.result]

        def body(evaluator: Evaluator) -> None:
            for r, c in grid.elements(evaluator, outputs):
                scores[r, c], *slope = evaluator.values(grid.at(r, c, scores[r, c]), outputs)
                if gradient:
                    gradient[r, c] *= slope[0]

        evaluate(self.function, grid, outputs, body)


def _grid(coords: Coords) -> Grid:
    return Grid(coords.warp_tile, [None, *indices_of(coords)])
