"""The public `quantize`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.quantize import ops, plan
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import is_observed, refuse_gradients

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def quantize(
    x: Tensor, dtype: torch.dtype, *, block: Sequence[int | None], symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """8-bit values and their scales, such that `x` is about `scale * (values - zero)`.

    Args:
        x: fp16, bf16 or fp32, at any strides. A vector counts as one row.
        dtype: `torch.int8`, `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        block: the rows and the columns that share a scale, each 1, 128 or None for all of them:
            `(1, None)` is per token, and `(None, None)` per matrix.
        symmetric: if False, which is for int8, a block's range is fitted with a zero point.

    Returns:
        values: shaped like `x`, with its dimensions in the same order in memory.
        scale: fp32, of x's rank, with an element for each block. It is not finite where the block
            holds a NaN or an infinity.
        zero: int8 and shaped like `scale`, or None if `symmetric`.
    """
    check_tensors(x=x)
    _check_input(x)
    _check_dtype(dtype, symmetric)
    rows, columns = _check_block(block)
    refuse_gradients("quantize", x=x)
    if is_observed((x,)):
        values, scale, *zero = ops.quantize(x, dtype, rows, columns, symmetric)
    else:
        values, scale, *zero = plan.run(x, dtype, (rows, columns), symmetric)
    return values, scale, zero[0] if zero else None


def _check_input(x: Tensor) -> None:
    if x.dtype not in _FLOATS:
        raise TypeError(f"x is {x.dtype}; it must be one of {_FLOATS}")
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"x is on {x.device}; use a CUDA or CPU tensor")
    if x.ndim == 0:
        raise ValueError("x has shape (); it needs at least one dimension")


def _check_dtype(dtype: torch.dtype, symmetric: bool) -> None:
    if dtype not in _DTYPES:
        raise TypeError(f"dtype is {dtype!r}; it must be one of {_DTYPES}")
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric is {symmetric!r}; it must be True or False")
    if not symmetric and dtype != torch.int8:
        raise ValueError(
            f"symmetric is False but dtype is {dtype}; only torch.int8 has zero points"
        )


def _check_block(block: Sequence[int | None]) -> list[int | None]:
    is_pair = isinstance(block, (tuple, list)) and len(block) == 2
    if not is_pair or block[0] not in (1, BLOCK, None) or block[1] not in (1, BLOCK, None):
        raise ValueError(
            f"block is {block!r}; it must be (rows, columns), each 1, {BLOCK} or None for all"
        )
    return [None if extent is None else 1 if extent == 1 else BLOCK for extent in block]
