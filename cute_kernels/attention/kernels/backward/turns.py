"""Sums of dQ in a fixed order on Hopper: the tiles of keys add to a block one after another.

Each warp's run of the sums has a count of the tiles that have added to it, and a warp adds once
that is its tile's rank. The first tile stores its part, so the sums need no clearing. All tiles go
through the blocks in one direction, so each falls a step or two behind the one before it, and then
waits no more. `ChainScheduler` hands them out so that a tile waits only for one that is running.

A write that TMA reports as complete is so only for its own thread: another SM's may still overtake
it. A fence prevents that, but takes a fifth of a step. So a warp of its own, the *keeper*, fences
and counts.
"""

from dataclasses import dataclass, replace

from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.attention.kernels.backward.config import BYTES_PER_TURN
from cute_kernels.attention.kernels.block_info import BlockInfo, WorkTile
from cute_kernels.attention.kernels.mask import Band
from cute_kernels.attention.kernels.scheduler import ChainScheduler
from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index, ceil_div, clamp, maximum, quotient
from cute_kernels.device.pipeline import Pipeline
from cute_kernels.device.smem import SharedMemory

# A warp's registers: its rank at the run that is due and the count that it last saw there, the run
# that it sent last, and the step of its next report.
RANK, SEEN, SENT, STEP = range(4)
NOTHING, END = -1, -2  # in place of a run


def chained(block_info: BlockInfo, heads: tuple[Index, Index], passing_heads: Index) -> BlockInfo:
    """`heads` is the batch, and the heads of the work tiles."""
    tiles, ctas = block_info.scheduler.tiles.value, block_info.scheduler.ctas
    middle = WorkTile(0, 0, (tiles >> 1) * block_info.tile[0], 0, 0)
    blocks = block_info.band(middle).blocks(middle.first_row, block_info.tile)[1]
    section = section_of(ctas, maximum(blocks, 1) * passing_heads)
    return replace(block_info, scheduler=ChainScheduler.of_sections(*heads, tiles, ctas, section))


def section_of(ctas: Index, visits: Index) -> Index:
    """The heads that put 1.5 to 4.5 steps between a head's tiles. More would crowd L2."""
    return ceil_div(ctas * clamp(visits, 12, 36), 8 * visits)


def rank_of(band: Band, first_key: Index, first_query: Index, keys: int) -> Index:
    """How many tiles of so many `keys` meet a block before this one. The band's rows are keys."""
    return quotient(first_key, keys) - quotient(band.T.start(first_query), keys)


@dataclass(frozen=True)
class Keeper:
    """The two warpgroups report to it by turns, each warp with the run that it has completed."""

    counts: Int64
    reports: Int32  # in shared memory
    pipeline: Pipeline

    @staticmethod
    def allocate(smem: SharedMemory, block_info: BlockInfo) -> "Keeper":
        """The counts lie after the counter of claims, and come cleared."""
        pipeline = Pipeline.allocate(smem, stages=4, readers=1, writers=4)
        return Keeper(block_info.counter + 8, smem.take(16 * pipeline.stages), pipeline)

    def initialize(self) -> None:
        self.pipeline.initialize()

    def count_of(self, run: Int32) -> Int64:
        return self.counts + 4 * Int64(run)

    def report(self, step: Index, warp: Index, run: Index) -> None:
        self.pipeline.reserve(step)
        ptx.store(self._slot(step, warp), [run], when=ptx.lane() == 0)
        self.pipeline.expect(step, 0)

    @cute.jit
    def keep(self) -> None:
        """The keeper's whole life."""
        step, goes_on = Int32(0), Boolean(True)
        while goes_on:
            self.pipeline.wait(step)
            run = ptx.load(self._slot(step, ptx.lane()), Int32)[0]
            goes_on = cute.arch.vote_any_sync(run != END)
            self.pipeline.release(step)
            ptx.asm("fence.acq_rel.gpu;")
            text, counts = "red.relaxed.gpu.global.add.u32 [$0], 1;", (ptx.lane() < 4) & (run >= 0)
            ptx.asm(text, [self.count_of(run)], when=counts)
            step += 1

    def _slot(self, step: Index, warp: Index) -> Int32:
        return self.reports + 16 * self.pipeline.stage(step) + 4 * (warp & 3)


@dataclass(frozen=True)
class Turns:
    """A consumer warp's side."""

    keeper: Keeper
    sums: Int64
    warp: Index
    state: cute.Tensor

    @staticmethod
    def of(keeper: Keeper, sums: cute.Tensor, warp: Index) -> "Turns":
        state = cute.make_rmem_tensor(4, Int32)
        state.fill(NOTHING)
        state[STEP] = warp >> 2
        return Turns(keeper, Int64(sums.iterator.toint()), warp, state)

    @property
    def is_first(self) -> Flag:
        return self.state[RANK] == 0

    def aim(self, rank: Index) -> None:
        self.state[RANK] = rank

    def hand_on(self) -> None:
        """The turn at the run that was sent last."""
        cute.arch.cp_async_bulk_wait_group(0)
        cute.arch.sync_warp()
        self.keeper.report(self.state[STEP], self.warp, self.state[SENT])
        self.state[SENT], self.state[STEP] = NOTHING, self.state[STEP] + 2

    def finish(self) -> None:
        self.hand_on()
        self.keeper.report(self.state[STEP], self.warp, Int32(END))

    def look(self, address: Int64, exists: Flag) -> None:
        """Ahead of `take`, which then seldom waits for memory.

        Only one lane does. ptxas would move a uniform value to a uniform register, and wait for it.
        """
        text, count = (
            "ld.relaxed.gpu.global.b32 $0, [$1];",
            self.keeper.count_of(self._run(address)),
        )
        leads = (ptx.lane() == 0) & exists
        self.state[SEEN] = ptx.asm(text, [count], updates=[Int32(2**31 - 1)], when=leads)[0]

    def take(self, address: Int64) -> None:
        """Waits until this warp may add to the run."""
        self.state[SENT] = run = self._run(address)
        text = """{
            .reg .pred early;
            again: setp.lt.s32 early, $0, $2;
            @early ld.relaxed.gpu.global.b32 $0, [$1];
            @early bra again;
            }"""
        ptx.asm(text, [self.keeper.count_of(run), self.state[RANK]], updates=[self.state[SEEN]])
        cute.arch.sync_warp()

    def _run(self, address: Int64) -> Int32:
        return Int32((address - self.sums) >> BYTES_PER_TURN.bit_length() - 1)
