"""How Hopper's warps wait for each other: pipelines of stages, and ping-pong."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index, quotient, remainder, select
from cute_kernels.device.smem import SharedMemory

WARPGROUP = 128  # threads


class Cursor(NamedTuple):
    """A step that has been divided by the stages. Short loops cannot afford that every time."""

    stage: Index
    lap: Index  # its parity


@dataclass(frozen=True)
class Pipeline:
    """The barriers between a producer warp and the consumers of its stages.

    Each stage has two mbarriers: *full* counts the bytes that arrive, and *empty* counts the warps,
    in all of the cluster's `ctas`, that are done reading. The pipeline keeps no position.
    Both sides number their steps from 0, and step `i` uses stage `i % stages`. A `Cursor` can stand
    for a step.
    """

    address: Int32
    stages: int
    readers: int  # warps of one CTA
    ctas: Index | None  # None without a cluster
    writers: int  # threads that arrive at *full*

    @staticmethod
    def allocate(
        smem: SharedMemory, stages: int, readers: int, ctas: Index | None = None, writers: int = 1
    ) -> "Pipeline":
        return Pipeline(smem.take(16 * stages), stages, readers, ctas, writers)

    def initialize(self) -> None:
        """By one warp, before `publish_barriers`."""
        readers = self.readers if self.ctas is None else self.readers * self.ctas
        with cute.arch.elect_one():
            for i, arrivals in enumerate([self.writers, readers] * self.stages):
                ptx.asm("mbarrier.init.shared.b64 [$0], $1;", [self.address + 8 * i, arrivals])

    def stage(self, step: Index) -> Index:
        return self.at(step).stage

    def at(self, step: Index) -> Cursor:
        if isinstance(step, Cursor):
            return step
        return Cursor(remainder(step, self.stages), quotient(step, self.stages) & 1)

    def after(self, cursor: Cursor) -> Cursor:
        wraps = cursor.stage == self.stages - 1
        return Cursor(select(wraps, 0, cursor.stage + 1), select(wraps, cursor.lap ^ 1, cursor.lap))

    def reserve(self, step: Index) -> None:
        """Producer: waits for the stage to be free."""
        _wait(self.full(step) + 8, self.at(step).lap ^ 1)

    def expect(self, step: Index, size: Index, elected: bool = False) -> Int32:
        """Producer: the stage is full once `size` bytes have arrived at the returned barrier."""
        text = "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;"
        ptx.asm(text, [self.full(step), size], when=elected or ptx.lane() == 0)
        return self.full(step)

    def arrive_after_copies(self, step: Index) -> None:
        """Another writer: this thread arrives once its `cp.async` have landed."""
        ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [self.full(step)])

    def drain(self, steps: Index) -> None:
        """Producer: outlives every release, since a CTA must not be signalled once it has left."""
        for ahead in range(self.stages):
            self.reserve(steps + ahead)

    def wait(self, step: Index) -> None:
        """Consumer: waits for the stage's data."""
        _wait(self.full(step), self.at(step).lap)

    def release(self, step: Index, when: Flag = True) -> None:
        """Consumer: this warp has read the stage. Lane `i` tells CTA `i`."""
        empty, lane = self.full(step) + 8, ptx.lane()
        if self.ctas is None:
            ptx.asm("mbarrier.arrive.shared.b64 _, [$0];", [empty], when=(lane == 0) & when)
            return
        _arrive_in_cta(empty, lane & (self.ctas - 1), when=(lane < self.ctas) & when)

    def release_to_first(self, step: Index, when: Flag = True) -> None:
        """Consumer: likewise, where only the cluster's first CTA produces."""
        _arrive_in_cta(self.full(step) + 8, 0, when=(ptx.lane() == 0) & when)

    def full(self, step: Index) -> Int32:
        return self.address + 16 * self.stage(step)


def in_cta(address: Int32, rank: Index) -> Int32:
    """The same place in the shared memory of another CTA of the cluster."""
    return ptx.asm("mapa.shared::cluster.u32 $0, $1, $2;", [address, rank], [Int32], pure=True)[0]


def _arrive_in_cta(barrier: Int32, rank: Index, when: Flag) -> None:
    ptx.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", [in_cta(barrier, rank)], when=when)


def _wait(barrier: Int32, parity: Index) -> None:
    ptx.asm(
        """{
        .reg .pred done;
        again: mbarrier.try_wait.parity.shared.b64 done, [$0], $1;
        @!done bra again;
        }""",
        [barrier, parity],
    )


def order_after_reads() -> None:
    """Producer, between `reserve` and TMA: for a stage that was read with ordinary loads.

    Those use another proxy than TMA and `wgmma`, and a barrier alone orders only accesses of one.
    The fence may stand anywhere on the way from the read to the write, and here it holds up no
    product. It covers this CTA's memory alone, so the load must not be shared. One for the cluster
    would wait for all of the GPU's memory, which takes longer than most stages do.
    """
    ptx.asm("fence.proxy.async.shared::cta;")


def publish_barriers(cluster: bool = False) -> None:
    """By all threads: makes initialized barriers visible to the cluster and to TMA."""
    cute.arch.mbarrier_init_fence()
    if cluster:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


def follow_previous_kernel() -> None:
    """Comes before the first access to global memory in a kernel launched with `use_pdl`.

    Such a kernel starts while the one before it still runs. This waits for that one's end, and
    lets the next one start in the same way.
    """
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


@dataclass(frozen=True)
class PingPong:
    """Lets `groups` warpgroups use the tensor cores one after another, starting with group 0.

    Group `i` sleeps on the named barrier `1 + i` until the group before it arrives there.
    """

    group: Index
    groups: int

    def start(self) -> None:
        self.pass_on(when=self.group == self.groups - 1)

    def wait(self) -> None:
        if self.groups > 1:
            ptx.asm(f"bar.sync $0, {2 * WARPGROUP};", [1 + self.group])

    def pass_on(self, when: Flag = True) -> None:
        if self.groups > 1:
            successor = select(self.group == self.groups - 1, 0, self.group + 1)
            ptx.asm(f"bar.arrive $0, {2 * WARPGROUP};", [1 + successor], when=when)


def register_budget(consumers: int) -> tuple[int, int]:
    """Registers per thread for the producer and each consumer warpgroup. They share 512."""
    return {2: (24, 240), 3: (32, 160), 4: (32, 112)}[consumers]
