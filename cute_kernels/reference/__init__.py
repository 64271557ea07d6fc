"""The plain PyTorch definition of every function.

These take any floating dtype on any device, compute in at least fp32, and are differentiable.
"""

from cute_kernels.reference.attention import (
    flash_attention,
    flash_attention_varlen,
    merge_attention,
    scaled_dot_product_attention,
)
from cute_kernels.reference.gemm import linear, matmul
from cute_kernels.reference.packing import pack, unpack

__all__ = [
    "flash_attention",
    "flash_attention_varlen",
    "linear",
    "matmul",
    "merge_attention",
    "pack",
    "scaled_dot_product_attention",
    "unpack",
]
