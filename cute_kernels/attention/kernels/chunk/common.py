"""A chunk call as both architectures' kernels see it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.arguments import fake_aux, fake_window, seq_first
from cute_kernels.attention.kernels.block_info import diagonal
from cute_kernels.attention.kernels.chunk.config import ChunkKernel, Sizes
from cute_kernels.attention.kernels.chunk.join import Join
from cute_kernels.attention.kernels.chunk.plan import Plan
from cute_kernels.attention.kernels.chunk.results import Results
from cute_kernels.attention.kernels.chunk.schedule import Listed, Uniform
from cute_kernels.attention.kernels.chunk.tiles import Item, Tiles
from cute_kernels.attention.kernels.coords import Coords
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.mask import Mask, Tree, hide, masks_of
from cute_kernels.attention.kernels.paged_kv import PagedKV, Token, fake_cache
from cute_kernels.attention.kernels.params import Window
from cute_kernels.attention.kernels.score_mod import ScoreMod, score_mods_of
from cute_kernels.attention.kernels.seqlen import Sequences
from cute_kernels.attention.kernels.softmax import INFINITY, Scale
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, maximum, quotient, remainder, select
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator


@dataclass(frozen=True)
class Params:
    """A block is known by its first key."""

    tiles: Tiles
    schedule: Any  # `Uniform` or `Listed`
    q: cute.Tensor
    paged_kv: PagedKV
    scale: Scale
    score_mods: tuple[ScoreMod, ...]
    masks: tuple[Mask, ...]  # that read tensors; they are asked of every block
    q_valid: Any
    kv_valid: Any
    tree_mask: Any
    results: Results
    config: Constexpr[ChunkKernel]

    def count(self) -> Index:
        """Of the items."""
        return self.schedule.counts()[0]

    def item(self, index: Index) -> Item:
        number, kv_head = self.tiles.kv_heads.divmod(index)
        return self.tiles.item(self.schedule.record(number), kv_head)

    def block(self, item: Item, i: Index) -> Index:
        return (item.last_block - i) * self.config.tile.keys

    # For those that load.

    @cute.jit
    def load_queries(self, tile: SmemTile, item: Item, warp: Index, warps: int) -> None:
        """Starts this warp's part. Rows that do not exist, or are padding, are zeros."""
        run = math.gcd(tile.lines // warps, 32)
        for first in cutlass.range(warp * run, tile.lines, warps * run, unroll=1):
            query = self._query(item, first + remainder(ptx.lane(), run))
            query.copy_block(self.q, tile.rows(first, run), 32, when=True)

    def _query(self, item: Item, row: Index) -> Token:
        place, exists = self.results.place(item, row)
        if self.q_valid is not None:
            exists &= gmem.read(self.q_valid, place[:2]) != 0
        return Token(place, exists)

    def seen_range(self, item: Item) -> tuple[Index, Index]:
        """The keys within reach of the sequence's queries."""
        band = self.tiles.band(item.q_len, item.k_len)
        return band.start(0), band.end(item.q_len - 1)

    def is_seen(self, item: Item, key: Index) -> Flag:
        """If not, it may be NaN."""
        start, end = self.seen_range(item)
        seen = (key >= start) & (key < end)
        if self.kv_valid is not None:
            seen &= gmem.read(self.kv_valid, (item.batch, key)) != 0
        if self.tree_mask is not None:
            seen &= self._tree(item).is_seen(key, self.tiles.band(item.q_len, item.k_len))
        return seen

    def may_be_unseen(self, item: Item, block: Index) -> Flag:
        start, end = self.seen_range(item)
        unseen = (block < start) | (block + self.config.tile.keys > end)
        return unseen | (self.kv_valid is not None) | self._meets_tree(item, block)

    def token(self, item: Item, key: Index, exists: Flag) -> Token:
        batch, key, head, _ = self.tiles.sides(item)[1].place(key, item.kv_head)
        return self.paged_kv.token(batch, head, key, exists)

    def seen_token(self, item: Item, key: Index) -> Token:
        return self.token(item, key, self.is_seen(item, key))

    # For those that multiply.

    def apply_mods_and_mask(self, scores: Accumulator, item: Item, block: Index) -> None:
        """From Q·Kᵀ to what the softmax takes."""
        group, shift = self.tiles.group, diagonal(self.tiles.window, item.q_len, item.k_len)
        place = maximum(item.batch, 0), item.kv_head * group.value, item.first_row, block
        coords = Coords(scores.warp_tile, *place, shift, group=group)
        self.scale.apply_ahead(scores)
        for score_mod in self.score_mods:
            score_mod.apply(scores, coords)
        self._mask(scores, item, coords)

    def drop(self, weights: Accumulator, item: Item, block: Index) -> None:
        """Calls with dropout take the forward kernel."""

    @cute.jit
    def _mask(self, scores: Accumulator, item: Item, coords: Coords) -> None:
        band, (top, tokens) = (
            self.tiles.band(item.q_len, item.k_len),
            self.tiles.tokens(item.first_row, item.q_len),
        )
        covered = band.covers(top, tokens, coords.first_col, self.config.tile.keys)
        if (covered ^ True) | self._meets_tree(item, coords.first_col) | (len(self.masks) > 0):
            ptx.keep_branch()
            self._hide(scores, item, replace(coords, first_row=ptx.here(coords.first_row)))

    def _hide(self, scores: Accumulator, item: Item, coords: Coords) -> None:
        visible = self.tiles.band(item.q_len, item.k_len).visible(coords, check_rows=False)
        masks: list[Any] = [*self.masks, *([] if self.tree_mask is None else [self._tree(item)])]
        for mask in masks:
            visible = {at: visible[at] & bits for at, bits in mask.visible(coords).items()}
        hide(scores, visible, -INFINITY)

    def _tree(self, item: Item) -> Tree:
        """For a sequence that is too long for the mask, it starts past every key."""
        first = select(item.q_len > self.tiles.tree_columns, 2**30, item.k_len - item.q_len)
        return Tree(self.tree_mask, self.tiles.sides(item)[0], first)

    def _meets_tree(self, item: Item, block: Index) -> Flag:
        return self.tree_mask is not None and block + self.config.tile.keys > self._tree(item).first


class Launcher:
    """Plans, attends and merges. Each architecture supplies `attend`."""

    def __init__(self, config: ChunkKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        config = self.config
        dtypes = config.dtype, config.cache_dtype, config.cache_dtype, config.dtype
        tensors = [gmem.fake_tensor(dtype, 4) for dtype in dtypes]
        tensors += [gmem.fake_tensor("float32", 3, 4), gmem.fake_tensor("float32", 1)]
        numbers = Float32(0.0), Int32(0), (*fake_window(), *(Int32(0) for _ in Sizes._fields))
        return *tensors, *numbers, fake_cache(config.cache), fake_aux(config.features)

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        workspace: cute.Tensor,
        scale: Float32,
        added: Int32,
        planned: tuple,
        given: Any,
        aux: Any,
        stream: CUstream,
    ) -> None:
        config, window, sizes = self.config, Window(*planned[:3]), Sizes(*planned[3:])
        q, k, v, out = seq_first((q, k, v, out), sizes.heads_first)
        cache, numbers = Cache.restore(config.cache, given), (scale, added, window, sizes)
        params = self._params((q, k, out, lse, workspace), numbers, cache, aux)
        if const_expr(config.is_planned):
            Plan(config).launch(params.tiles, params.schedule, sizes, stream)
            most = sizes.records * k.shape[2]
        else:
            most = params.count()
        self.attend(params, (k, v, cache), sizes, most, stream)
        if sizes.slots > 0:
            Join(config).launch(params.results, params.schedule, sizes, stream)

    def attend(self, params: Params, caches: tuple, sizes: Sizes, most: Index, stream: Any) -> None:
        """Launches the kernel, for at `most` so many items. `caches` is K, V and their `Cache`."""
        raise NotImplementedError

    def _params(self, tensors: tuple, numbers: tuple, cache: Cache, aux: Any) -> Params:
        (q, k, out, lse, workspace), (scale, added, window, sizes) = tensors, numbers
        config, options = self.config, self.config.features.restore(aux)
        (pages, page_size, kv_heads, _), start = k.shape, Int64(workspace.iterator.toint())
        capacity = page_size * (1 if cache.page_table is None else cache.page_table.shape[1])
        tiles = Tiles(
            Sequences.of(q.shape, capacity, cache.lengths, added, options),
            window,
            None if options.tree_mask is None else options.tree_mask.shape[2],
            Divisor.of(quotient(q.shape[2], kv_heads)),
            Divisor.of(kv_heads),
            (config.tile.queries, config.tile.keys),
        )
        schedule: Any = Listed(start, sizes.records)
        if not config.is_planned:
            count = tiles.count(q.shape[1])
            splits = select(sizes.slots > 0, quotient(sizes.splits, count), 1)
            each = tiles.extents(0), Divisor.of(count), Divisor.of(splits)
            schedule = Uniform(start, q.shape[0], kv_heads, *each)
        partials = start + Int64(sizes.partials) * 4
        return Params(
            tiles,
            schedule,
            q,
            PagedKV(cache.page_table, Divisor.of(page_size), pages),
            *score_mods_of(options, scale),
            masks_of(options, transposed=False, forward=False),
            options.q_valid,
            options.kv_valid,
            options.tree_mask,
            Results(tiles, out, lse, options.sinks, partials, config.v_dim),
            config,
        )
