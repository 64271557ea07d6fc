"""PyTorch's `scaled_dot_product_attention`, by the ops of `flash_attention`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import heads_first
from cute_kernels.attention.api import flash_attention
from cute_kernels.attention.block_mask.api import pack_mask
from cute_kernels.attention.forward import check_qkv
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.options import check_broadcast, common
from cute_kernels.reference.attention import Causal, Precision
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast, is_observed
from cute_kernels.runtime.torch_internals import is_any_autocast_enabled

_AFTER_CELLS = Options._fields.index("mask_cells") + 1


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, for fp16 or bf16 and dims up to 512.

    Args:
        query, key, value: (..., heads, seq, dim), or (seq, dim). Leading dimensions broadcast.
        attn_mask: broadcastable to (..., heads, q_len, k_len). In a bool mask True means visible.
            A float mask is added to the scores, and is differentiable.
        is_causal: aligns the first query with the first key.
        enable_gqa: lets `key` and `value` have any divisor of `query`'s heads.
    """
    causal: Causal = "top_left" if is_causal else False
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    if not is_observed(tensors) and _is_usual(query.shape, key.shape, value.shape, enable_gqa):
        fields = common(causal, scale, None, False)
        if attn_mask is None and dropout_p == 0:
            return heads_first.attend(query, key, value, fields)
        if dropout_p == 0 and _is_usual_mask(attn_mask, query, key.shape[2]):
            return _with_usual_mask(query, key, value, attn_mask, fields)
        masks = _mask_argument(attn_mask, query.shape[:2], query.shape[2], key.shape[2])
        return heads_first.flash_attention(
            query, key, value, causal, scale, dropout_p=dropout_p, **masks
        )
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return in_precision(None, *arguments, scale=scale, enable_gqa=enable_gqa)


def in_precision(
    precision: Precision | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """For any shapes."""
    causal: Causal = "top_left" if is_causal else False
    check_tensors(query=query, key=key, value=value)
    leading = _leading_shape(query, key, value, enable_gqa)
    # `torch.nn.attention.bias` spells causal masks as tensors whose contents mean nothing.
    if (variant := getattr(attn_mask, "variant", None)) is not None:
        causal = True if variant.name == "LOWER_RIGHT" else "top_left"
        attn_mask = None
    masks = _mask_argument(attn_mask, leading, query.shape[-2], key.shape[-2])

    batch, heads = leading[:-1], math.prod(leading[-1:])
    k_heads, v_heads = _heads(key), _heads(value)
    kv_heads = max(k_heads, v_heads) if k_heads == v_heads or 1 in (k_heads, v_heads) else heads
    q = _folded(query, batch, heads)
    k, v = _folded(key, batch, kv_heads), _folded(value, batch, kv_heads)
    options: dict[str, Any] = {"causal": causal, "scale": scale, "dropout_p": dropout_p}
    out = flash_attention(q, k, v, precision=precision, **options, **masks).transpose(1, 2)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])


def _is_usual(q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool) -> bool:
    """Whether these shapes are (batch, heads, seq, dim), with nothing to broadcast."""
    if len(q) != 4 or len(k) != 4 or len(v) != 4:
        return False
    has_heads = q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0)
    return has_heads and q[0] == k[0] == v[0] and k[1] == v[1] and k[2] == v[2] and q[3] == k[3]


def _with_usual_mask(q: Tensor, k: Tensor, v: Tensor, mask: Any, fields: Any) -> Tensor:
    """Straight to the op's own fields."""
    if _only_pads_keys(mask):
        kv_valid = mask.as_strided((mask.shape[0], mask.shape[3]), mask.stride()[::3])
        return heads_first.attend_padded(q, k, v, kv_valid, fields)
    if is_any_autocast_enabled() or 0 in mask.stride():
        return heads_first.attend(q, k, v, Options(*fields, attn_mask=mask))
    check_qkv(q, k, v, heads_first=True)  # before the first launch
    bits, cells = pack_mask.run(mask)
    options = Options(*fields, mask_bits=bits, mask_cells=cells)
    return heads_first.attend(q, k, v, options[:_AFTER_CELLS])


def _only_pads_keys(mask: Tensor) -> bool:
    """Then it needs no packing."""
    (_, heads, rows, _), (_, head_stride, row_stride, _) = mask.shape, mask.stride()
    return (heads == 1 or head_stride == 0) and (rows == 1 or row_stride == 0) and heads * rows > 0


def _is_usual_mask(mask: Any, q: Tensor, k_len: int) -> bool:
    """Such a one needs no more checks."""
    if mask.dtype != torch.bool or mask.ndim != 4 or mask.device != q.device:
        return False
    (batch, heads, rows, cols), full = mask.shape, q.shape
    return (
        batch in (1, full[0]) and heads in (1, full[1]) and rows in (1, full[2]) and cols == k_len
    )


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's (..., heads)."""

    def error(problem: str) -> ValueError:
        return ValueError(
            f"query has shape {tuple(query.shape)}, key {tuple(key.shape)} and value "
            f"{tuple(value.shape)}, read as (..., heads, seq, dim); {problem}"
        )

    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise error("each must have at least 2 dimensions")
    if query.shape[-1] != key.shape[-1]:
        raise error("query and key must have the same dim")
    if key.shape[-2] != value.shape[-2]:
        raise error("key and value must have the same length")
    leading, heads = tuple(query.shape[:-2]), _heads(query)
    for tensor in key, value:
        shape = tuple(tensor.shape[:-2])
        if enable_gqa and _heads(tensor) != heads:
            if _heads(tensor) == 0 or heads % _heads(tensor) != 0:
                raise error("the heads of key and value must divide those of query")
            shape = (*shape[:-1], heads)
        if shape != leading:
            if any(
                a != b and a != 1 and b != 1
                for a, b in zip(shape[::-1], leading[::-1], strict=False)
            ):
                raise error("leading dimensions must broadcast; grouped heads need enable_gqa=True")
            leading = tuple(torch.broadcast_shapes(shape, leading))
    return leading


def _folded(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """As (batch, seq, heads, dim)."""
    if _heads(tensor) != heads and _heads(tensor) != 1:
        tensor = tensor.repeat_interleave(heads // _heads(tensor), dim=-3)
    return _one_batch(tensor, batch, heads).transpose(1, 2)


def _one_batch(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """Copies only if several batch dimensions have strides that do not merge."""
    inner = heads, *tensor.shape[-2:]
    if tensor.shape != (*batch, *inner):
        tensor = tensor.expand(*batch, *inner)
    return tensor if len(batch) == 1 else tensor.reshape(math.prod(batch), *inner)


def _mask_argument(mask: Any, leading: Sequence[int], q_len: int, k_len: int) -> dict[str, Any]:
    if mask is None:
        return {}
    check_tensors(attn_mask=mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask is {mask.dtype}; it must be bool or floating")
    check_broadcast("attn_mask", mask.shape, "(..., heads, q_len, k_len)", (*leading, q_len, k_len))
    if mask.ndim > 3 and len(leading) > 2:
        shared = math.prod(mask.shape[:-3]) == 1
        mask = _one_batch(mask, mask.shape[:-3] if shared else leading[:-1], mask.shape[-3])
    return {"attn_mask": mask} if mask.dtype == torch.bool else {"bias": autocast(mask)}
