"""Which tile a GEMM gets: the one for which a small model predicts the fewest clocks."""

from cute_kernels.gemm.config import GemmTile
from cute_kernels.runtime.gpu import Gpu

# Each tile's speed over a long K, relative to its architecture's best. Smaller tiles move more
# bytes for each product. 256 x 192 is no faster than these, and on SM80 stages of 64 leave too few
# registers.
SPEEDS = {
    GemmTile(90, 128, 256, 64, 4, (2, 1), cluster=2, store_slots=2): 1.0,
    GemmTile(90, 128, 192, 64, 5, (1, 1), ping_pong=True, cluster=2, store_slots=1): 1.0,
    GemmTile(90, 128, 128, 64, 5, (1, 1), ping_pong=True, cluster=2, store_slots=4): 0.92,
    GemmTile(90, 128, 128, 64, 6, (2, 1), store_slots=2): 0.85,
    GemmTile(90, 64, 128, 64, 8, (1, 1), store_slots=2): 0.6,
    GemmTile(90, 64, 64, 64, 12, (1, 1), store_slots=2): 0.4,
    GemmTile(80, 128, 256, 32, 4, (2, 4)): 1.0,
    GemmTile(80, 128, 128, 32, 4, (2, 2)): 0.96,
    GemmTile(80, 64, 64, 64, 4, (2, 2)): 0.55,
}


def all_tiles(gpu: Gpu) -> tuple[GemmTile, ...]:
    return tuple(t for t in SPEEDS if t.arch == gpu.arch and t.smem_bytes <= gpu.smem_limit)


def choose_tile(gpu: Gpu, m: int, n: int, k: int, batches: int) -> GemmTile:
    def clocks(tile: GemmTile) -> float:
        clusters = batches * -(-m // (tile.m * tile.cluster)) * -(-n // tile.n)
        waves = -(-clusters // (gpu.sm_count // tile.cluster))
        multiply, store = _clocks_per_element(tile, k)
        if _overlaps_stores(tile):
            return tile.m * tile.n * (waves * max(multiply, (multiply + store) / 2) + store)
        return tile.m * tile.n * waves * (multiply + store)

    return min(all_tiles(gpu), key=clocks)


def _clocks_per_element(tile: GemmTile, k: int) -> tuple[float, float]:
    """For the K loop, and for what comes between two of them."""
    depth = -(-k // tile.k) * tile.k
    if tile.arch == 80:
        return depth / 1024 / SPEEDS[tile], 0.08
    store = (0.02 + 0.04 / tile.store_slots) * (2 if tile.ping_pong else 1)
    return depth / 2048 / SPEEDS[tile], store


def _overlaps_stores(tile: GemmTile) -> bool:
    """An SM holds two tiles: in two warpgroups, or in two CTAs."""
    return tile.ping_pong if tile.arch == 90 else tile.warps == 4
