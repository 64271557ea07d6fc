"""Attention over a sharded sequence, with K and V passed around a ring of ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cute_kernels.integrations.distributed import steps
from cute_kernels.integrations.distributed.agreement import Facts, agreed
from cute_kernels.integrations.distributed.call import Call
from cute_kernels.integrations.distributed.links import GroupLink
from cute_kernels.integrations.distributed.schedule import Layout, Schedule
from cute_kernels.integrations.distributed.steps import Keys, Queries, Results, Settings
from cute_kernels.runtime.autograd import is_zero
from cute_kernels.runtime.invariance import MODE, refuse

_OPTIONS = ("causal", "scale", "q_valid", "kv_valid", "softcap", "deterministic")


@torch.compiler.disable
def ring_attention(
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
    """`flash_attention` on a sequence that `group` shares, for this rank's queries. Differentiable.

    Args:
        q, k, v: this rank's tokens, as `shard_sequence` gives them: (batch, seq, heads, dim).
        group: by default, all ranks. Each must make the call, and run its backward.
        layout: the one given to `shard_sequence`. "zigzag" balances causal work.
        check_ranks: compare the ranks' shapes, dtypes and options first, which makes the host wait
            for the device. It must be the same on every rank.
        options: `causal`, `scale`, `softcap` and `deterministic`; and `q_valid` and `kv_valid`,
            for this rank's tokens.
    """

    def check() -> tuple[Call, Facts]:
        if MODE.is_on:
            refuse("ring_attention", "it cuts the keys by the length; use all_to_all_attention")
        call = Call.of("ring_attention", (q, k, v), layout, options, _OPTIONS)
        if call.options.causal != "none":
            _check_causal(call)
        return call, call.facts("ring_attention", return_lse)

    call = agreed(check, group, check_ranks)
    place, causal = (
        (dist.get_rank(group), dist.get_world_size(group)),
        call.options.causal != "none",
    )
    schedule = Schedule(*place, q.shape[1], causal, layout)
    deterministic = call.options.deterministic or torch.are_deterministic_algorithms_enabled()
    settings = Settings(call.options.scale, call.options.softcap, deterministic)
    masks = call.options.q_valid, call.options.kv_valid
    out, lse = _Ring.apply(call.q, call.k, call.v, *masks, schedule, settings, group)
    return (out, lse) if return_lse else out


def _check_causal(call: Call) -> None:
    q_len, k_len = call.q.shape[1], call.k.shape[1]
    if q_len != k_len:
        raise ValueError(f"a causal ring needs as many queries as keys, not {q_len} and {k_len}")
    call.check_halves()


class _Ring(torch.autograd.Function):
    """Saves only this rank's tensors: the backward passes the keys around again."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        q, k, v, q_valid, kv_valid, ctx.schedule, ctx.settings, ctx.group = inputs
        link = GroupLink(Keys(k, v, kv_valid), ctx.group)
        out, lse = steps.forward(ctx.schedule, Queries(q, q_valid), link, ctx.settings)
        # Autograd would forbid writing to a view that was made in here.
        out, lse = out.detach(), lse.detach()
        ctx.save_for_backward(q, k, v, q_valid, kv_valid, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "ring_attention has no second derivative, so its backward takes no create_graph"
            )
        q, k, v, q_valid, kv_valid, out, lse = ctx.saved_tensors
        # Repacked here, a broadcast gradient is not repacked again for every block.
        dout = torch.zeros_like(out) if is_zero(dout) else dout.contiguous()
        results = Results(out, dout, lse, None if is_zero(dlse) else dlse)
        link = GroupLink(Keys(k, v, kv_valid), ctx.group)
        gradients = steps.backward(ctx.schedule, Queries(q, q_valid), link, ctx.settings, results)
        return *gradients, *[None] * 5
