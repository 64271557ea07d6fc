"""The fp32 sums of dQ, to which every tile of keys adds.

They are (batch, heads, strips, 16 * dim): each strip of 16 queries holds its groups of 8 columns
one after another, and each group its 128 values in the order in which a warp can add them fastest.
That is lane by lane on Hopper, which adds vectors, and register by register on Ampere, which does
not.
"""

from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, select
from cute_kernels.gemm.blocks.fragments import Accumulator, Share

GROUP_BYTES = 16 * 8 * 4


@dataclass(frozen=True)
class Sums:
    """Those of one block of queries."""

    tensor: cute.Tensor
    at: tuple[Index, ...]  # batch, head, first row
    queries: Index  # that the sequence has from there on

    def add_directly(self, acc: Accumulator) -> None:
        for strip in range(acc.share.strips):
            address, room = self.place(acc.share, strip)
            address += Int64(4 * ptx.lane())
            for j, values in enumerate(_groups(acc, strip)):
                start = j * GROUP_BYTES
                for i, value in enumerate(values):
                    ptx.add_to(address + start + i * 128, value, when=start < room)

    def place(self, share: Share, strip: int) -> tuple[Int64, Index]:
        """Where a strip goes, and how many bytes there are from there to its end."""
        row, offset = share.first_row + strip * share.pitch, share.first_col * 16
        address = gmem.address_of(self.tensor, (*self.at[:2], (self.at[2] + row) >> 4, offset))
        return address, select(row < self.queries, (self.tensor.shape[3] - offset) * 4, 0)


def _groups(acc: Accumulator, strip: int) -> list[list[Float32]]:
    cols = range(0, acc.share.cols, 8)
    return [[acc[at] for at in acc.positions(strip, col, 8)] for col in cols]


def write_strip(acc: Accumulator, buffer: Int32) -> None:
    """Hopper: into shared memory, as it will be added."""
    address = buffer + 16 * ptx.lane()
    for j, values in enumerate(_groups(acc, 0)):
        ptx.store(address + j * GROUP_BYTES, values)


def read_group(address: Int64, arch: int) -> list[Float32]:
    """This lane's four values of the group at `address`."""
    if arch == 90:
        return ptx.load(address + Int64(16 * ptx.lane()), Float32, 4)
    return [ptx.load(address + Int64(4 * ptx.lane()) + 128 * i, Float32)[0] for i in range(4)]
