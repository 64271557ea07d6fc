"""Counters in global memory that comes uncleared, since clearing it would take another launch.

A counter holds `TAG` plus its count. Any other value counts as 0, and the last to count takes the
tag off again. Each call has memory of its own, so streams and graphs never share a counter.
"""

from cutlass import Int32, Int64, Uint64, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index

TAG = 0x7FD3_7FA9_FFB5_C600  # as floats of any width, NaNs that no arithmetic gives


@cute.jit
def tag(counter: Int64, most: Index) -> None:
    """By one thread, before it first counts. It leaves a count below `most` as it is."""
    found = ptx.asm("ld.relaxed.gpu.global.b64 $0, [$1];", [counter], [Int64])[0]
    if Uint64(found - Int64(TAG)) >= Uint64(Int64(most)):
        text = "atom.relaxed.gpu.global.cas.b64 $0, [$1], $2, $3;"
        ptx.asm(text, [counter, found, Int64(TAG)], [Int64])


@cute.jit
def claim(counter: Int64, claims: Index, is_first: Flag) -> Int32:
    """By a whole warp: how many claims came before. The kernel must make exactly `claims`."""
    before = Int32(0)
    if ptx.lane() == 0:
        if is_first:
            tag(counter, claims)
        (found,) = ptx.asm("atom.relaxed.gpu.global.add.u64 $0, [$1], 1;", [counter], [Int64])
        before = Int32(found - Int64(TAG))
        ptx.asm("st.relaxed.gpu.global.b64 [$0], 0;", [counter], when=before == claims - 1)
    return cute.arch.make_warp_uniform(before)
