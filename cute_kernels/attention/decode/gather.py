"""Merges each row's parts into the output, in an order that the lengths alone decide.

A warp takes some columns of one row. Its lanes form teams with four columns to a lane; the teams
take the parts in turn, and then merge with each other.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int16, Int32, Int64, const_expr, cute

from cute_kernels.attention.decode.config import STATE, GatherKernel
from cute_kernels.attention.softmax import INFINITY, add_sink, finite
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, ceil_div, minimum, select

WARPS = 4
IN_FLIGHT = 5  # parts that a lane loads at once


class Sums(NamedTuple):
    """As `Softmax` keeps them. An LSE in their place would round away the total of huge scores."""

    peak: Float32
    total: Float32
    values: tuple[Float32, ...]

    def merged(self, other: "Sums", exponent: Float32) -> "Sums":
        peak = cute.arch.fmax(self.peak, other.peak)
        own, others = (ptx.exp2((x.peak - finite(peak)) * exponent) for x in (self, other))
        pairs = zip((self.total, *self.values), (other.total, *other.values), strict=True)
        total, *values = (own * x + others * y for x, y in pairs)
        return Sums(peak, total, tuple(values))

    def of_lane_at(self, distance: Index) -> "Sums":
        fields = self.peak, self.total, *self.values
        peak, total, *values = (cute.arch.shuffle_sync_bfly(x, distance) for x in fields)
        return Sums(peak, total, tuple(values))


class Gather:
    def __init__(self, config: GatherKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        parts, owners = gmem.fake_tensor("float32", 4), gmem.fake_tensor("int32", 2)
        out, lse = gmem.fake_tensor(self.config.dtype, 4, 2), gmem.fake_tensor("float32", 3, 4)
        sinks = gmem.fake_tensor("float32", 1, 4) if self.config.sinks else None
        return parts, owners, out, lse, Int32(0), sinks

    @cute.jit
    def __call__(
        self,
        parts: cute.Tensor,
        owners: cute.Tensor,
        out: cute.Tensor,
        lse: cute.Tensor,
        lanes: Int32,
        sinks: Any,
        stream: CUstream,
    ) -> None:
        batch, tokens, heads, dim = out.shape
        groups = ceil_div(dim, 4 * lanes)
        divisors = Divisor.of(groups), Divisor.of(heads), Divisor.of(tokens), Divisor.of(lanes)
        self.kernel.set_name_prefix(self.config.name)
        self.kernel(parts, owners, out, lse, sinks, *divisors).launch(
            grid=(ceil_div(batch * tokens * heads * groups, WARPS), 1, 1),
            block=(32 * WARPS, 1, 1),
            preferred_smem_carveout=100,  # as the decode kernel has it
            use_pdl=self.config.arch == 90,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        parts: cute.Tensor,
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
        team, lane = lanes.divmod(ptx.lane())
        col, teams = 4 * (group * lanes.value + lane), lanes.divmod(Int32(32))[0]
        if const_expr(self.config.arch == 90):
            # The next kernel can then take over each SM as soon as the decode kernel leaves it.
            cute.arch.griddepcontrol_launch_dependents()
            cute.arch.griddepcontrol_wait()
        if sequence < out.shape[0]:
            first, last = ptx.load(gmem.address_of(owners, (sequence, 0)), Int32, 2)
            sums, exponent = (
                Sums(Float32(-INFINITY), Float32(0.0), (Float32(0.0),) * 4),
                Float32(1.0),
            )
            for start in cutlass.range(first, last + 1, IN_FLIGHT * teams, unroll=1):
                slots = [sequence + start + team + i * teams for i in range(IN_FLIGHT)]
                sums, exponent = _add_parts(sums, parts, slots, sequence + last, (head, token, col))
            distance = lanes.value
            while distance < 32:
                sums, distance = sums.merged(sums.of_lane_at(distance), exponent), 2 * distance
            if team == 0:
                self.write(sums, exponent, out, lse, sinks, (sequence, token, head, col))

    def write(
        self, sums: Sums, exponent: Float32, out: cute.Tensor, lse: cute.Tensor, sinks: Any, at: Any
    ) -> None:
        sequence, token, head, col = at
        factor = select(sums.total == 0.0, Float32(0.0), cute.arch.rcp_approx(sums.total))
        log_total = ptx.fma(sums.peak, exponent, ptx.log2(sums.total)) * math.log(2)
        if sinks is not None:
            log_total, left = add_sink(log_total, gmem.read(sinks, [head]))
            factor *= left
        for i, value in enumerate(sums.values):
            rounded = Int16(ptx.pack(out.element_type, value * factor, value))
            address = gmem.address_of(out, (sequence, token, head, col + i))
            ptx.store(address, [rounded], when=col + i < out.shape[3])
        wanted = (col == 0) & (lse.shape[2] > 0)
        ptx.store(gmem.address_of(lse, (sequence, head, token)), [log_total], when=wanted)


def _add_parts(
    sums: Sums, parts: cute.Tensor, slots: list[Index], last: Index, at: tuple[Index, ...]
) -> tuple[Sums, Float32]:
    """Those up to the `last` slot. Also gives the exponent, which is the same in all."""
    (head, token, col), width = at, parts.shape[3] - STATE
    rows = [gmem.address_of(parts, (minimum(slot, last), head, token, 0)) for slot in slots]
    states = [ptx.load(row + Int64(4 * width), Float32, 4) for row in rows]
    runs = [ptx.load(row + Int64(4 * minimum(col, width - 4)), Float32, 4) for row in rows]
    for slot, (peak, total, exponent, _), run in zip(slots, states, runs, strict=True):
        part = Sums(select(slot <= last, peak, -INFINITY), total, tuple(run))
        sums = sums.merged(part, exponent)
    return sums, states[0][2]
