"""GEMM and fused attention for PyTorch, written in CuTe DSL."""

from cute_kernels import nn, reference
from cute_kernels.attention.api import flash_attention, flash_attention_varlen
from cute_kernels.attention.block_mask.api import BlockMask, prepare_mask
from cute_kernels.attention.merge.api import merge_attention
from cute_kernels.attention.packing.api import pack, unpack
from cute_kernels.attention.sdpa import scaled_dot_product_attention
from cute_kernels.gemm.api import linear, matmul

__version__ = "0.1.0"
__all__ = [
    "BlockMask",
    "__version__",
    "flash_attention",
    "flash_attention_varlen",
    "linear",
    "matmul",
    "merge_attention",
    "nn",
    "pack",
    "prepare_mask",
    "reference",
    "scaled_dot_product_attention",
    "unpack",
]
