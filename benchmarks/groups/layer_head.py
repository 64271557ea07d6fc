"""An output layer and its mean cross entropy, with both gradients: tokens x vocabulary x hidden."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Call, Inputs


def in_torch(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(linear(x, weight).float(), target)


@cache
def compiled() -> Callable[..., Tensor]:
    return torch.compile(in_torch, dynamic=False)


def gradients(loss: Call, x: Tensor, weight: Tensor, target: Tensor) -> Inputs:
    leaves = [y.detach().requires_grad_() for y in (x, weight)]
    return torch.autograd.grad(loss(*leaves, target), leaves)


def per_token(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return ck.linear_cross_entropy(x, weight, target, reduction="none").mean()


def head_row(tokens: int, classes: int, hidden: int) -> Row:
    def make_inputs() -> Inputs:
        x, weight = normal(tokens, hidden), normal(classes, hidden) * hidden**-0.5
        return x, weight, torch.randint(classes, (tokens,), device=x.device)

    def expected(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        """The gradient of some tokens."""
        x, target = x[sampled(tokens)].float(), target[sampled(tokens)]
        return gradients(in_torch, x, weight.float(), target)[0] * (len(x) / tokens)

    return Row(
        name=f"{tokens}x{classes}x{hidden}",
        make_inputs=make_inputs,
        ours={"ours": partial(gradients, ck.linear_cross_entropy)},
        peers={"compile": partial(gradients, lambda *x: compiled()(*x))},
        optional={"per_token": partial(gradients, per_token)},
        expected=expected,
        sample=lambda found: found[0][sampled(tokens)],
        flops=6 * tokens * classes * hidden,
        shows_memory=True,
    )


ROWS = [head_row(8192, 128256, 4096), head_row(16384, 151936, 1024), head_row(16384, 50257, 768)]
