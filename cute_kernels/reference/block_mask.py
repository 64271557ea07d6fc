"""The packed form of a bool mask of (batch, heads, rows, cols)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack_bits(mask: Tensor) -> Tensor:
    """Bit `2g + e` of word `[..., w, q]` is column `128w + 8g + 2q + e`."""
    cols = mask.shape[3]
    whole = mask.expand(-1, -1, -1, 128) if cols == 1 else pad(mask, (0, -cols % 128))
    by_word = whole.unflatten(3, (whole.shape[3] // 128, 16, 4, 2)).transpose(4, 5).flatten(5)
    return (by_word.int() << _positions(mask)).sum(5, dtype=torch.int32)


def unpack_bits(bits: Tensor, cols: int) -> Tensor:
    by_word = (bits.unsqueeze(5) >> _positions(bits) & 1).bool()
    return by_word.unflatten(5, (16, 2)).transpose(4, 5).flatten(3)[..., :cols]


def classify_cells(mask: Tensor) -> Tensor:
    """For each 64 x 64 cell, 1 if some of it is visible, plus 2 if some is hidden."""
    return _any_in_cell(mask) + 2 * _any_in_cell(~mask)


def _positions(beside: Tensor) -> Tensor:
    return torch.arange(32, dtype=torch.int32, device=beside.device)


def _any_in_cell(flags: Tensor) -> Tensor:
    whole = pad(flags, (0, -flags.shape[3] % 64, 0, -flags.shape[2] % 64))
    batch, heads, rows, cols = whole.shape
    return whole.reshape(batch, heads, rows // 64, 64, cols // 64, 64).any(5).any(3).byte()


def is_flex(mask: object) -> bool:
    """Whether it is FlexAttention's `BlockMask`, whose module is slow to import."""
    return not isinstance(mask, Tensor) and hasattr(mask, "kv_num_blocks")


def block_lists(counts: Tensor, indices: Tensor, full_counts: Any, full_indices: Any) -> list[Any]:
    """FlexAttention's partial and full lists: counts of (batch, heads, rows), and indices."""
    if full_counts is None or not full_indices.numel():
        full_counts, full_indices = torch.zeros_like(counts), indices
    pairs, lacking = [(counts, indices), (full_counts, full_indices)], (None,) * (3 - counts.ndim)
    return [tuple([(x[lacking] if lacking else x).int() for x in pair]) for pair in pairs]


def block_states(*arguments: Any) -> Tensor:
    """From those four and the columns of blocks: 1 if a block is partial, 2 if full, else 0."""
    lists, cols = block_lists(*arguments[:4]), arguments[4]
    states = lists[0][0].new_zeros((*lists[0][0].shape, cols + 1), dtype=torch.uint8)
    for state, (counts, indices) in enumerate(lists, 1):
        listed = torch.arange(indices.shape[3], device=counts.device) < counts[..., None]
        states.scatter_(
            3, indices.long().where(listed & (indices >= 0), cols).clamp(max=cols), state
        )
    return states[..., :cols]
