"""A GEMM's stages in shared memory, and how quantized and fp32 operands get from one to the sums.

`Stages` holds both operands and the scale tensors that the K loop needs. The plain product,
"direct", is in the kernels' own loops, and `add_promoted` adds a stage at a time.

Any other method brings the left operand through registers. It goes through K in runs: `begin`,
`take` for each half of each stage, and `end`. One half is prepared while the other is multiplied,
so `take` returns once the half before its own is done.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from cutlass import Float32, Int32, cute

from cute_kernels.device import gmem, narrow, ptx
from cute_kernels.device.integers import Flag, Index, quotient
from cute_kernels.device.smem import Run, SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment, WarpTile
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.common import Params
from cute_kernels.gemm.kernels.config import COARSE, GemmKernel, int4_strip_bytes
from cute_kernels.gemm.kernels.floats import Split, Tf32Fragment
from cute_kernels.gemm.kernels.groups import GroupPart, clear_outside
from cute_kernels.gemm.kernels.nibbles import Factors
from cute_kernels.gemm.kernels.scales import Staged

CLEARED = 8  # a named barrier, past those of `PingPong`


@dataclass(frozen=True)
class Stage:
    a: Any  # a SmemTile of M x K, or an int4 weight's Run
    b: SmemTile  # of K x N
    scales: dict[str, Staged]


@dataclass(frozen=True)
class Stages:
    params: Params
    a: Any  # a SmemTile, or an int4 weight's Run
    b: SmemTile
    scales: tuple[Run, ...]

    @staticmethod
    def allocate(smem: SharedMemory, params: Params, a: Any, b: Any) -> "Stages":
        config, count = params.config, params.config.tile.stages
        operands = a.allocate(smem, count), b.allocate(smem, count, config.b_pieces)
        scales = tuple(smem.run(4 * n, count) for n in config.staged.values())
        return Stages(params, *operands, scales)

    def __getitem__(self, stage: Index) -> Stage:
        config, a, b = self.params.config, self.a.stage(stage), self.b.stage(stage)
        scales = {
            name: Staged(run.stage(stage).address, tensor.granularity)
            for name, tensor, run in self._scale_runs()
        }
        return Stage(a if config.a_k_major else a.T, b.T if config.b_k_major else b, scales)

    @property
    def sides_with_scales(self) -> set[int]:
        return {name.endswith("b") for name in self.params.config.staged}

    def gather_scales(
        self, side: int, stage: Index, start: Any, thread: Index, threads: int
    ) -> None:
        for name, tensor, run in self._scale_runs():
            if name.endswith("b") == side:
                pitch = COARSE if side and tensor.granularity.across != "each" else 1
                tensor.copy(run.stage(stage), start, pitch, thread, threads)

    def _scale_runs(self) -> list[Any]:
        names, tensors = self.params.config.staged, self.params.scale_tensors
        return list(zip(names, tensors, self.scales, strict=True))

    def keep_to_group(self, stage: Index, part: Any, step: Index) -> None:
        """By all warps that multiply, once the stage of the part's `step`-th step has arrived."""
        if self.params.config.groups == "depth":
            k = (part.first_step + step) * self.params.config.tile.k
            self._clear_neighbours(stage, part, k)

    @cute.jit
    def _clear_neighbours(self, stage: Index, part: GroupPart, k: Index) -> None:
        config, limits = self.params.config, (part.start - k, part.end - k)
        threads = 32 * config.tile.warps
        if (limits[0] > 0) | (limits[1] < config.tile.k):
            clear_outside(self.a.stage(stage), config.a_k_major, *limits, threads)
            clear_outside(self.b.stage(stage), config.b_k_major, *limits, threads)
            fence = "fence.proxy.async.shared::cta;" * (config.tile.arch == 90)
            ptx.asm(f"{fence} bar.sync {CLEARED}, {threads};")


def make_mma(kind: Any, config: GemmKernel, warp: Index) -> Any:
    """`kind` is `Wgmma` or `WarpMma`."""
    tile = config.tile
    widened = {"decoded": config.dtypes[1:] * 2, "split": ("bfloat16",) * 2}
    names = widened.get(config.method, config.dtypes)
    a, b = (gmem.DTYPES[name] for name in names)
    return kind(a, (tile.m, tile.n), tile.grid, warp, b, config.fp8_cores)


def from_registers(config: GemmKernel, mma: Any, acc: Accumulator) -> Any:
    return (
        Split.of(mma, acc, config.swapped)
        if config.method == "split"
        else Decoded(config, mma, acc)
    )


@dataclass(frozen=True)
class Decoded:
    """Or "turned"."""

    config: GemmKernel
    mma: Any
    acc: Accumulator

    run = None  # all stages

    def begin(self) -> None:
        pass

    def take(self, stage: Stage, half: int) -> None:
        config, depth = self.config, self.config.tile.k // 2
        left, first = self.mma.fragment(depth), half * depth
        if config.method == "turned":
            left = Tf32Fragment.of_columns(self.mma, stage.a.cols(first, depth))
        elif config.dtypes[0] == "int4":
            _decode_int4(left, stage.a, config.quantization.group_size, first)
        else:
            _decode_bytes(left, stage, config, first)
        self.mma.issue(self.acc, left, stage.b.rows(first, depth), add=True)
        self.mma.wait(pending=1)

    def end(self, follows: Flag, goes_on: Flag) -> None:
        self.mma.wait(self.acc)


def add_promoted(mma: Any, acc: Accumulator, stage: Stage) -> None:
    """Sums one stage on the tensor cores, then adds that in fp32, times the stage's scales.

    The fp8 tensor cores keep only about 14 bits of a running sum. The second accumulator needs
    registers, so a large tile goes piece by piece. One warpgroup adds while another multiplies;
    making them take turns is slower than leaving that to the hardware.
    """
    rows = 64 if mma.unit_warps == 4 else mma.rows
    cols = mma.cols if mma.rows // rows * mma.cols <= 192 else min(mma.cols, 128)
    piece, (top, left) = replace(mma, shape=(rows, cols), grid=(1, 1)), mma.origin
    for row, col in product(range(0, mma.rows, rows), range(0, mma.cols, cols)):
        if row or col:
            acc.pin()
            ptx.end_block()  # or ptxas starts this piece early, in registers that it lacks
        sums, total = piece.accumulator(), acc.piece(row, rows, col, cols)
        piece.issue(sums, stage.a.rows(top + row, rows), stage.b.cols(left + col, cols))
        scale = _scale_product(stage.scales, total.warp_tile)
        piece.wait(sums)
        for r, c in product(total.warp_tile.thread_rows, total.warp_tile.thread_cols):
            term = Float32(sums[r, c])
            total[r, c] = (
                ptx.fma(term, scale(r, c), total[r, c]) if stage.scales else total[r, c] + term
            )


def _scale_product(scales: dict[str, Staged], warp_tile: WarpTile) -> Any:
    """The product of both operands' scales, as a function of a thread's row and column."""
    a, b, one = scales.get("scale_a"), scales.get("scale_b"), Float32(1.0)
    rows = [a.read(warp_tile.row(r))[0] if a else one for r in warp_tile.thread_rows]
    if b is None:
        return lambda r, c: rows[r]
    if b.granularity.across == "each":
        return lambda r, c: rows[r] * b.read(warp_tile.col(c))[0]
    cols = [
        b.read(quotient(warp_tile.first_col + col, COARSE))[0]
        for col in range(0, warp_tile.cols, COARSE)
    ]
    return lambda r, c: rows[r] * cols[4 * c // COARSE]


def _decode_bytes(left: Fragment, stage: Stage, config: GemmKernel, first: int) -> None:
    """`scale * (values - zero)`, with such of the two as are staged."""
    warp_tile, lane = left.warp_tile, ptx.lane()
    tile = stage.a.rows(warp_tile.first_row, warp_tile.height)
    zero, scale = (_by_element(stage.scales.get(name), warp_tile) for name in ("zero_a", "scale_a"))
    for strip, col in warp_tile.squares():
        words, k = [], first + col
        for half, r in product((0, 8), (2 * strip, 2 * strip + 1)):
            row = strip * warp_tile.pitch + r % 2 * 8
            pair = _read_pair(tile, lane >> 2, 2 * (lane & 3), (row, k + half))
            values = narrow.to_floats(config.dtypes[0], pair, config.fp8_cores)
            if zero:
                values = [x - z for x, z in zip(values, zero(r, k + half), strict=True)]
            if scale:
                values = [x * s for x, s in zip(values, scale(r, k + half), strict=True)]
            words.append(ptx.pack(left.dtype, *values))
        left.set_square(strip, col, words)


def _read_pair(tile: SmemTile, row: Int32, k: Int32, step: tuple[int, int]) -> Int32:
    """Two neighbours along K, as the low bytes of a word."""
    if not tile.transposed:
        return ptx.load_unsigned(tile.address_of(row, k, step), 16)
    low, high = (ptx.load_unsigned(tile.address_of(k + i, row, step[::-1]), 8) for i in (0, 1))
    return low | high << 8


def _by_element(staged: Staged | None, warp_tile: WarpTile) -> Any:
    """As a function of a thread's row and a multiple of 8 along K: its two values there."""
    if staged is None:
        return None
    if staged.granularity.along == "each":
        read = cache(lambda k: staged.read(k + 2 * (ptx.lane() & 3), 2))
        return lambda r, k: read(k)
    rows = [staged.read(warp_tile.row(r)) * 2 for r in warp_tile.thread_rows]
    return lambda r, k: rows[r]


def _decode_int4(left: Fragment, run: Run, group_size: int, first: int) -> None:
    """The half of a stage that starts at depth `first`."""
    warp_tile, lane = left.warp_tile, ptx.lane()
    for strip in range(warp_tile.strips):
        number = (warp_tile.first_row + strip * warp_tile.pitch) >> 4
        start = run.address + number * int4_strip_bytes(group_size)
        codes = ptx.load(start + 8 * first + 16 * lane, Int32, 4)
        for k in range(0, BLOCK // 2, 16):
            if k % group_size == 0:
                place = start + 1024 + 64 * ((first + k) // group_size) + 8 * (lane >> 2)
                factors = Factors.of(left.dtype, ptx.load(place, Int32, 2))
            left.set_square(strip, k, factors.widened(codes[k // 16]))
