"""What `pack_int4` computes, and the float weight that its result stands for."""

import torch
from torch import Tensor
from torch.nn.functional import pad

ZERO_BITS = 15  # of a packed fp32 scale, which hold the zero point


def quantize(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 codes, and each group's fp32 scale and uint8 zero point. Its range includes 0."""
    k = weight.shape[1]
    length = min(group_size, k)
    groups = pad(weight.float(), (0, -k % length)).unflatten(1, (-1, length))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scale = _rounded_up(((high.double() - low.double()) / 15).float(), weight.dtype)
    zero = _nearest(-low / scale).clamp(0, 15)
    codes = (_nearest(groups / scale[..., None]) + zero[..., None]).clamp(0, 15)
    return codes.flatten(1)[:, :k].byte(), scale, zero.byte()


def dequantize(
    codes: Tensor, scale: Tensor, zero: Tensor, group_size: int, dtype: torch.dtype
) -> Tensor:
    """`(codes - zero) * scale`. The scale is rounded to `dtype`, and so is the product."""
    scale, zero = (spread(x.to(dtype), group_size, codes.shape[1]) for x in (scale, zero))
    return (codes.to(dtype) - zero) * scale


def spread(factor: Tensor, times: int, columns: int) -> Tensor:
    """Each column so many `times`, up to `columns` in all."""
    return factor.repeat_interleave(min(times, columns), dim=1)[:, :columns]


def _nearest(x: Tensor) -> Tensor:
    return x.round().nan_to_num(0.0)  # a group of zeros has the scale 0


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """To what both the packed word and `dtype` hold, so that 15 steps still span the range."""
    if dtype == torch.float32:
        bits, unit = scale.view(torch.int32) & ~ZERO_BITS, ZERO_BITS + 1
    else:
        bits, unit = scale.to(dtype).view(torch.int16), 1
    return torch.where(bits.view(dtype) < scale, bits + unit, bits).view(dtype).float()
