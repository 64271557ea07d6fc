"""Which kernels and tiles a call gets. Lists run from best to worst; the first that fits wins."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from functools import cache, partial
from typing import Any, TypeVar, cast

from cute_kernels.attention.kernels.chunk.config import (
    MIN_BLOCKS,
    ROUNDS,
    SPLIT_COST,
    ChunkTile,
    WideTile,
)
from cute_kernels.attention.kernels.config import (
    WIDE,
    BackwardKernel,
    BackwardTile,
    BiasGradientKernel,
    ForwardKernel,
    ForwardTile,
    TinyBackwardKernel,
    WideBackwardTile,
    padded_dim,
)
from cute_kernels.attention.kernels.decode.config import SUPPORTS, DecodeKernel
from cute_kernels.attention.kernels.params import OPEN, PLAIN, Features, Window
from cute_kernels.gemm.blocks.sizes import ceil_div, round_up
from cute_kernels.runtime.gpu import Gpu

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
# Wider products read less of shared memory, but these leave no room for the next work tile's keys.
WIDE_STEPS_SM90 = BackwardTile(90, 128, 80, 8, 2, held_stages=1, store_slots=2)
HUNGRY = ("bias", "seed")  # options that need many registers in every block
SHORT_ROW = 6  # keys, for each element of the head dim
LONG_WORK = 5000  # queries that see a key
# From here on the decode kernels win, which pack heads into a tile and split the keys.
SHORT_QUERY, LONG_KEYS = 16, 512
SPARED_BYTES = 2**27  # from here on, the microsecond that spare workers cost a decode is small
MIN_KEYS = 32  # of a split
MIN_SAVING = 128 * 128  # in scores; less is not worth the compile of one more kernel
PART_COST = 4  # in visits: to write a part of a bias's gradient, and to add it to the others
PLAN_COST = 3  # in blocks: the launches before and after a chunk kernel that the device plans
# By their side, for sequences that leave most of a larger tile empty. Several CTAs share an SM.
TINY_TILES = {32: ForwardTile(80, 32, 32, 2, 1), 64: ForwardTile(80, 64, 64, 4, 1)}
TINY_DIM = 128  # their widest head
MANY_VISITS = 4  # to a tile of a bias's gradient, which outweigh a Hopper CTA's start and end

Kernel = TypeVar("Kernel", ForwardKernel, BackwardKernel)


def staged(gpu: Gpu, config: Kernel) -> Kernel:
    """With as many stages for its bias as are of use and have room.

    A tiny tile has other CTAs to hide its loads, and its rows are seldom aligned.
    """
    tile = config.tile
    is_tiny = tile in TINY_TILES.values() and max(config.dim, config.v_dim) <= TINY_DIM
    if "bias" not in config.features or is_tiny or isinstance(tile, WideBackwardTile):
        return config
    counts = (2, 1) if tile.arch == 90 else (tile.stages,)
    options = (replace(config, bias_stages=stages) for stages in counts)
    return next((x for x in options if x.smem_bytes <= gpu.smem_limit), config)


def _fitting(gpu: Gpu, configs: Iterable[Kernel]) -> list[Any]:
    """Their tiles; with a bias, only those that have room for it, if any has."""
    fitting = [staged(gpu, x) for x in configs if x.smem_bytes <= gpu.smem_limit]
    return [x.tile for x in [x for x in fitting if x.bias_stages] or fitting]


def all_forward_tiles(
    gpu: Gpu, dim: int, v_dim: int, features: Features = PLAIN
) -> tuple[ForwardTile, ...]:
    if max(dim, v_dim) > WIDE:
        return ()
    tiny = TINY_TILES.values() if tiny_side(gpu, max(dim, v_dim), 1, 1, OPEN, features) else ()
    return tuple(dict.fromkeys((*_usual_tiles(gpu, dim, v_dim, features), *tiny)))


@cache
def _usual_tiles(gpu: Gpu, dim: int, v_dim: int, features: Features) -> list[ForwardTile]:
    hungry = features.has_any("seed", "alibi_slopes", "segment_ids")
    warps = 8 if hungry else 12 if features.has_any("block_lists", "bias") else 16  # for registers
    narrow = [tile for tile in _narrow_tiles(gpu, dim, v_dim) if tile.warps <= warps]
    others = (_forward_sm90 if gpu.arch == 90 else _forward_sm80)(dim, v_dim, features)
    tiles = _fitting(gpu, [ForwardKernel("", dim, v_dim, x, features) for x in (*narrow, *others)])
    return [tile for tile in narrow if tile in tiles] or tiles[:1]


def tiny_side(gpu: Gpu, dim: int, q_len: int, k_len: int, heads: int, features: Features) -> int:
    """Of the tiles that very many, very short sequences take, on Ampere's kernels. Else 0.

    Among packed sequences, one may be long.
    """
    if dim > TINY_DIM or heads < 4 * gpu.sm_count or "cu_seqlens_q" in features:
        return 0
    return next((side for side in TINY_TILES if max(q_len, k_len) <= side), 0)


def _narrow_tiles(gpu: Gpu, dim: int, v_dim: int) -> dict[ForwardTile, float]:
    fitting = (tiles for widest, tiles in NARROW_SM90.items() if max(dim, v_dim) <= widest)
    return next(fitting, {}) if gpu.arch == 90 else {}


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
    speeds = _narrow_tiles(gpu, dim, v_dim)
    if window.left < OPEN:
        k_len = min(k_len, window.left + window.right + 1)
    causal = window.right == 0 and window.left >= k_len

    def cost(tile: ForwardTile) -> float:
        uncertain = features.has_any("cu_seqlens_q", "block_lists")  # these lose half a tile
        count = q_len / tile.queries + 0.5 if uncertain else ceil_div(q_len, tile.queries)
        keys = float(ceil_div(k_len, tile.keys) * tile.keys)
        rounds: float = math.ceil(count * heads / gpu.sm_count)
        if causal and rounds > 1:  # tiles of unequal cost fill the last round
            keys -= (min(count * tile.queries, keys) - tile.queries) / 2
            rounds = count * heads / gpu.sm_count
        return rounds * tile.queries * (keys + tile.keys) / speeds.get(tile, 1.0)

    if side := tiny_side(gpu, max(dim, v_dim), q_len, k_len, heads, features):
        return TINY_TILES[side]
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


def rows_are_short(gpu: Gpu, dim: int, q_len: int, k_len: int, window: Window) -> bool:
    """Whether clearing and rounding the sums of dQ would cost more than two more products."""
    return gpu.arch == 90 and _mean_keys(q_len, k_len, window) < SHORT_ROW * dim


def work_is_long(q_len: int, k_len: int, window: Window) -> bool:
    """Whether a tile of keys takes so many steps that their speed outweighs a pause after it."""
    mirrored = window._replace(left=window.right, right=window.left)
    return _mean_keys(k_len, q_len, mirrored) >= LONG_WORK


def _mean_keys(q_len: int, k_len: int, window: Window) -> float:
    """That a query sees."""
    middle = q_len / 2 + window.bottom_right * (k_len - q_len)
    return max(min(middle + window.right, k_len) - max(middle - window.left, 0), 0)


def backward_passes(gpu: Gpu, dim: int, v_dim: int, separate_dq: bool) -> list[str]:
    """The gradients that each computes. One that holds keys comes first."""
    # For a wide head, the atomic sums of dQ cost more than two more products.
    if not separate_dq and max(dim, v_dim) <= (WIDE if gpu.arch == 80 else 128):
        return ["qkv"]
    # Beyond this, a warpgroup has no registers for both dK and dV.
    return ["kv", "q"] if gpu.arch == 80 or dim + v_dim <= 320 else ["k", "v", "q"]


def backward_tile(
    gpu: Gpu, dim: int, v_dim: int, features: Features, long_work: bool, gradients: str
) -> BackwardTile:
    if gpu.arch == 90:
        # Under a mask that reads a tensor, a work tile's length is not known here.
        is_plain = features == features.only("cu_seqlens_q", "cu_seqlens_k")
        tiles = _backward_sm90(dim, v_dim, gradients, features, long_work and is_plain)
    else:
        tiles = _backward_sm80(dim, v_dim, gradients, features)
    configs = [BackwardKernel("", dim, v_dim, gradients, tile, features) for tile in tiles]
    return cast(BackwardTile, _fitting(gpu, configs)[0])


def _backward_sm90(
    dim: int, v_dim: int, gradients: str, features: Features, long_work: bool
) -> Iterator[BackwardTile]:
    hungry = features.has_any(*HUNGRY)
    if max(dim, v_dim) > WIDE:
        kept = 64 if hungry else 128 if features.names else 192
        for y_stages in 2, 1:
            yield WideBackwardTile(90, 64, 32, 8, 2, y_stages=y_stages, kept=kept)
    elif gradients == "qkv":
        if long_work and min(dim, v_dim) > 64:
            yield WIDE_STEPS_SM90
        # dQ comes in parts of 64 x 64 at most, and needs the last work tile's K. A warpgroup of its
        # own would leave the others too few registers, and atomic adds from registers are slower.
        passing = 128 if max(dim, v_dim) <= 64 and not hungry else 64
        if max(dim, v_dim) <= 64 and features.without("floors", "block_lists").names == ("bias",):
            yield BackwardTile(90, 128, 128, 8, 2, held_stages=1, store_slots=1)
        for held_stages in 2, 1:
            yield BackwardTile(90, 128, passing, 8, 2, held_stages, 2)
    else:
        yield from _apart_sm90(dim, v_dim, gradients, features, long_work)


def _apart_sm90(
    dim: int, v_dim: int, gradients: str, features: Features, long_work: bool
) -> Iterator[BackwardTile]:
    """For the passes that leave dQ to one of its own, and for that one."""
    held = (dim * (gradients != "v") + v_dim * ("v" in gradients)) // 2
    registers = 176 if features.has_any(*HUNGRY) else 192 if features.names else 208
    wide = [80] * (long_work and gradients == "kv")  # it pads common lengths
    for passing in (128, 96, *wide, 64, 48, 32, 16):
        if held + (passing * 3 // 4 if gradients == "v" else passing) <= registers:
            for held_stages, store_slots in ((2, 2), (1, 2), (1, 1), (1, 0)):
                yield BackwardTile(90, 128, passing, 8, 2, held_stages, store_slots)


def _backward_sm80(
    dim: int, v_dim: int, gradients: str, features: Features
) -> Iterator[BackwardTile]:
    if max(dim, v_dim) > WIDE:
        yield from [BackwardTile(80, 64, 32, 8, 1)] * (gradients != "kv")
        for held, passing, warps in (32, 64, 8), (32, 32, 8), (16, 32, 4):
            yield BackwardTile(80, held, passing, warps, 1)
    registers = 160 if features.has_any(*HUNGRY) else 192  # for the gradients, the scores and dP
    for held, passing, warps in (
        (128, 128, 8),
        (128, 64, 8),
        (64, 64, 8),
        (64, 32, 4),
        (32, 32, 4),
    ):
        widths = dim + v_dim * (gradients != "q") + 2 * passing
        if held * widths // (32 * warps) <= registers:
            for stages in (2, 1):
                yield BackwardTile(80, held, passing, warps, stages)


def tiny_backward(
    dtype: str, dims: tuple[int, int], side: int, features: Features, wants_dbias: bool
) -> TinyBackwardKernel:
    """Under a cap, a bias's gradient is not the scores'."""
    dim, v_dim = (round_up(n, 32) for n in dims)
    features, tile = (
        features.without("sinks", "block_lists"),
        BackwardTile(80, side, side, side // 16, 1),
    )
    sums_bias = wants_dbias and "softcap" not in features
    is_light = features == features.only("bias", "floors")
    widest = {512: 64 * (not sums_bias), 384: 64 if sums_bias else 128}  # that does not spill
    threads = next((n for n, dims in widest.items() if is_light and dim + v_dim <= dims), 256)
    return TinyBackwardKernel(
        dtype, dim, v_dim, "q", tile, features, sums_bias=sums_bias, threads_per_sm=threads
    )


def bias_gradient(
    gpu: Gpu, dtype: str, dim: int, features: Features, sharers: int
) -> BiasGradientKernel:
    """So many heads, counting those of all sequences, have the same bias."""
    depth, features = 32 if dim <= 32 else 64, features.without("sinks", "block_lists")
    is_light = gpu.arch == 90 and features == features.only("bias", "floors")
    config = partial(BiasGradientKernel, dtype, depth, depth, "b", features=features)
    if gpu.arch == 80 or sharers < MANY_VISITS:
        return config(BackwardTile(80, 64, 64, 4, 2), threads_per_sm=384 if is_light else 256)
    cols = 128 if is_light else 64
    configs = (config(BackwardTile(90, 128, cols, 8, stages)) for stages in (4, 3, 2))
    return next(x for x in configs if x.smem_bytes <= gpu.smem_limit)


@cache
def bias_parts(tiles: tuple[int, ...], is_summed: tuple[bool, ...], ctas: int) -> int:
    """Among how many CTAs the visits to each tile of a bias's gradient are split."""
    visits = math.prod(n for n, summed in zip(tiles, is_summed, strict=True) if summed)
    count = math.prod(tiles) // visits

    def time(parts: int) -> int:
        return ceil_div(count * parts, ctas) * (ceil_div(visits, parts) + PART_COST * (parts > 1))

    options = (min(rounds * ctas // count, visits) for rounds in range(ROUNDS + 1))
    return min((max(parts, 1) for parts in options), key=time)


def group_parts(gpu: Gpu, key_tiles: int, group: int) -> int:
    """Among how many CTAs a group of query heads is split, so that no SM stays idle."""
    divisors = [parts for parts in range(1, group + 1) if group % parts == 0]
    return next((parts for parts in divisors if key_tiles * parts >= 3 * gpu.sm_count), group)


def claims(gpu: Gpu, tiles: int, features: Features) -> bool:
    """Whether a kernel may have more work tiles than CTAs, and so needs a counter."""
    return gpu.arch == 90 and (tiles > gpu.sm_count or "cu_seqlens_q" in features)


def decodes(q_len: int, k_len: int, group: int, options: Iterable[str]) -> bool:
    """Whether a call without a cache takes the decode kernels."""
    is_short = q_len <= min(SHORT_QUERY, max(64 // group, 1))
    return is_short and k_len >= LONG_KEYS and SUPPORTS.issuperset(options)


def with_spares(gpu: Gpu, config: DecodeKernel, tiles: int, batch: int, keys: int) -> DecodeKernel:
    """If the call is long, and they have room. The sizes are as in `decode_splits`."""
    if batch * tiles * keys * config.key_bytes < SPARED_BYTES:
        return config
    # A ninth warp takes registers from all. But with seven, the splits may not follow sequences.
    fewer = replace(config, workers=7, spares=1)
    if config.workers == 8 and _follows(decode_splits(gpu, fewer, tiles, batch, keys), batch):
        return fewer
    more = replace(config, spares=config.workers // 4)
    return more if more.smem_bytes <= gpu.smem_limit else config


def decode_warps(rows: int) -> int:
    """Of a worker, for so many queries in all the heads that share a KV head."""
    return 1 if rows <= 16 else 4


def decode_splits(gpu: Gpu, config: DecodeKernel, tiles: int, batch: int, keys: int) -> int:
    """If it idles few workers, so many that sequences of equal length start with a split."""
    most = min(gpu.sm_count * config.workers // tiles, batch * keys // MIN_KEYS)
    fitting = (n for n in range(most, int(0.9 * most), -1) if _follows(n, batch))
    return next(fitting, max(most, 1))


def _follows(splits: int, batch: int) -> bool:
    return splits % batch == 0 or batch % splits == 0


def combine_lanes(splits: int, batch: int) -> int:
    """The more partials a row has, the fewer columns of it one warp merges."""
    return 32 if splits <= 4 * batch else 8 if splits <= 32 * batch else 2


def decoded_queries(
    gpu: Gpu, group: int, itemsize: int, mean: int, heads: int, options: tuple[str, ...]
) -> int:
    """A sequence on a cache takes the decode kernels up to so many queries; they have `mean`.

    `heads` counts the KV heads of all sequences. In 16 bits Hopper's chunk kernel keeps up with
    memory too, and so takes a packed step alone.
    """
    is_packed = "cu_seqlens_q" in options
    if not SUPPORTS.issuperset(options[is_packed:]) or (
        is_packed and gpu.arch == 90 and itemsize == 2
    ):
        return 0
    # Each warp widens all keys for itself, which on Hopper loses to the chunk kernel's producers.
    has_drafts = 16 < mean * group <= 64 and (gpu.arch == 80 or itemsize == 2)
    if is_packed and heads > 8 * gpu.sm_count:  # each would get a partial of 64 rows
        has_drafts = False
    return max((64 if has_drafts else 16) // group, 1)


@cache
def all_chunk_tiles(
    gpu: Gpu, dim: int, v_dim: int, features: Features, by_tma: bool = True, latent: bool = False
) -> tuple[ChunkTile, ...]:
    if max(dim, v_dim) > WIDE:
        dims, wide = chunk_dims(dim, v_dim), _wide(gpu.arch, features, latent)
        return (next(tile for tile in wide if tile.smem_bytes(*dims) <= gpu.smem_limit),)
    if "seed" in features:  # dropout draws its bits for the queries of one head
        return ()
    candidates = _chunk_sm90(v_dim, features) if gpu.arch == 90 else _chunk_sm80(v_dim)
    usual = next(tile for tile in candidates if tile.smem_bytes(dim, v_dim) <= gpu.smem_limit)
    is_light = features == features.only("cu_seqlens_q", "cu_seqlens_k", "sinks", "softcap")
    narrow = _narrow_tiles(gpu, dim, v_dim) if by_tma and is_light else {}
    return usual, *[ChunkTile(*astuple(tile)[:-1]) for tile in narrow if tile.warps == 12]


def chunk_lists(dim: int, q_len: int, cached: bool, is_apart: bool, features: Features) -> bool:
    """Whether lists of blocks pay. `is_apart` heads have their own, and then share no tile.

    Without a cache, a narrow head has few queries here, and a tensor seldom hides many of its keys.
    """
    if dim > WIDE:
        return True
    return (cached or "mask_mod" in features) and (q_len >= 64 or not is_apart)


def chunk_dims(dim: int, v_dim: int) -> tuple[int, int]:
    """Padded. Each half of a wide output starts with a panel of V."""
    if max(dim, v_dim) > WIDE:
        return round_up(dim, 64), round_up(v_dim, 128)
    return padded_dim(dim), padded_dim(v_dim)


def _wide(arch: int, features: Features, latent: bool) -> Iterator[WideTile]:
    """A latent block is held through both products, so only short ones leave some in flight."""
    if arch == 90:
        hungry = features.has_any(*HUNGRY, "alibi_slopes", "segment_ids")
        held = 0 if hungry else 128
        yield from (
            WideTile(90, 64, 32, 8, stages, latent=latent, held=held) for stages in (4, 3, 2)
        )
    else:
        for rows, keys in (64, 32), (64, 16), (32, 16), (16, 16):
            yield WideTile(80, rows, keys, rows // 8, 2, latent=latent)


def _chunk_sm90(v_dim: int, features: Features) -> Iterator[ChunkTile]:
    for keys in (64,) if "max_logits" in features else (128, 96, 64):
        if 3 * keys // 4 + v_dim // 2 <= 176:  # the producers keep more registers here
            for stages, q_stages in ((4, 2), (3, 2), (2, 2), (2, 1)):
                yield ChunkTile(90, 128, keys, 8, stages, q_stages)


def _chunk_sm80(v_dim: int) -> Iterator[ChunkTile]:
    if v_dim <= 128:
        yield ChunkTile(80, 128, 64 if v_dim <= 64 else 32, 4, 1)
    yield ChunkTile(80, 128, 64, 8, 1)
    yield ChunkTile(80, 64, 64, 4, 1)


def choose_chunk_tile(
    gpu: Gpu, dim: int, v_dim: int, tiles: Iterable[ChunkTile], rows: int
) -> ChunkTile:
    """For sequences that have so many `rows` on average."""
    return min(tiles, key=lambda x: round_up(rows or 1, x.queries) / _speed(gpu, dim, v_dim, x))


def _speed(gpu: Gpu, dim: int, v_dim: int, tile: ForwardTile) -> float:
    return {x.queries: s for x, s in _narrow_tiles(gpu, dim, v_dim).items()}.get(tile.queries, 1.0)


def chunk_ctas(gpu: Gpu, dim: int, v_dim: int, tile: ForwardTile) -> int:
    """That run at once."""
    fit_twice = tile.warps == 4 and 2 * tile.smem_bytes(dim, v_dim) < gpu.smem_limit
    return gpu.sm_count * (1 + fit_twice)


def chunk_splits(tiles: int, blocks: int, ctas: int) -> tuple[int, float]:
    """Of each of so many equal tiles, and the time in blocks that they then take."""

    def time(splits: int) -> float:
        each = ceil_div(blocks, splits) + 1 + SPLIT_COST * (splits > 1)
        return ceil_div(tiles * splits, ctas) * each + SPLIT_COST * (splits > 1)

    fitting = [min(rounds * ctas // tiles, blocks // MIN_BLOCKS) for rounds in range(ROUNDS + 1)]
    best = min((max(splits, 1) for splits in fitting), key=time)
    return best, time(best)


def choose_tile(
    gpu: Gpu,
    dims: tuple[int, int],
    shape: tuple[int, int, int, int],
    group: int,
    window: Window,
    features: Features,
) -> ForwardTile:
    """For a call without a cache, of (batch, heads, q_len, k_len): the forward's, or a `ChunkTile`.

    Packed sequences give their mean lengths.
    """
    (batch, heads, q_len, k_len), is_packed = shape, "cu_seqlens_q" in features
    tiles = all_chunk_tiles(gpu, *dims, features)
    if max(dims) > WIDE:
        return tiles[0]
    usual = choose_forward_tile(gpu, *dims, q_len, k_len, batch * heads, window, features)
    if not tiles:
        return usual
    shared = choose_chunk_tile(gpu, *dims, tiles, q_len * group)
    keys = max(math.ceil(_mean_keys(q_len, k_len, window)), 1)

    def time(tile: ForwardTile, rows: int, count: int, may_split: bool) -> float:
        """In the time that an SM takes for one score."""
        each = max(rows / tile.queries + 0.5, 1) if is_packed else ceil_div(rows, tile.queries)
        count, blocks = math.ceil(count * each), ceil_div(keys, tile.keys)
        ctas = chunk_ctas(gpu, *dims, tile)
        steps = ceil_div(count, ctas) * (blocks + 1.0)
        if may_split:
            steps = chunk_splits(count, blocks, ctas)[1] + PLAN_COST * is_packed
        return steps * tile.queries * tile.keys * ctas / gpu.sm_count / _speed(gpu, *dims, tile)

    # Only the forward skips the blocks that a tensor hides.
    margin = 0.5 if "block_lists" in features else 0.9
    # The gain must come from sharing or splitting, and not from the shape of the tile.
    plain = min(time(tile, q_len, batch * heads, may_split=False) for tile in (usual, shared))
    limit = margin * plain - MIN_SAVING
    return shared if time(shared, q_len * group, batch * heads // group, True) < limit else usual
