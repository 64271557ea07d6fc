"""What the attention functions compute, with every score in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, SupportsFloat, SupportsIndex

import torch
from torch import Tensor

from cute_kernels.reference import block_mask, dropout
from cute_kernels.reference.pointwise import MaskMod, ScoreMod, indices_of, pointwise
from cute_kernels.reference.quantized_attention import (
    Rounding,
    out_dtype_of,
    precision_of,
    rounded_output,
    rounded_products,
    scaled,
)

Causal = bool | Literal["top_left"]
Precision = Literal["int8", "fp8"]
Sides = Sequence[SupportsIndex | None]


@dataclass(frozen=True)
class Rule:
    """The options that turn q and k into weights, with dropout's seed already drawn."""

    causal: Causal = False
    scale: SupportsFloat | None = None
    window: Sides | None = None
    q_valid: Tensor | None = None
    kv_valid: Tensor | None = None
    segment_ids: Tensor | None = None
    attn_mask: Any = None  # a tensor, our `BlockMask` or FlexAttention's
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    softcap: SupportsFloat | None = None
    sinks: Tensor | None = None
    dropout_p: SupportsFloat = 0.0
    seed: Tensor | None = None
    score_mod: ScoreMod | None = None
    mask_mod: MaskMod | None = None
    rounding: Rounding | None = None  # to 8 bits
    first_query: int = 0  # the `q_idx` of the first row; those below 0 count as 0


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: Causal = False,
    scale: SupportsFloat | None = None,
    window: Sides | None = None,
    q_valid: Tensor | None = None,
    kv_valid: Tensor | None = None,
    segment_ids: Tensor | None = None,
    attn_mask: Any = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    dropout_p: SupportsFloat = 0.0,
    deterministic: bool = False,
    batch_invariant: bool = False,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Precision | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(softcap(scale * q @ k.T) + bias + alibi) @ v` over the visible keys."""
    rule = Rule(
        causal=causal,
        scale=scale,
        window=window,
        q_valid=q_valid,
        kv_valid=kv_valid,
        segment_ids=segment_ids,
        attn_mask=attn_mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        score_mod=score_mod,
        mask_mod=mask_mod,
        dropout_p=dropout_p,
        seed=dropout.draw_seed(q.device) if dropout_p else None,
    )
    dtype = out_dtype_of(out_dtype, q, k, v)
    out, lse = attend(*_in_precision((q, k, v), (q_scale, k_scale, v_scale), precision, rule))
    return (out.to(dtype), lse) if return_lse else out.to(dtype)


def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: SupportsIndex | None = None,
    max_seqlen_k: SupportsIndex | None = None,
    causal: Causal = False,
    scale: SupportsFloat | None = None,
    window: Sides | None = None,
    attn_mask: Any = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    dropout_p: SupportsFloat = 0.0,
    deterministic: bool = False,
    batch_invariant: bool = False,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Precision | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attention` on each sequence of (tokens, heads, dim) tensors in turn."""
    rule = Rule(
        causal=causal,
        scale=scale,
        window=window,
        attn_mask=attn_mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        score_mod=score_mod,
        mask_mod=mask_mod,
        dropout_p=dropout_p,
        seed=dropout.draw_seed(q.device) if dropout_p else None,
    )
    dtype = out_dtype_of(out_dtype, q, k, v)
    q, k, v, rule = _in_precision((q, k, v), (q_scale, k_scale, v_scale), precision, rule)
    out, lse = attend_packed(q[None], k[None], v[None], cu_seqlens_q, cu_seqlens_k, rule)
    return (out[0].to(dtype), lse[0]) if return_lse else out[0].to(dtype)


def _in_precision(
    inputs: Sequence[Tensor], scales: Sequence[Any], precision: Any, rule: Rule
) -> Any:
    """The arguments of `attend`."""
    if (precision := precision_of(precision, *inputs[:2])) is None:
        return *inputs, rule
    inputs, rounding = scaled(inputs, scales, precision)
    return *inputs, replace(rule, rounding=rounding)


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
    """`flash_attention` on (..., heads, seq, dim) tensors whose leading dimensions broadcast."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    batch, heads = math.prod(leading[:-1]), math.prod(leading[-1:])

    def folded(t: Tensor) -> Tensor:
        return t.expand(*leading, *t.shape[-2:]).reshape(batch, heads, *t.shape[-2:])

    seed = dropout.draw_seed(query.device) if dropout_p else None
    rule = Rule("top_left" if is_causal else False, scale, dropout_p=dropout_p, seed=seed)
    if (variant := getattr(attn_mask, "variant", None)) is not None:  # `torch.nn.attention.bias`
        rule = replace(rule, causal=True if variant.name == "LOWER_RIGHT" else "top_left")
    elif attn_mask is not None:
        mask = folded(torch.atleast_2d(attn_mask))
        rule = (
            replace(rule, bias=mask) if mask.is_floating_point() else replace(rule, attn_mask=mask)
        )
    q, k, v = (folded(t).transpose(1, 2) for t in (query, key, value))
    out = attend(q, k, v, rule)[0].transpose(1, 2)
    return out.reshape(*leading, *out.shape[2:])


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`flash_attention` on (batch, heads, seq, dim). `key` and `value` may have a batch of 1."""
    q, k, v = (t.expand(len(query), -1, -1, -1).transpose(1, 2) for t in (query, key, value))
    out, lse = attend(q, k, v, Rule(scale=scale, attn_mask=block_mask, score_mod=score_mod))
    return flex_results(out, lse, return_lse, return_aux)


def flex_results(out: Tensor, lse: Tensor, return_lse: bool, return_aux: Any) -> Any:
    """From those of `flash_attention`."""
    out = out.transpose(1, 2)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # which is slow to import

    return out, AuxOutput(lse if return_aux.lse else None)


def attend(
    q: Tensor, k: Tensor, v: Tensor, rule: Rule, first_batch: int = 0
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Dropout and functions number the batch from `first_batch`."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    group = q.shape[2] // max(k.shape[2], 1)
    q, k, v = (t.to(wide) for t in (q, k, v))
    # A weight of 0 would not stop a NaN in the padding.
    q, k, v = _zeroed(q, rule.q_valid), _zeroed(k, rule.kv_valid), _zeroed(v, rule.kv_valid)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    k_len = k.shape[2]

    with torch.autocast(q.device.type, enabled=False):
        distance = _distance(q.shape[2], k_len, rule.causal, q.device)
        scores, visible = _scores(q, k, distance, rule), _visible(distance, rule)
        scores = _under_functions(scores, visible, rule, first_batch)
        blind = (scores == -math.inf).all(dim=3, keepdim=True)
        if rule.sinks is not None:
            sinks = rule.sinks.to(wide)[:, None, None].expand(blind.shape)
            scores = torch.cat([scores, sinks], dim=3)
        # A row of nothing but -inf would make NaN, so such rows get 0 here and are zeroed after.
        scores = scores.masked_fill(blind, 0)
        weights = scores.softmax(dim=3)[..., :k_len].masked_fill(blind, 0)
        if rule.seed is not None:
            p = float(rule.dropout_p)
            kept = dropout.kept(rule.seed, p, weights.shape, first_batch)
            weights = weights.where(kept, 0) * (1 / (1 - p) if p < 1 else 0)
        out = rounded_output(weights, v, rule.rounding) if rule.rounding else weights @ v
        out = out.masked_fill(blind, 0).transpose(1, 2).to(dtype)
    return out, scores.logsumexp(dim=3).masked_fill(blind[..., 0], -math.inf)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, rule: Rule
) -> tuple[Tensor, Tensor]:
    """`attend` on each sequence of a batch of one. Queries outside every sequence see nothing."""
    starts_q = cu_seqlens_q.clamp(0, q.shape[1]).cummax(0).values.tolist()
    starts_k = cu_seqlens_k.clamp(0, k.shape[1]).cummax(0).values.tolist()

    def outside(queries: Tensor) -> tuple[Tensor, Tensor]:
        return attend(queries, k[:, :0], v[:, :0], Rule(sinks=rule.sinks))

    parts = [outside(q[:, : starts_q[0]])]
    for i, (rows, cols) in enumerate(zip(pairwise(starts_q), pairwise(starts_k), strict=True)):
        own = of_sequence(rule, i, rows[1] - rows[0], cols[1] - cols[0])
        parts.append(attend(q[:, slice(*rows)], k[:, slice(*cols)], v[:, slice(*cols)], own, i))
    parts.append(outside(q[:, starts_q[-1] :]))
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs, dim=1), torch.cat(lses, dim=2)


def of_sequence(rule: Rule, i: int, q_len: int, k_len: int) -> Rule:
    """With one sequence's part of the slopes, the mask and the bias."""

    def part(x: Tensor | None, rank: int) -> Tensor | None:
        if x is None:
            return None
        x = x[(None,) * (rank - x.ndim)]
        x = x[min(i, len(x) - 1), None]
        for dim, length in zip(range(2, rank), (q_len, k_len), strict=False):
            x = x.index_select(
                dim, torch.arange(length, device=x.device).clamp(max=x.shape[dim] - 1)
            )
        return x

    mask = rule.attn_mask if rule.attn_mask is None else _unpacked(rule.attn_mask)
    slopes, bias = part(rule.alibi_slopes, 2), part(rule.bias, 4)
    return replace(rule, alibi_slopes=slopes, attn_mask=part(mask, 4), bias=bias)


def seen_keys(q_len: int, k_len: int, rule: Rule, device: torch.device) -> Tensor:
    """(1, k_len): those that some query sees. The rule may have one mask, of 2 dimensions."""
    return _visible(_distance(q_len, k_len, rule.causal, device), rule).any(0, keepdim=True)


def _zeroed(tokens: Tensor, valid: Tensor | None) -> Tensor:
    return tokens if valid is None else tokens.where(valid.bool()[:, :, None, None], 0)


def _distance(q_len: int, k_len: int, causal: Causal, device: torch.device) -> Tensor:
    """How far each key lies to the right of each query's diagonal."""
    diagonal = torch.arange(q_len, device=device) + (0 if causal == "top_left" else k_len - q_len)
    return torch.arange(k_len, device=device) - diagonal[:, None]


def _scores(q: Tensor, k: Tensor, distance: Tensor, rule: Rule) -> Tensor:
    scale = max(q.shape[3], 1) ** -0.5 if rule.scale is None else float(rule.scale)
    products = rounded_products(q, k, rule.kv_valid, rule.rounding) if rule.rounding else q @ k.mT
    scores = scale * products
    if rule.softcap is not None:
        scores = float(rule.softcap) * (scores / float(rule.softcap)).tanh()
    if rule.bias is not None:
        scores = scores + rule.bias.to(scores.dtype)
    if rule.alibi_slopes is not None:
        scores = scores - rule.alibi_slopes.to(scores.dtype)[..., None, None] * distance.abs()
    return scores


def _visible(distance: Tensor, rule: Rule) -> Tensor:
    visible = distance <= 0 if rule.causal else torch.ones_like(distance, dtype=torch.bool)
    left, right = (None, None) if rule.window is None else rule.window
    if left is not None:
        visible = visible & (-distance <= int(left))
    if right is not None:
        visible = visible & (distance <= int(right))
    if rule.q_valid is not None:
        visible = visible & rule.q_valid.bool()[:, None, :, None]
    if rule.kv_valid is not None:
        visible = visible & rule.kv_valid.bool()[:, None, None, :]
    if (ids := rule.segment_ids) is not None:
        visible = visible & (ids[:, None, :, None] == ids[:, None, None, :])
    if rule.attn_mask is not None and not block_mask.is_flex(rule.attn_mask):
        visible = visible & _unpacked(rule.attn_mask)
    return visible


def _under_functions(scores: Tensor, visible: Tensor, rule: Rule, first_batch: int) -> Tensor:
    """With -inf where they are hidden."""
    if not (rule.score_mod or rule.mask_mod or block_mask.is_flex(rule.attn_mask)):
        return scores.where(visible, -math.inf)
    b, h, q_idx, kv_idx = indices_of(scores.shape, scores.device)
    indices = b + first_batch, h, (q_idx + rule.first_query).clamp(min=0), kv_idx
    if block_mask.is_flex(rule.attn_mask):
        visible = visible & _in_blocks(rule.attn_mask, indices)
    if rule.mask_mod:
        visible = visible & pointwise(rule.mask_mod, *indices)
    if rule.score_mod:  # whose derivative may be NaN where a score is hidden
        given = scores.where(visible, scores.detach())
        scores = pointwise(rule.score_mod, given, *indices).to(scores.dtype)
    return scores.where(visible, -math.inf)


def _in_blocks(mask: Any, indices: Sequence[Tensor]) -> Tensor:
    """What FlexAttention's `BlockMask` leaves visible."""
    (height, width), (_, _, q_idx, kv_idx) = mask.BLOCK_SIZE, indices
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    states = block_mask.block_states(*lists, -(-len(kv_idx) // width))
    state = states[:, :, q_idx // height, kv_idx // width]
    return (state == 2) | ((state == 1) & pointwise(mask.mask_mod, *indices))


def _unpacked(mask: Any) -> Tensor:
    if isinstance(mask, Tensor):
        return mask.bool()
    if block_mask.is_flex(mask):
        shape = *(1, 1, *mask.kv_num_blocks.shape[:-1])[-2:], *mask.seq_lengths
        return _in_blocks(mask, indices_of(shape, mask.kv_indices.device))
    cols = mask.shape[3]  # fewer are stored only if all are the same
    return block_mask.unpack_bits(mask.bits, cols if cols <= 128 * mask.bits.shape[3] else 1)


def merge_attention(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The parts' outputs, weighted by the softmax of their LSEs, and the log-sum-exp of those."""
    outs, lses = (x if isinstance(x, Tensor) else torch.stack(list(x)) for x in (outs, lses))
    wide = torch.promote_types(outs.dtype, lses.dtype)
    absent = lses == -math.inf
    blind = absent.all(dim=0)
    logits = lses.to(wide).masked_fill(absent, -math.inf).masked_fill(blind, 0)
    values = outs.to(wide).masked_fill(absent.mT[..., None], 0)
    out = (logits.softmax(dim=0).mT[..., None] * values).sum(dim=0)
    return out.to(outs.dtype), logits.logsumexp(dim=0).masked_fill(blind, -math.inf)
