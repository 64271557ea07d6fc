"""From valid packing calls to launches."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cute_kernels.attention.block_mask.plan import as_flags
from cute_kernels.attention.kernels.config import MAX_CHUNKS, ROW_PIECES, MoveKernel, ScanKernel
from cute_kernels.reference import packing as reference
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, dense
from cute_kernels.runtime.plans import PLANS, dtype_name, gpu_for, remember
from cute_kernels.runtime.staging import layout_of


def scan(valid: Tensor) -> tuple[Tensor, Tensor]:
    """`cu_seqlens` and `indices`."""
    gpu = gpu_for(valid.device)
    if gpu is None or valid.numel() == 0:
        return reference.number_tokens(valid)
    valid = as_flags(valid)
    cu_seqlens, indices = new_numbers(valid)
    counts = cu_seqlens.new_empty(min(math.ceil(valid.numel() / 32), MAX_CHUNKS))
    _load(ScanKernel(dtype_name(valid.dtype)), gpu)(valid, counts, cu_seqlens, indices)
    return cu_seqlens, indices


def gather(padded: Tensor, indices: Tensor) -> Tensor:
    gpu = gpu_for(padded.device)
    if padded.numel() == 0:
        return new_packed(padded, indices).zero_()
    if gpu is None:
        return reference.gather_rows(padded, indices).contiguous()
    packed = new_packed(padded, indices)
    _move(gpu, padded, packed, indices, scatter=False)
    return packed


def scatter(packed: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    gpu = gpu_for(packed.device)
    if gpu is None:
        return reference.unpack(packed, indices, batch, seqlen).contiguous()
    padded = new_padded(packed, indices, batch, seqlen).zero_()
    _move(gpu, padded, packed, indices, scatter=True)
    return padded


def new_numbers(valid: Tensor) -> tuple[Tensor, Tensor]:
    cu_seqlens = valid.new_empty(valid.shape[0] + 1, dtype=torch.int32)
    return cu_seqlens, valid.new_empty(valid.numel(), dtype=torch.int64)


def new_packed(padded: Tensor, indices: Tensor) -> Tensor:
    return padded.new_empty((indices.shape[0], *padded.shape[2:]))


def new_padded(packed: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return packed.new_empty((batch, seqlen, *packed.shape[1:]))


def _move(gpu: Gpu, padded: Tensor, packed: Tensor, indices: Tensor, scatter: bool) -> None:
    if padded.numel() == 0 or packed.numel() == 0:
        return
    padded, packed = _as_bytes(padded, 2), _as_bytes(packed, 1)
    size = packed.shape[1]
    starts = (x for t in (padded, packed) for x in (t.data_ptr(), *layout_of(t).steps[:-1]))
    piece_bytes = math.gcd(ALIGNMENT, size, *starts)
    shift = (math.ceil(size / (piece_bytes * ROW_PIECES)) - 1).bit_length()
    kernel = _load(MoveKernel(scatter, piece_bytes, dtype_name(indices.dtype)), gpu)
    kernel(padded, packed, indices.resolve_neg(), shift)


def _as_bytes(tensor: Tensor, leading: int) -> Tensor:
    """The dimensions after the `leading` ones as one of bytes. Copies rows that have gaps."""
    tensor, row = tensor.detach().resolve_conj().resolve_neg(), dense(tensor.shape[leading:])
    if layout_of(tensor).steps[leading:] != row.steps:
        tensor = tensor.contiguous()
    shape, strides = (*tensor.shape[:leading], row.span), (*tensor.stride()[:leading], 1)
    return tensor.as_strided(shape, strides).view(torch.uint8)


def _load(config: ScanKernel | MoveKernel, gpu: Gpu) -> Callable[..., None]:
    key = (config, gpu.target)
    return PLANS.get(key) or remember(key, compiler.load(config, gpu.target))
