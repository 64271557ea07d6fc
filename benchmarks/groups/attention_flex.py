"""`ck.flex_attention` against compiled FlexAttention, with the same functions and block masks.

Block masks are made ahead. "Relative" adds `table[h, clamp(i - j, -128, 128) + 128]`, and the table
has no gradient. "Capped" is `30 * tanh(x / 30)`. "Prefix" is causal, or within a prefix of each
sequence's own length. "Neighbours" sees 8 steps each way on a grid that is 64 wide.

`--also` adds ways through `ck.flash_attention`: `mask_mod` has no block mask, and `builtin` and
`score_mod` are `causal=True` with `softcap` and with the cap as a function.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import cute_kernels as ck
from benchmarks.attention import Shape, uniform_lengths
from benchmarks.groups.attention_masked import compiled_flex
from benchmarks.groups.attention_train import gradients, with_backward
from benchmarks.row import Row, sampled
from cute_kernels.runtime.timing import Call

Functions = tuple[Any, Any]  # For the scores and the mask. Either may be None.
REACH, CAP, GRID, RADIUS = 128, 30, 64, 8


def relative(shape: Shape, device: torch.device) -> Functions:
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(shape.heads, 2 * REACH + 1, generator=generator).to(device, shape.dtype)
    return lambda x, b, h, i, j: x + table[h, torch.clamp(i - j, -REACH, REACH) + REACH], None


def capped(shape: Shape, device: torch.device) -> Functions:
    return lambda x, b, h, i, j: CAP * torch.tanh(x / CAP), lambda b, h, i, j: i >= j


def prefix(shape: Shape, device: torch.device) -> Functions:
    lengths = torch.tensor(uniform_lengths(shape.batch, shape.length // 16, shape.length // 2))
    ends = lengths.to(device)
    return None, lambda b, h, i, j: (i >= j) | (j < ends[b])


def neighbours(shape: Shape, device: torch.device) -> Functions:
    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return ((i // GRID - j // GRID).abs() <= RADIUS) & ((i % GRID - j % GRID).abs() <= RADIUS)

    return None, mask_mod


VARIANTS = {"relative": relative, "capped": capped, "prefix": prefix, "neighbours": neighbours}


def visible_flops(kind: str, shape: Shape) -> float:
    _, mask_mod = VARIANTS[kind](shape, torch.device("cpu"))
    if mask_mod is None or shape.causal:  # The shape itself counts a causal half.
        return shape.flops
    b, j = torch.arange(shape.batch), torch.arange(shape.length, dtype=torch.int32)
    visible: Tensor = mask_mod(b[:, None, None], None, j[:, None], j)
    return shape.flops * int(visible.count_nonzero()) / visible.numel()


def exact(
    kind: str, shape: Shape, q: Tensor, k: Tensor, v: Tensor, queries: slice = slice(None)
) -> Tensor:
    """In fp32, for the given queries. The tensors may hold only the last sequences and heads."""
    score_mod, mask_mod = VARIANTS[kind](shape, q.device)
    b, h, j = (torch.arange(n, device=q.device) for n in (shape.batch, shape.heads, shape.length))
    indices = b[-len(q) :, None, None, None], h[-q.shape[2] :, None, None], j[queries, None], j
    scores = torch.einsum("bqhd,bkhd->bhqk", q[:, queries].float() / q.shape[3] ** 0.5, k.float())
    scores = score_mod(scores, *indices) if score_mod else scores
    scores = scores.where(mask_mod(*indices), -torch.inf) if mask_mod else scores
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float())


def flex_row(kind: str, shape: Shape) -> Row:
    name, length, queries = kind + " causal" * shape.causal, shape.length, sampled(shape.length)

    @cache
    def arguments(device: torch.device) -> tuple[Any, BlockMask | None]:
        score_mod, mask_mod = VARIANTS[kind](shape, device)
        batch = shape.batch if kind == "prefix" else None
        return score_mod, mask_mod and create_block_mask(
            mask_mod, batch, None, length, length, device
        )

    def through(function: Callable[[], Call], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        qkv = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return cast(Tensor, function()(*qkv, *arguments(q.device))).transpose(1, 2)

    def by_mask_mod(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        score_mod, blocks = arguments(q.device)
        mask_mod = None if blocks is None else blocks.mask_mod
        return ck.flash_attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)

    optional: dict[str, Call] = {"mask_mod": by_mask_mod}
    if kind == "capped":
        optional["builtin"] = partial(ck.flash_attention, causal=True, softcap=CAP)
        softcap = capped(shape, torch.device("cpu"))[0]
        optional["score_mod"] = partial(ck.flash_attention, causal=True, score_mod=softcap)
    return Row(
        name=f"{name} b{shape.batch} s{length} h{shape.heads} d{shape.dim}",
        make_inputs=shape.make_inputs,
        ours={"ours": partial(through, lambda: ck.flex_attention)},
        optional=optional,
        peers={"flex": partial(through, compiled_flex)},
        expected=partial(exact, kind, shape, queries=queries),
        sample=lambda out: out[:, queries],
        flops=visible_flops(kind, shape),
        bytes=shape.bytes,
    )


def training(forward: Row, kind: str, shape: Shape) -> Row:
    row = with_backward(forward, shape, partial(exact, kind, shape))
    optional = {mode: partial(gradients, call) for mode, call in forward.optional.items()}
    return replace(row, name=f"{forward.name} train", optional=cast(dict[str, Call], optional))


SHAPES = {
    "relative": Shape(4, 4096, 16, 16, 64, causal=False),
    "capped": Shape(2, 8192, 16, 16, 128, causal=True),
    "prefix": Shape(4, 4096, 16, 16, 128, causal=False),
    "neighbours": Shape(4, 4096, 16, 16, 128, causal=False),
}
ROWS = [flex_row(*case) for case in SHAPES.items()]
ROWS += [training(row, *case) for row, case in zip(ROWS, SHAPES.items(), strict=True)]
