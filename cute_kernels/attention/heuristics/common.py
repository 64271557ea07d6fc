"""What the choices for the forward and the backward share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from cute_kernels.attention.kernels.backward.config import BackwardKernel, WideBackwardTile
from cute_kernels.attention.kernels.config import ForwardKernel, ForwardTile
from cute_kernels.attention.kernels.params import Features, Window
from cute_kernels.runtime.gpu import Gpu

HUNGRY = ("bias", "seed")  # options that need many registers in every block
# By their side, for sequences that leave most of a larger tile empty. Several CTAs share an SM.
TINY_TILES = {32: ForwardTile(80, 32, 32, 2, 1), 64: ForwardTile(80, 64, 64, 4, 1)}
TINY_DIM = 128  # their widest head

Kernel = TypeVar("Kernel", ForwardKernel, BackwardKernel)


def with_bias_stages(gpu: Gpu, config: Kernel) -> Kernel:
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


def fitting_tiles(gpu: Gpu, configs: Iterable[Kernel]) -> list[Any]:
    """Their tiles; with a bias, only those that have room for it, if any has."""
    fitting = [with_bias_stages(gpu, x) for x in configs if x.smem_bytes <= gpu.smem_limit]
    return [x.tile for x in [x for x in fitting if x.bias_stages] or fitting]


def tiny_side(gpu: Gpu, dim: int, q_len: int, k_len: int, heads: int, features: Features) -> int:
    """Of the tiles that very many, very short sequences take, on Ampere's kernels. Else 0.

    Among packed sequences, one may be long.
    """
    if dim > TINY_DIM or heads < 4 * gpu.sm_count or "cu_seqlens_q" in features:
        return 0
    return next((side for side in TINY_TILES if max(q_len, k_len) <= side), 0)


def mean_keys(q_len: int, k_len: int, window: Window) -> float:
    """That a query sees."""
    middle = q_len / 2 + window.bottom_right * (k_len - q_len)
    return max(min(middle + window.right, k_len) - max(middle - window.left, 0), 0)


def needs_counter(gpu: Gpu, tiles: int, features: Features) -> bool:
    """Whether a kernel may have more work tiles than CTAs, and so needs a counter."""
    return gpu.arch == 90 and (tiles > gpu.sm_count or "cu_seqlens_q" in features)
