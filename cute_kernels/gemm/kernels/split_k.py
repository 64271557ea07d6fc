"""Splitting tiles along K, so that a last wave of few tiles still fills the GPU.

Each part's warps leave their sums in a workspace and count themselves in. Of the warps that share a
piece of a tile, the last to arrive adds up all parts, in their order, and goes on to the store. So
the result repeats bit for bit, and nobody waits for anybody.

Of a few parts, the first gets a *lead* of more steps. It then mostly finds the others' sums there
already, and adds them to its own, which never leave the registers.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from cute_kernels.device import counter, gmem, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, ceil_div, maximum, select
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.kernels.config import COUNTER_BYTES

VECTOR_BYTES = 32 * 16  # four values of each lane
BYTES_IN_FLIGHT = 16 * VECTOR_BYTES  # of a warp; more would spill


@dataclass(frozen=True)
class Part:
    """Steps along K of one tile. `tail` numbers the tiles that are split, and is negative else."""

    tile: Index
    first_step: Index
    steps: Index
    tail: Index = -1
    number: Index = 0


@dataclass(frozen=True)
class SplitK:
    whole: Index  # tiles, which come first
    tails: Divisor  # tiles after them, each in `parts`
    parts: Index
    steps: Index  # of a whole tile
    part_steps: Index  # of each but the first, which has the rest
    lead: Index  # about so many more
    workspace: cute.Tensor

    @staticmethod
    def of(
        tiles: Index, steps: Index, whole: Index, parts: Index, lead: Index, workspace: cute.Tensor
    ) -> "SplitK":
        part_steps = ceil_div(steps - lead, parts)
        return SplitK(whole, Divisor.of(tiles - whole), parts, steps, part_steps, lead, workspace)

    @property
    def count(self) -> Index:
        return self.whole + self.tails.value * self.parts

    def part(self, index: Index) -> Part:
        """Neighbours have the same range of K, and so share operands in L2."""
        number, tail = self.tails.divmod(maximum(index - self.whole, 0))
        is_tail = index >= self.whole
        end = self.steps - select(is_tail, self.parts - 1 - number, 0) * self.part_steps
        first = select(number > 0, end - self.part_steps, 0)
        tile = select(is_tail, self.whole + tail, index)
        return Part(tile, first, end - first, select(is_tail, tail, -1), number)

    def piece(self, part: Part, warp_tile: WarpTile, warp: Index, warps: Index) -> Int64:
        """The address of a warp's counter, which the parts' sums follow."""
        size = Int64(COUNTER_BYTES + self.parts * _bytes(warp_tile))
        return gmem.address_of(self.workspace, [0]) + Int64(part.tail * warps + warp) * size

    @cute.jit
    def begin(self, part: Part, piece: Int64) -> None:
        """Before the K loop: tags the counter, unless another part has."""
        if (part.tail >= 0) & (ptx.lane() == 0):
            counter.tag(piece, self.parts)
        cute.arch.sync_warp()

    @cute.jit
    def combine(self, acc: Accumulator, part: Part, piece: Int64) -> Boolean:
        """After the K loop. Returns whether `acc` now holds the whole sum."""
        complete = part.tail < 0
        if not complete:
            sums, size = piece + COUNTER_BYTES + Int64(16 * ptx.lane()), _bytes(acc.warp_tile)
            if (part.number == 0) & (self.lead > 0):
                complete = _counted(piece) == self.parts - 1
            first = Int32(complete)
            if not complete:
                _write(acc, sums + Int64(part.number * size))
                complete = _count_in(piece) == self.parts - 1
                acc.clear(-0.0)  # adding to that changes no bit
            if complete:
                ptx.store(piece, [Int64(0)], when=ptx.lane() == 0)
                at_once = max(BYTES_IN_FLIGHT // size, 1)
                for number in cutlass.range(first, self.parts, at_once, unroll=1):
                    _add(acc, sums + Int64(number * size), at_once, self.parts - number)
        return complete


def _count_in(address: Int64) -> Int32:
    """How many came before. The warp's stores are visible to those after, and theirs to it."""
    cute.arch.sync_warp()
    text = "atom.acq_rel.gpu.global.add.u64 $0, [$1], 1;"
    (before,) = ptx.asm(text, [address], [Int64], when=ptx.lane() == 0)
    cute.arch.sync_warp()
    return cute.arch.make_warp_uniform(Int32(before) & 255)


def _counted(address: Int64) -> Int32:
    """How many have come, and their stores are visible."""
    (count,) = ptx.asm("ld.acquire.gpu.global.b32 $0, [$1];", [address], [Int32])
    return ptx.over_warp("min", count & 255)


def _bytes(warp_tile: WarpTile) -> int:
    return warp_tile.strips * 16 * warp_tile.cols * 4


def _vectors(acc: Accumulator) -> list[list[tuple[int, int]]]:
    strips, cols = range(acc.warp_tile.strips), range(0, acc.warp_tile.cols, 8)
    return [acc.positions(strip, col, 8) for strip in strips for col in cols]


def _write(acc: Accumulator, address: Int64) -> None:
    for i, positions in enumerate(_vectors(acc)):
        ptx.store(address + i * VECTOR_BYTES, [acc[at] for at in positions])


def _add(acc: Accumulator, address: Int64, at_once: int, left: Index) -> None:
    """So many parts' sums, as far as they are `left`, with one wait for L2.

    An unrolled loop would wait for each of the parts that do not fill its last round.
    """
    vectors, step = _vectors(acc), BYTES_IN_FLIGHT // VECTOR_BYTES
    for first in range(0, len(vectors), step):
        if first:
            acc.pin()
            ptx.end_block()
        loaded = [
            (vectors[i], _read(acc, address + (part * len(vectors) + i) * VECTOR_BYTES, exists))
            for part, exists in enumerate([True] + [x < left for x in range(1, at_once)])
            for i in range(first, min(first + step, len(vectors)))
        ]
        if at_once > 1:
            ptx.end_block()  # or ptxas saves registers, and loads one part after another
        for positions, values in loaded:
            for at, value in zip(positions, values, strict=True):
                acc[at] += value


def _read(acc: Accumulator, address: Int64, exists: Flag) -> list[Any]:
    if exists is True:
        return ptx.load(address, acc.values.kind, 4)
    text, zeros = f"ld.global.v4.b32 {ptx.operands(0, 4)}, [$4];", [acc.values.kind(-0.0)] * 4
    return ptx.asm(text, [address], updates=zeros, when=exists)
