"""The gradients of the tensors that a function captured, as atomic sums.

A thread first adds up its neighbouring terms that go to one element, and a warp those that all its
threads end with. A small table would otherwise take an atomic add for each term, on few addresses.

Floats give a sum that depends on the order. So for results that repeat, the sums are 64-bit
integers and the kernel runs twice: with scales of 0 to find each tensor's largest term, and then
with scales that leave room for all terms of that size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from cutlass import Constexpr, Float32, Int32, Int64, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, maximum, select
from cute_kernels.device.lowering import Evaluator, Function
from cute_kernels.device.program import Scattered, parse
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.pointwise import RUN, Grid, evaluate


def fake_sums(text: str, config: Scattered) -> tuple[Any, ...]:
    """Those of each tensor, in its shape. In fixed point, the scales and the peaks follow."""
    dtype, tensors = "int64" if config.fixed_point else "float32", parse(text).tensors
    sums = [gmem.fake_tensor(dtype, tensors[slot][1], align=4) for slot in config.slots]
    return *sums, *[gmem.fake_tensor("float32", 1, align=4) for _ in range(2 * config.fixed_point)]


class _FloatSum:
    def add(self, address: Int64, term: Float32, when: Flag) -> None:
        ptx.add_to(address, term, when=when & ((term == 0.0) ^ True))

    def finish(self) -> None:
        pass


class _FixedSum:
    def __init__(self, scale: Float32, peak: Int64) -> None:
        self.scale, self.peak, self.largest = scale, peak, Int32(0)

    def add(self, address: Int64, term: Float32, when: Flag) -> None:
        (whole,) = ptx.asm("cvt.rni.s64.f32 $0, $1;", [term * self.scale], [Int64], pure=True)
        ptx.add_to(address, whole, when=when & (whole != 0))
        size = select(when, term.bitcast(Int32) & 0x7FFFFFFF, 0)  # which is largest for a NaN
        self.largest = maximum(self.largest, size)

    def finish(self) -> None:
        largest = ptx.over_warp("max", self.largest).bitcast(Float32)
        ptx.raise_to(self.peak, largest, when=(ptx.lane() == 0) & (self.scale == 0.0))


@dataclass(frozen=True)
class Scatter:
    config: Constexpr[Scattered]
    tensors: tuple[cute.Tensor, ...]  # as `fake_sums` has them

    @staticmethod
    def of(config: Scattered | None, tensors: Any) -> "Scatter | None":
        return None if config is None else Scatter(config, tuple(tensors))

    def add(
        self, function: Function, grid: Grid, given: Accumulator, gradient: Accumulator
    ) -> None:
        """For a function that was `given` these floats. A `gradient` of 0 adds nothing."""
        for load, partial in function.program.partials:
            if function.program.nodes[load].value in self.config.slots:
                self._add_load(function, grid, (load, partial), given, gradient)

    def _add_load(
        self, function: Function, grid: Grid, nodes: tuple[int, int], given: Any, gradient: Any
    ) -> None:
        (load, partial), warp_tile = nodes, grid.warp_tile
        place = self.config.slots.index(function.program.nodes[load].value)
        elements = list(product(warp_tile.thread_rows, warp_tile.thread_cols))
        if grid.directions(function.evaluator(), load) == {"cols"}:
            elements.sort(key=lambda at: at[1])

        def body(evaluator: Evaluator) -> None:
            def term_at(r: int, c: int) -> tuple[Int64, Float32]:
                arguments, incoming = grid.at(r, c, given[r, c]), gradient[r, c]
                term = incoming * evaluator.values(arguments, [partial])[0]
                address = evaluator.address(arguments, load, self.tensors[place])
                return address, select(incoming == 0.0, Float32(0.0), term)

            _add_runs(self._sum(place), elements, term_at)

        evaluate(function, grid, nodes, body)

    def _sum(self, place: int) -> _FloatSum | _FixedSum:
        if not self.config.fixed_point:
            return _FloatSum()
        scales, peaks = self.tensors[-2:]
        return _FixedSum(gmem.read(scales, [place]), gmem.address_of(peaks, [place]))


def _add_runs(
    target: _FloatSum | _FixedSum,
    elements: list[tuple[int, int]],
    term_at: Callable[[int, int], tuple[Int64, Float32]],
) -> None:
    address, total = term_at(*elements[0])
    for i, at in enumerate(elements[1:], 1):
        following, term = term_at(*at)
        if following is not address:
            moves = following != address
            target.add(address, total, when=moves)
            total = select(moves, Float32(0.0), total)
            if i % RUN == 0:
                ptx.end_block()  # more addresses at once would spill
        address, total = following, total + term
    is_shared, of_warp = cute.arch.vote_all_sync(address == ptx.shuffle_wide(address, 0)), total
    for distance in (1, 2, 4, 8, 16):
        of_warp += cute.arch.shuffle_sync_bfly(of_warp, distance)
    target.add(address, select(is_shared, of_warp, total), (is_shared ^ True) | (ptx.lane() == 0))
    target.finish()
