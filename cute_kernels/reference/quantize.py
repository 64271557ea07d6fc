"""What `quantize` computes. Each step is one fp32 operation, which the kernels repeat exactly."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 128
SMALLEST_SCALE = 2.0**-126  # the least normal fp32, so that its reciprocal is finite
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}


def quantize(
    x: Tensor, dtype: torch.dtype, *, block: Sequence[int | None], symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`values`, `scale` and `zero`, such that `x` is about `scale * (values - zero)`."""
    if x.ndim == 1:
        values, scale, zero = quantize(x[None], dtype, block=block, symmetric=symmetric)
        return values[0], scale[0], None if zero is None else zero[0]
    x = x.detach().float()
    above, below = (_block_maxima(side.clamp(min=0), block) for side in (x, -x))
    if symmetric:
        scale = torch.maximum(above, below) * (1 / LARGEST[dtype])
    else:
        scale = above * (1 / 255) + below * (1 / 255)
    scale = scale.clamp(min=SMALLEST_SCALE)
    inverse = scale.reciprocal()
    scaled = x * _spread(inverse, x.shape)
    if dtype != torch.int8:
        return scaled.masked_fill(scaled.isnan(), torch.nan).to(dtype), scale, None
    if symmetric:
        return _nearest(scaled).to(dtype), scale, None
    zero = _nearest(below * inverse) - 128
    values = (_nearest(scaled) + _spread(zero, x.shape)).clamp(-128, 127)
    return values.to(dtype), scale, zero.to(dtype)


def dequantized(values: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    """`scale * (values - zero)` in fp32."""
    result = values.float()
    if zero is not None:
        result = result - _spread(zero, values.shape)
    return result if scale is None else result * _spread(scale, values.shape)


def _nearest(x: Tensor) -> Tensor:
    return x.round().nan_to_num(0.0)


def _block_maxima(x: Tensor, block: Sequence[int | None]) -> Tensor:
    """Of values that are not negative."""
    for extent in reversed(block):
        size = x.shape[-1]
        count = 1 if extent is None else -(-size // extent)
        length = extent or max(size, 1)
        x = pad(x, (0, count * length - size)).unflatten(-1, (count, length)).amax(-1).mT
    return x


def _spread(factor: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeats the values of blocks, so that `factor` broadcasts to `shape`."""
    for dim in range(-factor.ndim, 0):
        if factor.shape[dim] not in (1, shape[dim]):
            factor = factor.repeat_interleave(BLOCK, dim).narrow(dim, 0, shape[dim])
    return factor
