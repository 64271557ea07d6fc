"""Running sums over sizes that only the device knows. A warp looks at 32 items at once."""

from collections.abc import Callable

import cutlass
from cutlass import Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Index, select

Size = Callable[[Index], Index]  # of an item; also asked of numbers past the last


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
        own = select(first + ptx.lane() < count, size(first + ptx.lane()), 0)
        through += ptx.over_warp("add", own)
    passed = before + running_sum(own) <= position
    item = first + ptx.over_warp("add", Int32(passed))
    return item, before + ptx.over_warp("add", select(passed, own, 0))


def running_sum(value: Int32) -> Int32:
    """Of this lane's value and those of the lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        earlier = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        value += select(ptx.lane() >= distance, earlier, 0)
    return value
