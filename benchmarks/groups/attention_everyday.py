"""Shapes off the usual grid: short prompts, cross-attention, odd head dims, small windows.

Packed lengths are uniform from 16 to 512, and causal. "Train" is forward plus backward.
"""

from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.attention import Shape, exact, forward_row, uniform_lengths
from benchmarks.groups.attention_options import varlen_row
from benchmarks.groups.attention_train import gradients, in_blocks, with_backward
from benchmarks.row import Row
from cute_kernels.runtime.timing import Inputs


def dense_row(shape: Shape) -> Row:
    return replace(forward_row(shape), name=shape.long_name)


def dense_train_row(shape: Shape) -> Row:
    return replace(with_backward(forward_row(shape), shape), name=f"{shape.long_name} train")


def packed_row(shape: Shape, lengths: list[int]) -> Row:
    name = f"{len(lengths)} packed to {max(lengths)} h{shape.heads}/{shape.kv_heads} d{shape.dim}"
    return replace(varlen_row(shape, lengths), name=name)


def packed_train_row(shape: Shape, lengths: list[int]) -> Row:
    forward = packed_row(shape, lengths)

    def last_group(tensors: Inputs) -> Inputs:
        """The last KV head, with the query heads that share it, as a batch of one."""
        return tuple(x[None, :, -(x.shape[1] // shape.kv_heads) :].float() for x in tensors)

    def attention(*qkv: Tensor) -> Tensor:
        sequences = zip(*(x.split(lengths, 1) for x in qkv), strict=True)
        return torch.cat([exact(*x, causal=shape.causal) for x in sequences], 1)

    return replace(
        with_backward(forward, shape),
        name=f"{forward.name} train",
        expected=lambda *inputs: in_blocks(gradients(attention, *last_group(inputs[:4]))),
        sample=lambda grads: in_blocks(last_group(grads)),
    )


SHORT_PROMPT = Shape(1, 512, 32, 8, 128, causal=True)
PROMPT = Shape(1, 2048, 32, 8, 128, causal=True)
TO_TEXT = Shape(16, 4096, 8, 8, 40, causal=False, own_keys=77, dtype=torch.float16)
IMAGE = Shape(2, 4096, 8, 8, 40, causal=False, dtype=torch.float16)
PATCHES = Shape(32, 1024, 16, 16, 72, causal=False)
WINDOWS = Shape(2048, 64, 4, 4, 32, causal=False)
LATENT = Shape(2, 4096, 32, 32, 192, causal=True, own_v_dim=128)
PACKED = Shape(64, 512, 32, 8, 128, causal=True), uniform_lengths(64, 16, 512)
ROWS = [
    *map(dense_row, (SHORT_PROMPT, PROMPT, TO_TEXT, IMAGE, PATCHES, WINDOWS, LATENT)),
    packed_row(*PACKED),
    *map(dense_train_row, (PROMPT, TO_TEXT, PATCHES, WINDOWS, LATENT)),
    packed_train_row(*PACKED),
]
