"""The fp32 sums of dQ, to which every tile of keys adds.

They are (batch, heads, strips, 16 * dim): each strip of 16 queries holds its groups of 8 columns
one after another, and each group its 128 values in the order in which a warp can add them fastest.
That is lane by lane on Hopper, which adds vectors, and register by register on Ampere, which does
not.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Index, minimum
from cute_kernels.gemm.blocks.fragments import Accumulator

GROUP_BYTES = 16 * 8 * 4


def _place(
    sums: cute.Tensor, acc: Accumulator, origin: Sequence[Index], strip: int
) -> tuple[Int64, Index]:
    """Where a strip of `acc` goes, and how many bytes there are from there to its row's end."""
    share = acc.share
    index = (origin[0] + share.first_row + strip * share.pitch) >> 4
    address = gmem.address_of(sums, (origin[3], origin[2], index, share.first_col * 16))
    return address, (sums.shape[3] - share.first_col * 16) * 4 * Int32(index < sums.shape[2])


def _groups(acc: Accumulator, strip: int) -> list[list[Float32]]:
    cols = range(0, acc.share.cols, 8)
    return [[acc[at] for at in acc.positions(strip, col, 8)] for col in cols]


def add_directly(sums: cute.Tensor, acc: Accumulator, origin: Sequence[Index]) -> None:
    for strip in range(acc.share.strips):
        address, room = _place(sums, acc, origin, strip)
        address += Int64(4 * ptx.lane())
        for j, values in enumerate(_groups(acc, strip)):
            for i, value in enumerate(values):
                ptx.add_to(address + j * GROUP_BYTES + i * 128, value, when=j * GROUP_BYTES < room)


@cute.jit
def add_by_tma(sums: cute.Tensor, acc: Accumulator, origin: Sequence[Index], buffers: Any) -> None:
    """Through the warp's own `TmaStore` buffers, for an accumulator of one strip."""
    address, room = _place(sums, acc, origin, 0)
    _stage(acc, buffers.address)
    if room > 0:
        tma.add_bytes(address, buffers.address, minimum(room, acc.share.cols // 8 * GROUP_BYTES))
        cute.arch.cp_async_bulk_commit_group()


def _stage(acc: Accumulator, buffer: Int32) -> None:
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()
    for j, values in enumerate(_groups(acc, 0)):
        ptx.store(buffer + 16 * ptx.lane() + j * GROUP_BYTES, values)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()


def read_group(address: Int64, arch: int) -> list[Float32]:
    """This lane's four values of the group at `address`."""
    if arch == 90:
        return ptx.load(address + Int64(16 * ptx.lane()), Float32, 4)
    return [ptx.load(address + Int64(4 * ptx.lane()) + 128 * i, Float32)[0] for i in range(4)]
