"""Packing a tensor mask, once for all the calls that share it. `config` describes the format."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from cute_kernels.attention.block_mask import ops, plan
from cute_kernels.attention.kernels.config import CELL, GROUP
from cute_kernels.reference import block_mask as reference
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import SUBCLASS_RULES, exports_onnx, is_observed, subclass_rule


@dataclass(frozen=True, eq=False)
class BlockMask:
    """What `prepare_mask` makes of a mask. It keeps no reference to that tensor."""

    shape: tuple[int, ...]  # the mask's, as (batch, heads, queries, keys)
    bits: Tensor
    cells: Tensor


torch.export.register_dataclass(BlockMask, serialized_type_name="cute_kernels.BlockMask")


def prepare_mask(attn_mask: Tensor | BlockMask) -> BlockMask:
    """Packs a mask ahead of attention, which takes the result as its `attn_mask`.

    Args:
        attn_mask: bool or 0/1 integers, true where a query sees a key, at any strides. It
            broadcasts to (batch, heads, queries, keys), and is not expanded to do so.
    """
    if isinstance(attn_mask, BlockMask):
        return attn_mask
    _validate(attn_mask)
    if SUBCLASS_RULES and (rule := subclass_rule("prepare_mask", attn_mask)):
        return rule(attn_mask)
    mask = attn_mask if attn_mask.ndim == 4 else attn_mask[(None,) * (4 - attn_mask.ndim)]
    if exports_onnx():  # there the reference attends, and it takes the tensor
        return cast(BlockMask, mask)
    shape = tuple(mask.shape)
    for dim, stride in enumerate(mask.stride()):
        if stride == 0 and shape[dim] > 1:
            mask = mask.narrow(dim, 0, 1)
    return BlockMask(shape, *(ops.pack_mask if is_observed((mask,)) else plan.pack)(mask))


def transposed_bits(bits: Tensor, cells: Tensor, rows: int, cols: int) -> Tensor:
    """The bits of the transposed mask. `rows` and `cols` may be sizes that it broadcasts to."""
    if bits.shape[2] not in (1, rows):
        raise ValueError(f"bits has {bits.shape[2]} rows; it must have 1 or {rows}")
    own_cols = 1 if cols > CELL * cells.shape[3] else cols
    transpose = ops.transpose_mask if is_observed((bits, cells)) else plan.transpose
    return transpose(bits, cells, own_cols)


def unpack_bits(bits: Tensor, cols: int) -> Tensor:
    """The bool mask, as (batch, heads, rows, cols). `cols` may be a size that it broadcasts to."""
    if cols > GROUP * bits.shape[3]:
        return reference.unpack_bits(bits, 1).expand(-1, -1, -1, cols)
    return reference.unpack_bits(bits, cols)


def _validate(mask: Tensor) -> None:
    check_tensors(attn_mask=mask)
    if mask.dtype.is_floating_point or mask.dtype.is_complex:
        raise TypeError(
            f"attn_mask is {mask.dtype}; it must be bool or integers of 0 and 1. "
            "Pass a mask that is added to the scores as bias"
        )
    if mask.ndim > 4:
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; "
            "it must broadcast to (batch, heads, queries, keys)"
        )
    if not (mask.is_cuda or mask.is_cpu or mask.is_meta):
        raise ValueError(f"attn_mask is on {mask.device}; use a CUDA or CPU tensor")
