"""`ListBlocks` where only the device knows the lengths: for packed sequences, and on a cache.

Packed rows have a list for each of `SeqlenInfo`'s slots.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from cute_kernels.attention.kernels.block_info import band_of
from cute_kernels.attention.kernels.block_sparse import ListBlocks
from cute_kernels.attention.kernels.coords import BlockStart
from cute_kernels.attention.kernels.mask import Band
from cute_kernels.attention.kernels.params import Options, Window
from cute_kernels.attention.kernels.seqlen import SeqlenInfo, Sequences
from cute_kernels.device import gmem
from cute_kernels.device.integers import Index, select


@dataclass(frozen=True)
class Sides:
    rows: SeqlenInfo
    cols: SeqlenInfo
    window: Window


class ListPackedBlocks(ListBlocks):
    def extent(self, q_len: Index, k_len: Any, window: Window, options: Options) -> Sides:
        q, k = SeqlenInfo(q_len, options.cu_seqlens_q), SeqlenInfo(k_len, options.cu_seqlens_k)
        return Sides(k, q, window) if self.config.transposed else Sides(q, k, window)

    def locate(
        self, extent: Any, batch: Index, head: Index, slot: Index
    ) -> tuple[Band, BlockStart]:
        rows, row = extent.rows.locate(batch, slot, self.config.tile[0])
        cols = select(extent.rows.is_real(rows.batch), extent.cols.sequence(rows.batch).length, 0)
        band = band_of(extent.window, rows.length, cols, self.config.transposed)
        return band, BlockStart(rows.batch, head, row, 0, rows.length, cols)


@dataclass(frozen=True)
class Cached:
    sequences: Sequences
    window: Window


class ListCachedBlocks(ListBlocks):
    def arguments(self) -> tuple[Any, ...]:
        lists, q_len, capacity, *rest = super().arguments()
        return lists, q_len, (capacity, gmem.fake_tensor("int32", 1, align=1), Int32(0)), *rest

    def extent(self, q_len: Index, k_len: Any, window: Window, options: Options) -> Cached:
        capacity, lengths, added = k_len
        shape = lengths.shape[0], q_len
        return Cached(Sequences.of(shape, capacity, lengths, added, options), window)

    def locate(
        self, extent: Any, batch: Index, head: Index, slot: Index
    ) -> tuple[Band, BlockStart]:
        queries, row = extent.sequences.queries.locate(batch, slot, self.config.tile[0])
        q_len, k_len = queries.length, extent.sequences.keys_of(queries).length
        corner = BlockStart(queries.batch, head, row, 0, q_len, k_len, first_query=k_len - q_len)
        return band_of(extent.window, q_len, k_len, False), corner
