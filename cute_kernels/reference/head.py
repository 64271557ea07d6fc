"""What `linear_cross_entropy` computes. These store the logits."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from cute_kernels.reference.gemm import matmul

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = get_args(Reduction)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: Any = -100,
    reduction: Reduction = "mean",
    label_smoothing: Any = 0.0,
    softcap: Any = None,
    z_loss: Any = 0.0,
    temperature: Any = 1.0,
) -> Tensor:
    """PyTorch's `cross_entropy` over the last dimension, plus `z_loss * logsumexp(logits) ** 2`."""
    logits, target = _logits(x, weight, bias, softcap, temperature), target.long()
    options: Any = {"ignore_index": int(ignore_index), "label_smoothing": float(label_smoothing)}
    losses = cross_entropy(
        logits.view(-1, len(weight)), target.flatten(), reduction="none", **options
    )
    losses, counts = losses.view(target.shape), target != ignore_index
    if z_loss:
        losses = losses + (z_loss * logits.logsumexp(-1) ** 2).where(counts, 0)
    return _reduced(losses, counts, reduction)


def _logits(x: Tensor, weight: Tensor, bias: Any, softcap: Any, temperature: Any) -> Tensor:
    logits = matmul(x, weight.T, bias=bias, out_dtype=torch.promote_types(x.dtype, torch.float32))
    return (logits if softcap is None else softcap * (logits / softcap).tanh()) / temperature


def _reduced(losses: Tensor, counts: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def count_targets(target: Tensor, counts: Tensor, classes: int) -> int:
    """Of those that count. It checks them, with one wait for the device."""
    is_wrong = counts & ((target < 0) | (target >= classes))
    count, wrong = torch.stack([counts.sum(), is_wrong.sum()]).tolist()
    if wrong:
        raise IndexError(
            f"target holds {int(target[is_wrong][0])}; each must be from 0 to {classes - 1}, "
            "or ignore_index"
        )
    return int(count)


def statistics(x: Tensor, weight: Tensor, bias: Any, target: Tensor, *spec: Any) -> Tensor:
    """(3, tokens): the log-sum-exp of all logits but the target's, that one, and the sum of all.

    The weight may be a shard, with the classes from `first` on. An ignored token has zeros.
    """
    ignore_index, first, classes, softcap, temperature, smoothing = spec
    count_targets(target, counts := target != ignore_index, classes)
    logits = _logits(x.where(counts[:, None], 0), weight, bias, softcap, temperature)
    is_target = torch.arange(first, first + len(weight), device=x.device) == target[:, None]
    rest = logits.masked_fill(is_target, -1e30).logsumexp(1)
    total = logits.sum(1) if smoothing else torch.zeros_like(rest)
    return torch.stack([rest, logits.where(is_target, 0).sum(1), total]).where(counts, 0)


def loss_of(found: Tensor, target: Tensor, *terms: Any) -> Tensor:
    """From the `statistics` of all classes. A target that is none of them gives NaN."""
    (rest, picked, total), (ignore_index, classes, smoothing, z_loss, reduction) = found, terms
    losses = plain = softplus(rest - picked, threshold=50)
    if smoothing:
        losses = losses + smoothing * (picked - total / classes)
    if z_loss:
        losses = losses + z_loss * (plain + picked) ** 2
    counts, exists = target != ignore_index, (target >= 0) & (target < classes)
    return _reduced(losses.where(exists, torch.nan).where(counts, 0), counts, reduction)
