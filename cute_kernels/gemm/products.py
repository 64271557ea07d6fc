"""How one stage of quantized operands reaches the sums, on both architectures.

`GemmKernel.method` picks one. The plain product, "direct", is in the kernels' own loops, because
it alone can stay in flight from one stage to the next.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32

from cute_kernels.device import narrow, ptx
from cute_kernels.device.integers import quotient
from cute_kernels.device.smem import Run, Tile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment, Share
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.gemm.factors import Staged
from cute_kernels.gemm.quantization import BLOCK, COARSE, int4_strip_bytes


@dataclass(frozen=True)
class Stage:
    a: Any  # a Tile of M x K, or an int4 weight's Run
    b: Tile  # of K x N
    factors: dict[str, Staged]


def add_stage(config: GemmKernel, mma: Any, acc: Accumulator, stage: Stage) -> None:
    if config.method == "promoted":
        _add_promoted(mma, acc, stage)
        return
    left = mma.fragment(config.tile.k)
    if config.dtypes[0] == "int4":
        _decode_int4(left, stage.a, config.quantization.group_size)
    else:
        _decode_bytes(left, stage, config)
    mma.issue(acc, left, stage.b, add=True)
    mma.wait(acc)


def _add_promoted(mma: Any, acc: Accumulator, stage: Stage) -> None:
    """Sums one stage on the tensor cores, then adds that in fp32, times the stage's scales.

    The fp8 tensor cores keep only about 14 bits of a running sum. The second accumulator needs
    registers, so a large tile goes piece by piece. One warpgroup adds while another multiplies;
    making them take turns is slower than leaving that to the hardware.
    """
    rows = 64 if mma.team_warps == 4 else mma.rows
    cols = mma.cols if mma.rows // rows * mma.cols <= 192 else min(mma.cols, 128)
    piece, (top, left) = replace(mma, shape=(rows, cols), grid=(1, 1)), mma.origin
    for row, col in product(range(0, mma.rows, rows), range(0, mma.cols, cols)):
        if row or col:
            acc.pin()
            ptx.end_block()  # or ptxas starts this piece early, in registers that it lacks
        sums, total = piece.accumulator(), acc.piece(row, rows, col, cols)
        piece.issue(sums, stage.a.rows(top + row, rows), stage.b.cols(left + col, cols))
        scale = _scales(stage.factors, total.share)
        piece.wait(sums)
        for r, c in product(total.share.thread_rows, total.share.thread_cols):
            term = Float32(sums[r, c])
            total[r, c] = (
                ptx.fma(term, scale(r, c), total[r, c]) if stage.factors else total[r, c] + term
            )


def _scales(factors: dict[str, Staged], share: Share) -> Any:
    """The product of both operands' scales, as a function of a thread's row and column."""
    a, b, one = factors.get("scale_a"), factors.get("scale_b"), Float32(1.0)
    rows = [a.read(share.row(r))[0] if a else one for r in share.thread_rows]
    if b is None:
        return lambda r, c: rows[r]
    if b.spread.across == "each":
        return lambda r, c: rows[r] * b.read(share.col(c))[0]
    cols = [
        b.read(quotient(share.first_col + col, COARSE))[0] for col in range(0, share.cols, COARSE)
    ]
    return lambda r, c: rows[r] * cols[4 * c // COARSE]


def _decode_bytes(left: Fragment, stage: Stage, config: GemmKernel) -> None:
    """`scale * (values - zero)`, with such of the two as are staged."""
    share, lane = left.share, ptx.lane()
    tile = stage.a.rows(share.first_row, share.height)
    zero, scale = (_by_element(stage.factors.get(name), share) for name in ("zero_a", "scale_a"))
    for strip, k in share.squares():
        words = []
        for half, r in product((0, 8), (2 * strip, 2 * strip + 1)):
            row = strip * share.pitch + r % 2 * 8
            pair = _read_pair(tile, lane >> 2, 2 * (lane & 3), (row, k + half))
            values = narrow.to_floats(config.dtypes[0], pair, config.fp8_cores)
            if zero:
                values = [x - z for x, z in zip(values, zero(r, k + half), strict=True)]
            if scale:
                values = [x * s for x, s in zip(values, scale(r, k + half), strict=True)]
            words.append(ptx.pack(left.dtype, *values))
        left.set_square(strip, k, words)


def _read_pair(tile: Tile, row: Int32, k: Int32, step: tuple[int, int]) -> Int32:
    """Two neighbours along K, as the low bytes of a word."""
    if not tile.transposed:
        return ptx.load_unsigned(tile.address_of(row, k, step), 16)
    low, high = (ptx.load_unsigned(tile.address_of(k + i, row, step[::-1]), 8) for i in (0, 1))
    return low | high << 8


def _by_element(factor: Staged | None, share: Share) -> Any:
    """As a function of a thread's row and a multiple of 8 along K: its two values there."""
    if factor is None:
        return None
    if factor.spread.along == "each":
        read = cache(lambda k: factor.read(k + 2 * (ptx.lane() & 3), 2))
        return lambda r, k: read(k)
    rows = [factor.read(share.row(r)) * 2 for r in share.thread_rows]
    return lambda r, k: rows[r]


def _decode_int4(left: Fragment, run: Run, group_size: int) -> None:
    """A code in the low bits of 128 (bf16) or 1024 (fp16) adds itself to that number."""
    share, lane, dtype = left.share, ptx.lane(), left.dtype
    base = {BFloat16: 0x4300_4300, Float16: 0x6400_6400}[dtype]
    for strip in range(share.strips):
        number = (share.first_row + strip * share.pitch) >> 4
        start = run.address + number * int4_strip_bytes(group_size)
        codes = [x for half in (0, 512) for x in ptx.load(start + half + 16 * lane, Int32, 4)]
        for group in range(BLOCK // group_size):
            rows = ptx.load(start + 1024 + 64 * group + 8 * (lane >> 2), Int32, 2)
            zeros = [(word & 15) * 0x1_0001 | base for word in rows]
            scales = [ptx.pack(dtype, *[(word & -16).bitcast(Float32)] * 2) for word in rows]
            for k in range(group * group_size, (group + 1) * group_size, 16):
                pairs = [
                    narrow.masked_or(codes[k // 16] >> 4 * i, 0xF_000F, base) for i in range(4)
                ]
                words = [
                    narrow.multiply(
                        dtype, narrow.subtract(dtype, pair, zeros[i % 2]), scales[i % 2]
                    )
                    for i, pair in enumerate(pairs)
                ]
                left.set_square(strip, k, words)
