"""`ck.linear` and the SDPA drop-in against PyTorch's own, without a CUDA graph.

An attention row is named by its batch, queries x keys, heads and head dim. A linear row of such a
name projects that attention's tokens by a square weight. "Masked" has a bool padding mask of
(batch, 1, 1, keys), and "full mask" a causal one with padding, of (batch, 1, queries, keys).
"Train" is the forward and `torch.autograd.grad`. In the row of new shapes the input's rows count up
from 1000, and each contender meets each length once.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import cute_kernels as ck
from benchmarks.attention import exact
from benchmarks.eager import run_times, wall_times
from benchmarks.row import Arguments, Row, normal, sampled
from cute_kernels.runtime.timing import ROUNDS, Call, Inputs

FIRST_LENGTH = 1000
NEW_LENGTHS = 32  # in each round


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    dim: int

    @property
    def name(self) -> str:
        return f"b{self.batch} {self.queries}x{self.keys} h{self.heads} d{self.dim}"


def exact_linear(*inputs: Tensor) -> Tensor:
    return functional.linear(*(tensor.float() for tensor in inputs))


def exact_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    return exact(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask).transpose(1, 2)


def linear_row(name: str, *shapes: tuple[int, ...]) -> Row:
    """`shapes` are those of the input, the weight and perhaps the bias."""
    return Row(
        name=f"linear {name}",
        make_inputs=lambda: tuple(normal(*shape) for shape in shapes),
        ours={"ours": ck.linear},
        peers={"torch": functional.linear},
        expected=exact_linear,
        sample=lambda out: out,
        eager=wall_times,
    )


def attention_row(kind: str, sizes: Sizes) -> Row:
    batch, queries, keys, heads, dim = sizes

    def make_inputs() -> Inputs:
        q, k, v = (normal(batch, heads, length, dim) for length in (queries, keys, keys))
        if kind == "plain":
            return q, k, v
        valid = torch.arange(keys, device=q.device) < keys - keys // 5
        if kind == "masked":
            return q, k, v, valid.repeat(batch, 1, 1, 1)
        return q, k, v, valid.repeat(batch, 1, queries, 1).tril()

    return Row(
        name=f"{kind} {sizes.name}",
        make_inputs=make_inputs,
        ours={"ours": ck.scaled_dot_product_attention},
        peers={"torch": functional.scaled_dot_product_attention},
        expected=exact_attention,
        sample=lambda out: out,
        eager=wall_times,
    )


def train_row(forward: Row, out_shape: tuple[int, ...], batches: slice = slice(None)) -> Row:
    """The inputs are the output's gradient, the leaves and the masks. `batches` are checked."""

    def gradients(function: Call, out_grad: Tensor, leaves: Inputs, masks: Inputs) -> Inputs:
        return torch.autograd.grad(function(*leaves, *masks), leaves, out_grad)

    def make_inputs() -> Arguments:
        inputs = forward.make_inputs()
        leaves = tuple(x.requires_grad_() for x in inputs if x.is_floating_point())
        return normal(*out_shape), leaves, inputs[len(leaves) :]

    def expected(out_grad: Tensor, leaves: Inputs, masks: Inputs) -> Tensor:
        leaves = tuple(x.detach()[batches].float().requires_grad_() for x in leaves)
        masks = tuple(mask[batches] for mask in masks)
        return as_rows(gradients(forward.expected, out_grad[batches].float(), leaves, masks))

    def as_rows(grads: Inputs) -> Tensor:
        """One token's gradient can cancel to nothing, so each tensor is judged as a whole."""
        return pad_sequence([grad.flatten() for grad in grads], batch_first=True)

    return replace(
        forward,
        name=f"{forward.name} train",
        make_inputs=make_inputs,
        ours={name: partial(gradients, call) for name, call in forward.ours.items()},
        peers={name: partial(gradients, call) for name, call in forward.peers.items()},
        expected=expected,
        sample=lambda grads: as_rows(tuple(grad[batches] for grad in grads)),
    )


def attention_train_row(kind: str, sizes: Sizes) -> Row:
    out_shape = sizes.batch, sizes.heads, sizes.queries, sizes.dim
    return train_row(attention_row(kind, sizes), out_shape, sampled(sizes.batch))


def new_length_times(contenders: Mapping[str, Call], inputs: Arguments) -> dict[str, float]:
    x, weight = inputs
    for call in contenders.values():  # Loading the kernel is no part of meeting a new length.
        call(x[: FIRST_LENGTH - 1], weight)
    firsts = range(FIRST_LENGTH, len(x), NEW_LENGTHS)
    runs = [[(x[: first + i], weight) for i in range(NEW_LENGTHS)] for first in firsts]
    return run_times(contenders, runs)


def new_lengths_row(n: int, k: int) -> Row:
    """The result is checked at the first length beyond the timed ones."""
    row = linear_row(
        f"{n}x{k}, new rows each call", (FIRST_LENGTH + ROUNDS * NEW_LENGTHS, k), (n, k)
    )
    return replace(row, eager=new_length_times)


SMALL = Sizes(1, 128, 128, 4, 64)
TOKENS, WEIGHT, BIAS = (1, 128, 256), (256, 256), (256,)
ROWS = [
    linear_row(SMALL.name, TOKENS, WEIGHT),
    train_row(linear_row(SMALL.name, TOKENS, WEIGHT), TOKENS),
    train_row(linear_row(f"{SMALL.name} bias", TOKENS, WEIGHT, BIAS), TOKENS),
    *(
        make_row(kind, SMALL)
        for kind in ("plain", "masked", "full mask")
        for make_row in (attention_row, attention_train_row)
    ),
    attention_row("plain", Sizes(1, 1, 1024, 32, 64)),
    new_lengths_row(1024, 256),
    attention_train_row("plain", Sizes(64, 256, 256, 16, 72)),
    attention_train_row("plain", Sizes(16, 4096, 77, 10, 64)),
    attention_train_row("plain", Sizes(8192, 16, 16, 8, 64)),
]
