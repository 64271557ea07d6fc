"""`flash_attention_kvcache`: first append, then attend.

A call that appends is another op than one that only reads, and passes the scales that it writes
apart from the static ones. So a tracer is told of no mutation but those that happen.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, SupportsFloat, SupportsIndex, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from typing_extensions import Unpack

from cute_kernels import reference
from cute_kernels.attention import kvcache_launch, to_reference
from cute_kernels.attention.api import ScoreOptions, check_bound
from cute_kernels.attention.block_mask.api import BlockMask
from cute_kernels.attention.block_mask.flex import FlexBlockMask
from cute_kernels.attention.forward import results_of
from cute_kernels.attention.invariance import check_invariance
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import FIRST_FUNCTION, OP_FIELDS, ROTARY, Options
from cute_kernels.attention.kvcache_checks import (
    FACTORS,
    Operands,
    batch_of,
    check_indices,
    check_packed,
    check_rotary,
    check_shapes,
    check_tree,
    is_latent,
    validate,
    written_factors,
)
from cute_kernels.attention.kvcache_launch import MAX_INDEX, as_int32
from cute_kernels.attention.options import (
    SCHEMA,
    as_bits,
    attend_with_functions,
    check_scale,
    checked,
    common,
    key_of,
    likeness_of,
    with_rank,
)
from cute_kernels.attention.quantized.worth import check_precision
from cute_kernels.attention.repack import roughly
from cute_kernels.reference.attention import Causal, Precision, Sides
from cute_kernels.reference.pointwise import MaskMod, ScoreMod
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast, is_plain, refuse_gradients
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import Op, define_op
from cute_kernels.runtime.plans import Launch, Result, shared, signature
from cute_kernels.runtime.staging import has_aligned_rows

_OTHERS = "alibi_slopes", "sinks", "cu_seqlens_q", "tree_mask", "indices", *ROTARY[:2], "out"
_NAMES = (*Operands._fields, "cache_seqlens", *Cache._fields[1:], *_OTHERS, "bias", "attn_mask")
_PER_TOKEN = "tree_mask", "indices"
_OFFSETS = Options._fields.index("cu_seqlens_q")

Call = tuple[Operands, Cache, Sequence[Any]]  # the last are the first fields of `Options`


class CacheOptions(ScoreOptions, total=False):
    k: Tensor | None
    v: Tensor | None
    page_table: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    k_zero: Tensor | None
    v_zero: Tensor | None
    cu_seqlens_q: Tensor | None
    max_seqlen_q: SupportsIndex | None
    tree_mask: Tensor | None
    indices: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    out: Tensor | None
    precision: Precision | None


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
    attn_mask: Tensor | BlockMask | FlexBlockMask | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: SupportsIndex | None = None,
    tree_mask: Tensor | None = None,
    indices: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Precision | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v`, if given, after each sequence's cached tokens, then attends to them all.

    Lengths and page indices are read on the device alone, so one CUDA graph serves every step.
    There is no gradient.

    Args:
        q: (batch, q_len, heads, dim), fp16 or bf16.
        k_cache, v_cache: (batch, capacity, kv_heads, dim), or with `page_table`
            (pages, page_size, kv_heads, dim). Both are in `q`'s dtype, int8 or fp8, and `v_cache`
            may have its own dim. What lies past a length may be NaN. For latent attention (MLA),
            `v_cache` is `k_cache[..., :n]`; then `k` comes alone, and the scales are shared.
            A uint8 cache of 656 columns holds DeepSeek's records, with their scales inside.
        cache_seqlens: (batch,) int32 on `q`'s device, or one integer for all: the tokens that are
            cached before the call. It is clamped to the capacity, and not modified.
        k, v: (batch, new tokens, kv_heads, dim) in `q`'s dtype. A token is dropped if it lies past
            the capacity, or in a page whose index is out of range.
        page_table: (batch, max_pages) int32. A page whose index is out of range reads as zeros.
        k_scale, v_scale: fp32, broadcastable to the cache's shape with a dim of 1. An 8-bit cache
            stands for `scale * (values - zero)`; only fp8 may go without. A scale of exactly that
            shape, not expanded, is computed for each new token. Any other is only read. A latent
            cache may have a scale for each 128 channels, in the last dimension.
        k_zero, v_zero: int8, likewise, for an int8 cache. They are computed if their scale is.
        causal, scale, window, alibi_slopes, softcap, sinks, return_lse: as `flash_attention` has
            them, for each sequence with its own length after the append.
        attn_mask, bias: broadcastable to (batch, heads, queries, keys). A row is one of this call's
            queries, and a column a position in the cache. `keys` is at least the longest length
            after the append, and with packed tokens `queries` at least their most in a sequence.
        cu_seqlens_q: (batch + 1,) integers on `q`'s device. With them `q`, `k`, `v` and the output
            are (tokens, heads, dim), and sequence `i` has the tokens from offset `i` up to offset
            `i + 1`. The LSE is (heads, tokens). Tokens outside every sequence give 0 and -inf.
        max_seqlen_q: a bound on their lengths. The kernels do not need it.
        tree_mask: bool or 0/1, (batch, q_len, q_len), or for packed tokens (tokens, columns). A row
            says which of its sequence's last `q_len` keys that query sees, besides all earlier
            ones. It replaces `causal`. A sequence with more queries than columns is causal.
        indices: int32, (batch, q_len, n), or for packed tokens (tokens, n): the positions in its
            own sequence that each query attends to. Others, such as -1, stand for no key. They
            replace `causal`, and only those keys are read.
        rotary_cos, rotary_sin: (positions, pairs). They turn the first `2 * pairs` elements of
            each head of `q` and `k`, by the token's position in the cache.
        rotary_interleaved: whether a pair is two neighbours, or has one element in each half.
        out: where to write the output.
        score_mod, mask_mod: as `flash_attention` has them. `q_idx` is the query's position in the
            cache, and `b` the number of its sequence.
        precision: "int8" or "fp8" lets long queries multiply an int8 or e4m3 cache as it is stored,
            for an error of a few percent. Where that gains nothing, the call runs as without.
        batch_invariant: run this one call as inside `batch_invariant()`.

    Returns:
        (batch, q_len, heads, v_dim), in `q`'s dimension order in memory. A query that sees no key
        gives 0, and an LSE of -inf.
    """
    fields = common(causal, scale, window, False)
    if not (isinstance(q, Tensor) and isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor)):
        check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    operands = Operands(q, k_cache, v_cache, k, v)
    lengths = cache_seqlens if isinstance(cache_seqlens, Tensor) else None
    cache = Cache(lengths, page_table, k_scale, v_scale, k_zero, v_zero)
    others = alibi_slopes, sinks, cu_seqlens_q, tree_mask, indices, rotary_cos, rotary_sin, out
    if attn_mask is not None:
        attn_mask = as_bits(attn_mask)
    arguments = *operands, *cache, *others, bias, getattr(attn_mask, "bits", attn_mask)
    plain = is_plain(*[x for x in arguments if x is not None])  # not if one of them is no tensor
    if not plain:
        named = {name: x for name, x in zip(_NAMES, arguments, strict=True) if x is not None}
        check_tensors(**named)
        refuse_gradients("flash_attention_kvcache", **named)
        operands = _autocast(operands)
    if k is not None and v is None and _may_be_latent(k_cache, v_cache):
        v = operands.k[..., : v_cache.shape[-1]]  # type: ignore[index]
        operands = operands._replace(v=v)
    if max_seqlen_q is not None:
        check_bound("max_seqlen_q", max_seqlen_q)
    if cu_seqlens_q is not None:
        check_packed(operands, cu_seqlens_q, out)
        q, new = operands.q.unsqueeze(0), [x if x is None else x.unsqueeze(0) for x in operands[3:]]
        operands = Operands(q, k_cache, v_cache, *new)
    if lengths is None:
        cache = cache._replace(lengths=_filled(q, cache_seqlens, cu_seqlens_q))
    if not (alibi_slopes is softcap is sinks is bias is attn_mask is None):
        check_shapes(q, k_cache, v_cache)
        scores = {"bias": bias, "alibi_slopes": alibi_slopes, "softcap": softcap, "sinks": sinks}
        options = Options(*fields, cu_seqlens_q=cu_seqlens_q, attn_mask=attn_mask, **scores)
        fields = checked(operands.q, k_cache, options, cached=True)
    elif cu_seqlens_q is not None:
        fields = *fields, *[None] * (_OFFSETS - len(fields)), cu_seqlens_q.int()
    if not (tree_mask is None and indices is None and rotary_cos is None and rotary_sin is None):
        check_shapes(q, k_cache, v_cache)
        fields = _with_tree(arguments[0], Options(*fields), tree_mask)
        fields = _with_indices(arguments[0], fields, indices)
        fields = _with_rotary(q, fields, rotary_cos, rotary_sin, rotary_interleaved)
        fields = fields[:FIRST_FUNCTION]
    if precision is not None:
        check_precision(precision)
        fields = Options(*fields)._replace(precision=precision)[:FIRST_FUNCTION]
    if batch_invariant:
        fields = Options(*fields)._replace(batch_invariant=1)[:OP_FIELDS]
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
    whole = out if out is None or cu_seqlens_q is None else out.unsqueeze(0)
    if score_mod is not None or mask_mod is not None:
        if indices is not None:
            raise ValueError("score_mod or mask_mod is given with indices; both must be None then")
        tensors = inputs[: len(inputs) - len(fields)]
        results = attend_with_functions(op, tensors, fields, whole, score_mod, mask_mod)
        results = results if return_lse else results[0]
    elif whole is not None:
        results = (op.run_into if plain else op.into)(whole, *inputs, first_only=not return_lse)
    elif plain:
        results = op.run(*inputs) if return_lse else op.run_first(*inputs)
    else:
        results = op(*inputs) if return_lse else op(*inputs)[0]
    if cu_seqlens_q is None:
        return results
    out = (results[0] if return_lse else results).squeeze(0) if out is None else out
    return (out, results[1].squeeze(0)) if return_lse else out


def _may_be_latent(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Dynamo cannot tell whether two tensors share memory."""
    if is_dynamo_compiling():
        return v_cache.shape[-1] < k_cache.shape[-1]
    return is_latent(k_cache, v_cache)


def _with_tree(q: Tensor, options: Options, tree_mask: Tensor | None) -> Options:
    if tree_mask is None:
        return options
    check_tree(tree_mask, q)
    if tree_mask.shape[-1] == 0:
        return options._replace(causal="bottom_right")
    return options._replace(causal="none", tree_mask=with_rank(tree_mask.bool(), 3))


def _with_indices(q: Tensor, options: Options, indices: Tensor | None) -> Options:
    if indices is None:
        return options
    check_indices(indices, q, options)
    if indices.shape[-1] == 0:
        indices = indices.new_full((*indices.shape[:-1], 1), -1)
    return options._replace(causal="none", indices=with_rank(as_int32(indices), 3))


def _with_rotary(q: Tensor, options: Options, cos: Any, sin: Any, interleaved: bool) -> Options:
    if cos is None and sin is None:
        return options
    check_rotary(cos, sin, q)
    if cos.shape[1] == 0:
        return options
    if cos.dtype == torch.float64 != q.dtype:
        cos, sin = cos.float(), sin.float()
    return options._replace(
        rotary_cos=cos, rotary_sin=sin, rotary_interleaved=1 if interleaved else None
    )


def _filled(q: Tensor, length: Any, cu_seqlens_q: Tensor | None) -> Tensor:
    if not isinstance(length, (int, torch.SymInt)):
        number = length.item() if getattr(length, "ndim", None) == 0 else None  # from NumPy
        if not isinstance(number, (int, torch.SymInt)):
            raise TypeError(f"cache_seqlens is {length!r}; it must be a tensor or an integer")
        length = number
    shape = q.shape[:1] if cu_seqlens_q is None else (batch_of(q, cu_seqlens_q),)
    return q.new_full(shape, min(max(length, 0), MAX_INDEX), dtype=torch.int32)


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


def _sharing(cache: Cache) -> Hashable:
    """Whether the scales start at one address, and the zero points."""
    k_scale, v_scale, k_zero, v_zero = [x if x is None else x.data_ptr() for x in cache[2:]]
    return k_scale == v_scale, k_zero == v_zero


def _define(name: str, tensors: str, to_call: Callable[[Sequence[Any]], Call]) -> Op:
    count = tensors.count("Tensor")

    def key(*inputs: Any) -> Hashable:
        tensors = [x if x is None else signature(x) for x in inputs[:count]]
        sharing: Hashable = inputs[1].data_ptr() == inputs[2].data_ptr()
        if sharing and inputs[1].itemsize == 1:
            sharing = _sharing(to_call(inputs)[1])
        return *tensors, sharing, key_of(*inputs[count:])

    def likeness(*inputs: Any) -> Hashable:
        (q, k_cache, v_cache, k, v), cache, fields = to_call(inputs)
        tokens = [x if x is None else roughly(x, False) for x in (q, k, v)]
        negated = any(x is not None and x.is_neg() for x in (k, v))
        indices = Options(*fields).indices
        kinds = negated, indices is not None and indices.shape[2], likeness_of(*fields)
        return *tokens, kvcache_launch.cache_likeness(k_cache, v_cache, cache), kinds

    def prepare(gpu: Gpu, out: Tensor, lse: Any, *inputs: Any) -> Launch:
        launch = kvcache_launch.prepare(gpu, out, *to_call(inputs))
        return shared(lambda out, lse, *inputs: launch(out, lse, *to_call(inputs)))

    return define_op(
        name,
        f"({tensors}, {SCHEMA}) -> (Tensor, Tensor)",
        key=key,
        likeness=likeness,
        out_likeness=has_aligned_rows,
        check=lambda *inputs: _check(*to_call(inputs)),
        prepare=prepare,
        reference=lambda *inputs: _reference(*to_call(inputs)),
        function="flash_attention_kvcache",
        no_onnx="pass the cache to flash_attention, with kv_valid",
    )


def _check(operands: Operands, cache: Cache, fields: Sequence[Any]) -> list[Result]:
    validate(operands, cache, Options(*fields))
    check_scale(fields[1])
    check_invariance(Options(*fields))
    return results_of(operands.q, operands.v_cache)


def _reference(operands: Operands, cache: Cache, fields: Sequence[Any]) -> Any:
    options = Options(*fields)
    named = operands._asdict() | cache._asdict() | to_reference.keywords(options)
    named |= {
        name: getattr(options, name) for name in ("cu_seqlens_q", "precision", *_PER_TOKEN, *ROTARY)
    }
    is_packed = options.cu_seqlens_q is not None
    if is_packed:
        named |= {x: named[x][0] for x in ("q", "k", "v", *_PER_TOKEN) if named[x] is not None}
    results = reference.flash_attention_kvcache(
        cache_seqlens=named.pop("lengths"), **named, return_lse=True
    )
    return [x[None] for x in results] if is_packed else results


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
