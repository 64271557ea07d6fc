"""The passes over a chunk's rows, after its product. `config` has their terms.

Summary    A warp merges a row's partials. For a loss that is known by then, it goes on to the
           coefficients.
Gradient   A CTA turns a row into the gradient of its sums, but for a factor. Exponentials
           need that only at the target, unless a logit was too far above the reference.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int16, Int32, Int64, const_expr, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, ceil_div, quotient, select
from cute_kernels.device.launch import launch
from cute_kernels.gemm.kernels.head.config import (
    LEAST,
    SLOT,
    GradientKernel,
    Logits,
    RescaleKernel,
    SummaryKernel,
)
from cute_kernels.gemm.kernels.head.step import LOG2_E, slope_of

THREADS, VECTOR = 256, 8
REST, PICKED, TOTAL = range(3)  # of the statistics, and of the coefficients
TOP = 3  # after the coefficients: the largest reference of a row's partials


def exp(x: Float32) -> Float32:
    return ptx.exp2(x * LOG2_E)


def log(x: Float32) -> Float32:
    return ptx.log2(x) * (1 / LOG2_E)


def _floats(rank: int, align: int = 4) -> cute.Tensor:
    return gmem.fake_tensor("float32", rank, align)


def _merged(a: list[Float32], b: list[Float32]) -> list[Float32]:
    top = cute.arch.fmax(a[0], b[0])
    powers = [x[1] * exp(x[0] - top) for x in (a, b)]
    return [top, powers[0] + powers[1], a[2] + b[2]]


class Summary:
    """`gradient` is None, or the coefficients, a gain for them, then smoothing, classes and z."""

    def __init__(self, config: SummaryKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        gradient = _floats(2), _floats(1), *[Float32(0.0) for _ in range(3)]
        wanted = self.config.logits.stores != "nothing"
        targets = gmem.fake_tensor("int32", 1, 4)
        return _floats(3, 16), targets, _floats(2), gradient if wanted else None

    @cute.jit
    def __call__(
        self,
        partials: cute.Tensor,
        targets: cute.Tensor,
        statistics: cute.Tensor,
        gradient: Any,
        stream: CUstream,
    ) -> None:
        arguments, ctas = (partials, targets, statistics, gradient), ceil_div(partials.shape[0], 4)
        launch(self.kernel, arguments, self.config.name, ctas, 128, stream)

    @cute.kernel
    def kernel(
        self, partials: cute.Tensor, targets: cute.Tensor, statistics: cute.Tensor, gradient: Any
    ) -> None:
        row = 4 * cute.arch.block_idx()[0] + ptx.warp()
        if row < partials.shape[0]:
            sums, slots = [Float32(LEAST), Float32(0.0), Float32(0.0)], partials.shape[1]
            for first in cutlass.range(ptx.lane(), slots, 8 * 32, unroll=1):
                sums = self._with_eight(sums, partials, row, first)
            cute.arch.sync_warp()
            self._finish(sums, row, gmem.read(targets, [row]) >= 0, (statistics, gradient))

    def _with_eight(self, sums: Any, partials: cute.Tensor, row: Index, first: Index) -> Any:
        slots = [first + 32 * i for i in range(8)]
        addresses = [gmem.nearest_address(partials, (row, slot, 0)) for slot in slots]
        loaded = [
            [*ptx.load(x, Float32, self.config.logits.partial), Float32(0.0)] for x in addresses
        ]
        for slot, (reference, *own) in zip(slots, loaded, strict=True):
            exists = slot < partials.shape[1]
            sums = _merged(sums, [reference, *[select(exists, x, 0.0) for x in own[:2]]])
        return sums

    def _finish(self, sums: Any, row: Index, counts: Flag, results: tuple) -> None:
        for distance in 1, 2, 4, 8, 16:
            sums = _merged(sums, [cute.arch.shuffle_sync_bfly(x, distance) for x in sums])
        (top, power, total), (statistics, gradient) = sums, results
        rest, is_first = cute.arch.fmax(top + log(power), Float32(LEAST), nan=True), ptx.lane() == 0
        for i, x in (REST, rest), (TOTAL, total):
            ptx.store(gmem.address_of(statistics, (i, row)), [x], when=is_first)
        if gradient is None:
            return
        coefficients, gain, smoothing, classes, z_loss = gradient
        picked = gmem.read(statistics, (PICKED, row))
        larger = cute.arch.fmax(rest, picked)
        both = exp(rest - larger) + exp(picked - larger)
        extra, gain = 2 * z_loss * (larger + log(both)), gmem.read(gain, [0])
        of_rest = (1.0 + extra) * exp(rest - larger) / both
        found = of_rest, extra + smoothing - of_rest, -smoothing / classes
        for i, x in enumerate([*[select(counts, gain * x, 0.0) for x in found], top]):
            ptx.store(gmem.address_of(coefficients, (i, row)), [x], when=is_first)


@dataclass(frozen=True)
class Row:
    """With its coefficients over its factor."""

    start: Int64
    partials: Int64
    rest: Float32
    coefficients: list[Float32]
    outer: Float32
    kind: Constexpr[Logits]
    dtype: Constexpr[Any]

    def rewrite(self, col: Index) -> None:
        slot, address = quotient(col, SLOT), self.start + Int64(2 * col)
        (reference,) = ptx.load(self.partials + Int64(4 * self.kind.partial * slot), Float32)
        stored = [x for word in ptx.load(address, Int32, 4) for x in ptx.unpack(self.dtype, word)]
        found = [self._gradient(x, reference) for x in stored]
        ptx.store(address, [ptx.pack(self.dtype, *found[i : i + 2]) for i in range(0, VECTOR, 2)])

    def _gradient(self, stored: Float32, reference: Float32) -> Float32:
        of_rest, _, of_total = self.coefficients
        if self.kind.stores == "exponentials":  # the square root keeps each product in range
            half = exp(cute.arch.fmin(0.5 * (reference - self.rest), Float32(80.0)))
            return stored * half * (half * of_rest)
        power = ptx.exp2(ptx.fma(stored, self.outer * LOG2_E, (reference - self.rest) * LOG2_E))
        gradient = ptx.fma(power, of_rest, of_total)
        return self.through_cap(gradient, reference + stored * self.outer)

    def through_cap(self, gradient: Float32, logit: Float32) -> Float32:
        if not self.kind.capped:
            return gradient
        return gradient * slope_of(logit * cute.arch.rcp_approx(self.outer))


class Gradient:
    """`rows` is the statistics, the coefficients, the references, and where the factors go.

    The rows of `stored` have room for whole vectors. With offsets, each factor is 1.
    """

    def __init__(self, config: GradientKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        stored, targets = gmem.fake_tensor(self.config.dtype, 2), gmem.fake_tensor("int32", 1, 4)
        rows = _floats(2), _floats(2), _floats(1), _floats(1)
        return stored, _floats(3, 16), targets, rows, Float32(0.0)

    @cute.jit
    def __call__(
        self,
        stored: cute.Tensor,
        partials: cute.Tensor,
        targets: cute.Tensor,
        rows: tuple,
        outer: Float32,
        stream: CUstream,
    ) -> None:
        arguments = stored, partials, targets, rows, outer
        launch(self.kernel, arguments, self.config.name, stored.shape[0], THREADS, stream)

    @cute.kernel
    def kernel(
        self,
        stored: cute.Tensor,
        partials: cute.Tensor,
        targets: cute.Tensor,
        rows: tuple,
        outer: Float32,
    ) -> None:
        i, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        factor, is_done = self._factor(rows, i)
        row = self._row((stored, partials), rows, i, (factor, outer))
        if is_done ^ True:
            for col in cutlass.range(VECTOR * thread, stored.shape[1], VECTOR * THREADS, unroll=4):
                row.rewrite(col)
        cute.arch.sync_threads()
        if thread == 0:
            target, (_, of_picked, of_total) = gmem.read(targets, [i]), row.coefficients
            own = row.through_cap(of_picked + of_total, gmem.read(rows[0], (PICKED, i)))
            bits, inside = ptx.pack(row.dtype, own, own), (target >= 0) & (target < stored.shape[1])
            ptx.store(row.start + Int64(2 * target), [Int16(bits)], when=inside)
            if const_expr(self.config.logits.stores == "exponentials"):
                ptx.store(gmem.address_of(rows[3], [i]), [factor])

    def _factor(self, rows: tuple, i: Index) -> tuple[Float32, Flag]:
        """And whether the row is right as it stands."""
        if self.config.logits.stores != "exponentials":
            return Float32(1.0), cutlass.Boolean(False)
        of_rest, of_picked, top = (gmem.read(rows[1], (j, i)) for j in (REST, PICKED, TOP))
        reference, size = gmem.read(rows[2], [i]), cute.math.absf
        factor = of_rest * exp(reference - gmem.read(rows[0], (REST, i)))
        largest = cute.arch.fmax(size(of_rest), size(of_picked), nan=True)
        is_near = (size(factor) * 2.0**64 >= largest) & (size(factor) <= largest * 2.0**64)
        is_done = (top == reference) & is_near
        return select(is_done, factor, largest), is_done | (largest == 0.0)

    def _row(self, tensors: tuple, rows: tuple, i: Index, numbers: tuple) -> Row:
        (factor, outer), config = numbers, self.config
        given = [gmem.read(rows[1], (j, i)) for j in (REST, PICKED, TOTAL)]
        coefficients = [select(factor == 0.0, Float32(0.0), x / factor) for x in given]
        starts = gmem.address_of(tensors[0], (i, 0)), gmem.address_of(tensors[1], (i, 0, 0))
        rest, dtype = gmem.read(rows[0], (REST, i)), gmem.DTYPES[config.dtype]
        return Row(starts[0], starts[1], rest, coefficients, outer, config.logits, dtype)


class Rescale:
    def __init__(self, config: RescaleKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        x, out = (gmem.fake_tensor(x, 2) for x in (self.config.dtype, self.config.out_dtype))
        return x, _floats(1), out, Int32(0)

    @cute.jit
    def __call__(
        self, x: cute.Tensor, factors: cute.Tensor, out: cute.Tensor, ctas: Int32, stream: CUstream
    ) -> None:
        arguments = x, factors, out, Divisor.of(quotient(x.shape[1], VECTOR))
        launch(self.kernel, arguments, self.config.name, ctas, THREADS, stream)

    @cute.kernel
    def kernel(
        self, x: cute.Tensor, factors: cute.Tensor, out: cute.Tensor, across: Divisor
    ) -> None:
        is_one = (factors.shape[0] == 1) & (gmem.read(factors, [0]) == 1.0)
        stays = is_one & (gmem.address_of(x, (0, 0)) == gmem.address_of(out, (0, 0)))
        first = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        end, step = select(stays, 0, x.shape[0] * across.value), THREADS * cute.arch.grid_dim()[0]
        for i in cutlass.range(first, end, step, unroll=1):
            row, col = across.divmod(i)
            values, factor = (
                gmem.read_floats(x, (row, VECTOR * col), VECTOR),
                gmem.read(factors, [row]),
            )
            gmem.write_floats(out, (row, VECTOR * col), _times(values, factor))


def _times(values: list[Float32], factor: Float32) -> list[Float32]:
    return [x * factor for x in values]
