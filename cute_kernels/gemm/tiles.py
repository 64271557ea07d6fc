"""Which tile a GEMM gets."""

from cute_kernels.gemm.config import GemmTile
from cute_kernels.runtime.gpu import Gpu

TILES = (
    GemmTile(90, 128, 256, 64, 4, (2, 1), cluster=2, store_slots=2),
    GemmTile(90, 128, 192, 64, 5, (1, 1), ping_pong=True, cluster=2, store_slots=1),
    GemmTile(90, 128, 128, 64, 6, (1, 1), ping_pong=True, store_slots=2),
    GemmTile(90, 64, 64, 64, 8, (1, 1), store_slots=2),
    GemmTile(80, 128, 256, 64, 3, (2, 4)),
    GemmTile(80, 128, 128, 32, 4, (2, 2)),
)


def all_tiles(gpu: Gpu) -> tuple[GemmTile, ...]:
    return tuple(t for t in TILES if t.arch == gpu.arch and t.smem_bytes <= gpu.smem_limit)


def choose_tile(gpu: Gpu, m: int, n: int, k: int, batches: int) -> GemmTile:
    return all_tiles(gpu)[2 if gpu.arch == 90 else -1]
