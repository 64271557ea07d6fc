"""Attention under a boolean `attn_mask`.

Our time includes reading the raw mask. FlexAttention gets the rule behind it, and its block mask
for free.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import cute_kernels as ck
from benchmarks.attention import Shape, exact, sdpa, uneven_lengths, window_scores
from benchmarks.groups.attention_train import with_backward
from benchmarks.row import Row, sampled
from cute_kernels.runtime.timing import Call, Inputs

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # Does query i see key j?
SPAN = 1024  # The window, and a document's mean length.


def padding(shape: Shape, device: torch.device) -> Rule:
    lengths = torch.tensor(uneven_lengths(shape), device=device)
    return lambda batch, head, i, j: j < lengths[batch]


def document_ids(shape: Shape) -> Tensor:
    draws = torch.rand(shape.batch, shape.length, generator=torch.Generator().manual_seed(0))
    return (draws < 1 / SPAN).cumsum(1).int()


def documents(shape: Shape, device: torch.device) -> Rule:
    ids = document_ids(shape).to(device)
    return lambda batch, head, i, j: (j <= i) & (ids[batch, i] == ids[batch, j])


def window(shape: Shape, device: torch.device) -> Rule:
    return lambda batch, head, i, j: (j <= i) & (j > i - SPAN)


MASKS = {"padding": padding, "documents": documents, "window": window}


def visible_shares(kind: str, shape: Shape) -> tuple[float, float]:
    """Of the scores, and of the keys."""
    if kind == "padding":
        share = sum(uneven_lengths(shape)) / (shape.batch * shape.length)
        return share, share
    if kind == "window":
        return window_scores(shape.length, SPAN) / shape.length**2, 1
    lengths = [n for ids in document_ids(shape) for n in ids.bincount().tolist()]
    return sum(n * (n + 1) / 2 for n in lengths) / (shape.batch * shape.length**2), 1


@cache
def compiled_flex() -> Call:
    # With fullgraph, too many recompiles raise instead of timing the unfused fallback.
    torch._dynamo.config.recompile_limit = 64  # Each row of each group is one.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def masked_row(kind: str, shape: Shape) -> Row:
    batch, length, queries = shape.batch, shape.length, sampled(shape.length)
    scores, keys = visible_shares(kind, shape)

    def make_inputs() -> Inputs:
        """The mask has size 1 wherever its rule ignores an index."""
        q, k, v = shape.make_inputs()
        indices = (torch.arange(size, device=q.device) for size in (batch, 1, length, length))
        b, h, i, j = (x.view(-1, *[1] * (3 - dim))[(None,) * dim] for dim, x in enumerate(indices))
        return q, k, v, MASKS[kind](shape, q.device)(b, h, i, j)

    @cache
    def block_mask(device: torch.device) -> BlockMask:
        return create_block_mask(MASKS[kind](shape, device), batch, None, length, length, device)

    def ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, deterministic: bool = False) -> Tensor:
        return ck.flash_attention(q, k, v, attn_mask=mask, deterministic=deterministic)

    def flex(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        qkv = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return cast(Tensor, compiled_flex()(*qkv, block_mask=block_mask(q.device))).transpose(1, 2)

    return Row(
        name=f"{kind} b{batch} s{length} h{shape.heads} d{shape.dim}",
        make_inputs=make_inputs,
        ours={"ours": ours},
        peers={
            "efficient": partial(sdpa, backend=SDPBackend.EFFICIENT_ATTENTION),
            "cudnn": partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION),
            "flex": flex,
        },
        expected=partial(exact, queries=queries),
        sample=lambda out: out[:, queries],
        flops=shape.flops * scores,
        bytes=shape.bytes * (shape.heads + keys * shape.kv_heads) / (shape.heads + shape.kv_heads),
    )


def masked_train_row(kind: str, shape: Shape) -> Row:
    forward = masked_row(kind, shape)
    return replace(with_backward(forward, shape), name=f"{forward.name} train")


SHAPES = {
    "padding": Shape(64, 512, 12, 12, 64, causal=False),
    "documents": Shape(2, 8192, 16, 16, 128, causal=False),
    "window": Shape(2, 8192, 16, 16, 128, causal=False),
}
ROWS = [row(*case) for row in (masked_row, masked_train_row) for case in SHAPES.items()]
