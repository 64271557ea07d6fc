"""One layer's calls on vLLM's tensors. Nothing here reads a tensor on the host.

vLLM shows a cache as (pages, kv_heads, page_size, columns), in any order in memory. The columns
are a key and then its value. A latent cache has no dimension of heads, and holds only keys.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cute_kernels as ck

RECORDS = "fp8_ds_mla"
# By vLLM's name for a cache, the type as which its bytes are read, if that is not its own.
CACHE_TYPES = {
    "auto": None,
    "float16": None,
    "bfloat16": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    RECORDS: torch.uint8,
}

# Never evicted: a captured CUDA graph refers to them.
_ALL_PAGES: dict[tuple[int, torch.device], Tensor] = {}


class Step(NamedTuple):
    """A batch. Requests that only pad it have no tokens."""

    offsets: Tensor  # (requests + 1,), among the tokens
    lengths: Tensor  # (requests,), with this step's tokens
    page_table: Tensor
    causal: bool = True


class Cache(NamedTuple):
    """As vLLM holds it. A scale has one element, or one for each KV head."""

    pages: Tensor
    k_scale: Tensor
    v_scale: Tensor


@dataclass(frozen=True)
class Layer:
    """With a `rank`, the cache is latent, and the values are so many of the keys' first columns."""

    dim: int
    scale: float
    cache_type: str = "auto"
    rank: int | None = None
    window: int | None = None  # counts the query's own token
    softcap: float | None = None
    batch_invariant: bool = False

    def store(self, k: Tensor, v: Tensor, cache: Cache, slots: Tensor) -> None:
        """Writes token `i` to slot `slots[i]`, unless that is -1. There may be fewer slots.

        For a latent cache, `k` and `v` are the two parts of a key.
        """
        count = len(slots)
        if not (count and cache.pages.numel()):
            return
        k_cache, v_cache, scales = self._sides(cache)
        new: tuple[Any, Any] = k[:count, None], v[:count, None]
        if self.cache_type == RECORDS or self.rank == self.dim:
            new = torch.cat(new, -1), None
        elif self.rank is not None:
            k_cache, v_cache = v_cache, k_cache[..., self.rank :]
        # Each token is appended to a sequence of its own, which has all pages and ends at its slot.
        table = _all_pages(len(k_cache), slots.device).expand(count, -1)
        if slots.dtype == torch.int64:  # their low halves, without a kernel to convert them
            slots = slots.contiguous().view(torch.int32)[::2]
        no_queries = new[0][:, :0]
        ck.flash_attention_kvcache(
            no_queries, k_cache, v_cache, slots, k=new[0], v=new[1], page_table=table, **scales
        )

    def attend(
        self,
        q: Tensor,
        cache: Cache,
        step: Step,
        out: Tensor | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> Tensor:
        """`q` is (tokens, heads, dim). The tokens that only pad it give 0."""
        k_cache, v_cache, scales = self._sides(cache)
        reach = None if self.window is None else self.window - 1
        return ck.flash_attention_kvcache(
            q,
            k_cache,
            v_cache,
            step.lengths,
            page_table=step.page_table,
            cu_seqlens_q=step.offsets,
            causal=step.causal,
            scale=self.scale,
            window=None if reach is None else (reach, 0 if step.causal else reach),
            softcap=self.softcap,
            sinks=sinks,
            alibi_slopes=alibi_slopes,
            out=out,
            batch_invariant=self.batch_invariant,
            **scales,
        )

    def _sides(self, cache: Cache) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Views of the keys and of the values, and their scales."""
        dtype = CACHE_TYPES[self.cache_type]
        pages = cache.pages if dtype is None else cache.pages.view(dtype)
        if self.rank is None:
            pages = pages.transpose(1, 2)
            keys, values = pages[..., : self.dim], pages[..., self.dim :]
        else:
            keys = pages.unsqueeze(2)
            values = keys[..., : self.rank]
        if dtype is None or self.cache_type == RECORDS:
            return keys, values, {}
        k_scale = cache.k_scale.view(1, 1, -1, 1)
        v_scale = cache.v_scale.view(1, 1, -1, 1) if self.rank is None else k_scale
        return keys, values, {"k_scale": k_scale, "v_scale": v_scale}


def _all_pages(count: int, device: torch.device) -> Tensor:
    """A row of a page table. It lacks page 0, which vLLM gives to no request.

    A slot of -1 is clamped into that page, and so dropped.
    """
    if (found := _ALL_PAGES.get((count, device))) is not None:
        return found
    pages = torch.arange(count, dtype=torch.int32, device=device)
    pages[:1].fill_(-1)
    # What a capture makes has no values until its graph is replayed.
    if not (pages.is_cuda and torch.cuda.is_current_stream_capturing()):
        _ALL_PAGES[count, device] = pages
    return pages
