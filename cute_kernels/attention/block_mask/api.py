"""Packing a tensor mask, once for all the calls that share it. `block_sparse` has the format."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from cute_kernels.attention.block_mask.evaluate import evaluate_mask, packed_results
from cute_kernels.attention.block_mask.flex import FlexBlockMask, as_function, shape_of
from cute_kernels.attention.kernels.config import CELL, GROUP, PackKernel, TransposeKernel
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.pointwise.api import call
from cute_kernels.reference import block_mask as reference
from cute_kernels.reference.block_mask import is_flex
from cute_kernels.runtime import compiler
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import exports_onnx, is_plain, subclass_rule
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, outline, shared, signature
from cute_kernels.runtime.staging import has_aligned_rows

_FLAG_DTYPES = {1: torch.uint8, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class BlockMask:
    """What `prepare_mask` makes of a mask. It keeps no reference to that tensor."""

    shape: tuple[int, ...]  # the mask's, as (batch, heads, queries, keys)
    bits: Tensor
    cells: Tensor


torch.export.register_dataclass(BlockMask, serialized_type_name="cute_kernels.BlockMask")


def prepare_mask(attn_mask: Tensor | BlockMask | FlexBlockMask) -> BlockMask:
    """Packs a mask ahead of attention, which takes the result as its `attn_mask`.

    Args:
        attn_mask: bool or 0/1 integers, true where a query sees a key, at any strides. It
            broadcasts to (batch, heads, queries, keys), and is not expanded to do so. Or
            FlexAttention's `BlockMask`, whose function is evaluated now, for the batch and heads
            that it was made for.
    """
    if isinstance(attn_mask, BlockMask):
        return attn_mask
    if not isinstance(attn_mask, Tensor) and is_flex(attn_mask):
        extent, function = shape_of(attn_mask), as_function(attn_mask)
        arguments = attn_mask.kv_indices, list(extent)
        return BlockMask(extent, *call(evaluate_mask, arguments, mask_mod=function))
    attn_mask = cast(Tensor, attn_mask)
    _validate(attn_mask)
    if rule := subclass_rule("prepare_mask", attn_mask):
        return rule(attn_mask)
    mask = attn_mask if attn_mask.ndim == 4 else attn_mask[(None,) * (4 - attn_mask.ndim)]
    if exports_onnx():  # there the reference attends, and it takes the tensor
        return cast(BlockMask, mask)
    shape = tuple(mask.shape)
    for dim, stride in enumerate(mask.stride()):
        if stride == 0 and shape[dim] > 1:
            mask = mask.narrow(dim, 0, 1)
    return BlockMask(shape, *(pack_mask.run if is_plain(mask) else pack_mask)(mask))


def transposed_bits(bits: Tensor, cells: Tensor, rows: int, cols: int) -> Tensor:
    """The bits of the transposed mask. `rows` and `cols` may be sizes that it broadcasts to."""
    if bits.shape[2] not in (1, rows):
        raise ValueError(f"bits has {bits.shape[2]} rows; it must have 1 or {rows}")
    own_cols = 1 if cols > CELL * cells.shape[3] else cols
    return (transpose_mask.run if is_plain(bits) else transpose_mask)(bits, cells, own_cols)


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


def as_flags(tensor: Tensor) -> Tensor:
    """Bools or integers, in a dtype that kernels read. Only those of 16 bits are copied."""
    if tensor.itemsize not in _FLAG_DTYPES:
        tensor = tensor.bool()
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).view(_FLAG_DTYPES[tensor.itemsize])


def _prepare_pack(gpu: Gpu, bits: Tensor, cells: Tensor, mask: Tensor) -> Launch:
    flags = as_flags(mask)
    vectors = int(has_aligned_rows(flags) and flags.itemsize == 1)
    kernel = compiler.load(PackKernel(dtype_name(flags.dtype), gpu.arch), gpu.target)

    def launch(bits: Tensor, cells: Tensor, mask: Tensor) -> None:
        kernel(as_flags(mask), bits, cells, vectors)

    # The rows of a copy are aligned by their length.
    return shared(launch, when=flags.data_ptr() == mask.data_ptr())


def _check_transpose(bits: Tensor, cells: Tensor, cols: int) -> list[Result]:
    batch, heads, rows, *_ = bits.shape
    return [Result((batch, heads, cols, ceil_div(rows, GROUP), 4), bits.dtype)]


def _prepare_transpose(gpu: Gpu, *values: Tensor) -> Launch:
    kernel = compiler.load(TransposeKernel(gpu.arch), gpu.target)
    return shared(
        lambda transposed, bits, cells, cols: kernel(bits.contiguous(), cells, transposed)
    )


pack_mask = define_op(
    "pack_mask",
    "(Tensor mask) -> (Tensor, Tensor)",
    key=signature,
    likeness=lambda mask: outline(mask, 4),
    check=lambda mask: packed_results(*mask.shape),
    prepare=_prepare_pack,
    reference=lambda mask: (
        reference.pack_bits(mask.bool()),
        reference.classify_cells(mask.bool()),
    ),
)
transpose_mask = define_op(
    "transpose_mask",
    "(Tensor bits, Tensor cells, SymInt cols) -> Tensor",
    key=lambda bits, cells, cols: (signature(bits), signature(cells), cols),
    likeness=lambda bits, cells, cols: (outline(bits, 4), outline(cells, 4), cols > 0),
    check=_check_transpose,
    prepare=_prepare_transpose,
    reference=lambda bits, cells, cols: reference.pack_bits(reference.unpack_bits(bits, cols).mT),
)
