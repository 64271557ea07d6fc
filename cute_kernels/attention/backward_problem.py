"""A backward pass as both architectures' kernels see it.

With the weights P = exp(scale · Q·Kᵀ - lse), and delta the row sums of dO * O:

    dP = dO·Vᵀ      dS = P * (dP - delta)
    dV = Pᵀ·dO      dK = scale · dSᵀ·Q      dQ = scale · dS·K

Swap Q with K and dO with V, and the formulas for dQ and dK change places. So one kernel computes
either. It *holds* a tile of one side, K and V or Q and dO, and keeps that side's gradients in
registers while the other side *passes* in blocks. Of each side's two tensors, `x` enters the scores
and `y` enters dP.

A pass that holds keys can also add each block's dQ to sums in global memory. That takes five
products where two passes take seven, but the order of the additions changes from run to run.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Constexpr, Float32, Int32, Int64, cute

from cute_kernels.attention.config import BackwardKernel
from cute_kernels.attention.problem import band_of, per_head
from cute_kernels.attention.walk import Job, Walk
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, quotient
from cute_kernels.gemm.blocks.fragments import Accumulator, Share
from cute_kernels.gemm.blocks.store import DirectStore

STATISTICS_BYTES = 8  # for each query


class Pair(NamedTuple):
    x: Any
    y: Any


class Products(NamedTuple):
    """Of `Wgmma` or of `WarpMma`."""

    scores: Any  # and dP
    dx: Any  # the held side's gradients
    dy: Any
    dq: Any  # for the sums


def backward_arguments(config: BackwardKernel) -> tuple[Any, ...]:
    q, k, v, dout, dk, dv = (gmem.fake_tensor(config.dtype, 4) for _ in range(6))
    dq = gmem.fake_tensor("float32" if config.gradients == "qkv" else config.dtype, 4)
    gradients = [
        t if name in config.gradients else None for name, t in zip("qkv", (dq, dk, dv), strict=True)
    ]
    statistics = gmem.fake_tensor("float32", 4)
    return (q, k, v, dout, statistics, *gradients), Float32(0.0), Int32(0), Int32(0)


def sides(config: BackwardKernel, tensors: tuple[Any, ...]) -> tuple[Pair, Pair]:
    """The held and the passing side's `per_head` views."""
    q, k, v, dout = map(per_head, tensors[:4])
    return (Pair(k, v), Pair(q, dout)) if config.holds_keys else (Pair(q, dout), Pair(k, v))


@dataclass(frozen=True)
class Statistics:
    """Each query's LSE, in powers of two, and its delta, for the scores that a thread holds.

    They lie in (batch, heads, queries, 2), arranged as lse, lse, delta, delta for two queries.
    Queries that are columns read a block's copy in shared memory, rows keep theirs in registers.
    """

    block: Int32 | None
    rows: list[tuple[Float32, Float32]] | None

    def subtrahends(self, share: Share, which: int) -> Any:
        """The LSE (0) or delta (1), as a function of a thread's row and column."""
        if self.rows is not None:
            return lambda r, c, rows=self.rows: rows[r][which]
        address = self.block + share.col(0) * STATISTICS_BYTES + 8 * which
        pairs = [
            ptx.load(address + col * STATISTICS_BYTES, Float32, 2)
            for col in range(0, share.cols, 8)
        ]
        return lambda r, c: pairs[c // 2][c % 2]


@dataclass(frozen=True)
class BackwardProblem:
    walk: Walk
    scale: Float32
    exponent: Float32  # the scale times log2(e)
    heads_per_kv: Divisor  # of the held side's gradients, for each KV head
    passing_heads: Index  # that one job goes through
    statistics: cute.Tensor
    results: Pair  # the held side's gradients, as `DirectStore` or None
    dq_sums: cute.Tensor | None  # (batch, heads, strips of 16 queries, their elements)
    holds_keys: Constexpr[bool]

    @staticmethod
    def of(
        config: BackwardKernel,
        tensors: tuple[Any, ...],
        scale: Float32,
        diagonal: Int32,
        ctas: Int32,
    ) -> "BackwardProblem":
        q, k, _, _, statistics, dq, dk, dv = tensors
        results = (dk, dv) if config.holds_keys else (dq, None)
        heads = next(t for t in results if t is not None).shape[2]
        tile = config.tile.held, config.tile.passing
        return BackwardProblem(
            walk=Walk.of(band_of(q, k, diagonal), q.shape[0], heads, ctas, tile, config.holds_keys),
            scale=scale,
            exponent=scale * math.log2(math.e),
            heads_per_kv=Divisor.of(quotient(heads, k.shape[2])),
            passing_heads=quotient(q.shape[2], heads),
            statistics=statistics,
            results=Pair(*(t if t is None else DirectStore(per_head(t), True) for t in results)),
            dq_sums=dq if config.gradients == "qkv" else None,
            holds_keys=config.holds_keys,
        )

    def held_origin(self, job: Job) -> tuple[Index, ...]:
        return job._replace(head=self._kv_head(job)).origin if self.holds_keys else job.origin

    def passing_origin(self, job: Job, member: Index, i: Index) -> tuple[Index, ...]:
        """Of the job's `i`-th block, in the `member`-th of its `passing_heads`."""
        head = job.head * self.passing_heads + member if self.holds_keys else self._kv_head(job)
        return self.walk.first_col(job, i), 0, head, job.batch

    def _kv_head(self, job: Job) -> Index:
        return self.heads_per_kv.divmod(job.head)[0]

    def statistics_address(self, origin: tuple[Index, ...]) -> Int64:
        """Of the block of queries at `origin`."""
        return gmem.address_of(self.statistics, (origin[3], origin[2], origin[0], 0))

    def row_statistics(self, job: Job, share: Share) -> Statistics:
        start, rows = self.statistics_address(job.origin), []
        for row in map(share.row, share.thread_rows):
            address = start + Int64((row >> 1) * 2 * STATISTICS_BYTES + (row & 1) * 4)
            rows.append((ptx.load(address, Float32)[0], ptx.load(address + 8, Float32)[0]))
        return Statistics(None, rows)

    def to_weights(self, scores: Accumulator, statistics: Statistics, job: Job, i: Index) -> None:
        """From Q·Kᵀ to P."""
        lse = statistics.subtrahends(scores.share, 0)
        scores.update(lambda s, r, c: ptx.exp2(ptx.fma(s, self.exponent, -lse(r, c))))
        scores.pin()
        self.walk.mask(scores, job, self.walk.first_col(job, i), 0.0)

    def to_dscores(
        self, dweights: Accumulator, weights: Accumulator, statistics: Statistics
    ) -> None:
        """From dP to dS."""
        delta = statistics.subtrahends(dweights.share, 1)
        dweights.update(lambda dp, r, c: weights[r, c] * (dp - delta(r, c)))

    def write_empty(self, job: Job) -> None:
        """By one warp: the gradients of a tile that meets nothing."""
        for result in filter(None, self.results):
            result.clear(job.origin, self.walk.tile[0])
