"""The two kernels of a decode call, and the memory between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import heuristics
from cute_kernels.attention.kernels.decode.config import STATE, Cache, CombineKernel, DecodeKernel
from cute_kernels.attention.kernels.params import OPEN, Features, Options
from cute_kernels.gemm.blocks.sizes import ceil_div, round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name


def prepare_kernels(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, cache: Cache, options: Options
) -> Callable[..., None]:
    """Gives `launch(q, k, v, out, lse, scale, options, cache, added)` for tensors like these.

    `q` is (batch, tokens, heads, dim), and `k` and `v` are (batch or pages, tokens, heads, dim).
    None is empty. They are contiguous along `dim`, whose bytes, like the addresses and the other
    strides, are a multiple of 16. `out` has any strides and may be narrower than `v`. `lse` is
    (batch, heads, tokens), or empty if it is not wanted.

    A sequence has `min(clamp(length, 0, capacity) + added, capacity)` keys. `options` is None, or
    holds some that the kernel `SUPPORTS`.
    """
    (batch, q_len, heads, dim), (_, page_size, kv_heads, v_dim) = q.shape, v.shape
    rows, dtype, window = q_len * heads // kv_heads, dtype_name(q.dtype), options.window
    dims = round_up(dim, 32), round_up(v_dim, 32)
    config = DecodeKernel(
        dtype,
        dtype_name(k.dtype),
        *dims,
        heuristics.decode_warps(rows),
        gpu.arch,
        cache.names,
        Features(options.names).without("sinks"),  # `combine` adds those
        gpu.fp8_cores,
    ).fitted(gpu.smem_limit)
    decode = compiler.load(config, gpu.target)
    combine = compiler.load(CombineKernel(dtype, gpu.arch, options.sinks is not None), gpu.target)

    keys = page_size * (1 if cache.page_table is None else cache.page_table.shape[1])
    if window.left < OPEN:
        keys = min(keys, window.left + q_len)
    tiles = kv_heads * ceil_div(rows, 16 * config.warps)
    splits = heuristics.decode_splits(gpu, config, tiles, batch, keys)
    shape = splits + batch, heads, q_len, dims[1] + STATE
    lanes, sides = heuristics.combine_lanes(splits, batch), tuple(window)

    def launch(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        options: Any,
        cache: Cache,
        added: int,
    ) -> None:
        partials = q.new_empty(shape, dtype=torch.float32)
        owners = q.new_empty((batch, 2), dtype=torch.int32)
        given = tuple([x for x in cache if x is not None]) or None
        aux = options and config.features.pick(options)
        decode((q, k, v), partials, owners, scale, sides, added, given, aux)
        combine(partials, owners, out, lse, lanes, options and options.sinks)

    return launch
