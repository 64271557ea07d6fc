"""What the attention kernels compute from their own arguments, rounding where they do."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch

from cute_kernels.attention.block_mask.api import unpack_bits
from cute_kernels.attention.kernels.params import OPEN
from cute_kernels.reference import dropout


def check_options(q, k, window, options):
    batch, q_len, heads, _ = q.shape
    k_len = k.shape[1]
    assert all(type(x) is int and 0 <= x <= OPEN for x in window) and window.bottom_right <= 1
    assert options.block_lists is None
    assert (options.cu_seqlens_q is None) == (options.cu_seqlens_k is None)
    assert (options.mask_bits is None) == (options.mask_cells is None)
    assert (options.seed is None) == (options.dropout_p is None)
    assert options.seed is None or (type(options.dropout_p) is float and 0 < options.dropout_p <= 1)
    assert options.softcap is None or (type(options.softcap) is float and options.softcap > 0)
    assert options.segment_ids is None or q_len == k_len
    if options.cu_seqlens_q is not None:
        assert batch == 1 and options.q_valid is options.kv_valid is options.segment_ids is None
        assert options.bias is options.mask_bits is None, "this mock has none for packed sequences"
        batch = len(options.cu_seqlens_q) - 1
    kinds = {
        "cu_seqlens_q": ([torch.int32], (batch + 1,)),
        "cu_seqlens_k": ([torch.int32], (batch + 1,)),
        "q_valid": ([torch.uint8], (batch, q_len)),
        "kv_valid": ([torch.uint8], (batch, k_len)),
        "segment_ids": ([torch.int32], (batch, q_len)),
        "mask_bits": ([torch.int32], (batch, heads, q_len, -(-k_len // 128), 4)),
        "mask_cells": ([torch.uint8], (batch, heads, -(-q_len // 64), -(-k_len // 64))),
        "bias": ([torch.float16, torch.bfloat16, torch.float32], (batch, heads, q_len, k_len)),
        "alibi_slopes": ([torch.float32], (batch, heads)),
        "sinks": ([torch.float32], (heads,)),
        "seed": ([torch.int64], (1,)),
    }
    for name, (dtypes, shape) in kinds.items():
        if (tensor := getattr(options, name)) is not None:
            assert tensor.dtype in dtypes and tensor.numel() and not tensor.is_neg(), name
            assert all(n in (1, full) for n, full in zip(tensor.shape, shape, strict=True)), name


class Problem(NamedTuple):
    """A dense batch or one packed sequence. Tensors are fp32, (batch, heads, rows, cols)."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scores: torch.Tensor  # -inf where hidden
    slope: object  # of the softcap
    gain: object  # of dropout


def forward(q, k, v, out, lse, scale, window, options):
    sums = torch.full(q.transpose(1, 2).shape[:3], -math.inf)
    out.zero_()
    for rows, _, p in _problems(q, k, v, scale, window, options):
        blind = (p.scores == -math.inf).all(3, keepdim=True)
        logits = p.scores
        if options.sinks is not None:
            logits = torch.cat([logits, options.sinks[:, None, None].expand(blind.shape)], 3)
        weights = (logits - logits.amax(3, keepdim=True)).exp().masked_fill(blind, 0)
        total = weights.sum(3, keepdim=True).clamp(min=1)
        kept = (weights[..., : p.k.shape[2]] * (p.gain != 0)).to(out.dtype).float()
        out[:, rows] = (kept @ p.v / total * p.gain.max()).transpose(1, 2)
        sums[..., rows] = logits.logsumexp(3).masked_fill(blind[..., 0], -math.inf)
    if lse.numel():
        lse.copy_(sums)


def backward(tensors, scale, window, options):
    """Writes dq, dk and dv, and returns the gradients of the scores and of the sinks."""
    q, k, v, out, dout, lse, dlse, dq, dk, dv = tensors

    def rounded(x):
        return x.to(q.dtype).float()

    group, blind = q.shape[2] // k.shape[2], lse == -math.inf
    out, dout = (_heads_first(t).masked_fill(blind[..., None], 0) for t in (out, dout))
    delta = ((out * dout).sum(3) - (dlse if dlse.numel() else 0)).masked_fill(blind, 0)
    for gradient in dq, dk, dv:
        gradient.zero_()
    dscores = None
    for rows, cols, p in _problems(q, k, v, scale, window, options):
        hidden, incoming = p.scores == -math.inf, dout[:, :, rows]
        weights = (p.scores - lse[..., rows, None]).exp().masked_fill(hidden, 0)
        dscores = weights * (incoming @ p.v.mT * p.gain - delta[..., rows, None])
        dscores = dscores.masked_fill(hidden, 0)
        dproducts = rounded(dscores * p.slope)
        dq[:, rows] = (dproducts @ p.k * scale).transpose(1, 2)
        per_head = dproducts.mT @ p.q * scale, rounded(weights * p.gain).mT @ incoming
        for gradient, each in zip((dk, dv), per_head, strict=True):
            gradient[:, cols] = rounded(each).unflatten(1, (-1, group)).sum(2).transpose(1, 2)
    if options.sinks is None:
        return dscores, None
    shares = (options.sinks[:, None] - lse).exp().masked_fill(blind, 0)
    return dscores, -(shares * delta).sum((0, 2))


def _heads_first(tensor):
    return tensor.float().transpose(1, 2).contiguous()


def _problems(q, k, v, scale, window, options):
    """Yields the rows, the columns and the `Problem` of each part that has scores."""
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], dim=2) for t in (k, v))
    if options.cu_seqlens_q is None:
        yield slice(None), slice(None), _problem(q, k, v, scale, window, options, 0)
        return
    spans = (
        [slice(*ends) for ends in pairwise(offsets.clamp(min=0).tolist())]
        for offsets in (options.cu_seqlens_q, options.cu_seqlens_k)
    )
    for i, (rows, cols) in enumerate(zip(*spans, strict=True)):
        own, slopes = (q[:, rows], k[:, cols], v[:, cols]), options.alibi_slopes
        seen = (
            options if slopes is None else options._replace(alibi_slopes=slopes[[i % len(slopes)]])
        )
        if own[0].numel() and own[1].numel():
            yield rows, cols, _problem(*own, scale, window, seen, i)


def _problem(q, k, v, scale, window, options, first_batch):
    q, k, v = map(_heads_first, (q, k, v))
    q_len, k_len = q.shape[2], k.shape[2]
    diagonal = torch.arange(q_len)[:, None] + window.bottom_right * (k_len - q_len)
    offset = torch.arange(k_len) - diagonal
    hidden = (offset < -window.left) | (offset > window.right)
    if options.q_valid is not None:
        padding = options.q_valid[:, None, :, None] == 0
        q, hidden = q.masked_fill(padding, 0), hidden | padding
    if options.kv_valid is not None:
        padding = options.kv_valid[:, None, :, None] == 0
        k, v, hidden = k.masked_fill(padding, 0), v.masked_fill(padding, 0), hidden | padding.mT
    if options.segment_ids is not None:
        ids = options.segment_ids[:, None, :, None]
        hidden = hidden | (ids != ids.mT)
    if options.mask_bits is not None:
        hidden = hidden | ~unpack_bits(options.mask_bits, k_len)

    scores, slope, gain = q @ k.mT * scale, 1, torch.ones(())
    if options.softcap is not None:
        squashed = (scores / options.softcap).tanh()
        scores, slope = options.softcap * squashed, 1 - squashed**2
    if options.bias is not None:
        scores = scores + options.bias
    if options.alibi_slopes is not None:
        scores = scores - options.alibi_slopes[..., None, None] * offset.abs()
    if (p := options.dropout_p) is not None:
        gain = dropout.kept(options.seed, p, scores.shape, first_batch) * (p < 1 and 1 / (1 - p))
    return Problem(q, k, v, scores.masked_fill(hidden, -math.inf), slope, gain)
