"""A GEMM call as both architectures' kernels see it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, ceil_div, quotient, select
from cute_kernels.device.lowering import fake_captures
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.store import DirectStore
from cute_kernels.gemm.kernels.config import (
    PARTS,
    SPLIT,
    STORED,
    GemmKernel,
    Granularity,
    LaunchShape,
)
from cute_kernels.gemm.kernels.epilogue import Gate, Vector, halves_of, steps_of
from cute_kernels.gemm.kernels.groups import DepthGroups, GroupPart, GroupTable, RowGroups
from cute_kernels.gemm.kernels.head.step import fake_logits
from cute_kernels.gemm.kernels.scales import ScaleTensor
from cute_kernels.gemm.kernels.scheduler import TileScheduler
from cute_kernels.gemm.kernels.split_k import Part, SplitK

LINES = Granularity("each", "one")


def fake_arguments(config: GemmKernel) -> tuple[Any, ...]:
    rank, epilogue = 4 if config.batched else 2, config.epilogue
    fakes: dict[str, Callable[[], Any]] = {
        "c": lambda: gmem.fake_tensor(epilogue.c, rank, align=2),
        "bias": lambda: gmem.fake_tensor(epilogue.bias, 2 if config.groups else 1, align=2),
        "workspace": lambda: gmem.fake_tensor("uint8", 1),
        **dict.fromkeys(("offs", "table", "rows"), lambda: gmem.fake_tensor("int32", 1, align=4)),
        **dict.fromkeys(("gate", "up"), lambda: gmem.fake_tensor(config.out_dtype, 2)),
        "sums": lambda: gmem.fake_tensor("int32", rank, align=4),
        **dict.fromkeys(("scale", "zero"), lambda: gmem.fake_tensor("float32", rank, align=4)),
        **dict.fromkeys(("alpha", "beta"), lambda: Float32(0.0)),
        **dict.fromkeys(("whole", "parts", "lead", "height"), lambda: Int32(0)),
        "logits": fake_logits,
        "captures": lambda: fake_captures(epilogue.function),
    }
    aux = tuple(fakes[name.partition("_")[0]]() for name in config.aux)
    a, b = (
        gmem.fake_tensor("int32", 3)
        if dtype == "int4"
        else gmem.fake_tensor(STORED.get(dtype, dtype), rank)
        for dtype in config.dtypes[:: -1 if config.swapped else 1]
    )
    out = gmem.fake_tensor(
        config.out_dtype, rank, 16 if config.out_layout in ("aligned", "columns") else 2
    )
    persistent = tuple(Int32(0) for _ in LaunchShape._fields), Int64(0)
    return *persistent * (config.tile.arch == 90), a, b, out, aux or None


def as_matrices(tensor: cute.Tensor, row_major: bool) -> cute.Tensor:
    return gmem.matrices(tensor, _modes(tensor, row_major))


def _as_strided_matrices(tensor: cute.Tensor, row_major: bool) -> cute.Tensor:
    layout = cute.select(tensor.layout, list(_modes(tensor, row_major)))
    return cute.make_tensor(tensor.iterator, layout)


def _modes(tensor: cute.Tensor, row_major: bool) -> tuple[int, ...]:
    *batch, row, col = range(cute.rank(tensor))
    return *in_order(row, col, row_major), *reversed(batch)


def in_order(first: Any, second: Any, keep: bool) -> tuple[Any, Any]:
    return (first, second) if keep else (second, first)


def operand(config: GemmKernel, side: int, tensor: cute.Tensor) -> tuple[Any, tuple[int, int]]:
    """The matrices of the kernel's `a` (0) or `b` (1), and the lines and width of one load."""
    tile, rows = config.tile, config.row_major[side]
    box = (config.depths[1], tile.n // config.b_pieces) if side else (tile.m, tile.k)
    return as_matrices(tensor, rows != config.swapped), in_order(*box, rows)


@dataclass(frozen=True)
class Params:
    scheduler: TileScheduler
    depth: Index
    width: Index  # of one CTA's tile
    trim: Index
    split: SplitK | None
    groups: RowGroups | DepthGroups | None
    scale_tensors: tuple[ScaleTensor, ...]  # those of `config.staged`
    vectors: tuple[Any, ...]  # what the epilogue reads, and can `prefetch`
    epilogue: tuple[Any, ...]
    out: DirectStore
    kept: tuple[Any, ...]  # the stores of a gate's inputs
    config: Constexpr[GemmKernel]

    @staticmethod
    def of(
        config: GemmKernel, a: Any, out: cute.Tensor, launch_shape: LaunchShape, aux: Any
    ) -> "Params":
        """`a` is the caller's, whether or not the kernel swaps the operands."""
        tile, depth, upright = config.tile, a.shape[-1], not config.swapped
        if config.swapped and config.dtypes[1] == PARTS:
            depth = quotient(depth, 3)
        given = _viewed(config, dict(zip(config.aux, aux or (), strict=True)))
        in_rows = config.out_layout in ("aligned", "rows")
        result = (as_matrices if in_rows else _as_strided_matrices)(out, upright)
        cols, steps = launch_shape.width >> int(config.epilogue.gated), ceil_div(depth, tile.k)
        covered = tile.m * launch_shape.down, cols * launch_shape.across
        taper = launch_shape.wide, launch_shape.trim * launch_shape.across
        scheduler = TileScheduler.of(result.shape, depth, covered, *taper * config.tapers)
        split, groups = None, cast(Any, None)
        if config.split:
            split = SplitK.of(scheduler.count, steps, *(given[name] for name in SPLIT))
        elif config.groups == "depth":
            groups = DepthGroups(given["offs"], scheduler, depth, tile.k)
        elif config.groups:
            has_rest, side = not config.epilogue.leaves_rest, int(config.groups == "cols")
            offsets = given["offs"], given["offs"].shape[0] + has_rest, given.get("table")
            groups = RowGroups.of(offsets, scheduler, result.shape[side], steps, side)
        vectors = {
            name: Vector(value, config.swapped if name == "bias" else name.endswith("_a"))
            for name, value in given.items()
            if isinstance(value, ScaleTensor) and name not in config.staged
        }
        epilogue = steps_of(config, given, vectors, result.shape[1], depth)
        return Params(
            scheduler,
            depth,
            launch_shape.width,
            launch_shape.trim,
            split,
            groups,
            tuple(given[name] for name in config.staged),
            (*vectors.values(), *[step for step in epilogue if hasattr(step, "prefetch")]),
            epilogue,
            DirectStore(result, aligned=config.out_layout == "aligned"),
            tuple(
                DirectStore(as_matrices(given[x], True), True) for x in ("gate", "up") if x in given
            ),
            config,
        )

    @property
    def most(self) -> Index:
        """Parts, as far as the host can tell."""
        return self.groups.most if self.groups else self.count

    @property
    def count(self) -> Index:
        """Of parts."""
        return (self.split or self.groups or self.scheduler).count

    @property
    def leftover(self) -> Index:
        return self.groups.leftover if isinstance(self.groups, RowGroups) else 0

    def launch_ahead(self, stream: Any) -> None:
        """What must run before the kernel."""
        if self.config.indexed:
            GroupTable().launch(cast(RowGroups, self.groups), stream)

    def part(self, index: Index) -> Part:
        if parts := self.split or self.groups:
            return parts.part(index)
        return Part(index, 0, ceil_div(self.depth, self.config.tile.k))

    def width_of(self, tile: Index) -> Index:
        if not self.config.tapers:
            return self.width
        return self.width - select(tile >= self.scheduler.first_narrow, self.trim, 0)

    def origin(self, part: Part, seat: "Seat") -> tuple[Index, ...]:
        """Of this CTA's piece of the cluster's tile. It may lie wholly outside the matrix."""
        row, col, *batch = (
            part.origin if isinstance(part, GroupPart) else self.scheduler.origin(part.tile)
        )
        cols = self.width_of(part.tile) >> int(self.config.epilogue.gated)
        return row + seat.row * self.config.tile.m, col + seat.col * cols, *batch

    def origin_here(self, part: Part, seat: "Seat") -> tuple[Index, ...]:
        """Computed anew, so that it holds no registers during the K loop."""
        return self.origin(replace(part, tile=ptx.here(part.tile)), seat)

    def starts(self, origin: tuple[Index, ...], step: Index) -> list[tuple[Index, ...]]:
        """(across, k, *batch) of `a`, then of each piece of `b`.

        A gate and its partner lie side by side for every MMA unit.
        """
        config, width = self.config, self.out.matrices.shape[1]
        size, ks = config.tile.n // config.b_pieces, [step * depth for depth in config.depths]
        cols = [origin[1] + i // 2 * size + i % 2 * width for i in range(config.b_pieces)]
        return [(origin[0], ks[0], *origin[2:]), *[(col, ks[1], *origin[2:]) for col in cols]]

    def begin(self, part: Part, warp_tile: WarpTile, seat: "Seat") -> None:
        for vector in self.vectors:
            vector.prefetch(warp_tile, self.origin(part, seat))
        if self.split:
            self.split.begin(part, self.split.piece(part, warp_tile, seat.warp, seat.warps))

    @cute.jit
    def finish(
        self, acc: Accumulator, part: Part, seat: "Seat", origin: Any, store: Any, buffers: Any
    ) -> None:
        """From the sums of a part to the output."""
        if const_expr(self.split is None):
            self._write(acc, part, origin, store, buffers)
        elif self._combine(acc, part, seat):
            self._write(acc, part, origin, store, buffers)

    def _combine(self, acc: Accumulator, part: Part, seat: "Seat") -> Any:
        split = cast(SplitK, self.split)
        return split.combine(acc, part, split.piece(part, acc.warp_tile, seat.warp, seat.warps))

    def _write(self, acc: Accumulator, part: Part, origin: Any, store: Any, buffers: Any) -> None:
        for step in self.epilogue:
            if isinstance(step, Gate) and self.kept:
                _clear_if(part.steps == 0, acc)
                for kept, half in zip(self.kept, halves_of(acc), strict=True):
                    kept.until(cast(GroupPart, part).end).write(half, origin[:2], buffers)
            acc = step.apply(acc, origin)
        if acc is None:
            return
        if isinstance(part, GroupPart) and self.config.groups == "rows":
            _clear_if(part.steps == 0, acc)
            store = store.until(part.end)
        if isinstance(part, GroupPart) and self.config.groups == "cols":
            store = store.left_of(part.end)
        if len(self.config.widths) > 1:
            store = store.left_of(origin[1] + self.width_of(part.tile))
        store.write(acc, origin, buffers)


@dataclass(frozen=True)
class Seat:
    """A warp's place in its cluster."""

    row: Index  # of its CTA
    col: Index
    warp: Index  # among the cluster's that multiply
    warps: Index


@cute.jit
def _clear_if(condition: Any, acc: Accumulator) -> None:
    if condition:
        acc.clear()


def _viewed(config: GemmKernel, given: dict[str, Any]) -> dict[str, Any]:
    """The aux arguments, with matrices as the kernel's product has them."""
    upright = not config.swapped
    for name, value in given.items():
        if name == "c":
            given[name] = _as_strided_matrices(value, upright)
        elif name == "bias":
            given[name] = ScaleTensor(_as_scales(value, 4 if config.batched else 2), LINES)
        elif name.endswith(("_a", "_b")):
            granularity = config.quantization.given.get(name, LINES)
            given[name] = ScaleTensor(
                _as_strided_matrices(value, name.endswith("a") == upright), granularity
            )
    return given


def _as_scales(bias: cute.Tensor, rank: int) -> cute.Tensor:
    """(N, 1, groups, 1) or less of that, from (N,) or (groups, N)."""
    (*groups, size), (*pitch, step) = bias.shape, bias.stride
    shape, strides = (size, 1, *groups, 1, 1)[:rank], (step, 0, *pitch, 0, 0)[:rank]
    return cute.make_tensor(bias.iterator, cute.make_layout(shape, stride=strides))
