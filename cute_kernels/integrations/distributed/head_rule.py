"""`linear_cross_entropy` on DTensors, split by tokens or by classes.

The ranks that share a token's classes exchange three numbers for it, and no logit or weight.
"""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.head import api, ops
from cute_kernels.integrations.distributed.split import Labels, Operand, Split, reduced
from cute_kernels.reference.head import loss_of

CLASSES = "classes"
_HINT = "linear_cross_entropy takes Replicate, Partial, or Shard of the tokens or of the classes"


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, *rest: Any
) -> Tensor:
    (spec, z_loss, reduction), shape = rest, tuple(target.shape)
    labels = tuple(f"dimension {i} of the tokens" for i in range(len(shape)))
    operands = [Operand("x", x, (*labels, None)), Operand("weight", weight, (CLASSES, None))]
    operands += [Operand("target", target, labels)]
    operands += [] if bias is None else [Operand("bias", bias, (CLASSES,))]
    split = Split(operands, {**dict(zip(labels, shape, strict=True)), CLASSES: spec.classes}, _HINT)
    x, weight, target, *others = map(split.local, operands)
    bias = others[0] if others else None
    if split.axes(CLASSES):
        found = _statistics(split, (x, weight, bias, target), spec, (labels, shape))
        terms = spec.ignore_index, spec.classes, spec.smoothing, z_loss
        losses = split.result(
            loss_of(found, target.long(), *terms, "none"), labels, shape, is_reduced=True
        )
    elif reduction == "none":
        losses = split.result(api.on_one_device(x, weight, bias, target, *rest), labels, shape)
    else:
        losses = split.result(
            api.on_one_device(x, weight, bias, target, spec, z_loss, "sum"), (), ()
        )
    if reduction == "none":
        return losses
    total = reduced(losses.sum())  # type: ignore[arg-type]
    if reduction == "sum":
        return total
    counts = split.result(target.long() != spec.ignore_index, labels, shape, is_reduced=True)
    return total / reduced(counts.sum())  # type: ignore[arg-type]


def _statistics(split: Split, local: tuple, spec: ops.Spec, tokens: tuple[Labels, Any]) -> Tensor:
    """Of all classes. Each rank adds its own to one place of a sum."""
    (x, weight, bias, target), axes = local, split.axes(CLASSES)
    ranks, first = split.ranks(axes), split.span(spec.classes, axes)[0]
    if spec.classes < ranks * ranks:  # DTensor may leave the last rank none
        raise ValueError(
            f"weight has {spec.classes} classes; {ranks} ranks need {ranks**2} or more"
        )
    inputs = x.reshape(target.numel(), x.shape[-1]), weight, bias, target.long().flatten()
    own = ops.statistics(*inputs, *spec._replace(first=first)).view(3, *target.shape)
    place = split.span(ranks, axes)[0]
    spread = torch.stack([own if i == place else torch.zeros_like(own) for i in range(ranks)])
    labels, shape = (None, None, *tokens[0]), (ranks, 3, *tokens[1])
    found = reduced(split.result(spread, labels, shape)).to_local()
    return torch.cat([found[:, :1].logsumexp(0), found[:, 1:].sum(0)])
