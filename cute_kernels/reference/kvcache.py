"""What `flash_attention_kvcache` computes, one sequence at a time."""

from dataclasses import replace
from typing import NamedTuple, SupportsFloat, SupportsIndex

import torch
from torch import Tensor

from cute_kernels.reference.attention import Causal, Rule, Sides, attend, seen_keys
from cute_kernels.reference.quantize import LARGEST, quantize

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
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v` after the cached tokens, then runs `flash_attention` on each sequence."""
    (batch, q_len, heads, _), (pages, page_size) = q.shape, k_cache.shape[:2]
    sides = _Side(k_cache, k_scale, k_zero), _Side(v_cache, v_scale, v_zero)
    capacity, wide = capacity_of(k_cache, page_table), torch.promote_types(q.dtype, torch.float32)
    table = torch.arange(batch, device=q.device)[:, None] if page_table is None else page_table
    starts = torch.as_tensor(cache_seqlens).long().clamp(0, capacity).expand(batch)
    ends = (starts + (0 if k is None else k.shape[1])).clamp(max=capacity).tolist()

    def locate(i: int, start: int) -> tuple[Rows, Tensor]:
        """The rows of those tokens whose page exists, and their distances from `start`."""
        positions = torch.arange(start, ends[i], device=q.device)
        page = table[i].long()[positions // page_size]
        (found,) = ((page >= 0) & (page < pages)).nonzero(as_tuple=True)
        return (page[found], positions[found] % page_size), found

    if k is not None and v is not None:
        for i, start in enumerate(starts.tolist()):
            rows, found = locate(i, start)
            for side, new in zip(sides, (k, v), strict=True):
                side.write(rows, new[i, found])

    out = q.new_empty((batch, q_len, heads, v_cache.shape[3]))
    lse = q.new_empty((batch, heads, q_len), dtype=wide)
    for i, end in enumerate(ends):
        rows, found = locate(i, 0)
        keys, values = (q.new_zeros((1, end, *x.values.shape[2:]), dtype=wide) for x in sides)
        keys[0, found], values[0, found] = (side.read(rows, wide) for side in sides)
        slopes = None if alibi_slopes is None else alibi_slopes.expand(batch, heads)[i]
        rule = Rule(causal, scale, window, alibi_slopes=slopes, softcap=softcap, sinks=sinks)
        rule = replace(rule, kv_valid=seen_keys(q_len, end, rule, q.device))  # others may be NaN
        out[i : i + 1], lse[i : i + 1] = attend(q[i : i + 1], keys, values, rule)
    return (out, lse) if return_lse else out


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
