"""Attention over a sharded sequence, by trading tokens for heads and back."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cute_kernels.attention.kernels.params import Options
from cute_kernels.integrations.distributed.agreement import Facts, agreed
from cute_kernels.integrations.distributed.call import Call
from cute_kernels.integrations.distributed.part import attend_part
from cute_kernels.integrations.distributed.schedule import Layout
from cute_kernels.integrations.distributed.sequence import gathered, joined, stacked

_BY_TOKEN = ("q_valid", "kv_valid", "segment_ids")
_BY_HEAD = ("alibi_slopes", "sinks")
_NUMBERS = ("causal", "scale", "window", "softcap", "dropout_p", "deterministic")


@torch.compiler.disable
def all_to_all_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    layout: Layout = "zigzag",
    return_lse: bool = False,
    check_ranks: bool = True,
    **options: Any,
) -> Any:
    """As `ring_attention`, but each rank attends over the whole sequence with some of the heads.

    The number of ranks must divide the heads of `q`.

    Args:
        options: those of `flash_attention`, except `attn_mask`, `bias` and functions. Padding masks
            and `segment_ids` are for this rank's tokens; `alibi_slopes` and `sinks` for all heads.
    """

    def check() -> tuple[Call, Facts]:
        supported = (*_NUMBERS, *_BY_TOKEN, *_BY_HEAD)
        call = Call.of("all_to_all_attention", (q, k, v), layout, options, supported)
        call.check_halves()
        _check_heads(q.shape[2], dist.get_world_size(group))
        return call, call.facts("all_to_all_attention", return_lse)

    call = agreed(check, group, check_ranks)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    outgoing = [_by_head(x, ranks) for x in (call.q, call.k, call.v)]
    q, k, v = (joined(x, 1, layout) for x in _Exchange.apply(group, *outgoing))
    out, lse = attend_part(q, k, v, _for_own_heads(call, group), rank)
    outgoing = [stacked(out, ranks, 1, layout)]
    if return_lse:
        outgoing.append(stacked(lse, ranks, 2, layout))
    outs, *lses = _Exchange.apply(group, *outgoing)
    out = torch.cat(outs.unbind(), 2)
    return (out, torch.cat(lses[0].unbind(), 1)) if return_lse else out


class _Exchange(torch.autograd.Function):
    """Sends entry r of each tensor's first dimension to rank r.

    The tensors share one node, so every rank's backward makes the same calls in the same order.
    """

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup | None, *tensors: Tensor) -> Any:
        ctx.group, results = group, [tensor.new_empty(tensor.shape) for tensor in tensors]
        for result, tensor in zip(results, tensors, strict=True):
            dist.all_to_all_single(result, tensor.contiguous(), group=group)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, *_Exchange.apply(ctx.group, *gradients)


def _check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise ValueError(
            f"q has {heads} heads, which {ranks} ranks cannot share equally; "
            "ring_attention takes any number"
        )


def _by_head(x: Tensor, ranks: int) -> Tensor:
    """Each rank's heads, along a new first dimension. Too few KV heads are repeated."""
    heads = math.lcm(x.shape[2], ranks)
    if heads != x.shape[2]:
        x = x.repeat_interleave(heads // x.shape[2], dim=2)
    return x.unflatten(2, (ranks, heads // ranks)).movedim(2, 0)


def _for_own_heads(call: Call, group: dist.ProcessGroup | None) -> Options:
    count, changed = call.q.shape[2] // dist.get_world_size(group), {}
    for name, x in call.options._asdict().items():
        if x is not None and name in _BY_TOKEN:
            changed[name] = gathered(x, group, 1, call.layout)
        elif x is not None and name in _BY_HEAD:
            changed[name] = x.narrow(-1, count * dist.get_rank(group), count)
    return call.options._replace(**changed)
