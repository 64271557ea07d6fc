"""Attention forward on Ampere and Ada. One CTA computes one tile of queries.

All warps both load and multiply. They split the queries, so the softmax needs no exchange between
them. K and V have one buffer each: V and any bias load during Q·Kᵀ, and the next K during the
softmax and P·V. Each of a step's two barriers says that one buffer is full and the other free.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute

from cute_kernels.attention.kernels.arguments import per_head, seq_first
from cute_kernels.attention.kernels.bias.tiles import BiasOperand, reading
from cute_kernels.attention.kernels.config import ForwardKernel
from cute_kernels.attention.kernels.forward.common import Params, forward_arguments
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.softmax import Softmax
from cute_kernels.device import gmem, ptx
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.operand import AsyncOperand, wait_for_copies


@dataclass(frozen=True)
class Arguments:
    q: AsyncOperand
    k: AsyncOperand
    v: AsyncOperand
    bias: Any  # a `BiasOperand`, if it goes through shared memory
    params: Params


def products(config: ForwardKernel, warp: Int32) -> tuple[WarpMma, WarpMma]:
    """Q·Kᵀ and P·V."""
    tile, dtype = config.tile, gmem.DTYPES[config.dtype]
    qk = WarpMma(dtype, (tile.queries, tile.keys), (tile.warps, 1), warp)
    return qk, WarpMma(dtype, (tile.queries, config.v_dim), (tile.warps, 1), warp)


class Forward:
    def __init__(self, config: ForwardKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return forward_arguments(self.config)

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
        config, tile, numbers, threads = (
            self.config,
            self.tile,
            Numbers(*given),
            32 * self.tile.warps,
        )
        q, k, v, out = seq_first((*inputs, out), numbers.heads_first)
        params = Params.of(config, (q, k, out, lse), numbers, aux)
        args = Arguments(
            q=AsyncOperand(per_head(q), tile.queries, config.dim, threads, whole_vectors=True),
            k=AsyncOperand(per_head(k), tile.keys, config.dim, threads, whole_vectors=True),
            v=AsyncOperand(per_head(v), tile.keys, config.v_dim, threads, whole_vectors=True),
            bias=BiasOperand.of(params, params.block_info.tile, threads)
            if const_expr(config.bias_stages)
            else None,
            params=params,
        )
        launch(
            self.kernel,
            (args,),
            config.name,
            ctas=args.params.block_info.scheduler.count,
            threads=threads,
            stream=stream,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
        )

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, params, smem = self.tile, args.params, SharedMemory(self.config.smem_bytes)
        q, k, v = args.q.allocate(smem), args.k.allocate(smem), args.v.allocate(smem)
        bias = args.bias.operand.allocate(smem) if const_expr(args.bias) else None
        qk, pv = products(self.config, ptx.warp())
        scores, weights, out = qk.accumulator(), pv.fragment(tile.keys), pv.accumulator()
        softmax = Softmax.empty(params.scale, qk.warp_tile)

        block_info = params.block_info
        work = block_info.work_tile(block_info.scheduler.nth(cute.arch.block_idx()[0]))
        if work.blocks > 0:
            args.q.load(q, block_info.origin(work))
            args.k.load(k, params.kv_origin(work, block_info.block(work, 0)))
        out.clear()
        softmax.reset()
        for i in cutlass.range(work.blocks, unroll=1):
            block = block_info.block(work, i)
            wait_for_copies()
            args.v.load(v, params.kv_origin(work, block), block_info.zero_fill(work, block))
            if const_expr(args.bias):
                args.bias.load(bias, block_info.start(work, block, work.head))
            qk.issue(scores, q, k.T)
            wait_for_copies()
            if i + 1 < work.blocks:
                args.k.load(k, params.kv_origin(work, block_info.block(work, i + 1)))
            reading(params, bias).apply_mods_and_mask(scores, work, block)
            if softmax.advance(scores):
                softmax.correct(out)
            params.drop(scores, work, block)
            weights.convert(scores)
            pv.issue(out, weights, v, add=True)

        work = work.here()
        params.normalise(out, params.finish(softmax, out.warp_tile, work))
        params.out.until(block_info.sequences(work)[0].end).write(out, block_info.origin(work))
