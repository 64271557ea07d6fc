"""How a persistent CTA's warps agree on its jobs: one works them out, and the others read them."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Int32, const_expr, cute

from cute_kernels.attention.walk import Job, Walk
from cute_kernels.device import gmem, ptx
from cute_kernels.device.barriers import Ring
from cute_kernels.device.integers import Index
from cute_kernels.device.smem import SharedMemory

FIELDS, EXTENTS = 5, 4  # integers in every job, and in one of packed sequences besides
LAST_ROUNDS = 4


@dataclass(frozen=True)
class Jobs:
    """One slot of shared memory. It is refilled once every reader has begun the job in it.

    A job without blocks ends the series.
    """

    walk: Walk
    slot: Int32
    ring: Ring

    @staticmethod
    def allocate(smem: SharedMemory, walk: Walk, readers: int) -> "Jobs":
        return Jobs(walk, smem.take(48), Ring.allocate(smem, 1, readers))

    def take(self, number: Index) -> Job:
        """Every reading warp takes every job, counting from 0."""
        self.ring.wait(number)
        count = FIELDS + EXTENTS * self.walk.is_packed
        loaded = [ptx.load(self.slot + 4 * i, Int32)[0] for i in range(count)]
        fields = tuple(map(cute.arch.make_warp_uniform, loaded))
        self.ring.release(number)
        return Job._make((*fields[:FIELDS], fields[FIELDS:]))

    @cute.jit
    def deal(self, write_empty: Callable[[Job], None]) -> None:
        """The dealing warp's whole life. It keeps the tiles that see nothing to itself."""
        index, round, number, more = cute.arch.block_idx()[0], Int32(0), Int32(0), Boolean(True)
        while more:
            if const_expr(self.walk.counter is None):
                work = self.walk.schedule.work(index, round)
            else:
                if round > 0:
                    index = self._claim(index, number)
                work = self.walk.schedule.nth(index)
            more, round = work.valid, round + 1
            if more:
                job = self.walk.job(work)
                if job.blocks > 0:
                    self._post(number, job)
                    number += 1
                else:
                    write_empty(job)
        self._post(number, Job(0, 0, 0, 0, 0))

    @cute.jit
    def _claim(self, previous: Index, number: Index) -> Index:
        """The next free tile, where costs are known only on the device.

        Claiming early hides the time to pass over empty tiles. Near the end it would unbalance the
        CTAs, so there each waits until it has room.
        """
        schedule = self.walk.schedule
        if previous + LAST_ROUNDS * schedule.ctas >= schedule.count:
            self.ring.reserve(number)
        text, counter = "atom.relaxed.gpu.global.add.s32 $0, [$1], 1;", self.walk.counter
        (index,) = ptx.asm(text, [gmem.address_of(counter, [0])], [Int32], when=ptx.lane() == 0)
        return schedule.ctas + cute.arch.shuffle_sync(index, 0)

    def _post(self, number: Index, job: Job) -> None:
        self.ring.reserve(number)
        for i, field in enumerate((*job[:FIELDS], *job.extents)):
            ptx.store(self.slot + 4 * i, [field], when=ptx.lane() == 0)
        self.ring.expect(number, 0)
