"""The kernels that can serve a GEMM call, whatever its sizes."""

from collections.abc import Iterator
from dataclasses import replace

from cute_kernels.gemm.kernels.config import BITS, GemmKernel, GemmTile
from cute_kernels.gemm.kernels.head.config import SLOT
from cute_kernels.runtime.gpu import Gpu

LARGE = 128 * 192  # tiles, which serve no tiny product, and so need no variant without `claims`

# Each gets as many of its stages as fit.
SIXTEEN_BITS = (
    GemmTile(90, 128, 256, 64, 4, (2, 1), store_slots=2),
    GemmTile(90, 128, 192, 64, 5, (1, 1), ping_pong=True, store_slots=1),
    GemmTile(90, 128, 192, 64, 5, (2, 1), store_slots=1),
    GemmTile(90, 128, 128, 64, 5, (1, 1), ping_pong=True, store_slots=4),
    GemmTile(90, 128, 128, 64, 6, (2, 1), store_slots=2),
    GemmTile(90, 128, 96, 64, 7, (2, 1), store_slots=1),
    GemmTile(90, 128, 64, 64, 8, (2, 1), store_slots=2),
    GemmTile(90, 192, 192, 64, 4, (3, 1), store_slots=1),
    GemmTile(90, 192, 128, 64, 5, (3, 1), store_slots=1),
    GemmTile(90, 64, 192, 64, 6, (1, 1), store_slots=2),
    GemmTile(90, 64, 128, 64, 9, (1, 1), store_slots=1),
    GemmTile(90, 64, 64, 64, 13, (1, 1), store_slots=2),
    # Two of these fit an SM, so the next kernel can start beside it.
    GemmTile(90, 64, 128, 64, 4, (1, 1), store_slots=2),
    GemmTile(90, 64, 16, 64, 11, (1, 1)),
    GemmTile(80, 128, 256, 64, 3, (2, 4)),
    GemmTile(80, 128, 256, 32, 4, (2, 4)),
    GemmTile(80, 128, 128, 32, 4, (2, 2)),
    GemmTile(80, 64, 64, 64, 4, (2, 2)),
    GemmTile(80, 64, 16, 64, 6, (4, 1)),
)
# One warp to a CTA, on every GPU: for a great number of tiny products.
TINY = GemmTile(80, 16, 16, 32, 2, (1, 1)), GemmTile(80, 32, 32, 32, 2, (1, 1))
EIGHT_BITS = (
    GemmTile(90, 128, 256, 128, 4, (2, 1), store_slots=2),
    GemmTile(90, 128, 192, 128, 5, (1, 1), ping_pong=True, store_slots=1),
    GemmTile(90, 192, 128, 128, 5, (3, 1), store_slots=1),
    GemmTile(90, 128, 128, 128, 6, (2, 1), store_slots=2),
    GemmTile(90, 64, 64, 128, 12, (1, 1), store_slots=2),
    GemmTile(90, 64, 16, 128, 14, (1, 1)),
    GemmTile(80, 128, 128, 128, 3, (2, 4)),
    GemmTile(80, 64, 32, 128, 4, (4, 1)),
)
DECODED = (
    GemmTile(90, 128, 256, 128, 3, (2, 1), store_slots=0.5),
    GemmTile(90, 256, 128, 128, 4, (2, 1), store_slots=1),
    GemmTile(90, 192, 192, 128, 3, (3, 1), store_slots=1),
    GemmTile(90, 192, 128, 128, 4, (3, 1), store_slots=1),
    GemmTile(90, 128, 128, 128, 5, (2, 1), store_slots=1),
    GemmTile(90, 128, 64, 128, 8, (2, 1), store_slots=1),
    GemmTile(90, 256, 16, 128, 10, (4, 1)),
    GemmTile(90, 128, 16, 128, 8, (2, 1)),
    GemmTile(80, 128, 128, 128, 3, (4, 2)),
    GemmTile(80, 64, 16, 128, 4, (4, 1)),
)
ROUNDED = (
    GemmTile(90, 128, 256, 32, 4, (2, 1), store_slots=2),
    GemmTile(90, 128, 192, 32, 5, (1, 1), ping_pong=True, store_slots=1),
    GemmTile(90, 192, 192, 32, 4, (3, 1), store_slots=1),
    GemmTile(90, 128, 128, 32, 6, (2, 1), store_slots=2),
    GemmTile(90, 128, 64, 32, 8, (2, 1), store_slots=2),
    GemmTile(90, 64, 64, 32, 13, (1, 1), store_slots=2),
    GemmTile(90, 128, 16, 32, 12, (2, 1)),
    GemmTile(90, 64, 16, 32, 11, (1, 1)),
    GemmTile(80, 128, 128, 32, 3, (2, 4)),
    GemmTile(80, 64, 32, 32, 4, (4, 1)),
)
SPLIT = (
    GemmTile(90, 128, 128, 32, 5, (2, 1), store_slots=1),
    GemmTile(90, 128, 96, 32, 6, (2, 1), store_slots=1),
    GemmTile(90, 192, 64, 32, 5, (3, 1), store_slots=1),
    GemmTile(90, 128, 64, 32, 7, (2, 1), store_slots=1),
    GemmTile(90, 128, 32, 32, 9, (2, 1)),
    GemmTile(90, 128, 16, 32, 10, (2, 1)),
    GemmTile(80, 128, 64, 32, 3, (4, 2)),
    GemmTile(80, 64, 16, 32, 4, (4, 1)),
)


def kernels(gpu: Gpu, family: GemmKernel) -> Iterator[GemmKernel]:
    """`family` with each tile that suits it, in place of its own."""
    bits = [BITS[dtype] for dtype in family.dtypes]
    tables = {(8, 8): EIGHT_BITS, (16, 16): SIXTEEN_BITS, (32, 32): ROUNDED, (32, 48): SPLIT}
    table = tables.get((bits[0], bits[1]), DECODED)
    for tile in table:
        if tile.arch == gpu.arch and _suits(family, tile):
            stages = range(tile.stages, 1 if table is DECODED else 2, -1)
            claims = tile.arch == 90 and tile.m * tile.n >= LARGE
            sized = [replace(tile, stages=count) for count in stages]
            options = [replace(family, tile=x, claims=claims) for x in sized]
            yield from [kernel for kernel in options if kernel.smem_bytes <= gpu.smem_limit][:1]
    is_plain = not (family.groups or family.in_order or family.epilogue.is_upright)
    if table is SIXTEEN_BITS and family.batched and is_plain:
        yield from (replace(family, tile=tile) for tile in TINY)


def _suits(family: GemmKernel, tile: GemmTile) -> bool:
    if family.epilogue.gated and tile.n % 64:
        return False
    if family.epilogue.logits and (tile.n // tile.grid[1] % SLOT or _is_slow_at_logits(tile)):
        return False
    if family.epilogue.logits and family.in_order and tile.arch == 90 and tile.n != 192:
        return False  # a warp sums the exponentials of all its columns; Ampere's all have 64
    if family.epilogue.adds and (
        tile.n % 64 or not tile.store_slots or family.out_layout != "aligned"
    ):
        return False
    is_large = tile.warps == 16 or tile.m * tile.n >= LARGE
    if is_large and family.method == "decoded" and family.dtypes[0] != "int4":
        return False  # bytes take more registers to decode
    if tile.store_slots % 1 and family.out_layout not in ("columns", "strided"):
        return False  # only that store can do with half a buffer
    if tile.warps == 12 and family.method == "decoded" and replace(family, tile=tile).staged:
        return False  # and so do the addresses of scales
    if tile.ping_pong and (family.gathers or (family.groups and family.epilogue.gated)):
        return False  # a narrower tile gathers the rows more often, and the gate's stores spill
    return not tile.ping_pong or (family.method == "direct" and family.groups != "depth")


def _is_slow_at_logits(tile: GemmTile) -> bool:
    """Of Hopper's large tiles, one is fastest at every depth: it hides the exponentials."""
    is_large = tile.ping_pong or tile.m * tile.n >= LARGE
    return tile.arch == 90 and is_large and not (tile.ping_pong and tile.n == 192)
