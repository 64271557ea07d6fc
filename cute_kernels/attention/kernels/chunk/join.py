"""Merges the partials of the tiles whose keys were split.

A thread takes 8 columns of one row. If threads are to spare, neighbouring lanes share the splits.
Only the device may know how many rows there are, so a fixed number of CTAs take turns.
A batch-invariant call has one thread merge all splits in order, of fewer columns.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.chunk.config import ChunkKernel, Sizes
from cute_kernels.attention.kernels.chunk.results import Results
from cute_kernels.attention.kernels.partials import Sums, write_lse
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, minimum, quotient, select
from cute_kernels.device.launch import launch

THREADS = 256


class Join:
    def __init__(self, config: ChunkKernel) -> None:
        self.config = config
        # The CTAs are for each that the chunk kernel has.
        self.ctas, self.cols, self.in_flight = (2, 4, 12) if config.segment else (4, 8, 3)
        self.most_shift = 0 if config.segment else 5

    def launch(self, results: Results, schedule: Any, sizes: Sizes, stream: CUstream) -> None:
        tiles = results.tiles
        height = minimum(tiles.sequences.queries.tokens * tiles.group.value, tiles.shape[0])
        launch(
            self.kernel,
            (results, schedule, height),
            self.config.name_of("join"),
            ctas=self.ctas * sizes.ctas,
            threads=THREADS,
            stream=stream,
            max_number_threads=(self.ctas * THREADS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(self, results: Results, schedule: Any, height: Int32) -> None:
        """The plan is complete before this kernel starts. It waits only for the partials."""
        if const_expr(self.config.arch == 90):
            cute.arch.griddepcontrol_launch_dependents()
        tiles, pieces = results.tiles, results.width // self.cols
        units, threads = (
            schedule.counts()[1] * tiles.kv_heads.value,
            cute.arch.grid_dim()[0] * THREADS,
        )
        tasks, shift = units * height * pieces, Int32(0)
        while (shift < self.most_shift) & (tasks << shift + 1 <= threads) & (tasks > 0):
            shift += 1
        warp = cute.arch.block_idx()[0] * THREADS + 32 * ptx.warp()
        for first in cutlass.range(warp, tasks << shift, threads, unroll=1):
            task = (first + ptx.lane()) >> shift
            rest = quotient(task, pieces)
            row = quotient(rest, units)  # the rows that exist come first
            number, kv_head = tiles.kv_heads.divmod(rest - row * units)
            record = schedule.merge(number)
            item, col = tiles.item(record, kv_head), self.cols * (task - rest * pieces)
            place, exists = results.place(item, row)
            exists &= task < tasks
            self.wait()
            count = select(exists, record.splits, 0)
            own, slots = results.partial(item.slot, row), tiles.slots(item.q_len)
            pitch = results.partial(tiles.kv_heads.value * slots, 0) - results.partials
            sums = self.merge(results, (own, pitch), col, count, Int32(1) << shift)
            leads = exists & (ptx.lane() & (Int32(1) << shift) - 1 == 0)
            self.write(results, sums, (*place[:3], col), leads)
        self.wait()  # or the kernel after this one would not wait for the one before

    def wait(self) -> None:
        if self.config.arch == 90:
            cute.arch.griddepcontrol_wait()

    @cute.jit
    def merge(self, results: Results, rows: tuple, col: Index, count: Index, lanes: Index) -> Sums:
        """`rows` is the address of the first partial's, and the pitch."""
        sums = Sums.empty(self.cols)
        for start in cutlass.range(ptx.lane() & lanes - 1, count, self.in_flight * lanes, unroll=1):
            numbers = [start + i * lanes for i in range(self.in_flight)]
            sums = sums.with_partials(rows[0], rows[1], numbers, count, (col, results.width))
        distance = Int32(1)
        while distance < lanes:
            sums, distance = sums.merged(sums.of_lane_at(distance)), 2 * distance
        return sums

    def write(self, results: Results, sums: Sums, at: tuple[Index, ...], wanted: Flag) -> None:
        values, lse = sums.normalised(results.sinks, at[2])
        values = values if results.gain is None else [value * results.gain for value in values]
        words = [
            ptx.pack(results.out.element_type, *values[i : i + 2]) for i in range(0, self.cols, 2)
        ]
        address = gmem.address_of(results.out, (*at[:3], 0)) + Int64(2 * at[3])
        ptx.store(address, words, when=wanted & (at[3] < results.out.shape[3]))
        write_lse(results.lse, lse, at, wanted & (at[3] == 0))
