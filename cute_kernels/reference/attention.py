"""What `flash_attention` and `merge_attention` compute."""

import math
from collections.abc import Sequence
from typing import Literal, SupportsFloat

import torch
from torch import Tensor


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | Literal["top_left"] = False,
    scale: SupportsFloat | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.T) @ v` on (batch, seq, heads, dim), with every score in memory."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else float(scale)
    group = q.shape[2] // max(k.shape[2], 1)
    q, k, v = (t.transpose(1, 2).to(wide) for t in (q, k, v))
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)

    hidden = _hidden(q.shape[2], k.shape[2], causal, q.device)
    # A row of nothing but -inf would make NaN, so such rows are left unmasked and zeroed after.
    blind = hidden.all(dim=1, keepdim=True)
    with torch.autocast(q.device.type, enabled=False):
        scores = (scale * (q @ k.mT)).masked_fill(hidden & ~blind, -math.inf)
        out = (scores.softmax(dim=3) @ v).masked_fill(blind, 0).transpose(1, 2).to(dtype)
    if not return_lse:
        return out
    return out, scores.logsumexp(dim=3).masked_fill(blind[:, 0], -math.inf)


def _hidden(q_len: int, k_len: int, causal: bool | str, device: torch.device) -> Tensor:
    diagonal = {False: k_len, True: k_len - q_len, "top_left": 0}[causal]
    return torch.ones(q_len, k_len, dtype=torch.bool, device=device).triu(diagonal + 1)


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
