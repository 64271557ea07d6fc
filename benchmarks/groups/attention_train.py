"""Attention forward plus backward."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn.functional import pad

from benchmarks.attention import SHAPES, Shape, exact, forward_row
from benchmarks.row import Row, normal
from cute_kernels.runtime.timing import Call, Inputs


def gradients(attention: Call, *inputs: torch.Tensor) -> Inputs:
    # Fresh leaves: autograd ties a leaf to a stream, and a capture runs on its own.
    q, k, v, out_grad, *masks = inputs
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    return torch.autograd.grad(attention(*leaves, *masks), leaves, out_grad)


def in_blocks(grads: Inputs) -> torch.Tensor:
    """One token's gradient can cancel to nothing, so 64 tokens are judged together."""
    width = max(grad.shape[3] for grad in grads)
    whole = [pad(x, (0, width - x.shape[3], 0, 0, 0, -x.shape[1] % 64)) for x in grads]
    return torch.cat([x.transpose(1, 2).reshape(-1, 64 * width) for x in whole])


def with_backward(forward: Row, shape: Shape, formula: Call | None = None) -> Row:
    """`forward` takes q, k, v and perhaps a mask. `formula` is `exact` for the last group."""
    ours = forward.ours["ours"]
    # Backward is five products: the scores, dQ and dK over `dim`, dP and dV over `v_dim`.
    backward_width = 3 * shape.dim + 2 * shape.v_dim

    def make_inputs() -> Inputs:
        q, k, v, *masks = forward.make_inputs()
        return q, k, v, normal(*q.shape[:-1], shape.v_dim).to(q.dtype), *masks

    def last_group(tensors: Inputs) -> Inputs:
        """The last sequence's last KV head, with the query heads that share it."""
        return tuple(x[-1:, :, -(x.shape[2] // shape.kv_heads) :].float() for x in tensors)

    def expected(*inputs: torch.Tensor) -> torch.Tensor:
        last = *last_group(inputs[:4]), *(mask[-1:] for mask in inputs[4:])
        return in_blocks(gradients(formula or partial(exact, causal=shape.causal), *last))

    return replace(
        forward,
        make_inputs=make_inputs,
        ours={"ours": partial(gradients, ours)},
        optional={"deterministic": partial(gradients, partial(ours, deterministic=True))},
        peers={name: partial(gradients, call) for name, call in forward.peers.items()},
        expected=expected,
        sample=lambda grads: in_blocks(last_group(grads)),
        flops=forward.flops and forward.flops * (1 + backward_width / (shape.dim + shape.v_dim)),
        bytes=forward.bytes and 2 * forward.bytes,
    )


def train_row(shape: Shape) -> Row:
    return with_backward(forward_row(shape), shape)


ROWS = [train_row(shape) for shape in SHAPES]
