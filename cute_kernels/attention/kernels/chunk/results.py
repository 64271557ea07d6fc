"""Where an item's rows go: to the output, or as partials to the workspace, for `join`."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int64, cute

from cute_kernels.attention.kernels.chunk.tiles import Item, Tiles
from cute_kernels.attention.kernels.decode.config import STATE
from cute_kernels.attention.kernels.partials import write_lse, write_state
from cute_kernels.attention.kernels.softmax import INFINITY, Scale, Softmax, add_sink, scale_rows
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, select
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.store import write_row


@dataclass(frozen=True)
class Results:
    tiles: Tiles
    out: cute.Tensor
    lse: cute.Tensor  # may be empty
    sinks: Any
    gain: Any  # of dropout
    partials: Int64  # (slots, rows of a tile, width + STATE)
    width: Constexpr[int]

    @property
    def row_bytes(self) -> int:
        return 4 * (self.width + STATE)

    def softmax(self, scale: Scale, warp_tile: WarpTile) -> Softmax:
        """One that keeps all that `finish` writes."""
        return Softmax.empty(scale, warp_tile)

    def partial(self, slot: Index, row: Index) -> Int64:
        return self.partials + Int64(slot * self.tiles.shape[0] + row) * self.row_bytes

    def place(self, item: Item, row: Index) -> tuple[tuple[Index, ...], Flag]:
        """In the output, and whether the row exists."""
        token, head = self.tiles.row(item, row)
        return self.tiles.sides(item)[0].place(token, head), token < item.q_len

    @cute.jit
    def finish(self, softmax: Softmax, warp_tile: WarpTile, item: Item) -> list[Float32]:
        """Writes the LSE or the partials' state, and returns the factors for the output's rows."""
        factors, lse = softmax.finish()
        if item.slot >= 0:
            self._write_states(softmax, warp_tile, item)
        return self._with_sinks(factors, lse, warp_tile, item)

    @cute.jit
    def write(self, out: Accumulator, item: Item, factors: list[Float32]) -> None:
        if item.slot >= 0:
            self._write_partials(out, item)
        else:
            self._write_rows(out, item, factors)

    @cute.jit
    def write_empty(self, item: Item, exponent: Float32) -> None:
        """By one warp: the result of an item without blocks."""
        is_partial = item.slot >= 0
        size = select(is_partial, 4 * self.width, 2 * self.out.shape[3])
        for row in cutlass.range(ptx.lane(), self.tiles.shape[0], 32, unroll=1):
            place, exists = self.place(item, row)
            start = select(
                is_partial, self.partial(item.slot, row), gmem.address_of(self.out, place)
            )
            for offset in cutlass.range(0, select(exists, size, 0), 16, unroll=1):
                ptx.store(start + Int64(offset), [0] * 4)
            state = [Float32(-INFINITY), Float32(0.0), exponent, Float32(0.0)]
            ptx.store(start + Int64(size), state, when=exists & is_partial)
            write_lse(self.lse, Float32(-INFINITY), place, exists & (item.slot < 0))
        cute.arch.sync_warp()

    def _with_sinks(self, factors: Any, lse: Any, warp_tile: WarpTile, item: Item) -> list[Float32]:
        for r in warp_tile.thread_rows:
            place, exists = self.place(item, ptx.here(warp_tile.row(r)))
            if self.sinks is not None:
                lse[r], left = add_sink(lse[r], gmem.read(self.sinks, [place[2]]))
                factors[r] *= left
            if self.gain is not None:
                factors[r] *= self.gain
            write_lse(self.lse, lse[r], place, exists & (item.slot < 0) & (ptx.lane() & 3 == 0))
        return factors

    def _write_states(self, softmax: Softmax, warp_tile: WarpTile, item: Item) -> None:
        for r, row_sum in enumerate(softmax.row_sums()):
            row = ptx.here(warp_tile.row(r))
            end, exists = self.partial(item.slot, row) + 4 * self.width, self.place(item, row)[1]
            write_state(end, softmax.row_max[r], row_sum, softmax.scale.exponent, exists)

    def _write_partials(self, out: Accumulator, item: Item) -> None:
        for r in out.warp_tile.thread_rows:
            row = ptx.here(out.warp_tile.row(r))
            address = self.partial(item.slot, row) + Int64(4 * out.warp_tile.col(0))
            exists = self.place(item, row)[1]
            for c in out.warp_tile.thread_cols[::2]:
                ptx.store(address + 16 * c, [out[r, c], out[r, c + 1]], when=exists)

    def _write_rows(self, out: Accumulator, item: Item, factors: list[Float32]) -> None:
        scale_rows(out, factors)
        col = out.warp_tile.first_col + 8 * (ptx.lane() & 3)
        for r in out.warp_tile.thread_rows:
            place, exists = self.place(item, ptx.here(out.warp_tile.row(r)))
            address = gmem.address_of(self.out, place) + Int64(2 * col)
            room = select(exists, self.out.shape[3] - col, 0)
            write_row(self.out.element_type, out.row(r), address, room)
