"""Attention over a cache, on every architecture. Memory bandwidth is the limit.

A *worker* takes one split of the keys (`split_kv`) for one tile of rows. A tile packs the queries
of all heads that share a KV head, so each key is read once. The workers of a split are neighbours,
and go through the same tokens at the same time: together they read whole runs of memory.

Up to 16 rows, a worker is one warp. Each has `cp.async` stages of its own and waits for no other,
so there are no warp roles. Workers share a CTA only so that every SM gets as many. A sequence that
lies in one split goes straight to the output. The partials of others wait for `Combine` to merge.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from cute_kernels.attention.kernels import block_info
from cute_kernels.attention.kernels.arguments import fake_cached_call, seq_first
from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.decode.combine import Combine
from cute_kernels.attention.kernels.decode.config import SPREAD, Cache, DecodeKernel, Sizes
from cute_kernels.attention.kernels.decode.formats import format_of
from cute_kernels.attention.kernels.decode.results import Results, Rows
from cute_kernels.attention.kernels.decode.spares import Share
from cute_kernels.attention.kernels.decode.split_kv import Splits
from cute_kernels.attention.kernels.mask import Band, Padding, hide
from cute_kernels.attention.kernels.paged_kv import PagedKV, Token
from cute_kernels.attention.kernels.params import Options, Window
from cute_kernels.attention.kernels.score_mod import ScoreMod, score_mods_of
from cute_kernels.attention.kernels.seqlen import Sequence, Sequences
from cute_kernels.attention.kernels.softmax import INFINITY, Scale, Softmax
from cute_kernels.device import gmem, ptx, search, tma
from cute_kernels.device.integers import (
    Divisor,
    Flag,
    Index,
    ceil_div,
    maximum,
    minimum,
    quotient,
    remainder,
    select,
)
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import WarpMma


class Tensors(NamedTuple):
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor


@dataclass(frozen=True)
class Params:
    tensors: Tensors
    results: Results
    splits: Splits
    paged_kv: PagedKV
    padding: Padding | None
    format: Any
    scale: Scale
    score_mods: tuple[ScoreMod, ...]
    group: Divisor  # query heads for each KV head
    tiles_of_head: Divisor
    tiles: Divisor  # of all heads
    config: Constexpr[DecodeKernel]

    @staticmethod
    def of(
        config: DecodeKernel,
        inputs: Tensors,
        outputs: tuple[cute.Tensor, cute.Tensor, cute.Tensor],
        numbers: tuple[Float32, Int32, Window, Sizes],
        cache: Cache,
        options: Options,
    ) -> "Params":
        """`outputs` are the output, the LSE and the workspace."""
        (q, k, _), (scale, added, window, sizes) = inputs, numbers
        pages, page_size, kv_heads, _ = k.shape
        capacity = page_size * (1 if cache.page_table is None else cache.page_table.shape[1])
        sequences = Sequences.of(q.shape, capacity, cache.lengths, added, options)
        q_len, group = sizes.most if sequences.is_packed else q.shape[1], q.shape[2] // kv_heads
        counts = sizes.splits, sequences.count, q_len
        tiles = ceil_div(q_len * group, 16 * config.warps)
        split_scale, score_mods = score_mods_of(options, scale)
        splits = Splits(sequences, q_len, window, Divisor.of(sizes.splits), config.keys)
        return Params(
            inputs,
            Results.of(*outputs, options.sinks, counts, config.v_dim),
            splits,
            PagedKV(cache.page_table, Divisor.of(page_size), pages),
            None if options.kv_valid is None else Padding(None, options.kv_valid, False),
            format_of(config, cache),
            split_scale,
            score_mods,
            Divisor.of(group),
            Divisor.of(tiles),
            Divisor.of(tiles * kv_heads),
            config,
        )


class Decode:
    def __init__(self, config: DecodeKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        config, out = self.config, gmem.fake_tensor(self.config.dtype, 4)
        return fake_cached_call(config, config.cache_dtype, out, len(Sizes._fields))

    @cute.jit
    def __call__(
        self,
        inputs: tuple,
        out: cute.Tensor,
        lse: cute.Tensor,
        workspace: cute.Tensor,
        numbers: tuple,
        given: Any,
        aux: Any,
        stream: CUstream,
    ) -> None:
        scale, added, planned = numbers
        config, window, sizes = self.config, Window(*planned[:3]), Sizes(*planned[3:])
        q, k, v, out = seq_first((*inputs, out), sizes.heads_first)
        cache = Cache.restore(config.cache, given)
        options, numbers = config.features.restore(aux), (scale, added, window, sizes)
        params = Params.of(config, Tensors(q, k, v), (out, lse, workspace), numbers, cache, options)
        launch(
            self.kernel,
            (params,),
            config.name,
            ctas=ceil_div(params.splits.count.value * params.tiles.value, config.workers),
            threads=32 * config.warps * (config.workers + config.spares),
            max_number_threads=(config.threads_per_sm, 1, 1),
            stream=stream,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=config.arch == 90,
        )
        Combine(config).launch(params.results, sizes, params.splits.sequences.queries, stream)

    @cute.kernel
    def kernel(self, params: Params) -> None:
        worker = Worker.of(params)
        # Starting inside the loop puts all that the compiler hoists from it ahead of the wait.
        position, end, sequence, start = Int32(0), Int32(1), ptx.here(-1), Int32(0)
        while position < end:
            if sequence < 0:
                worker.share.fetch_flag()
                if const_expr(self.config.overlaps):
                    worker.fetch_ahead()
                    follow_previous_kernel()
                    ptx.asm("fence.acquire.gpu;")  # drops from L1 what was read too early
                elif const_expr(self.config.arch == 90):
                    cute.arch.griddepcontrol_wait()
                position, end, sequence, start = worker.find()
            if position < end:
                partial, first, count = worker.partial(sequence)
                if params.splits.sequences.is_packed and count == 0:
                    splits = params.splits
                    sequence, start = search.locate(splits.size, splits.batch, position)
                else:
                    stop = minimum(end, start + count)
                    ends = position == start, stop == start + count
                    partial.attend(first + position - start, first + stop - start, ends)
                    sequence, position, start = sequence + 1, stop, start + count


@dataclass(frozen=True)
class Worker:
    params: Params
    number: Index  # within the CTA
    share: Share
    split: Index
    kv_head: Index
    first_row: Index
    qk: WarpMma
    pv: WarpMma
    k: SmemTile
    v: SmemTile
    q: SmemTile | None

    @staticmethod
    def of(params: Params) -> "Worker":
        config, smem = params.config, SharedMemory(params.config.smem_bytes)
        number, warp = quotient(ptx.warp(), config.warps), remainder(ptx.warp(), config.warps)
        share = Share.of(config, number, params.results.owners)
        split, tile = params.tiles.divmod(share.number)
        rows, (kv_head, tile) = 16 * config.warps, params.tiles_of_head.divmod(tile)

        def own(lines: int, width: int, stages: int, size: int) -> SmemTile:
            span = 64 if width * size % 128 else 128
            tiles = smem.tile(
                lines, width, (config.workers + config.spares) * stages, itemsize=size, span=span
            )
            return tiles.stage(number * stages)

        def product(cols: int) -> WarpMma:
            return WarpMma(gmem.DTYPES[config.dtype], (rows, cols), (config.warps, 1), warp)

        return Worker(
            params,
            number,
            share,
            split,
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
        return 32 * self.params.config.warps

    @property
    def leads(self) -> Flag:
        """For one thread of all that take the split."""
        is_first_tile = (self.kv_head == 0) & (self.first_row == 0)
        return is_first_tile & (self.qk.warp == 0) & (ptx.lane() == 0)

    def here(self) -> "Worker":
        """As `ptx.here`."""
        return replace(self, kv_head=ptx.here(self.kv_head), first_row=ptx.here(self.first_row))

    def meet(self) -> None:
        if self.threads == 32:
            cute.arch.sync_warp()
        else:
            ptx.asm(f"bar.sync $0, {self.threads};", [1 + self.number])

    def find(self) -> tuple[Index, ...]:
        """As `Splits.find`, but with no blocks if another worker has them."""
        if not self.params.config.spares:
            return self.params.splits.find(self.split)
        answer = self.share.contend(self.params.splits.batch)
        position, end, *rest = self.params.splits.find(self.split)
        return position, select(self.share.is_lost(answer), position, end), *rest

    @cute.jit
    def fetch_ahead(self) -> None:
        """While the kernel before ends, memory is idle. If it changes the lengths, these miss."""
        position, end, sequence, start = self.params.splits.find(self.split)
        fetches = (self.qk.warp == 0) & (self.share.is_spare ^ True)
        if (position < end) & (sequence < self.params.splits.batch) & fetches:
            partial, first, count = self.partial(sequence)
            partial.fetch_to_l2(first + position - start, first + minimum(end - start, count))

    def partial(self, sequence: Index) -> tuple["Partial", Index, Index]:
        """With the sequence's first block, and how many it has."""
        splits, uniform = self.params.splits, cute.arch.make_warp_uniform
        queries = splits.sequences.queries.sequence(sequence)
        k_len = uniform(splits.sequences.keys_of(queries).length)
        if splits.sequences.is_packed:
            queries = Sequence(sequence, uniform(queries.start), uniform(queries.length))
        band = splits.band(queries.length, k_len)
        return Partial(self, queries, band), *splits.blocks(band)


@dataclass(frozen=True)
class Partial:
    worker: Worker
    queries: Sequence
    band: Band

    @property
    def sequence(self) -> Index:
        return self.queries.batch

    @cute.jit
    def attend(self, first: Index, end: Index, ends: tuple[Flag, Flag]) -> None:
        """`ends` says whether these blocks include the sequence's first, and its last."""
        worker, params, stages = self.worker, self.worker.params, self.worker.params.config.stages
        first, end = self._seen_by_tile(first, end)
        # These come first, or they would queue behind whole stages.
        q, following = self._query(), params.format.factors(self.token(first))
        for ahead in cutlass.range(stages - 1, unroll=1):
            self._load(first + ahead, end)
        params.results.note_owner(worker.split, self.sequence, ends, worker.here().leads)
        out, softmax = worker.pv.accumulator(), Softmax.empty(params.scale, worker.qk.warp_tile)
        out.clear()
        softmax.reset()
        for block in cutlass.range(first, end, unroll=1):
            factors, following = following, params.format.factors(self.token(block + 1))
            cute.arch.cp_async_wait_group(stages - 2)
            worker.meet()
            self._load(block + stages - 1, end)
            scores, stage = worker.qk.accumulator(), remainder(block, stages)
            params.format.score(worker.qk, scores, q, worker.k.stage(stage), factors)
            self._apply_mods_and_mask(scores, block)
            if softmax.advance(scores):
                softmax.correct(out)
            params.format.weigh(worker.pv, out, scores, worker.v.stage(stage), factors)
        worker.meet()
        coords = replace(self, worker=worker.here()).coords()
        rows = Rows(out, softmax, params.format, self.queries, coords)
        if ends[0] & ends[1]:
            params.results.write_output(rows)
        else:
            params.results.write_partial(rows, worker.split + self.sequence)

    @cute.jit
    def fetch_to_l2(self, first: Index, end: Index) -> None:
        """The query, and a few keys of each of the first blocks.

        A worker can take blocks only a little faster than memory gives them. So memory would idle
        while it takes whole ones from L2, and fetching those would gain next to nothing.
        """
        params, q = self.worker.params, self.worker.params.tensors.q
        config, run = params.config, params.config.keys // SPREAD
        first, end = self._seen_by_tile(first, end)
        for r in cutlass.range_constexpr(2):
            place = self.queries.place(self.coords().row(r), self.coords().head(r))
            at = *place[:3], 32 * (ptx.lane() & 3)
            ptx.prefetch(gmem.nearest_address(q, at), "L2")
        end = minimum(end, first + config.ahead // run)
        for start in cutlass.range(first, end, 32 // run, unroll=1):
            block = start + quotient(ptx.lane(), run)
            token = self._token_at(block * config.keys + remainder(ptx.lane(), run))
            token.prefetch(params.tensors.k, config.dim, when=block < end)
            token.prefetch(params.tensors.v, config.v_dim, when=block < end)

    def coords(self, first_key: Index = 0) -> Coords:
        worker, params = self.worker, self.worker.params
        place = self.sequence, worker.kv_head * params.group.value, worker.first_row, first_key
        diagonal = block_info.diagonal(params.splits.window, self.band.rows, self.band.cols)
        return Coords(worker.qk.warp_tile, *place, diagonal, group=params.group)

    def token(self, block: Index) -> Token:
        """This lane's."""
        keys = self.worker.k.lines
        return self._token_at(block * keys + remainder(ptx.lane(), keys))

    def _token_at(self, key: Index) -> Token:
        worker = self.worker
        is_cached = (key >= self.band.start(0)) & (key < self.band.end(self.band.rows - 1))
        if worker.params.padding:
            valid = gmem.read(worker.params.padding.cols, (self.sequence, maximum(key, 0)))
            is_cached &= valid != 0
        return worker.params.paged_kv.token(self.sequence, worker.kv_head, key, is_cached)

    def _seen_by_tile(self, first: Index, end: Index) -> tuple[Index, Index]:
        worker, group = self.worker, self.worker.params.group
        top, bottom = (
            group.divmod(worker.first_row + row)[0] for row in (0, worker.qk.shape[0] - 1)
        )
        start, count = self.band.blocks(top, (bottom + 1 - top, worker.k.lines))
        return maximum(first, start), minimum(end, start + count)

    def _load(self, block: Index, end: Index) -> None:
        worker, params, token = self.worker, self.worker.params, self.token(block)
        # The stream then pushes out neither what was fetched ahead nor the partials.
        policy = tma.l2_policy(once=True) if params.config.overlaps else None
        for cache, tiles in (params.tensors.k, worker.k), (params.tensors.v, worker.v):
            tile = tiles.stage(remainder(block, params.config.stages))
            token.copy_block(cache, tile, worker.threads, block < end, policy)
        cute.arch.cp_async_commit_group()

    def _query(self) -> Fragment | SmemTile:
        """Rows past the last token hold some other, and are not stored."""
        worker, params, tensor = self.worker, self.worker.params, self.worker.params.tensors.q
        q, coords = worker.qk.fragment(params.config.dim), self.coords()
        places = [self.queries.place(coords.row(r), coords.head(r)) for r in range(2)]
        rows = [gmem.nearest_address(tensor, place) for place in places]
        for strip, k in q.warp_tile.squares():
            upper, lower = (params.format.query_words(row, k, tensor.shape[3]) for row in rows)
            q.set_square(strip, k, [upper[0], lower[0], upper[1], lower[1]])
        if worker.q is None:
            return q
        q.store(worker.q, stmatrix=False)
        return worker.q

    def _apply_mods_and_mask(self, scores: Accumulator, block: Index) -> None:
        params, coords = self.worker.params, self.coords(block * self.worker.k.lines)
        params.scale.apply_ahead(scores)
        for score_mod in params.score_mods:
            score_mod.apply(scores, coords)
        self._hide(scores, coords)
        if params.padding:
            hide(scores, params.padding.visible(coords), -INFINITY)

    @cute.jit
    def _hide(self, scores: Accumulator, coords: Coords) -> None:
        if self.band.covers(0, self.band.rows, coords.first_col, scores.warp_tile.cols) ^ True:
            ptx.keep_branch()
            hide(scores, self.band.visible(coords, check_rows=False), -INFINITY)
