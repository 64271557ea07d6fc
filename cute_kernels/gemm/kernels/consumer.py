"""The warpgroups that multiply and store the tiles of a GEMM on Hopper."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, const_expr, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index, ceil_div, minimum, select
from cute_kernels.device.pipeline import Cursor, PingPong
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.kernels import mainloop
from cute_kernels.gemm.kernels.cta import Cta
from cute_kernels.gemm.kernels.mainloop import make_mma
from cute_kernels.gemm.kernels.split_k import Part
from cute_kernels.gemm.kernels.store_sm90 import LateStore
from cute_kernels.gemm.kernels.work_queue import Place


@dataclass(frozen=True)
class Consumer(Cta):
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
        self, mma: Wgmma, acc: Accumulator, part: Part, first: Index, ping_pong: PingPong, late: Any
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
