"""A user's `epilogue`: its step in a GEMM, and a kernel for it alone and for its gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, ceil_div, quotient, remainder, select
from cute_kernels.device.launch import launch
from cute_kernels.device.lowering import Evaluator, Function, Shifted, fake_captures
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.pointwise import Grid, Line, evaluate
from cute_kernels.gemm.blocks.scatter import Scatter, fake_sums
from cute_kernels.gemm.blocks.store import DirectStore
from cute_kernels.gemm.kernels.config import FunctionKernel

WARPS, SIDE = 4, 32  # of `Alone`: a warp takes a square of elements


@dataclass(frozen=True)
class Apply:
    function: Function
    height: Divisor  # of one matrix; the kernel's rows may go through many
    swapped: Constexpr[bool]

    @staticmethod
    def of(text: str, captures: Any, height: Index, swapped: bool = False) -> "Apply":
        return Apply(Function.of(text, captures), Divisor.of(height), swapped)

    def grid(self, warp_tile: WarpTile, origin: Sequence[Index]) -> Grid:
        down = Line.of_rows(warp_tile, origin[0] + warp_tile.row(0))
        across = Line.of_cols(warp_tile, origin[1] + warp_tile.col(0))
        rows, cols = (across, down) if self.swapped else (down, across)
        own = [Shifted(self.height.divmod(x.base + x.offset)[1]) for x in rows.values]
        return Grid(warp_tile, [None, rows._replace(values=own), cols])

    def apply(self, acc: Accumulator, origin: Sequence[Index]) -> Accumulator:
        grid, outputs = self.grid(acc.warp_tile, origin), [self.function.program.result]
        evaluator = self.function.evaluator()
        for r, c in grid.elements(evaluator, outputs):
            acc[r, c] = ptx.settled(*evaluator.values(grid.at(r, c, acc[r, c]), outputs))
        return acc


class Alone:
    """It reads by element, at any strides."""

    def __init__(self, config: FunctionKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        config = self.config
        dy = gmem.fake_tensor(config.dy_dtype, 2, align=2) if config.dy_dtype else None
        values = gmem.fake_tensor("float32", 2, align=4) if config.reads_values else None
        results = tuple(gmem.fake_tensor(dtype, 2) for dtype in config.dtypes)
        sums = config.scattered and fake_sums(config.function, config.scattered)
        return dy, values, results, Int32(0), fake_captures(config.function), sums

    @cute.jit
    def __call__(
        self,
        dy: Any,
        values: Any,
        results: tuple,
        height: Int32,
        captures: Any,
        sums: Any,
        stream: CUstream,
    ) -> None:
        config, (rows, cols) = self.config, results[0].shape
        step, scatter = (
            Apply.of(config.function, captures, height),
            Scatter.of(config.scattered, sums),
        )
        ctas = ceil_div(rows, SIDE) * ceil_div(cols, WARPS * SIDE)
        launch(
            self.kernel, (step, scatter, dy, values, results), config.name, ctas, 32 * WARPS, stream
        )

    @cute.kernel
    def kernel(self, step: Apply, scatter: Any, dy: Any, values: Any, results: tuple) -> None:
        index, across = cute.arch.block_idx()[0], ceil_div(results[0].shape[1], WARPS * SIDE)
        row, col = quotient(index, across), remainder(index, across) * WARPS + ptx.warp()
        self.run(step, scatter, (dy, values, results), (SIDE * row, SIDE * col))

    def run(self, step: Apply, scatter: Any, tensors: Any, origin: Sequence[Index]) -> None:
        (dy, values, results), vectors = tensors, self.config.vectors
        stores = [DirectStore(x, whole_vectors=vectors, aligned=vectors) for x in results]
        given, program = _read(values, origin), step.function.program
        if dy is None:
            stores[0].write(step.apply(given, origin), origin)
            return
        incoming, grid = _read(dy, origin), step.grid(given.warp_tile, origin)
        partials = {program.nodes[load].value: by for load, by in program.partials}
        outputs: Any = [program.slope, *(partials[slot] for slot in self.config.direct)]
        gradients = [Accumulator.empty(given.warp_tile) for _ in outputs]

        def body(evaluator: Evaluator) -> None:
            for at in product(given.warp_tile.thread_rows, given.warp_tile.thread_cols):
                slopes = evaluator.values(grid.at(*at, given[at]), outputs)
                for gradient, slope in zip(gradients, slopes, strict=True):
                    gradient[at] = incoming[at] * slope

        evaluate(step.function, grid, outputs, body)
        for store, gradient in zip(stores, gradients, strict=True):
            store.write(gradient, origin)
        if scatter is not None:
            scatter.add(step.function, grid, given, incoming)


def _read(matrix: cute.Tensor | None, origin: Sequence[Index]) -> Accumulator:
    """A warp's square, with zeros outside the matrix."""
    square = Accumulator.empty(WarpTile(0, 0, SIDE // 16, 16, SIDE))
    square.clear()
    if matrix is not None:
        for r, c in product(square.warp_tile.thread_rows, square.warp_tile.thread_cols):
            row, col = origin[0] + square.warp_tile.row(r), origin[1] + square.warp_tile.col(c)
            inside = (row < matrix.shape[0]) & (col < matrix.shape[1])
            square[r, c] = select(inside, gmem.read(matrix, (row, col)), Float32(0.0))
    return square
