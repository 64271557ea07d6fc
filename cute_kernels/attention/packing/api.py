"""The public packing functions."""

from numbers import Integral

import torch
from torch import Tensor

from cute_kernels.attention.kernels.config import MAX_TOKENS
from cute_kernels.attention.packing import ops, plan
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import is_observed, refuse_tangents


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
    cu_seqlens, indices = (ops.number_tokens if is_observed((valid,)) else plan.scan)(valid)
    return ops.gather_rows(x, indices), cu_seqlens, indices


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
    return ops.scatter_rows(packed, indices, batch, seqlen)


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
