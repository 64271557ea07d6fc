"""From a padded batch to packed tokens and back, with static shapes."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The valid tokens followed by zeros, each sequence's start, and each row's origin or -1."""
    cu_seqlens, indices = number_tokens(valid)
    return gather_rows(x, indices), cu_seqlens, indices


def unpack(packed: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Row `i` goes to the place `indices[i]` of the flattened batch, if there is such a place."""
    tokens, rows = batch * seqlen, torch.arange(len(indices), device=indices.device)
    origins = rows.new_full((tokens + 1,), -1).index_put((_or_spare(indices, tokens),), rows)
    return gather_rows(packed[None], origins[:tokens]).unflatten(0, (batch, seqlen))


def number_tokens(valid: Tensor) -> tuple[Tensor, Tensor]:
    valid = valid.bool()
    kept, order = valid.flatten().sort(descending=True, stable=True)
    return pad(valid.sum(1).cumsum(0), (1, 0)).int(), order.where(kept, -1)


def gather_rows(padded: Tensor, indices: Tensor) -> Tensor:
    rows = padded.flatten(0, 1)
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[_or_spare(indices, len(rows))]


def _or_spare(indices: Tensor, count: int) -> Tensor:
    """Indices outside `count` rows point to one more row."""
    return indices.where((indices >= 0) & (indices < count), count)
