"""Hopper's product for dQ, which runs one step behind the others.

It sums over both warpgroups' keys, so dS goes through shared memory. By the next step the other
warpgroup has long written its half, and neither waits for the other.
"""

from dataclasses import dataclass, replace

from cutlass import Int32, Int64, cute

from cute_kernels.attention.dq_sums import GROUP_BYTES, Sums, write_strip
from cute_kernels.device import tma
from cute_kernels.device.integers import Index, minimum
from cute_kernels.device.smem import Tile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma


@dataclass(frozen=True)
class LateDq:
    mma: Wgmma
    dscores: Tile  # two stages
    buffer: Int32  # this warp's, from which TMA adds to the sums
    address: cute.Tensor  # in registers: where the dQ that is still due goes, and its bytes
    size: cute.Tensor

    @staticmethod
    def of(mma: Wgmma, dscores: Tile, buffer: Int32) -> "LateDq":
        """The product before the first step reads junk, and none of it is added."""
        address, size = (cute.make_rmem_tensor(1, kind) for kind in (Int64, Int32))
        address.fill(0)
        size.fill(0)
        return LateDq(mma, dscores, buffer, address, size)

    def start(self, step: Index, keys: Tile) -> Accumulator:
        """For the block before `step`, whose `keys` these are."""
        dq, dscores = self.mma.accumulator(), self.dscores.stage(~step & 1)
        self.mma.issue(dq, dscores.T, replace(keys, width=self.mma.shape[1]))
        return dq

    def keep(self, step: Index, dscores: Fragment) -> None:
        """The next `send` makes them visible to the tensor cores."""
        dscores.store(self.dscores.stage(step & 1), stmatrix=True)

    def stage(self, dq: Accumulator) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        write_strip(dq, self.buffer)

    @cute.jit
    def send(self) -> None:
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        if self.size[0] > 0:
            with cute.arch.elect_one():
                tma.add_bytes(self.address[0], self.buffer, self.size[0])
        cute.arch.cp_async_bulk_commit_group()

    def aim(self, sums: Sums) -> None:
        """At this step's block, once the last one's dQ is sent."""
        self.address[0], room = sums.place(self.mma.share, 0)
        self.size[0] = minimum(room, self.mma.cols // 8 * GROUP_BYTES)
