"""How a persistent CTA's warps agree on its work tiles: one finds them, the others read them."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Int32, const_expr, cute

from cute_kernels.attention.kernels.block_info import BlockInfo, WorkTile
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index
from cute_kernels.device.pipeline import Pipeline
from cute_kernels.device.smem import SharedMemory

FIELDS, EXTENTS = 5, 4  # integers in every work tile, and in one of packed sequences besides
LAST_ROUNDS = 4


@dataclass(frozen=True)
class WorkQueue:
    """One slot of shared memory. It is refilled once every reader has begun the work tile in it.

    A work tile without blocks ends the series.
    """

    block_info: BlockInfo
    slot: Int32
    pipeline: Pipeline

    @staticmethod
    def allocate(smem: SharedMemory, block_info: BlockInfo, readers: int) -> "WorkQueue":
        return WorkQueue(block_info, smem.take(48), Pipeline.allocate(smem, 1, readers))

    def take(self, number: Index) -> WorkTile:
        """Every reading warp takes every work tile, counting from 0."""
        self.pipeline.wait(number)
        count = FIELDS + EXTENTS * self.block_info.is_packed
        loaded = [ptx.load(self.slot + 4 * i, Int32)[0] for i in range(count)]
        fields = tuple(map(cute.arch.make_warp_uniform, loaded))
        self.pipeline.release(number)
        return WorkTile._make((*fields[:FIELDS], fields[FIELDS:]))

    @cute.jit
    def produce(self, write_empty: Callable[[WorkTile], None]) -> None:
        """The producing warp's whole life. It keeps the tiles that see nothing to itself."""
        index, round, number, more = cute.arch.block_idx()[0], Int32(0), Int32(0), Boolean(True)
        while more:
            if const_expr(self.block_info.counter is None):
                tile_index = self.block_info.scheduler.in_round(index, round)
            else:
                if round > 0:
                    index = self._claim(index, number)
                tile_index = self.block_info.scheduler.nth(index)
            more, round = tile_index.valid, round + 1
            if more:
                work = self.block_info.work_tile(tile_index)
                if work.blocks > 0:
                    self._post(number, work)
                    number += 1
                else:
                    write_empty(work)
        self._post(number, WorkTile(0, 0, 0, 0, 0))

    @cute.jit
    def _claim(self, previous: Index, number: Index) -> Index:
        """The next free tile, where costs are known only on the device.

        Claiming early hides the time to pass over empty tiles. Near the end it would unbalance the
        CTAs, so there each waits until it has room.
        """
        scheduler = self.block_info.scheduler
        if previous + LAST_ROUNDS * scheduler.ctas >= scheduler.count:
            self.pipeline.reserve(number)
        text, counter = "atom.relaxed.gpu.global.add.s32 $0, [$1], 1;", self.block_info.counter
        (index,) = ptx.asm(text, [gmem.address_of(counter, [0])], [Int32], when=ptx.lane() == 0)
        return scheduler.ctas + cute.arch.shuffle_sync(index, 0)

    def _post(self, number: Index, work: WorkTile) -> None:
        self.pipeline.reserve(number)
        for i, field in enumerate((*work[:FIELDS], *work.extents)):
            ptx.store(self.slot + 4 * i, [field], when=ptx.lane() == 0)
        self.pipeline.expect(number, 0)
