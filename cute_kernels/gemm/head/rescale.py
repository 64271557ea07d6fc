"""A matrix times factors that are on the device, in one pass with any change of dtype."""

import torch
from torch import Tensor

from cute_kernels.gemm.kernels.head.config import RescaleKernel
from cute_kernels.gemm.steps import kernel
from cute_kernels.runtime.plans import dtype_name, gpu_for
from cute_kernels.runtime.staging import has_aligned_rows


def rescaled(x: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    """By one fp32 factor, or one for each row. In place, a single factor of 1 costs no pass."""
    gpu, factors = gpu_for(x.device), factors.reshape(-1)
    is_whole = x.ndim == 2 and x.numel() > 0 and x.shape[1] % 8 == 0 and out.itemsize == 2
    if gpu is None or not (is_whole and has_aligned_rows(x) and has_aligned_rows(out)):
        return torch.mul(x, factors[:, None] if x.ndim == 2 else factors, out=out)
    config = RescaleKernel(dtype_name(x.dtype), dtype_name(out.dtype))
    kernel(gpu, config)(x, factors, out, 8 * gpu.sm_count)
    return out
