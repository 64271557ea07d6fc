"""The two kernels of a decode call, and the memory between them."""

from collections.abc import Callable

import torch
from torch import Tensor

from cute_kernels.attention.kernels.decode.config import STATE, Cache, CombineKernel, DecodeKernel
from cute_kernels.attention.kernels.params import OPEN, Extras, Features, Window
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name

MIN_KEYS = 32  # of a stream


def prepare(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, window: Window, cache: Cache, extras: Extras
) -> Callable[..., None]:
    """Gives `launch(q, k, v, out, lse, scale, cache, added, extras)` for tensors like these.

    `q` is (batch, tokens, heads, dim), and `k` and `v` are (batch or pages, tokens, heads, dim).
    None is empty. They are contiguous along `dim`, whose bytes, like the addresses and the other
    strides, are a multiple of 16. `out` has any strides and may be narrower than `v`. `lse` is
    (batch, heads, tokens), or empty if it is not wanted.

    A sequence has `min(clamp(length, 0, capacity) + added, capacity)` keys. `extras` is None, or
    holds some of `config.EXTRAS`.
    """
    (batch, q_len, heads, dim), (_, page_size, kv_heads, v_dim) = q.shape, v.shape
    rows, dtype = q_len * heads // kv_heads, dtype_name(q.dtype)
    given = tuple(name for name in extras.names if name != "sinks")  # `gather` adds those
    dims = round_up(dim, 32), round_up(v_dim, 32)
    config = DecodeKernel(
        dtype,
        dtype_name(k.dtype),
        *dims,
        1 if rows <= 16 else 4,
        gpu.arch,
        cache.names,
        Features(given),
        gpu.fp8_cores,
    ).fitted(gpu.smem_limit)
    decode = compiler.load(config, gpu.target)
    combine = compiler.load(CombineKernel(dtype, gpu.arch, extras.sinks is not None), gpu.target)

    keys = page_size * (1 if cache.page_table is None else cache.page_table.shape[1])
    if window.left < OPEN:
        keys = min(keys, window.left + q_len)
    tiles = kv_heads * -(-rows // (16 * config.warps))
    splits = _splits(batch, min(gpu.sm_count * config.workers // tiles, batch * keys // MIN_KEYS))
    shape = splits + batch, heads, q_len, dims[1] + STATE
    # The more parts a row has, the fewer columns of it one warp merges.
    lanes = 32 if splits <= 4 * batch else 8 if splits <= 32 * batch else 2
    sides = tuple(window)

    def launch(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        cache: Cache,
        added: int,
        extras: Extras | None,
    ) -> None:
        partials = q.new_empty(shape, dtype=torch.float32)
        owners = q.new_empty((batch, 2), dtype=torch.int32)
        given = tuple([x for x in cache if x is not None]) or None
        aux = extras and config.features.pick(extras)
        decode((q, k, v), partials, owners, scale, sides, added, given, aux)
        combine(partials, owners, out, lse, lanes, extras and extras.sinks)

    return launch


def _splits(batch: int, most: int) -> int:
    """If it idles few teams, so many that sequences of equal length start with a stream."""
    fitting = (n for n in range(most, int(0.9 * most), -1) if n % batch == 0 or batch % n == 0)
    return next(fitting, max(most, 1))
