"""A model of a GEMM's time, in clocks. It only has to rank the ways of cutting up one product.

The Hopper rates are fitted to timings of some 4,600 choices on 230 shapes. The Ampere ones come
from an A100's data sheet.
"""

from dataclasses import dataclass
from math import gcd

from cute_kernels.gemm.config import Call, GemmTile
from cute_kernels.runtime.gpu import Gpu

# Per clock, for the whole GPU.
MEMORY_BYTES = {80: 1200, 90: 2000}
L2_LINES = 75  # of 128 bytes; a row that is not aligned to that asks for two
OUTSIDE_LINES = 10.5  # TMA's zeros for rows outside the matrix are much slower than data

# Per clock, for one SM.
PRODUCTS = {80: 1024, 90: 2275}
SM80_BYTES = 48
PART_BYTES_OUT, PART_BYTES_IN = 19, 92  # of split tiles' sums


@dataclass(frozen=True)
class Choice:
    tile: GemmTile
    swapped: bool  # computes the transpose, which puts few rows on the instructions' narrow side
    whole: int  # tiles
    tails: int = 0  # tiles after them, which are split along K
    parts: int = 1


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def grid(call: Call, tile: GemmTile) -> tuple[int, int]:
    """The clusters' tiles that cover one matrix."""
    width = call.n * (2 if call.epilogue.gated else 1)
    return ceil_div(call.m, tile.m * tile.stacking[0]), ceil_div(width, tile.n * tile.stacking[1])


def clocks(gpu: Gpu, call: Call, choice: Choice) -> float:
    """`call` is as the kernel sees it, after any swap."""
    tile, size = choice.tile, choice.tile.m * choice.tile.n
    steps, waves = ceil_div(call.k, tile.k), ceil_div(choice.whole, gpu.sm_count // tile.cluster)
    store = size * (0.25 if call.out_layout == "strided" else 0.036 if tile.arch == 90 else 0.08)
    loops, end = 0.0, store
    if waves:
        loop = steps * _step(call, tile, choice.whole / waves)
        if _hides_stores(tile) and waves > 1:
            loops = waves * max(loop, (loop + store * (1 + 2 / max(tile.store_slots, 1))) / 2)
        else:
            loops = waves * (loop + store) - (0 if choice.tails else store)
    if choice.tails:
        loops += ceil_div(steps, choice.parts) * _step(call, tile, choice.tails * choice.parts)
        end += 520 + 4 * size * (1 / PART_BYTES_OUT + choice.parts / PART_BYTES_IN)
    memory = 2 * call.batches * call.k * (call.m + call.n) / MEMORY_BYTES[tile.arch]
    return _soft_maximum(3.1, loops, memory) + end


def _step(call: Call, tile: GemmTile, clusters: float) -> float:
    """One stage of K, while so many clusters work."""
    multiply = max(tile.m * tile.n * tile.k / PRODUCTS[tile.arch], 144)
    if tile.arch == 80:
        return _soft_maximum(4, multiply, 2 * tile.k * (tile.m + tile.n) / SM80_BYTES)
    requests = outside = 0.0
    sides = (
        (call.m, tile.m, call.a_k_major),
        (call.n * (1 + call.epilogue.gated), tile.n, call.b_k_major),
    )
    for (extent, size, k_major), stacked, count in zip(
        sides, tile.stacking, grid(call, tile), strict=True
    ):
        filled = extent / (count * stacked * size)
        lines = stacked * (size if k_major else tile.k * ceil_div(size, 64))
        requests += lines * filled * (2 - gcd(call.k if k_major else extent, 64) / 64)
        outside += lines * (1 - filled)
    shared = clusters * requests / L2_LINES, clusters * outside / OUTSIDE_LINES
    own = 0.6 * requests / tile.cluster
    # Two CTAs that share a stage also share their stalls, less so with a tile in reserve.
    coupling = 1 if not tile.shares else 1.05 if tile.ping_pong and call.b_k_major else 1.09
    return _soft_maximum(2.15, multiply, own, *shared) * coupling


def _hides_stores(tile: GemmTile) -> bool:
    """An SM holds two tiles: in two warpgroups, or in two CTAs."""
    return tile.ping_pong if tile.arch == 90 else tile.warps == 4


def _soft_maximum(sharpness: float, *limits: float) -> float:
    """Limits that come close to each other cost more than the largest alone."""
    return sum(limit**sharpness for limit in limits) ** (1 / sharpness)
