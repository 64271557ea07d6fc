"""`quantize` for tracers, modes and tensor subclasses."""

import torch
from torch import Tensor

from cute_kernels.gemm.quantize import plan


@torch.library.custom_op("cute_kernels::quantize", mutates_args=())
def quantize(
    x: Tensor, dtype: torch.dtype, rows: int | None, columns: int | None, symmetric: bool
) -> list[Tensor]:
    return plan.run(x, dtype, (rows, columns), symmetric)


@quantize.register_fake
def _(
    x: Tensor, dtype: torch.dtype, rows: int | None, columns: int | None, symmetric: bool
) -> list[Tensor]:
    return plan.new_results(x, dtype, (rows, columns), symmetric)
