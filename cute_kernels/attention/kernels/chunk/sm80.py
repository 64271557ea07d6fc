"""The chunk kernel on Ampere and Ada. One CTA computes one item.

It goes as the forward does: all warps load and multiply, V loads during Q·Kᵀ, and the next K during
the softmax and P·V. A warp without rows only loads.
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import const_expr, cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.config import Sizes
from cute_kernels.attention.kernels.chunk.launcher import Launcher
from cute_kernels.attention.kernels.chunk.load import Factors, Gather, scale_keys
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.paged_kv import Token
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, maximum, minimum
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.sizes import round_up

ROUNDS = 16  # of CTAs, where the host's bound on the items is far too high; each then takes several


class Chunk(Launcher):
    @property
    def loaders(self) -> int:
        """The warps that load K and V, eight tokens or more each."""
        return min(self.tile.warps, self.tile.keys // 8)

    def attend(self, params: Params, caches: tuple, sizes: Sizes, most: Index, stream: Any) -> None:
        config, sides = self.config, self.gathers(caches, self.loaders)
        launch(
            self.kernel,
            (params, *sides),
            config.name,
            ctas=minimum(most, ROUNDS * sizes.ctas) if config.segment else most,
            threads=32 * self.tile.warps,
            stream=stream,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
        )

    @cute.kernel
    def kernel(self, params: Params, keys: Any, values: Gather) -> None:
        first = cute.arch.block_idx()[0]
        if const_expr(self.config.segment):
            for index in cutlass.range(first, params.count(), cute.arch.grid_dim()[0], unroll=1):
                for i in cutlass.range(params.tiles.links(params.item(index)), unroll=1):
                    item = params.tiles.link(params.item(ptx.here(index)), i)
                    self.compute(params, keys, values, _uniform(item))
                    cute.arch.sync_threads()
        elif first < params.count():
            self.compute(params, keys, values, _uniform(params.item(first)))

    @cute.jit
    def compute(self, params: Params, keys: Gather, values: Gather, item: Item) -> None:
        config, tile, warp = self.config, self.tile, ptx.warp()
        smem, dtype = SharedMemory(config.smem_bytes), gmem.DTYPES[config.dtype]
        q = _allocate(smem, tile.queries, config.dim)
        k, v = _allocate(smem, tile.keys, config.dim), _allocate(smem, tile.keys, config.v_dim)
        scales = smem.take(4 * tile.keys)
        qk = WarpMma(dtype, (tile.queries, tile.keys), (tile.warps, 1), warp)
        pv = WarpMma(dtype, (tile.queries, config.v_dim), (tile.warps, 1), warp)
        scores, weights, out = qk.accumulator(), pv.fragment(tile.keys), pv.accumulator()
        softmax = params.results.softmax(params.scale, qk.warp_tile)
        has_rows = params.results.place(item, qk.warp_tile.first_row)[1]

        params.load_queries(q, item, warp, tile.warps)
        factors = start_block(params, keys, k, item, 0)
        out.clear()
        scores.clear()
        softmax.reset()
        for i in cutlass.range(item.blocks, unroll=1):
            keys.finish(k, warp, factors, scales)
            cute.arch.sync_threads()
            factors = start_block(params, values, v, item, i)
            if has_rows:
                qk.issue(scores, q, k.T)
                if const_expr(keys.scales_scores):
                    scale_keys(scores, scales)
            values.finish(v, warp, factors)
            cute.arch.sync_threads()
            factors = start_block(params, keys, k, item, i + 1)
            if has_rows:
                params.apply_mods_and_mask(scores, item, params.block(item, i))
                if softmax.advance(scores):
                    softmax.correct(out)
                weights.convert(scores)
                pv.issue(out, weights, v, add=True)

        params.results.write(out, item, params.results.finish(softmax, out.warp_tile, item))
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)


def _uniform(item: Item) -> Item:
    return Item(*map(cute.arch.make_warp_uniform, item))


def _allocate(smem: SharedMemory, lines: int, width: int) -> SmemTile:
    return smem.tile(lines, width, span=64 if round_up(width, 32) % 64 else 128)


def tokens_of(params: Params, item: Item, i: Index) -> Callable[[Index], Token]:
    """By their lines in the item's `i`-th block. After the last one, none exists."""
    block = params.first_key(item, i)

    def token_at(line: Index) -> Token:
        key = maximum(block, 0) + line
        return params.token(item, key, params.is_seen(item, key) & (i < item.blocks))

    return token_at


def start_block(params: Params, gather: Gather, tile: SmemTile, item: Item, i: Index) -> Factors:
    token_at, warp = tokens_of(params, item, i), ptx.here(ptx.warp())
    return gather.start(tile, warp, gather.tokens(warp, token_at))
