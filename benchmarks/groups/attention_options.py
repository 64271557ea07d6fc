"""Forward with one option, against FlashAttention-4's own. A padded batch is against our varlen."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.attention import (
    Shape,
    exact,
    fa4,
    fa4_varlen,
    forward_row,
    uneven_lengths,
    window_scores,
)
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Call, Inputs

SOFTCAP = 5.0  # Low enough to change the result, so that the check can tell.


def option_row(name: str, shape: Shape, ours: Call, peer: Call, expected: Call) -> Row:
    return replace(
        forward_row(shape),
        name=f"{name} {shape.name}",
        ours={"ours": partial(ours, causal=shape.causal)},
        peers={"fa4": partial(peer, causal=shape.causal)},
        expected=partial(expected, causal=shape.causal, queries=sampled(shape.length)),
    )


def window_row(shape: Shape, keys: int) -> Row:
    sides = keys - 1, 0
    ours, peer = partial(ck.flash_attention, window=sides), partial(fa4, window_size=sides)
    row = option_row(f"window {keys}", shape, ours, peer, partial(exact, left=keys - 1))
    return replace(
        row, flops=shape.flops * window_scores(shape.length, keys) / (shape.length**2 / 2)
    )


def softcap_row(shape: Shape) -> Row:
    calls = (partial(call, softcap=SOFTCAP) for call in (ck.flash_attention, fa4, exact))
    return option_row("softcap", shape, *calls)


def sinks_row(shape: Shape) -> Row:
    def taking(keyword: str, call: Call) -> Call:
        return lambda q, k, v, sinks, **options: call(q, k, v, **{keyword: sinks}, **options)

    ours, peer = taking("sinks", ck.flash_attention), taking("learnable_sink", fa4)
    return replace(
        option_row("sinks", shape, ours, peer, taking("sinks", exact)),
        make_inputs=lambda: (*shape.make_inputs(), 3 + normal(shape.heads).float()),
    )


def packed_inputs(padded: Inputs, lengths: list[int]) -> Inputs:
    """The real tokens of q, k and v end to end, and their offsets."""
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=padded[0].device)
    return *(torch.cat([x[b, :n] for b, n in enumerate(lengths)]) for x in padded), offsets


def varlen_row(shape: Shape, own_lengths: list[int] | None = None) -> Row:
    lengths, causal = own_lengths or uneven_lengths(shape), shape.causal
    parts = [replace(shape, batch=1, length=length) for length in lengths]
    options = {"causal": causal, "max_seqlen_q": max(lengths), "max_seqlen_k": max(lengths)}

    def call(fn: Call, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, **modes: bool) -> Any:
        return fn(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options, **modes)

    def expected(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        sequences = zip(*(x[None].split(lengths, 1) for x in (q, k, v)), lengths, strict=True)
        return torch.cat([exact(*x, causal=causal, queries=sampled(n))[0] for *x, n in sequences])

    return Row(
        name=f"varlen {shape.name}",
        make_inputs=lambda: packed_inputs(shape.make_inputs(), lengths),
        ours={"ours": partial(call, ck.flash_attention_varlen)},
        peers={"fa4": partial(call, fa4_varlen)},
        expected=expected,
        sample=lambda out: torch.cat([x[sampled(len(x))] for x in out.split(lengths)]),
        flops=sum(part.flops for part in parts),
        bytes=sum(part.bytes for part in parts),
    )


def padded_row(shape: Shape) -> Row:
    """The inputs are the padded batch and its mask, then the same tokens packed."""
    lengths, varlen = uneven_lengths(shape), varlen_row(shape)

    def make_inputs() -> Inputs:
        padded = shape.make_inputs()
        valid = torch.arange(shape.length) < torch.tensor(lengths)[:, None]
        return *padded, valid.to(padded[0].device), *packed_inputs(padded, lengths)

    def ours(q: Tensor, k: Tensor, v: Tensor, valid: Tensor, *packed: Tensor) -> Tensor:
        return ck.flash_attention(q, k, v, causal=shape.causal, q_valid=valid, kv_valid=valid)

    return Row(
        name=f"padded {shape.name}",
        make_inputs=make_inputs,
        ours={"ours": ours},
        peers={"varlen": lambda *inputs: varlen.ours["ours"](*inputs[4:])},
        expected=lambda *inputs: varlen.expected(*inputs[4:]),
        sample=lambda out: varlen.sample(
            packed_inputs((out,), lengths)[0] if out.ndim == 4 else out
        ),
        flops=varlen.flops,
        bytes=varlen.bytes,
    )


ROWS = [
    varlen_row(Shape(8, 4096, 16, 16, 128, causal=True)),
    varlen_row(Shape(16, 2048, 32, 32, 64, causal=False)),
    window_row(Shape(2, 8192, 16, 16, 128, causal=True), keys=1024),
    softcap_row(Shape(4, 4096, 16, 16, 128, causal=True)),
    sinks_row(Shape(4, 4096, 16, 16, 128, causal=True)),
    padded_row(Shape(64, 512, 12, 12, 64, causal=False)),
    padded_row(Shape(8, 4096, 16, 16, 128, causal=True)),
]
