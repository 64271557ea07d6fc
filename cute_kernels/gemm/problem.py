"""A GEMM call as both architectures' kernels see it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, ceil_div
from cute_kernels.gemm.blocks.fragments import Accumulator, Share
from cute_kernels.gemm.blocks.store import DirectStore
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.gemm.epilogue import steps_of
from cute_kernels.gemm.order import TileOrder
from cute_kernels.gemm.split import Part, Split


def fake_arguments(config: GemmKernel) -> tuple[Any, ...]:
    rank, epilogue = 4 if config.batched else 2, config.epilogue
    fakes: dict[str, Callable[[], Any]] = {
        "c": lambda: gmem.fake_tensor(epilogue.c, rank, align=2),
        "bias": lambda: gmem.fake_tensor(epilogue.bias, 1, align=2),
        "workspace": lambda: gmem.fake_tensor("uint8", 1),
        "alpha": lambda: Float32(0.0),
        "beta": lambda: Float32(0.0),
    }
    extras = tuple(fakes[name]() if name in fakes else Int32(0) for name in config.extras)
    a, b = (gmem.fake_tensor(config.dtype, rank) for _ in "ab")
    out = gmem.fake_tensor(config.out_dtype, rank, 16 if config.out_layout == "aligned" else 2)
    return a, b, out, Int32(0), extras or None


def as_matrices(tensor: cute.Tensor, row_major: bool) -> cute.Tensor:
    return gmem.matrices(tensor, _modes(tensor, row_major))


def _as_strided_matrices(tensor: cute.Tensor, row_major: bool) -> cute.Tensor:
    layout = cute.select(tensor.layout, list(_modes(tensor, row_major)))
    return cute.make_tensor(tensor.iterator, layout)


def _modes(tensor: cute.Tensor, row_major: bool) -> tuple[int, ...]:
    *batch, row, col = range(cute.rank(tensor))
    return *in_memory_order(row, col, row_major), *reversed(batch)


def in_memory_order(row: Any, col: Any, row_major: bool) -> tuple[Any, Any]:
    """(line, offset) from (row, col)."""
    return (row, col) if row_major else (col, row)


def operands(config: GemmKernel, a: cute.Tensor, b: cute.Tensor) -> list[tuple[Any, int, int]]:
    """The matrices of the kernel's `a` and `b`, each with the lines and width of one load."""
    tile, tensors = config.tile, (b, a) if config.swapped else (a, b)
    boxes = (tile.m, tile.k), (tile.k, tile.n // config.b_pieces)
    return [
        (as_matrices(tensor, rows != config.swapped), *in_memory_order(*box, rows))
        for tensor, box, rows in zip(tensors, boxes, config.row_major, strict=True)
    ]


@dataclass(frozen=True)
class Problem:
    order: TileOrder
    depth: Index
    split: Split | None
    epilogue: tuple[Any, ...]
    out: DirectStore
    config: Constexpr[GemmKernel]

    @staticmethod
    def of(config: GemmKernel, a: cute.Tensor, out: cute.Tensor, extras: Any) -> "Problem":
        tile, depth, upright = config.tile, a.shape[-1], not config.swapped
        given = dict(zip(config.extras, extras or (), strict=True))
        if "c" in given:
            given["c"] = _as_strided_matrices(given["c"], upright)
        result = (_as_strided_matrices if config.out_layout == "strided" else as_matrices)(
            out, upright
        )
        order = TileOrder.of(
            result.shape, depth, (tile.m * tile.stacking[0], config.tile_cols * tile.stacking[1])
        )
        split = None
        if config.split:
            steps = ceil_div(depth, tile.k)
            split = Split.of(order.count, steps, given["whole"], given["parts"], given["workspace"])
        store = DirectStore(result, aligned=config.out_layout == "aligned")
        return Problem(order, depth, split, steps_of(config, given, result.shape[1]), store, config)

    @property
    def count(self) -> Index:
        """Of parts."""
        return self.split.count if self.split else self.order.count

    def part(self, index: Index) -> Part:
        if self.split:
            return self.split.part(index)
        return Part(index, 0, ceil_div(self.depth, self.config.tile.k))

    def origin(self, part: Part) -> tuple[Index, ...]:
        """Of this CTA's share of the cluster's tile. It may lie wholly outside the matrix."""
        (row, col, *batch), tile = self.order.origin(part.tile), self.config.tile
        if tile.shares == "a":
            return row, col + self._rank * self.config.tile_cols, *batch
        return row + self._rank * tile.m, col, *batch

    @property
    def _rank(self) -> Index:
        return cute.arch.block_idx_in_cluster() if self.config.tile.cluster > 1 else 0

    def a_origin(self, origin: tuple[Index, ...], step: Index) -> tuple[Index, ...]:
        k = step * self.config.tile.k
        return *in_memory_order(origin[0], k, self.config.row_major[0]), *origin[2:]

    def b_origins(self, origin: tuple[Index, ...], step: Index) -> list[tuple[Index, ...]]:
        """One for each piece. A gate and its partner lie side by side for every team."""
        config, width = self.config, self.out.matrices.shape[1]
        size, k = config.tile.n // config.b_pieces, step * config.tile.k
        cols = [origin[1] + i // 2 * size + i % 2 * width for i in range(config.b_pieces)]
        return [(*in_memory_order(k, col, config.row_major[1]), *origin[2:]) for col in cols]

    def begin(self, part: Part, share: Share, warp: Index) -> None:
        if self.split:
            self.split.begin(part, self._piece(part, share, warp))

    @cute.jit
    def finish(self, acc: Accumulator, part: Part, warp: Index, store: Any, buffers: Any) -> None:
        """From the sums of a part to the output."""
        if const_expr(self.split is None):
            self._write(acc, part, store, buffers)
        elif cast(Split, self.split).combine(acc, part, self._piece(part, acc.share, warp)):
            self._write(acc, part, store, buffers)

    def _piece(self, part: Part, share: Share, warp: Index) -> Int64:
        tile = self.config.tile
        place = self._rank * tile.warps + warp
        return cast(Split, self.split).piece(part, share, place, tile.cluster * tile.warps)

    def _write(self, acc: Accumulator, part: Part, store: Any, buffers: Any) -> None:
        origin = self.origin(replace(part, tile=ptx.here(part.tile)))
        for step in self.epilogue:
            acc = step.apply(acc, origin)
        store.write(acc, origin, buffers)
