"""The small passes around attention's backward. Each serves every head dim."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

from cute_kernels.attention import dq_sums
from cute_kernels.attention.backward_problem import Pair
from cute_kernels.attention.config import SideKernel
from cute_kernels.attention.problem import per_head
from cute_kernels.attention.softmax import INFINITY
from cute_kernels.device import barriers, gmem, ptx
from cute_kernels.device.integers import Divisor, Index, ceil_div, minimum, quotient, select
from cute_kernels.gemm.blocks.fragments import Accumulator, Share
from cute_kernels.gemm.blocks.store import DirectStore

WARPS = 8


@dataclass(frozen=True)
class Strips:
    """Gives each warp 16 tokens of one head, and the next warp those of the next head."""

    heads: Divisor
    strips: Divisor
    count: Index

    @staticmethod
    def of(batch: Index, heads: Index, tokens: Index) -> "Strips":
        strips = ceil_div(tokens, 16)
        return Strips(Divisor.of(heads), Divisor.of(strips), batch * heads * strips)

    def mine(self) -> tuple[Any, Index, Index, Index]:
        """Whether this warp has a strip, and its batch, head and first token."""
        index = cute.arch.block_idx()[0] * WARPS + ptx.warp()
        rest, head = self.heads.divmod(index)
        batch, strip = self.strips.divmod(rest)
        return index < self.count, batch, head, 16 * strip


class SidePass:
    def __init__(self, config: SideKernel) -> None:
        self.config = config

    @property
    def dtype(self) -> Any:
        return gmem.DTYPES[self.config.dtype]

    def launch(self, strips: Strips, stream: CUstream, *arguments: Any) -> None:
        self.kernel.set_name_prefix(self.config.name)
        self.kernel(strips, arguments).launch(
            grid=(ceil_div(strips.count, WARPS), 1, 1),
            block=(32 * WARPS, 1, 1),
            use_pdl=self.config.arch == 90,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, strips: Strips, arguments: tuple) -> None:
        if const_expr(self.config.arch == 90):
            barriers.follow_previous_kernel()
        valid, batch, head, first = strips.mine()
        if valid:
            self.run((batch, head, first), *arguments)

    def run(self, place: tuple[Index, ...], *arguments: Any) -> None:
        raise NotImplementedError

    def read(self, matrices: cute.Tensor, at: tuple[Index, ...]) -> list[Float32]:
        """Eight neighbouring elements."""
        words = ptx.load(gmem.address_of(matrices, at), Int32, 4)
        return [value for word in words for value in ptx.unpack(self.dtype, word)]


class Prepare(SidePass):
    """Writes the statistics, and clears the sums of dQ unless those are empty.

    The statistics may have more rows than there are queries. Those, like a query that saw nothing,
    get an LSE of +inf, so that their weights are 0. An empty `dlse` stands for zeros.
    """

    def arguments(self) -> tuple[Any, ...]:
        out, dout = (gmem.fake_tensor(self.config.dtype, 4) for _ in range(2))
        return out, dout, *(gmem.fake_tensor("float32", rank) for rank in (3, 3, 4, 4))

    @cute.jit
    def __call__(
        self,
        out: cute.Tensor,
        dout: cute.Tensor,
        lse: cute.Tensor,
        dlse: cute.Tensor,
        statistics: cute.Tensor,
        sums: cute.Tensor,
        stream: CUstream,
    ) -> None:
        strips = Strips.of(*statistics.shape[:3])
        self.launch(
            strips, stream, Pair(per_head(out), per_head(dout)), lse, dlse, statistics, sums
        )

    @cute.jit
    def run(
        self,
        place: tuple[Index, ...],
        outs: Pair,
        lse: cute.Tensor,
        dlse: cute.Tensor,
        statistics: cute.Tensor,
        sums: cute.Tensor,
    ) -> None:
        batch, head, first = place
        lane, (length, width) = ptx.lane(), outs.x.shape[:2]
        # Eight lanes share a row, and take four rows each: 4i to 4i + 3 for the i-th eight.
        totals = [Float32(0.0)] * 4
        if first < length:
            for col in cutlass.range((lane & 7) * 8, width, 64, unroll=1):
                totals = self.add_products(
                    totals, outs, (first + (lane >> 3) * 4, col, head, batch)
                )
        delta, query = self.own_total(totals), first + (lane >> 1)
        exponent = Float32(INFINITY)
        if query < length:
            value = ptx.load(gmem.address_of(lse, (batch, head, query)), Float32)[0]
            exponent = select(value == -INFINITY, exponent, value * math.log2(math.e))
        if query < dlse.shape[2]:
            delta -= ptx.load(gmem.address_of(dlse, (batch, head, query)), Float32)[0]
        delta = select(exponent == INFINITY, Float32(0.0), delta)
        address = gmem.address_of(statistics, (batch, head, (query & ~1) + (lane & 1), query & 1))
        ptx.store(address, [select((lane & 1) == 0, exponent, delta)])
        if (first >> 4) < sums.shape[2]:
            for offset in cutlass.range(4 * lane, sums.shape[3], 128, unroll=1):
                ptx.store(gmem.address_of(sums, (batch, head, first >> 4, offset)), [0] * 4)

    def add_products(
        self, totals: list[Float32], outs: Pair, at: tuple[Index, ...]
    ) -> list[Float32]:
        rows = [(minimum(at[0] + i, outs.x.shape[0] - 1), *at[1:]) for i in range(4)]
        pairs = [zip(self.read(outs.x, row), self.read(outs.y, row), strict=True) for row in rows]
        return [
            reduce(add, (a * b for a, b in pair), total)
            for pair, total in zip(pairs, totals, strict=True)
        ]

    def own_total(self, totals: list[Float32]) -> Float32:
        """Sums over each eight lanes, and leaves the strip's row `lane / 2` with this lane."""
        for distance in (1, 2, 4):
            totals = [total + cute.arch.shuffle_sync_bfly(total, distance) for total in totals]
        odd, upper = (ptx.lane() & 2) != 0, (ptx.lane() & 4) != 0
        return select(upper, select(odd, totals[3], totals[2]), select(odd, totals[1], totals[0]))


class Finish(SidePass):
    """Scales the sums of dQ and rounds them into the gradient."""

    def arguments(self) -> tuple[Any, ...]:
        return gmem.fake_tensor("float32", 4), gmem.fake_tensor(self.config.dtype, 4), Float32(0.0)

    @cute.jit
    def __call__(
        self, sums: cute.Tensor, dq: cute.Tensor, scale: Float32, stream: CUstream
    ) -> None:
        strips = Strips.of(dq.shape[0], dq.shape[2], dq.shape[1])
        self.launch(strips, stream, sums, DirectStore(per_head(dq), whole_vectors=True), scale)

    @cute.jit
    def run(
        self, place: tuple[Index, ...], sums: cute.Tensor, dq: DirectStore, scale: Float32
    ) -> None:
        batch, head, first = place
        for col in cutlass.range(0, dq.matrices.shape[1], 64, unroll=1):
            acc = self.gather(sums, (batch, head, first >> 4), col)
            acc.update(lambda value, r, c: value * scale)
            dq.write(acc, (first, col, head, batch))

    def gather(self, sums: cute.Tensor, strip: tuple[Index, ...], col: Index) -> Accumulator:
        """64 columns. Those past the end repeat the last group, and are not stored."""
        acc = Accumulator.empty(Share(0, 0, strips=1, pitch=16, cols=64))
        for j in range(0, 64, 8):
            address = gmem.address_of(sums, (*strip, minimum((col + j) * 16, sums.shape[3] - 128)))
            values = dq_sums.read_group(address, self.config.arch)
            for at, value in zip(acc.positions(0, j, 8), values, strict=True):
                acc[at] = value
        return acc


class SumGroups(SidePass):
    """Adds up the parts of dK or dV that CTAs computed from different query heads of a group."""

    def arguments(self) -> tuple[Any, ...]:
        return tuple(gmem.fake_tensor(self.config.dtype, 4) for _ in ("parts", "total"))

    @cute.jit
    def __call__(self, parts: cute.Tensor, total: cute.Tensor, stream: CUstream) -> None:
        strips = Strips.of(total.shape[0], total.shape[2], total.shape[1])
        self.launch(
            strips,
            stream,
            per_head(parts),
            per_head(total),
            quotient(parts.shape[2], total.shape[2]),
        )

    @cute.jit
    def run(
        self, place: tuple[Index, ...], parts: cute.Tensor, total: cute.Tensor, count: Int32
    ) -> None:
        batch, head, first = place
        lane, (length, width) = ptx.lane(), total.shape[:2]
        for row in cutlass.range(first + (lane >> 3), minimum(first + 16, length), 4, unroll=1):
            for col in cutlass.range((lane & 7) * 8, width, 64, unroll=1):
                sums = [Float32(0.0)] * 8
                for part in cutlass.range(head * count, (head + 1) * count, unroll=4):
                    sums = list(map(add, sums, self.read(parts, (row, col, part, batch))))
                words = [ptx.pack(self.dtype, sums[2 * i], sums[2 * i + 1]) for i in (0, 1, 2, 3)]
                ptx.store(gmem.address_of(total, (row, col, head, batch)), words)
