"""The warps that fill the stages of a GEMM on Hopper."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, const_expr, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index, minimum, quotient, select
from cute_kernels.device.pipeline import order_after_reads
from cute_kernels.gemm.kernels.cta import Cta
from cute_kernels.gemm.kernels.load import Sharers
from cute_kernels.gemm.kernels.split_k import Part
from cute_kernels.gemm.kernels.work_queue import Place


@dataclass(frozen=True)
class Producer(Cta):
    @cute.jit
    def run(self, warp: Int32) -> None:
        """Gives each warp of the last warpgroup its job."""
        config, scaled = self.config, self.stages.sides_with_scales
        if const_expr(config.gathers):
            if warp & 1 == 0:
                self.gather_rows(warp >> 1)
        for side in cutlass.range_constexpr(int(config.gathers), 2):
            if warp == side:
                self.produce(side)
            if const_expr(side in scaled):
                if warp == 2 + side:
                    self.gather_scales(side)
        if const_expr(config.claims and 1 not in scaled):
            if (warp == 3) & self.is_first:
                self.open_queue().claim_all(equal_parts=not config.groups)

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
