"""Merges the partials of the tiles whose keys were split.

A thread takes 8 columns of one row. If threads are to spare, neighbouring lanes share the splits.
Only the device may know how many rows there are, so a fixed number of CTAs take turns.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.chunk.config import ChunkKernel, Sizes
from cute_kernels.attention.kernels.chunk.results import Results
from cute_kernels.attention.kernels.partials import Sums
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, minimum, quotient, select
from cute_kernels.device.launch import launch

THREADS, CTAS = 256, 4  # the second for each that the chunk kernel has
COLS, IN_FLIGHT = 8, 3


class Join:
    def __init__(self, config: ChunkKernel) -> None:
        self.config = config

    def launch(self, results: Results, schedule: Any, sizes: Sizes, stream: CUstream) -> None:
        tiles = results.tiles
        height = minimum(tiles.sequences.queries.tokens * tiles.group.value, tiles.shape[0])
        launch(
            self.kernel,
            (results, schedule, height),
            self.config.name_of("join"),
            ctas=CTAS * sizes.ctas,
            threads=THREADS,
            stream=stream,
            max_number_threads=(CTAS * THREADS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(self, results: Results, schedule: Any, height: Int32) -> None:
        """The plan is complete before this kernel starts. It waits only for the partials."""
        if const_expr(self.config.arch == 90):
            cute.arch.griddepcontrol_launch_dependents()
        tiles, pieces = results.tiles, results.width // COLS
        units, threads = (
            schedule.counts()[1] * tiles.kv_heads.value,
            cute.arch.grid_dim()[0] * THREADS,
        )
        tasks, shift = units * height * pieces, Int32(0)
        while (shift < 5) & (tasks << shift + 1 <= threads) & (tasks > 0):
            shift += 1
        warp = cute.arch.block_idx()[0] * THREADS + 32 * ptx.warp()
        for first in cutlass.range(warp, tasks << shift, threads, unroll=1):
            task = (first + ptx.lane()) >> shift
            rest = quotient(task, pieces)
            row = quotient(rest, units)  # the rows that exist come first
            number, kv_head = tiles.kv_heads.divmod(rest - row * units)
            record = schedule.merge(number)
            item, col = tiles.item(record, kv_head), COLS * (task - rest * pieces)
            place, exists = results.place(item, row)
            exists &= task < tasks
            self.wait()
            count = select(exists, record.splits, 0)
            sums = self.merge(
                results, results.partial(item.slot, row), col, count, Int32(1) << shift
            )
            leads = exists & (ptx.lane() & (Int32(1) << shift) - 1 == 0)
            self.write(results, sums, (*place[:3], col), leads)
        self.wait()  # or the kernel after this one would not wait for the one before

    def wait(self) -> None:
        if self.config.arch == 90:
            cute.arch.griddepcontrol_wait()

    @cute.jit
    def merge(self, results: Results, first: Int64, col: Index, count: Index, lanes: Index) -> Sums:
        pitch = Int64(results.tiles.kv_heads.value * results.tiles.shape[0]) * results.row_bytes
        sums = Sums.empty(COLS)
        for start in cutlass.range(ptx.lane() & lanes - 1, count, IN_FLIGHT * lanes, unroll=1):
            numbers = [start + i * lanes for i in range(IN_FLIGHT)]
            sums = sums.with_partials(first, pitch, numbers, count, (col, results.width))
        distance = Int32(1)
        while distance < lanes:
            sums, distance = sums.merged(sums.of_lane_at(distance)), 2 * distance
        return sums

    def write(self, results: Results, sums: Sums, at: tuple[Index, ...], wanted: Flag) -> None:
        values, lse = sums.normalised(results.sinks, at[2])
        values = values if results.gain is None else [value * results.gain for value in values]
        words = [ptx.pack(results.out.element_type, *values[i : i + 2]) for i in range(0, COLS, 2)]
        address = gmem.address_of(results.out, (*at[:3], 0)) + Int64(2 * at[3])
        ptx.store(address, words, when=wanted & (at[3] < results.out.shape[3]))
        results.write_lse(lse, at, wanted & (at[3] == 0))
