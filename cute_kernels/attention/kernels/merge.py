"""Merging attention's partial results, on every architecture. Memory bandwidth is the limit.

A row is one head of one token. Its parts have the weights `w = softmax(lses)`, and

    out = Σ w[i] outs[i]        douts[i] = w[i] dout
    lse = logsumexp(lses)       dlses[i] = w[i] (dout·outs[i] - dout·out + dlse)

Eight lanes share a row, so together they move 128 bytes at a time. Parts are found in two loops:
one at run time along a stack, and an unrolled one over the stacks, whose loads thus overlap.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint64, cute

from cute_kernels.attention.kernels.config import MergeKernel
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, select
from cute_kernels.device.launch import launch

LANES = 8
THREADS = 256

Stacks = tuple[cute.Tensor, ...]


@dataclass(frozen=True)
class Row:
    """A thread's row in any of the tensors. `part` is left out for those that are no stacks."""

    batch: Int32
    token: Int32
    head: Int32
    exists: Boolean

    @staticmethod
    def of_thread(stack: cute.Tensor) -> "Row":
        """Threads past the end repeat the last row, so that whole warps reach the shuffles."""
        thread = Int64(cute.arch.block_idx()[0]) * THREADS + cute.arch.thread_idx()[0]
        index, rows = thread >> int(math.log2(LANES)), _count_rows(stack)
        rest, head = _divmod(select(index < rows, index, rows - 1), stack.shape[3])
        batch, token = _divmod(rest, stack.shape[2])
        return Row(Int32(batch), token, head, index < rows)

    def scalar(self, tensor: cute.Tensor, *part: Index) -> Float32:
        return _at(tensor, (*part, self.batch, self.head, self.token), 1)[0]

    def set_scalar(self, tensor: cute.Tensor, value: Float32, *part: Index) -> None:
        address = gmem.address_of(tensor, (*part, self.batch, self.head, self.token))
        ptx.store(address, [value], when=self.exists & (_lane() == 0))

    def vector(self, tensor: cute.Tensor, column: Int32, width: int, *part: Index) -> cute.Tensor:
        return _at(tensor, (*part, self.batch, self.token, self.head, column), width)


@dataclass(frozen=True)
class Weights:
    """The softmax of a row's LSEs. A merged LSE cannot give it: a huge one has lost `row_sum`."""

    row_max: Float32
    row_sum: Float32

    @staticmethod
    @cute.jit
    def of(row: Row, lses: Stacks) -> "Weights":
        row_max, row_sum = Float32(-math.inf), Float32(0.0)
        for part in cutlass.range(lses[0].shape[0], unroll=1):
            for i in cutlass.range_constexpr(len(lses)):
                row_max = cute.arch.fmax(row_max, row.scalar(lses[i], part))
        row_max = _unless_absent(row_max, row_max)
        for part in cutlass.range(lses[0].shape[0], unroll=1):
            for i in cutlass.range_constexpr(len(lses)):
                row_sum += _exp(row.scalar(lses[i], part) - row_max)
        return Weights(row_max, row_sum)

    @property
    def lse(self) -> Float32:
        return self.row_max + ptx.log2(self.row_sum) * math.log(2)

    def times(self, lse: Float32, values: Sequence[Float32]) -> list[Float32]:
        """Weighted by the part with this LSE. An absent part gives 0, even of NaN."""
        weight = _exp(lse - self.row_max) * cute.arch.rcp_approx(self.row_sum)
        return [_unless_absent(lse, weight * value) for value in values]


class Program:
    def __init__(self, config: MergeKernel) -> None:
        self.config = config
        self.dtype = gmem.DTYPES[config.dtype]
        self.width = 128 // self.dtype.width if config.vectors else 1

    def fake_stacks(self) -> tuple[Stacks, Stacks]:
        stacks = range(self.config.stacks)
        return tuple(_fake(self.dtype, 5) for _ in stacks), tuple(_fake(Float32, 4) for _ in stacks)

    def launch(self, kernel: Any, tensors: Sequence[Any], stream: CUstream) -> None:
        per_block = THREADS // LANES
        blocks = Int32((_count_rows(tensors[0][0]) + (per_block - 1)) // per_block)
        launch(
            kernel,
            tensors,
            self.config.name,
            ctas=blocks,
            threads=THREADS,
            stream=stream,
            min_blocks_per_mp=1,
        )


class Forward(Program):
    def arguments(self) -> tuple[Any, ...]:
        return *self.fake_stacks(), _fake(self.dtype, 4), _fake(Float32, 3)

    @cute.jit
    def __call__(
        self, outs: tuple, lses: tuple, out: cute.Tensor, lse: cute.Tensor, stream: CUstream
    ) -> None:
        self.launch(self.kernel, (outs, lses, out, lse), stream)

    @cute.kernel
    def kernel(self, outs: tuple, lses: tuple, out: cute.Tensor, lse: cute.Tensor) -> None:
        row, width = Row.of_thread(outs[0]), self.width
        weights = Weights.of(row, lses)
        row.set_scalar(lse, weights.lse)
        sums = cute.make_rmem_tensor(width, Float32)
        for column in cutlass.range(_lane() * width, out.shape[3], LANES * width, unroll=1):
            sums.fill(0.0)
            for part in cutlass.range(outs[0].shape[0], unroll=1):
                for i in cutlass.range_constexpr(len(outs)):
                    values = _load(row.vector(outs[i], column, width, part))
                    _add(sums, weights.times(row.scalar(lses[i], part), values))
            if row.exists:
                _store(row.vector(out, column, width), [sums[j] for j in range(width)])


class Backward(Program):
    def arguments(self) -> tuple[Any, ...]:
        return *self.fake_stacks(), _fake(self.dtype, 4), _fake(Float32, 3), *self.fake_stacks()

    @cute.jit
    def __call__(
        self,
        outs: tuple,
        lses: tuple,
        dout: cute.Tensor,
        dlse: cute.Tensor,
        douts: tuple,
        dlses: tuple,
        stream: CUstream,
    ) -> None:
        self.launch(self.kernel, (outs, lses, dout, dlse, douts, dlses), stream)

    @cute.kernel
    def kernel(
        self,
        outs: tuple,
        lses: tuple,
        dout: cute.Tensor,
        dlse: cute.Tensor,
        douts: tuple,
        dlses: tuple,
    ) -> None:
        row, width = Row.of_thread(outs[0]), self.width
        weights = Weights.of(row, lses)
        mean = Float32(0.0)  # dout·out, free of the rounding of a stored `out`
        for part in cutlass.range(outs[0].shape[0], unroll=1):
            for i in cutlass.range_constexpr(len(outs)):
                dot = self.dot(row, dout, outs[i], part)
                mean += weights.times(row.scalar(lses[i], part), [dot])[0]
        for part in cutlass.range(outs[0].shape[0], unroll=1):
            for i in cutlass.range_constexpr(len(outs)):
                lse = row.scalar(lses[i], part)
                slope = self.dot(row, dout, outs[i], part) - mean + row.scalar(dlse)
                row.set_scalar(dlses[i], weights.times(lse, [slope])[0], part)
                for column in cutlass.range(
                    _lane() * width, dout.shape[3], LANES * width, unroll=1
                ):
                    values = weights.times(lse, _load(row.vector(dout, column, width)))
                    if row.exists:
                        _store(row.vector(douts[i], column, width, part), values)

    @cute.jit
    def dot(self, row: Row, dout: cute.Tensor, stack: cute.Tensor, part: Int32) -> Float32:
        total, width = Float32(0.0), self.width
        for column in cutlass.range(_lane() * width, dout.shape[3], LANES * width, unroll=1):
            left = _load(row.vector(dout, column, width))
            right = _load(row.vector(stack, column, width, part))
            for j in cutlass.range_constexpr(width):
                total += left[j] * right[j]
        return cute.arch.warp_reduction_sum(total, threads_in_group=LANES)


def _fake(dtype: Any, rank: int) -> cute.Tensor:
    """Unlike `gmem.fake_tensor`, at any address."""
    shape = tuple(cute.sym_int32() for _ in range(rank))
    strides = tuple(cute.sym_int64() for _ in range(rank))
    return cute.runtime.make_fake_tensor(dtype, shape, strides, assumed_align=dtype.width // 8)


def _count_rows(stack: cute.Tensor) -> Int64:
    return Int64(stack.shape[1]) * Int64(stack.shape[2]) * Int64(stack.shape[3])


def _divmod(value: Int64, divisor: Int32) -> tuple[Int64, Int32]:
    quotient = Int64(Uint64(value) // Uint64(divisor))
    return quotient, Int32(value - quotient * Int64(divisor))


def _lane() -> Int32:
    return ptx.lane() & (LANES - 1)


def _exp(x: Float32) -> Float32:
    return ptx.exp2(x * math.log2(math.e))


def _unless_absent(lse: Float32, value: Float32) -> Float32:
    return select(lse == -math.inf, Float32(0.0), value)


def _at(tensor: cute.Tensor, coordinates: Sequence[Index], width: int) -> cute.Tensor:
    """`width` adjacent elements, aligned to their total size."""
    address, size = gmem.address_of(tensor, coordinates), width * gmem.itemsize(tensor)
    pointer = cute.make_ptr(
        tensor.element_type, address, cute.AddressSpace.gmem, assumed_align=size
    )
    return cute.make_tensor(pointer, cute.make_layout(width))


def _load(vector: cute.Tensor) -> list[Float32]:
    values = vector.load().to(Float32)
    return [values[j] for j in range(cute.size(vector))]


def _store(vector: cute.Tensor, values: Sequence[Float32]) -> None:
    registers = cute.make_rmem_tensor(len(values), Float32)
    for j, value in enumerate(values):
        registers[j] = value
    vector.store(registers.load().to(vector.element_type))


def _add(sums: cute.Tensor, values: Sequence[Float32]) -> None:
    for j, value in enumerate(values):
        sums[j] += value
