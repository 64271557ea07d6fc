"""Rows whose bias is hugely negative at every visible key, as under a mask of `finfo.min`.

Adding such a *floor* rounds the scores away, so the row averages the values of the keys that tie
for it. The LSE rounds away how many those are. So the backward counts them, and gives the row
other scores and another LSE, which have the same weights.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels.arguments import fake_aux, fake_numbers
from cute_kernels.attention.kernels.backward.config import STATISTICS_OVERRUN, TiesKernel
from cute_kernels.attention.kernels.block_info import BlockInfo, WorkTile
from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.mask import Band, Mask, hide
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.score_mod import Bias, score_mods_of
from cute_kernels.attention.kernels.seqlen import Sequence
from cute_kernels.attention.kernels.softmax import INFINITY
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, ceil_div, minimum, select
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile, over_quad

LOW = -8192.0  # beside a key with more bias than this, one with `finfo.min` has no weight
ABSORBING = -(2.0**29)  # from here on, floats are 64 apart or more
LEVEL = -256.0  # the new scores, in powers of two; so low that few other rows look like these
STRIP, WARPS = (16, 64), 8


def visible_bias(bias: Bias, band: Band, masks: tuple[Mask, ...], coords: Coords) -> Accumulator:
    """By a warp whose rows are queries. It is -inf where hidden."""
    values = Accumulator.empty(coords.warp_tile)
    values.clear()
    bias.apply(values, coords)
    for bits in band.visible(coords, check_rows=False), *(mask.visible(coords) for mask in masks):
        hide(values, bits, -INFINITY)
    return values


def row_maxima(values: Accumulator, earlier: list[Float32]) -> list[Float32]:
    fmax = cute.arch.fmax
    return [over_quad(fmax, reduce(fmax, values.row(r), top)) for r, top in enumerate(earlier)]


@dataclass(frozen=True)
class Floors:
    """Each query's largest visible bias if that is below `LOW`, else 0. Laid out as statistics."""

    values: cute.Tensor

    @cute.jit
    def level(self, scores: Accumulator, lses: list, exponent: Float32, place: tuple) -> None:
        """`lses` are the thread's, and `place` is the `Coords` and the `Sequence` of queries."""
        if cute.arch.vote_any_sync(reduce(cute.arch.fmin, lses) < LEVEL / 2):
            ptx.keep_branch()
            self._replace_ties(scores, LEVEL * cute.arch.rcp_approx(exponent), *place)

    def _replace_ties(
        self, scores: Accumulator, level: Float32, coords: Coords, queries: Sequence
    ) -> None:
        rows, cols = scores.warp_tile.thread_rows, scores.warp_tile.thread_cols
        coords = replace(coords, first_col=ptx.here(coords.first_col))
        by_query = [[(r, c) for r in rows] for c in cols]
        if not coords.transposed:
            by_query = [[(r, c) for c in cols] for r in rows]
        for i, places in enumerate(by_query):
            if i % 4 == 0:
                ptx.end_block()  # more loads in flight would spill
            query = minimum(ptx.here(coords.q_idx(*places[0])), queries.length - 1)
            at = queries.in_workspace(query, coords.first_head, STATISTICS_OVERRUN)
            floor = ptx.load(gmem.address_of(self.values, at), Float32)[0]
            for at in places:
                tied = select(scores[at] == floor, level, -INFINITY)
                scores[at] = select(floor <= ABSORBING, tied, scores[at])


class CountTies:
    """After `Preprocess`: writes the floors, and the LSE of the rows that they absorb.

    A warp takes 16 queries. As a rule their LSE shows at once that they have no floor.
    """

    def __init__(self, config: TiesKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        lengths, aux = (Int32(0), Int32(0)), fake_aux(self.config.features)
        return gmem.fake_tensor("float32", 4), lengths, fake_numbers(), aux

    @cute.jit
    def __call__(
        self, statistics: cute.Tensor, lengths: tuple, given: tuple, aux: Any, stream: CUstream
    ) -> None:
        options, numbers = self.config.features.restore(aux), Numbers(*given)
        block_info = BlockInfo.of((*statistics.shape[:2], *lengths), numbers, options, STRIP)
        bias = Bias.among(score_mods_of(options, numbers.scale)[1])
        launch(
            self.kernel,
            (block_info, bias, statistics, options.floors),
            self.config.name,
            ctas=ceil_div(block_info.scheduler.count, WARPS),
            threads=32 * WARPS,
            stream=stream,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(
        self, block_info: BlockInfo, bias: Bias, statistics: cute.Tensor, floors: cute.Tensor
    ) -> None:
        if const_expr(self.config.arch == 90):
            follow_previous_kernel()
        index = cute.arch.block_idx()[0] * WARPS + ptx.warp()
        if index < block_info.scheduler.count:
            work = block_info.work_tile(block_info.scheduler.nth(index))
            queries, odd = block_info.sequences(work)[0], ptx.lane() & 1
            # Two lanes of a quad have its upper row, and two its lower.
            row = work.first_row + (ptx.lane() >> 2) + 8 * odd
            at = queries.in_workspace(row, work.head, STATISTICS_OVERRUN)
            address = gmem.address_of(statistics, (*at[:2], at[2] & ~1, row & 1))
            lse, exists = Float32(0.0), row < queries.length
            if exists:
                lse = ptx.load(address, Float32)[0]
            blocks = select(cute.arch.vote_any_sync(lse < LOW), work.blocks, 0)
            tops, ties = self.count(block_info, bias, work, blocks)
            top, tied = select(odd == 1, tops[1], tops[0]), select(odd == 1, ties[1], ties[0])
            has_floor = (lse < LOW) & (top < LOW * bias.per_unit) & (top > -INFINITY)
            ptx.store(gmem.address_of(floors, at), [select(has_floor, top, 0.0)], when=exists)
            ptx.store(address, [LEVEL + ptx.log2(tied)], when=has_floor & (top <= ABSORBING))

    @cute.jit
    def count(self, block_info: BlockInfo, bias: Bias, work: WorkTile, blocks: Index) -> Any:
        """The largest visible bias in each of a quad's rows, and how many keys have it."""
        tops, ties = [Float32(-INFINITY)] * 2, [Float32(0.0)] * 2
        for i in cutlass.range(blocks, unroll=1):
            warp_tile = WarpTile(0, 0, 1, *STRIP)
            coords = block_info.coords(warp_tile, work, block_info.block(work, i), work.head)
            values = visible_bias(bias, block_info.band(work), block_info.masks, coords)
            tops, ties = _with_block(tops, ties, values)
        return tops, [over_quad(Float32.__add__, own) for own in ties]


def _with_block(tops: list[Float32], ties: list[Float32], values: Accumulator) -> Any:
    raised, counts = row_maxima(values, tops), []
    for r, top in enumerate(raised):
        found = sum(select(x == top, 1.0, 0.0) for x in values.row(r))
        counts.append(select(top == tops[r], ties[r], 0.0) + found)
    return raised, counts
