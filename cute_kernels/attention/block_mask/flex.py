"""FlexAttention's `BlockMask`, as a mask function.

Its lists alone decide which blocks are hidden and which are full, and its own function decides
within the partial ones.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from cute_kernels.attention.kernels.config import FULL, PARTIAL, MarkKernel
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.reference import block_mask as reference
from cute_kernels.reference.pointwise import MaskMod
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, shared


class FlexBlockMask(Protocol):
    """`torch.nn.attention.flex_attention.BlockMask`."""

    seq_lengths: tuple[int, int]
    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None
    full_kv_indices: Tensor | None
    BLOCK_SIZE: tuple[int, int]
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def shape_of(mask: FlexBlockMask) -> tuple[int, ...]:
    """(batch, heads, queries, keys)."""
    return *(1, 1, *mask.kv_num_blocks.shape[:-1])[-2:], *mask.seq_lengths


def check_fit(name: str, mask: FlexBlockMask, q: Tensor, k_len: int) -> None:
    """`q` is (batch, seq, heads, dim)."""
    (batch, q_len, heads, _), shape = q.shape, shape_of(mask)
    if shape[0] not in (1, batch) or shape[1] not in (1, heads) or shape[2:] != (q_len, k_len):
        raise ValueError(
            f"{name} was made for (batch, heads, q_len, k_len) = {shape}; it must be "
            f"{(batch, heads, q_len, k_len)}, where the first two may also be 1"
        )
    if mask.kv_indices.device != q.device:
        raise ValueError(
            f"{name} is on {mask.kv_indices.device}; it must be on the inputs' device, {q.device}"
        )


def as_function(mask: FlexBlockMask, other: MaskMod | None = None) -> MaskMod:
    """Intersected with the `other`."""
    (batch, heads, _, k_len), (height, width) = shape_of(mask), mask.BLOCK_SIZE
    lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
    # One column to spare, or a tracer would ask whether there is only one.
    states = mark_blocks(*lists, ceil_div(k_len, width) + 1)
    own = mask.mask_mod

    def visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        at = 0 if batch == 1 else b, 0 if heads == 1 else h, q_idx // height, kv_idx // width
        state = states[at]
        seen = (state == FULL) | ((state == PARTIAL) & own(b, h, q_idx, kv_idx))
        return seen if other is None else seen & other(b, h, q_idx, kv_idx)

    # A mask without elements has no state to read.
    return visible if states.numel() else own


def _check(counts: Tensor, *rest: Any) -> list[Result]:
    return [Result((*(1, 1, *counts.shape)[-3:], rest[-1]), torch.uint8)]


def _prepare(gpu: Gpu, *values: Any) -> Launch:
    kernel = compiler.load(MarkKernel(), gpu.target)
    return shared(lambda states, *arguments: kernel(states, *reference.block_lists(*arguments[:4])))


mark_blocks = define_op(
    "mark_blocks",
    "(Tensor counts, Tensor indices, Tensor? full_counts, Tensor? full_indices, SymInt cols) "
    "-> Tensor",
    likeness=lambda counts, indices, *rest: (
        counts.device,
        counts.numel() > 0,
        indices.numel() > 0,
    ),
    check=_check,
    constant=lambda counts, indices, *rest: None if indices.numel() else [0],
    prepare=_prepare,
    reference=reference.block_states,
    no_onnx="pass the mask as a tensor",
)
