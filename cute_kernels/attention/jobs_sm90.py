"""How a persistent CTA's warps agree on its jobs: one works them out, and the others read them."""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Int32, cute

from cute_kernels.attention.walk import Job, Walk
from cute_kernels.device import ptx
from cute_kernels.device.barriers import Ring
from cute_kernels.device.integers import Index
from cute_kernels.device.smem import SharedMemory

FIELDS = len(Job._fields)


@dataclass(frozen=True)
class Jobs:
    """One slot of shared memory. It is refilled once every reader has begun the job in it.

    A job without blocks ends the series.
    """

    slot: Int32
    ring: Ring

    @staticmethod
    def allocate(smem: SharedMemory, readers: int) -> "Jobs":
        return Jobs(smem.take(-(-FIELDS // 4) * 16), Ring.allocate(smem, 1, readers))

    def take(self, number: Index) -> Job:
        """Every reading warp takes every job, counting from 0."""
        self.ring.wait(number)
        fields = [ptx.load(self.slot + 4 * i, Int32)[0] for i in range(FIELDS)]
        job = Job(*map(cute.arch.make_warp_uniform, fields))
        self.ring.release(number)
        return job

    @cute.jit
    def deal(self, walk: Walk, write_empty: Callable[[Job], None]) -> None:
        """The dealing warp's whole life. It keeps the tiles that see nothing to itself."""
        cta, round, number = cute.arch.block_idx()[0], Int32(0), Int32(0)
        more = Boolean(True)
        while more:
            work = walk.schedule.work(cta, round)
            more, round = work.valid, round + 1
            if more:
                job = walk.job(work)
                if job.blocks > 0:
                    self._post(number, job)
                    number += 1
                else:
                    write_empty(job)
        self._post(number, Job(*[0] * FIELDS))

    def _post(self, number: Index, job: Job) -> None:
        self.ring.reserve(number)
        for i, field in enumerate(job):
            ptx.store(self.slot + 4 * i, [field], when=ptx.lane() == 0)
        self.ring.expect(number, 0)
