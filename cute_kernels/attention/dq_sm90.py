"""Hopper's product for dQ, which runs one step behind the others.

It sums over both warpgroups' keys, so dS goes through shared memory. By the next step the other
warpgroup has long written its half, and neither waits for the other.

It is computed as dQᵀ = Kᵀ·dSᵀ. The queries are then columns, of which a product takes any multiple
of 8, where rows come in 64s.
"""

from dataclasses import dataclass, replace

from cutlass import Int32, Int64, cute

from cute_kernels.attention.dq_sums import Sums, write_run
from cute_kernels.device import tma
from cute_kernels.device.barriers import Turns
from cute_kernels.device.integers import Index
from cute_kernels.device.smem import Tile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment
from cute_kernels.gemm.blocks.mma import Wgmma
from cute_kernels.gemm.blocks.operand import Stream


@dataclass(frozen=True)
class LateDq:
    mma: Wgmma
    dscores: Tile  # keys by queries, in two stages
    buffer: Int32  # this warp's, from which TMA adds to the sums
    address: cute.Tensor  # in registers: where the dQ that is still due goes, and its bytes
    size: cute.Tensor

    @staticmethod
    def of(mma: Wgmma, dscores: Tile, buffer: Int32) -> "LateDq":
        """A product with nothing due reads junk, and none of it is added."""
        address, size = (cute.make_rmem_tensor(1, kind) for kind in (Int64, Int32))
        address.fill(0)
        size.fill(0)
        return LateDq(mma, dscores, buffer, address, size)

    def start(self, step: Index, keys: Tile) -> Accumulator:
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
            with cute.arch.elect_one():
                tma.add_bytes(self.address[0], self.buffer, self.size[0])
        cute.arch.cp_async_bulk_commit_group()

    def aim(self, sums: Sums) -> None:
        """At this step's block, once the last one's dQ is sent."""
        self.address[0], self.size[0] = sums.run_of(self.mma.share)

    def settle(self, step: Index, keys: Stream, number: Index, turns: Turns) -> None:
        """Ends what is due in a turn of its own, and releases the `number`-th job's keys."""
        turns.wait()
        dq = self.start(step, keys[number])
        turns.pass_on()
        Wgmma.wait(dq)
        keys.release(number)
        self.stage(dq)
        self.send()
        self.size[0] = 0
