"""An accumulator's way out to global memory.

All kinds write a `gmem.matrices` view, take a tile's origin as (row, col, *batch), and drop
whatever lies outside the matrix. Each warp stores its own share, so no warp waits for another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int16, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, minimum, select
from cute_kernels.device.smem import SharedMemory, Tile
from cute_kernels.device.tma import TensorMap
from cute_kernels.gemm.blocks.fragments import Accumulator


@dataclass(frozen=True)
class TmaStore:
    """Hopper: a warp puts pieces of 16 rows by `span` bytes into its buffers, for TMA to send.

    The last piece is sent whole, so a share that is no multiple of that must end at or beyond
    the matrix's right edge.
    """

    map: TensorMap
    slots: Constexpr[int]
    edge: "DirectStore"  # TMA clips rows at multiples of 16 bytes only

    @staticmethod
    def of(edge: "DirectStore", slots: int, span: int = 128) -> "TmaStore":
        op = cpasync.CopyBulkTensorTileS2GOp()
        return TmaStore(TensorMap.of(op, edge.matrices, 16, span), slots, edge)

    def until(self, end: Index | None) -> "TmaStore":
        """Drops the rows from `end` on. Needs `whole_vectors`."""
        return replace(self, edge=self.edge.until(end))

    def allocate(self, smem: SharedMemory, warps: int, warp: Index) -> Tile:
        """This warp's buffers."""
        return _buffers(
            smem, self.edge.matrices, self.map.span, warps * self.slots, warp * self.slots
        )

    @cute.jit
    def write(self, acc: Accumulator, origin: Sequence[Index], buffers: Tile) -> None:
        if const_expr(self.edge.end is not None):
            if origin[0] + acc.share.first_row + acc.share.height <= self.edge.end:
                self._send(acc, origin, buffers)
            else:
                self.edge.write(acc, origin)
        elif const_expr(self.edge.whole_vectors):
            self._send(acc, origin, buffers)
        elif self.edge.splits_vector(acc, origin):
            self.edge.write_runs(acc, origin, 1)
        else:
            self._send(acc, origin, buffers)

    def _send(self, acc: Accumulator, origin: Sequence[Index], buffers: Tile) -> None:
        share = acc.share
        row, col, *batch = origin
        cols = range(0, share.cols, buffers.width)
        pieces = [(strip, start) for strip in range(share.strips) for start in cols]
        for i, (strip, start) in enumerate(pieces):
            buffer = buffers.stage(i % self.slots)
            if i == 0 or i >= self.slots:
                cute.arch.cp_async_bulk_wait_group(self.slots - 1 if i else 0, read=True)
                cute.arch.sync_warp()
            _fill(self.map.dtype, buffer, acc, strip, start)
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            corner = (row + share.first_row + strip * share.pitch, col + share.first_col + start)
            self.map.store(buffer.address, (*corner, *batch))
            cute.arch.cp_async_bulk_commit_group()

    def finish(self) -> None:
        """Before the warp exits: its buffers must outlive TMA's reads."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)


def _buffers(
    smem: SharedMemory, matrices: cute.Tensor, span: int, count: int, first: Index
) -> Tile:
    itemsize = gmem.itemsize(matrices)
    return smem.tile(16, span // itemsize, count, itemsize=itemsize, span=span).stage(first)


def _fill(dtype: Any, buffer: Tile, acc: Accumulator, strip: int, start: int) -> None:
    lane = ptx.lane()
    width = min(buffer.width, acc.share.cols - start)
    if dtype is Float32:
        for r, c in acc.positions(strip, start, width)[::2]:
            step = (r % 2 * 8, c * 4 - start)
            address = buffer.address_of(lane >> 2, (lane & 3) * 2, step)
            ptx.store(address, [acc[r, c], acc[r, c + 1]])
    else:
        for col in range(0, width, 16):
            address = buffer.address_of(lane & 15, (lane >> 4) * 8, (0, col))
            ptx.store_matrices(address, acc.square(dtype, strip, start + col))


@dataclass(frozen=True)
class RowStore:
    """Hopper, for rows at any alignment: a piece passes through a buffer and leaves row by row.

    An instruction then writes 32 neighbours, where one from the accumulator would touch eight rows.
    """

    matrices: cute.Tensor

    def allocate(self, smem: SharedMemory, warps: int, warp: Index) -> Tile:
        return _buffers(smem, self.matrices, 128, warps, warp)

    def finish(self) -> None:
        pass

    def write(self, acc: Accumulator, origin: Sequence[Index], buffer: Tile) -> None:
        share, (row, col, *batch) = acc.share, origin
        for strip, start in product(range(share.strips), range(0, share.cols, buffer.width)):
            cute.arch.sync_warp()
            _fill(self.matrices.element_type, buffer, acc, strip, start)
            cute.arch.sync_warp()
            corner = (row + share.first_row + strip * share.pitch, col + share.first_col + start)
            for offset in range(0, min(buffer.width, share.cols - start), 32):
                self._copy(buffer, offset, (corner[0], corner[1] + offset + ptx.lane(), *batch))

    @cute.jit
    def _copy(self, buffer: Tile, offset: int, corner: Sequence[Index]) -> None:
        kind = Int16 if const_expr(buffer.itemsize == 2) else Int32
        address, pitch = (
            gmem.address_of(self.matrices, corner),
            self.matrices.stride[0] * buffer.itemsize,
        )
        rows = select(corner[1] < self.matrices.shape[1], self.matrices.shape[0] - corner[0], 0)
        for first in cutlass.range(0, 16, 8, unroll=1):
            values = _read_column(buffer, first, offset + ptx.lane(), kind)
            for i in cutlass.range_constexpr(8):
                ptx.store(address, [values[i]], when=first + i < rows)
                address += pitch


def _read_column(buffer: Tile, first: Index, col: Index, kind: Any) -> list[Any]:
    rows = buffer.rows(first, 8)
    return [ptx.load(rows.address_of(i, col), kind)[0] for i in range(8)]


@dataclass(frozen=True)
class DirectStore:
    """Predicated stores straight from registers, in whole 32-byte sectors. Needs no shared memory.

    With `whole_vectors`, the caller promises a width that is a multiple of 8.
    """

    matrices: cute.Tensor
    whole_vectors: Constexpr[bool] = False
    end: Index | None = None
    aligned: Constexpr[bool] = True  # else any strides will do, and elements go one by one

    def until(self, end: Index | None) -> "DirectStore":
        """Drops the rows from `end` on."""
        return replace(self, end=end)

    @property
    def height(self) -> Index:
        return self.matrices.shape[0] if self.end is None else self.end

    def allocate(self, smem: SharedMemory, warps: int, warp: Index) -> None:
        return None

    def finish(self) -> None:
        pass

    @cute.jit
    def write(self, acc: Accumulator, origin: Sequence[Index], buffers: None = None) -> None:
        if const_expr(not self.aligned):
            self.write_runs(acc, origin, 1)
        elif const_expr(self.whole_vectors):
            self._write_vectors(acc, origin)
        elif self.splits_vector(acc, origin):
            self.write_runs(acc, origin, 1)
        else:
            self._write_vectors(acc, origin)

    def splits_vector(self, acc: Accumulator, origin: Sequence[Index]) -> Flag:
        """Whether the matrix ends within this warp's share, and there within a group of 8."""
        width = self.matrices.shape[1]
        return (width & 7 != 0) & (origin[1] + acc.share.first_col + acc.share.cols > width)

    @cute.jit
    def clear(self, origin: Sequence[Index], rows: int) -> None:
        """By one warp: zeros in whole rows of 16-bit elements. Needs `whole_vectors`."""
        lane, height, width = ptx.lane(), self.height, self.matrices.shape[1]
        for row in cutlass.range(
            origin[0] + (lane >> 3), minimum(origin[0] + rows, height), 4, unroll=1
        ):
            for col in cutlass.range((lane & 7) * 8, width, 64, unroll=1):
                ptx.store(gmem.address_of(self.matrices, (row, col, *origin[2:])), [0] * 4)

    def _write_vectors(self, acc: Accumulator, origin: Sequence[Index]) -> None:
        if self.matrices.element_type is Float32:
            self.write_runs(acc, origin, 2)
            return
        share, dtype, quad = acc.share, self.matrices.element_type, ptx.lane() & 3
        for r in share.thread_rows:
            row = origin[0] + share.row(r)
            col = origin[1] + share.first_col + 8 * quad
            address = gmem.address_of(self.matrices, (row, col, *origin[2:]))
            room = select(row < self.height, self.matrices.shape[1] - col, 0)
            values = acc.row(r)
            words = [ptx.pack(dtype, *values[c : c + 2]) for c in range(0, len(values), 2)]
            for j in range(0, len(words), 4):
                group = words[j : j + 4]
                inside = (8 * j < room) & (True if len(group) == 4 else quad < len(group))
                ptx.store(address + 16 * j, _transpose_in_quad((group * 2)[:4]), when=inside)

    def write_runs(self, acc: Accumulator, origin: Sequence[Index], run: int) -> None:
        """Each thread stores its own elements, `run` neighbours at a time."""
        share, dtype = acc.share, self.matrices.element_type
        for r in share.thread_rows:
            row, col = origin[0] + share.row(r), origin[1] + share.col(0)
            address: Int64 = gmem.address_of(self.matrices, (row, col, *origin[2:]))
            room = select(row < self.height, self.matrices.shape[1] - col, 0)
            for c in share.thread_cols[::run]:
                offset = c // 2 * 8 + c % 2
                values = [_round(dtype, acc[r, c + i]) for i in range(run)]
                ptx.store(
                    address + offset * dtype.width // 8 * self.matrices.stride[1],
                    values,
                    when=offset < room,
                )


def _round(dtype: Any, value: Float32) -> Float32 | Int16:
    return value if dtype is Float32 else Int16(ptx.pack(dtype, value, value))


def _transpose_in_quad(words: list[Int32]) -> list[Int32]:
    """Gives lane `q` of a quad everyone's word `q`: eight neighbouring columns."""
    for distance, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
        upper = (ptx.lane() & distance) != 0
        for low, high in pairs:
            got = cute.arch.shuffle_sync_bfly(select(upper, words[low], words[high]), distance)
            words[low], words[high] = (
                select(upper, got, words[low]),
                select(upper, words[high], got),
            )
    return words
