"""Attention on DTensors: split by batch and by head."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.block_mask.api import BlockMask, prepare_mask
from cute_kernels.attention.forward import check_qkv
from cute_kernels.attention.kernels.params import OPTIONS, Options
from cute_kernels.attention.options import with_rank
from cute_kernels.integrations.distributed.part import attend_part
from cute_kernels.integrations.distributed.split import Labels, Operand, Split, broadcast_labels

BATCH, HEADS = "batch", "heads"  # as the table of options names them
_TOKENS: Labels = (BATCH, None, HEADS, None)
_SCORES: Labels = (BATCH, HEADS, None, None)
_HINT = (
    "attention takes Replicate, Partial, or Shard of a batch or head dimension that does not "
    "broadcast. To split a sequence, use ring_attention or all_to_all_attention"
)


def attention(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    """Takes over the op, for a dense or a packed call."""
    check_qkv(q, k, v)
    options, sizes = Options(*fields), {BATCH: q.shape[0], HEADS: q.shape[2]}
    queries, keys, values = (Operand(*each, _TOKENS) for each in (("q", q), ("k", k), ("v", v)))
    others = {
        name: Operand(_caller_name(name), x, broadcast_labels(x.shape, OPTIONS[name].dims, sizes))
        for name, x in zip(options._fields, options, strict=True)
        if isinstance(x, Tensor)
    }
    split = Split([queries, keys, values, *others.values()], sizes, _HINT)
    parts = split.local(queries), _grouped(split, keys), _grouped(split, values)
    options = options._replace(**{name: split.local(x) for name, x in others.items()})
    out, lse = attend_part(*parts, options, split.index)
    batch, q_len, heads, _ = q.shape
    return (
        split.result(out, _TOKENS, (batch, q_len, heads, v.shape[3]), like=q),
        split.result(lse, _SCORES[:3], (batch, heads, q_len)),
    )


def prepared_mask(mask: Tensor) -> BlockMask:
    """Takes over `prepare_mask`. The bits and cells are placed as the mask is."""
    mask = with_rank(mask, 4)
    operand = Operand("attn_mask", mask, _SCORES)
    split = Split([operand], {BATCH: mask.shape[0], HEADS: mask.shape[1]}, _HINT)
    local = prepare_mask(split.local(operand))

    def placed(tensor: Tensor) -> Tensor:
        tensor = tensor.expand(*local.shape[:2], *tensor.shape[2:]).contiguous()
        return split.result(tensor, _SCORES, (*mask.shape[:2], *tensor.shape[2:]))

    return BlockMask(tuple(mask.shape), placed(local.bits), placed(local.cells))


def _caller_name(name: str) -> str:
    return name.replace("mask_", "attn_mask.")


def _grouped(split: Split, operand: Operand) -> Tensor:
    """The heads of K or V that this rank's query heads read."""
    heads, kv_heads = split.sizes[HEADS], operand.tensor.shape[2]
    if heads in (0, kv_heads):
        return split.local(operand)
    axes = split.own_axes(operand, 2)
    if kv_heads % split.ranks(axes):
        raise ValueError(
            f"{operand.name} has {kv_heads} heads for the {heads} of q, so {split.ranks(axes)} "
            "ranks cannot each hold whole groups; replicate its heads, or shard them evenly"
        )
    held = split.local(operand, whole=HEADS)
    group, first = heads // kv_heads, split.span(kv_heads, axes)[0]
    start, end = (head - first * group for head in split.span(heads, split.axes(HEADS)))
    low, high = start // group, -(-end // group)
    if high - low <= 1 or (start % group == 0 and end % group == 0):
        return held[:, :, low:high]
    # Unequal parts of several groups: each query head gets a copy of its own.
    return held.index_select(2, torch.arange(start, end, device=held.device) // group)
