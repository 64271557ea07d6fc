"""From the options as a caller gives them to `Extras`: check them all, then convert them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.attention import scalars
from cute_kernels.attention.block_mask.api import BlockMask, prepare_mask
from cute_kernels.attention.kernels.params import Extras
from cute_kernels.reference.dropout import draw_seed
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import refuse_gradients, refuse_tangents

_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
_FLAGS = (torch.bool, *_INTEGERS)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A prime near 2^32 over the golden ratio: ids that differ only in their high bits stay apart.
_ID_MODULUS = 2654435761
_SCORES = "(batch, heads, q_len, k_len)"


class Given(NamedTuple):
    """Unchecked, and None when unused."""

    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    q_valid: Any = None
    kv_valid: Any = None
    segment_ids: Any = None
    attn_mask: Any = None
    bias: Any = None
    alibi_slopes: Any = None
    softcap: Any = None
    sinks: Any = None
    dropout_p: Any = 0.0


def to_extras(q: Tensor, k: Tensor, given: Given) -> Extras:
    """For valid 4-D `q` and `k`. Padding masks stay bool until the launch."""
    softcap, dropout_p = scalars.softcap(given.softcap), scalars.dropout_p(given.dropout_p)
    check_given(q, k, given)

    mask, bias, slopes, sinks = given.attn_mask, given.bias, given.alibi_slopes, given.sinks
    if isinstance(mask, Tensor):
        mask = prepare_mask(mask)
    wide = torch.float64 if q.dtype == torch.float64 else torch.float32
    return Extras(
        cu_seqlens_q=None if given.cu_seqlens_q is None else given.cu_seqlens_q.int(),
        cu_seqlens_k=None if given.cu_seqlens_k is None else given.cu_seqlens_k.int(),
        q_valid=None if given.q_valid is None else given.q_valid.bool(),
        kv_valid=None if given.kv_valid is None else given.kv_valid.bool(),
        segment_ids=None if given.segment_ids is None else _narrowed(given.segment_ids),
        mask_bits=None if mask is None else mask.bits,
        mask_cells=None if mask is None else mask.cells,
        bias=None if bias is None else with_rank(bias, 4),
        alibi_slopes=None if slopes is None else with_rank(slopes.to(wide), 2),
        sinks=None if sinks is None else sinks.to(wide),
        seed=None if dropout_p is None else draw_seed(q.device),
        dropout_p=dropout_p,
        softcap=softcap,
    )


def check_given(q: Tensor, k: Tensor, given: Given) -> None:
    """The tensors among them, but for the offsets."""
    _check_tokens(q, k, given)
    _check_scores(q, k, given)
    _check_heads(q, given)


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]


def _narrowed(ids: Tensor) -> Tensor:
    return (ids % _ID_MODULUS if ids.dtype == torch.int64 else ids).int()


def _check_tokens(q: Tensor, k: Tensor, given: Given) -> None:
    batch, q_len, k_len = q.shape[0], q.shape[1], k.shape[1]
    if given.q_valid is not None:
        check_kind("q_valid", given.q_valid, q, _FLAGS)
        _check_rows("q_valid", given.q_valid, "(batch, q_len)", batch, q_len)
    if given.kv_valid is not None:
        check_kind("kv_valid", given.kv_valid, q, _FLAGS)
        _check_rows("kv_valid", given.kv_valid, "(batch, k_len)", batch, k_len)
    if given.segment_ids is not None:
        check_kind("segment_ids", given.segment_ids, q, _INTEGERS)
        if q_len != k_len:
            raise ValueError(f"segment_ids needs as many queries as keys, not {q_len} and {k_len}")
        _check_rows("segment_ids", given.segment_ids, "(batch, seq)", batch, q_len)


def _check_scores(q: Tensor, k: Tensor, given: Given) -> None:
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    mask, bias = given.attn_mask, given.bias
    if isinstance(mask, BlockMask):
        _check_device("attn_mask", mask.bits, q)
    elif mask is not None:
        check_kind("attn_mask", mask, q, _FLAGS, "; pass an additive mask as bias")
    if mask is not None:
        check_broadcast("attn_mask", mask.shape, _SCORES, scores)
    if bias is not None:
        check_kind("bias", bias, q, _FLOATS if q.dtype == torch.float64 else _FLOATS[:3])
        check_broadcast("bias", bias.shape, _SCORES, scores)
        refuse_tangents("flash_attention", bias=bias)


def _check_heads(q: Tensor, given: Given) -> None:
    heads, slopes, sinks = q.shape[2], given.alibi_slopes, given.sinks
    if slopes is not None:
        check_kind("alibi_slopes", slopes, q, _FLOATS)
        batch = q.shape[0] if given.cu_seqlens_q is None else given.cu_seqlens_q.shape[0] - 1
        if slopes.ndim != 1 or slopes.shape[0] != heads:
            _check_rows("alibi_slopes", slopes, "(heads,) or (batch, heads)", batch, heads)
        refuse_gradients("the ALiBi term", alibi_slopes=slopes)
    if sinks is not None:
        check_kind("sinks", sinks, q, _FLOATS)
        if sinks.shape != (heads,):
            raise ValueError(
                f"sinks has shape {tuple(sinks.shape)}; it must be (heads,) = ({heads},)"
            )
        refuse_tangents("flash_attention", sinks=sinks)


def check_offsets(q: Tensor, cu_seqlens_q: Any, cu_seqlens_k: Any) -> None:
    check_kind("cu_seqlens_q", cu_seqlens_q, q, _INTEGERS)
    check_kind("cu_seqlens_k", cu_seqlens_k, q, _INTEGERS)
    shape = cu_seqlens_q.shape
    if len(shape) != 1 or shape[0] == 0 or cu_seqlens_k.shape != shape:
        raise ValueError(
            f"cu_seqlens_q has shape {tuple(shape)} and cu_seqlens_k {tuple(cu_seqlens_k.shape)}; "
            "both must be (sequences + 1,)"
        )


def check_broadcast(name: str, shape: Sequence[int], meaning: str, full: Sequence[int]) -> None:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    if len(shape) > len(full) or not all(size == whole or size == 1 for size, whole in sizes):
        raise ValueError(
            f"{name} has shape {tuple(shape)}; it must broadcast to {meaning} = {tuple(full)}"
        )


def _check_rows(name: str, tensor: Tensor, meaning: str, batch: int, length: int) -> None:
    if tensor.shape != (batch, length) and tensor.shape != (1, length):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; it must be {meaning} = {(batch, length)}"
        )


def check_kind(
    name: str, tensor: Any, q: Tensor, dtypes: Sequence[torch.dtype], hint: str = ""
) -> None:
    check_tensors(**{name: tensor})
    if tensor.dtype not in dtypes:
        names = ", ".join(map(str, dtypes))
        raise TypeError(f"{name} is {tensor.dtype}; it must be one of {names}{hint}")
    _check_device(name, tensor, q)


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(
            f"q is on {q.device} but {name} is on {tensor.device}; they must be on the same device"
        )
