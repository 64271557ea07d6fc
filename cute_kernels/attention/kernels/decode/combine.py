"""Merges each row's partials into the output, in an order that the lengths alone decide.

A warp takes some columns of one row. Its lanes form subwarps with four columns to a lane; the
subwarps take the partials in turn, and then merge with each other.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int16, Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.decode.config import STATE, DecodeKernel
from cute_kernels.attention.kernels.softmax import INFINITY, add_sink, finite
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, ceil_div, minimum, select
from cute_kernels.device.launch import launch

WARPS = 4
IN_FLIGHT = 5  # partials that a lane loads at once


class Sums(NamedTuple):
    """As `Softmax` keeps them. An LSE instead would round away the row sum of huge scores."""

    row_max: Float32
    row_sum: Float32
    values: tuple[Float32, ...]

    def merged(self, other: "Sums", exponent: Float32) -> "Sums":
        row_max = cute.arch.fmax(self.row_max, other.row_max)
        own, others = (ptx.exp2((x.row_max - finite(row_max)) * exponent) for x in (self, other))
        pairs = zip((self.row_sum, *self.values), (other.row_sum, *other.values), strict=True)
        row_sum, *values = (own * x + others * y for x, y in pairs)
        return Sums(row_max, row_sum, tuple(values))

    def of_lane_at(self, distance: Index) -> "Sums":
        fields = self.row_max, self.row_sum, *self.values
        row_max, row_sum, *values = (cute.arch.shuffle_sync_bfly(x, distance) for x in fields)
        return Sums(row_max, row_sum, tuple(values))


class Combine:
    def __init__(self, config: DecodeKernel) -> None:
        self.config = config

    def launch(
        self,
        partials: cute.Tensor,
        owners: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        sinks: Any,
        lanes: Int32,
        stream: CUstream,
    ) -> None:
        batch, tokens, heads, dim = out.shape
        groups = ceil_div(dim, 4 * lanes)
        divisors = Divisor.of(groups), Divisor.of(heads), Divisor.of(tokens), Divisor.of(lanes)
        # The carve-out is the decode kernel's, so that the SMs need not switch.
        launch(
            self.kernel,
            (partials, owners, out, lse, sinks, *divisors),
            self.config.combine_name,
            ctas=ceil_div(batch * tokens * heads * groups, WARPS),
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
        out: cute.Tensor,
        lse: cute.Tensor,
        sinks: Any,
        groups: Divisor,
        heads: Divisor,
        tokens: Divisor,
        lanes: Divisor,
    ) -> None:
        rest, group = groups.divmod(cute.arch.block_idx()[0] * WARPS + ptx.warp())
        rest, head = heads.divmod(rest)
        sequence, token = tokens.divmod(rest)
        subwarp, lane = lanes.divmod(ptx.lane())
        col, subwarps = 4 * (group * lanes.value + lane), lanes.divmod(Int32(32))[0]
        if const_expr(self.config.arch == 90):
            # The next kernel can then take over each SM as soon as the decode kernel leaves it.
            cute.arch.griddepcontrol_launch_dependents()
            cute.arch.griddepcontrol_wait()
        if sequence < out.shape[0]:
            first, last = ptx.load(gmem.address_of(owners, (sequence, 0)), Int32, 2)
            sums = Sums(Float32(-INFINITY), Float32(0.0), (Float32(0.0),) * 4)
            exponent = Float32(1.0)
            for start in cutlass.range(first, last + 1, IN_FLIGHT * subwarps, unroll=1):
                slots = [sequence + start + subwarp + i * subwarps for i in range(IN_FLIGHT)]
                sums, exponent = _add_partials(
                    sums, partials, slots, sequence + last, (head, token, col)
                )
            distance = lanes.value
            while distance < 32:
                sums, distance = sums.merged(sums.of_lane_at(distance), exponent), 2 * distance
            if subwarp == 0:
                self.write(sums, exponent, out, lse, sinks, (sequence, token, head, col))

    def write(
        self, sums: Sums, exponent: Float32, out: cute.Tensor, lse: cute.Tensor, sinks: Any, at: Any
    ) -> None:
        sequence, token, head, col = at
        factor = select(sums.row_sum == 0.0, Float32(0.0), cute.arch.rcp_approx(sums.row_sum))
        row_lse = ptx.fma(sums.row_max, exponent, ptx.log2(sums.row_sum)) * math.log(2)
        if sinks is not None:
            row_lse, left = add_sink(row_lse, gmem.read(sinks, [head]))
            factor *= left
        for i, value in enumerate(sums.values):
            rounded = Int16(ptx.pack(out.element_type, value * factor, value))
            address = gmem.address_of(out, (sequence, token, head, col + i))
            ptx.store(address, [rounded], when=col + i < out.shape[3])
        wanted = (col == 0) & (lse.shape[2] > 0)
        ptx.store(gmem.address_of(lse, (sequence, head, token)), [row_lse], when=wanted)


def _add_partials(
    sums: Sums, partials: cute.Tensor, slots: list[Index], last: Index, at: tuple[Index, ...]
) -> tuple[Sums, Float32]:
    """Those up to the `last` slot. Also gives the exponent, which is the same in all."""
    (head, token, col), width = at, partials.shape[3] - STATE
    rows = [gmem.address_of(partials, (minimum(slot, last), head, token, 0)) for slot in slots]
    states = [ptx.load(row + Int64(4 * width), Float32, 4) for row in rows]
    runs = [ptx.load(row + Int64(4 * minimum(col, width - 4)), Float32, 4) for row in rows]
    for slot, (row_max, row_sum, exponent, _), run in zip(slots, states, runs, strict=True):
        partial = Sums(select(slot <= last, row_max, -INFINITY), row_sum, tuple(run))
        sums = sums.merged(partial, exponent)
    return sums, states[0][2]
