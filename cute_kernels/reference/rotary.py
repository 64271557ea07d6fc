"""Rotary embedding from tables of cosines and sines."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Turns the first `2 * cos.shape[1]` elements of each head of (..., tokens, heads, dim).

    `positions` broadcasts to (..., tokens), and is clamped to the tables' rows. A pair is two
    neighbours if `interleaved`, and otherwise has one element in each half.
    """
    rows, pairs = positions.clamp(0, cos.shape[0] - 1), cos.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[rows].to(wide).unsqueeze(-2) for table in (cos, sin))
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return x.slice_scatter(turned.flatten(-2).to(x.dtype), -1, 0, 2 * pairs)
