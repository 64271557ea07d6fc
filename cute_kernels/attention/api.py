"""The public attention functions, for dense and for packed batches."""

from collections.abc import Sequence
from typing import Any, Literal, SupportsFloat, SupportsIndex, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from cute_kernels.attention import forward
from cute_kernels.attention.block_mask.api import BlockMask
from cute_kernels.attention.block_mask.flex import FlexBlockMask, as_function, check_fit
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kernels.quantized.config import MAX_DIM
from cute_kernels.attention.options import (
    as_bits,
    attend_with_functions,
    check_offsets,
    checked,
    common,
)
from cute_kernels.attention.quantized import op as quantized
from cute_kernels.reference.attention import Causal, Precision, Sides
from cute_kernels.reference.block_mask import is_flex
from cute_kernels.reference.pointwise import MaskMod, ScoreMod
from cute_kernels.runtime.checks import as_count, as_float, check_tensors
from cute_kernels.runtime.dispatch import autocast, is_plain, refuse_onnx
from cute_kernels.runtime.op import Op


class ScoreOptions(TypedDict, total=False):
    """Those that every attention function takes."""

    causal: Causal
    scale: SupportsFloat | None
    window: Sides | None
    attn_mask: Tensor | BlockMask | FlexBlockMask | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    softcap: SupportsFloat | None
    sinks: Tensor | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    batch_invariant: bool


class TrainingOptions(ScoreOptions, total=False):
    dropout_p: SupportsFloat
    deterministic: bool
    precision: Precision | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    out_dtype: torch.dtype | None


class AttentionOptions(TrainingOptions, total=False):
    q_valid: Tensor | None
    kv_valid: Tensor | None
    segment_ids: Tensor | None


class VarlenOptions(TrainingOptions, total=False):
    max_seqlen_q: SupportsIndex | None
    max_seqlen_k: SupportsIndex | None


@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> Tensor: ...


@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]: ...


@overload
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[AttentionOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...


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
    attn_mask: Tensor | BlockMask | FlexBlockMask | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    dropout_p: SupportsFloat = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Precision | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(softcap(scale * q @ k.T) + bias + alibi) @ v`, with no score ever stored.

    All masks intersect, and True means visible. The output and the LSE are differentiable with
    respect to `q`, `k`, `v`, `bias`, `sinks` and the tensors that `score_mod` captures.

    Args:
        q, k, v: (batch, seq, heads, dim), fp16 or bf16, at any strides. `k` and `v` may have any
            divisor of `q`'s heads, and `v` its own dim. Dims are at most 512. CPU tensors run
            `reference.flash_attention`, and may also be fp32 or fp64.
        causal: True aligns the last query with the last key; "top_left" the first with the first.
        scale: any finite number; by default `dim ** -0.5`.
        window: (left, right), inclusive distances from that diagonal; None leaves a side open.
        q_valid, kv_valid: (batch, seq) padding masks, bool or 0/1. Padding may hold NaN.
        segment_ids: (batch, seq) integers. A token sees its own segment.
        attn_mask: bool or 0/1, broadcastable to (batch, heads, q_len, k_len); or `prepare_mask`'s
            result for such a tensor; or FlexAttention's `BlockMask`.
        bias: fp16, bf16 or fp32, broadcastable likewise. It may hold -inf.
        alibi_slopes: (heads,) or (batch, heads). A score loses its slope times the key's distance
            from the diagonal.
        softcap: a positive `c`, which turns each scaled product `x` into `c * tanh(x / c)`.
        sinks: (heads,), one more logit in each row's denominator.
        dropout_p: the probability of dropping a weight, drawn from torch's generator.
        deterministic: make gradients repeat bit for bit, as `torch.use_deterministic_algorithms`
            also does. The output always does.
        return_lse: also return each row's log-sum-exp, (batch, heads, q_len) in fp32.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` replaces each score, after the changes
            above. It is pointwise PyTorch, and may index tensors that it captures.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)`, written likewise, is True for what is visible.
        precision: "int8" or "fp8" rounds the products' operands to 8 bits, for head dims up to 256.
            There is no gradient then. 8-bit `q` or `k` imply it.
        q_scale, k_scale, v_scale: fp32, for an input that is int8 or e4m3 already. Each broadcasts
            to its tensor's shape with a dim of 1.
        out_dtype: with a precision, fp16 or bf16. By default that of a 16-bit input, else bf16.
        batch_invariant: run this one call as inside `batch_invariant()`.

    Returns:
        (batch, q_len, heads, v_dim), in `q`'s dimension order in memory. A query that sees no key
        gives 0, and an LSE of -inf.
    """
    fields = common(causal, scale, window, deterministic)
    no_masks = q_valid is None and kv_valid is None and segment_ids is None and attn_mask is None
    plain_scores = bias is None and alibi_slopes is None and softcap is None and sinks is None
    no_functions, scales = score_mod is None and mask_mod is None, (q_scale, k_scale, v_scale)
    narrow = _in_8_bits(q, scales, precision, out_dtype)
    is_usual = dropout_p == 0 and not (narrow or batch_invariant)
    if no_masks and plain_scores and no_functions and is_usual:
        if is_plain(q, k, v):
            return (forward.op.run if return_lse else forward.op.run_first)(q, k, v, *fields)
        return attend(autocast(q), autocast(k), autocast(v), fields, return_lse)
    options = Options(
        *fields,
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
        dropout_p=as_float("dropout_p", dropout_p),
        batch_invariant=batch_invariant or None,
    )
    if narrow:
        return _attend_in_8_bits((q, k, v), (scales, precision, out_dtype), options, return_lse)
    return attend(*operands(q, k, v), options, return_lse)


@overload
def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[VarlenOptions],
) -> Tensor: ...


@overload
def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[VarlenOptions],
) -> tuple[Tensor, Tensor]: ...


@overload
def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[VarlenOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...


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
    attn_mask: Tensor | BlockMask | FlexBlockMask | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    dropout_p: SupportsFloat = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Precision | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    batch_invariant: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attention` on each of several sequences that lie end to end.

    Args:
        q, k, v: (tokens, heads, dim).
        cu_seqlens_q, cu_seqlens_k: (sequences + 1,) integers on `q`'s device. Sequence `i` has the
            tokens from offset `i` up to offset `i + 1`, and may be empty.
        max_seqlen_q, max_seqlen_k: upper bounds on the lengths. The kernels do not need them.
        attn_mask, bias: broadcastable to (sequences, heads, queries, keys), where tokens count from
            the start of their sequence. `queries` and `keys` are at least the longest lengths.

    Returns:
        (tokens, heads, v_dim), and with `return_lse` the LSE as (heads, tokens). Tokens outside
        every sequence give 0 and -inf.
    """
    fields = common(causal, scale, window, deterministic)
    check_tensors(q=q, k=k, v=v)
    if not q.ndim == k.ndim == v.ndim == 3:
        raise ValueError(
            f"q has shape {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}; "
            "each must have 3 dimensions, (tokens, heads, dim)"
        )
    check_offsets(q, cu_seqlens_q, cu_seqlens_k)
    check_bound("max_seqlen_q", max_seqlen_q)
    check_bound("max_seqlen_k", max_seqlen_k)
    refuse_onnx("flash_attention_varlen", "use flash_attention with segment_ids")
    options = Options(
        *fields,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        attn_mask=as_bits(attn_mask),
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        score_mod=score_mod,
        mask_mod=mask_mod,
        dropout_p=as_float("dropout_p", dropout_p),
        batch_invariant=batch_invariant or None,
    )
    if _in_8_bits(q, scales := (q_scale, k_scale, v_scale), precision, out_dtype):
        results = _attend_in_8_bits((q, k, v), (scales, precision, out_dtype), options, return_lse)
    else:
        q, k, v = autocast(q), autocast(k), autocast(v)
        results = attend(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), options, return_lse)
    # The gradient of `squeeze`, unlike that of indexing, is a view.
    return (results[0].squeeze(0), results[1].squeeze(0)) if return_lse else results.squeeze(0)


def check_bound(name: str, value: Any) -> None:
    """A bound that nothing uses may also stay on the device, as `lengths.max()` does."""
    if not isinstance(value, Tensor) or value.ndim != 0 or value.is_floating_point():
        as_count(name, value)


def operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_tensors(q=q, k=k, v=v)
    return autocast(q), autocast(k), autocast(v)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Sequence[Any],
    return_lse: bool,
    out: Tensor | None = None,
) -> Any:
    """Takes `Options` as a caller gave them, or only their `common` fields."""
    op, tensors = forward.op, [q, k, v]
    if isinstance(options, Options):
        if _has_functions(options):
            forward.check_qkv(q, k, v)
            results = _attend_with_functions(op, tensors, options, out)
            return results if return_lse else results[0]
        options = fields_of(q, k, v, options)
        tensors += [x for x in options if isinstance(x, Tensor)]
    if out is not None:
        return op.into(out, q, k, v, *options, first_only=not return_lse)
    if is_plain(*tensors):
        return op.run(q, k, v, *options) if return_lse else op.run_first(q, k, v, *options)
    results = op(q, k, v, *options)
    return results if return_lse else results[0]


def _has_functions(options: Options) -> bool:
    return (
        options.score_mod is not None or options.mask_mod is not None or is_flex(options.attn_mask)
    )


def _attend_with_functions(op: Op, tensors: Sequence[Any], options: Options, out: Any) -> Any:
    """`tensors` are the op's first arguments, whose shapes have been checked."""
    q, k, mask_mod = tensors[0], tensors[1], options.mask_mod
    blocks = options.attn_mask if is_flex(options.attn_mask) else None
    fields = checked(q, k, options if blocks is None else options._replace(attn_mask=None))
    if blocks is not None:
        check_fit("attn_mask", blocks, q, k.shape[1])
        mask_mod = as_function(blocks, mask_mod)
    return attend_with_functions(op, tensors, fields, out, options.score_mod, mask_mod)


def _in_8_bits(q: Any, scales: tuple[Any, ...], precision: Any, out_dtype: Any) -> bool:
    """Or whether an argument asks for that, and is to be refused."""
    is_given = precision is not None or out_dtype is not None
    has_scales = scales[0] is not None or scales[1] is not None or scales[2] is not None
    return is_given or has_scales or getattr(q, "dtype", None) is torch.float8_e4m3fn


def _attend_in_8_bits(
    inputs: Sequence[Tensor], given: tuple[Any, ...], options: Options, return_lse: bool
) -> Any:
    """Packed `inputs` gain their batch here."""
    check_tensors(q=inputs[0], k=inputs[1], v=inputs[2])
    inputs = [x if x.itemsize == 1 else autocast(x) for x in inputs]
    own = quantized.checked(inputs, *given)
    q, k, v = inputs if options.cu_seqlens_q is None else [x.unsqueeze(0) for x in inputs]
    forward.check_shapes(q, k, v, most=MAX_DIM)
    if _has_functions(options):
        results = _attend_with_functions(quantized.op, (q, k, v, *own), options, None)
    else:
        results = quantized.op(q, k, v, *own, *checked(q, k, options))
    return results if return_lse else results[0]


def fields_of(
    q: Tensor, k: Tensor, v: Tensor, options: Options, heads_first: bool = False
) -> Sequence[Any]:
    """The op's arguments after `v`. All is checked before anything is converted."""
    forward.check_qkv(q, k, v, heads_first)
    return checked(q, k, options, heads_first)
