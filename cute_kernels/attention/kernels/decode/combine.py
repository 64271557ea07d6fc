"""Merges each row's partials into the output. The lengths alone decide in which order.

A warp takes some columns of one row. Its lanes form subwarps with four columns to a lane; the
subwarps take the partials in turn, and then merge with each other.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int16, Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.decode.config import DecodeKernel
from cute_kernels.attention.kernels.partials import Sums
from cute_kernels.attention.kernels.seqlen import SeqlenInfo
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, ceil_div, minimum
from cute_kernels.device.launch import launch

WARPS = 4
IN_FLIGHT = 5  # partials that a lane loads at once


@dataclass(frozen=True)
class Merger:
    out: cute.Tensor
    lse: cute.Tensor  # may be empty
    sinks: Any
    lanes: Divisor  # of a subwarp
    groups: Divisor  # of columns, one for each warp
    width: Constexpr[int]  # of the output in a partial

    @staticmethod
    def of(out: cute.Tensor, lse: cute.Tensor, sinks: Any, lanes: Index, width: int) -> "Merger":
        groups = Divisor.of(ceil_div(out.shape[3], 4 * lanes))
        return Merger(out, lse, sinks, Divisor.of(lanes), groups, width)

    @cute.jit
    def merge(self, first: Int64, pitch: Int64, count: Index, place: tuple, group: Index) -> None:
        """`count` partials, `pitch` bytes apart, into the row at `place` of the output."""
        subwarp, lane = self.lanes.divmod(ptx.lane())
        col, subwarps = 4 * (group * self.lanes.value + lane), self.lanes.divmod(Int32(32))[0]
        sums, cols = Sums.empty(4), (minimum(col, self.width - 4), self.width)
        for start in cutlass.range(0, count, IN_FLIGHT * subwarps, unroll=1):
            numbers = [start + subwarp + i * subwarps for i in range(IN_FLIGHT)]
            sums = sums.with_partials(first, pitch, numbers, count, cols)
        distance = self.lanes.value
        while distance < 32:
            sums, distance = sums.merged(sums.of_lane_at(distance)), 2 * distance
        if subwarp == 0:
            self._write(sums, (*place[:3], col))

    def _write(self, sums: Sums, at: tuple[Index, ...]) -> None:
        (batch, token, head, col), out = at, self.out
        values, lse = sums.normalised(self.sinks, head)
        for i, value in enumerate(values):
            rounded = Int16(ptx.pack(out.element_type, value, value))
            address = gmem.address_of(out, (batch, token, head, col + i))
            ptx.store(address, [rounded], when=col + i < out.shape[3])
        wanted = (col == 0) & (self.lse.shape[2] > 0)
        ptx.store(gmem.address_of(self.lse, (batch, head, token)), [lse], when=wanted)


class Combine:
    def __init__(self, config: DecodeKernel) -> None:
        self.config = config

    def launch(self, tensors: Any, merger: Merger, queries: SeqlenInfo, stream: CUstream) -> None:
        partials, owners = tensors.partials, tensors.owners
        _, heads, tokens, _ = partials.shape
        # The carve-out is the decode kernel's, so that the SMs need not switch.
        launch(
            self.kernel,
            (partials, owners, merger, queries, Divisor.of(heads), Divisor.of(tokens)),
            self.config.combine_name,
            ctas=ceil_div(owners.shape[0] * tokens * heads * merger.groups.value, WARPS),
            threads=32 * WARPS,
            stream=stream,
            preferred_smem_carveout=100,
            use_pdl=self.config.arch == 90,
        )

    @cute.kernel
    def kernel(
        self,
        partials: cute.Tensor,
        owners: cute.Tensor,
        merger: Merger,
        queries: SeqlenInfo,
        heads: Divisor,
        tokens: Divisor,
    ) -> None:
        rest, group = merger.groups.divmod(cute.arch.block_idx()[0] * WARPS + ptx.warp())
        rest, head = heads.divmod(rest)
        batch, token = tokens.divmod(rest)
        if const_expr(self.config.arch == 90):
            # The next kernel can then take over each SM as soon as the decode kernel leaves it.
            cute.arch.griddepcontrol_launch_dependents()
            cute.arch.griddepcontrol_wait()
        sequence, exists = queries.sequence(batch), batch < owners.shape[0]
        if const_expr(queries.offsets is not None):
            exists &= (token < sequence.length) & (sequence.length <= tokens.value)
        if exists:
            first, last = ptx.load(gmem.address_of(owners, (batch, 0)), Int32, 2)
            address = gmem.address_of(partials, (batch + first, head, token, 0))
            place = sequence.place(token, head)
            merger.merge(address, 4 * partials.stride[0], last + 1 - first, place, group)
