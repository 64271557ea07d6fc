"""A backward pass as both architectures' kernels see it.

With the weights P = exp(scale · Q·Kᵀ - lse), and delta the row sums of dO * O:

    dP = dO·Vᵀ      dS = P * (dP - delta)
    dV = Pᵀ·dO      dK = scale · dSᵀ·Q      dQ = scale · dS·K

Swap Q with K and dO with V, and the formulas for dQ and dK change places. So one kernel computes
either. It *holds* a tile of one side, K and V or Q and dO, and keeps that side's gradients in
registers while the other side *passes* in blocks. Of each side's two tensors, `x` enters the scores
and `y` enters dP.

A pass that holds keys can also add each block's dQ to sums in global memory. That takes five
products where two passes take seven. The order of the additions changes from run to run, unless
the tiles take `turns`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from cutlass import Constexpr, Float32, Int32, Int64, cute

from cute_kernels.attention.kernels.arguments import fake_aux, fake_numbers, per_head
from cute_kernels.attention.kernels.backward.config import STATISTICS_OVERRUN, BackwardKernel
from cute_kernels.attention.kernels.backward.dq import Sums
from cute_kernels.attention.kernels.backward.turns import chained, rank_of
from cute_kernels.attention.kernels.bias.floors import Floors
from cute_kernels.attention.kernels.block_info import Block, BlockInfo, WorkTile
from cute_kernels.attention.kernels.coords import BlockStart, Coords
from cute_kernels.attention.kernels.dropout import Dropout
from cute_kernels.attention.kernels.mask import hide
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.score_function import ScoreFunction
from cute_kernels.attention.kernels.score_mod import Bias, ScoreMod, Softcap, score_mods_of
from cute_kernels.attention.kernels.softmax import Scale
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, minimum, quotient
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.scatter import Scatter, fake_sums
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


@dataclass(frozen=True)
class Visit:
    """One block of a work tile, in the `member`-th of its passing heads."""

    work: WorkTile
    member: Index
    block: Block


def backward_arguments(config: BackwardKernel) -> tuple[Any, ...]:
    q, k, v, dout, dk, dv = (gmem.fake_tensor(config.dtype, 4) for _ in range(6))
    dq = gmem.fake_tensor(config.dtype if config.gradients == "q" else "float32", 4)
    if config.scattered:
        dq = fake_sums(config.features.score_mod, config.scattered)
    written = tuple(t if w else None for w, t in zip(config.writes, (dq, dk, dv), strict=True))
    return (
        (q, k, v, dout),
        gmem.fake_tensor("float32", 4),
        written,
        fake_numbers(),
        fake_aux(config.features),
    )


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

    def subtrahends(self, warp_tile: WarpTile, which: int) -> Any:
        """The LSE (0) or delta (1), as a function of a thread's row and column."""
        if self.rows is not None:
            return lambda r, c, rows=self.rows: rows[r][which]
        address = self.block + warp_tile.col(0) * STATISTICS_BYTES + 8 * which
        cols = range(0, warp_tile.cols, 8)
        pairs = [ptx.load(address + col * STATISTICS_BYTES, Float32, 2) for col in cols]
        return lambda r, c: pairs[c // 2][c % 2]


@dataclass(frozen=True)
class Params:
    block_info: BlockInfo
    scale: Float32
    exponent: Float32  # what takes the modified scores to powers of two
    split_scale: Scale
    score_mods: tuple[ScoreMod, ...]
    dropout: Dropout | None
    heads_per_kv: Divisor  # of the held side's gradients, for each KV head
    passing_heads: Divisor  # that one work tile goes through
    statistics: cute.Tensor
    results: Pair  # the held side's gradients, as `DirectStore` or None
    dq_sums: cute.Tensor | None
    is_past_cap: Constexpr[bool]  # whether dS is for what is added after a cap, and not for Q·Kᵀ
    scatter: Scatter | None
    floors: Floors | None

    @staticmethod
    def of(
        config: BackwardKernel,
        tensors: tuple[Any, ...],
        numbers: Numbers,
        aux: Any,
    ) -> "Params":
        (q, k, _, _, statistics, dq, dk, dv), keys = tensors, config.holds_keys
        options, tile = config.features.restore(aux), (config.tile.held, config.tile.passing)
        results = (dk, dv) if keys else (dq if config.gradients == "q" else None, None)
        heads = next(t for t in (*results, q) if t is not None).shape[2]
        scale = numbers.scale
        split_scale, score_mods = score_mods_of(options, scale)
        exponent = split_scale.exponent if score_mods else scale * math.log2(math.e)
        if score_mods and isinstance(last := score_mods[-1], ScoreFunction):
            function, factor = last.for_backward()
            score_mods, exponent = (*score_mods[:-1], function), exponent * factor
        shape = q.shape[0], heads, q.shape[1], k.shape[1]
        block_info = BlockInfo.of(shape, numbers, options, tile, keys, sums_rows=config.sums_rows)
        if config.ordered:
            block_info = chained(block_info, shape[:2], quotient(q.shape[2], heads))
        return Params(
            block_info=block_info,
            scale=scale,
            exponent=exponent,
            split_scale=split_scale,
            score_mods=score_mods,
            dropout=Dropout.of(options),
            heads_per_kv=Divisor.of(quotient(heads, k.shape[2])),
            passing_heads=Divisor.of(quotient(q.shape[2], heads)),
            statistics=statistics,
            results=Pair(*(t if t is None else DirectStore(per_head(t), True) for t in results)),
            dq_sums=dq if config.gradients == "qkv" else None,
            is_past_cap=config.gradients == "b",
            scatter=Scatter.of(config.scattered, dq),
            floors=None if options.floors is None else Floors(options.floors),
        )

    @property
    def holds_keys(self) -> bool:
        return self.block_info.transposed

    def visit(self, work: WorkTile, member: Index, i: Index) -> Visit:
        return Visit(work, member, self.block_info.block(work, i))

    def visits(self, work: WorkTile) -> Index:
        return work.blocks * self.passing_heads.value

    def nth_visit(self, work: WorkTile, n: Index) -> Visit:
        """Passing heads take each block together."""
        i, member = self.passing_heads.divmod(n)
        return self.visit(work, member, i)

    def held_origin(self, work: WorkTile) -> tuple[Index, ...]:
        held = work._replace(head=self._kv_head(work)) if self.holds_keys else work
        return self.block_info.origin(held)

    def passing_origin(self, visit: Visit) -> tuple[Index, ...]:
        head = self._query_head(visit) if self.holds_keys else self._kv_head(visit.work)
        return self.block_info.sequences(visit.work)[1].origin(visit.block.first_col, head)

    def block_start(self, visit: Visit) -> BlockStart:
        return self.block_info.start(visit.work, visit.block, self._query_head(visit))

    def _kv_head(self, work: WorkTile) -> Index:
        return self.heads_per_kv.divmod(work.head)[0]

    def _query_head(self, visit: Visit) -> Index:
        return visit.work.head * self.passing_heads.value + visit.member

    def block_statistics(self, visit: Visit) -> Int64:
        """The address of those of a passing block of queries."""
        queries, first = self.block_info.sequences(visit.work)[1], visit.block.first_col
        at = queries.in_workspace(first, self._query_head(visit), STATISTICS_OVERRUN)
        return gmem.address_of(self.statistics, (*at, 0))

    def row_statistics(self, work: WorkTile, warp_tile: WarpTile) -> Statistics:
        queries, rows = self.block_info.sequences(work)[0], []
        first = minimum(work.first_row, queries.length & ~15)
        at = queries.in_workspace(first, work.head, STATISTICS_OVERRUN)
        for row in map(warp_tile.row, warp_tile.thread_rows):
            address = gmem.address_of(self.statistics, (*at[:2], at[2] + (row & ~1), row & 1))
            rows.append((ptx.load(address, Float32)[0], ptx.load(address + 8, Float32)[0]))
        return Statistics(None, rows)

    def sums(self, visit: Visit) -> Sums:
        queries, first = self.block_info.sequences(visit.work)[1], visit.block.first_col
        at = queries.in_workspace(first, self._query_head(visit), gap=0)
        return Sums(self.dq_sums, at, queries.length - first)

    def rank(self, visit: Visit) -> Index:
        """Of its tile, among those that add to its block's sums."""
        work, block_info = visit.work, self.block_info
        return rank_of(
            block_info.band(work), work.first_row, visit.block.first_col, block_info.tile[0]
        )

    def derive(
        self,
        scores: Accumulator,
        dweights: Callable[[], Accumulator] | None,
        statistics: Statistics,
        visit: Visit,
    ) -> Accumulator | None:
        """Turns Q·Kᵀ into P, and dP into dS. It asks for dP as late as it can."""
        work, warp_tile = visit.work, scores.warp_tile
        coords = self.block_info.coords(warp_tile, work, visit.block, self._query_head(visit))
        kept = self.dropout and self.dropout.kept(coords)

        def less_delta(gradient: Accumulator) -> Accumulator:
            if self.dropout and kept:
                hide(gradient, kept, 0.0)
                gradient.update(lambda dp, r, c, gain=self.dropout.gain: dp * gain)  # type: ignore[misc]
            delta = statistics.subtrahends(warp_tile, 1)
            gradient.update(lambda dp, r, c: dp - delta(r, c))
            return gradient

        difference = dweights and cache(lambda: less_delta(dweights()))
        given = self._apply_mods(scores, difference, coords)
        self._exponentiate(scores, statistics, coords, work)
        # Where a score is hidden, a function's derivative may be NaN, and so may a bias's dP.
        may_be_nan = self.is_past_cap or (self.function and self.function.has_slope)
        twin = difference() if difference and may_be_nan else None
        self.block_info.mask(scores, work, visit.block, coords, 0.0, twin)
        if dscores := difference and difference():
            dscores.update(lambda difference, r, c: scores[r, c] * difference)
            if self.scatter and self.function and given:
                self.function.scatter(self.scatter, given, dscores, coords)
        if kept:
            hide(scores, kept, 0.0)
        return dscores

    @property
    def function(self) -> ScoreFunction | None:
        return next((x for x in self.score_mods if isinstance(x, ScoreFunction)), None)

    def _apply_mods(
        self, scores: Accumulator, difference: Callable[[], Accumulator] | None, coords: Coords
    ) -> Accumulator | None:
        """Multiplies dP - delta by the derivatives of those that follow what the pass is for.

        For the gradients of captured tensors, it gives the scores that the function was given.
        """
        given = None
        if self.score_mods:
            self.split_scale.apply_ahead(scores)
        for score_mod in self.score_mods:
            if isinstance(score_mod, ScoreFunction) and self.scatter:
                given = Accumulator.empty(scores.warp_tile)
                given.set_all(scores.all())
            if isinstance(score_mod, ScoreFunction) and difference and not self.scatter:
                score_mod.apply_and_differentiate(scores, difference, coords)
            else:
                score_mod.apply(scores, coords)
            # The capped scores are about to be overwritten.
            if isinstance(score_mod, Softcap) and difference and not self.is_past_cap:
                score_mod.differentiate(difference(), scores)
        return given

    def _exponentiate(
        self, scores: Accumulator, statistics: Statistics, coords: Coords, work: WorkTile
    ) -> None:
        warp_tile, lse = scores.warp_tile, statistics.subtrahends(scores.warp_tile, 0)
        if self.floors:
            own = warp_tile.thread_cols if self.holds_keys else warp_tile.thread_rows
            place = coords, self.block_info.sequences(work)[self.holds_keys]
            self.floors.level(scores, [lse(i, i) for i in own], self.exponent, place)
        scores.update(lambda score, r, c: ptx.fma(score, self.exponent, -lse(r, c)))
        has_bias = any(isinstance(score_mod, Bias) for score_mod in self.score_mods)
        if has_bias or (self.function and not self.function.is_capped):
            # A huge term throughout a row leaves its LSE too coarse to cancel it.
            scores.update(lambda power, r, c: cute.arch.fmin(power, 0.0, nan=True))
        scores.update(lambda power, r, c: ptx.exp2(power))
        scores.pin()

    def write(self, work: WorkTile, gradients: Pair, stores: Pair, buffers: Any = None) -> None:
        """Scales the held side's gradients and stores them."""
        origin, end = self.block_info.origin(work), self.block_info.sequences(work)[0].end
        if gradients.y:
            if self.dropout:
                gradients.y.update(lambda value, r, c, gain=self.dropout.gain: value * gain)
            stores.y.until(end).write(gradients.y, origin, buffers)
        if gradients.x:
            gradients.x.update(lambda value, r, c: value * self.scale)
            stores.x.until(end).write(gradients.x, origin, buffers)

    def write_empty(self, work: WorkTile) -> None:
        """By one warp: the gradients of a tile that meets nothing."""
        for result in filter(None, self.results):
            store = result.until(self.block_info.sequences(work)[0].end)
            store.clear(self.block_info.origin(work), self.block_info.tile[0])
