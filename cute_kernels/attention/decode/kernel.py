"""Attention over a cache, on every architecture. Memory bandwidth is the limit.

A *team* takes one stream of keys (`streams`) for one tile of rows. A tile packs the queries of all
heads that share a KV head, so each key is read once. The teams of a stream are neighbours, and go
through the same tokens at the same time: together they read whole runs of memory.

Up to 16 rows, a team is one warp. Each has a ring of `cp.async` stages of its own and waits for no
other, so there are no warp roles. Teams share a CTA only so that every SM gets as many. A part's
sums go to a workspace as they are, for `gather` to merge.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute

from cute_kernels.attention import walk
from cute_kernels.attention.decode.config import DecodeKernel
from cute_kernels.attention.decode.problem import Problem, Tensors, fake_arguments
from cute_kernels.attention.decode.tokens import Token
from cute_kernels.attention.extras import Window
from cute_kernels.attention.mask import Band, Corner, hide
from cute_kernels.attention.softmax import INFINITY, Softmax
from cute_kernels.device import barriers, gmem, ptx
from cute_kernels.device.integers import Index, ceil_div, maximum, minimum, quotient, remainder
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import WarpMma


class Decode:
    def __init__(self, config: DecodeKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.config)

    @cute.jit
    def __call__(
        self,
        inputs: tuple,
        parts: cute.Tensor,
        owners: cute.Tensor,
        scale: Float32,
        window: tuple,
        added: Int32,
        given: Any,
        picked: Any,
        stream: CUstream,
    ) -> None:
        config, tensors = self.config, Tensors._make((*inputs, parts, owners))
        problem = Problem.of(config, tensors, scale, Window(*window), added, given, picked)
        self.kernel.set_name_prefix(config.name)
        self.kernel(problem).launch(
            grid=(ceil_div(problem.streams.count.value * problem.tiles.value, config.teams), 1, 1),
            block=(32 * config.warps * config.teams, 1, 1),
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=config.arch == 90,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, problem: Problem) -> None:
        team = Team.of(problem)
        # Starting inside the loop puts all that the compiler hoists from it ahead of the wait.
        position, end, sequence, start = Int32(0), Int32(1), ptx.here(-1), Int32(0)
        while position < end:
            if sequence < 0:
                if const_expr(self.config.overlaps):
                    team.fetch_ahead()
                    barriers.follow_previous_kernel()
                    ptx.asm("fence.acquire.gpu;")  # drops from L1 what was read too early
                elif const_expr(self.config.arch == 90):
                    cute.arch.griddepcontrol_wait()
                position, end, sequence, start = problem.streams.find(team.stream)
            if position < end:
                part, first, count = team.part(sequence)
                stop = minimum(end, start + count)
                part.attend(first + position - start, first + stop - start)
                part.note_owner(is_first=position == start, is_last=stop == start + count)
                sequence, position, start = sequence + 1, stop, start + count


@dataclass(frozen=True)
class Team:
    problem: Problem
    number: Index  # within the CTA
    stream: Index
    kv_head: Index
    first_row: Index
    qk: WarpMma
    pv: WarpMma
    k: Tile
    v: Tile
    q: Tile | None

    @staticmethod
    def of(problem: Problem) -> "Team":
        config, smem = problem.config, SharedMemory(problem.config.smem_bytes)
        number, warp = quotient(ptx.warp(), config.warps), remainder(ptx.warp(), config.warps)
        stream, tile = problem.tiles.divmod(cute.arch.block_idx()[0] * config.teams + number)
        rows, (kv_head, tile) = 16 * config.warps, problem.tiles_of_head.divmod(tile)

        def own(lines: int, width: int, stages: int, size: int) -> Tile:
            span = 64 if width * size % 128 else 128
            tiles = smem.tile(lines, width, config.teams * stages, itemsize=size, span=span)
            return tiles.stage(number * stages)

        def product(cols: int) -> WarpMma:
            return WarpMma(gmem.DTYPES[config.dtype], (rows, cols), (config.warps, 1), warp)

        return Team(
            problem,
            number,
            stream,
            kv_head,
            tile * rows,
            qk=product(config.keys),
            pv=product(config.v_dim),
            k=own(config.keys, config.dim, config.stages, config.itemsize),
            v=own(config.keys, config.v_dim, config.stages, config.itemsize),
            q=own(rows, config.dim, 1, 2) if config.parks_query else None,
        )

    @property
    def threads(self) -> int:
        return 32 * self.problem.config.warps

    @property
    def rows(self) -> list[tuple[Index, Index]]:
        """The token and head of each of this thread's rows."""
        group, share = self.problem.group, self.qk.share
        pairs = [group.divmod(self.first_row + share.row(r)) for r in share.thread_rows]
        return [(token, self.kv_head * group.value + member) for token, member in pairs]

    def meet(self) -> None:
        if self.threads == 32:
            cute.arch.sync_warp()
        else:
            ptx.asm(f"bar.sync $0, {self.threads};", [1 + self.number])

    @cute.jit
    def fetch_ahead(self) -> None:
        """While the kernel before ends, memory is idle. If it changes the lengths, these miss."""
        position, end, sequence, start = self.problem.streams.find(self.stream)
        if (position < end) & (sequence < self.problem.streams.batch) & (self.qk.warp == 0):
            part, first, count = self.part(sequence)
            part.fetch_to_l2(first + position - start, first + minimum(end - start, count))

    def part(self, sequence: Index) -> tuple["Part", Index, Index]:
        """With the sequence's first block, and how many it has."""
        streams = self.problem.streams
        length = cute.arch.make_warp_uniform(streams.length(sequence))
        return Part(self, sequence, streams.band(length)), *streams.blocks(length)


@dataclass(frozen=True)
class Part:
    team: Team
    sequence: Index
    band: Band

    @cute.jit
    def attend(self, first: Index, end: Index) -> None:
        team, problem, stages = self.team, self.team.problem, self.team.problem.config.stages
        first, end = self._seen_by_tile(first, end)
        # These come first, or they would queue behind whole stages.
        q, following = self._query(), problem.format.factors(self.token(first))
        for ahead in cutlass.range(stages - 1, unroll=1):
            self._load(first + ahead, end)
        out, softmax = team.pv.accumulator(), Softmax.empty(problem.scale, team.qk.share)
        out.clear()
        softmax.reset()
        for block in cutlass.range(first, end, unroll=1):
            factors, following = following, problem.format.factors(self.token(block + 1))
            cute.arch.cp_async_wait_group(stages - 2)
            team.meet()
            self._load(block + stages - 1, end)
            scores, stage = team.qk.accumulator(), remainder(block, stages)
            problem.format.score(team.qk, scores, q, team.k.stage(stage), factors)
            self._shape(scores, block)
            if softmax.advance(scores):
                softmax.correct(out)
            problem.format.weigh(team.pv, out, scores, team.v.stage(stage), factors)
        team.meet()
        self._write(out, softmax)

    @cute.jit
    def fetch_to_l2(self, first: Index, end: Index) -> None:
        """The query, and the first of these blocks."""
        problem, q = self.team.problem, self.team.problem.tensors.q
        first, end = self._seen_by_tile(first, end)
        for row in cutlass.range_constexpr(2):
            at = self.sequence, *self.team.rows[row], 32 * (ptx.lane() & 3)
            ptx.prefetch(gmem.nearest_address(q, at), "L2")
        for block in cutlass.range(first, minimum(end, first + problem.config.ahead), unroll=1):
            token, own = self.token(block), ptx.lane() < problem.config.keys
            token.fetch_to_l2(problem.tensors.k, when=own)
            token.fetch_to_l2(problem.tensors.v, when=own)

    def note_owner(self, is_first: Any, is_last: Any) -> None:
        team = self.team
        leads = (
            (team.kv_head == 0) & (team.first_row == 0) & (team.qk.warp == 0) & (ptx.lane() == 0)
        )
        for side, wanted in enumerate((is_first, is_last)):
            address = gmem.address_of(team.problem.tensors.owners, (self.sequence, side))
            ptx.store(address, [team.stream], when=leads & wanted)

    def token(self, block: Index) -> Token:
        """This lane's."""
        team, keys = self.team, self.team.k.lines
        key = block * keys + remainder(ptx.lane(), keys)
        is_cached = (key >= self.band.start(0)) & (key < self.band.end(self.band.rows - 1))
        if team.problem.padding:
            is_cached &= gmem.read(team.problem.padding.cols, (self.sequence, maximum(key, 0))) != 0
        return team.problem.pages.token(self.sequence, team.kv_head, key, is_cached)

    def _seen_by_tile(self, first: Index, end: Index) -> tuple[Index, Index]:
        team, group = self.team, self.team.problem.group
        top, bottom = (group.divmod(team.first_row + row)[0] for row in (0, team.qk.shape[0] - 1))
        start, count = self.band.blocks(top, (bottom + 1 - top, team.k.lines))
        return maximum(first, start), minimum(end, start + count)

    def _load(self, block: Index, end: Index) -> None:
        team, problem, token = self.team, self.team.problem, self.token(block)
        for cache, tiles in (problem.tensors.k, team.k), (problem.tensors.v, team.v):
            tile = tiles.stage(remainder(block, problem.config.stages))
            token.copy_block(cache, tile, team.threads, when=block < end)
        cute.arch.cp_async_commit_group()

    def _query(self) -> Fragment | Tile:
        """Rows past the last token repeat it, and are not stored."""
        team, problem, tensor = self.team, self.team.problem, self.team.problem.tensors.q
        q = team.qk.fragment(problem.config.dim)
        rows = [gmem.nearest_address(tensor, (self.sequence, *row, 0)) for row in team.rows]
        for strip, k in q.share.squares():
            upper, lower = (problem.format.query_words(row, k, tensor.shape[3]) for row in rows)
            q.set_square(strip, k, [upper[0], lower[0], upper[1], lower[1]])
        if team.q is None:
            return q
        q.store(team.q, stmatrix=False)
        return team.q

    def _shape(self, scores: Accumulator, block: Index) -> None:
        problem, rows, first_key = self.team.problem, self.team.rows, block * self.team.k.lines
        diagonal = walk.diagonal(problem.streams.window, self.band.rows, self.band.cols)
        problem.scale.apply_ahead(scores)
        for change in problem.changes:
            change.apply_to_rows(scores, self.sequence, rows, first_key - diagonal)
        self._hide(scores, first_key)
        if problem.padding:
            corner = Corner(self.sequence, 0, 0, first_key)
            hide(scores, problem.padding.visible(scores.share, corner), -INFINITY)

    @cute.jit
    def _hide(self, scores: Accumulator, first_key: Index) -> None:
        if self.band.covers(0, self.band.rows, first_key, scores.share.cols) ^ True:
            ptx.keep_branch()
            hide(scores, self._visible(first_key), -INFINITY)

    def _visible(self, first_key: Index) -> Any:
        tokens = enumerate(token for token, _ in self.team.rows)
        return {(r, 0): self.band.row_bits(token, first_key) for r, token in tokens}

    def _write(self, out: Accumulator, softmax: Softmax) -> None:
        """In whole sectors of 32 bytes, which L2 need not fetch first."""
        problem, totals, quad_lane = self.team.problem, softmax.totals(), ptx.lane() & 3
        slot = self.team.stream + self.sequence
        for r, (token, head) in enumerate(self.team.rows):
            row = gmem.address_of(problem.tensors.parts, (slot, head, token, 0))
            exists = token < self.band.rows
            for col, values in problem.format.runs(out, r):
                ptx.store(row + Int64(4 * col), values, when=exists)
            state = [softmax.peak[r], totals[r], problem.scale.exponent, Float32(0.0)]
            address = row + Int64(4 * out.share.cols + 16 * quad_lane)
            ptx.store(address, state, when=exists & (quad_lane < 2))
