"""A call's chunk kernels, and the memory between them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.bias import with_aligned_bias
from cute_kernels.attention.block_mask import lists
from cute_kernels.attention.heuristics.chunk import (
    all_chunk_tiles,
    choose_chunk_tile,
    chunk_ctas,
    chunk_dims,
    chunk_lists,
    invariant_tiles,
)
from cute_kernels.attention.heuristics.room import Work, room, room_by_segments
from cute_kernels.attention.invariance import is_invariant
from cute_kernels.attention.kernels.chunk.config import (
    HEADER,
    RECORD,
    SEGMENT,
    SMALLEST_PIECE,
    ChunkKernel,
    ChunkTile,
    Sizes,
)
from cute_kernels.attention.kernels.config import WIDE
from cute_kernels.attention.kernels.decode.config import STATE, Cache
from cute_kernels.attention.kernels.params import OPEN, Options
from cute_kernels.attention.kvcache_checks import are_shared, is_latent, scaling_of
from cute_kernels.attention.quantized.tiles import on_cache
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.reference.kvcache import capacity_of
from cute_kernels.reference.quantized_attention import varies
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.plans import dtype_name

LARGEST_PIECE = 128


def stored_type(k: Tensor) -> str:
    """That of a record's codes, for a cache of those."""
    return "float8_e4m3fn" if k.dtype == torch.uint8 else dtype_name(k.dtype)


def piece_of(k: Tensor, cache: Cache) -> int:
    """The most tokens that always lie together in memory, as a power of two."""
    return LARGEST_PIECE if cache.page_table is None else math.gcd(k.shape[1], LARGEST_PIECE)


def _per_token(k: Tensor, cache: Cache) -> str:
    """As `ByteChunkKernel` has it. int8 values are converted anyway."""
    of_keys = varies(cache.k_scale) or cache.k_zero is not None
    return "k" * of_keys + "v" * (varies(cache.v_scale) or k.dtype == torch.int8)


def prepare_kernels(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Cache,
    options: Options,
    heads_first: bool = False,
    skipped: int = 0,
    tile: ChunkTile | None = None,
    in_bytes: bool = False,
) -> Callable[..., None]:
    """Gives `launch(q, k, v, out, lse, scale, options, cache, added)` for tensors like these.

    They are as `decode.prepare_kernels` has them, but any option works. Packed sequences of up to
    `skipped` queries are left unwritten.
    """
    (batch, q_len, heads, dim), (_, _, kv_heads, v_dim) = q.shape, v.shape
    dims, offsets = chunk_dims(dim, v_dim), options.cu_seqlens_q
    q_len, piece, cached = rounded(q_len), piece_of(k, cache), cache.lengths is not None
    keys = rounded(capacity_of(k, cache.page_table))
    shape, features = (batch, heads, q_len, keys), lists.features_of(options, keys, cached)
    is_apart = lists.mask_extent(shape, options, features, cached)[1] > 1
    mean = q_len if offsets is None else q_len // (len(offsets) - 1)
    invariant = is_invariant(gpu, options)
    if invariant or not chunk_lists(max(dims), mean, cached, is_apart, features):
        features, is_apart = features.without("block_lists"), False
    # Dropout draws its bits for the queries of one head, and a list is for one head's mask.
    if options.seed is not None or is_apart:
        kv_heads = heads
    if options.indices is not None:  # each token counts as a sequence, with scattered keys
        batch, q_len, keys, offsets, piece = batch * q_len, 1, options.indices.shape[2], None, 1
    rows, sequences = q_len * heads // kv_heads, batch if offsets is None else len(offsets) - 1
    by_tma = gpu.arch == 90 and (k.itemsize == 2 or in_bytes) and piece >= SMALLEST_PIECE
    latent = max(dims) > WIDE and is_latent(k, v) and are_shared(cache.k_zero, cache.v_zero)
    dims, scaling = (max(dims), dims[1]) if latent else dims, scaling_of(k, cache)
    if tile is None:
        tiles = all_chunk_tiles(gpu, *dims, features, by_tma, latent)
        tiles = invariant_tiles(tiles) if invariant else tiles
        tile = choose_chunk_tile(gpu, *dims, tiles, rows * batch // sequences)
    types = dtype_name(q.dtype), stored_type(k)
    config = ChunkKernel(*types, *dims, tile, by_tma, cache.names, features, gpu.fp8_cores, scaling)
    config = replace(config, segment=SEGMENT * tile.grain * invariant)
    if in_bytes:
        config = on_cache(gpu, config, _per_token(k, cache))
        tile, dims = config.tile, (config.dim, config.v_dim)
    kernel = compiler.load(config, gpu.target)
    pick = lists.prepare(gpu, shape, options, features, (tile.queries, tile.keys), cached=cached)

    reach = keys
    if options.window.left < OPEN:
        reach = min(keys, options.window.left + options.window.right + tile.queries)
    ctas, packed = chunk_ctas(gpu, *dims, tile), 0 if offsets is None else sequences
    work = Work(batch, packed, rows, heads // kv_heads, kv_heads, keys, reach)
    splits, records, slots, listed = (room_by_segments if invariant else room)(config, work, ctas)
    partials = round_up(HEADER + RECORD * listed, 32)
    size = partials + slots * kv_heads * (1 if invariant else tile.queries) * (dims[1] + STATE)
    piece = math.gcd(piece, tile.keys) if cache.page_table is not None else tile.keys
    sizes = Sizes(ctas, splits, records, slots, partials, skipped, piece, int(heads_first))
    planned = *options.window, *sizes
    lists_bias = "block_lists" in features and lists.reads_bias(features, keys, cached)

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
        given: Any = cache and (tuple([x for x in cache if x is not None]) or None)
        if aux := options:
            k_len: Any = k.shape[1 + heads_first]
            if cached and cache:
                k_len = capacity_of(k, cache.page_table), cache.lengths, added
            options = with_aligned_bias(options) if lists_bias else options
            aux = pick(options, q, q.shape[1 + heads_first], k_len)
        kernel((q, k, v), out, lse, lse.new_empty(size), (scale, added, planned), given, aux)

    return launch
