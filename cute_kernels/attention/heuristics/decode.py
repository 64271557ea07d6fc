"""Which queries the decode kernels take, and how those share the keys out."""

import math
from collections.abc import Iterable
from dataclasses import replace

from cute_kernels.attention.kernels.decode.config import SUPPORTS, DecodeKernel
from cute_kernels.runtime.gpu import Gpu

# From here on the decode kernels win, which pack heads into a tile and split the keys.
SHORT_QUERY, LONG_KEYS = 16, 512
SPARED_BYTES = 2**27  # from here on, the microsecond that spare workers cost a decode is small
MIN_KEYS = 32  # of a split
MANY_PARTIALS = 80  # of a sequence: merging more outlasts attending to short splits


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
    places, worthwhile = gpu.sm_count * config.workers // tiles, batch * keys // MIN_KEYS
    if places > MANY_PARTIALS * batch and worthwhile < 2 * places:
        places //= 2
    most = min(places, worthwhile)
    fitting = (n for n in range(most, int(0.9 * most), -1) if _follows(n, batch))
    return next(fitting, max(most, 1))


def _follows(splits: int, batch: int) -> bool:
    return splits % batch == 0 or batch % splits == 0


def combine_lanes(gpu: Gpu, splits: int, batch: int, outputs: int) -> int:
    """Of a subwarp of `Combine`, where a sequence has so many `outputs`.

    Twice the subwarps halve the partials that a lane takes in turn, but double an SM's warps. The
    time is least at about two partials for each warp. A single lane would read half a sector.
    """
    partials, warps = splits / batch, min(splits, batch) * outputs / (4 * 32 * gpu.sm_count)
    subwarps = min(math.sqrt(partials / (2 * warps)), partials / 2, 16)
    return 32 >> max(round(math.log2(subwarps)), 0)


def combine_room(gpu: Gpu, config: DecodeKernel) -> int:
    """The CTAs of `Combine` for which the decode kernel leaves registers, if it lets them in."""
    return gpu.sm_count * (4 - bool(config.spares)) * config.overlaps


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
