"""The chunk kernel on Ampere and Ada, with Q·Kᵀ in 8 bits. V is widened, as `chunk.sm80` does."""

from dataclasses import replace
from typing import Any

import cutlass
from cutlass import const_expr, cute

from cute_kernels.attention.kernels.chunk.common import Params
from cute_kernels.attention.kernels.chunk.load import Gather
from cute_kernels.attention.kernels.chunk.sm80 import Chunk, start_block, tokens_of
from cute_kernels.attention.kernels.chunk.tiles import Item
from cute_kernels.attention.kernels.quantized.cached import Output, Side
from cute_kernels.attention.kernels.quantized.config import CODES, ByteChunkKernel
from cute_kernels.attention.kernels.quantized.rows import Rows
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, remainder
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.operand import wait_for_copies


class ByteChunk(Chunk):
    config: ByteChunkKernel

    def gathers(self, caches: tuple, warps: int) -> tuple[Any, ...]:
        gathers = super().gathers(caches, warps)
        return Side.both(self.config, gathers, caches[2])[0], gathers[1]

    @cute.jit
    def compute(self, params: Params, keys: Any, values: Gather, item: Item) -> None:
        config, tile, warp = self.config, self.tile, ptx.warp()
        smem, grid = SharedMemory(config.smem_bytes), (tile.warps, 1)
        q, v = smem.tile(tile.queries, config.dim), smem.tile(tile.keys, config.v_dim)
        k = smem.tile(tile.keys, config.dim, itemsize=1, span=64 if config.dim % 128 else 128)
        factors = smem.take(8 * tile.keys)
        qk = WarpMma(gmem.DTYPES[CODES[config.precision]], (tile.queries, tile.keys), grid, warp)
        pv = WarpMma(gmem.DTYPES[config.dtype], (tile.queries, config.v_dim), grid, warp)
        sums, scores = qk.accumulator(), qk.accumulator(of_floats=True)
        weights, out = pv.fragment(tile.keys), pv.accumulator()
        rows = Rows.of(params, qk.warp_tile)
        output, softmax = Output.of(rows, keys, None), rows.softmax
        has_rows = params.results.place(item, qk.warp_tile.first_row)[1]

        params.load_queries(q, item, warp, tile.warps)
        wait_for_copies()
        _start_keys(params, keys, (k, factors), item, 0)
        rows.enter(output.encode_queries(q, item))
        out.clear()
        scores.clear()
        softmax.reset()
        for i in cutlass.range(item.blocks, unroll=1):
            wait_for_copies()
            own = start_block(params, values, v, item, i)
            if has_rows:
                qk.issue(sums, replace(q, itemsize=1), k.T)
                rows.to_floats(scores, sums)
                if const_expr(keys.per_token):
                    output.scale_keys(scores, factors)
            values.finish(v, warp, own)
            cute.arch.sync_threads()
            _start_keys(params, keys, (k, factors), item, i + 1)
            if has_rows:
                rows.for_mods(scores)
                params.apply_mods_and_mask(scores, item, params.block(item, i))
                if softmax.advance(scores):
                    softmax.correct(out)
                weights.convert(scores)
                pv.issue(out, weights, v, add=True)

        output.write(out, item, output.finish(softmax, out.warp_tile, item))
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)


def _start_keys(
    params: Params, keys: Side, buffers: tuple[SmemTile, Index], item: Item, i: Index
) -> None:
    start_block(params, keys.source, buffers[0], item, i)
    if keys.per_token:
        thread = ptx.here(cute.arch.thread_idx()[0])
        line = remainder(thread, keys.keys)
        keys.copy_factors(buffers[1], line, tokens_of(params, item, i)(line), when=thread == line)
