"""How a GEMM is cut up: of all tiles, orientations and splits, the one that `cost` ranks first."""

from collections.abc import Iterator

from cute_kernels.gemm import cost
from cute_kernels.gemm.config import Call, GemmTile
from cute_kernels.gemm.cost import Choice, ceil_div
from cute_kernels.runtime.gpu import Gpu

MAX_PARTS = 32

# 256 x 192 is no faster than these, and prefetching to L2 while the kernel before ends costs short
# kernels more than it gains long ones. On SM80, wide tiles with stages of 64 run out of registers.
TILES = (
    GemmTile(90, 128, 256, 64, 4, (2, 1), shares="b", store_slots=2),
    GemmTile(90, 128, 256, 64, 4, (2, 1), shares="a", store_slots=2),
    GemmTile(90, 128, 192, 64, 5, (1, 1), ping_pong=True, shares="b", store_slots=1),
    GemmTile(90, 128, 192, 64, 5, (2, 1), shares="b", store_slots=1),
    GemmTile(90, 128, 160, 64, 5, (2, 1), shares="a", store_slots=1),
    GemmTile(90, 128, 128, 64, 5, (1, 1), ping_pong=True, shares="b", store_slots=4),
    GemmTile(90, 128, 128, 64, 6, (2, 1), shares="b", store_slots=2),
    GemmTile(90, 128, 96, 64, 6, (2, 1), shares="b", store_slots=2),
    GemmTile(90, 128, 64, 64, 8, (2, 1), store_slots=2),
    GemmTile(90, 64, 256, 64, 5, (1, 1), shares="b", store_slots=2),
    GemmTile(90, 64, 128, 64, 8, (1, 1), ping_pong=True, store_slots=2),
    GemmTile(90, 64, 96, 64, 9, (1, 1), store_slots=1),
    GemmTile(90, 64, 64, 64, 12, (1, 1), shares="a", store_slots=2),
    # For few rows, swapped. Two of the smallest fit an SM, so the next kernel can start beside it.
    GemmTile(90, 128, 32, 64, 11, (2, 1)),
    GemmTile(90, 128, 16, 64, 12, (2, 1), shares="b"),
    GemmTile(90, 64, 32, 64, 9, (1, 1), shares="b"),
    GemmTile(90, 64, 16, 64, 11, (1, 1)),
    GemmTile(80, 128, 256, 32, 4, (2, 4)),
    GemmTile(80, 128, 128, 32, 4, (2, 2)),
    GemmTile(80, 64, 64, 64, 4, (2, 2)),
    GemmTile(80, 64, 16, 64, 6, (4, 1)),
)


def all_tiles(gpu: Gpu) -> tuple[GemmTile, ...]:
    return tuple(t for t in TILES if t.arch == gpu.arch and t.smem_bytes <= gpu.smem_limit)


def choose(gpu: Gpu, call: Call) -> Choice:
    seen = {False: call, True: call.transposed}
    return min(
        choices(gpu, call), key=lambda choice: cost.clocks(gpu, seen[choice.swapped], choice)
    )


def choices(gpu: Gpu, call: Call) -> Iterator[Choice]:
    gated = call.epilogue.gated
    for swapped in (False,) if gated else (False, True):
        seen = call.transposed if swapped else call
        # Unless the tile is narrow, the other orientation is better: it has whole rows to store.
        scatters = seen.out_layout == "strided" and call.out_order != "none" and not gated
        for tile in all_tiles(gpu):
            if not (gated and tile.n % 64) and not (scatters and tile.n > 64):
                yield from _splits(gpu, seen, tile, swapped)


def _splits(gpu: Gpu, call: Call, tile: GemmTile, swapped: bool) -> Iterator[Choice]:
    rows, cols = cost.grid(call, tile)
    count, places = call.batches * rows * cols, gpu.sm_count // tile.cluster
    yield Choice(tile, swapped, count)
    tails, steps = count % places, ceil_div(call.k, tile.k)
    if tails and not tile.ping_pong:
        most = min(places // tails, steps, MAX_PARTS)
        wanted = [parts for parts in (most, most // 2, most // 4) if parts > 1]
        for parts in sorted({ceil_div(steps, ceil_div(steps, parts)) for parts in wanted}):
            yield Choice(tile, swapped, count - tails, tails, parts)  # and none of them is empty
