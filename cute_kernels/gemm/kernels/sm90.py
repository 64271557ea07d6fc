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

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, Int64, const_expr, cute

from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Divisor, Flag, Index, ceil_div, minimum, quotient, select
from cute_kernels.device.launch import launch
from cute_kernels.device.pipeline import (
    WARPGROUP,
    Cursor,
    PingPong,
    Pipeline,
    order_after_reads,
    publish_barriers,
    register_budget,
)
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.store import ColumnStore, DirectStore, RowStore, TmaStore
from cute_kernels.gemm.kernels import mainloop
from cute_kernels.gemm.kernels.common import (
    Params,
    Seat,
    as_matrices,
    fake_arguments,
    in_order,
    operand,
)
from cute_kernels.gemm.kernels.config import TF32, GemmKernel, LaunchShape
from cute_kernels.gemm.kernels.load import Int4Operand, Loader, RowGather, Sharers
from cute_kernels.gemm.kernels.mainloop import Stages, make_mma
from cute_kernels.gemm.kernels.scheduler import Units
from cute_kernels.gemm.kernels.split_k import Part
from cute_kernels.gemm.kernels.store_sm90 import LateStore
from cute_kernels.gemm.kernels.work_queue import FixedOrder, Place, WorkQueue

LARGE_OUTPUT = 64 << 20  # bytes: more than L2 could keep for the next kernel


@dataclass(frozen=True)
class Arguments:
    a: Any  # one of `load`'s
    b: Loader
    store: Any
    params: Params
    launch_shape: LaunchShape
    units: Units
    counter: Int64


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
            cta.consume(warp)
        else:
            if const_expr(warps > 4):
                cute.arch.setmaxregister_decrease(producer_registers)
            if const_expr(self.config.gathers):
                if (warp - warps) & 1 == 0:
                    cta.gather_rows((warp - warps) >> 1)
            for side in cutlass.range_constexpr(int(self.config.gathers), 2):
                if warp == warps + side:
                    cta.produce(side)
                if const_expr(side in cta.stages.sides_with_scales):
                    if warp == warps + 2 + side:
                        cta.gather_scales(side)
            if const_expr(self.config.claims and 1 not in cta.stages.sides_with_scales):
                if (warp == warps + 3) & cta.is_first:
                    cta.open_queue().claim_all(equal_parts=not self.config.groups)

    def register_budget(self) -> tuple[int, int]:
        tile = self.tile
        if tile.warps <= 8 and not tile.ping_pong:
            return 40, 232  # the accumulators leave the producers more
        return register_budget(tile.warps // 4)


@dataclass(frozen=True)
class Cta:
    """What a CTA's warps share, and each one's whole life."""

    args: Arguments
    stages: Stages
    out: SmemTile | None
    pipeline: Pipeline
    queue: Any  # a WorkQueue or a FixedOrder
    seat: Seat
    cluster: Index

    @staticmethod
    def of(args: Arguments, smem: SharedMemory, warp: Int32) -> "Cta":
        config, launch_shape = args.params.config, args.launch_shape
        rank = cute.arch.block_idx_in_cluster()
        tile, ctas = config.tile, launch_shape.down * launch_shape.across
        readers = tile.warps // 2 if tile.ping_pong else tile.warps
        row = rank & (launch_shape.down - 1)
        col = rank >> (launch_shape.down >> 1)  # `down` is 1, 2 or 4
        stages = Stages.allocate(smem, args.params, args.a, args.b)
        gatherers = len(stages.sides_with_scales) + RowGather.warps * config.gathers
        loaders = 2 - config.gathers
        out = args.store.allocate(smem, tile.warps, warp)
        pipeline = Pipeline.allocate(
            smem, tile.stages, readers, ctas, writers=loaders + 32 * gatherers
        )
        queue: Any = FixedOrder(args.units.clusters.value)
        if config.claims:
            takers = tile.warps + loaders + gatherers
            queue = WorkQueue.allocate(smem, args.units, args.counter, takers, ctas)
        return Cta(
            args,
            stages,
            out,
            pipeline,
            queue,
            Seat(row, col, rank * tile.warps + warp, ctas * tile.warps),
            cute.arch.cluster_idx()[0],
        )

    @property
    def params(self) -> Params:
        return self.args.params

    @property
    def config(self) -> GemmKernel:
        return self.params.config

    @property
    def is_first(self) -> Flag:
        """In its cluster."""
        return (self.seat.row | self.seat.col) == 0

    @property
    def sharers(self) -> tuple[Sharers, Sharers]:
        """Of `a` and of `b`."""
        launch_shape, seat = self.args.launch_shape, self.seat
        in_column = (Int32(1) << launch_shape.down) - 1
        in_row = select(launch_shape.down > 1, 0b0101, (Int32(1) << launch_shape.across) - 1)
        return (
            Sharers(launch_shape.across, seat.col, in_row << seat.row),
            Sharers(launch_shape.down, seat.row, in_column << seat.col * launch_shape.down),
        )

    def open_queue(self) -> Any:
        if self.config.groups:  # their offsets may come from the kernel before
            cute.arch.griddepcontrol_wait()
        return self.queue.of(self.params.count)

    def _aim(self, side: int, part: Part) -> Any:
        a, *b = self.params.starts(self.params.origin(part, self.seat), 0)
        return (self.args.b if side else self.args.a).aim(b if side else [a], self.sharers[side])

    @cute.jit
    def _start(self, side: int, aim: Any, part: Part) -> None:
        """While the kernel before ends, memory is idle. L2 stays right whatever that one writes.

        The clusters that read the same rows of `a`, or columns of `b`, take the steps in turn.
        """
        scheduler, launch_shape = self.params.scheduler, self.args.launch_shape
        own = quotient(scheduler.origin(part.tile)[1 - side], scheduler.tile[1 - side])
        readers = (scheduler.tile_cols, scheduler.tile_rows)[side]
        end = minimum(part.steps, readers * (launch_shape.a_ahead, launch_shape.b_ahead)[side])
        with cute.arch.elect_one():
            for i in cutlass.range(own, end, readers, unroll=1):
                aim.load_to_l2((part.first_step + i) * self.config.depths[side])
        cute.arch.griddepcontrol_wait()

    @cute.jit
    def produce(self, side: int) -> None:
        params, sharers, step = self.params, self.sharers[side], Int32(0)
        backwards = Boolean(False)
        queue, index, round = self.open_queue(), self.cluster, Int32(0)
        while index < queue.count:
            part = params.part(index)
            aim = self._aim(side, part)
            if const_expr(not self.config.groups):
                if round == 0:
                    self._start(side, aim, part)
            with cute.arch.elect_one():
                if sharers.ctas > 1:
                    self._load(side, aim, part, step, backwards, sharers.ranks)
                else:
                    self._load(side, aim, part, step, backwards, None)
            step += part.steps
            index, round = queue.after(Place(index, round))
            if const_expr(self.config.turns_back):
                backwards = queue.is_odd(Place(index, round))
        # Any sooner, the next kernel's `_start` would only take bandwidth from this one.
        cute.arch.griddepcontrol_launch_dependents()
        if const_expr(side == self.config.gathers):
            self.pipeline.drain(step)

    @cute.jit
    def _load(
        self, side: int, aim: Any, part: Part, first: Index, backwards: Flag, ranks: Index | None
    ) -> None:
        pipeline, buffers = self.pipeline, (self.stages.a, self.stages.b)[side]
        depth = self.config.depths[side]
        cursor, stride = pipeline.at(first), select(backwards, -depth, depth)
        k = (part.first_step + select(backwards, part.steps - 1, 0)) * depth
        for _ in cutlass.range(part.steps, unroll=1):
            pipeline.reserve(cursor)
            if const_expr(side == 0 and self.config.is_from_registers):
                order_after_reads()
            full = pipeline.expect(cursor, aim.nbytes, elected=True)
            aim.load(buffers.stage(cursor.stage).address, k, full, ranks)
            cursor, k = pipeline.after(cursor), k + stride

    @cute.jit
    def gather_rows(self, warp: Index) -> None:
        params, pipeline, depth = self.params, self.pipeline, self.config.tile.k
        cursor = pipeline.at(Int32(0))
        queue, index, round = self.open_queue(), self.cluster, Int32(0)
        while index < queue.count:
            part = params.part(index)
            rows = self.args.a.aim(params.origin(part, self.seat)[0], warp)
            for k in cutlass.range(0, part.steps * depth, depth, unroll=1):
                pipeline.reserve(cursor)
                self.args.a.copy(self.stages.a.stage(cursor.stage), warp, rows, k)
                pipeline.arrive_after_copies(cursor)
                cursor = pipeline.after(cursor)
            index, round = queue.after(Place(index, round))
        cute.arch.griddepcontrol_launch_dependents()
        ptx.asm("cp.async.wait_all;")

    @cute.jit
    def gather_scales(self, side: int) -> None:
        params, pipeline = self.params, self.pipeline
        cursor = pipeline.at(Int32(0))
        queue, index, round = self.open_queue(), self.cluster, Int32(0)
        cute.arch.griddepcontrol_wait()
        while index < queue.count:
            part = params.part(index)
            origin = params.origin(part, self.seat)
            for i in cutlass.range(part.steps, unroll=1):
                pipeline.reserve(cursor)
                start = params.starts(origin, part.first_step + i)[side]
                self.stages.gather_scales(side, cursor.stage, start, ptx.lane(), 32)
                pipeline.arrive_after_copies(cursor)
                cursor = pipeline.after(cursor)
            index, round = queue.after(Place(index, round), claims=side == 1 and self.is_first)
        ptx.asm("cp.async.wait_all;")

    @cute.jit
    def consume(self, warp: Int32) -> None:
        config, params = self.config, self.params
        mma, direct = make_mma(Wgmma, config, warp), config.method == "direct"
        acc = mma.accumulator(config.method == "promoted")
        ping_pong = PingPong(warp >> 2, 2) if config.tile.ping_pong else PingPong(0, 1)
        ping_pong.start()
        late = (
            LateStore.of(self.args.store, acc.warp_tile) if const_expr(config.stores_late) else None
        )
        queue, index, round, first = self.open_queue(), self.cluster, Int32(0), Int32(0)
        cute.arch.griddepcontrol_wait()

        working = queue.count - params.leftover
        looks_ahead = config.tile.ping_pong or config.stores_late  # before the store
        if const_expr(config.tile.ping_pong):
            if ping_pong.group == 1:
                first = self._steps_of(index, working)
                index, round = queue.after(Place(index, round))
        while index < queue.count:
            part = params.part(index)
            params.begin(part, acc.warp_tile, self.seat)
            # Were the last tile's results still alive, ptxas would serialise the products.
            if const_expr(any((params.split, params.groups, params.epilogue, not direct))):
                acc.clear()
            origin = (Int32(0),) * cute.rank(params.out.matrices)
            ping_pong.wait()
            if const_expr(config.method == "promoted"):
                self._add_promoted(mma, acc, part, first)
            elif const_expr(not direct):
                self._add_runs(mainloop.from_registers(config, mma, acc), part, first)
            elif self._is_idle(part):
                self._pass_over(part, first)
                ping_pong.pass_on()
            else:
                for i in cutlass.range_constexpr(len(config.widths)):
                    narrowed = mma.narrowed(config.widths[i])
                    if (part.steps > 0) & (params.width_of(part.tile) == narrowed.cols):
                        origin = self._multiply(narrowed, acc, part, first, ping_pong, late)
            if const_expr(not direct or bool(config.groups)):
                origin = params.origin_here(part, self.seat)
            if const_expr(looks_ahead):
                index, round = queue.after(Place(index, round))
            params.finish(acc, part, self.seat, origin, self._store(late, index), self.out)
            first += part.steps
            if const_expr(config.tile.ping_pong):  # the other warpgroup's tile
                first += self._steps_of(index, working)
            if const_expr(late is None):
                index, round = queue.after(Place(index, round))
        self.args.store.finish()

    def _steps_of(self, index: Index, working: Index) -> Index:
        """In ping-pong the first `working` tiles have as many steps, and the others none."""
        return select(index < working, ceil_div(self.params.depth, self.config.tile.k), 0)

    def _store(self, late: LateStore | None, following: Index) -> Any:
        """For the part before the `following` one."""
        if late is None:
            return self.args.store
        late.clear()
        is_widest = self.params.width_of(following) == self.config.tile.n
        follows = is_widest & (following < self.params.count)
        return late.before(select(follows, self.params.part(following).steps, 0))

    @cute.jit
    def _multiply(
        self,
        mma: Wgmma,
        acc: Accumulator,
        part: Part,
        first: Index,
        ping_pong: PingPong,
        late: Any,
    ) -> tuple[Index, ...]:
        """Returns the tile's origin, which it works out while the last product runs."""
        pipeline, used = self.pipeline, acc.piece(0, mma.rows, 0, mma.cols)
        previous = cursor = pipeline.at(first)
        for i in cutlass.range(part.steps, unroll=1):
            stage = self._wait(cursor, part, i)
            mma.issue(used, stage.a, stage.b, add=i > 0)
            # One product stays in flight, so that the tensor cores never run dry.
            mma.wait(pending=1)
            pipeline.release(previous, when=i > 0)
            if const_expr(late is not None and mma.cols == self.config.tile.n):
                late.send(i, self.out)
            previous, cursor = cursor, pipeline.after(cursor)
        ping_pong.pass_on()
        origin = self.params.origin_here(part, self.seat)
        ptx.end_block()
        mma.wait(used)
        pipeline.release(previous)
        return origin

    @cute.jit
    def _add_promoted(self, mma: Wgmma, acc: Accumulator, part: Part, first: Index) -> None:
        cursor = self.pipeline.at(first)
        for i in cutlass.range(part.steps, unroll=1):
            mainloop.add_promoted(mma, acc, self._wait(cursor, part, i))
            self.pipeline.release(cursor)
            cursor = self.pipeline.after(cursor)

    @cute.jit
    def _add_runs(self, method: Any, part: Part, first: Index) -> None:
        if const_expr(method.run is None):
            self._add_run(method, part, first, 0, part.steps)
        else:
            for start in cutlass.range(0, part.steps, method.run, unroll=1):
                self._add_run(method, part, first, start, minimum(start + method.run, part.steps))

    @cute.jit
    def _add_run(self, method: Any, part: Part, first: Index, start: Index, end: Index) -> None:
        """Of what this reads with ordinary loads, TMA writes only `a`; see `_load`."""
        pipeline = self.pipeline
        # If a path could reach the wait without the loop, ptxas would read the sums before it.
        if start < end:
            previous = cursor = pipeline.at(first + start)
            method.begin()
            for i in cutlass.range(start, end, unroll=1):
                stage = self._wait(cursor, part, i)
                method.take(stage, 0)
                pipeline.release(previous, when=i > start)
                method.take(stage, 1)
                previous, cursor = cursor, pipeline.after(cursor)
            method.end(start > 0, end < part.steps)
            pipeline.release(previous)

    def _is_idle(self, part: Any) -> Flag:
        """Whether a tile has no steps, or its group ends above this CTA.

        Idling a single warpgroup would let CTAs drift apart, and they would miss each other in L2.
        """
        if self.config.groups != "rows":
            return False
        return (part.steps == 0) | (self.params.origin(part, self.seat)[0] >= part.end)

    @cute.jit
    def _pass_over(self, part: Part, first: Index) -> None:
        for step in cutlass.range(first, first + part.steps, unroll=1):
            self.pipeline.wait(step)
            self.pipeline.release(step)

    def _wait(self, cursor: Cursor, part: Part, step: Index) -> mainloop.Stage:
        self.pipeline.wait(cursor)
        if self.config.gathers:  # `wgmma` reads by another proxy than `cp.async` writes
            cute.arch.fence_view_async_shared()
        self.stages.keep_to_group(cursor.stage, part, step)
        return self.stages[cursor.stage]
