"""Rotary embedding from tables, as FlashAttention-2 applies it to the tokens that it appends."""

import torch
from torch import Tensor

from cute_kernels.runtime.checks import check_tensors


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Turns the first `2 * cos.shape[1]` elements of each head of (batch, seq, heads, dim).

    `positions` broadcasts to (batch, seq), and is clamped to the tables' rows. A pair is two
    neighbours if `interleaved`, and otherwise has one element in each half.
    """
    _check_tables(x, cos, sin)
    rows, pairs = positions.clamp(0, cos.shape[0] - 1), cos.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[rows].to(wide).unsqueeze(2) for table in (cos, sin))
    axis, shape = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    first, second = x[..., : 2 * pairs].unflatten(3, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    turned = turned.flatten(3).to(x.dtype)
    return turned if 2 * pairs == x.shape[3] else torch.cat([turned, x[..., 2 * pairs :]], 3)


def _check_tables(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_tensors(rotary_cos=cos, rotary_sin=sin)
    if cos.ndim != 2 or sin.shape != cos.shape or not cos.shape[0] or 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}; both must "
            f"be (positions, pairs), with at most {x.shape[3] // 2} pairs"
        )
