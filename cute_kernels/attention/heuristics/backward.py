"""The backward's passes, and their tiles."""

import math
from collections.abc import Iterator
from functools import cache, partial
from typing import cast

from cute_kernels.attention.heuristics.common import (
    HUNGRY,
    fitting_tiles,
    mean_keys,
)
from cute_kernels.attention.kernels.backward.config import (
    BackwardKernel,
    BackwardTile,
    BiasGradientKernel,
    TinyBackwardKernel,
    WideBackwardTile,
)
from cute_kernels.attention.kernels.chunk.config import (
    ROUNDS,
)
from cute_kernels.attention.kernels.config import WIDE
from cute_kernels.attention.kernels.params import Features, Options, Window
from cute_kernels.gemm.blocks.sizes import ceil_div, round_up
from cute_kernels.runtime.gpu import Gpu

# Wider products read less of shared memory, but these leave no room for the next work tile's keys.
WIDE_STEPS_SM90 = BackwardTile(90, 128, 80, 8, 2, held_stages=1, store_slots=2)
SHORT_ROW = 6  # keys, for each element of the head dim
TURN_QUERIES = 240  # that see a key, in all heads, for each SM
LONG_WORK = 5000  # queries that see a key
PART_COST = 4  # in visits: to write a part of a bias's gradient, and to add it to the others
MANY_VISITS = 4  # to a tile of a bias's gradient, which outweigh a Hopper CTA's start and end


def separates_dq(
    gpu: Gpu, dim: int, shape: tuple[int, int, int], options: Options, features: Features
) -> bool:
    """Whether dQ takes a pass of its own. `shape` is the heads of all batches, and the lengths."""
    (heads, q_len, k_len), is_listed = shape, "block_lists" in features
    if gpu.arch == 80:
        return options.deterministic
    # Clearing and rounding the sums would cost more than two more products. A mask hides half.
    if mean_keys(q_len, k_len, options.window) < SHORT_ROW * dim * (1 + is_listed):
        return True
    # Turns need each tile's rank, which masks and packing hide, and registers that a bias or a
    # function takes. And on few queries, the tiles of keys would spend their time waiting.
    is_irregular = features.has_any("block_lists", "cu_seqlens_q", "bias", "score_mod")
    seen_by = mean_keys(k_len, q_len, _mirrored(options.window))
    return options.deterministic and (is_irregular or heads * seen_by < TURN_QUERIES * gpu.sm_count)


def _mirrored(window: Window) -> Window:
    return window._replace(left=window.right, right=window.left)


def work_is_long(q_len: int, k_len: int, window: Window) -> bool:
    """Whether a tile of keys takes so many steps that their speed outweighs a pause after it."""
    return mean_keys(k_len, q_len, _mirrored(window)) >= LONG_WORK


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
    return cast(BackwardTile, fitting_tiles(gpu, configs)[0])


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
    hungry = features.has_any(*HUNGRY) or ("score_mod" in features and "mask_mod" in features)
    registers = 160 if hungry else 192  # for the gradients, the scores and dP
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
    features = features.without("sinks", "block_lists")
    sums_bias = wants_dbias and "softcap" not in features
    side = 64 if sums_bias and dim + v_dim > 224 else side  # with two warps, each would spill
    tile = BackwardTile(80, side, side, side // 16, 1)
    is_light = features == features.only("bias", "floors")
    widest = {512: 64 * (not sums_bias), 384: 64 if sums_bias else 128}  # that does not spill
    threads = next((n for n, dims in widest.items() if is_light and dim + v_dim <= dims), 256)
    return TinyBackwardKernel(
        dtype, dim, v_dim, "q", tile, features, sums_bias=sums_bias, threads_per_sm=threads
    )


def bias_gradient_kernel(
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
