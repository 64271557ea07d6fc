"""How a GEMM's operands get to shared memory, where `blocks.operand` does not suffice.

`Loader` is Hopper's: shared within a cluster, and trimmed at the matrix's edge. Each of the CTAs
that need a tile fetches a part of its lines for all of them. Rows of `a` and columns of `b` that
lie outside the matrix only reach results that are dropped. They are left as they are, since TMA is
much slower at filling in zeros than at loading data.

`RowGather` is Hopper's for an `a` whose rows an index picks, and `Int4Operand` loads a packed
weight on every architecture.

A load starts at (across, k, *batch), where `across` counts the rows of `a` or the columns of `b`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Any, NamedTuple

from cutlass import Constexpr, Int32, Int64, cute

from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Flag, Index, clamp, quotient, remainder, select
from cute_kernels.device.smem import Run, SharedMemory, SmemTile
from cute_kernels.device.tma import TensorMap
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.config import GemmKernel, int4_strip_bytes

MAX_SHARERS = 4
SMALL_OPERAND = 4 << 20  # bytes: takes little of L2, and another kernel may find it there


class Sharers(NamedTuple):
    """The CTAs of a cluster that need the same tile."""

    ctas: Index
    number: Index  # of this one among them
    ranks: Index  # of all, as bits


class Box(NamedTuple):
    map: Int64
    offset: Index  # in the stage
    line: Index  # where it starts in the matrix, at depth 0
    element: Index
    lines: Index
    wanted: Flag


@dataclass(frozen=True)
class Aim:
    """One CTA's loads for a tile, as far as they are the same in every step."""

    boxes: tuple[Box, ...]
    batch: tuple[Index, ...]
    k_major: bool
    nbytes: Index  # that arrive from all sharers
    policy: Int64

    def load(self, address: Int32, k: Index, barrier: Int32, ranks: Index | None) -> None:
        for box in self.boxes:
            place, origin = address + box.offset, self._origin(box, k)
            tma.load(place, box.map, origin, barrier, ranks, box.wanted, self.policy)

    def load_to_l2(self, k: Index) -> None:
        for box in self.boxes:
            tma.load_to_l2(box.map, self._origin(box, k), box.wanted)

    def _origin(self, box: Box, k: Index) -> tuple[Index, ...]:
        if self.k_major:
            return box.line, box.element + k, *self.batch
        return box.line + k, box.element, *self.batch


@dataclass(frozen=True)
class Loader:
    whole: TensorMap
    edge: TensorMap | None  # for the last box of a K-major matrix
    lines: Index  # of a box
    edge_lines: Index
    used: Index  # of the tile's size
    extent: Index  # of the matrix, across K
    policy: Int64
    shape: Constexpr[tuple[int, int]]  # the tile's lines and width
    itemsize: Constexpr[int]

    @staticmethod
    def of(
        matrices: cute.Tensor,
        shape: tuple[int, int],
        k_major: bool,
        used: Index,
        sharers: Index,
        one_pass: Flag,
        kind: Any,
    ) -> "Loader":
        itemsize, extent = gmem.itemsize(matrices), matrices.shape[0 if k_major else 1]
        size = shape[1] * itemsize
        span = gcd(size, 128) if k_major else min(size, 128)
        lines = quotient(used if k_major else shape[0], sharers)
        edge_lines = remainder(extent - 1, lines) + 1
        edge = TensorMap.of(matrices, edge_lines, span, kind) if k_major else None
        whole = TensorMap.of(matrices, lines, span, kind)
        policy = tma.l2_policy(once=one_pass & (gmem.nbytes(matrices) >= SMALL_OPERAND))
        return Loader(whole, edge, lines, edge_lines, Int32(used), extent, policy, shape, itemsize)

    def allocate(self, smem: SharedMemory, stages: int, pieces: int = 1) -> SmemTile:
        lines, width = self.shape
        return smem.tile(
            lines * pieces, width, stages, itemsize=self.itemsize, span=self.whole.span
        )

    def prefetch(self) -> None:
        for each in filter(None, (self.whole, self.edge)):
            each.prefetch()

    def aim(self, starts: Sequence[Sequence[Index]], sharers: Sharers) -> Aim:
        """At the pieces of a tile, which lie one below the other in a stage."""
        nbytes = self.whole.span * sum(
            select(box.wanted & (number < sharers.ctas), box.lines, 0)
            for number in range(MAX_SHARERS)
            for box in self._boxes(starts, number)
        )
        boxes = tuple(self._boxes(starts, sharers.number))
        return Aim(boxes, tuple(starts[0][2:]), self.edge is not None, nbytes, self.policy)

    def _boxes(self, starts: Sequence[Sequence[Index]], number: Index) -> Iterator[Box]:
        """One sharer's, for each panel and piece."""
        (height, width), span, skipped = self.shape, self.whole.span, number * self.lines
        panels = range(0, width, span // self.itemsize)
        for i, (element, (across, *_)) in enumerate(product(panels, starts)):
            offset = (i * height + skipped) * span
            if self.edge is None:
                wanted = (element < self.used) & (across + element < self.extent)
                yield Box(self.whole.address, offset, skipped, across + element, self.lines, wanted)
            else:
                line = across + skipped
                is_last = line + self.edge_lines == self.extent
                map = select(is_last, self.edge.address, self.whole.address)
                lines = select(is_last, self.edge_lines, self.lines)
                yield Box(map, offset, line, element, lines, line < self.extent)


@dataclass(frozen=True)
class RowGather:
    """Two warps copy half of a tile's lines each, with eight lanes to a line."""

    matrices: cute.Tensor  # their rows are whole vectors, and less than 2^31 bytes apart
    rows: cute.Tensor
    shape: Constexpr[tuple[int, int]]

    warps = 2

    def allocate(self, smem: SharedMemory, stages: int) -> SmemTile:
        return smem.tile(self.shape[0], self.shape[1], stages)

    def prefetch(self) -> None:
        pass

    def aim(self, first: Index, warp: Index) -> list[Int32]:
        """The row that each of this lane's lines comes from."""
        share = self.shape[0] // self.warps
        return [
            gmem.read(self.rows, [first + warp * share + i + ptx.lane()])
            for i in range(0, share, 32)
        ]

    def copy(self, tile: SmemTile, warp: Index, rows: list[Int32], k: Index) -> None:
        share, line, offset = tile.lines // self.warps, ptx.lane() >> 3, 8 * (ptx.lane() & 7)
        part, start = (
            tile.rows(warp * share, share),
            gmem.address_of(self.matrices, (0, k + offset, 0, 0)),
        )
        pitch, exists = Int32(2 * self.matrices.stride[0]), k + offset < self.matrices.shape[1]
        for across in range(0, share, 4):
            row = cute.arch.shuffle_sync(rows[across // 32], line + across % 32)
            address = part.address_of(line + across % 8, offset, (across & -8, 0))
            ptx.copy_async(address, start + Int64(row) * Int64(pitch), exists)


@dataclass(frozen=True)
class Int4Operand:
    """A packed int4 weight's way to shared memory. `docs/int4.md` has the format.

    What a tile needs for one step is one run of bytes, scales included, so it needs no descriptor.
    """

    words: cute.Tensor  # (steps, strips, words)
    rows: Index  # of one matrix; those of groups lie one below the other
    strips: Constexpr[int]  # of a tile
    strip_bytes: Constexpr[int]

    @staticmethod
    def of(config: GemmKernel, words: cute.Tensor, rows: Index) -> "Int4Operand":
        strip_bytes = int4_strip_bytes(config.quantization.group_size)
        return Int4Operand(words, rows, config.tile.m // 16, strip_bytes)

    def allocate(self, smem: SharedMemory, stages: int) -> Run:
        return smem.run(self.strips * self.strip_bytes, stages)

    def prefetch(self) -> None:
        pass

    def aim(self, starts: Sequence[Sequence[Index]], sharers: Any = None) -> "Int4Aim":
        row, _, *batch = starts[0]
        first = (row + batch[0] * self.rows if batch else row) >> 4
        nbytes = clamp(self.words.shape[1] - first, 0, self.strips) * self.strip_bytes
        return Int4Aim(self.words, first, nbytes)

    def copy(self, run: Run, start: Sequence[Index], threads: int) -> None:
        aim, k = self.aim([start]), start[1]
        size = select(k < BLOCK * self.words.shape[0], aim.nbytes, 0)
        for first in range(0, run.nbytes, 16 * threads):
            byte = first + 16 * cute.arch.thread_idx()[0]
            ptx.copy_async(run.address + byte, aim.source(k) + Int64(byte), when=byte < size)


@dataclass(frozen=True)
class Int4Aim:
    words: cute.Tensor
    first_strip: Index
    nbytes: Index

    def source(self, k: Index) -> Int64:
        return gmem.address_of(self.words, (quotient(k, BLOCK), self.first_strip, 0))

    def load(self, address: Int32, k: Index, barrier: Int32, ranks: Any) -> None:
        tma.load_bytes(address, self.source(k), self.nbytes, barrier, when=self.nbytes > 0)

    def load_to_l2(self, k: Index) -> None:
        tma.load_bytes_to_l2(self.source(k), self.nbytes, when=self.nbytes > 0)
