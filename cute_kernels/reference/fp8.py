"""What `precision="fp8"` rounds in `linear` and `moe`. Everything is e4m3.

In `linear`, `x` and the weight have a scale for each row. Their gradients' products sum along the
columns, where those scales vary. So the scales move into the incoming gradient, and the same codes
serve again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_kernels.reference.quantize import dequantized, quantize

BY_ROW = 1, None


def rounded(x: Tensor, block: Sequence[int | None] = BY_ROW) -> Tensor:
    """What its codes stand for, in at least fp32. The gradient passes through unchanged."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return dequantized(*quantize(x, torch.float8_e4m3fn, block=block)) + (wide - wide.detach())


def gradients(dy: Tensor, weight: Tensor, x_values: Tensor, x_scale: Tensor) -> list[Tensor]:
    """Of `linear`'s `x` and weight, which are matrices."""
    values, scale, _ = quantize(weight, torch.float8_e4m3fn, block=BY_ROW)
    pairs = (dy.float() * scale.T, values), (dy.float().T * x_scale.T, x_values)
    with torch.autocast(dy.device.type, enabled=False):
        return [rounded(left) @ right.float() for left, right in pairs]
