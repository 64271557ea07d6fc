"""FlashAttention's other ways to address a cache, as the one of `flash_attention_kvcache`."""

from typing import NamedTuple

import torch
from torch import Tensor

from cute_kernels.integrations.conventions import refuse


class Paged(NamedTuple):
    """Views of the caller's caches."""

    k_cache: Tensor
    v_cache: Tensor
    lengths: Tensor | int
    page_table: Tensor | None


def addressed(cache: Paged, batch: int, rows: Tensor | None, leftpad: Tensor | None) -> Paged:
    """`rows` is FlashAttention's `cache_batch_idx`, and `leftpad` its `cache_leftpad`."""
    k_cache, v_cache, lengths, table = cache
    if table is not None:
        refuse("put it in page_table", cache_leftpad=leftpad)
        if rows is not None:
            table = table[rows.clamp(0, table.shape[0] - 1)]
    elif leftpad is not None:
        table, lengths = _token_table(k_cache, rows, leftpad), lengths - leftpad
        k_cache, v_cache = _token_pages("k_cache", k_cache), _token_pages("v_cache", v_cache)
    elif rows is not None:
        table = rows[:, None]  # each row of the cache is one page
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    return Paged(k_cache, v_cache, lengths, table)


def _token_table(cache: Tensor, rows: Tensor | None, leftpad: Tensor) -> Tensor:
    """Each sequence's tokens, from the end of its padding to that of its row."""
    capacity = cache.shape[1]
    rows = torch.arange(leftpad.shape[0], device=cache.device) if rows is None else rows
    places = leftpad[:, None] + torch.arange(capacity, device=cache.device)
    return (rows[:, None] * capacity + places).where(places < capacity, -1).int()


def _token_pages(name: str, cache: Tensor) -> Tensor:
    """A view in which each token is a page."""
    if min(cache.shape[:2]) > 1 and cache.stride(0) != cache.shape[1] * cache.stride(1):
        raise ValueError(
            f"{name} has shape {tuple(cache.shape)} and strides {cache.stride()}; with "
            "cache_leftpad, each row's first token must follow the last of the row before"
        )
    return cache.flatten(0, 1).unsqueeze(1)
