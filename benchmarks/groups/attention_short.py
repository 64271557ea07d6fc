"""Few queries on many keys.

The bool mask is (batch, 1, 1, keys) and hides 99 keys of left padding. Its rows call the SDPA
drop-in, against the kernel that PyTorch chooses.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import cute_kernels as ck
from benchmarks.attention import Shape, exact, forward_row
from benchmarks.row import Row
from cute_kernels.runtime.timing import Inputs

PADDING = 99


def short_row(shape: Shape) -> Row:
    return replace(forward_row(shape), name=shape.long_name, expected=exact, sample=lambda out: out)


def masked_row(shape: Shape) -> Row:
    """The inputs are (batch, heads, seq, dim), as a model's cache has them."""
    is_grouped = shape.heads != shape.kv_heads

    def make_inputs() -> Inputs:
        q, k, v = (x.transpose(1, 2).contiguous() for x in shape.make_inputs())
        valid = torch.arange(shape.keys, device=q.device) >= PADDING
        return q, k, v, valid.repeat(shape.batch, 1, 1, 1)

    def expected(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return exact(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)

    return Row(
        name=f"{shape.long_name} bool mask",
        make_inputs=make_inputs,
        ours={"ours": partial(ck.scaled_dot_product_attention, enable_gqa=is_grouped)},
        peers={"torch": partial(scaled_dot_product_attention, enable_gqa=is_grouped)},
        expected=expected,
        sample=lambda out: out.transpose(1, 2),
        flops=shape.flops,
        bytes=shape.bytes,
    )


ROWS = [
    short_row(Shape(1, 17, 8, 8, 128, causal=False, own_keys=131072)),
    short_row(Shape(1, 64, 32, 8, 128, causal=False, own_keys=32768)),
    short_row(Shape(16, 48, 64, 8, 64, causal=False, own_keys=4096)),
    masked_row(Shape(1, 1, 32, 8, 128, causal=False, own_keys=4096)),
    masked_row(Shape(1, 1, 32, 32, 128, causal=False, own_keys=32768)),
]
