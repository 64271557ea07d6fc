"""The small passes around attention's backward. Each serves every head dim.

They are called as `kernel(first, others, offsets, heads_first)`. The offsets are those of packed
queries, or None.
"""

import math
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels.arguments import per_head, seq_first
from cute_kernels.attention.kernels.backward.config import STATISTICS_OVERRUN, PrePostKernel
from cute_kernels.attention.kernels.backward.dq import Sums
from cute_kernels.attention.kernels.seqlen import SeqlenInfo, Sequence
from cute_kernels.attention.kernels.softmax import INFINITY
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, ceil_div, minimum, quotient, select
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.store import DirectStore

WARPS = 8


@dataclass(frozen=True)
class Strip:
    """16 tokens of one head, from `first` on: one warp's work."""

    sequence: Sequence
    head: Index
    first: Index

    def of(self, sums: cute.Tensor) -> Sums:
        return Sums(sums, self.sequence.in_workspace(self.first, self.head, gap=0), 16)


class PrePost:
    gap = 0  # rows after each sequence that also get a warp

    def __init__(self, config: PrePostKernel) -> None:
        self.config = config
        self.dtype = gmem.DTYPES[config.dtype]

    def fake_arguments(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def describe(self, arguments: tuple[Any, ...]) -> tuple[tuple[Index, ...], Any]:
        """The batch, heads, strips and tokens to cover, and what `run` takes."""
        raise NotImplementedError

    def run(self, strip: Strip, args: Any) -> None:
        raise NotImplementedError

    def arguments(self) -> tuple[Any, ...]:
        packed = "cu_seqlens_q" in self.config.features
        first, *others = self.fake_arguments()
        offsets = gmem.fake_tensor("int32", 1, align=4) if packed else None
        return first, tuple(others), offsets, Int32(0)

    @cute.jit
    def __call__(
        self, first: cute.Tensor, others: tuple, offsets: Any, heads_first: Int32, stream: CUstream
    ) -> None:
        (batch, heads, strips, tokens), args = self.describe(
            seq_first((first, *others), heads_first)
        )
        count, divisors = batch * heads * strips, (Divisor.of(heads), Divisor.of(strips))
        launch(
            self.kernel,
            (count, divisors, SeqlenInfo(tokens, offsets), args),
            self.config.name,
            ctas=ceil_div(count, WARPS),
            threads=32 * WARPS,
            stream=stream,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(self, count: Int32, divisors: tuple, seqlen: SeqlenInfo, args: Any) -> None:
        if const_expr(self.config.arch == 90):
            follow_previous_kernel()
        # Backwards, since the main kernels go forwards: L2 keeps what either touched last.
        index = count - 1 - (cute.arch.block_idx()[0] * WARPS + ptx.warp())
        if index >= 0:
            rest, head = divisors[0].divmod(index)  # neighbouring heads are usually next in memory
            batch, slot = divisors[1].divmod(rest)
            sequence, first = seqlen.locate(batch, slot, 16, self.gap)
            self.run(Strip(sequence, head, first), args)

    def read(self, matrices: cute.Tensor, at: tuple[Index, ...]) -> list[Float32]:
        """Eight neighbouring elements."""
        words = ptx.load(gmem.address_of(matrices, at), Int32, 4)
        return [value for word in words for value in ptx.unpack(self.dtype, word)]


class PreprocessArguments(NamedTuple):
    out: cute.Tensor
    dout: cute.Tensor
    lse: cute.Tensor
    dlse: cute.Tensor  # empty for zeros
    statistics: cute.Tensor
    sums: cute.Tensor  # empty if there are none
    sinks: cute.Tensor | None
    dsinks: cute.Tensor | None  # one term for each strip


class Preprocess(PrePost):
    """Writes the statistics, and clears the sums of dQ.

    The rows in the gap, like a query that saw nothing, get an LSE of +inf and so weights of 0.
    """

    gap = STATISTICS_OVERRUN

    def fake_arguments(self) -> tuple[Any, ...]:
        outs = [gmem.fake_tensor(self.config.dtype, 4) for _ in range(2)]
        floats = [gmem.fake_tensor("float32", rank, align=4) for rank in (3, 3, 4, 4, 1, 3)]
        return *outs, *floats[:4], *(floats[4:] if "sinks" in self.config.features else [None] * 2)

    def describe(self, arguments: tuple[Any, ...]) -> tuple[tuple[Index, ...], Any]:
        args = PreprocessArguments(per_head(arguments[0]), per_head(arguments[1]), *arguments[2:])
        batch, heads, rows, _ = args.statistics.shape
        return (batch, heads, rows >> 4, args.out.shape[0]), args

    @cute.jit
    def run(self, strip: Strip, args: PreprocessArguments) -> None:
        lane, sequence = ptx.lane(), strip.sequence
        row, _, head, batch = sequence.origin(strip.first + (lane >> 1), strip.head)
        delta, lse = Float32(0.0), Float32(-INFINITY)
        if strip.first < sequence.length:
            delta, lse = self.row_sums(strip, args), gmem.read(args.lse, (batch, head, row))
            if args.dlse.shape[2] > 0:
                delta -= gmem.read(args.dlse, (batch, head, row))
            self.clear_sums(strip, args.sums)
        # An LSE of `finfo.min` overflows here, and only `CountTies` can make up for that.
        power = lse * math.log2(math.e)
        blank = (lse if const_expr("floors" in self.config.features) else power) == -INFINITY
        blank |= strip.first + (lane >> 1) >= sequence.length
        delta, power = select(blank, Float32(0.0), delta), select(blank, Float32(INFINITY), power)

        at = sequence.in_workspace(strip.first, strip.head, self.gap)
        place = at[2] + (lane >> 2) * 2 + (lane & 1), (lane >> 1) & 1
        address = gmem.address_of(args.statistics, (at[0], at[1], *place))
        ptx.store(address, [select((lane & 1) == 0, power, delta)])
        if const_expr(args.sinks is not None):
            weight = ptx.exp2(gmem.read(args.sinks, [head]) * math.log2(math.e) - power)
            total = _sum_over_lanes(-weight * delta, (2, 4, 8, 16))
            address = gmem.address_of(args.dsinks, (at[0], at[1], at[2] >> 4))
            ptx.store(address, [total], when=lane == 0)

    @cute.jit
    def row_sums(self, strip: Strip, args: PreprocessArguments) -> Float32:
        """Of dO * O, for the strip's row `lane / 2`. Eight lanes share each four rows."""
        lane, totals = ptx.lane(), [Float32(0.0)] * 4
        for col in cutlass.range((lane & 7) * 8, args.out.shape[1], 64, unroll=1):
            totals = self.add_products(totals, strip, args, col)
        totals = _sum_each_over_lanes(totals, (1, 2, 4))
        odd, upper = (lane & 2) != 0, (lane & 4) != 0
        return select(upper, select(odd, totals[3], totals[2]), select(odd, totals[1], totals[0]))

    def add_products(
        self, totals: list[Float32], strip: Strip, args: PreprocessArguments, col: Index
    ) -> list[Float32]:
        sequence, first, pairs = strip.sequence, strip.first + (ptx.lane() >> 3) * 4, []
        for i in range(4):
            token = minimum(first + i, sequence.length - 1)
            row, _, head, batch = sequence.origin(token, strip.head)
            pairs.append([self.read(t, (row, col, head, batch)) for t in (args.out, args.dout)])
        terms = [map(mul, *pair) for pair in pairs]
        return [reduce(add, row, total) for row, total in zip(terms, totals, strict=True)]

    @cute.jit
    def clear_sums(self, strip: Strip, sums: cute.Tensor) -> None:
        for band in cutlass.range(sums.shape[2], unroll=1):
            strip.of(sums).clear_square(16 * band)


def _sum_over_lanes(value: Float32, distances: tuple[int, ...]) -> Float32:
    for distance in distances:
        value += cute.arch.shuffle_sync_bfly(value, distance)
    return value


def _sum_each_over_lanes(values: list[Float32], distances: tuple[int, ...]) -> list[Float32]:
    return [_sum_over_lanes(value, distances) for value in values]


class Postprocess(PrePost):
    """Scales the sums of dQ and rounds them into the gradient."""

    def fake_arguments(self) -> tuple[Any, ...]:
        return gmem.fake_tensor("float32", 4), gmem.fake_tensor(self.config.dtype, 4), Float32(0.0)

    def describe(self, arguments: tuple[Any, ...]) -> tuple[tuple[Index, ...], Any]:
        sums, dq, scale = arguments
        extents = *sums.shape[:2], sums.shape[3] >> 8, dq.shape[1]
        return extents, (sums, DirectStore(per_head(dq), True), scale)

    @cute.jit
    def run(self, strip: Strip, args: tuple) -> None:
        if strip.first < strip.sequence.length:
            for col in cutlass.range(0, args[1].matrices.shape[1], 64, unroll=1):
                self.convert(strip, col, *args)

    def convert(
        self, strip: Strip, col: Index, sums: cute.Tensor, dq: DirectStore, scale: Float32
    ) -> None:
        """64 columns. Those past the end repeat the last band, and are not stored."""
        acc = Accumulator.empty(WarpTile(0, 0, strips=1, pitch=16, cols=64))
        for j in range(0, 64, 16):
            first = minimum(col + j, 16 * (sums.shape[2] - 1))
            values = strip.of(sums).read_square(first, scale, self.dtype, self.config.arch)
            for at, value in zip(acc.positions(0, j, 16), values, strict=True):
                acc[at] = value
        row, _, head, batch = strip.sequence.origin(strip.first, strip.head)
        dq.until(strip.sequence.end).write(acc, (row, col, head, batch))


class SumGroups(PrePost):
    """Adds up the parts of dK or dV that CTAs computed from different query heads of a group."""

    def fake_arguments(self) -> tuple[Any, ...]:
        return tuple(gmem.fake_tensor(self.config.dtype, 4) for _ in ("parts", "total"))

    def describe(self, arguments: tuple[Any, ...]) -> tuple[tuple[Index, ...], Any]:
        parts, total = arguments
        batch, tokens, heads, _ = total.shape
        args = per_head(parts), per_head(total), quotient(parts.shape[2], heads)
        return (batch, heads, ceil_div(tokens, 16), tokens), args

    @cute.jit
    def run(self, strip: Strip, args: tuple) -> None:
        parts, total, count = args
        lane, batch, head = ptx.lane(), strip.sequence.batch, strip.head
        end = minimum(strip.first + 16, strip.sequence.length)
        for row in cutlass.range(strip.first + (lane >> 3), end, 4, unroll=1):
            for col in cutlass.range((lane & 7) * 8, total.shape[1], 64, unroll=1):
                sums = [Float32(0.0)] * 8
                for part in cutlass.range(head * count, (head + 1) * count, unroll=4):
                    sums = list(map(add, sums, self.read(parts, (row, col, part, batch))))
                words = [ptx.pack(self.dtype, sums[2 * i], sums[2 * i + 1]) for i in (0, 1, 2, 3)]
                ptx.store(gmem.address_of(total, (row, col, head, batch)), words)
