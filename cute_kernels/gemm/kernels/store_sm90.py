"""Hopper: a tile's results wait in registers, and leave during the next tile's first products.

All SMs end their tiles at once, and L2 takes their results more slowly than they come. Rounded, the
results need half an accumulator's registers, so the next K loop need not wait for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cutlass
from cutlass import Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag, Index
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment, WarpTile
from cute_kernels.gemm.blocks.store import TmaStore

PIECE = 64  # columns that leave in one step


@dataclass(frozen=True)
class LateStore:
    store: TmaStore
    results: Fragment
    state: cute.Tensor  # in registers: how many pieces wait, then their tile's origin
    may_wait: Flag = False

    @staticmethod
    def of(store: TmaStore, warp_tile: WarpTile) -> "LateStore":
        matrices = store.edge.matrices
        state = cute.make_rmem_tensor(1 + cute.rank(matrices), Int32)
        late = LateStore(store, Fragment.empty(matrices.element_type, warp_tile), state)
        late.clear()
        return late

    @property
    def pieces(self) -> int:
        return self.results.warp_tile.cols // PIECE

    def before(self, steps: Index) -> "LateStore":
        """For a tile after which a K loop of `steps` will call `send`."""
        return replace(self, may_wait=steps >= self.pieces)

    def left_of(self, right: Index) -> "LateStore":
        return replace(self, store=self.store.left_of(right))

    def clear(self) -> None:
        """After the K loop. It also shows the compiler that the registers are free."""
        self.state.fill(0)
        self.results.words.fill(0)

    @cute.jit
    def write(self, acc: Accumulator, origin: Sequence[Index], buffers: SmemTile) -> None:
        if self.may_wait & (self.store.edge.splits_vector(acc, origin) ^ True):
            self._keep(acc, origin)
        else:
            self.store.write(acc, origin, buffers)

    @cute.jit
    def send(self, piece: Index, buffer: SmemTile) -> None:
        """In each step of the K loop."""
        if piece < self.state[0]:
            self.store.finish()
            cute.arch.sync_warp()
            for i in cutlass.range_constexpr(self.pieces):
                if piece == i:
                    self._fill(buffer, i * PIECE)
            self.store.send_buffer(buffer, self._corner(piece))

    def _keep(self, acc: Accumulator, origin: Sequence[Index]) -> None:
        self.results.convert(acc)
        for i, value in enumerate((self.pieces, *origin)):
            self.state[i] = Int32(value)

    def _fill(self, buffer: SmemTile, start: int) -> None:
        lane = ptx.lane()
        for col in range(0, PIECE, 16):
            address = buffer.address_of(lane & 15, (lane >> 4) * 8, (0, col))
            ptx.store_matrices(address, self.results.square(0, start + col))

    def _corner(self, piece: Index) -> tuple[Index, ...]:
        row, col, *batch = (self.state[i] for i in range(1, cute.size(self.state)))
        warp_tile = self.results.warp_tile
        return row + warp_tile.first_row, col + warp_tile.first_col + piece * PIECE, *batch
