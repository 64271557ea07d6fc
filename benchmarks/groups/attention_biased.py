"""Biases and dropout, through the SDPA drop-in.

"Learned" is a bias of (1, heads, s, s), with its gradient in training. "Additive" is a causal mask
with padding, of (batch, 1, s, s), that holds 0 and `finfo.min`; its lengths are from s / 2 to s.
Dropout is 0.1.
"""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import cute_kernels as ck
from benchmarks.attention import Shape, uniform_lengths
from benchmarks.groups.attention_masked import compiled_flex
from benchmarks.row import Row, normal
from cute_kernels.runtime.timing import Call, Inputs

DROPOUT = 0.1
BACKENDS = {
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def sdpa(backend: SDPBackend, *inputs: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(*inputs, **options)  # type: ignore[arg-type]


def flex(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    table = bias[0]
    return cast(Tensor, compiled_flex()(q, k, v, lambda score, b, h, i, j: score + table[h, i, j]))


def additive_lengths(shape: Shape) -> list[int]:
    return uniform_lengths(shape.batch, shape.length // 2, shape.length)


def additive_share(shape: Shape) -> float:
    """Of the scores that are visible. A query in the padding sees its whole sequence."""
    scores = sum(n * (n + 1) / 2 + (shape.length - n) * n for n in additive_lengths(shape))
    return scores / (shape.batch * shape.length**2)


def additive_mask(shape: Shape, device: torch.device) -> Tensor:
    lengths = torch.tensor(additive_lengths(shape))
    i = torch.arange(shape.length, device=device)
    hidden = (i > i[:, None]) | (i >= lengths.to(device)[:, None, None, None])
    return torch.zeros_like(hidden, dtype=shape.dtype).masked_fill(
        hidden, torch.finfo(shape.dtype).min
    )


def exact(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float = 0) -> Tensor:
    return (q @ k.mT / q.shape[3] ** 0.5 + bias).softmax(3) @ v


def gradients(attention: Call, trained: int, out_grad: Tensor, *inputs: Tensor) -> Inputs:
    """Of the first `trained` inputs."""
    leaves = [x.detach().requires_grad_() for x in inputs[:trained]]
    return torch.autograd.grad(attention(*leaves, *inputs[trained:]), leaves, out_grad)


def last_head(tensors: Inputs) -> Inputs:
    return tuple(x[:, -1:].float() for x in tensors)


def joined(grads: Inputs) -> Tensor:
    """Each gradient is judged as a whole, by its own scale."""
    longest = max(x.numel() for x in grads)
    return torch.stack([pad(x.flatten(), (0, longest - x.numel())) for x in grads])


def biased_row(kind: str, shape: Shape, *peers: str) -> Row:
    batch, length, heads = shape.batch, shape.length, shape.heads

    def make_inputs() -> Inputs:
        q, k, v = (x.transpose(1, 2) for x in shape.make_inputs())
        if kind == "learned":
            return q, k, v, normal(1, heads, length, length)
        return (q, k, v, additive_mask(shape, q.device)) if kind == "additive" else (q, k, v)

    options: Any = {"dropout_p": DROPOUT} if kind == "dropout" else {}
    return Row(
        name=f"{kind} b{batch} s{length} h{heads} d{shape.dim}",
        make_inputs=make_inputs,
        ours={"ours": partial(ck.scaled_dot_product_attention, **options)},
        peers={x: flex if x == "flex" else partial(sdpa, BACKENDS[x], **options) for x in peers},
        expected=lambda *inputs: exact(*last_head(inputs)),
        sample=lambda out: out[:, -1:],
        flops=shape.flops * (additive_share(shape) if kind == "additive" else 1),
        bytes=shape.bytes,
    )


def train_row(forward: Row, trained: int, *peers: str) -> Row:
    def make_inputs() -> Inputs:
        q, *others = forward.make_inputs()
        return normal(*q.transpose(1, 2).shape).transpose(1, 2), q, *others

    return replace(
        forward,
        name=f"{forward.name} train",
        make_inputs=make_inputs,
        ours={"ours": partial(gradients, forward.ours["ours"], trained)},
        peers={name: partial(gradients, forward.peers[name], trained) for name in peers},
        expected=lambda *inputs: joined(gradients(exact, trained, *last_head(inputs))),
        sample=lambda grads: joined(last_head(grads)),
        flops=forward.flops and 3.5 * forward.flops,
        bytes=forward.bytes and 2 * forward.bytes,
    )


def on_average(row: Row) -> Row:
    """Under dropout, the result's part along the one without it must be that one."""
    known: dict[str, Tensor] = {}

    def expected(*inputs: Tensor) -> Tensor:
        known["exact"] = row.expected(*inputs).flatten()
        return known["exact"].new_ones(1, 1)

    def sample(result: Any) -> Tensor:
        along = row.sample(result).flatten().float() @ known["exact"]
        return (along / known["exact"].square().sum()).view(1, 1)

    return replace(row, expected=expected, sample=sample)


def _shape(batch: int, length: int, heads: int, dim: int) -> Shape:
    return Shape(batch, length, heads, heads, dim, causal=False)


# T5, an AlphaFold-style triangle attention, and Swin's windows.
SIZES = (16, 1024, 12, 64), (256, 384, 4, 32), (4096, 49, 3, 32)
LEARNED = [biased_row("learned", _shape(*x), "efficient", "cudnn", "flex") for x in SIZES]
ADDITIVE = biased_row("additive", _shape(8, 2048, 16, 128), "efficient", "cudnn")
DROPPED = biased_row("dropout", _shape(64, 512, 12, 64), *BACKENDS)
ROWS = [
    *LEARNED,
    ADDITIVE,
    on_average(DROPPED),
    *[train_row(row, 4, "efficient", "flex") for row in LEARNED],
    train_row(ADDITIVE, 3, "efficient", "cudnn"),
    on_average(train_row(DROPPED, 3, *BACKENDS)),
]
