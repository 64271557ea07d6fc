"""What the cache kernels rely on, and what they compute, rounding where they do."""

import math
from typing import NamedTuple

import torch

from cute_kernels.attention.kernels.decode.config import SUPPORTS, Cache
from cute_kernels.attention.kernels.params import COMMON, Options, Window
from cute_kernels.gemm.blocks.sizes import typical
from cute_kernels.reference.quantize import LARGEST, quantize
from cute_kernels.runtime.plans import dtype_name
from cute_kernels.runtime.staging import layout_of
from tests.support import mock_attention


class Decode(NamedTuple):
    """The arguments of `decode.prepare_kernels`, whose kernels count as one launch."""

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
    return [(x.shape[0], typical(x.shape[1]), *x.shape[2:]) for x in tensors]


def describe(q, k, v, cache, options):
    assert type(cache) is Cache and type(options) is Options
    return Decode(kinds((q, k, v)), options.window, kinds(cache), kinds(options[len(COMMON) :]))


def decode(config, q, k, v, out, lse, scale, options, cache, added):
    options = options or Options()
    assert describe(q, k, v, cache, options)._replace(window=config.window) == config
    assert set(options.names) <= SUPPORTS
    mock_attention.check_options(q, k, config.window, options)
    assert type(scale) is float and math.isfinite(scale)
    assert type(added) is int and 0 <= added <= _capacity(k, cache)
    _check_cache(q, k, v, cache)
    assert q.shape[2] % k.shape[2] == 0 and q.shape[3] == k.shape[3]
    for tensor in q, k, v:
        assert tensor.numel() and tensor.shape[3] * tensor.itemsize % 16 == 0
        assert _has_aligned_rows(tensor) and not tensor.is_neg()
    batch, q_len, heads, _ = q.shape
    assert out.dtype == q.dtype and out.shape[:3] == q.shape[:3] and 0 < out.shape[3] <= v.shape[3]
    assert lse.dtype == torch.float32 and lse.shape in ((0, 0, 0), (batch, heads, q_len))

    for i in range(batch):
        count = min(_length(k, cache, i) + added, _capacity(k, cache))
        wide, sums = (
            q.new_zeros(1, q_len, heads, v.shape[3]),
            torch.full((1, heads, q_len), -math.inf),
        )
        if count:
            positions, (left, right, bottom_right) = torch.arange(count), config.window
            rows, exists = _locate(k, cache, i, positions)
            distance = positions - bottom_right * (count - q_len)  # from the first query's diagonal
            exists &= (distance >= -left) & (distance < q_len + right)
            keys = _read(k, cache.k_scale, cache.k_zero, rows, torch.float32)
            values = _read(v, cache.v_scale, cache.v_zero, rows, q.dtype)
            keys, values = (x.where(exists[:, None, None], 0)[None] for x in (keys, values))
            batched = {name: getattr(options, name) for name in ("alibi_slopes", "kv_valid")}
            own = options._replace(
                **{n: x[[i % len(x)]] for n, x in batched.items() if x is not None}
            )
            mock_attention.forward(q[[i]], keys, values, wide, sums, scale, config.window, own)
        out[i] = wide[0, ..., : out.shape[3]]
        if lse.numel():
            lse[i] = sums[0]


def append(config, k, v, caches, fields, group_threads):
    new = k, v
    assert type(caches) is type(fields) is tuple and type(group_threads) is int
    cache, dtype = Cache(**dict(zip(config.cache, fields, strict=True))), config.cache_dtype
    assert cache.names == config.cache and cache.lengths is not None
    assert set(config.written) <= set(config.cache[1:]) - {"page_table"}
    assert not config.fp8_instructions or dtype.startswith("float8")
    assert group_threads in (1, 2, 4, 8, 16, 32) and all(
        x.shape[3] <= 8 * group_threads for x in new
    )
    for x, raw in zip(new, caches, strict=True):
        assert dtype_name(x.dtype) == config.dtype and not x.is_neg() and not raw.is_neg()
        assert raw.dtype == (torch.uint8 if config.quantizes else x.dtype)
        assert x.shape == (*new[0].shape[:2], *raw.shape[2:]) and 0 not in x.shape[:3]
        assert 0 not in raw.shape[:3] and not layout_of(raw).overlaps_itself()
        if config.vectors:
            assert x.shape[3] % 8 == 0 and _has_aligned_rows(x) and _has_aligned_rows(raw)
    caches = [raw.view(getattr(torch, dtype)) for raw in caches]
    _check_cache(new[0], *caches, cache)

    for i in range(len(new[0])):
        positions = _length(caches[0], cache, i) + torch.arange(new[0].shape[1])
        positions = positions[positions < _capacity(caches[0], cache)]
        (page, slot), exists = _locate(caches[0], cache, i, positions)
        for side, x, values in zip("kv", new, caches, strict=True):
            scale, zero = getattr(cache, f"{side}_scale"), getattr(cache, f"{side}_zero")
            assert zero is None or len({f"{side}_scale", f"{side}_zero"} - set(config.written)) != 1
            tensors, tokens = (values, scale, zero), x[i, : len(positions)][exists]
            _write(tensors, (page[exists], slot[exists]), tokens, f"{side}_scale" in config.written)


def _has_aligned_rows(tensor):
    return tensor.data_ptr() % 16 == 0 and layout_of(tensor).has_aligned_rows(tensor.itemsize)


def _check_cache(q, k, v, cache):
    assert q.dtype in (torch.float16, torch.bfloat16) and k.dtype == v.dtype in (q.dtype, *LARGEST)
    assert q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    assert max(k.shape[3], v.shape[3]) <= 256 and _capacity(k, cache) <= 2**29
    assert all(x is None or (x.numel() and not x.is_neg()) for x in cache)
    lengths, table = cache[:2]
    assert lengths is None or (lengths.dtype == torch.int32 and lengths.shape == (len(q),))
    assert len(k if table is None else table) == len(q)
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


def _length(k, cache, i):
    capacity = _capacity(k, cache)
    return capacity if cache.lengths is None else min(max(int(cache.lengths[i]), 0), capacity)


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
