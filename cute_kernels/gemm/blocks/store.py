"""An accumulator's way out to global memory.

All kinds write a `gmem.matrices` view, take a tile's origin as (row, col, *batch), and drop
whatever lies outside the matrix. Each warp stores its own warp tile, so no warp waits for another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int16, Int32, Int64, const_expr, cute

from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Flag, Index, minimum, select
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.device.tma import TensorMap
from cute_kernels.gemm.blocks.fragments import Accumulator


@dataclass(frozen=True)
class TmaStore:
    """Hopper: a warp puts pieces of 16 rows by `span` bytes into its buffers, for TMA to send.

    The last piece is sent whole, so a warp tile that is no multiple of that must end at or beyond
    the matrix's right edge.
    """

    map: TensorMap
    slots: Constexpr[int]
    edge: "DirectStore"  # TMA clips rows at multiples of 16 bytes only
    right: Index | None = None
    policy: Int64 | None = None  # from `tma.l2_policy`
    adds: Constexpr[bool] = False  # only for whole vectors, in all rows and columns

    @staticmethod
    def of(edge: "DirectStore", slots: int, span: int = 128) -> "TmaStore":
        return TmaStore(TensorMap.of(edge.matrices, 16, span), slots, edge)

    def until(self, end: Index | None) -> "TmaStore":
        """Drops the rows from `end` on."""
        return replace(self, edge=self.edge.until(end))

    def left_of(self, right: Index) -> "TmaStore":
        """Drops the columns from `right` on, a multiple of 16 within a warp tile's last 64."""
        return replace(self, edge=self.edge.left_of(right), right=right)

    def allocate(self, smem: SharedMemory, warps: int, warp: Index) -> SmemTile:
        """This warp's buffers."""
        return _buffers(
            smem, self.edge.matrices, self.map.span, warps * self.slots, warp * self.slots
        )

    @cute.jit
    def write(self, acc: Accumulator, origin: Sequence[Index], buffers: SmemTile) -> None:
        if const_expr(self.edge.end is not None):
            if self.edge.holds_rows(acc, origin) & (self.edge.splits_vector(acc, origin) ^ True):
                self._send(acc, origin, buffers)
            else:
                self.edge.write(acc, origin)
        elif const_expr(self.edge.whole_vectors):
            self._send(acc, origin, buffers)
        elif self.edge.splits_vector(acc, origin):
            self.edge.write_runs(acc, origin, 1)
        else:
            self._send(acc, origin, buffers)

    def _send(self, acc: Accumulator, origin: Sequence[Index], buffers: SmemTile) -> None:
        warp_tile = acc.warp_tile
        row, col, *batch = origin
        cols = range(0, warp_tile.cols, buffers.width)
        pieces = [(strip, start) for strip in range(warp_tile.strips) for start in cols]
        for i, (strip, start) in enumerate(pieces):
            buffer = buffers.stage(i % self.slots)
            if i == 0 or i >= self.slots:
                cute.arch.cp_async_bulk_wait_group(self.slots - 1 if i else 0, read=True)
                cute.arch.sync_warp()
            _fill(self.edge.matrices.element_type, buffer, acc, strip, start)
            top = row + warp_tile.first_row + strip * warp_tile.pitch
            left = col + warp_tile.first_col + start
            is_inner = self.right is None or start < warp_tile.cols - 64
            is_whole = is_inner or left + buffer.width <= self.right
            self.send_buffer(buffer, (top, left, *batch), is_whole)
        if self.right is not None:
            self._write_last_columns(acc, origin, buffers.width)

    def send_buffer(self, buffer: SmemTile, corner: Sequence[Index], when: Flag = True) -> None:
        """Once this warp has filled it."""
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            tma.store(self.map.address, corner, buffer.address, when, self.policy, self.adds)
        cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def _write_last_columns(self, acc: Accumulator, origin: Sequence[Index], piece: int) -> None:
        warp_tile = acc.warp_tile
        if (self.right - origin[1]) & (piece - 1) != 0:
            last = acc.piece(0, warp_tile.strips * warp_tile.pitch, warp_tile.cols - 64, 64)
            self.edge.write_vectors(last, origin)

    def finish(self) -> None:
        """Before the warp exits: its buffers must outlive TMA's reads."""
        cute.arch.cp_async_bulk_wait_group(0, read=True)


def _buffers(
    smem: SharedMemory, matrices: cute.Tensor, span: int, count: int, first: Index
) -> SmemTile:
    itemsize = gmem.itemsize(matrices)
    return smem.tile(16, span // itemsize, count, itemsize=itemsize, span=span).stage(first)


def _fill(dtype: Any, buffer: SmemTile, acc: Accumulator, strip: int, start: int) -> None:
    lane = ptx.lane()
    width = min(buffer.width, acc.warp_tile.cols - start)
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
class ColumnStore:
    """Hopper, for a 16-bit output with contiguous columns: squares leave transposed, by TMA."""

    map: TensorMap
    matrices: cute.Tensor  # of the transpose
    squares: Constexpr[int]  # that a warp has buffers for
    right: Index | None = None

    @staticmethod
    def of(matrices: cute.Tensor, squares: int) -> "ColumnStore":
        return ColumnStore(TensorMap.of(matrices, 16, 32), matrices, squares)

    def left_of(self, right: Index) -> "ColumnStore":
        return replace(self, right=right)

    def allocate(self, smem: SharedMemory, warps: int, warp: Index) -> SmemTile:
        return _buffers(smem, self.matrices, 32, self.squares * warps, self.squares * warp)

    def finish(self) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def write(self, acc: Accumulator, origin: Sequence[Index], buffers: SmemTile) -> None:
        warp_tile, (row, col, *batch), lane = acc.warp_tile, origin, ptx.lane()
        starts = range(0, warp_tile.cols, 16 * self.squares)
        for strip, start in product(range(warp_tile.strips), starts):
            count = min(self.squares, (warp_tile.cols - start) // 16)
            squares = [(buffers.stage(i), start + 16 * i) for i in range(count)]
            self.finish()
            cute.arch.sync_warp()
            for buffer, first in squares:
                address = buffer.address_of((lane & 7) + (lane >> 4) * 8, lane & 8)
                words = acc.square(self.matrices.element_type, strip, first)
                ptx.store_matrices(address, words, transposed=True)
            cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                for buffer, first in squares:
                    line = col + warp_tile.first_col + first
                    corner = (line, row + warp_tile.first_row + strip * warp_tile.pitch, *batch)
                    wanted = self.right is None or line < self.right
                    tma.store(self.map.address, corner, buffer.address, wanted)
            cute.arch.cp_async_bulk_commit_group()


@dataclass(frozen=True)
class RowStore:
    """Hopper, for rows at any alignment: a piece passes through a buffer and leaves row by row.

    An instruction then writes 32 neighbours, where one from the accumulator would touch eight rows.
    """

    plain: "DirectStore"

    @property
    def matrices(self) -> cute.Tensor:
        return self.plain.matrices

    def until(self, end: Index) -> "RowStore":
        return RowStore(self.plain.until(end))

    def left_of(self, right: Index) -> "RowStore":
        return RowStore(self.plain.left_of(right))

    def allocate(self, smem: SharedMemory, warps: int, warp: Index) -> SmemTile:
        return _buffers(smem, self.matrices, 128, warps, warp)

    def finish(self) -> None:
        pass

    def write(self, acc: Accumulator, origin: Sequence[Index], buffer: SmemTile) -> None:
        warp_tile, (row, col, *batch) = acc.warp_tile, origin
        strips, cols = range(warp_tile.strips), range(0, warp_tile.cols, buffer.width)
        for strip, start in product(strips, cols):
            cute.arch.sync_warp()
            _fill(self.matrices.element_type, buffer, acc, strip, start)
            cute.arch.sync_warp()
            top = row + warp_tile.first_row + strip * warp_tile.pitch
            left = col + warp_tile.first_col + start
            for offset in range(0, min(buffer.width, warp_tile.cols - start), 32):
                self._copy(buffer, offset, (top, left + offset + ptx.lane(), *batch))

    @cute.jit
    def _copy(self, buffer: SmemTile, offset: int, corner: Sequence[Index]) -> None:
        kind = Int16 if const_expr(buffer.itemsize == 2) else Int32
        address = gmem.address_of(self.matrices, corner)
        pitch = self.matrices.stride[0] * buffer.itemsize
        rows = select(corner[1] < self.matrices.shape[1], self.plain.height - corner[0], 0)
        for first in cutlass.range(0, 16, 8, unroll=1):
            values = _read_column(buffer, first, offset + ptx.lane(), kind)
            for i in cutlass.range_constexpr(8):
                ptx.store(address, [values[i]], when=first + i < rows)
                address += pitch


def _read_column(buffer: SmemTile, first: Index, col: Index, kind: Any) -> list[Any]:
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

    def left_of(self, right: Index) -> "DirectStore":
        """Drops the columns from `right` on."""
        rows, cols, *batch = self.matrices.shape
        layout = cute.make_layout((rows, minimum(cols, right), *batch), stride=self.matrices.stride)
        return replace(self, matrices=cute.make_tensor(self.matrices.iterator, layout))

    def holds_rows(self, acc: Accumulator, origin: Sequence[Index]) -> Flag:
        return origin[0] + acc.warp_tile.first_row + acc.warp_tile.height <= self.height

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
            self.write_vectors(acc, origin)
        elif self.splits_vector(acc, origin):
            self.write_runs(acc, origin, 1)
        else:
            self.write_vectors(acc, origin)

    def splits_vector(self, acc: Accumulator, origin: Sequence[Index]) -> Flag:
        """Whether the matrix ends within this warp tile, and there within a group of 8."""
        if self.whole_vectors:
            return False
        width = self.matrices.shape[1]
        return (width & 7 != 0) & (origin[1] + acc.warp_tile.first_col + acc.warp_tile.cols > width)

    @cute.jit
    def clear(self, origin: Sequence[Index], rows: int) -> None:
        """By one warp: zeros in whole rows of 16-bit elements. Needs `whole_vectors`."""
        lane, width = ptx.lane(), self.matrices.shape[1]
        first, end = origin[0] + (lane >> 3), minimum(origin[0] + rows, self.height)
        pitch = 4 * self.matrices.stride[0] * gmem.itemsize(self.matrices)
        for col in cutlass.range((lane & 7) * 8, width, 64, unroll=1):
            address = gmem.address_of(self.matrices, (first, col, *origin[2:]))
            for row in cutlass.range(first, end, 16, unroll=1):
                for i in cutlass.range_constexpr(4):
                    ptx.store(address, [0] * 4, when=row + 4 * i < end)
                    address += pitch

    def write_vectors(self, acc: Accumulator, origin: Sequence[Index]) -> None:
        if self.matrices.element_type is Float32:
            self.write_runs(acc, origin, 2)
            return
        warp_tile, dtype, quad = acc.warp_tile, self.matrices.element_type, ptx.lane() & 3
        for r in warp_tile.thread_rows:
            row = origin[0] + warp_tile.row(r)
            col = origin[1] + warp_tile.first_col + 8 * quad
            address = gmem.address_of(self.matrices, (row, col, *origin[2:]))
            room = select(row < self.height, self.matrices.shape[1] - col, 0)
            write_row(dtype, acc.row(r), address, room)

    def write_runs(self, acc: Accumulator, origin: Sequence[Index], run: int) -> None:
        """Each thread stores its own elements, `run` neighbours at a time."""
        warp_tile, dtype = acc.warp_tile, self.matrices.element_type
        for r in warp_tile.thread_rows:
            row, col = origin[0] + warp_tile.row(r), origin[1] + warp_tile.col(0)
            address: Int64 = gmem.address_of(self.matrices, (row, col, *origin[2:]))
            room = select(row < self.height, self.matrices.shape[1] - col, 0)
            for c in warp_tile.thread_cols[::run]:
                offset = c // 2 * 8 + c % 2
                values = [_round(dtype, acc[r, c + i]) for i in range(run)]
                ptx.store(
                    address + offset * dtype.width // 8 * self.matrices.stride[1],
                    values,
                    when=offset < room,
                )


def write_row(dtype: Any, values: list[Float32], address: Int64, room: Index) -> None:
    """By a quad, in 16 bits. Lane `q` has the `address` of column `8 * q`, and its `room`."""
    words = [ptx.pack(dtype, *values[c : c + 2]) for c in range(0, len(values), 2)]
    for j in range(0, len(words), 4):
        group = words[j : j + 4]
        inside = (8 * j < room) & (True if len(group) == 4 else ptx.lane() & 3 < len(group))
        ptx.store(address + 16 * j, transpose_in_quad((group * 2)[:4]), when=inside)


def _round(dtype: Any, value: Float32) -> Float32 | Int16:
    return value if dtype is Float32 else Int16(ptx.pack(dtype, value, value))


def transpose_in_quad(words: list[Int32]) -> list[Int32]:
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
