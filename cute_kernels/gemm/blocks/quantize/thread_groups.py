"""A thread group for each cell of a grid. Small groups share a CTA; a larger one is a CTA."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Divisor, Flag, Index, ceil_div, quotient, select
from cute_kernels.device.launch import launch
from cute_kernels.gemm.blocks.quantize.config import MAX_GROUP, REDUCE_BYTES, SHARED_BLOCK, WARP

Combine = Callable[[Int32, Int32], Int32]


@dataclass(frozen=True)
class Member:
    """A thread's place. Threads past the last group stay, for their warp's shuffles."""

    cell: Sequence[Index]
    rank: Index  # within its group
    active: Flag


@dataclass(frozen=True)
class ThreadGroups:
    size: Divisor  # as `config.thread_group_size` gives it
    per_block: Index
    count: Index
    inner: tuple[Divisor, ...]  # the grid's sizes but the first

    @staticmethod
    def of(size: Index, grid: Sequence[Index]) -> "ThreadGroups":
        per_block = select(size > WARP, 1, quotient(SHARED_BLOCK, size))
        inner = tuple(Divisor.of(extent) for extent in grid[1:])
        return ThreadGroups(Divisor.of(size), per_block, math.prod(grid), inner)

    @property
    def blocks(self) -> Index:
        return ceil_div(self.count, self.per_block)

    @property
    def threads(self) -> Index:
        return self.per_block * self.size.value

    def launch(
        self,
        kernel: Any,
        arguments: tuple[Any, ...],
        config: Any,
        stream: Any,
        resident: int = MAX_GROUP,
    ) -> None:
        """`resident` threads, which are at least a CTA, must fit an SM's registers."""
        # Said as a bound on threads: for `min_blocks_per_mp` above 1 the DSL needs a driver.
        limits = {
            "max_number_threads": (resident, 1, 1),
            "min_blocks_per_mp": 1,
            "smem": config.smem_bytes,
        }
        launch(kernel, arguments, config.name, self.blocks, self.threads, stream, **limits)

    def member(self, block: Index, thread: Index) -> Member:
        group, rank = self.size.divmod(thread)
        index = block * self.per_block + group
        active, cell = index < self.count, []
        for extent in reversed(self.inner):
            index, coordinate = extent.divmod(index)
            cell.append(coordinate)
        return Member((index, *reversed(cell)), rank, active)


@cute.jit
def over_group(
    size: Int32, operation: str, combine: Combine, values: list[Int32], scratch: Int32
) -> list[Int32]:
    """Each value's "max" or "add" over the group, for all its threads. 0 must be neutral."""
    values = [_within_warp(size, combine, value) for value in values]
    if size > WARP:
        values = _across_warps(size, operation, values, scratch)
    return values


def _within_warp(size: Int32, combine: Combine, value: Int32) -> Int32:
    for distance in 1, 2, 4, 8, 16:
        other = cute.arch.shuffle_sync_bfly(value, distance)
        value = combine(value, select(size > distance, other, 0))
    return value


def _across_warps(size: Int32, operation: str, values: list[Int32], scratch: Int32) -> list[Int32]:
    lane, warp = ptx.lane(), cute.arch.thread_idx()[0] >> 5
    starts = [scratch + i * REDUCE_BYTES for i in range(len(values))]
    for start, value in zip(starts, values, strict=True):
        ptx.store(start + 4 * warp, [value], when=lane == 0)
    cute.arch.sync_threads()
    parts = [
        load_or_zeros(start + 4 * lane, "shared.b32", 1, lane * WARP < size) for start in starts
    ]
    return [ptx.over_warp(operation, part) for (part,) in parts]


def load_or_zeros(address: Any, access: str, words: int, when: Flag) -> list[Int32]:
    text = f"ld.{access} {ptx.operands(0, words)}, [${words}];"
    return ptx.asm(text, [address], updates=[Int32(0)] * words, when=when)
