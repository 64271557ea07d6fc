"""What the cache kernels rely on, and what they compute, rounding where they do."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch

from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import COMMON, ROTARY, Options, Window
from cute_kernels.reference.quantize import LARGEST, quantize
from cute_kernels.reference.quantized_attention import varies
from cute_kernels.reference.rotary import rotate
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.plans import dtype_name
from cute_kernels.runtime.staging import layout_of
from tests.support import mock_attention

SUPPORTS = frozenset({"cu_seqlens_q", "tree_mask", "alibi_slopes", "sinks", "softcap"})


class Attend(NamedTuple):
    """The arguments of `kvcache_launch.prepare_kernels`, whose kernels count as one launch."""

    tensors: list  # as `kinds` describes them
    window: Window
    cache: list
    options: list


def kinds(values):
    """All that `prepare_kernels` may read. A launch views bools as bytes."""
    return [
        (x.shape, torch.uint8 if x.dtype == torch.bool else x.dtype)
        if torch.is_tensor(x)
        else type(x)
        for x in values
    ]


def rough_shapes(*tensors):
    return [(x.shape[0], rounded(x.shape[1]), *x.shape[2:]) for x in tensors]


def describe(q, k, v, cache, options):
    assert type(cache) is Cache and type(options) is Options
    q = q[:, :1].expand(rough_shapes(q)[0])
    if options.tree_mask is not None:  # only the kernels read its width
        options = options._replace(tree_mask=options.tree_mask[..., :1])
    pages = cache.page_table is not None and k.shape[1]
    factors = [x is not None and (x.dtype, x.shape[3], varies(x)) for x in cache[2:]]
    held = [cache.lengths.shape, pages, rounded(_capacity(k, cache)), *factors]
    k, v = (x[:, :1].expand(rough_shapes(x)[0]) for x in (k, v))
    return Attend(kinds((q, k, v)), options.window, held, kinds(options[len(COMMON) :]))


def attend(config, q, k, v, out, lse, scale, options, cache, added):
    options = (options or Options())._replace(**dict.fromkeys(ROTARY))
    assert describe(q, k, v, cache, options)._replace(window=config.window) == config
    assert set(options.names) <= SUPPORTS
    assert type(scale) is float and math.isfinite(scale)
    assert type(added) is int and 0 <= added <= _capacity(k, cache)
    spans, tree = _spans(q, options.cu_seqlens_q), options.tree_mask
    scores = options._replace(cu_seqlens_q=None, tree_mask=None)
    mock_attention.check_options(q.expand(len(spans), -1, -1, -1), k, config.window, scores)
    _check_cache(q, k, v, cache, len(spans))
    assert q.shape[2] % k.shape[2] == 0 and q.shape[3] == k.shape[3]
    for tensor in q, k, v, out:
        assert tensor.numel() and tensor.shape[3] * tensor.itemsize % 16 == 0
        assert _has_aligned_rows(tensor) and not tensor.is_neg()
    batch, tokens, heads, _ = q.shape
    assert out.dtype == q.dtype and out.shape[:3] == q.shape[:3] and out.shape[3] <= v.shape[3]
    assert lse.dtype == torch.float32 and lse.shape in ((0, 0, 0), (batch, heads, tokens))
    if tree is not None:
        assert tree.dtype == torch.uint8 and tree.ndim == 3 and tree.numel()
        assert tree.shape[:2] in ((1, tokens), (batch, tokens)) and config.window.bottom_right

    out.zero_()
    lse.fill_(-math.inf)
    for i, span in enumerate(spans):
        own, window, slopes = q[span][None], config.window, options.alibi_slopes
        q_len = own.shape[1]
        count = _count(cache.lengths, i, _capacity(k, cache), added, q_len, options)
        if not (count and q_len):
            continue
        positions, bias = torch.arange(count), None
        rows, exists = _locate(k, cache, i, positions)
        if tree is not None and q_len > tree.shape[2]:
            window = window._replace(right=0)
        diagonals = torch.arange(q_len)[:, None] + window.bottom_right * (count - q_len)
        seen = (positions >= diagonals - window.left) & (positions <= diagonals + window.right)
        if tree is not None and q_len <= tree.shape[2]:
            columns = positions - (count - q_len)
            seen &= (columns < 0) | (tree.expand(batch, -1, -1)[span][:, columns.clamp(min=0)] != 0)
            bias = seen.float().log()
        exists &= seen.any(0)
        keys = _read(k, cache.k_scale, cache.k_zero, rows, torch.float32)
        values = _read(v, cache.v_scale, cache.v_zero, rows, q.dtype)
        keys, values = (x.where(exists[:, None, None], 0)[None] for x in (keys, values))
        slopes = None if slopes is None else slopes[[i % len(slopes)]]
        wide, sums = q.new_empty(1, q_len, heads, v.shape[3]), torch.empty(1, heads, q_len)
        rule = scores._replace(alibi_slopes=slopes, bias=bias)
        mock_attention.forward(own, keys, values, wide, sums, scale, window, rule)
        out[span] = wide[0, ..., : out.shape[3]]
        if lse.numel():
            lse.mT[span] = sums[0].T


def rotate_queries(config, q, rotated, lengths, capacity, added, group_threads, aux):
    options = _placing_options(config.features, aux)
    assert options.rotary_cos is not None
    assert type(capacity) is type(added) is int and 0 <= added <= capacity
    _check_threads(group_threads, q)
    for tensor in q, rotated:
        assert dtype_name(tensor.dtype) == config.dtype and tensor.shape == q.shape
        assert tensor.numel() and tensor.shape[3] % 8 == 0
        assert _has_aligned_rows(tensor) and not tensor.is_neg()
    spans = _spans(q, options.cu_seqlens_q)
    assert lengths.dtype == torch.int32 and lengths.shape == (len(spans),)
    rotated.fill_(math.nan)  # which stays in the tokens outside every sequence
    for i, span in enumerate(spans):
        q_len = len(q[span])
        first = _count(lengths, i, capacity, added, q_len, options) - q_len
        rotated[span] = _rotated(q[span], first, options)


def append(config, k, v, caches, fields, group_threads, aux):
    new, options = (k, v), _placing_options(config.features, aux)
    assert type(caches) is type(fields) is tuple
    cache, dtype = Cache(**dict(zip(config.cache, fields, strict=True))), config.cache_dtype
    assert cache.names == config.cache and cache.lengths is not None
    assert set(config.written) <= set(config.cache[1:]) - {"page_table"}
    assert not config.fp8_instructions or dtype.startswith("float8")
    _check_threads(group_threads, *new)
    for x, raw in zip(new, caches, strict=True):
        assert dtype_name(x.dtype) == config.dtype and not x.is_neg() and not raw.is_neg()
        assert raw.dtype == (torch.uint8 if config.quantizes else x.dtype)
        assert x.shape == (*new[0].shape[:2], *raw.shape[2:]) and 0 not in x.shape[:3]
        assert 0 not in raw.shape[:3] and not layout_of(raw).overlaps_itself()
        if config.vectors:
            assert x.shape[3] % 8 == 0 and _has_aligned_rows(x) and _has_aligned_rows(raw)
    caches = [raw.view(getattr(torch, dtype)) for raw in caches]
    spans, capacity = _spans(k, options.cu_seqlens_q), _capacity(caches[0], cache)
    _check_cache(k, *caches, cache, len(spans))
    is_latent = caches[0].data_ptr() == caches[1].data_ptr()
    assert config.sides == ("k" if is_latent else "kv")

    for i, span in enumerate(spans):
        first = _length(cache.lengths, i, capacity)
        positions = first + torch.arange(len(k[span]))
        positions, new = (
            positions[positions < capacity],
            (_rotated(k[span], first, options), v[span]),
        )
        (page, slot), exists = _locate(caches[0], cache, i, positions)
        for side, x, values in zip(config.sides, new, caches, strict=False):
            scale, zero = getattr(cache, f"{side}_scale"), getattr(cache, f"{side}_zero")
            assert zero is None or len({f"{side}_scale", f"{side}_zero"} - set(config.written)) != 1
            tensors, tokens = (values, scale, zero), x[: len(positions)][exists]
            _write(tensors, (page[exists], slot[exists]), tokens, f"{side}_scale" in config.written)


def _placing_options(features, aux):
    assert set(features.names) <= {"cu_seqlens_q", *ROTARY}
    assert type(aux) is (tuple if features.names else type(None))
    options = features.restore(aux)
    cos, sin = options.rotary_cos, options.rotary_sin
    assert (cos is None) == (sin is None) == (not features.bias_dtype)
    assert options.rotary_interleaved is None or cos is not None
    for table in () if cos is None else (cos, sin):
        assert dtype_name(table.dtype) == features.bias_dtype in ("float16", "bfloat16", "float32")
        assert table.ndim == 2 and table.shape == cos.shape and table.numel() and not table.is_neg()
    return options


def _check_threads(group_threads, *tensors):
    assert type(group_threads) is int and group_threads in (1, 2, 4, 8, 16, 32, 64, 96)
    assert all(x.shape[3] <= 8 * group_threads for x in tensors)


def _spans(tokens, offsets):
    """What picks each sequence from a (batch, tokens, ...) tensor."""
    if offsets is None:
        return [(i, slice(None)) for i in range(len(tokens))]
    assert len(tokens) == 1 and offsets.ndim == 1 and len(offsets) > 1
    assert offsets.dtype == torch.int32 and not offsets.is_neg()
    return [(0, slice(*ends)) for ends in pairwise(offsets.clamp(min=0).tolist())]


def _rotated(tokens, first, options):
    if options.rotary_cos is None:
        return tokens
    positions, interleaved = first + torch.arange(len(tokens)), options.rotary_interleaved
    return rotate(tokens, options.rotary_cos, options.rotary_sin, positions, bool(interleaved))


def _has_aligned_rows(tensor):
    return tensor.data_ptr() % 16 == 0 and layout_of(tensor).has_aligned_rows(tensor.itemsize)


def _check_cache(q, k, v, cache, batch):
    assert q.dtype in (torch.float16, torch.bfloat16) and k.dtype == v.dtype in (q.dtype, *LARGEST)
    assert q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    assert k.shape[3] <= 576 and v.shape[3] <= 512 and _capacity(k, cache) <= 2**29
    assert all(x is None or (x.numel() and not x.is_neg()) for x in cache)
    lengths, table = cache[:2]
    assert lengths is None or (lengths.dtype == torch.int32 and lengths.shape == (batch,))
    assert len(k if table is None else table) == batch
    assert table is None or (table.dtype == torch.int32 and table.ndim == 2)
    for scale, zero in (cache.k_scale, cache.k_zero), (cache.v_scale, cache.v_zero):
        assert k.dtype != torch.int8 if scale is None else k.itemsize == 1
        assert zero is None or k.dtype == torch.int8
        for factor, dtype in (scale, torch.float32), (zero, torch.int8):
            if factor is not None:
                sizes = zip(factor.shape, (*k.shape[:3], 1), strict=True)
                assert factor.dtype == dtype and all(n in (1, full) for n, full in sizes)


def _capacity(k, cache):
    return k.shape[1] * (1 if cache.page_table is None else cache.page_table.shape[1])


def _length(lengths, i, capacity):
    return capacity if lengths is None else min(max(int(lengths[i]), 0), capacity)


def _count(lengths, i, capacity, added, q_len, options):
    """A sequence's keys after the append."""
    gained = q_len if added and options.cu_seqlens_q is not None else added
    return min(_length(lengths, i, capacity) + gained, capacity)


def _locate(k, cache, i, positions):
    """Rows that lie inside the cache, and which of them are the tokens' own."""
    table = cache.page_table
    page = torch.full_like(positions, i) if table is None else table[i, positions // k.shape[1]]
    exists = (page >= 0) & (page < len(k))
    return (page.long().where(exists, 0), positions % k.shape[1]), exists


def _factor(tensor, values, rows, default):
    return torch.tensor(default) if tensor is None else tensor.expand(*values.shape[:3], 1)[rows]


def _read(values, scale, zero, rows, dtype):
    difference = values[rows].float() - _factor(zero, values, rows, 0)
    return difference.to(dtype) * _factor(scale, values, rows, 1.0).to(dtype)


def _write(tensors, rows, tokens, computes):
    values, scale, zero = tensors
    if computes:
        results = quantize(tokens, values.dtype, block=(1, None), symmetric=zero is None)
        for tensor, result in zip(tensors, results, strict=True):
            if tensor is not None:
                assert tensor.shape[:3] == values.shape[:3]
                assert not layout_of(tensor).overlaps_itself()
                tensor[rows] = result
    elif values.itemsize == 1:
        factors = _factor(scale, values, rows, 1.0), _factor(zero, values, rows, 0)
        values[rows] = encode(tokens, values.dtype, *factors)
    else:
        values[rows] = tokens


def encode(tokens, dtype, scale, zero):
    """With a static scale."""
    scaled = tokens.float() * scale.reciprocal()
    if dtype == torch.int8:
        return (scaled.round() + zero).clamp(-128, 127).to(dtype)
    return scaled.clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype)
