"""Attention forward on Ampere and Ada. One CTA computes one tile of queries.

All warps both load and multiply. They split the queries, so the softmax needs no exchange between
them. K and V have one buffer each: V loads during Q·Kᵀ, and the next K during the softmax and P·V.
Each of a step's two barriers says that one buffer is full and that the other is free.
"""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from cute_kernels.attention.config import ForwardKernel
from cute_kernels.attention.problem import Problem, forward_arguments, per_head
from cute_kernels.attention.schedule import Schedule
from cute_kernels.attention.softmax import Softmax, scale_rows
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import ceil_div
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.operand import AsyncOperand, wait_for_copies
from cute_kernels.gemm.blocks.store import DirectStore


@dataclass(frozen=True)
class Arguments:
    q: AsyncOperand
    k: AsyncOperand
    v: AsyncOperand
    out: DirectStore
    problem: Problem
    schedule: Schedule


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
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        scale: Float32,
        diagonal: Int32,
        sm_count: Int32,
        stream: CUstream,
    ) -> None:
        config, tile, threads = self.config, self.tile, 32 * self.tile.warps
        problem = Problem.of(q, k, lse, scale, diagonal)
        tiles = ceil_div(q.shape[1], tile.queries)
        args = Arguments(
            q=AsyncOperand(per_head(q), tile.queries, config.dim, threads, whole_vectors=True),
            k=AsyncOperand(per_head(k), tile.keys, config.dim, threads, whole_vectors=True),
            v=AsyncOperand(per_head(v), tile.keys, config.v_dim, threads, whole_vectors=True),
            out=DirectStore(per_head(out), whole_vectors=True),
            problem=problem,
            schedule=Schedule.of(q.shape[0], q.shape[2], tiles, 2 * sm_count, problem.mask.uneven),
        )
        self.kernel.set_name_prefix(config.name)
        self.kernel(args).launch(
            grid=(args.schedule.count, 1, 1),
            block=(threads, 1, 1),
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, problem, smem = self.tile, args.problem, SharedMemory(self.config.smem_bytes)
        q, k, v = args.q.allocate(smem), args.k.allocate(smem), args.v.allocate(smem)
        qk, pv = products(self.config, ptx.warp())
        scores, weights, out = qk.accumulator(), pv.fragment(tile.keys), pv.accumulator()
        softmax = Softmax.empty(problem.scale, qk.share)

        work = args.schedule.nth(cute.arch.block_idx()[0])
        first_query, kv_head = work.tile * tile.queries, problem.kv_head(work.head)
        origin = (first_query, 0, work.head, work.batch)
        key_end = problem.mask.key_blocks(first_query, tile.queries, tile.keys) * tile.keys

        args.q.load(q, origin)
        args.k.load(k, (0, 0, kv_head, work.batch))
        out.clear()
        softmax.reset()
        for first_key in range(0, key_end, tile.keys):
            wait_for_copies()
            args.v.load(v, (first_key, 0, kv_head, work.batch))
            qk.issue(scores, q, k.T)
            wait_for_copies()
            if first_key + tile.keys < key_end:
                args.k.load(k, (first_key + tile.keys, 0, kv_head, work.batch))
            problem.scale.apply_ahead(scores)
            problem.mask.apply(scores, first_query, first_key)
            if softmax.advance(scores):
                softmax.correct(out)
            weights.convert(scores)
            pv.issue(out, weights, v, add=True)

        factors, lse = softmax.finish()
        problem.write_lse(lse, out.share, origin)
        scale_rows(out, factors)
        args.out.write(out, origin)
