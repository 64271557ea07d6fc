"""GEMM and fused attention for PyTorch, written in CuTe DSL."""

from cute_kernels import moved, nn, reference
from cute_kernels.attention import max_logits as _max_logits  # noqa: F401  # registers its op
from cute_kernels.attention import turn as _turn  # noqa: F401  # likewise
from cute_kernels.attention.api import flash_attention, flash_attention_varlen
from cute_kernels.attention.block_mask.api import BlockMask, prepare_mask
from cute_kernels.attention.flex import flex_attention
from cute_kernels.attention.kvcache import flash_attention_kvcache
from cute_kernels.attention.merge import merge_attention
from cute_kernels.attention.packing import pack, unpack
from cute_kernels.attention.sdpa import scaled_dot_product_attention
from cute_kernels.gemm import gate as _gate  # noqa: F401  # likewise
from cute_kernels.gemm.grouped import grouped_matmul
from cute_kernels.gemm.head.api import linear_cross_entropy
from cute_kernels.gemm.int4.weight import Int4Weight, pack_int4
from cute_kernels.gemm.linear import linear
from cute_kernels.gemm.matmul import matmul
from cute_kernels.gemm.moe.api import moe
from cute_kernels.gemm.quantize import quantize
from cute_kernels.gemm.scaled import scaled_matmul
from cute_kernels.operators.api import compile
from cute_kernels.operators.attention import AttentionConfig
from cute_kernels.operators.gemm import GemmConfig
from cute_kernels.operators.precompile import precompile
from cute_kernels.runtime.invariance import batch_invariant

moved.register()

__version__ = "0.1.0"
__all__ = [
    "AttentionConfig",
    "BlockMask",
    "GemmConfig",
    "Int4Weight",
    "__version__",
    "batch_invariant",
    "compile",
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
    "nn",
    "pack",
    "pack_int4",
    "precompile",
    "prepare_mask",
    "quantize",
    "reference",
    "scaled_dot_product_attention",
    "scaled_matmul",
    "unpack",
]
