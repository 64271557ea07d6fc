"""`pack` and `unpack`. Gathering rows and scattering them are each other's gradient."""

import math
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.block_mask.api import as_flags
from cute_kernels.attention.kernels.config import (
    MAX_CHUNKS,
    MAX_TOKENS,
    ROW_PIECES,
    MoveKernel,
    ScanKernel,
)
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.reference import packing as reference
from cute_kernels.runtime import compiler
from cute_kernels.runtime.autograd import is_zero
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import refuse_tangents
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, MAX_SIZE, dense
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, outline, shared
from cute_kernels.runtime.staging import layout_of

_NO_ONNX = "keep the batch padded, and give attention its masks"


def pack(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Moves a padded batch's valid tokens together. Differentiable, and shapes are static.

    Args:
        x: (batch, seq, ...), of any dtype. Its padding is never read.
        valid: (batch, seq), bool or 0/1 integers, true for the tokens to keep.

    Returns:
        packed: (batch * seq, ...), the valid tokens in order, then zeros.
        cu_seqlens: int32 (batch + 1,), where each sequence starts, and where the last one ends.
        indices: int64 (batch * seq,), each row's place in the flattened batch, or -1.
    """
    _check_together(x=x, valid=valid)
    refuse_tangents("pack", x=x)
    if valid.dtype.is_floating_point or valid.dtype.is_complex:
        raise TypeError(f"valid is {valid.dtype}; it must be bool or integers of 0 and 1")
    if x.ndim < 2 or valid.shape != x.shape[:2]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and valid {tuple(valid.shape)}; "
            "they must be (batch, seq, ...) and (batch, seq)"
        )
    _check_tokens(*valid.shape)
    cu_seqlens, indices = number_tokens(valid)
    return gather_rows(x, indices), cu_seqlens, indices


def unpack(packed: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The reverse of `pack`: (batch, seqlen, ...), with zeros in the padding. Differentiable.

    Args:
        packed: (rows, ...), of any dtype.
        indices: int32 or int64 (rows,), distinct places in the flattened batch. A row whose index
            lies outside the batch, as -1 does, is never read.
    """
    _check_together(packed=packed, indices=indices)
    refuse_tangents("unpack", packed=packed)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices is {indices.dtype}; it must be torch.int32 or torch.int64")
    if packed.ndim < 1 or indices.shape != packed.shape[:1]:
        raise ValueError(
            f"packed has shape {tuple(packed.shape)} and indices {tuple(indices.shape)}; "
            "they must be (rows, ...) and (rows,)"
        )
    batch, seqlen = _as_size("batch", batch), _as_size("seqlen", seqlen)
    _check_tokens(batch, seqlen)
    return scatter_rows(packed, indices, batch, seqlen)


def _check_together(**tensors: Tensor) -> None:
    check_tensors(**tensors)
    (name, tensor), (other_name, other) = tensors.items()
    if tensor.device != other.device or tensor.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(
            f"{name} is on {tensor.device} and {other_name} on {other.device}; "
            "they must be on the same CUDA device, or on the CPU"
        )


def _as_size(name: str, value: int) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        value = int(value)
    if value < 0:
        raise ValueError(f"{name} is {value}; it must not be negative")
    return value


def _check_tokens(batch: int, seqlen: int) -> None:
    if batch * seqlen > MAX_TOKENS:
        raise ValueError(f"{batch} sequences of {seqlen} tokens are too many; the limit is 2^30")


def _chunks(valid: Tensor) -> int:
    return min(ceil_div(valid.numel(), 32), MAX_CHUNKS)


def _check_numbers(valid: Tensor) -> list[Result]:
    return [Result((valid.shape[0] + 1,), torch.int32), Result((valid.numel(),), torch.int64)]


def _prepare_numbers(gpu: Gpu, cu_seqlens: Tensor, indices: Tensor, valid: Tensor) -> Launch:
    kernel = compiler.load(ScanKernel(dtype_name(as_flags(valid).dtype)), gpu.target)
    chunks = _chunks(valid)

    def launch(cu_seqlens: Tensor, indices: Tensor, valid: Tensor) -> None:
        kernel(as_flags(valid), cu_seqlens.new_empty(chunks), cu_seqlens, indices)

    return shared(launch)


def _prepare_move(scatter: bool, gpu: Gpu, *values: Any) -> Launch:
    """Takes the result, the source and the indices."""
    order = slice(None, 2) if scatter else slice(1, None, -1)  # to (padded, packed)
    padded, packed = map(_as_bytes, values[order], (2, 1))
    size = packed.shape[1]
    starts = (x for t in (padded, packed) for x in (t.data_ptr(), *layout_of(t).steps[:-1]))
    piece_bytes = math.gcd(ALIGNMENT, size, *starts)
    shift = (ceil_div(size, piece_bytes * ROW_PIECES) - 1).bit_length()
    kernel = compiler.load(
        MoveKernel(scatter, piece_bytes, dtype_name(values[2].dtype)), gpu.target
    )

    def launch(*values: Any) -> None:
        if scatter:
            values[0].zero_()
        kernel(*map(_as_bytes, values[order], (2, 1)), values[2].resolve_neg(), shift)

    return shared(launch)


def _as_bytes(tensor: Tensor, leading: int) -> Tensor:
    """The dimensions after the `leading` ones as one of bytes. Copies rows that have gaps."""
    tensor, row = tensor.detach().resolve_conj().resolve_neg(), dense(tensor.shape[leading:])
    if layout_of(tensor).steps[leading:] != row.steps:
        tensor = tensor.contiguous()
    shape, strides = (*tensor.shape[:leading], row.span), (*tensor.stride()[:leading], 1)
    return tensor.as_strided(shape, strides).view(torch.uint8)


def _zeros_if_empty(source: Tensor, *rest: Any) -> tuple[float, float] | None:
    return None if source.numel() else (0, 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.sizes = inputs[0].shape[:2]


def _gather_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
    if is_zero(gradient):
        return None, None
    return scatter_rows(gradient, *ctx.saved_tensors, *ctx.sizes), None


def _scatter_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None]:
    result = None if is_zero(gradient) else gather_rows(gradient, *ctx.saved_tensors)
    return result, None, None, None


number_tokens = define_op(
    "number_tokens",
    "(Tensor valid) -> (Tensor, Tensor)",
    likeness=lambda valid: (valid.dtype, valid.device, _chunks(valid), valid.numel() > MAX_SIZE),
    check=_check_numbers,
    constant=_zeros_if_empty,
    prepare=_prepare_numbers,
    reference=reference.number_tokens,
    function="pack",
    no_onnx=_NO_ONNX,
)
gather_rows = define_op(
    "gather_rows",
    "(Tensor padded, Tensor indices) -> Tensor",
    likeness=lambda x, indices: (outline(x, 2), outline(indices, 1)),
    check=lambda x, indices: [Result((indices.shape[0], *x.shape[2:]), x.dtype)],
    constant=_zeros_if_empty,
    prepare=partial(_prepare_move, False),
    reference=reference.gather_rows,
    save=_save,
    backward=_gather_backward,
    function="pack",
    no_onnx=_NO_ONNX,
)
scatter_rows = define_op(
    "scatter_rows",
    "(Tensor packed, Tensor indices, SymInt batch, SymInt seqlen) -> Tensor",
    likeness=lambda x, indices, *sizes: (outline(x, 1), outline(indices, 1), 0 in sizes),
    check=lambda x, indices, batch, seqlen: [Result((batch, seqlen, *x.shape[1:]), x.dtype)],
    constant=_zeros_if_empty,
    prepare=partial(_prepare_move, True),
    reference=reference.unpack,
    save=_save,
    backward=_scatter_backward,
    function="unpack",
    no_onnx=_NO_ONNX,
)
