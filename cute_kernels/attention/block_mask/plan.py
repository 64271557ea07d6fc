"""From a 4-D mask, or from its bits, to a launch."""

from collections.abc import Callable

import torch
from torch import Tensor

from cute_kernels.attention.kernels.config import CELL, GROUP, PackKernel, TransposeKernel
from cute_kernels.reference import block_mask as reference
from cute_kernels.runtime import compiler
from cute_kernels.runtime.plans import (
    PLANS,
    dtype_name,
    gpu_for,
    is_placeholder,
    remember,
    signature,
)
from cute_kernels.runtime.staging import has_usable_pointer, layout_of

Write = Callable[..., object]

_FLAG_DTYPES = {1: torch.uint8, 4: torch.int32, 8: torch.int64}


def pack(mask: Tensor) -> tuple[Tensor, Tensor]:
    mask = as_flags(mask)
    key = ("pack_mask", signature(mask))
    write: Write = PLANS.get(key) or remember(key, _plan_pack(mask))
    bits, cells = new_packed(mask)
    write(mask, bits, cells)
    return bits, cells


def transpose(bits: Tensor, cells: Tensor, cols: int) -> Tensor:
    transposed = new_transposed(bits, cells, cols)
    if transposed.numel() and not is_placeholder(bits):
        key = ("transpose_mask", bits.device)
        write: Write = PLANS.get(key) or remember(key, _plan_transpose(bits.device))
        write(bits.contiguous(), cells, transposed)
    return transposed


def new_packed(mask: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, rows, cols = mask.shape
    bits = mask.new_empty((batch, heads, rows, _count(cols, GROUP), 4), dtype=torch.int32)
    cells = (batch, heads, _count(rows, CELL), _count(cols, CELL))
    return bits, mask.new_empty(cells, dtype=torch.uint8)


def new_transposed(bits: Tensor, cells: Tensor, cols: int) -> Tensor:
    batch, heads, rows, *_ = bits.shape
    return bits.new_empty((batch, heads, cols, _count(rows, GROUP), 4))


def as_flags(tensor: Tensor) -> Tensor:
    """Bools or integers, in a dtype that kernels read. Only those of 16 bits are copied."""
    if tensor.itemsize not in _FLAG_DTYPES:
        tensor = tensor.bool()
    return tensor.resolve_neg().view(_FLAG_DTYPES[tensor.itemsize])


def _count(size: int, unit: int) -> int:
    return (size + unit - 1) // unit


def _plan_pack(mask: Tensor) -> Write:
    gpu = gpu_for(mask.device)
    if mask.numel() == 0 or is_placeholder(mask):
        return lambda *tensors: None
    if gpu is None:
        return _write_reference
    aligned = has_usable_pointer(mask) and layout_of(mask).has_aligned_rows(mask.itemsize)
    vectors = int(aligned and mask.itemsize == 1)
    kernel = compiler.load(PackKernel(dtype_name(mask.dtype), gpu.arch), gpu.target)
    return lambda *tensors: kernel(*tensors, vectors)


def _plan_transpose(device: torch.device) -> Write:
    gpu = gpu_for(device)
    if gpu is None:
        return _write_reference_transposed
    return compiler.load(TransposeKernel(gpu.arch), gpu.target)


def _write_reference(mask: Tensor, bits: Tensor, cells: Tensor) -> None:
    bits.copy_(reference.pack_bits(mask.bool()))
    cells.copy_(reference.classify_cells(mask.bool()))


def _write_reference_transposed(bits: Tensor, cells: Tensor, transposed: Tensor) -> None:
    transposed.copy_(reference.pack_bits(reference.unpack_bits(bits, transposed.shape[2]).mT))
