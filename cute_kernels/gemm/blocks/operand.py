"""An input's way from global to shared memory, one tile at a time.

Both kinds read a `gmem.matrices` view, take a tile's origin as (line, offset, *batch), and give
zeros for whatever lies outside the matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Constexpr, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from cute_kernels.device import gmem, ptx
from cute_kernels.device.barriers import Ring
from cute_kernels.device.integers import Index, clamp, quotient, remainder, select
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.device.tma import TensorMap
from cute_kernels.gemm.blocks.sizes import round_up


@dataclass(frozen=True)
class TmaOperand:
    """Hopper: one warp asks TMA for the tile, and a barrier counts the bytes that arrive.

    When `ctas` CTAs of a cluster need the same tile, each fetches a part of its lines for all.
    """

    map: TensorMap
    lines: Constexpr[int]
    width: Constexpr[int]
    ctas: Constexpr[int]

    @staticmethod
    def of(matrices: cute.Tensor, lines: int, width: int, ctas: int = 1) -> "TmaOperand":
        shared = ctas > 1
        op = cpasync.CopyBulkTensorTileG2SMulticastOp if shared else cpasync.CopyBulkTensorTileG2SOp
        return TmaOperand(TensorMap.of(op(), matrices, lines // ctas, 128), lines, width, ctas)

    def allocate(self, smem: SharedMemory, stages: int) -> Tile:
        return smem.tile(self.lines, self.width, stages)

    def load(self, tile: Tile, origin: Sequence[Index], barrier: Int32) -> None:
        line, offset, *batch = origin
        skip = cute.arch.block_idx_in_cluster() * self.map.lines if self.ctas > 1 else 0
        for panel in range(tile.panels):
            address = tile.address + panel * tile.panel_bytes + skip * tile.span
            corner = (line + skip, offset + panel * tile.panel_width, *batch)
            self.map.load(address, corner, barrier, self.ctas)


@dataclass(frozen=True)
class Stream:
    """A `TmaOperand` with stages and barriers of its own."""

    operand: TmaOperand
    tiles: Tile
    ring: Ring

    def initialize(self) -> None:
        self.operand.map.prefetch()
        self.ring.initialize()

    def __getitem__(self, step: Index) -> Tile:
        return self.tiles.stage(self.ring.stage(step))

    def load(self, step: Index, origin: Sequence[Index]) -> None:
        self.operand.load(self[step], origin, self.ring.acquire(step, self.tiles.nbytes))

    def wait(self, step: Index) -> Tile:
        self.ring.wait(step)
        return self[step]

    def release(self, step: Index) -> None:
        self.ring.release(step)


@dataclass(frozen=True)
class AsyncOperand:
    """Ampere: all `threads` copy 16 bytes at a time with `cp.async`.

    The caller waits for the copies. With `whole_vectors`, it promises a width that is a multiple of 8.
    """

    matrices: cute.Tensor
    lines: Constexpr[int]
    width: Constexpr[int]
    threads: Constexpr[int]
    whole_vectors: Constexpr[bool] = False

    @property
    def span(self) -> int:
        return 128 if round_up(self.width, 32) % 64 == 0 else 64

    def allocate(self, smem: SharedMemory, stages: int = 1) -> Tile:
        return smem.tile(self.lines, self.width, stages, span=self.span)

    def load(self, tile: Tile, origin: Sequence[Index]) -> None:
        thread = cute.arch.thread_idx()[0]
        chunks = tile.span // 16
        line, offset = quotient(thread, chunks), remainder(thread, chunks) * 8
        first_line, first_offset, *batch = origin
        corner = (first_line + line, first_offset + offset, *batch)
        source = gmem.address_of(self.matrices, corner)
        pitch = Int64(self.matrices.stride[0]) * tile.itemsize
        lines_left, width_left = (self.matrices.shape[i] - corner[i] for i in (0, 1))
        per_pass = self.threads // chunks
        for across in range(0, tile.lines, per_pass):
            wanted = True if across + per_pass <= tile.lines else line < tile.lines - across
            for along in range(0, tile.width, tile.panel_width):
                inside = across < lines_left
                if self.whole_vectors:
                    size = inside & (along < width_left)
                else:
                    size = select(inside, clamp((width_left - along) * tile.itemsize, 0, 16), 0)
                destination = tile.address_of(line, offset, (across, along))
                ptx.copy_async(destination, source + along * tile.itemsize, size, when=wanted)
            source += per_pass * pitch


def wait_for_copies() -> None:
    """By all threads: everyone's `AsyncOperand` loads have landed."""
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_threads()
