"""A decode call's kernels, and the memory between them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cute_kernels.attention.heuristics.decode import (
    combine_lanes,
    combine_room,
    decode_splits,
    decode_warps,
    with_spares,
)
from cute_kernels.attention.kernels.decode.config import STATE, Cache, DecodeKernel, Sizes
from cute_kernels.attention.kernels.params import OPEN, Features, Options
from cute_kernels.gemm.blocks.sizes import ceil_div, round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.plans import dtype_name


def prepare_kernels(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Cache,
    options: Options,
    heads_first: bool = False,
    most: int = 0,
) -> Callable[..., None]:
    """Gives `launch(q, k, v, out, lse, scale, options, cache, added)` for tensors like these.

    `q` is (batch, tokens, heads, dim), and `k` and `v` are (batch or pages, tokens, heads, dim).
    None is empty. They are contiguous along `dim`, whose bytes, like the addresses and the other
    strides, are a multiple of 16. So is `out`, which may be narrower than `v`. `lse` is
    (batch, heads, tokens), or empty if it is not wanted.

    A sequence has `min(clamp(length, 0, capacity) + added, capacity)` keys. `options` is None, or
    holds some that the kernel `SUPPORTS`. With `heads_first`, the launch takes the first four with
    their tokens and heads swapped.

    Packed queries come as a batch of one, and a sequence gains no more keys than it has queries.
    Only the sequences with at `most` so many queries are written.
    """
    (batch, q_len, heads, dim), (_, page_size, kv_heads, v_dim) = q.shape, v.shape
    if options.cu_seqlens_q is not None:
        batch, q_len = len(options.cu_seqlens_q) - 1, most
    rows, dtype, window = q_len * heads // kv_heads, dtype_name(q.dtype), options.window
    dims = round_up(dim, 32), round_up(v_dim, 32)
    config = DecodeKernel(
        dtype,
        dtype_name(k.dtype),
        *dims,
        decode_warps(rows),
        gpu.arch,
        cache.names,
        Features(options.names),
        gpu.fp8_cores,
    ).fitted(gpu.smem_limit)
    keys = rounded(page_size * (1 if cache.page_table is None else cache.page_table.shape[1]))
    if window.left < OPEN:
        keys = min(keys, window.left + q_len)
    tiles = kv_heads * ceil_div(rows, 16 * config.warps)
    config = with_spares(gpu, config, tiles, batch, keys)
    kernel, pick = compiler.load(config, gpu.target), config.features.picker

    splits = decode_splits(gpu, config, tiles, batch, keys)
    partials = (splits + batch) * heads * q_len * (dims[1] + STATE)
    spares = ceil_div(splits * tiles, config.workers) * config.spares
    size = partials + 2 * (splits + batch + spares)  # see `Results`
    lanes = combine_lanes(gpu, splits, batch, q_len * heads * v_dim)
    planned = *window, *Sizes(splits, lanes, combine_room(gpu, config), most, int(heads_first))

    def launch(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        options: Any,
        cache: Cache | None = None,
        added: int = 0,
    ) -> None:
        given = cache and (tuple([x for x in cache if x is not None]) or None)
        aux = options and pick(options)
        kernel((q, k, v), out, lse, lse.new_empty(size), (scale, added, planned), given, aux)

    return launch
