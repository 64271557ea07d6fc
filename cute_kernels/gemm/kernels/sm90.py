"""GEMM on Hopper. One CTA stays on each SM and works through the tiles that it claims.

Warps
    consumers   Up to four warpgroups multiply and store. Either each has a part of a tile's rows
                (cooperative), or two have their own tiles and one stores while the other multiplies
                (ping-pong).
    producers   Two warps of the last warpgroup load `a` and `b` with TMA, and run ahead into the
                next tile while the consumers store. A lone warp takes some six clocks for each
                instruction, so one for both would hold up small tiles. The other two gather the
                scales that vary along K, and the last one fills the work queue. Where an index
                picks the rows of `a`, the first and the third gather those.

Barriers
    pipeline    One step for each stage of K, counted across tiles. In a cluster a stage holds data
                from several CTAs, so it is free once the consumers of all have read it.
    queue       One step for each unit of tiles that the cluster claims.
    ping_pong   Ping-pong only: orders the two warpgroups' K loops.

A CTA starts while the kernel before it ends. Each warp waits for that before it touches memory.
"""

from dataclasses import replace
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int64, const_expr, cute

from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Divisor, minimum, quotient
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import WARPGROUP, publish_barriers, register_budget
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.store import ColumnStore, DirectStore, RowStore, TmaStore
from cute_kernels.gemm.kernels.common import Params, as_matrices, fake_arguments, in_order, operand
from cute_kernels.gemm.kernels.config import TF32, GemmKernel, LaunchShape
from cute_kernels.gemm.kernels.consumer import Consumer
from cute_kernels.gemm.kernels.cta import Arguments, Cta
from cute_kernels.gemm.kernels.load import Int4Operand, Loader, RowGather
from cute_kernels.gemm.kernels.producer import Producer
from cute_kernels.gemm.kernels.scheduler import Units

LARGE_OUTPUT = 64 << 20  # bytes: more than L2 could keep for the next kernel


class Gemm:
    def __init__(self, config: GemmKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.config)

    @cute.jit
    def __call__(
        self,
        launch_shape: tuple,
        counter: Int64,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        aux: Any,
        stream: CUstream,
    ) -> None:
        args = self.describe(a, b, out, LaunchShape(*launch_shape), counter, aux)
        ctas = args.launch_shape.down * args.launch_shape.across
        args.params.launch_ahead(stream)
        launch(
            self.kernel,
            (args,),
            self.config.name,
            ctas=args.units.clusters.value * ctas,
            threads=32 * self.tile.warps + WARPGROUP,
            stream=stream,
            cluster=(ctas, 1, 1),
            smem=self.config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
        )

    def describe(
        self, a: Any, b: Any, out: cute.Tensor, launch_shape: LaunchShape, counter: Int64, aux: Any
    ) -> Arguments:
        config, (left, right) = self.config, in_order(a, b, not self.config.swapped)
        params = Params.of(config, a, out, launch_shape, aux)
        clusters = Divisor.of(minimum(params.most, launch_shape.clusters))
        tma.bind_context()
        params = replace(params, kept=tuple(self.store(x, out) for x in params.kept))
        return Arguments(
            a=self.gather(left, aux)
            if config.gathers
            else self.loader(0, left, params, launch_shape),
            b=self.loader(1, right, params, launch_shape),
            store=self.store(params.out, out),
            params=params,
            launch_shape=launch_shape,
            units=Units(clusters, launch_shape.log_rounds),
            counter=counter,
        )

    def loader(
        self, side: int, tensor: cute.Tensor, params: Params, launch_shape: LaunchShape
    ) -> Any:
        config, scheduler = self.config, params.scheduler
        if config.dtypes[side] == "int4":
            return Int4Operand.of(config, tensor, params.out.matrices.shape[0])
        used = (self.tile.m, quotient(launch_shape.width, config.b_pieces))[side]
        k_major = (config.a_k_major, config.b_k_major)[side]
        sharers = (launch_shape.across, launch_shape.down)[side]
        readers = (scheduler.tile_cols, scheduler.tile_rows)[side]
        # All tiles that need some of it run at the same time. A batch may be a broadcast one.
        one_pass = (params.most <= launch_shape.clusters) | ((readers == 1) & (not config.batched))
        if config.groups == "rows" and side:  # few groups then have a second tile
            rows, _, groups, _ = params.out.matrices.shape
            one_pass |= quotient(rows, groups) <= self.tile.m // 4
        kind = gmem.DTYPES[TF32] if config.dtypes[side] == TF32 else None
        return Loader.of(*operand(config, side, tensor), k_major, used, sharers, one_pass, kind)

    def gather(self, a: cute.Tensor, aux: Any) -> RowGather:
        matrices, shape = operand(self.config, 0, a)
        return RowGather(matrices, aux[self.config.aux.index("rows")], shape)

    def store(self, direct: DirectStore, out: cute.Tensor) -> Any:
        config, matrices, slots = self.config, direct.matrices, self.tile.store_slots
        if config.out_layout == "strided" or not slots:
            return direct
        if config.out_layout == "rows":
            return RowStore(direct)
        if config.out_layout == "columns":
            return ColumnStore.of(as_matrices(out, config.swapped), int(4 * min(slots, 1)))
        span = 64 if (self.tile.n >> config.epilogue.gated) * gmem.itemsize(matrices) % 128 else 128
        store = TmaStore.of(direct, int(slots) * 128 // span, span)
        policy = tma.l2_policy(once=gmem.nbytes(matrices) >= LARGE_OUTPUT)
        return replace(store, policy=policy, adds=config.epilogue.adds)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        warps, warp = self.tile.warps, ptx.warp()
        cta = Cta.of(args, SharedMemory(self.config.smem_bytes), warp)
        if warp == warps:
            args.a.prefetch()
            args.b.prefetch()
            cta.pipeline.initialize()
            cta.queue.initialize()
        publish_barriers(cluster=True)

        producer_registers, consumer_registers = self.register_budget()
        if warp < warps:
            if const_expr(warps > 4):
                cute.arch.setmaxregister_increase(consumer_registers)
            Consumer(**vars(cta)).consume(warp)
        else:
            if const_expr(warps > 4):
                cute.arch.setmaxregister_decrease(producer_registers)
            Producer(**vars(cta)).run(warp - warps)

    def register_budget(self) -> tuple[int, int]:
        tile = self.tile
        if tile.warps <= 8 and not tile.ping_pong:
            return 40, 232  # the accumulators leave the producers more
        return register_budget(tile.warps // 4)
