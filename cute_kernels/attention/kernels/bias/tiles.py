"""A bias that goes through shared memory, as K and V do. `ldmatrix` also transposes it for free.

The launch has aligned its rows. One row that stands for all queries arrives as a tile's first line,
and one column that stands for all keys has been repeated `BIAS_COLUMNS` times.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.attention.kernels.config import BIAS_COLUMNS
from cute_kernels.attention.kernels.coords import BlockStart, Coords
from cute_kernels.attention.kernels.score_mod import Bias
from cute_kernels.device import ptx
from cute_kernels.device.integers import Index, select
from cute_kernels.device.pipeline import order_after_reads
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.operand import AsyncOperand, TmaOperand, TmaPipeline

Params = TypeVar("Params")


@dataclass(frozen=True)
class BiasOperand:
    """Its lines are queries, also where the scores have keys for rows."""

    operand: Any
    sizes: tuple[Index, ...]  # in the order of an origin
    transposed: Constexpr[bool]

    @staticmethod
    def of(params: Any, shape: tuple[int, int], threads: int = 0) -> "BiasOperand":
        """For scores of `shape`. It is loaded by so many `threads`, or else by TMA."""
        values, transposed = Bias.among(params.score_mods).values, params.block_info.transposed
        (batch, heads, queries, keys), strides = values.shape, values.stride
        layout = cute.make_layout(
            (queries, select(keys > 1, keys, BIAS_COLUMNS), heads, batch),
            stride=(strides[2], 1, strides[1], strides[0]),
        )
        view, box = cute.make_tensor(values.iterator, layout), shape[::-1] if transposed else shape
        operand = AsyncOperand(view, *box, threads) if threads else TmaOperand.of(view, *box)
        return BiasOperand(operand, (queries, keys, heads, batch), transposed)

    def origin(self, start: BlockStart) -> list[Index]:
        tokens = (start.col, start.row) if self.transposed else (start.row, start.col)
        places = zip((*tokens, start.head, start.batch), self.sizes, strict=True)
        return [select(size > 1, x, 0) for x, size in places]

    def load(self, tile: SmemTile, start: BlockStart) -> None:
        """With `cp.async`."""
        self.operand.load(tile, self.origin(start))


@dataclass(frozen=True)
class BiasTile(Bias):
    """The score mod, for a block that has arrived."""

    tile: SmemTile

    def apply(self, scores: Accumulator, coords: Coords) -> None:
        self._add(scores, self.tile, scores.warp_tile, coords.transposed)

    def _add(self, scores: Accumulator, tile: SmemTile, own: WarpTile, transposed: bool) -> None:
        sides = (own.first_row, own.height), (own.first_col, own.cols)
        (query, _), keys = sides[::-1] if transposed else sides
        part, has_rows = tile.cols(*keys), Int32(self.values.shape[2] > 1)
        read = self._floats if tile.itemsize == 4 else self._halves
        for strip, col in own.squares():
            line, key = (col, strip * own.pitch) if transposed else (strip * own.pitch, col)
            square = replace(part, address=part.address + (query + line) * tile.span * has_rows)
            values = read(square, key, has_rows, transposed)
            for at, value in zip(scores.positions(strip, col, 16), values, strict=True):
                scores[at] = self.added(scores[at], value)

    def _halves(self, tile: SmemTile, key: int, has_rows: Index, transposed: bool) -> list[Float32]:
        lane = ptx.lane()
        line, chunk = lane & 15, lane >> 4
        if transposed:
            line, chunk = (lane & 7) + (lane >> 4) * 8, lane >> 3 & 1
        address = tile.address_of(line * has_rows, 8 * chunk, (0, key))
        words = ptx.load_matrices(address, transposed)
        return [x for word in words for x in ptx.unpack(self.values.element_type, word)]

    def _floats(self, tile: SmemTile, key: int, has_rows: Index, transposed: bool) -> list[Float32]:
        row, col, values = ptx.lane() >> 2, 2 * (ptx.lane() & 3), []
        for right, down in (0, 0), (0, 8), (8, 0), (8, 8):
            if transposed:
                lines = [(col + right + i) * has_rows for i in (0, 1)]
                addresses = [tile.address_of(line, row, (0, key + down)) for line in lines]
                values += [ptx.load(address, Float32)[0] for address in addresses]
            else:
                address = tile.address_of((row + down) * has_rows, col, (0, key + right))
                values += ptx.load(address, Float32, 2)
        return values


@dataclass(frozen=True)
class BiasPipeline:
    """Hopper: a stage has one warpgroup's rows, so a single one for each is refilled in time.

    A step of the pipeline is one warpgroup's part of one block.
    """

    source: BiasOperand
    pipe: TmaPipeline
    groups: int

    @staticmethod
    def allocate(
        smem: SharedMemory, source: BiasOperand | None, stages: int, groups: int
    ) -> "BiasPipeline | None":
        if source is None:
            return None
        pipe = TmaPipeline.allocate(smem, source.operand, stages * groups, readers=4)
        return BiasPipeline(source, pipe, groups)

    def initialize(self) -> None:
        self.pipe.initialize()

    def load(self, step: Index, start: BlockStart) -> None:
        for group in range(self.groups):
            own = step * self.groups + group
            self.pipe.pipeline.reserve(own)
            order_after_reads()
            self.pipe.load(own, self.source.origin(start._replace(row=start.row + 64 * group)))


@dataclass(frozen=True)
class PipedBias(BiasTile):
    """It takes one step of the pipeline each time."""

    pipeline: BiasPipeline
    step: cute.Tensor  # in a register

    def apply(self, scores: Accumulator, coords: Coords) -> None:
        pipe, step, whole = self.pipeline.pipe, self.step[0], scores.warp_tile
        own = replace(whole, first_row=whole.first_row & 63)
        self._add(scores, pipe.wait(step), own, coords.transposed)
        cute.arch.sync_warp()
        pipe.release(step)
        self.step[0] = step + self.pipeline.groups


def reading(params: Params, tile: SmemTile | None) -> Params:
    """`params`, but with the block's bias in `tile`, if there is one."""
    return params if tile is None else _with(params, BiasTile, (tile,))


def read_by(params: Params, pipeline: BiasPipeline | None, group: Index) -> Params:
    """Likewise for all blocks, as they reach a warpgroup through `pipeline`."""
    if pipeline is None:
        return params
    step = cute.make_rmem_tensor(1, Int32)
    step[0] = Int32(group)
    return _with(params, PipedBias, (pipeline.pipe.tiles, pipeline, step))


def _with(params: Any, kind: Any, fields: Sequence[Any]) -> Any:
    bias = Bias.among(params.score_mods)
    staged = kind(bias.values, bias.per_unit, bias.scale, *fields)
    return replace(params, score_mods=tuple(staged if x is bias else x for x in params.score_mods))
