"""The chunk kernel on Ampere and Ada, for head dims beyond 256 and for latent attention.

Two warps share each 16 rows, with half of the output's columns each. Both compute the rows' scores,
and so exchange nothing. A step's one barrier says that its block has arrived and that the other
stage is free.
"""

from typing import Any

import cutlass
from cutlass import const_expr, cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.latent import scale_values
from cute_kernels.attention.kernels.chunk.load import Factors, Gather, scale_keys
from cute_kernels.attention.kernels.chunk.sm80 import Chunk, start_block
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.mma import WarpMma


class Wide(Chunk):
    @cute.jit
    def compute(self, params: Params, keys: Gather, values: Gather, item: Item) -> None:
        config, tile, warp = self.config, self.tile, ptx.warp()
        smem, dtype = SharedMemory(config.smem_bytes), gmem.DTYPES[config.dtype]
        q, k = smem.tile(tile.queries, config.dim), smem.tile(tile.keys, config.dim, 2)
        v = k if const_expr(config.is_latent) else smem.tile(tile.keys, config.v_dim, 2)
        sides = ((keys, k), (values, v))[: 2 - config.is_latent]
        scales = smem.run((4 + 4 * config.is_latent) * tile.keys, 2)
        qk = WarpMma(dtype, (tile.queries, tile.keys), (tile.warps // 2, 1), warp)
        pv = WarpMma(dtype, (tile.queries, config.v_dim), (tile.warps // 2, 2), warp)
        scores, weights, out = qk.accumulator(), pv.fragment(tile.keys), pv.accumulator()
        softmax = params.results.softmax(params.scale, qk.warp_tile)
        has_rows = params.results.place(item, qk.warp_tile.first_row)[1]

        params.load_queries(q, item, warp, tile.warps)
        factors = self.start(params, sides, item, 0)
        out.clear()
        softmax.reset()
        for i in cutlass.range(item.blocks, unroll=1):
            self.finish(sides, factors, scales.stage(i & 1).address, i)
            cute.arch.sync_threads()
            factors = self.start(params, sides, item, i + 1)
            if has_rows:
                qk.issue(scores, q, k.stage(i & 1).T)
                if const_expr(keys.scales_scores):
                    scale_keys(scores, scales.stage(i & 1).address)
                params.apply_mods_and_mask(scores, item, params.block(item, i))
                if softmax.advance(scores):
                    softmax.correct(out)
                params.drop(scores, item, params.block(item, i))
                if const_expr(config.defers_scales):
                    scale_values(scores, scales.stage(i & 1).address)
                weights.convert(scores)
                pv.issue(out, weights, v.stage(i & 1).cols(0, config.v_dim), add=True)

        params.results.write(out, item, params.results.finish(softmax, out.warp_tile, item))
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    @cute.jit
    def start(self, params: Params, sides: tuple, item: Item, i: Index) -> Any:
        """The loads of the `i`-th block."""
        factors = [gather.no_factors() for gather, _ in sides]
        if ptx.warp() < self.loaders:
            factors = _start_all(params, sides, item, i)
        return factors

    @cute.jit
    def finish(self, sides: tuple, factors: list[Factors], scales: Index, i: Index) -> None:
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        if ptx.warp() < self.loaders:
            _finish_all(sides, factors, scales, i)


def _start_all(params: Params, sides: tuple, item: Item, i: Index) -> list[Factors]:
    return [start_block(params, gather, tiles.stage(i & 1), item, i) for gather, tiles in sides]


def _finish_all(sides: tuple, factors: list[Factors], scales: Index, i: Index) -> None:
    for (gather, tiles), own in zip(sides, factors, strict=True):
        gather.finish(tiles.stage(i & 1), ptx.warp(), own, scales)
