"""GEMM on Ampere and Ada. One CTA computes one tile, and all its warps both load and multiply.

Two pipelines hide the two latencies. `cp.async` fills the stages from global memory, all but
one stage ahead. `ldmatrix` brings the next slice of K to registers while `mma.sync` works on the
present one. One barrier for each stage says both that the next stage is full and that the last one
is free.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Index, clamp, minimum, quotient, remainder, select
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.operand import EVERY, AsyncOperand
from cute_kernels.gemm.kernels import mainloop
from cute_kernels.gemm.kernels.common import Params, Seat, fake_arguments, in_order, operand
from cute_kernels.gemm.kernels.config import GemmKernel, LaunchShape
from cute_kernels.gemm.kernels.load import Int4Operand
from cute_kernels.gemm.kernels.mainloop import Stages, make_mma
from cute_kernels.gemm.kernels.split_k import Part

Slices = tuple[list[list[Int32]], list[list[Int32]]]  # of a and of b


@dataclass(frozen=True)
class Arguments:
    a: Any  # an AsyncOperand or an Int4Operand
    b: AsyncOperand
    params: Params


class Gemm:
    def __init__(self, config: GemmKernel) -> None:
        self.config = config
        self.tile = config.tile

    def arguments(self) -> tuple[Any, ...]:
        return fake_arguments(self.config)

    @cute.jit
    def __call__(
        self, a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, aux: Any, stream: CUstream
    ) -> None:
        config, (left, right) = self.config, in_order(a, b, not self.config.swapped)
        params = Params.of(config, a, out, LaunchShape(self.tile.n), aux)
        params.launch_ahead(stream)
        launch(
            self.kernel,
            (Arguments(self.operand(0, left, params), self.operand(1, right, params), params),),
            config.name,
            ctas=params.most,
            threads=32 * self.tile.warps,
            stream=stream,
            smem=config.smem_bytes,
            min_blocks_per_mp=1,
        )

    def operand(self, side: int, tensor: cute.Tensor, params: Params) -> Any:
        if self.config.dtypes[side] == "int4":
            return Int4Operand.of(self.config, tensor, params.out.matrices.shape[0])
        matrices, shape = operand(self.config, side, tensor)
        return AsyncOperand(matrices, *shape, 32 * self.tile.warps)

    @cute.kernel
    def kernel(self, args: Arguments) -> None:
        if const_expr(self.config.groups in ("", "depth")):
            self.compute(args, cute.arch.block_idx()[0])
        elif cute.arch.block_idx()[0] < args.params.count:
            self.compute(args, cute.arch.block_idx()[0])

    def compute(self, args: Arguments, index: Int32) -> None:
        config, params, warp = self.config, args.params, ptx.warp()
        stages = Stages.allocate(SharedMemory(config.smem_bytes), params, args.a, args.b)
        mma, seat = make_mma(WarpMma, config, warp), Seat(0, 0, warp, self.tile.warps)
        part, acc = params.part(index), mma.accumulator(config.method == "promoted")
        loop = Loop(config, args, stages, part, params.origin(part, seat), mma, acc)

        params.begin(part, mma.warp_tile, seat)
        loop.start()
        loop.multiply() if config.method == "direct" else loop.add_stages()
        cute.arch.cp_async_wait_group(0)
        params.finish(acc, part, seat, params.origin_here(part, seat), params.out, None)


@dataclass(frozen=True)
class Loop:
    config: GemmKernel
    args: Arguments
    stages: Stages
    part: Part
    origin: tuple[Index, ...]
    mma: WarpMma
    acc: Accumulator

    def start(self) -> None:
        for step in range(self.config.tile.stages - 1):
            self._load(step, inside=False, part=EVERY)
            cute.arch.cp_async_commit_group()
        self.acc.clear()

    @cute.jit
    def multiply(self) -> None:
        """Between steps, the last slices wait in registers.

        Their products then cover the first `ldmatrix` after the barrier. Were the barrier inside
        the loop's body, ptxas would lift them above it.
        """
        zero, unchecked = [Int32(0)] * 4, self._steps_that_load_inside()
        slices = [zero] * (self.mma.rows // 16), [zero] * (self.mma.cols // 16)
        for step in cutlass.range(unchecked, unroll=1):
            slices = self._advance(step, slices, inside=True)
        for step in cutlass.range(unchecked, self.part.steps, unroll=1):
            slices = self._advance(step, slices, inside=False)
        self.mma.multiply(self.acc, *slices)

    @cute.jit
    def add_stages(self) -> None:
        config, steps = self.config, self.part.steps
        if const_expr(config.method == "promoted"):
            for step in cutlass.range(steps, unroll=1):
                mainloop.add_promoted(self.mma, self.acc, self._next(step))
        else:
            method = mainloop.from_registers(config, self.mma, self.acc)
            if const_expr(method.run is None):
                self._add_run(method, 0, steps)
            else:
                for start in cutlass.range(0, steps, method.run, unroll=1):
                    self._add_run(method, start, minimum(start + method.run, steps))

    @cute.jit
    def _add_run(self, method: Any, start: Index, end: Index) -> None:
        method.begin()
        for step in cutlass.range(start, end, unroll=1):
            stage = self._next(step)
            method.take(stage, 0)
            method.take(stage, 1)
        method.end(start > 0, end < self.part.steps)

    def _next(self, step: Index) -> mainloop.Stage:
        """Waits for the step's stage, and starts to refill the one before."""
        stage = self._wait(step)
        self._load(step + self.config.tile.stages - 1, inside=False, part=EVERY)
        cute.arch.cp_async_commit_group()
        return stage

    def _steps_that_load_inside(self) -> Index:
        tile, params, part = self.config.tile, self.args.params, self.part
        rows, cols, *_ = params.out.matrices.shape
        width = max(tile.n >> self.config.epilogue.gated, 32)  # a panel is loaded whole
        whole = (self.origin[0] + tile.m <= rows) & (self.origin[1] + width <= cols)
        steps = quotient(params.depth, tile.k) - part.first_step - (tile.stages - 1)
        return select(whole, clamp(steps, 0, part.steps), 0)

    def _advance(self, step: Int32, slices: Slices, inside: bool) -> Slices:
        """The copies are spread over the slices: all at once would hold up `ldmatrix`."""
        tile, mma, stage = self.config.tile, self.mma, self._wait(step)
        depths = range(0, tile.k, mma.depth)
        for i, k in enumerate(depths):
            following = mma.left_slice(stage.a, k), mma.right_slice(stage.b, k)
            self._load(step + tile.stages - 1, inside, part=slice(i, None, len(depths)))
            mma.multiply(self.acc, *slices)
            slices = following
        cute.arch.cp_async_commit_group()
        return slices

    def _load(self, step: Index, inside: bool, part: slice) -> None:
        """Loads past the part's end are not used, and past the end of K they read nothing."""
        config, args, stages = self.config, self.args, self.stages
        stage, threads = remainder(step, config.tile.stages), 32 * config.tile.warps
        starts = args.params.starts(self.origin, self.part.first_step + step)
        row, k, *batch = starts[0]
        if isinstance(args.a, Int4Operand):
            args.a.copy(stages.a.stage(stage), starts[0], threads)
        else:
            origin = (*in_order(row, k, config.a_k_major), *batch)
            args.a.load(stages.a.stage(stage), origin, inside=inside, part=part)
        for i, (col, k, *_) in enumerate(starts[1:]):
            origin = (*in_order(col, k, config.b_k_major), *batch)
            piece = stages.b.stage(stage).rows(i * args.b.lines, args.b.lines)
            args.b.load(piece, origin, inside=inside, part=part)
        for side in stages.sides_with_scales:
            stages.gather_scales(side, stage, starts[side], cute.arch.thread_idx()[0], threads)

    def _wait(self, step: Index) -> mainloop.Stage:
        stage = remainder(step, self.config.tile.stages)
        cute.arch.cp_async_wait_group(self.config.tile.stages - 2)
        cute.arch.sync_threads()
        self.stages.keep_to_group(stage, self.part, step)
        return self.stages[stage]
