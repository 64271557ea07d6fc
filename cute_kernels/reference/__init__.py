"""The plain PyTorch definition of every function.

These take any floating dtype on any device, and compute in at least fp32. All that have a
derivative are differentiable.
"""

from cute_kernels.reference.attention import (
    flash_attention,
    flash_attention_varlen,
    flex_attention,
    merge_attention,
    scaled_dot_product_attention,
)
from cute_kernels.reference.experts import moe
from cute_kernels.reference.gemm import linear, matmul
from cute_kernels.reference.grouped import grouped_matmul
from cute_kernels.reference.head import linear_cross_entropy
from cute_kernels.reference.kvcache import flash_attention_kvcache
from cute_kernels.reference.packing import pack, unpack
from cute_kernels.reference.quantize import quantize
from cute_kernels.reference.scaled import scaled_matmul

__all__ = [
    "flash_attention",
    "flash_attention_kvcache",
    "flash_attention_varlen",
    "flex_attention",
    "grouped_matmul",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "merge_attention",
    "moe",
    "pack",
    "quantize",
    "scaled_dot_product_attention",
    "scaled_matmul",
    "unpack",
]
