"""The op `int4_unpack`: the matrix that packed words stand for, with their padding."""

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.int4.format import STRIP
from cute_kernels.gemm.int4.weight import dequantize
from cute_kernels.gemm.kernels.config import UnpackKernel
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, shared


def _shape(words: Tensor) -> tuple[int, int]:
    return STRIP * words.shape[1], BLOCK * words.shape[0]


def _prepare(gpu: Gpu, out: Tensor, words: Tensor, group_size: int, dtype: torch.dtype) -> Launch:
    kernel = compiler.load(UnpackKernel(dtype_name(dtype), min(group_size, BLOCK)), gpu.target)
    return shared(lambda out, words, *_: kernel(words, out))


unpack = define_op(
    "int4_unpack",
    "(Tensor words, SymInt group_size, ScalarType dtype) -> Tensor",
    check=lambda words, _, dtype: [Result(_shape(words), dtype)],
    prepare=_prepare,
    reference=lambda words, *rest: dequantize(words, *_shape(words), *rest),
)
