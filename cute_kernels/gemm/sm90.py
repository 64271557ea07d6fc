"""GEMM on Hopper. One CTA stays on each SM and works through its share of the output's tiles.

Warps
    consumers   One or two warpgroups multiply and store. Either each has half of a tile's rows
                (cooperative), or each has its own tile and one stores while the other multiplies
                (ping-pong).
    producer    One warp of the last warpgroup loads `a` and `b` with TMA. It runs ahead into the
                next tile while the consumers store.

Barriers
    ring        One step for each 64 of K, counted across tiles. In a cluster a stage holds parts of
                `b` from every CTA, so it is free once the consumers of all of them have read it.
    turns       Ping-pong only: orders the two warpgroups' K loops.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute

from cute_kernels.device import barriers, gmem, ptx
from cute_kernels.device.barriers import WARPGROUP, Ring, Turns
from cute_kernels.device.integers import Index, ceil_div, minimum, quotient
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import TmaOperand
from cute_kernels.gemm.blocks.store import DirectStore, TmaStore
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.gemm.problem import TileOrder, as_matrices, fake_arguments, in_memory_order


@dataclass(frozen=True)
class Arguments:
    a: TmaOperand
    b: TmaOperand
    out: TmaStore
    order: TileOrder
    k_steps: Int32


@dataclass(frozen=True)
class Buffers:
    a: Tile
    b: Tile
    out: Tile
    ring: Ring


class Gemm:
    def __init__(self, config: GemmKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.config)

    @cute.jit
    def __call__(
        self, a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, sm_count: Int32, stream: CUstream
    ) -> None:
        tile, (a_rows, b_rows) = self.tile, self.config.row_major
        a_box, b_box = (
            in_memory_order(tile.m, tile.k, a_rows),
            in_memory_order(tile.k, tile.n, b_rows),
        )
        result = as_matrices(out, True)
        args = Arguments(
            a=TmaOperand.of(as_matrices(a, a_rows), *a_box),
            b=TmaOperand.of(as_matrices(b, b_rows), *b_box, tile.cluster),
            out=TmaStore.of(DirectStore(result), tile.store_slots),
            order=TileOrder.of(result.shape, a.shape[-1], (tile.m * tile.cluster, tile.n)),
            k_steps=ceil_div(a.shape[-1], tile.k),
        )
        clusters = minimum(args.order.count, quotient(sm_count, tile.cluster))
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

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        tile, warp = self.tile, ptx.warp()
        smem = SharedMemory(tile.smem_bytes)
        readers = tile.warps // 2 if tile.ping_pong else tile.warps
        buffers = Buffers(
            a=args.a.allocate(smem, tile.stages),
            b=args.b.allocate(smem, tile.stages),
            out=args.out.allocate(smem, tile.warps, warp),
            ring=Ring.allocate(smem, tile.stages, readers, tile.cluster),
        )
        if warp == tile.warps:
            args.a.map.prefetch()
            args.b.map.prefetch()
            args.out.map.prefetch()
            buffers.ring.initialize()
        barriers.publish_barriers(tile.cluster)
        barriers.follow_previous_kernel()

        if warp < tile.warps:
            cute.arch.setmaxregister_increase(232)
            self.consume(args, buffers, warp)
        else:
            cute.arch.setmaxregister_decrease(40)
            if warp == tile.warps:
                self.produce(args, buffers)

    def place(self) -> tuple[Index, Index]:
        """This cluster's number, and how many there are."""
        ctas = self.tile.cluster
        return quotient(cute.arch.block_idx()[0], ctas), quotient(cute.arch.grid_dim()[0], ctas)

    def origin(self, args: Arguments, index: Index) -> tuple[Index, ...]:
        """This CTA's part of the cluster's tile. It may lie wholly below the matrix."""
        row, *rest = args.order.origin(index)
        if self.tile.cluster > 1:
            row += cute.arch.block_idx_in_cluster() * self.tile.m
        return row, *rest

    @cute.jit
    def produce(self, args: Arguments, buffers: Buffers) -> None:
        ring, (a_rows, b_rows) = buffers.ring, self.config.row_major
        cluster, clusters = self.place()
        step = Int32(0)
        for index in range(cluster, args.order.count, clusters):
            origin = self.origin(args, index)
            row, col, batch = origin[0], origin[1], origin[2:]
            for k in cutlass.range(0, args.k_steps * self.tile.k, self.tile.k, unroll=1):
                full = ring.acquire(step, buffers.a.nbytes + buffers.b.nbytes)
                a, b = buffers.a.stage(ring.stage(step)), buffers.b.stage(ring.stage(step))
                args.a.load(a, (*in_memory_order(row, k, a_rows), *batch), full)
                args.b.load(b, (*in_memory_order(k, col, b_rows), *batch), full)
                step += 1
        if const_expr(self.tile.cluster > 1):
            ring.drain(step)

    @cute.jit
    def consume(self, args: Arguments, buffers: Buffers, warp: Int32) -> None:
        tile, ring = self.tile, buffers.ring
        a = buffers.a if self.config.row_major[0] else buffers.a.T
        b = buffers.b if self.config.row_major[1] else buffers.b.T
        mma = Wgmma(gmem.DTYPES[self.config.dtype], (tile.m, tile.n), tile.grid, warp)
        acc = mma.accumulator()
        turns = Turns(warp >> 2, 2) if tile.ping_pong else Turns(0, 1)
        turns.start()

        cluster, clusters = self.place()
        first = turns.group * args.k_steps
        for index in range(
            cluster + turns.group * clusters, args.order.count, turns.groups * clusters
        ):
            turns.wait()
            for step in cutlass.range(first, first + args.k_steps, unroll=1):
                ring.wait(step)
                stage = ring.stage(step)
                mma.issue(acc, a.stage(stage), b.stage(stage), add=step > first)
                # One product stays in flight, so that the tensor cores never run dry.
                mma.wait(pending=1)
                ring.release(step - 1, when=step > first)
            turns.pass_on()
            origin = self.origin(args, index)
            mma.wait(acc)
            ring.release(first + args.k_steps - 1)
            args.out.write(acc, origin, buffers.out)
            first += turns.groups * args.k_steps
        args.out.finish()
