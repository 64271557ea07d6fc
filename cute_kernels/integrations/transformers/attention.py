"""The attention interface: runs in every layer."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cute_kernels.attention import heads_first
from cute_kernels.attention.api import flash_attention, flash_attention_varlen
from cute_kernels.attention.block_mask.api import prepare_mask
from cute_kernels.attention.options import check_offsets
from cute_kernels.attention.quantized import worth
from cute_kernels.integrations.transformers import keywords, selection
from cute_kernels.integrations.transformers.masks import Mask
from cute_kernels.reference.attention import Precision


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    registered_precision: Precision | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, seq, dim) to a contiguous (batch, seq, heads, dim), and no weights.

    `s_aux` has a sink for each head, and `sinks` one for each head and query. `indices` has
    the keys of each query. `others` has all that the model's caller passed.
    """
    keywords.check(type(module), others)
    if sinks is not None:
        sinks = _sinks_of_queries(module, query, sinks)
    if isinstance(attention_mask, Mask) and (step := attention_mask.step) is not None:
        _refuse_in_a_step(module, position_bias=position_bias, sinks=sinks, dropout=dropout or None)
        _refuse_in_a_step(module, indices=indices)
        tokens = tuple(x[0].transpose(0, 1) for x in (query, key, value))
        scores = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        out = step.attend(module.layer_idx, *tokens, window=attention_mask.window, **scores)
        return out[None].contiguous(), None
    has_offsets = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if not has_offsets and query.shape[0] != key.shape[0]:  # offsets run across the rows
        query, key, value = _broadcast(query, key, value)
    if indices is not None:
        given = selection.checked_mask(module, query, key, attention_mask, indices)
        qkv = query, key, value
        is_plain = position_bias is None and sinks is None and not (dropout or has_offsets)
        if is_plain and selection.is_worth_gathering(qkv, given, indices, s_aux):
            scores = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
            return selection.gathered(qkv, given, indices, **scores).contiguous(), None
        attention_mask = selection.as_mask(given, indices, key.shape[2])
    mask, bias = _mask_and_bias(module, query, key, attention_mask, is_causal, position_bias)
    skipped = mask.skipped
    if skipped:
        may_be_packed = has_offsets or _may_be_flattened(module, mask, others)
        if mask.causal is True and mask.segment_ids is None and not may_be_packed:
            q_valid = None if mask.q_valid is None else mask.q_valid[:, skipped:]
            mask, skipped = replace(mask, q_valid=q_valid), 0
        else:  # the other masks tell a query by its index
            query = pad(query, (0, 0, skipped, 0))
    options: dict[str, Any] = {
        "causal": mask.causal,
        "window": mask.window,
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
        "deterministic": deterministic,
    }
    offsets = (cu_seq_lens_q, cu_seq_lens_k) if has_offsets else None
    if not has_offsets and mask.causal is True and _may_be_flattened(module, mask, others):
        mask = replace(mask, segment_ids=_segments_from_positions(others["position_ids"]))
    if registered_precision and _gains((query, key, value), mask, offsets, (bias, sinks, s_aux)):
        options["precision"] = registered_precision
    out = _masked((query, key, value), mask, offsets, bias, sinks, options)
    return (out[:, skipped:] if skipped else out).contiguous(), None


def _masked(
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Mask,
    offsets: tuple[Any, Any] | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Gives (batch, seq, heads, dim), at any strides."""
    query, key, value = qkv
    plain_scores = options["sinks"] is None and sinks is None and bias is None
    if offsets is not None:
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if mask.kv_valid is None and mask.attn_mask is None and bias is None:
            tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            options["return_lse"] = sinks is not None
            out = flash_attention_varlen(*tokens, offsets[0], offsets[1], **options)
            if sinks is None:
                return out.unflatten(0, q.shape[:2])
            lse = out[1].unflatten(1, q.shape[:2]).transpose(0, 1)
            return _with_sinks(out[0].unflatten(0, q.shape[:2]), lse, sinks)
        mask = replace(mask, segment_ids=_segments_from_offsets(q, k, *offsets))
    elif query.shape[2] == 1 and _only_pads_keys(mask) and plain_scores:
        # One token's heads become the rows of a tile, so that each key is read once.
        batch, heads, _, dim = query.shape
        rows = query.reshape(batch, key.shape[1], heads // key.shape[1], dim)
        out = heads_first.flash_attention(rows, key, value, kv_valid=mask.kv_valid, **options)
        return out.reshape(batch, 1, heads, value.shape[3])
    options |= {
        "q_valid": mask.q_valid,
        "kv_valid": mask.kv_valid,
        "segment_ids": mask.segment_ids,
        "attn_mask": mask.attn_mask,
        "bias": bias,
    }
    if sinks is None and "precision" not in options:
        out = heads_first.flash_attention(query, key, value, **options)
        return out.transpose(1, 2)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out, lse = flash_attention(q, k, v, return_lse=True, **options)
    return out if sinks is None else _with_sinks(out, lse, sinks)


def _gains(qkv: tuple[Tensor, Tensor, Tensor], mask: Mask, offsets: Any, others: Any) -> bool:
    """Packed sequences count as equally long."""
    lengths = [x.shape[2] for x in qkv[:2]]
    if offsets and isinstance(offsets[0], Tensor):
        lengths = [len(qkv[0]) * n // max(offsets[0].numel() - 1, 1) for n in lengths]
    seen = worth.keys_seen(lengths[0], lengths[1], mask.causal, mask.window)
    return lengths[0] > 1 and worth.gains(*qkv, others, seen)


def _refuse_in_a_step(module: nn.Module, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f'{type(module).__name__} passes {name}, which "cute_kernels" cannot apply in '
                "continuous batching; use generate() for this model"
            )


def _broadcast(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Learned queries come as a batch of 1. Other mismatches are left to the kernel's check."""
    batch = key.shape[0] if query.shape[0] == 1 else query.shape[0]
    return [x.expand(batch, -1, -1, -1) if x.shape[0] == 1 else x for x in (query, key, value)]


def _sinks_of_queries(module: nn.Module, query: Tensor, sinks: Any) -> Tensor | None:
    """(batch, heads, queries), or None where the name is only that of a caller's argument."""
    if keywords.eager_ignores(type(module), "sinks"):
        return None
    if not isinstance(sinks, Tensor) or sinks.shape[1:] != (*query.shape[1:3], 1):
        raise ValueError(
            f"{type(module).__name__} passes sinks that are no (batch, heads, queries, 1) tensor; "
            'use attn_implementation="eager" for this model'
        )
    return sinks.squeeze(3)


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink adds exp(sink) to a row's denominator, exp(lse), which only scales that row."""
    share = torch.sigmoid(lse - sinks).transpose(1, 2).unsqueeze(3)
    return (out * share).to(out.dtype)


def _mask_and_bias(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    given: Mask | Tensor | None,
    is_causal: bool | None,
    bias: Tensor | None,
) -> tuple[Mask, Tensor | None]:
    if isinstance(given, Mask):
        if given.shape[3] != key.shape[2]:
            raise ValueError(
                f"the attention mask was made for {given.shape[3]} keys, "
                f"but {type(module).__name__} has {key.shape[2]}"
            )
        return given.for_batch(query.shape[0]), bias
    shape = query.shape[0], 1, query.shape[2], key.shape[2]
    if given is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        return Mask(shape, "top_left" if is_causal and shape[2] > 1 else False), bias
    if not given.is_floating_point():
        return Mask(shape, attn_mask=prepare_mask(given)), bias
    # transformers hides a key with the lowest finite number, and the kernel with -inf.
    added = given.masked_fill(given < torch.finfo(given.dtype).min / 2, -math.inf)
    return Mask(shape), added if bias is None else added + bias


def _only_pads_keys(mask: Mask) -> bool:
    return mask.kv_valid is not None and not mask.causal and mask.window is None


def _may_be_flattened(module: nn.Module, mask: Mask, others: dict[str, Any]) -> bool:
    """Whether this may be one row of packed sequences that the mask knows nothing of.

    transformers looks for them only without a cache, and not in all models. Prefill is spared.
    """
    positions = others.get("position_ids")
    if positions is None or mask.kv_valid is not None or mask.segment_ids is not None:
        return False
    one_row = mask.shape[0] == 1 and positions.shape == (1, mask.shape[3])
    return one_row and (module.training or others.get("use_cache") is False)


def _segments_from_positions(positions: Tensor) -> Tensor:
    """A sequence starts where the positions go back. One that jumps or repeats goes on.

    Only the row's lowest position starts one when repeated, as it follows a sequence of one token.
    """
    restarts = (positions.diff(prepend=positions[:, :1]) < 0) | (positions == positions.min())
    return restarts.cumsum(1, dtype=torch.int32)


def _segments_from_offsets(q: Tensor, k: Tensor, q_offsets: Tensor, k_offsets: Tensor) -> Tensor:
    check_offsets(q, q_offsets, k_offsets)
    (batch, q_len), k_len = q.shape[:2], k.shape[1]
    if q_len != k_len:
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k, together with padding, a tensor mask or a bias, "
            f"need as many queries as keys, not {q_len} and {k_len}"
        )
    tokens = torch.arange(batch * q_len, device=q.device).view(batch, q_len)
    return torch.bucketize(tokens, q_offsets, right=True, out_int32=True)
