"""GEMM on Hopper. One CTA stays on each SM and works through its share of the output's tiles.

Warps
    consumers   Up to four warpgroups multiply and store. Either each has a part of a tile's rows
                (cooperative), or two have their own tiles and one stores while the other multiplies
                (ping-pong).
    producers   Two warps of the last warpgroup load `a` and `b` with TMA, and run ahead into the
                next tile while the consumers store. A lone warp takes some six clocks for each
                instruction, so one for both would hold up small tiles. The other two gather the
                scales that vary along K.

Barriers
    ring        One step for each stage of K, counted across tiles. In a cluster a stage holds data
                from several CTAs, so it is free once the consumers of all have read it.
    turns       Ping-pong only: orders the two warpgroups' K loops.

A CTA starts while the kernel before it ends. Each warp waits for that before it touches memory.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, const_expr, cute

from cute_kernels.device import barriers, gmem, ptx, tma
from cute_kernels.device.barriers import WARPGROUP, Cursor, Ring, Turns
from cute_kernels.device.integers import Flag, Index, ceil_div, minimum, quotient, select
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.gemm import products
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.store import ColumnStore, RowStore, TmaStore
from cute_kernels.gemm.config import Cut, GemmKernel
from cute_kernels.gemm.int4_operand import Int4Operand
from cute_kernels.gemm.late_store import LateStore
from cute_kernels.gemm.loader_sm90 import Loader, Sharers
from cute_kernels.gemm.problem import Problem, Seat, as_matrices, fake_arguments, in_order, operand
from cute_kernels.gemm.split import Part
from cute_kernels.gemm.stages import Stages, make_mma

LARGE_OUTPUT = 64 << 20  # bytes: more than L2 could keep for the next kernel


@dataclass(frozen=True)
class Arguments:
    a: Any  # a Loader or an Int4Operand
    b: Loader
    store: Any
    problem: Problem
    cut: Cut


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
        cut: tuple,
        extras: Any,
        stream: CUstream,
    ) -> None:
        args = self.describe(a, b, out, Cut(*cut), extras)
        ctas = args.cut.down * args.cut.across
        self.kernel.set_name_prefix(self.config.name)
        self.kernel(args).launch(
            grid=(args.cut.clusters * ctas, 1, 1),
            block=(32 * self.tile.warps + WARPGROUP, 1, 1),
            cluster=(ctas, 1, 1),
            smem=self.config.smem_bytes,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    def describe(self, a: Any, b: Any, out: cute.Tensor, cut: Cut, extras: Any) -> Arguments:
        config, (left, right) = self.config, in_order(a, b, not self.config.swapped)
        problem = Problem.of(config, a, out, cut, extras)
        tma.bind_context()
        return Arguments(
            a=self.loader(0, left, problem, cut),
            b=self.loader(1, right, problem, cut),
            store=self.store(problem, out),
            problem=problem,
            cut=cut._replace(clusters=minimum(problem.most, cut.clusters)),
        )

    def loader(self, side: int, tensor: cute.Tensor, problem: Problem, cut: Cut) -> Any:
        config, order = self.config, problem.order
        if config.dtypes[side] == "int4":
            return Int4Operand.of(config, tensor)
        k_major, used, sharers, readers = (
            (config.a_k_major, self.tile.m, cut.across, order.tile_cols),
            (config.b_k_major, quotient(cut.width, config.b_pieces), cut.down, order.tile_rows),
        )[side]
        # All tiles that need some of it run at the same time. A batch may be a broadcast one.
        one_pass = (problem.most <= cut.clusters) | ((readers == 1) & (not config.batched))
        return Loader.of(*operand(config, side, tensor), k_major, used, sharers, one_pass)

    def store(self, problem: Problem, out: cute.Tensor) -> Any:
        config, matrices = self.config, problem.out.matrices
        if config.out_layout == "strided" or not self.tile.store_slots:
            return problem.out
        if config.out_layout == "rows":
            return RowStore(problem.out)
        if config.out_layout == "columns":
            return ColumnStore.of(as_matrices(out, config.swapped))
        span = 64 if (self.tile.n >> config.epilogue.gated) * gmem.itemsize(matrices) % 128 else 128
        store = TmaStore.of(problem.out, self.tile.store_slots * 128 // span, span)
        return replace(store, policy=tma.l2_policy(once=gmem.nbytes(matrices) >= LARGE_OUTPUT))

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        warps, warp = self.tile.warps, ptx.warp()
        cta = Cta.of(args, SharedMemory(self.config.smem_bytes), warp)
        if warp == warps:
            args.a.prefetch()
            args.b.prefetch()
            cta.ring.initialize()
        barriers.publish_barriers(cluster=True)

        producer_registers, consumer_registers = self.register_budget()
        if warp < warps:
            if const_expr(warps > 4):
                cute.arch.setmaxregister_increase(consumer_registers)
            cta.consume(warp)
        else:
            if const_expr(warps > 4):
                cute.arch.setmaxregister_decrease(producer_registers)
            for side in cutlass.range_constexpr(2):
                if warp == warps + side:
                    cta.produce(side)
                if const_expr(side in cta.stages.sides_with_factors):
                    if warp == warps + 2 + side:
                        cta.gather_factors(side)

    def register_budget(self) -> tuple[int, int]:
        tile = self.tile
        if tile.warps <= 8 and not tile.ping_pong:
            return 40, 232  # the accumulators leave the producers more
        return barriers.register_budget(tile.warps // 4)


@dataclass(frozen=True)
class Cta:
    """What a CTA's warps share, and each one's whole life."""

    args: Arguments
    stages: Stages
    out: Tile | None
    ring: Ring
    seat: Seat
    cluster: Index

    @staticmethod
    def of(args: Arguments, smem: SharedMemory, warp: Int32) -> "Cta":
        config, cut, rank = args.problem.config, args.cut, cute.arch.block_idx_in_cluster()
        tile, ctas = config.tile, cut.down * cut.across
        readers = tile.warps // 2 if tile.ping_pong else tile.warps
        row, col = rank & (cut.down - 1), rank >> (cut.down >> 1)  # `down` is 1, 2 or 4
        stages = Stages.allocate(smem, args.problem, args.a, args.b)
        return Cta(
            args,
            stages,
            args.store.allocate(smem, tile.warps, warp),
            Ring.allocate(
                smem, tile.stages, readers, ctas, 2 + 32 * len(stages.sides_with_factors)
            ),
            Seat(row, col, rank * tile.warps + warp, ctas * tile.warps),
            cute.arch.cluster_idx()[0],
        )

    @property
    def problem(self) -> Problem:
        return self.args.problem

    @property
    def config(self) -> GemmKernel:
        return self.problem.config

    @property
    def sharers(self) -> tuple[Sharers, Sharers]:
        """Of `a` and of `b`."""
        cut, seat = self.args.cut, self.seat
        in_column = (Int32(1) << cut.down) - 1
        in_row = select(cut.down > 1, 0b0101, (Int32(1) << cut.across) - 1)
        return (
            Sharers(cut.across, seat.col, in_row << seat.row),
            Sharers(cut.down, seat.row, in_column << seat.col * cut.down),
        )

    def _aim(self, side: int, part: Part) -> Any:
        a, *b = self.problem.starts(self.problem.origin(part, self.seat), 0)
        return (self.args.b if side else self.args.a).aim(b if side else [a], self.sharers[side])

    @cute.jit
    def _start(self, side: int, aim: Any, part: Part) -> None:
        """While the kernel before ends, memory is idle. L2 stays right whatever that one writes.

        The clusters that read the same rows of `a`, or columns of `b`, take the steps in turn.
        """
        order, cut = self.problem.order, self.args.cut
        own = quotient(order.origin(part.tile)[1 - side], order.tile[1 - side])
        readers = (order.tile_cols, order.tile_rows)[side]
        end = minimum(part.steps, readers * (cut.a_ahead, cut.b_ahead)[side])
        with cute.arch.elect_one():
            for i in cutlass.range(own, end, readers, unroll=1):
                aim.load_to_l2((part.first_step + i) * self.config.tile.k)
        cute.arch.griddepcontrol_wait()

    @cute.jit
    def produce(self, side: int) -> None:
        problem, sharers, step = self.problem, self.sharers[side], Int32(0)
        backwards = Boolean(False)
        if const_expr(bool(self.config.groups)):
            cute.arch.griddepcontrol_wait()
        for index in cutlass.range(self.cluster, problem.count, self.args.cut.clusters, unroll=1):
            part = problem.part(index)
            aim = self._aim(side, part)
            if const_expr(not self.config.groups):
                if index == self.cluster:
                    self._start(side, aim, part)
            with cute.arch.elect_one():
                if sharers.ctas > 1:
                    self._load(side, aim, part, step, backwards, sharers.ranks)
                else:
                    self._load(side, aim, part, step, backwards, None)
            step += part.steps
            if const_expr(self.config.turns_back):
                backwards ^= True
        # Any sooner, the next kernel's `_start` would only take bandwidth from this one.
        cute.arch.griddepcontrol_launch_dependents()
        if const_expr(side == 0):
            self.ring.drain(step)

    @cute.jit
    def _load(
        self, side: int, aim: Any, part: Part, first: Index, backwards: Flag, ranks: Index | None
    ) -> None:
        ring, buffers, depth = self.ring, (self.stages.a, self.stages.b)[side], self.config.tile.k
        cursor, stride = ring.at(first), select(backwards, -depth, depth)
        k = (part.first_step + select(backwards, part.steps - 1, 0)) * depth
        for _ in cutlass.range(part.steps, unroll=1):
            ring.reserve(cursor)
            if const_expr(side == 0 and self.config.method == "decoded"):
                barriers.order_after_reads()
            full = ring.expect(cursor, aim.nbytes, elected=True)
            aim.load(buffers.stage(cursor.stage).address, k, full, ranks)
            cursor, k = ring.after(cursor), k + stride

    @cute.jit
    def gather_factors(self, side: int) -> None:
        problem, ring = self.problem, self.ring
        cursor = ring.at(Int32(0))
        cute.arch.griddepcontrol_wait()
        for index in cutlass.range(self.cluster, problem.count, self.args.cut.clusters, unroll=1):
            part = problem.part(index)
            origin = problem.origin(part, self.seat)
            for i in cutlass.range(part.steps, unroll=1):
                ring.reserve(cursor)
                start = problem.starts(origin, part.first_step + i)[side]
                self.stages.gather_factors(side, cursor.stage, start, ptx.lane(), 32)
                ring.arrive_after_copies(cursor)
                cursor = ring.after(cursor)
        ptx.asm("cp.async.wait_all;")

    @cute.jit
    def consume(self, warp: Int32) -> None:
        config, problem, clusters = self.config, self.problem, self.args.cut.clusters
        mma, direct = make_mma(Wgmma, config, warp), config.method == "direct"
        acc = mma.accumulator(config.method == "promoted")
        turns = Turns(warp >> 2, 2) if config.tile.ping_pong else Turns(0, 1)
        turns.start()
        late = LateStore.of(self.args.store, acc.share) if const_expr(config.stores_late) else None
        cute.arch.griddepcontrol_wait()

        # In ping-pong all tiles have as many steps, but for empty ones at the end.
        first = Int32(turns.group * ceil_div(problem.depth, config.tile.k))
        start, stride = self.cluster + turns.group * clusters, turns.groups * clusters
        for index in cutlass.range(start, problem.count, stride, unroll=1):
            part = problem.part(index)
            problem.begin(part, acc.share, self.seat)
            # Were the last tile's results still alive, ptxas would serialise the products.
            if const_expr(any((problem.split, problem.groups, problem.epilogue, not direct))):
                acc.clear()
            origin = (Int32(0),) * cute.rank(problem.out.matrices)
            turns.wait()
            if const_expr(not direct):
                self._add_stages(mma, acc, part, first)
            elif self._is_idle(part):
                self._pass_over(part, first)
                turns.pass_on()
            else:
                for i in cutlass.range_constexpr(len(config.widths)):
                    narrowed = mma.narrowed(config.widths[i])
                    if (part.steps > 0) & (problem.width_of(part.tile) == narrowed.cols):
                        origin = self._multiply(narrowed, acc, part, first, turns, late)
            if const_expr(not direct or bool(config.groups)):
                origin = problem.origin_here(part, self.seat)
            store = self._store(late, index + stride)
            problem.finish(acc, part, self.seat, origin, store, self.out)
            first += turns.groups * part.steps
        self.args.store.finish()

    def _store(self, late: LateStore | None, following: Index) -> Any:
        """For the part before the `following` one."""
        if late is None:
            return self.args.store
        late.clear()
        is_widest = self.problem.width_of(following) == self.config.tile.n
        follows = is_widest & (following < self.problem.count)
        return late.before(select(follows, self.problem.part(following).steps, 0))

    @cute.jit
    def _multiply(
        self,
        mma: Wgmma,
        acc: Accumulator,
        part: Part,
        first: Index,
        turns: Turns,
        late: Any,
    ) -> tuple[Index, ...]:
        """Returns the tile's origin, which it works out while the last product runs."""
        ring, used = self.ring, acc.piece(0, mma.rows, 0, mma.cols)
        previous = cursor = ring.at(first)
        for i in cutlass.range(part.steps, unroll=1):
            stage = self._wait(cursor, part, i)
            mma.issue(used, stage.a, stage.b, add=i > 0)
            # One product stays in flight, so that the tensor cores never run dry.
            mma.wait(pending=1)
            ring.release(previous, when=i > 0)
            if const_expr(late is not None and mma.cols == self.config.tile.n):
                late.send(i, self.out)
            previous, cursor = cursor, ring.after(cursor)
        turns.pass_on()
        origin = self.problem.origin_here(part, self.seat)
        ptx.end_block()
        mma.wait(used)
        ring.release(previous)
        return origin

    @cute.jit
    def _add_stages(self, mma: Wgmma, acc: Accumulator, part: Part, first: Index) -> None:
        """Of what these read with ordinary loads, TMA writes only a decoded `a`; see `_load`."""
        cursor = self.ring.at(first)
        for i in cutlass.range(part.steps, unroll=1):
            products.add_stage(self.config, mma, acc, self._wait(cursor, part, i))
            self.ring.release(cursor)
            cursor = self.ring.after(cursor)

    def _is_idle(self, part: Any) -> Flag:
        """Whether a tile has no steps, or its group ends above this CTA.

        Idling a single warpgroup would let CTAs drift apart, and they would miss each other in L2.
        """
        if self.config.groups != "rows":
            return False
        return (part.steps == 0) | (self.problem.origin(part, self.seat)[0] >= part.end)

    @cute.jit
    def _pass_over(self, part: Part, first: Index) -> None:
        for step in cutlass.range(first, first + part.steps, unroll=1):
            self.ring.wait(step)
            self.ring.release(step)

    def _wait(self, cursor: Cursor, part: Part, step: Index) -> products.Stage:
        self.ring.wait(cursor)
        self.stages.keep_to_group(cursor.stage, part, step)
        return self.stages[cursor.stage]
