"""What `matmul` computes."""

import torch
from torch import Tensor


def matmul(
    a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`a @ b`, summed in at least fp32 and rounded once."""
    wide = torch.promote_types(a.dtype, torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        product = a.to(wide) @ b.to(wide)
    return product.to(out_dtype or a.dtype) if out is None else out.copy_(product)
