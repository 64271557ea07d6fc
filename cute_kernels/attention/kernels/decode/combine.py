"""Merges the partials of the sequences that were cut. The lengths alone decide in which order.

A lane takes four columns of one row. Where a row has many partials, a warp's lanes form subwarps
with the same columns; those take the partials in turn, and then merge with each other.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.decode.config import DecodeKernel, Sizes
from cute_kernels.attention.kernels.decode.formats import write_four
from cute_kernels.attention.kernels.decode.results import Results
from cute_kernels.attention.kernels.partials import Sums, write_lse
from cute_kernels.attention.kernels.seqlen import SeqlenInfo
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, ceil_div, clamp, minimum, select
from cute_kernels.device.launch import launch

WARPS = 4
IN_FLIGHT = 5  # partials that a lane loads at once


@dataclass(frozen=True)
class Merger:
    results: Results
    queries: SeqlenInfo
    lanes: Divisor  # of a subwarp
    pieces: Divisor  # of a row, with four columns each
    heads: Divisor
    ctas: Divisor  # that a sequence has work for

    @staticmethod
    def of(results: Results, queries: SeqlenInfo, lanes: Index) -> "Merger":
        (_, heads, tokens, _), pieces = results.partials.shape, results.out.shape[3] >> 2
        ctas = ceil_div(tokens * heads * pieces, WARPS * lanes)
        return Merger(results, queries, *map(Divisor.of, (lanes, pieces, heads, ctas)))

    @property
    def jobs(self) -> Index:
        """One for each sequence, or for each split if those are fewer: a split cuts at most one."""
        return minimum(self.results.owners.shape[0], self.results.cut.shape[0])

    @property
    def items(self) -> Index:
        """Of all jobs. A CTA takes one at a time."""
        return self.jobs * self.ctas.value

    @cute.jit
    def sequence_of(self, job: Index, wait: Callable[[], None]) -> Index:
        """Any, for a split that cuts none."""
        sequence, batch = job, self.results.owners.shape[0]
        if self.jobs < batch:
            wait()
            (noted,) = ptx.load(gmem.address_of(self.results.cut, (job,)), Int32)
            sequence = clamp(noted, 0, batch - 1)
        return sequence

    def is_wanted(self, job: Index, first: Index, last: Index) -> Flag:
        """By the owners of the job's sequence."""
        return (first < last) & ((first == job) | (self.jobs == self.results.owners.shape[0]))

    @cute.jit
    def merge(self, first: Int64, pitch: Int64, count: Index, subwarp: Index, col: Index) -> Sums:
        """`count` partials, `pitch` bytes apart. The first subwarp gets the sums."""
        sums, subwarps = Sums.empty(4), self.lanes.divmod(Int32(32))[0]
        for start in cutlass.range(0, count, IN_FLIGHT * subwarps, unroll=1):
            numbers = [start + subwarp + i * subwarps for i in range(IN_FLIGHT)]
            sums = sums.with_partials(first, pitch, numbers, count, (col, self.results.width))
        distance = self.lanes.value
        while distance < 32:
            sums, distance = sums.merged(sums.of_lane_at(distance)), 2 * distance
        return sums

    def write(self, sums: Sums, at: tuple[Index, ...], when: Flag) -> None:
        (_, _, head, col), results = at, self.results
        values, lse = sums.normalised(results.sinks, head)
        write_four(results.out.element_type, values, gmem.address_of(results.out, at), when)
        write_lse(results.lse, lse, at, when & (col == 0))


class Combine:
    def __init__(self, config: DecodeKernel) -> None:
        self.config = config

    def launch(self, results: Results, sizes: Sizes, queries: SeqlenInfo, stream: CUstream) -> None:
        merger = Merger.of(results, queries, sizes.lanes)
        # The next kernel starts only once all these CTAs have. That is worth a few second turns.
        nearly_fit = 2 * merger.items <= 3 * sizes.room
        # The carve-out is the decode kernel's, so that the SMs need not switch.
        launch(
            self.kernel,
            (merger,),
            self.config.combine_name,
            ctas=select(nearly_fit, minimum(merger.items, sizes.room), merger.items),
            threads=32 * WARPS,
            stream=stream,
            min_blocks_per_mp=9,  # 56 registers; see `combine_room`
            preferred_smem_carveout=100,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(self, merger: Merger) -> None:
        if const_expr(self.config.arch == 90):
            # The next kernel can then take over each SM as soon as the decode kernel leaves it.
            cute.arch.griddepcontrol_launch_dependents()
        first, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        for item in cutlass.range(first, merger.items, ctas, unroll=1):
            self.take(merger, *merger.ctas.divmod(item))

    @cute.jit
    def take(self, merger: Merger, job: Index, cta: Index) -> None:
        partials = merger.results.partials
        subwarp, lane = merger.lanes.divmod(ptx.here(ptx.lane()))
        row, piece = merger.pieces.divmod((cta * WARPS + ptx.warp()) * merger.lanes.value + lane)
        token, head = merger.heads.divmod(row)
        batch = merger.sequence_of(job, self.wait)
        owners = gmem.address_of(merger.results.owners, (batch, 0))
        address = gmem.nearest_address(partials, (batch, head, token, 0))  # of split 0
        ptx.prefetch(owners, "L2")  # or ptxas works out these addresses after the wait
        ptx.prefetch(address, "L2")
        self.wait()
        sequence = merger.queries.sequence(batch)
        exists = (token < sequence.length) & (sequence.length <= partials.shape[2])
        first, last = ptx.load(owners, Int32, 2)
        if cute.arch.vote_any_sync(exists & merger.is_wanted(job, first, last)):
            pitch = 4 * partials.stride[0]
            start, count = address + Int64(first) * pitch, last + 1 - first
            sums = merger.merge(start, pitch, count, subwarp, 4 * piece)
            place = *sequence.place(token, head)[:3], 4 * piece
            merger.write(sums, place, when=exists & (subwarp == 0))

    def wait(self) -> None:
        """For the decode kernel. What needs none of its results comes before."""
        if self.config.arch == 90:
            cute.arch.griddepcontrol_wait()
