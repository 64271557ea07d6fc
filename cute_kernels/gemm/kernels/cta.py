"""What the warps of a GEMM's CTA on Hopper share. `sm90` lists them, and their barriers."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, cute

from cute_kernels.device.integers import Flag, Index
from cute_kernels.device.pipeline import Pipeline
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.kernels.common import Params, Seat
from cute_kernels.gemm.kernels.config import GemmKernel, LaunchShape
from cute_kernels.gemm.kernels.load import Loader, RowGather
from cute_kernels.gemm.kernels.mainloop import Stages
from cute_kernels.gemm.kernels.scheduler import Units
from cute_kernels.gemm.kernels.work_queue import FixedOrder, WorkQueue


@dataclass(frozen=True)
class Arguments:
    a: Any  # one of `load`'s
    b: Loader
    store: Any
    params: Params
    launch_shape: LaunchShape
    units: Units
    counter: Int64


@dataclass(frozen=True)
class Cta:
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

    def open_queue(self) -> Any:
        if self.config.groups:  # their offsets may come from the kernel before
            cute.arch.griddepcontrol_wait()
        return self.queue.of(self.params.count)
