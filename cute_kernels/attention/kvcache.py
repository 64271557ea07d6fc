"""`flash_attention_kvcache`: first append, then attend.

A call that appends is another op than one that only reads, and passes the scales that it writes
apart from the static ones. So a tracer is told of no mutation but those that happen.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, SupportsFloat, SupportsIndex, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from cute_kernels import reference
from cute_kernels.attention import decode, to_reference
from cute_kernels.attention.api import ScoreOptions
from cute_kernels.attention.forward import results_of
from cute_kernels.attention.kernels.config import AppendKernel, threads_for
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kvcache_checks import (
    FACTORS,
    Operands,
    check_shapes,
    validate,
    written_factors,
)
from cute_kernels.attention.options import (
    SCHEMA,
    check_scale,
    checked,
    common,
    default_scale,
    key_of,
    with_rank,
)
from cute_kernels.attention.repack import for_kernels, widened
from cute_kernels.gemm.blocks.quantize.config import PIECE
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.reference.attention import Causal, Sides
from cute_kernels.reference.kvcache import capacity_of
from cute_kernels.runtime import compiler
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast, is_plain, refuse_gradients
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT
from cute_kernels.runtime.op import Op, define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, signature
from cute_kernels.runtime.staging import has_aligned_rows

MAX_INDEX = 2**31 - 1
_NAMES = (*Operands._fields, "cache_seqlens", *Cache._fields[1:], "alibi_slopes", "sinks")

Call = tuple[Operands, Cache, Sequence[Any]]  # the last are the first fields of `Options`


class CacheOptions(ScoreOptions, total=False):
    k: Tensor | None
    v: Tensor | None
    page_table: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    k_zero: Tensor | None
    v_zero: Tensor | None


@overload
def flash_attention_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | SupportsIndex,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[CacheOptions],
) -> Tensor: ...


@overload
def flash_attention_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | SupportsIndex,
    *,
    return_lse: Literal[True],
    **options: Unpack[CacheOptions],
) -> tuple[Tensor, Tensor]: ...


@overload
def flash_attention_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | SupportsIndex,
    *,
    return_lse: bool,
    **options: Unpack[CacheOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...


def flash_attention_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | SupportsIndex,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_zero: Tensor | None = None,
    v_zero: Tensor | None = None,
    causal: Causal = True,
    scale: SupportsFloat | None = None,
    window: Sides | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v`, if given, after each sequence's cached tokens, then attends to them all.

    Lengths and page indices are read on the device alone, so one CUDA graph serves every step.
    There is no gradient.

    Args:
        q: (batch, q_len, heads, dim), fp16 or bf16.
        k_cache, v_cache: (batch, capacity, kv_heads, dim), or with `page_table`
            (pages, page_size, kv_heads, dim). Both are in `q`'s dtype, int8 or fp8, and `v_cache`
            may have its own dim. What lies past a length may be NaN.
        cache_seqlens: (batch,) int32 on `q`'s device, or one integer for all: the tokens that are
            cached before the call. It is clamped to the capacity, and not modified.
        k, v: (batch, new tokens, kv_heads, dim) in `q`'s dtype. A token is dropped if it lies past
            the capacity, or in a page whose index is out of range.
        page_table: (batch, max_pages) int32. A page whose index is out of range reads as zeros.
        k_scale, v_scale: fp32, broadcastable to the cache's shape with a dim of 1. An 8-bit cache
            stands for `scale * (values - zero)`; only fp8 may go without. A scale of exactly that
            shape, not expanded, is computed for each new token. Any other is only read.
        k_zero, v_zero: int8, likewise, for an int8 cache. They are computed if their scale is.
        causal, scale, window, alibi_slopes, softcap, sinks, return_lse: as `flash_attention` has
            them, for each sequence with its own length after the append.

    Returns:
        (batch, q_len, heads, v_dim), in `q`'s dimension order in memory. A query that sees no key
        gives 0, and an LSE of -inf.
    """
    fields = common(causal, scale, window, False)
    if not (isinstance(q, Tensor) and isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor)):
        check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    lengths = cache_seqlens if isinstance(cache_seqlens, Tensor) else _filled(q, cache_seqlens)
    operands = Operands(q, k_cache, v_cache, k, v)
    cache = Cache(lengths, page_table, k_scale, v_scale, k_zero, v_zero)
    arguments = *operands, *cache, alibi_slopes, sinks
    plain = is_plain(*[x for x in arguments if x is not None])  # not if one of them is no tensor
    if not plain:
        named = {name: x for name, x in zip(_NAMES, arguments, strict=True) if x is not None}
        check_tensors(**named)
        refuse_gradients("flash_attention_kvcache", **named)
        operands = _autocast(operands)
    if not (alibi_slopes is None and softcap is None and sinks is None):
        check_shapes(q, k_cache, v_cache)
        options = Options(*fields, alibi_slopes=alibi_slopes, softcap=softcap, sinks=sinks)
        fields = checked(operands.q, k_cache, options)
    if k is None and v is None:
        op, inputs = read, (*operands[:3], *cache, *fields)
    elif k is None or v is None:
        given, missing = ("v", "k") if k is None else ("k", "v")
        raise ValueError(f"{given} is given but {missing} is None; pass both or neither")
    else:
        op, inputs = (
            append,
            (*operands, *cache[:2], *_static_then_written(operands, cache), *fields),
        )
    if plain:
        return op.run(*inputs) if return_lse else op.run_first(*inputs)
    results = op(*inputs)
    return results if return_lse else results[0]


def _filled(q: Tensor, length: Any) -> Tensor:
    if not isinstance(length, (int, torch.SymInt)):
        number = length.item() if getattr(length, "ndim", None) == 0 else None  # from NumPy
        if not isinstance(number, (int, torch.SymInt)):
            raise TypeError(f"cache_seqlens is {length!r}; it must be a tensor or an integer")
        length = number
    return q.new_full(q.shape[:1], min(max(length, 0), MAX_INDEX), dtype=torch.int32)


def _autocast(operands: Operands) -> Operands:
    """The caches cannot be cast. So unless they are quantized, the rest takes their dtype."""
    q, k_cache, v_cache, k, v = operands
    if not ((q.is_cuda or q.is_cpu) and torch.is_autocast_enabled(q.device.type)):
        return operands

    def cast(x: Any) -> Any:
        if x is None or not x.is_floating_point() or x.dtype == torch.float64:
            return x
        is_float = k_cache.is_floating_point() and k_cache.itemsize > 1
        return x.to(k_cache.dtype) if is_float else autocast(x)

    return Operands(cast(q), k_cache, v_cache, cast(k), cast(v))


def _static_then_written(operands: Operands, cache: Cache) -> Sequence[Any]:
    factors = cache[2:]
    if cache.k_scale is None and cache.v_scale is None:
        return *factors, None, None, None, None
    names = written_factors(operands, cache)
    pairs = [
        (None, x) if name in names else (x, None) for name, x in zip(FACTORS, factors, strict=True)
    ]
    return [pair[side] for side in (0, 1) for pair in pairs]


def _read_call(inputs: Sequence[Any]) -> Call:
    return Operands._make((*inputs[:3], None, None)), Cache(*inputs[3:9]), inputs[9:]


def _append_call(inputs: Sequence[Any]) -> Call:
    factors = [x if y is None else y for x, y in zip(inputs[7:11], inputs[11:15], strict=True)]
    return Operands(*inputs[:5]), Cache(*inputs[5:7], *factors), inputs[15:]


def _define(name: str, tensors: str, to_call: Callable[[Sequence[Any]], Call]) -> Op:
    count = tensors.count("Tensor")

    def key(*inputs: Any) -> Hashable:
        return *[x if x is None else signature(x) for x in inputs[:count]], key_of(*inputs[count:])

    def prepare(gpu: Gpu, out: Tensor, lse: Any, *inputs: Any) -> Launch:
        launch = _prepare(gpu, *to_call(inputs))
        return lambda out, lse, *inputs: launch(out, lse, *to_call(inputs))

    return define_op(
        name,
        f"({tensors}, {SCHEMA}) -> (Tensor, Tensor)",
        key=key,
        check=lambda *inputs: _check(*to_call(inputs)),
        prepare=prepare,
        reference=lambda *inputs: _reference(*to_call(inputs)),
        function="flash_attention_kvcache",
        no_onnx="pass the cache to flash_attention, with kv_valid",
    )


def _check(operands: Operands, cache: Cache, fields: Sequence[Any]) -> list[Result]:
    validate(operands, cache)
    check_scale(fields[1])
    return results_of(operands.q, operands.v_cache)


def _reference(operands: Operands, cache: Cache, fields: Sequence[Any]) -> Any:
    named = operands._asdict() | cache._asdict() | to_reference.keywords(Options(*fields))
    return reference.flash_attention_kvcache(
        cache_seqlens=named.pop("lengths"), **named, return_lse=True
    )


def _prepare(gpu: Gpu, operands: Operands, given: Cache, fields: Sequence[Any]) -> Launch:
    """The launch takes the results and a `Call`."""
    cache, k = _converted(given), operands.k
    converts = any(x is not y for x, y in zip(given, cache, strict=True))
    capacity = capacity_of(operands.k_cache, cache.page_table)
    added = 0 if k is None else min(k.shape[1], capacity)
    write = None
    attend: Launch = _see_nothing
    if k is not None and added and 0 not in operands.k_cache.shape[:3] + k.shape[:1]:
        write = _prepare_append(gpu, operands, cache, written_factors(operands, given))
    if capacity and 0 not in operands.q.shape[:3]:
        attend = _prepare_attend(gpu, operands, cache, added, Options(*fields))
    if not (converts or write):
        return attend

    def launch(out: Tensor, lse: Any, operands: Operands, cache: Cache, fields: Any) -> None:
        if converts:
            cache = _converted(cache)
        if write:
            write(operands, cache)
        attend(out, lse, operands, cache, fields)

    return launch


def _converted(cache: Cache) -> Cache:
    indices = [x if x is None else _as_int32(x.resolve_neg()) for x in cache[:2]]
    return Cache(*indices, *[x if x is None else with_rank(x.resolve_neg(), 4) for x in cache[2:]])


def _as_int32(indices: Tensor) -> Tensor:
    """An index that is out of range stays so."""
    return indices if indices.dtype == torch.int32 else indices.clamp(-1, MAX_INDEX).int()


def _prepare_append(
    gpu: Gpu, operands: Operands, cache: Cache, written: tuple[str, ...]
) -> Callable[[Operands, Cache], None]:
    q, k_cache, v_cache, *_ = operands
    tensors = [x for x in operands[1:] if x is not None]
    config = AppendKernel(
        dtype_name(q.dtype),
        dtype_name(k_cache.dtype),
        gpu.arch,
        cache.names,
        written,
        vectors=all(has_aligned_rows(x) and x.shape[3] % PIECE == 0 for x in tensors),
        fp8_instructions=gpu.fp8_cores and k_cache.dtype not in (q.dtype, torch.int8),
    )
    kernel, quantizes = compiler.load(config, gpu.target), config.quantizes
    group_threads = threads_for(max(k_cache.shape[3], v_cache.shape[3]))
    negated = any(x.is_neg() for x in tensors)

    def write(operands: Operands, cache: Cache) -> None:
        caches = operands[1:3]
        new: tuple[Any, ...] = operands[3:]
        if negated:
            new = tuple([x.resolve_neg() for x in new])
        raw = tuple([x.view(torch.uint8) for x in caches]) if quantizes else caches
        kernel(*new, raw, tuple([x for x in cache if x is not None]), group_threads)

    return write


def _prepare_attend(
    gpu: Gpu, operands: Operands, cache: Cache, added: int, options: Options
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
    kernels = decode.prepare_kernels(gpu, q, k, v, cache, options)
    convert, no_lse = for_kernels(options), q.new_empty((0, 0, 0), dtype=torch.float32)
    valueless = operands.v_cache.shape[3] == 0

    def attend(out: Tensor, lse: Any, operands: Operands, cache: Cache, fields: Any) -> None:
        tensors: Sequence[Tensor] = operands[:3]
        if pageless:
            tensors, cache = _one_page_of_zeros(operands, cache)
        if repacked:
            tensors = [widened(x, dims[i]) if i in repacked else x for i, x in enumerate(tensors)]
        if valueless:
            out = out.new_empty((*out.shape[:3], dims[2]))
        lse, scale = no_lse if lse is None else lse, default if fields[1] is None else fields[1]
        kernels(*tensors, out, lse, scale, convert and convert(fields), cache, added)

    return attend


def _one_page_of_zeros(
    operands: Operands, cache: Cache
) -> tuple[tuple[Tensor, Tensor, Tensor], Cache]:
    """Stands in for a cache without pages, where every index is out of range."""
    q = operands.q
    k, v = (q.new_zeros((1, *x.shape[1:])) for x in operands[1:3])
    return (q, k, v), Cache(cache.lengths, cache.page_table)


def _see_nothing(out: Tensor, lse: Tensor | None, *call: Any) -> None:
    out.zero_()
    if lse is not None:
        lse.fill_(-math.inf)


_CACHE = "Tensor lengths, " + ", ".join(f"Tensor? {name}" for name in Cache._fields[1:])
_WRITTEN = ", ".join(f"Tensor({x}!)? new_{name}" for x, name in zip("cdef", FACTORS, strict=True))
read = _define(
    "flash_attention_kvcache", f"Tensor q, Tensor k_cache, Tensor v_cache, {_CACHE}", _read_call
)
append = _define(
    "flash_attention_kvcache_append",
    f"Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, {_CACHE}, {_WRITTEN}",
    _append_call,
)
