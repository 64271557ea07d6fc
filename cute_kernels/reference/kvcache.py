"""What `flash_attention_kvcache` computes, one sequence at a time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import torch
from torch import Tensor
from torch.nn.functional import pad

from cute_kernels.reference.attention import (
    Causal,
    Precision,
    Rule,
    Sides,
    attend,
    of_sequence,
    seen_keys,
)
from cute_kernels.reference.pointwise import MaskMod, ScoreMod
from cute_kernels.reference.quantize import BLOCK, LARGEST, dequantized, quantize
from cute_kernels.reference.quantized_attention import cached_rounding, rounds_on_cache
from cute_kernels.reference.rotary import rotate

Rows = tuple[Tensor, Tensor]  # each token's page, and its slot there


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
    attn_mask: Any = None,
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
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Precision | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v` after the cached tokens, then runs `flash_attention` on each sequence."""
    spans = _spans(q, cu_seqlens_q)
    batch, heads, (pages, page_size) = len(spans), q.shape[-2], k_cache.shape[:2]
    sides: Sequence[Any] = _Side(k_cache, k_scale, k_zero), _Side(v_cache, v_scale, v_zero)
    if k_cache.dtype == torch.uint8:
        sides = (_Records(k_cache, q.dtype),)
    elif k_scale is not None and k_scale.shape[-1:] > (1,):
        sides = (_Blocks(k_cache, k_scale, q.dtype),)
    capacity, wide = capacity_of(k_cache, page_table), torch.promote_types(q.dtype, torch.float32)
    table = torch.arange(batch, device=q.device)[:, None] if page_table is None else page_table
    starts = torch.as_tensor(cache_seqlens).long().clamp(0, capacity).expand(batch).tolist()
    added = [0 if k is None else len(k[span]) for span in spans]
    ends = [min(start + count, capacity) for start, count in zip(starts, added, strict=True)]

    def locate(i: int, start: int) -> tuple[Rows, Tensor]:
        """The rows of those tokens whose page exists, and their distances from `start`."""
        positions = torch.arange(start, ends[i], device=q.device)
        page = table[i].long()[positions // page_size]
        (found,) = ((page >= 0) & (page < pages)).nonzero(as_tuple=True)
        return (page[found], positions[found] % page_size), found

    def rotated(x: Tensor, first: int) -> Tensor:
        if rotary_cos is None or rotary_sin is None:
            return x
        positions = first + torch.arange(len(x), device=q.device)
        return rotate(x, rotary_cos, rotary_sin, positions, bool(rotary_interleaved))

    if k is not None:
        v = k[..., : v_cache.shape[3]] if v is None else v
        for i, (span, start) in enumerate(zip(spans, starts, strict=True)):
            rows, found = locate(i, start)
            for side in sides[1:]:
                side.write(rows, v[span][found])
            sides[0].write(rows, rotated(k[span], start)[found])  # which may overwrite the values

    result = q.new_zeros((*q.shape[:-1], v_cache.shape[3]))
    lse = q.new_full((*q.shape[:-3], heads, q.shape[-3]), -torch.inf, dtype=wide)
    whole = Rule(causal, scale, window, attn_mask=attn_mask, bias=bias, alibi_slopes=alibi_slopes)
    whole = replace(whole, softcap=softcap, sinks=sinks, score_mod=score_mod, mask_mod=mask_mod)
    if rounds_on_cache(precision, k_cache, v_cache, indices):
        whole = replace(whole, rounding=cached_rounding(k_cache, v_scale))
    for i, (span, end) in enumerate(zip(spans, ends, strict=True)):
        (rows, found), q_len = locate(i, 0), len(q[span])
        dims = q.shape[-1], v_cache.shape[3]
        keys, values = (q.new_zeros((1, end, k_cache.shape[2], dim), dtype=wide) for dim in dims)
        read = [side.read(rows, wide) for side in sides]
        keys[0, found], values[0, found] = read[0], read[-1][..., : dims[1]]
        rule = of_sequence(replace(whole, first_query=end - q_len), i, q_len, end)
        built_in = Rule(causal, window=window)
        if tree_mask is not None:
            built_in = _under_tree(built_in, tree_mask.expand(*q.shape[:-2], -1)[span], end)
        queries = rotated(q[span], end - q_len)[None]
        if indices is None:
            own, own_lse = attend(queries, keys, values, _within(rule, built_in, q_len, keys), i)
        else:
            own, own_lse = _sparse(queries, keys, values, indices[span].long(), rule)
        result[span], lse.mT[span] = own[0], own_lse[0].mT
    result = result if out is None else out.copy_(result)
    return (result, lse) if return_lse else result


def _spans(q: Tensor, offsets: Tensor | None) -> Sequence[int | slice]:
    """What picks each sequence's tokens."""
    if offsets is None:
        return range(len(q))
    return [slice(*x) for x in pairwise(offsets.clamp(0, len(q)).cummax(0).values.tolist())]


def _sparse(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """On a batch of one. Each query becomes a sequence with the keys that it names."""
    valid = (indices >= 0) & (indices < k.shape[1])
    k, v = (pad(x[0], (0, 0, 0, 0, 0, 1))[indices.where(valid, -1)] for x in (k, v))
    out, lse = attend(q.transpose(0, 1), k, v, replace(rule, causal=False, kv_valid=valid))
    return out.transpose(0, 1), lse.transpose(0, 2)


def _under_tree(rule: Rule, tree: Tensor, k_len: int) -> Rule:
    """`tree` has a row for each query."""
    q_len, columns = tree.shape
    if q_len > columns:
        return replace(rule, causal=True)
    earlier = tree.new_ones((q_len, k_len), dtype=torch.bool)
    mask = torch.cat([earlier, tree[:, :q_len].bool()], 1)[:, q_len:]
    return replace(rule, causal=False, attn_mask=mask)


def _within(rule: Rule, built_in: Rule, q_len: int, keys: Tensor) -> Rule:
    """Under the `built_in` masks too. The keys that those hide from all queries may be NaN."""
    masks = [x.attn_mask for x in (rule, built_in) if x.attn_mask is not None]
    seen = seen_keys(q_len, keys.shape[1], built_in, keys.device)
    mask = masks[0] & masks[-1] if masks else None
    return replace(rule, causal=built_in.causal, attn_mask=mask, kv_valid=seen)


def capacity_of(values: Tensor, page_table: Tensor | None) -> int:
    return values.shape[1] * (1 if page_table is None else page_table.shape[1])


def is_per_token(factor: Tensor | None, values: Tensor) -> bool:
    """Whether a scale or zero point has an element of its own for each row of the cache."""
    if factor is None or factor.ndim != 4 or factor.shape[:3] != values.shape[:3]:
        return False
    return all(factor.shape[dim] <= 1 or factor.stride(dim) != 0 for dim in range(3))


class _Side(NamedTuple):
    """The keys or the values."""

    values: Tensor
    scale: Tensor | None
    zero: Tensor | None

    def factors(self, rows: Rows) -> tuple[Tensor | int, Tensor | int]:
        shape = *self.values.shape[:3], 1
        scale = 1 if self.scale is None else self.scale.expand(shape)[rows]
        return scale, 0 if self.zero is None else self.zero.expand(shape)[rows]

    def read(self, rows: Rows, dtype: torch.dtype) -> Tensor:
        scale, zero = self.factors(rows)
        return (self.values[rows].to(dtype) - zero) * scale

    def write(self, rows: Rows, new: Tensor) -> None:
        dtype = self.values.dtype
        if is_per_token(self.scale, self.values):
            results = quantize(new, dtype, block=(1, None), symmetric=self.zero is None)
            for tensor, result in zip(self, results, strict=True):
                if tensor is not None and result is not None:
                    tensor[rows] = result
            return
        if dtype in LARGEST:
            scale, zero = self.factors(rows)
            new = new.float() * (1 / scale)
            if dtype == torch.int8:
                new = (new.round().nan_to_num(0.0) + zero).clamp(-128, 127)
            else:
                new = new.clamp(-LARGEST[dtype], LARGEST[dtype]).masked_fill(new.isnan(), torch.nan)
        self.values[rows] = new.to(dtype)


class _Blocks(NamedTuple):
    """Latent keys with a scale for each 128 channels."""

    values: Tensor
    scale: Tensor
    dtype: torch.dtype  # a scale and its products are rounded to it

    def read(self, rows: Rows, dtype: torch.dtype) -> Tensor:
        mantissa, exponent = self.scale.expand(*self.values.shape[:3], -1)[rows].frexp()
        scale = mantissa.to(self.dtype).float().ldexp(exponent)
        return dequantized(self.values[rows], scale, None).to(self.dtype).to(dtype)

    def write(self, rows: Rows, new: Tensor) -> None:
        parts = zip(self.values.split(BLOCK, -1), self.scale.split(1, -1), strict=True)
        for (values, scale), tokens in zip(parts, new.split(BLOCK, -1), strict=True):
            _Side(values, scale, None).write(rows, tokens)


class _Records(NamedTuple):
    """Each token's bytes are 512 of e4m3, their four scales, and 64 elements of 16 bits."""

    values: Tensor
    dtype: torch.dtype

    @property
    def kinds(self) -> tuple[torch.dtype, ...]:
        tail = self.dtype if self.dtype.itemsize == 2 else torch.bfloat16
        return torch.float8_e4m3fn, torch.float32, tail

    def read(self, rows: Rows, dtype: torch.dtype) -> Tensor:
        fields = zip(self.values[rows][None].split([512, 16, 128], -1), self.kinds, strict=True)
        codes, scale, tail = (x.contiguous().view(kind) for x, kind in fields)
        whole: Any = 0, slice(None)
        return torch.cat([_Blocks(codes, scale, self.dtype).read(whole, dtype), tail[0]], -1)

    def write(self, rows: Rows, new: Tensor) -> None:
        codes, scale, _ = quantize(new[..., :512], self.kinds[0], block=(1, BLOCK))
        fields = codes, scale, new[..., 512:].to(self.kinds[2])
        self.values[rows] = torch.cat(
            [x[..., None].view(torch.uint8).flatten(-2) for x in fields], -1
        )
