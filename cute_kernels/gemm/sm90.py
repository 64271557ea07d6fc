"""GEMM on Hopper. One CTA stays on each SM and works through its share of the output's tiles.

Warps
    consumers   One or two warpgroups multiply and store. Either each has half of a tile's rows
                (cooperative), or each has its own tile and one stores while the other multiplies
                (ping-pong).
    producer    One warp of the last warpgroup loads `a` and `b` with TMA. It runs ahead into the
                next tile while the consumers store.

Barriers
    ring        One step for each 64 of K, counted across tiles. In a cluster a stage holds data
                from both CTAs, so it is free once the consumers of both have read it.
    turns       Ping-pong only: orders the two warpgroups' K loops.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute

from cute_kernels.device import barriers, gmem, ptx
from cute_kernels.device.barriers import WARPGROUP, Ring, Turns
from cute_kernels.device.integers import Index, minimum, quotient
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import TmaOperand
from cute_kernels.gemm.blocks.store import RowStore, TmaStore
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.gemm.problem import Problem, fake_arguments, operands


@dataclass(frozen=True)
class Arguments:
    a: TmaOperand
    b: TmaOperand
    store: Any
    problem: Problem


@dataclass(frozen=True)
class Buffers:
    a: Tile
    b: Tile
    out: Tile | None
    ring: Ring


class Gemm:
    def __init__(self, config: GemmKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.config)

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        sm_count: Int32,
        extras: Any,
        stream: CUstream,
    ) -> None:
        tile, problem = self.tile, Problem.of(self.config, a, out, extras)
        left, right = operands(self.config, a, b)
        args = Arguments(
            a=TmaOperand.of(*left, ctas=tile.stacking[1]),
            b=TmaOperand.of(*right, ctas=tile.stacking[0], span=min(2 * right[2], 128)),
            store=self.store(problem),
            problem=problem,
        )
        clusters = minimum(problem.count, quotient(sm_count, tile.cluster))
        self.kernel.set_name_prefix(self.config.name)
        self.kernel(args).launch(
            grid=(clusters * tile.cluster, 1, 1),
            block=(32 * tile.warps + WARPGROUP, 1, 1),
            cluster=(tile.cluster, 1, 1) if tile.cluster > 1 else None,
            smem=tile.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    def store(self, problem: Problem) -> Any:
        config, matrices = self.config, problem.out.matrices
        if config.out_layout == "strided" or not self.tile.store_slots:
            return problem.out
        if config.out_layout == "rows":
            return RowStore(matrices)
        span = 64 if config.tile_cols * gmem.itemsize(matrices) % 128 else 128
        return TmaStore.of(problem.out, self.tile.store_slots * 128 // span, span)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, warp, smem = self.tile, ptx.warp(), SharedMemory(self.tile.smem_bytes)
        readers = tile.warps // 2 if tile.ping_pong else tile.warps
        buffers = Buffers(
            a=args.a.allocate(smem, tile.stages),
            b=replace(args.b, lines=args.b.lines * self.config.b_pieces).allocate(
                smem, tile.stages
            ),
            out=args.store.allocate(smem, tile.warps, warp),
            ring=Ring.allocate(smem, tile.stages, readers, tile.cluster),
        )
        if warp == tile.warps:
            args.a.map.prefetch()
            args.b.map.prefetch()
            buffers.ring.initialize()
        barriers.publish_barriers(tile.cluster)
        barriers.follow_previous_kernel()

        producer_registers, consumer_registers = barriers.register_budget(2)
        if warp < tile.warps:
            if const_expr(tile.warps > 4):
                cute.arch.setmaxregister_increase(consumer_registers)
            self.consume(args, buffers, warp)
        else:
            if const_expr(tile.warps > 4):
                cute.arch.setmaxregister_decrease(producer_registers)
            if warp == tile.warps:
                self.produce(args, buffers)

    def place(self) -> tuple[Index, Index]:
        """This cluster's number, and how many there are."""
        ctas = self.tile.cluster
        return quotient(cute.arch.block_idx()[0], ctas), quotient(cute.arch.grid_dim()[0], ctas)

    @cute.jit
    def produce(self, args: Arguments, buffers: Buffers) -> None:
        problem, (cluster, clusters) = args.problem, self.place()
        step = Int32(0)
        for index in cutlass.range(cluster, problem.count, clusters, unroll=1):
            part = problem.part(index)
            origin = problem.origin(part)
            for i in cutlass.range(part.steps, unroll=1):
                self.load(args, buffers, step + i, origin, part.first_step + i)
            step += part.steps
        if const_expr(self.tile.cluster > 1):
            buffers.ring.drain(step)

    def load(
        self,
        args: Arguments,
        buffers: Buffers,
        step: Index,
        origin: tuple[Index, ...],
        along: Index,
    ) -> None:
        stage = buffers.ring.stage(step)
        full = buffers.ring.acquire(step, buffers.a.nbytes + buffers.b.nbytes)
        args.a.load(buffers.a.stage(stage), args.problem.a_origin(origin, along), full)
        for i, start in enumerate(args.problem.b_origins(origin, along)):
            args.b.load(buffers.b.stage(stage).rows(i * args.b.lines, args.b.lines), start, full)

    @cute.jit
    def consume(self, args: Arguments, buffers: Buffers, warp: Int32) -> None:
        tile, ring, problem = self.tile, buffers.ring, args.problem
        a = buffers.a if self.config.row_major[0] else buffers.a.T
        b = buffers.b if self.config.row_major[1] else buffers.b.T
        mma = Wgmma(gmem.DTYPES[self.config.dtype], (tile.m, tile.n), tile.grid, warp)
        acc = mma.accumulator()
        turns = Turns(warp >> 2, 2) if tile.ping_pong else Turns(0, 1)
        turns.start()

        # Ping-pong tiles are never split, so the other warpgroup's have as many steps.
        cluster, clusters = self.place()
        first = turns.group * problem.part(cluster).steps
        start, stride = cluster + turns.group * clusters, turns.groups * clusters
        for index in cutlass.range(start, problem.count, stride, unroll=1):
            part = problem.part(index)
            problem.begin(part, acc.share, warp)
            turns.wait()
            for step in cutlass.range(first, first + part.steps, unroll=1):
                ring.wait(step)
                stage = ring.stage(step)
                mma.issue(acc, a.stage(stage), b.stage(stage), add=step > first)
                # One product stays in flight, so that the tensor cores never run dry.
                mma.wait(pending=1)
                ring.release(step - 1, when=step > first)
            turns.pass_on()
            mma.wait(acc)
            ring.release(first + part.steps - 1)
            problem.finish(acc, part, warp, args.store, buffers.out)
            first += turns.groups * part.steps
        args.store.finish()
