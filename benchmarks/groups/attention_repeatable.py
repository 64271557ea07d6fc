"""Attention forward plus backward with `deterministic=True`, on both sides."""

from dataclasses import replace
from functools import partial

from benchmarks.attention import Shape, fa4
from benchmarks.groups.attention_train import gradients, train_row
from benchmarks.row import Row


def repeatable_row(shape: Shape) -> Row:
    row, peer = train_row(shape), partial(fa4, causal=shape.causal, deterministic=True)
    ours = {"ours": row.optional["deterministic"]}
    return replace(row, ours=ours, peers={"fa4": partial(gradients, peer)}, optional={})


ROWS = [
    repeatable_row(Shape(16, 1024, 16, 16, 128, causal=True)),
    repeatable_row(Shape(4, 4096, 32, 32, 64, causal=False)),
    repeatable_row(Shape(2, 8192, 32, 8, 128, causal=True)),
    repeatable_row(Shape(1, 16384, 16, 16, 128, causal=False)),
]
