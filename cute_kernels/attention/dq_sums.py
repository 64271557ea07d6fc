"""The fp32 sums of dQ, to which every tile of keys adds.

They are (batch, heads, dim / 16, 16 * queries): each band of 16 columns holds its squares of 16
queries one after another, and each square its values in the order in which a warp adds them
fastest. That is register by register on Ampere. Hopper computes the transpose and adds vectors, so
there it is lane by lane, for 8 queries at a time.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, minimum, select
from cute_kernels.gemm.blocks.fragments import Accumulator, Share

QUERY_BYTES = 16 * 4  # in one band


@dataclass(frozen=True)
class Sums:
    """Those from one query on."""

    tensor: cute.Tensor
    at: tuple[Index, ...]  # batch, head, first row
    queries: Index  # that the sequence has from there on

    def place(self, row: Index, col: Index) -> tuple[Int64, Flag]:
        """The address of these queries in this band, and whether they exist."""
        at = *self.at[:2], col >> 4, (self.at[2] + row) * 16
        exists = (row < self.queries) & (at[2] < self.tensor.shape[2])
        return gmem.address_of(self.tensor, at), exists

    def add_directly(self, acc: Accumulator) -> None:
        """Ampere: from the registers."""
        share = acc.share
        for strip, col in share.squares():
            row = share.first_row + strip * share.pitch
            address, exists = self.place(row, share.first_col + col)
            address += Int64(4 * ptx.lane())
            for i, at in enumerate(acc.positions(strip, col, 16)):
                ptx.add_to(address + i * 128, acc[at], when=exists)

    def run_of(self, share: Share) -> tuple[Int64, Index]:
        """Hopper: where a warp's share of the transpose goes, and how many of its bytes do."""
        address, exists = self.place(share.first_col, share.first_row)
        queries = minimum((self.queries - share.first_col + 7) & ~7, share.cols)
        return address, select(exists, queries * QUERY_BYTES, 0)

    def clear_square(self, col: Index) -> None:
        address = self.place(0, col)[0] + Int64(16 * ptx.lane())
        for first in (0, 8):
            ptx.store(address + first * QUERY_BYTES, [0] * 4)

    def read_square(self, col: Index, scale: Float32, dtype: Any, arch: int) -> list[Float32]:
        """Times `scale`, in the order of `Accumulator.positions`. It may be rounded to `dtype`."""
        address, lane = self.place(0, col)[0], Int64(ptx.lane())
        if arch == 80:
            return [ptx.load(address + 4 * lane + 128 * i, Float32)[0] * scale for i in range(8)]
        runs = [ptx.load(address + 16 * lane + first * QUERY_BYTES, Float32, 4) for first in (0, 8)]
        words = [
            ptx.pack(dtype, run[i] * scale, run[i + 1] * scale) for i in (0, 2) for run in runs
        ]
        return [value for word in words for value in ptx.unpack(dtype, ptx.transpose(word))]


def write_run(acc: Accumulator, buffer: Int32) -> None:
    """Hopper: a warp's share of the transpose into shared memory, as it will be added."""
    address = buffer + 16 * ptx.lane()
    for first in range(0, acc.share.cols, 8):
        ptx.store(address + first * QUERY_BYTES, [acc[at] for at in acc.positions(0, first, 8)])
