"""The public attention functions, for dense and for packed batches."""

from typing import Any, Literal, SupportsFloat, SupportsIndex, overload

from torch import Tensor

from cute_kernels.attention import for_onnx, ops, plan, scalars
from cute_kernels.attention.arguments import Given, check_offsets, to_extras
from cute_kernels.attention.block_mask.api import BlockMask
from cute_kernels.attention.options import MASKS, Options
from cute_kernels.reference.attention import Causal, Sides
from cute_kernels.runtime.checks import as_float, check_tensors
from cute_kernels.runtime.dispatch import (
    SUBCLASS_RULES,
    autocast,
    exports_onnx,
    is_plain,
    refuse_tangents,
    subclass_rule,
)
from cute_kernels.runtime.torch_internals import is_any_autocast_enabled

_DEFAULTS = {mask: Options(mask, None, False) for mask in MASKS.values()}


@overload
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...


@overload
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...


def flash_attention(  # type: ignore[misc]  # the overloads do not spell out the options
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
    attn_mask: Tensor | BlockMask | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    dropout_p: SupportsFloat = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(softcap(scale * q @ k.T) + bias + alibi) @ v`, with no score ever stored.

    All masks intersect, and True means visible. The output and the LSE are differentiable with
    respect to `q`, `k`, `v`, `bias` and `sinks`.

    Args:
        q, k, v: (batch, seq, heads, dim), fp16 or bf16, at any strides. `k` and `v` may have any
            divisor of `q`'s heads, and `v` its own dim. Dims are at most 256. CPU tensors run
            `reference.flash_attention`, and may also be fp32 or fp64.
        causal: True aligns the last query with the last key; "top_left" the first with the first.
        scale: any finite number; by default `dim ** -0.5`.
        window: (left, right), inclusive distances from that diagonal; None leaves a side open.
        q_valid, kv_valid: (batch, seq) padding masks, bool or 0/1. Padding may hold NaN.
        segment_ids: (batch, seq) integers. A token sees its own segment.
        attn_mask: bool or 0/1, broadcastable to (batch, heads, q_len, k_len); or `prepare_mask`'s
            result for such a tensor.
        bias: fp16, bf16 or fp32, broadcastable likewise. It may hold -inf.
        alibi_slopes: (heads,) or (batch, heads). A score loses its slope times the key's distance
            from the diagonal.
        softcap: a positive `c`, which turns each scaled product `x` into `c * tanh(x / c)`.
        sinks: (heads,), one more logit in each row's denominator.
        dropout_p: the probability of dropping a weight, drawn from torch's generator.
        deterministic: make gradients repeat bit for bit, as `torch.use_deterministic_algorithms`
            also does. The output always does.
        return_lse: also return each row's log-sum-exp, (batch, heads, q_len) in fp32.

    Returns:
        (batch, q_len, heads, v_dim), in `q`'s dimension order in memory. A query that sees no key
        gives 0, and an LSE of -inf.
    """
    options = _options(causal, scale, window, deterministic)
    no_masks = q_valid is None and kv_valid is None and segment_ids is None and attn_mask is None
    plain_scores = bias is None and alibi_slopes is None and softcap is None and sinks is None
    if not (no_masks and plain_scores and dropout_p == 0):
        given = Given(
            q_valid=q_valid,
            kv_valid=kv_valid,
            segment_ids=segment_ids,
            attn_mask=attn_mask,
            bias=bias,
            alibi_slopes=alibi_slopes,
            softcap=softcap,
            sinks=sinks,
            dropout_p=dropout_p,
        )
        out, lse = _attend(*_operands(q, k, v), options, given, return_lse)
    elif is_plain(q, k, v):
        out, lse = plan.run(q, k, v, options, return_lse)
    elif exports_onnx() or (SUBCLASS_RULES and subclass_rule("attention", q, k, v)):
        out, lse = _attend(*_operands(q, k, v), options, Given(), return_lse)
    else:
        out, lse = ops.flash_attention(*_operands(q, k, v), *options.flat())
    return (out, lse) if return_lse else out


@overload
def flash_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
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
    **options: Any,
) -> tuple[Tensor, Tensor]: ...


def flash_attention_varlen(  # type: ignore[misc]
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
    alibi_slopes: Tensor | None = None,
    softcap: SupportsFloat | None = None,
    sinks: Tensor | None = None,
    dropout_p: SupportsFloat = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attention` on each of several sequences that lie end to end.

    Args:
        q, k, v: (tokens, heads, dim).
        cu_seqlens_q, cu_seqlens_k: (sequences + 1,) integers on `q`'s device. Sequence `i` has the
            tokens from offset `i` up to offset `i + 1`, and may be empty.
        max_seqlen_q, max_seqlen_k: upper bounds on the lengths. The kernels do not need them.

    Returns:
        (tokens, heads, v_dim), and with `return_lse` the LSE as (heads, tokens). Tokens outside
        every sequence give 0 and -inf.
    """
    options = _options(causal, scale, window, deterministic)
    q, k, v = _operands(q, k, v)
    if not q.ndim == k.ndim == v.ndim == 3:
        raise ValueError(
            f"q has shape {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}; "
            "each must have 3 dimensions, (tokens, heads, dim)"
        )
    check_offsets(q, cu_seqlens_q, cu_seqlens_k)
    scalars.check_bound("max_seqlen_q", max_seqlen_q)
    scalars.check_bound("max_seqlen_k", max_seqlen_k)
    given = Given(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout_p=dropout_p,
    )
    out, lse = _attend(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), options, given, return_lse)
    # The gradient of `squeeze`, unlike that of indexing, is a view.
    return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)


def _options(causal: Any, scale: Any, window: Any, deterministic: Any) -> Options:
    mask = MASKS.get(causal)
    if mask is None:
        raise ValueError(f'causal is {causal!r}; it must be False, True or "top_left"')
    if scale is None and window is None and not deterministic:
        return _DEFAULTS[mask]  # to spare a plain call's host time
    if scale is not None and type(scale) is not float:
        scale = as_float("scale", scale)
    left, right = (None, None) if window is None else scalars.window_sides(window)
    return Options(mask, scale, bool(deterministic), left, right)


def _operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_tensors(q=q, k=k, v=v)
    refuse_tangents("flash_attention", q=q, k=k, v=v)
    if not is_any_autocast_enabled():
        return q, k, v
    return autocast(q), autocast(k), autocast(v)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, given: Given, return_lse: bool
) -> tuple[Tensor, Tensor]:
    plan.validate(q, k, v)
    if SUBCLASS_RULES and (rule := subclass_rule("attention", q, k, v, *given)):
        return rule(q, k, v, options, given)
    if exports_onnx():
        return for_onnx.attend(q, k, v, options, given)
    extras = to_extras(q, k, given)
    options = options._replace(extras=extras)
    if is_plain(q, k, v, *[x for x in extras if x is not None and isinstance(x, Tensor)]):
        return plan.run(q, k, v, options, return_lse)
    return ops.flash_attention(q, k, v, *options.flat())
