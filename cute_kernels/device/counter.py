"""Counters in global memory that comes uncleared, since clearing it would take another launch.

A counter holds `TAG` plus its count. Any other value counts as 0, and the last to count takes the
tag off again. Each call has memory of its own, so streams and graphs never share a counter.
"""

from cutlass import Boolean, Int32, Int64, Uint64, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index, select

TAG = 0x7FD3_7FA9_FFB5_C600  # as floats of any width, NaNs that no arithmetic gives
LATE, OUT = 1 << 10, 1 << 11  # see `all_run`
PATIENCE = 6000  # clocks


@cute.jit
def tag(counter: Int64, most: Index) -> None:
    """By one thread, before it first counts. It leaves a count below `most` as it is."""
    found = _read(counter)
    if Uint64(found - Int64(TAG)) >= Uint64(Int64(most)):
        _exchange(counter, found, Int64(TAG))


@cute.jit
def claim(counter: Int64, claims: Index, is_first: Flag) -> Int32:
    """By a whole warp: how many claims came before. The kernel must make exactly `claims`."""
    before = Int32(0)
    if ptx.lane() == 0:
        if is_first:
            tag(counter, claims)
        before = _count(_add(counter, 1))
        _clear(counter, when=before == claims - 1)
    return cute.arch.make_warp_uniform(before)


@cute.jit
def all_run(counter: Int64, workers: Index) -> Boolean:
    """By a whole warp of each of under `LATE` workers: whether they all began at about one time.

    They count themselves in, and the first to lose patience marks the count as `LATE`. Nobody can
    do so once it is full, so all get the same answer. Then they count themselves out.
    """
    found = Int64(0)
    if ptx.lane() == 0:
        tag(counter, (workers + 1) * OUT)
        found, start = _add(counter, 1) + 1, _clock()
        while _count(found) & (OUT - 1) < workers:
            if _clock() - start < PATIENCE:
                found = _read(counter)
            else:
                seen = _exchange(counter, found, found + LATE)
                found = select(seen == found, found + LATE, seen)
        _clear(counter, when=_count(_add(counter, OUT)) >= (workers - 1) * OUT)
    return cute.arch.make_warp_uniform(_count(found)) & LATE == 0


@cute.jit
def contend(flag: Int64, wanted: Flag, defers: Flag, patience: Index) -> Int64:
    """By each of two whole warps, of which the first wins. One `defers` to the other for a while.

    Both pass the answer on to `came_second`.
    """
    if wanted & defers:
        start = _clock()
        while (_read(flag) != TAG) & (_clock() - start < patience):
            ptx.asm("nanosleep.u32 200;")
        cute.arch.sync_warp()
    text, leads = "atom.relaxed.gpu.global.exch.b64 $0, [$1], $2;", wanted & (ptx.lane() == 0)
    return ptx.asm(text, [flag, Int64(TAG)], updates=[Int64(0)], when=leads)[0]


def came_second(flag: Int64, answer: Int64) -> Boolean:
    _clear(flag, when=answer == TAG)
    return cute.arch.vote_any_sync(answer == TAG)


def _count(value: Int64) -> Int32:
    return Int32(value - Int64(TAG))


def _read(counter: Int64) -> Int64:
    return ptx.asm("ld.relaxed.gpu.global.b64 $0, [$1];", [counter], [Int64])[0]


def _add(counter: Int64, amount: int) -> Int64:
    return ptx.asm(f"atom.relaxed.gpu.global.add.u64 $0, [$1], {amount};", [counter], [Int64])[0]


def _exchange(counter: Int64, old: Int64, new: Int64) -> Int64:
    text = "atom.relaxed.gpu.global.cas.b64 $0, [$1], $2, $3;"
    return ptx.asm(text, [counter, old, new], [Int64])[0]


def _clear(counter: Int64, when: Flag) -> None:
    ptx.asm("st.relaxed.gpu.global.b64 [$0], 0;", [counter], when=when)


def _clock() -> Int32:
    return ptx.asm("mov.u32 $0, %clock;", [], [Int32])[0]
