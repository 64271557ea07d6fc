"""An input's way from global to shared memory, one tile at a time.

Both kinds read a `gmem.matrices` view, take a tile's origin as (line, offset, *batch), and give
zeros for whatever lies outside the matrix.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute

from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Flag, Index, quotient, remainder
from cute_kernels.device.pipeline import Pipeline
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.device.tma import TensorMap
from cute_kernels.gemm.blocks.sizes import round_up

EVERY = slice(None)


@dataclass(frozen=True)
class TmaOperand:
    """Hopper: one warp asks TMA for the tile, and a barrier counts the bytes that arrive."""

    map: TensorMap
    lines: Constexpr[int]
    width: Constexpr[int]
    itemsize: Constexpr[int] = 2

    @staticmethod
    def of(matrices: cute.Tensor, lines: int, width: int) -> "TmaOperand":
        return TmaOperand(TensorMap.of(matrices, lines, 128), lines, width, gmem.itemsize(matrices))

    def allocate(self, smem: SharedMemory, stages: int) -> SmemTile:
        return smem.tile(self.lines, self.width, stages, itemsize=self.itemsize)

    def load(self, tile: SmemTile, origin: Sequence[Index], barrier: Int32) -> None:
        line, offset, *batch = origin
        with cute.arch.elect_one():
            for panel in range(tile.panels):
                corner = (line, offset + panel * tile.panel_width, *batch)
                tma.load(tile.address + panel * tile.panel_bytes, self.map.address, corner, barrier)

    def load_to_l2(self, origin: Sequence[Index]) -> None:
        line, offset, *batch = origin
        with cute.arch.elect_one():
            for start in range(0, self.width, 128 // self.itemsize):
                tma.load_to_l2(self.map.address, (line, offset + start, *batch))


@dataclass(frozen=True)
class ZeroFill:
    """Lines of a tile that must arrive as zeros although the matrix has them.

    They may hold NaN, which a weight of 0 would not cancel.
    """

    possible: Flag
    at: Callable[[Index], Flag]  # of a line within the tile


@dataclass(frozen=True)
class TmaPipeline:
    """A `TmaOperand` with stages and barriers of its own."""

    operand: TmaOperand
    tiles: SmemTile
    pipeline: Pipeline
    landing: Pipeline | None  # where a tile arrives for its zero fill, before the readers see it
    landed: cute.Tensor  # how many have, in a register

    @staticmethod
    def allocate(
        smem: SharedMemory, operand: TmaOperand, stages: int, readers: int, zero_fill: bool = False
    ) -> "TmaPipeline":
        tiles, pipeline = operand.allocate(smem, stages), Pipeline.allocate(smem, stages, readers)
        landed = cute.make_rmem_tensor(1, Int32)
        landed.fill(0)
        landing = Pipeline.allocate(smem, 1, 1) if zero_fill else None
        return TmaPipeline(operand, tiles, pipeline, landing, landed)

    def initialize(self) -> None:
        self.operand.map.prefetch()
        for pipeline in filter(None, (self.pipeline, self.landing)):
            pipeline.initialize()

    def __getitem__(self, step: Index) -> SmemTile:
        return self.tiles.stage(self.pipeline.stage(step))

    @cute.jit
    def load(
        self,
        step: Index,
        origin: Sequence[Index],
        zero_fill: ZeroFill | None = None,
        extra_bytes: int = 0,
    ) -> Int32:
        """Returns the stage's barrier, to which the caller sends the `extra_bytes`."""
        self.pipeline.reserve(step)
        if const_expr(zero_fill is None):
            self._load_whole(step, origin, extra_bytes)
        elif self._has(zero_fill):
            self._load_and_clean(step, origin, zero_fill)
            self.pipeline.expect(step, extra_bytes)
        else:
            self._load_whole(step, origin, extra_bytes)
        return self.pipeline.full(step)

    def _load_whole(self, step: Index, origin: Sequence[Index], extra_bytes: int) -> None:
        self.operand.load(
            self[step], origin, self.pipeline.expect(step, self.tiles.nbytes + extra_bytes)
        )

    @cute.jit
    def _has(self, zero_fill: ZeroFill) -> Flag:
        found = Boolean(False)
        if zero_fill.possible:
            for line in cutlass.range(ptx.lane(), self.tiles.lines, 32, unroll_full=True):
                found |= zero_fill.at(line)
        return cute.arch.vote_any_sync(found)

    @cute.jit
    def _load_and_clean(self, step: Index, origin: Sequence[Index], zero_fill: Any) -> None:
        tile, landing, lane = self[step], cast(Pipeline, self.landing), ptx.lane()
        self.operand.load(tile, origin, landing.expect(0, tile.nbytes))
        landing.wait(self.landed[0])
        self._count_landing()
        for line in cutlass.range(lane, tile.lines, 32, unroll=1):
            if zero_fill.at(line):
                for i in cutlass.range(8 * tile.panels, unroll=4):
                    chunk = (i + lane) & 7  # the lanes are in different banks
                    start = tile.address + (i >> 3) * tile.panel_bytes + line * tile.span
                    ptx.store(start + 16 * chunk, [0] * 4)
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()

    def _count_landing(self) -> None:
        self.landed[0] += 1

    def wait(self, step: Index) -> SmemTile:
        self.pipeline.wait(step)
        return self[step]

    def release(self, step: Index) -> None:
        self.pipeline.release(step)


@dataclass(frozen=True)
class AsyncOperand:
    """Ampere: all `threads` copy 16 bytes at a time with `cp.async`.

    The caller waits for the copies. With `whole_vectors`, it promises a width that is a multiple of
    8.
    """

    matrices: cute.Tensor
    lines: Constexpr[int]
    width: Constexpr[int]
    threads: Constexpr[int]
    whole_vectors: Constexpr[bool] = False

    @property
    def span(self) -> int:
        """The widest panel that also divides the halves and quarters that warps take."""
        size = round_up(self.width * gmem.itemsize(self.matrices), 64)
        return 128 if size in (128, 256, 512, 1024) else 64

    def allocate(self, smem: SharedMemory, stages: int = 1, pieces: int = 1) -> SmemTile:
        itemsize = gmem.itemsize(self.matrices)
        return smem.tile(self.lines * pieces, self.width, stages, itemsize=itemsize, span=self.span)

    def load(
        self,
        tile: SmemTile,
        origin: Sequence[Index],
        zero_fill: ZeroFill | None = None,
        *,
        inside: bool = False,
        part: slice = EVERY,
    ) -> None:
        """Starts a `part` of the copies. A tile known to lie `inside` needs no checks."""
        thread = cute.arch.thread_idx()[0]
        if not inside:
            thread = ptx.here(thread)  # the accumulators leave no room to keep all the bounds
        chunks, vector = tile.span // 16, 16 // tile.itemsize
        line, offset = quotient(thread, chunks), remainder(thread, chunks) * vector
        first_line, first_offset, *batch = origin
        corner = (first_line + line, first_offset + offset, *batch)
        source = gmem.address_of(self.matrices, corner)
        pitch = Int64(self.matrices.stride[0]) * tile.itemsize
        lines_left, width_left = (self.matrices.shape[i] - corner[i] for i in (0, 1))
        per_pass = self.threads // chunks
        steps = product(range(0, tile.lines, per_pass), range(0, tile.width, tile.panel_width))
        if zero_fill is not None:
            present = {i: zero_fill.at(line + i) ^ True for i in range(0, tile.lines, per_pass)}
        checks_tails = not (inside or self.whole_vectors)
        for across, along in list(steps)[part]:
            wanted = across + per_pass <= tile.lines or line < tile.lines - across
            if checks_tails:
                wanted &= (width_left <= along) | (width_left >= along + vector)
            exists = inside or (across < lines_left) & (along < width_left)
            ptx.copy_async(
                tile.address_of(line, offset, (across, along)),
                source + across * pitch + along * tile.itemsize,
                exists=exists if zero_fill is None else exists & present[across],
                when=wanted,
            )
        if checks_tails and not part.start:
            self._load_tails(tile, origin)

    @cute.jit
    def _load_tails(self, tile: SmemTile, origin: Sequence[Index]) -> None:
        """A line's last elements go one by one: 16 bytes might leave the tensor."""
        (height, width), vector = self.matrices.shape[:2], 16 // tile.itemsize
        tail, bits = width & -vector, 8 * tile.itemsize
        start = tail - origin[1]
        if (tail < width) & (start >= 0) & (start < tile.width):
            for i in cutlass.range(
                cute.arch.thread_idx()[0], tile.lines * vector, self.threads, unroll=1
            ):
                line, offset, value = quotient(i, vector), remainder(i, vector), Int32(0)
                at = (origin[0] + line, tail + offset, *origin[2:])
                if (at[0] < height) & (at[1] < width):
                    value = ptx.load_unsigned(gmem.address_of(self.matrices, at), bits)
                address = tile.cols(start, vector).address_of(line, offset)
                ptx.asm(f"st.shared.u{bits} [$0], $1;", [address, value])


def wait_for_copies() -> None:
    """By all threads: everyone's `AsyncOperand` loads have landed."""
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    cute.arch.sync_threads()
