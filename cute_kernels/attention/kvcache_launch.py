"""The kernels of a `flash_attention_kvcache` call, and the tensors as they take them."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import chunk, decode
from cute_kernels.attention.heuristics.decode import decoded_queries
from cute_kernels.attention.invariance import is_invariant
from cute_kernels.attention.kernels.config import (
    RECORD_BYTES,
    RECORD_CODES,
    WIDE,
    AppendKernel,
    BlockAppendKernel,
    RotateKernel,
    threads_for,
)
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import ROTARY, Features, Options
from cute_kernels.attention.kvcache_checks import (
    Operands,
    are_shared,
    batch_of,
    is_latent,
    key_dim,
    scaling_of,
    written_factors,
)
from cute_kernels.attention.options import check_counts, default_scale, with_rank
from cute_kernels.attention.quantized.worth import check_cores, suits_cache
from cute_kernels.attention.repack import for_kernels, roughly, staged, widened, with_rounded_length
from cute_kernels.gemm.blocks.quantize.config import PIECE
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.reference.kvcache import capacity_of, is_per_token
from cute_kernels.reference.quantized_attention import varies
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, rounded
from cute_kernels.runtime.plans import Launch, dtype_name, signature
from cute_kernels.runtime.staging import has_aligned_rows

MAX_INDEX = 2**31 - 1


def prepare_kernels(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, cache: Cache, options: Options
) -> Callable[..., None]:
    """As `chunk.prepare_kernels`. Sequences with few queries may go to the decode kernels."""
    in_bytes = suits_cache(gpu, k, v, options)
    group, q_len, offsets = q.shape[2] // k.shape[2], q.shape[1], options.cu_seqlens_q
    batch, options = batch_of(q, offsets), options._replace(precision=None)
    sizes = len(q) * q_len // batch, batch * k.shape[2]
    most = decoded_queries(gpu, group, k.itemsize, *sizes, options.names)
    most *= max(k.shape[3], v.shape[3]) <= WIDE and not is_invariant(gpu, options)
    if offsets is None and q_len <= most:
        return decode.prepare_kernels(gpu, q, k, v, cache, options)
    most *= offsets is not None
    long = chunk.prepare_kernels(gpu, q, k, v, cache, options, skipped=most, in_bytes=in_bytes)
    if not most:
        return long
    short = decode.prepare_kernels(gpu, q, k, v, cache, options, most=min(most, q_len))

    def both(*arguments: Any) -> None:
        long(*arguments)
        short(*arguments)

    return both


def cache_likeness(k_cache: Tensor, v_cache: Tensor, cache: Cache) -> Hashable:
    """All that a launch depends on in them. The capacity counts by its `rounded` number."""
    table = cache.page_table
    places = roughly(k_cache, False), roughly(v_cache, False), signature(cache.lengths)
    pages = table is not None and (k_cache.shape[1], table.dtype, table.is_neg())
    factors = [
        x is not None and (x.ndim, x.shape[-1:], x.is_neg(), varies(x), is_per_token(x, k_cache))
        for x in cache[2:]
    ]
    sharing = is_latent(k_cache, v_cache), are_shared(cache.k_zero, cache.v_zero)
    return places, pages, rounded(capacity_of(k_cache, table)), *factors, sharing


def prepare(gpu: Gpu, out: Tensor, operands: Operands, given: Cache, fields: Any) -> Launch:
    """The launch takes the results and a `Call`: of any tokens, and any cache of this likeness."""
    cache, k, options = _converted(given), operands.k, Options(*fields)
    check_cores(gpu, options.precision)
    converts = any(x is not y for x, y in zip(given, cache, strict=True))
    capacity = capacity_of(operands.k_cache, cache.page_table)
    check_counts(options, capacity, *operands.q.shape[:3])
    appends = k is not None and k.shape[1] > 0 and capacity > 0
    write = None
    attend: Launch = _see_nothing
    if appends and 0 not in operands.k_cache.shape[:3] + cache.lengths.shape:
        write = _prepare_append(gpu, operands, cache, written_factors(operands, given), options)
    if capacity and 0 not in operands.q.shape[:3] + cache.lengths.shape:
        attend = _prepare_attend(gpu, out, operands, cache, options)
    if not (converts or write):
        return attend

    def launch(out: Tensor, lse: Any, operands: Operands, cache: Cache, fields: Any) -> None:
        if converts:
            cache = _converted(cache)
        if write:
            write(operands, cache, fields)
        attend(out, lse, operands, cache, fields)

    return launch


def _converted(cache: Cache) -> Cache:
    indices = [x if x is None else as_int32(x.resolve_neg()) for x in cache[:2]]
    return Cache(*indices, *[x if x is None else with_rank(x.resolve_neg(), 4) for x in cache[2:]])


def as_int32(indices: Tensor) -> Tensor:
    """An index that is out of range stays so."""
    return indices if indices.dtype == torch.int32 else indices.clamp(-1, MAX_INDEX).int()


def _prepare_append(
    gpu: Gpu, operands: Operands, cache: Cache, written: tuple[str, ...], options: Options
) -> Callable[[Operands, Cache, Any], None]:
    q, k_cache, v_cache, *_ = operands
    tensors, scaling = [x for x in operands[1:] if x is not None], scaling_of(k_cache, cache)
    if scaling == "records" and not has_aligned_rows(k_cache):
        return _prepare_append_to_a_copy(gpu, operands, cache, options)
    config = AppendKernel(
        dtype_name(q.dtype),
        chunk.stored_type(k_cache),
        gpu.arch,
        cache.names,
        ("k_scale",) if scaling == "records" else written,
        vectors=all(has_aligned_rows(x) and x.shape[3] % PIECE == 0 for x in tensors),
        fp8_instructions=gpu.fp8_cores and k_cache.dtype not in (q.dtype, torch.int8),
        features=_placing_features(options),
        sides="k" if is_latent(k_cache, v_cache) else "kv",
    )
    if scaling:
        config = BlockAppendKernel(**vars(config), records=scaling == "records")
    kernel, quantizes = compiler.load(config, gpu.target), config.quantizes
    group_threads = threads_for(max(key_dim(k_cache), v_cache.shape[3]))
    negated = any(x.is_neg() for x in tensors)
    convert, pick = for_kernels(options), config.features.picker

    def write(operands: Operands, cache: Cache, fields: Any) -> None:
        caches = operands[1:3]
        new: tuple[Any, ...] = operands[3:]
        if negated:
            new = tuple([x.resolve_neg() for x in new])
        raw = tuple([x.view(torch.uint8) for x in caches]) if quantizes else caches
        given = tuple([x for x in cache if x is not None])
        kernel(*new, raw, given, group_threads, convert and pick(convert(fields)))

    return write


def _prepare_append_to_a_copy(
    gpu: Gpu, operands: Operands, cache: Cache, options: Options
) -> Callable[[Operands, Cache, Any], None]:
    """For records whose floats are not aligned."""

    def copied(operands: Operands) -> Operands:
        records = widened(operands.k_cache, RECORD_BYTES)
        return operands._replace(k_cache=records, v_cache=records[..., :RECORD_CODES])

    append = _prepare_append(gpu, copied(operands), cache, (), options)

    def write(operands: Operands, cache: Cache, fields: Any) -> None:
        append(copy := copied(operands), cache, fields)
        operands.k_cache.copy_(copy.k_cache)

    return write


def _placing_features(options: Options) -> Features:
    """Those that say where a token goes, and how that turns it."""
    names = Features(options.names).only("cu_seqlens_q", *ROTARY).names
    tables = options.rotary_cos
    return Features(names, "" if tables is None else dtype_name(tables.dtype))


def _prepare_rotate(gpu: Gpu, q: Tensor, options: Options) -> Callable[..., Tensor]:
    """For a `q` as the attention kernels take it."""
    config = RotateKernel(dtype_name(q.dtype), gpu.arch, _placing_features(options))
    kernel, pick = compiler.load(config, gpu.target), config.features.picker
    group_threads = threads_for(q.shape[3])

    def rotate(q: Tensor, k: Tensor, cache: Cache, added: int, options: Options) -> Tensor:
        rotated, capacity = q.new_empty(q.shape), capacity_of(k, cache.page_table)
        kernel(q, rotated, cache.lengths, capacity, added, group_threads, pick(options))
        return rotated

    return rotate


def _prepare_attend(
    gpu: Gpu, out: Tensor, operands: Operands, cache: Cache, options: Options
) -> Launch:
    tensors, default, pageless = operands[:3], default_scale(operands.q), not len(operands.k_cache)
    if pageless:
        tensors, cache = _one_page_of_zeros(operands, cache)
    # Columns of zeros in q cancel those of the keys, whatever their zero points.
    step = ALIGNMENT // tensors[1].itemsize
    dims = [round_up(max(x.shape[3], 1), step) for x in tensors]
    q, k, v = (x.new_empty(()).expand(*x.shape[:3], dims[i]) for i, x in enumerate(tensors))
    repacked = [
        i for i, x in enumerate(tensors) if x.shape[3] != dims[i] or not has_aligned_rows(x)
    ]
    q = with_rounded_length(q)
    recuts = is_latent(*tensors[1:]) and {1, 2}.intersection(repacked)
    if is_latent(*tensors[1:]):  # and it stays so; columns that V gains are dropped with theirs
        v, repacked = k[..., : dims[2]], [i for i in repacked if i != 2]
    rotate = None if options.rotary_cos is None else _prepare_rotate(gpu, q, options)
    kernels = prepare_kernels(gpu, q, k, v, cache, options._replace(**dict.fromkeys(ROTARY)))
    convert, no_lse = for_kernels(options), q.new_empty((0, 0, 0), dtype=torch.float32)

    def attend(out: Tensor, lse: Any, operands: Operands, cache: Cache, fields: Any) -> None:
        tensors: Sequence[Tensor] = operands[:3]
        options: Any = convert and convert(fields)
        k, table = operands.k, cache.page_table
        added = 0 if k is None else min(k.shape[1], capacity_of(operands.k_cache, table))
        if pageless:
            tensors, cache = _one_page_of_zeros(operands, cache)
        if repacked:
            tensors = [widened(x, dims[i]) if i in repacked else x for i, x in enumerate(tensors)]
        if recuts:
            tensors = *tensors[:2], tensors[1][..., : dims[2]]
        if rotate:
            tensors = rotate(*tensors[:2], cache, added, options), *tensors[1:]
        lse, scale = no_lse if lse is None else lse, default if fields[1] is None else fields[1]
        kernels(*tensors, out, lse, scale, options, cache, added)

    return staged(attend, outputs={0: out}, inputs={})


def _one_page_of_zeros(
    operands: Operands, cache: Cache
) -> tuple[tuple[Tensor, Tensor, Tensor], Cache]:
    """Stands in for a cache without pages, where every index is out of range."""
    q = operands.q
    dims = q.shape[3], operands.v_cache.shape[3]
    k, v = (q.new_zeros((1, *operands.k_cache.shape[1:3], dim)) for dim in dims)
    return (q, k, v), Cache(cache.lengths, cache.page_table)


def _see_nothing(out: Tensor, lse: Tensor | None, *call: Any) -> None:
    out.zero_()
    if lse is not None:
        lse.fill_(-math.inf)
