"""The forward's tile."""

import math
from collections.abc import Iterator
from functools import cache

from cute_kernels.attention.heuristics.common import (
    TINY_TILES,
    fitting_tiles,
    tiny_side,
)
from cute_kernels.attention.kernels.config import WIDE, ForwardKernel, ForwardTile, padded_dim
from cute_kernels.attention.kernels.params import OPEN, PLAIN, Features, Window
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.runtime.gpu import Gpu

Table = dict[int, dict[ForwardTile, float]]

# In narrow heads the exponentials take about as long as the products, and more warpgroups hide them
# better. By the widest head dim, the tiles with their speed on long rows, which a taller one may
# lose again to padding. 192 rows with 128 keys spill beyond head dim 64.
NARROW_SM90 = {
    64: {
        ForwardTile(90, 192, 128, 12, 3, q_stages=2, store_slots=1): 1.0,
        ForwardTile(90, 256, 64, 16, 4, q_stages=2, store_slots=1): 0.89,
        ForwardTile(90, 128, 128, 8, 3, q_stages=2, store_slots=1): 0.76,
    },
    96: {
        ForwardTile(90, 192, 96, 12, 2, q_stages=2, store_slots=1): 1.0,
        ForwardTile(90, 128, 128, 8, 2, q_stages=2, store_slots=2): 0.9,
    },
}
# Likewise, for calls without options, which leave more registers. At head dim 128 a third warpgroup
# gains 10% within a tile, and loses most of that between tiles.
PLAIN_SM90 = {
    48: NARROW_SM90[64] | {ForwardTile(90, 256, 80, 16, 4, q_stages=2, store_slots=1): 0.94},
    **NARROW_SM90,
    128: {
        ForwardTile(90, 192, 80, 12, 2, q_stages=2, store_slots=1): 1.0,
        ForwardTile(90, 128, 128, 8, 2, q_stages=2, store_slots=2): 0.966,
    },
}
LIGHT_MASKS = Features.of(["kv_valid"]), Features.of(["mask_bits", "mask_cells"])
TALLER = 0.3  # the power of a tile's height that its speed follows, where L2 is the limit
LEAN_TINY = ForwardTile(80, 64, 64, 2, 1)  # in narrow heads without options


def all_forward_tiles(
    gpu: Gpu, dim: int, v_dim: int, features: Features = PLAIN
) -> tuple[ForwardTile, ...]:
    if max(dim, v_dim) > WIDE:
        return ()
    sides = TINY_TILES if tiny_side(gpu, max(dim, v_dim), 1, 1, OPEN, features) else ()
    tiny = [_tiny_tile(side, max(dim, v_dim), features) for side in sides]
    return tuple(dict.fromkeys((*_usual_tiles(gpu, dim, v_dim, features), *tiny)))


@cache
def _usual_tiles(gpu: Gpu, dim: int, v_dim: int, features: Features) -> list[ForwardTile]:
    hungry = features.has_any("seed", "alibi_slopes", "segment_ids")
    is_heavy = features.has_any("block_lists", "bias") and features not in LIGHT_MASKS
    warps = 8 if hungry else 12 if is_heavy else 16  # for registers
    narrow = [tile for tile in _speeds(gpu, dim, v_dim, features) if tile.warps <= warps]
    others = (_forward_sm90 if gpu.arch == 90 else _forward_sm80)(dim, v_dim, features)
    tiles = fitting_tiles(
        gpu, [ForwardKernel("", dim, v_dim, x, features) for x in (*narrow, *others)]
    )
    return [tile for tile in narrow if tile in tiles] or tiles[:1]


def narrow_tiles(
    gpu: Gpu, dim: int, v_dim: int, features: Features = PLAIN, table: Table = NARROW_SM90
) -> dict[ForwardTile, float]:
    """A function takes as many registers as a wider head."""
    width = max(dim, v_dim, 96 * features.has_any("score_mod", "mask_mod"))
    fitting = (tiles for widest, tiles in table.items() if width <= widest)
    return next(fitting, {}) if gpu.arch == 90 else {}


def _speeds(gpu: Gpu, dim: int, v_dim: int, features: Features) -> dict[ForwardTile, float]:
    return narrow_tiles(gpu, dim, v_dim, features, NARROW_SM90 if features.names else PLAIN_SM90)


def _tiny_tile(side: int, width: int, features: Features) -> ForwardTile:
    is_lean = side == LEAN_TINY.queries and width <= 64 and not features.names
    return LEAN_TINY if is_lean else TINY_TILES[side]


def choose_forward_tile(
    gpu: Gpu,
    dim: int,
    v_dim: int,
    q_len: int,
    k_len: int,
    heads: int,
    window: Window,
    features: Features = PLAIN,
) -> ForwardTile:
    """`heads` counts those of all batches. Packed sequences give their mean lengths."""
    # Rows that end within a sector and take two loads make L2 the limit, and favour tall tiles.
    odd = TALLER * (dim > 64 and dim % 16 > 0)
    dim, v_dim = padded_dim(dim), padded_dim(v_dim)
    speeds = {x: s * x.queries**odd for x, s in _speeds(gpu, dim, v_dim, features).items()}
    if window.left < OPEN:
        k_len = min(k_len, window.left + window.right + 1)
    causal = window.right == 0 and window.left >= k_len

    def cost(tile: ForwardTile) -> float:
        is_packed, is_listed = "cu_seqlens_q" in features, "block_lists" in features
        count = q_len / tile.queries + 0.5 if is_packed else ceil_div(q_len, tile.queries)
        keys = ceil_div(k_len, tile.keys) * tile.keys + is_listed * tile.queries / 2  # a diagonal
        rounds: float = math.ceil(count * heads / gpu.sm_count)
        if causal and rounds > 1:  # tiles of unequal cost fill the last round
            keys -= (min(count * tile.queries, keys) - tile.queries) / 2
            rounds = count * heads / gpu.sm_count
        return rounds * tile.queries * (keys + tile.keys) / speeds.get(tile, 1.0)

    if side := tiny_side(gpu, max(dim, v_dim), q_len, k_len, heads, features):
        return _tiny_tile(side, max(dim, v_dim), features)
    return min(_usual_tiles(gpu, dim, v_dim, features), key=cost)


def _forward_sm90(dim: int, v_dim: int, features: Features) -> Iterator[ForwardTile]:
    # Wider blocks paid for with the output's buffers or the second Q are slower.
    for keys in (128, 96, 64):
        if 3 * keys // 4 + v_dim // 2 <= 192:  # registers for the scores, weights and output
            for q_stages, store_slots in ((2, 2), (1, 2), (1, 1)):
                yield ForwardTile(90, 128, keys, 8, 2, q_stages, store_slots)


def _forward_sm80(dim: int, v_dim: int, features: Features) -> Iterator[ForwardTile]:
    # 32 queries to a warp halve the reads of K and V. The blocks are as wide as goes without
    # spills.
    if dim == v_dim == 64 and not features.names:
        yield ForwardTile(80, 128, 128, 4, 1)
    if v_dim <= (64 if features.names else 128):
        yield ForwardTile(80, 128, 64 if v_dim <= 96 else 48, 4, 1)
    elif v_dim <= 128:
        yield ForwardTile(80, 128, 32, 4, 1)
    yield ForwardTile(80, 128, 64, 8, 1)  # an A100 has room for one such CTA, and wants 8 warps
    yield ForwardTile(80, 64, 64, 4, 1)
