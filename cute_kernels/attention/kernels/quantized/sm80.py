"""8-bit attention on Ampere and Ada. It goes as `forward.sm80` does.

Ampere has no fp8 tensor cores, so there P and V are fp16. Any bias is read from global memory.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float8E4M3FN, Float16, Int64, const_expr, cute

from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.chunk.load import scale_keys
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.quantized.common import (
    QuantizedParams,
    by_head,
    finish_rows,
    normalise,
    quantized_arguments,
    value_tiles,
)
from cute_kernels.attention.kernels.quantized.config import CODES, Encoded, QuantizedKernel
from cute_kernels.attention.kernels.quantized.rows import ByteWeights, Rows
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.operand import AsyncOperand, wait_for_copies


@dataclass(frozen=True)
class Arguments:
    q: AsyncOperand
    k: AsyncOperand
    params: QuantizedParams


@dataclass(frozen=True)
class Buffers:
    args: Arguments
    q: SmemTile
    k: SmemTile
    v: SmemTile
    key_scales: Any
    carry: Any  # this warp's

    @staticmethod
    def of(config: QuantizedKernel, args: Arguments) -> "Buffers":
        smem, tile = SharedMemory(config.smem_bytes), config.tile
        tiles = args.q.allocate(smem), args.k.allocate(smem), value_tiles(config, smem)
        key_scales = smem.take(4 * tile.keys) if config.has_key_scales else None
        size = 2 * tile.queries * config.v_dim // tile.warps
        carry = smem.run(size, tile.warps).stage(ptx.warp()).address if config.fp8_cores else None
        return Buffers(args, *tiles, key_scales, carry)

    def load_keys(self, work: WorkTile, block: Block) -> None:
        params = self.args.params
        self.args.k.load(self.k, params.kv_origin(work, block))
        if self.key_scales is not None:
            source = params.block_in(params.encoded.key_scales, work, block)
            self._copy(self.key_scales, source, 4 * self.k.lines)

    def load_values(self, work: WorkTile, block: Block) -> None:
        params = self.args.params
        self._copy(self.v.address, params.block_in(params.encoded.v, work, block), self.v.nbytes)

    def _copy(self, address: Index, source: Int64, size: int) -> None:
        own, step = 16 * cute.arch.thread_idx()[0], 16 * self.args.k.threads
        for first in range(0, size, step):
            wanted = first + step <= size or own < size - first
            ptx.copy_async(address + own + first, source + Int64(own) + first, when=wanted)


class Forward:
    def __init__(self, config: QuantizedKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return quantized_arguments(self.config)

    @cute.jit
    def __call__(
        self,
        inputs: tuple,
        out: cute.Tensor,
        lse: cute.Tensor,
        given: tuple,
        aux: Any,
        stream: CUstream,
    ) -> None:
        config, encoded, threads = self.config, Encoded(*inputs), 32 * self.tile.warps
        params = QuantizedParams.of_encoded(config, encoded, (out, lse), Numbers(*given), aux)
        q = AsyncOperand(by_head(encoded.q), self.tile.queries, config.dim, threads, True)
        k = AsyncOperand(by_head(encoded.k), self.tile.keys, config.dim, threads, True)
        launch(
            self.kernel,
            (Arguments(q, k, params),),
            config.name,
            ctas=params.block_info.scheduler.count,
            threads=threads,
            stream=stream,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
        )

    def products(self) -> tuple[WarpMma, WarpMma]:
        """Q·Kᵀ and P·V."""
        config, tile, place = self.config, self.tile, ((self.tile.warps, 1), ptx.warp())
        qk = WarpMma(gmem.DTYPES[CODES[config.precision]], (tile.queries, tile.keys), *place)
        weights = Float8E4M3FN if config.fp8_cores else Float16
        return qk, WarpMma(weights, (tile.queries, config.v_dim), *place)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        params, block_info = args.params, args.params.block_info
        buffers = Buffers.of(self.config, args)
        qk, pv = self.products()
        sums, scores = qk.accumulator(), qk.accumulator(of_floats=True)
        weights, out = pv.fragment(self.tile.keys), pv.accumulator()
        if const_expr(self.config.fp8_cores):
            weights = ByteWeights(**vars(weights))
        rows = Rows.of(params, qk.warp_tile, buffer=buffers.carry)

        work = block_info.work_tile(block_info.scheduler.nth(cute.arch.block_idx()[0]))
        if work.blocks > 0:
            args.q.load(buffers.q, block_info.origin(work))
            buffers.load_keys(work, block_info.block(work, 0))
        out.clear()
        rows.enter(params.facts(work, qk.warp_tile))
        rows.softmax.reset()
        for i in cutlass.range(work.blocks, unroll=1):
            block = block_info.block(work, i)
            wait_for_copies()
            buffers.load_values(work, block)
            qk.issue(sums, buffers.q, buffers.k.T)
            rows.to_floats(scores, sums)
            if const_expr(self.config.has_key_scales):
                scale_keys(scores, buffers.key_scales)
            wait_for_copies()
            if i + 1 < work.blocks:
                buffers.load_keys(work, block_info.block(work, i + 1))
            rows.for_mods(scores)
            params.apply_mods_and_mask(scores, work, block)
            if rows.softmax.advance(scores):
                rows.softmax.correct(out)
            params.drop(scores, work, block)
            weights.convert(scores)
            if i > 0:
                rows.after_block(out, i)
            pv.issue(out, weights, buffers.v.T, add=True)

        work = work.here()
        normalise(rows, out, work, finish_rows(rows, work))
        params.out.until(block_info.sequences(work)[0].end).write(out, block_info.origin(work))
