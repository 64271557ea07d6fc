"""dQ in a pass that holds keys: the fp32 sums that every tile adds to, and Hopper's product.

The sums are (batch, heads, dim / 16, 16 * queries): each band of 16 columns holds its squares of 16
queries one after another, and each square its values in the order in which a warp adds them
fastest. That is register by register on Ampere. Hopper computes the transpose and adds vectors, so
there it is lane by lane, for 8 queries at a time.
"""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cute_kernels.attention.kernels.backward.turns import Turns
from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Flag, Index, minimum, select
from cute_kernels.device.pipeline import PingPong
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment, WarpTile
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import TmaPipeline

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
        warp_tile = acc.warp_tile
        for strip, col in warp_tile.squares():
            row = warp_tile.first_row + strip * warp_tile.pitch
            address, exists = self.place(row, warp_tile.first_col + col)
            address += Int64(4 * ptx.lane())
            for i, at in enumerate(acc.positions(strip, col, 16)):
                ptx.add_to(address + i * 128, acc[at], when=exists)

    def run_of(self, warp_tile: WarpTile) -> tuple[Int64, Index]:
        """Hopper: where a warp tile of the transpose goes, and how many of its bytes do."""
        address, exists = self.place(warp_tile.first_col, warp_tile.first_row)
        queries = minimum((self.queries - warp_tile.first_col + 7) & ~7, warp_tile.cols)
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
    """Hopper: a warp tile of the transpose into shared memory, as it will be added."""
    address = buffer + 16 * ptx.lane()
    for first in range(0, acc.warp_tile.cols, 8):
        ptx.store(address + first * QUERY_BYTES, [acc[at] for at in acc.positions(0, first, 8)])


@dataclass(frozen=True)
class LateDq:
    """Hopper's product for dQ, which runs one step behind the others.

    It sums over both warpgroups' keys, so dS goes through shared memory. By the next step the other
    warpgroup has long written its half, and neither waits for the other.

    It is computed as dQᵀ = Kᵀ·dSᵀ. The queries are then columns, of which a product takes any
    multiple of 8, where rows come in 64s.
    """

    mma: Wgmma
    dscores: SmemTile  # keys by queries, in two stages
    buffer: Int32  # this warp's, from which TMA adds to the sums
    address: cute.Tensor  # in registers: where the dQ that is still due goes, and its bytes
    size: cute.Tensor
    turns: Turns | None

    @staticmethod
    def of(mma: Wgmma, dscores: SmemTile, buffer: Int32, turns: Turns | None) -> "LateDq":
        """A product with nothing due reads junk, and none of it is added."""
        address, size = (cute.make_rmem_tensor(1, kind) for kind in (Int64, Int32))
        address.fill(0)
        size.fill(0)
        return LateDq(mma, dscores, buffer, address, size, turns)

    def prepare(self) -> None:
        """Before each of this warpgroup's turns on the tensor cores."""
        if self.turns:
            self.turns.hand_on()
            self.turns.look(self.address[0], self.size[0] > 0)

    def start(self, step: Index, keys: SmemTile) -> Accumulator:
        """For the block before `step`, whose `keys` these are."""
        dq, dscores = self.mma.accumulator(), self.dscores.stage(~step & 1)
        self.mma.issue(dq, replace(keys, width=self.mma.shape[0]).T, dscores)
        return dq

    def keep(self, step: Index, dscores: Fragment) -> None:
        dscores.store(self.dscores.stage(step & 1), stmatrix=True)
        cute.arch.fence_view_async_shared()

    def stage(self, dq: Accumulator) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        write_run(dq, self.buffer)

    @cute.jit
    def send(self) -> None:
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        if self.size[0] > 0:
            self._write(self.address[0], self.size[0])
        cute.arch.cp_async_bulk_commit_group()

    def _write(self, address: Int64, size: Int32) -> None:
        if self.turns:
            self.turns.take(address)
        is_first = self.turns is not None and self.turns.is_first
        with cute.arch.elect_one():
            if self.turns:
                tma.store_bytes(address, self.buffer, size, when=is_first)
            tma.add_bytes(address, self.buffer, size, when=is_first ^ True)

    def aim(self, sums: Sums, rank: Index) -> None:
        """At this step's block, once the last one's dQ is sent."""
        if self.turns:
            self.turns.aim(rank)
        self.address[0], self.size[0] = sums.run_of(self.mma.warp_tile)

    def settle(self, step: Index, keys: TmaPipeline, number: Index, ping_pong: PingPong) -> None:
        """Ends what is due in a turn of its own, and releases the `number`-th work tile's keys."""
        self.prepare()
        ping_pong.wait()
        dq = self.start(step, keys[number])
        ping_pong.pass_on()
        Wgmma.wait(dq)
        keys.release(number)
        self.stage(dq)
        self.send()
        self.size[0] = 0
