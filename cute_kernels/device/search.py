"""Running sums over sizes that only the device knows. A warp looks at 32 items at once."""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Index, ceil_div, minimum, select

Size = Callable[[Index], Index]  # of an item; also asked of numbers past the last
IN_FLIGHT = 4  # sizes that a lane asks for at once


@cute.jit
def total(size: Size, count: Index) -> Int32:
    own = Int32(0)
    for item in cutlass.range(ptx.lane(), count, 32, unroll=1):
        own += size(item)
    cute.arch.sync_warp()
    return ptx.over_warp("add", own)


@cute.jit
def locate(size: Size, count: Index, position: Index) -> tuple[Int32, Int32]:
    """The item that holds `position`, which is less than the total, and where that item starts."""
    first, before, through, own = Int32(-32), Int32(0), Int32(0), Int32(0)
    while (through <= position) & (first + 32 < count):
        first, before = first + 32, through
        own = _of_lane(size, count, first)
        through += ptx.over_warp("add", own)
    passed = before + running_sum(own) <= position
    item = first + ptx.over_warp("add", Int32(passed))
    return item, before + ptx.over_warp("add", select(passed, own, 0))


@dataclass(frozen=True)
class Runs:
    """For both `total` and `locate`, in one pass over the items: each lane has the sum of a run."""

    count: Index
    each: Index  # items in a run
    own: Int32

    @staticmethod
    def of(size: Size, count: Index) -> "Runs":
        each = select(count > 32, 32 * ceil_div(count, 32 * 32), 1)
        return Runs(count, each, _sum_of_run(size, count, each))

    @property
    def total(self) -> Int32:
        return ptx.over_warp("add", self.own)

    @cute.jit
    def locate(self, size: Size, position: Index) -> tuple[Int32, Int32]:
        passed = running_sum(self.own) <= position
        item = self.each * ptx.over_warp("add", Int32(passed))
        start = ptx.over_warp("add", select(passed, self.own, 0))
        if self.each > 1:
            items, before = locate(_from(size, item), self.count - item, position - start)
            item, start = item + items, start + before
        return item, start


@cute.jit
def _sum_of_run(size: Size, count: Index, each: Index) -> Int32:
    """The warp reads neighbours. Lanes that each read their own run would crowd L1's banks."""
    own, first = Int32(0), each * ptx.lane()
    if each == 1:
        own = _of_lane(size, count, 0)
    else:
        for start in cutlass.range(0, count, 32 * IN_FLIGHT, unroll=1):
            starts = [start + 32 * i for i in range(IN_FLIGHT)]
            sizes = [_of_lane(size, count, x) for x in starts]
            for i in cutlass.range_constexpr(IN_FLIGHT):
                is_own = (first <= starts[i]) & (starts[i] < first + each)
                own += select(is_own, ptx.over_warp("add", sizes[i]), 0)
    return own


def _of_lane(size: Size, count: Index, first: Index) -> Int32:
    return select(first + ptx.lane() < count, size(first + ptx.lane()), 0)


def _from(size: Size, first: Index) -> Size:
    return lambda i: size(first + i)


def running_sum(value: Int32) -> Int32:
    """Of this lane's value and those of the lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        value += select(ptx.lane() >= distance, earlier, 0)
    return value


def scan(value: Int32, buffer: Int32, warps: int) -> tuple[Int32, Int32]:
    """By a CTA: the sums of the values before this thread's, and of all.

    `buffer` has a word for each warp, and is free again after the next barrier.
    """
    through, lane = running_sum(value), ptx.lane()
    ptx.store(buffer + 4 * ptx.warp(), [through], when=lane == 31)
    cute.arch.sync_threads()
    of_warps = select(lane < warps, ptx.load(buffer + 4 * minimum(lane, warps - 1), Int32)[0], 0)
    before = ptx.over_warp("add", select(lane < ptx.warp(), of_warps, 0))
    return before + through - value, ptx.over_warp("add", of_warps)


@cute.jit
def first_above(rising: Size, count: Index, position: Index) -> Int32:
    """The first item whose value is above `position`, as the last one's is."""
    first, size = Int32(0), Int32(count)
    while size > 1:
        step = ceil_div(size, 32)
        probe = first + minimum((ptx.lane() + 1) * step, size) - 1
        passed = step * ptx.over_warp("add", Int32(rising(probe) <= position))
        first, size = first + passed, minimum(step, size - passed)
    return first
