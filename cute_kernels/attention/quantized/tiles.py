"""Which tile an 8-bit call gets. Lists run from best to worst; the first that fits wins."""

from collections.abc import Iterator
from dataclasses import replace

from cute_kernels.attention.kernels.chunk.config import ChunkKernel, ChunkTile
from cute_kernels.attention.kernels.config import ForwardTile
from cute_kernels.attention.kernels.params import Features
from cute_kernels.attention.kernels.quantized.config import ByteChunkKernel, QuantizedKernel
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.runtime.gpu import Gpu

_LIGHT = "cu_seqlens_q", "cu_seqlens_k", "sinks"
_MASKS = "q_valid", "kv_valid", "segment_ids", "mask_bits", "mask_cells", "mask_mod", "block_lists"


def padded_dim(dim: int) -> int:
    """A warp's carry then holds whole pieces of its output."""
    return round_up(max(dim, 1), 64)


def fitted(
    gpu: Gpu,
    dtype: str,
    dims: tuple[int, int],
    features: Features,
    precision: str,
    has_key_scales: bool,
    has_codes: bool = False,
) -> QuantizedKernel:
    """With its tile, and on Hopper with stages for any bias if they have room."""
    dim, v_dim = dims
    is_plain = features == features.only(*_LIGHT, *_MASKS) and not has_key_scales
    is_light = is_plain and features == features.only(*_LIGHT)
    is_hopper = gpu.arch == 90
    in_steps = is_hopper and is_plain and not has_codes and (max(dims) <= 192 or precision == "fp8")
    has_halves = in_steps and precision == "fp8"
    kinds = precision, gpu.fp8_cores, has_key_scales, in_steps
    for bias_stages in (2, 1, 0) if is_hopper and "bias" in features else (0,):
        for tile in _sm90(v_dim, is_light, has_halves) if is_hopper else _sm80(v_dim):
            config = QuantizedKernel(dtype, dim, v_dim, tile, features, bias_stages, *kinds)
            if config.smem_bytes <= gpu.smem_limit:
                return config
    raise AssertionError(f"no tile fits head dims {dims}")


def on_cache(gpu: Gpu, usual: ChunkKernel, per_token: str) -> ByteChunkKernel:
    """In place of the chunk kernel that would widen the cache."""
    dim, v_dim = padded_dim(usual.dim), padded_dim(usual.v_dim)
    config = replace(ByteChunkKernel(**vars(usual), per_token=per_token), dim=dim, v_dim=v_dim)
    configs = (replace(config, tile=tile) for tile in _cached(gpu.arch, v_dim))
    return next(x for x in configs if x.smem_bytes <= gpu.smem_limit)


def _cached(arch: int, v_dim: int) -> Iterator[ChunkTile]:
    if arch == 80:
        yield from (ChunkTile(80, 16 * warps, 64, warps, 1) for warps in (8, 4))
        return
    for keys in (128, 64) if v_dim <= 128 else (64,):
        for stages, q_stages in (3, 2), (3, 1), (2, 1):
            yield ChunkTile(90, 128, keys, 8, stages, q_stages)


def _sm90(v_dim: int, is_light: bool, has_halves: bool) -> Iterator[ForwardTile]:
    """A third warpgroup hides more of the softmax, and has registers for few sums or fp16."""
    slots = min(v_dim // 64, 2)
    if is_light and v_dim <= (128 if has_halves else 64):
        yield ForwardTile(90, 192, 128, 12, 4, 2, slots)
    if is_light and v_dim <= 128:
        yield ForwardTile(90, 128, 192, 8, 3, 2, slots)
    keys = 128 if is_light or v_dim <= 192 else 64
    for stages, q_stages in (4, 2), (2, 2), (2, 1):
        yield ForwardTile(90, 128, keys, 8, stages, q_stages, slots)


def _sm80(v_dim: int) -> Iterator[ForwardTile]:
    if v_dim == 64:
        yield ForwardTile(80, 128, 64, 4, 1)
    yield ForwardTile(80, 128, 64, 8, 1)
    yield ForwardTile(80, 64, 64, 4, 1)
