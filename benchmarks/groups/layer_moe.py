"""A layer of SwiGLU experts after routing: tokens, hidden size / width, and the choice.

The peers sort, gather, call `torch._grouped_mm` twice and sum. "Train" adds the gradients of the
tokens, both weights and the routing weights.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import silu

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Call, Inputs


def in_torch(x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(w_down), device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w_gate_up.mT, ends).chunk(2, 1)
    rows = torch._grouped_mm(silu(gate) * up, w_down.mT, ends)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (rows[slots].view(*ids.shape, -1) * weights[..., None]).sum(1)


@cache
def compiled() -> Callable[..., Tensor]:
    return torch.compile(in_torch, dynamic=False)


def gradients(layer: Call, *inputs: Tensor) -> Inputs:
    x, w_gate_up, w_down, weights = [inputs[i].detach().requires_grad_() for i in (0, 1, 2, 4)]
    out = layer(x, w_gate_up, w_down, inputs[3], weights)
    return torch.autograd.grad(out, (x, w_gate_up, w_down, weights), inputs[5].to(out.dtype))


def moe_row(tokens: int, hidden: int, width: int, top: int, experts: int, trains: bool) -> Row:
    def make_inputs() -> Inputs:
        layers = normal(experts, 2 * width, hidden), normal(experts, hidden, width)
        weights, ids = normal(tokens, experts).float().topk(top)
        given = normal(tokens, hidden), *[w * w.shape[2] ** -0.5 for w in layers], ids
        return *given, weights.softmax(1).bfloat16(), *[normal(tokens, hidden)] * trains

    def call(layer: Call) -> Call:
        return partial(gradients, layer) if trains else layer

    def expected(*inputs: Tensor) -> Tensor:
        """The output or the tokens' gradient, of some tokens."""
        x, w_gate_up, w_down, *rest = inputs
        x, ids, weights, *dy = (y[sampled(tokens)] for y in (x, *rest))
        out = ck.reference.moe(
            x := x.float().requires_grad_(trains), w_gate_up, w_down, ids, weights
        )
        return torch.autograd.grad(out, x, dy[0].float())[0] if trains else out

    used = min(experts, tokens * top)
    return Row(
        name=f"t{tokens} {hidden}/{width} top{top} of {experts}" + " train" * trains,
        make_inputs=make_inputs,
        ours={"ours": call(ck.moe)},
        peers={"compile": call(lambda *x: compiled()(*x)), "eager": call(in_torch)},
        expected=expected,
        sample=lambda found: (found[0] if trains else found)[sampled(tokens)],
        flops=6 * tokens * top * hidden * width * (1 + 2 * trains),
        bytes=None if trains else 6 * used * hidden * width + 4 * tokens * hidden,
        shows_memory=True,
    )


ROWS = [
    moe_row(16384, 2048, 768, 8, 128, trains=False),
    moe_row(64, 2048, 768, 8, 128, trains=False),
    moe_row(16384, 2048, 768, 8, 128, trains=True),
    moe_row(8192, 4096, 14336, 2, 8, trains=True),
]
