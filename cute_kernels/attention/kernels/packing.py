"""Numbering the valid tokens of a batch, and moving rows by those numbers, on every architecture.

A token's index is its place in the flattened batch, `batch * seq_len + position`.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, const_expr, cute

from cute_kernels.attention.kernels.config import ROW_PIECES, MoveKernel, ScanKernel
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, ceil_div, minimum, quotient, remainder, select
from cute_kernels.device.launch import launch

THREADS = 256
UNUSED = -1


class Scan:
    """Two launches with a warp for each chunk of tokens: one counts, and the next one places."""

    def __init__(self, config: ScanKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        results = (gmem.fake_tensor(dtype, 1) for dtype in ("int32", "int32", "int64"))
        return gmem.fake_tensor(self.config.dtype, 2, align=1), *results

    @cute.jit
    def __call__(
        self,
        valid: cute.Tensor,
        counts: cute.Tensor,
        cu_seqlens: cute.Tensor,
        indices: cute.Tensor,
        stream: CUstream,
    ) -> None:
        name, ctas = self.config.name, counts.shape[0]
        launch(self.count, (valid, counts), name, ctas, 32, stream)
        launch(self.place, (valid, counts, cu_seqlens, indices), name, ctas, 32, stream)

    @cute.kernel
    def count(self, valid: cute.Tensor, counts: cute.Tensor) -> None:
        (start, end), count = _chunk(valid, counts), Int32(0)
        for token in cutlass.range(start + ptx.lane(), end, 32, unroll=1):
            count += Int32(_is_valid(valid, token))
        count = ptx.over_warp("add", count)
        _write(counts, cute.arch.block_idx()[0], count, ptx.lane() == 0)

    @cute.kernel
    def place(
        self, valid: cute.Tensor, counts: cute.Tensor, cu_seqlens: cute.Tensor, indices: cute.Tensor
    ) -> None:
        lane, chunk = ptx.lane(), cute.arch.block_idx()[0]
        before, total = Int32(0), Int32(0)
        for other in cutlass.range(lane, counts.shape[0], 32, unroll=4):
            count = gmem.read(counts, [other])
            before, total = before + select(other < chunk, count, 0), total + count
        before, total = ptx.over_warp("add", before), ptx.over_warp("add", total)
        batch, seq_len = valid.shape
        _write(cu_seqlens, batch, total, (chunk == 0) & (lane == 0))

        start, end = _chunk(valid, counts)
        for first in cutlass.range(start, end, 32, unroll=1):
            token = first + lane
            exists = token < end
            kept = exists & _is_valid(valid, token)
            keepers = Int32(cute.arch.vote_ballot_sync(kept))
            rank = before + Int32(cute.arch.popc(keepers & ptx.low_bits(lane)))
            before += Int32(cute.arch.popc(keepers))
            # Each padding token marks one of the rows that are left over.
            row = select(kept, rank, total + (token - rank))
            _write(indices, row, Int64(select(kept, token, UNUSED)), exists)
            opens = exists & (remainder(token, seq_len) == 0)
            _write(cu_seqlens, quotient(token, seq_len), rank, opens)


def _chunk(valid: cute.Tensor, counts: cute.Tensor) -> tuple[Int32, Int32]:
    """The first token of this block, and the end of its tokens."""
    tokens = valid.shape[0] * valid.shape[1]
    size = ceil_div(tokens, counts.shape[0])
    start = cute.arch.block_idx()[0] * size
    return start, minimum(start + size, tokens)


def _is_valid(valid: cute.Tensor, token: Int32) -> Flag:
    return gmem.read(valid, _split(token, valid)) != 0


def _split(token: Int32, padded: cute.Tensor) -> tuple[Int32, Int32]:
    return quotient(token, padded.shape[1]), remainder(token, padded.shape[1])


def _write(vector: cute.Tensor, index: Int32, value: Any, when: Flag) -> None:
    ptx.store(gmem.address_of(vector, [index]), [value], when=when)


class Move:
    """Copies bytes, so every dtype is the same to it, and padding is never read."""

    def __init__(self, config: MoveKernel) -> None:
        self.config = config
        self.words = max(config.piece_bytes // 4, 1)
        self.access = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[config.piece_bytes]

    def arguments(self) -> tuple[Any, ...]:
        rows = (gmem.fake_tensor("uint8", rank, align=1) for rank in (3, 2))
        return *rows, gmem.fake_tensor(self.config.index_dtype, 1, align=1), Int32(0)

    @cute.jit
    def __call__(
        self,
        padded: cute.Tensor,
        packed: cute.Tensor,
        indices: cute.Tensor,
        shift: Int32,
        stream: CUstream,
    ) -> None:
        threads = Int64(packed.shape[0]) << Int64(shift)
        launch(
            self.kernel,
            (padded, packed, indices, shift),
            self.config.name,
            ctas=Int32((threads + (THREADS - 1)) // THREADS),
            threads=THREADS,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, padded: cute.Tensor, packed: cute.Tensor, indices: cute.Tensor, shift: Int32
    ) -> None:
        thread = Int64(cute.arch.block_idx()[0]) * THREADS + cute.arch.thread_idx()[0]
        row, sharers = thread >> Int64(shift), Int32(1) << shift
        if row < Int64(packed.shape[0]):
            token = Int64(gmem.read(indices, [Int32(row)]))
            used = (token >= 0) & (token < Int64(padded.shape[0] * padded.shape[1]))
            in_padded = gmem.address_of(padded, (*_split(Int32(token), padded), 0))
            in_packed = gmem.address_of(packed, (Int32(row), 0))
            first = Int32(thread) & (sharers - 1)
            if const_expr(self.config.scatter):
                self.copy(in_packed, in_padded, packed.shape[1], first, sharers, used, used)
            else:
                self.copy(in_padded, in_packed, packed.shape[1], first, sharers, used, True)

    def copy(
        self,
        source: Int64,
        destination: Int64,
        size: Int32,
        first: Int32,
        step: Int32,
        reads: Flag,
        writes: Flag,
    ) -> None:
        """A thread's pieces of a row of `size` bytes. It writes zeros where it does not read."""
        offsets = [Int64(first + i * step) * self.config.piece_bytes for i in range(ROW_PIECES)]
        load = f"ld.global.{self.access} {ptx.operands(0, self.words)}, [${self.words}];"
        store = f"st.global.{self.access} [$0], {ptx.operands(1, self.words)};"
        zeros = [Int32(0)] * self.words
        pieces = [
            ptx.asm(load, [source + offset], updates=zeros, when=(offset < Int64(size)) & reads)
            for offset in offsets
        ]
        for offset, piece in zip(offsets, pieces, strict=True):
            ptx.asm(store, [destination + offset, *piece], when=(offset < Int64(size)) & writes)
