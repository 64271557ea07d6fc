"""Which tile an attention call gets: the first of a list, best first, that fits the GPU."""

from collections.abc import Iterator

from cute_kernels.attention.config import ForwardTile
from cute_kernels.runtime.gpu import Gpu


def all_forward_tiles(gpu: Gpu, dim: int, v_dim: int) -> tuple[ForwardTile, ...]:
    candidates = _forward_sm90(v_dim) if gpu.arch == 90 else _forward_sm80(v_dim)
    return (next(tile for tile in candidates if tile.smem_bytes(dim, v_dim) <= gpu.smem_limit),)


def choose_forward_tile(
    gpu: Gpu, dim: int, v_dim: int, q_len: int, k_len: int, heads: int, causal: bool
) -> ForwardTile:
    return all_forward_tiles(gpu, dim, v_dim)[0]


def _accumulator_registers(rows_per_warp: int, keys: int, v_dim: int) -> int:
    """Per thread, for the scores and the output."""
    return rows_per_warp * (keys + v_dim) // 32


def _forward_sm90(v_dim: int) -> Iterator[ForwardTile]:
    for keys in (128, 96, 64):
        if _accumulator_registers(16, keys, v_dim) + keys // 4 <= 192:
            for q_stages, store_slots in ((2, 2), (1, 2), (1, 1)):
                yield ForwardTile(90, 128, keys, 8, 2, q_stages, store_slots)


def _forward_sm80(v_dim: int) -> Iterator[ForwardTile]:
    for queries, keys, warps in ((128, 64, 4), (128, 64, 8), (64, 64, 4)):
        if _accumulator_registers(queries // warps, keys, v_dim) <= 192:
            yield ForwardTile(80, queries, keys, warps, 1)
