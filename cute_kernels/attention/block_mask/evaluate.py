"""A mask function's values as a packed mask: for `prepare_mask`, and for heads that share them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.block_mask import lists
from cute_kernels.attention.kernels.config import CELL, GROUP, EvaluateKernel
from cute_kernels.attention.kernels.params import Options
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.pointwise.api import CAPTURES_SCHEMA, captures_key, check_sizes, for_launch, split
from cute_kernels.reference import block_mask as reference
from cute_kernels.reference.pointwise import indices_of
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, shared

MIN_SHARERS = 8  # heads, counting those of all sequences, that have the same mask
MAX_BYTES = 0.25  # of the bits, for each byte of q


def packed_results(batch: int, heads: int, rows: int, cols: int) -> list[Result]:
    """The bits and the cells."""
    groups, cells = ceil_div(cols, GROUP), (ceil_div(rows, CELL), ceil_div(cols, CELL))
    if torch.compiler.is_exporting() and not (type(rows) is type(cols) is int):
        # A tracer asks of each size whether it is 1. For a count of blocks, the answer would tie
        # the program to lengths on one side of a block's, so these counts are left unknown.
        unknown = torch.library.get_ctx().new_dynamic_size
        groups, cells = unknown(), (unknown(), unknown())
    return [
        Result((batch, heads, rows, groups, 4), torch.int32),
        Result((batch, heads, *cells), torch.uint8),
    ]


@dataclass(frozen=True)
class SharedBits:
    """Evaluates a call's `mask_mod` once, where the kernels would for each head."""

    kernel: Callable[..., None]
    extent: tuple[int, int]  # batch and heads

    @staticmethod
    def of(gpu: Gpu, q: Tensor, k: Tensor, options: Options) -> "SharedBits | None":
        """For (batch, seq, heads, dim). None unless many heads share few bits."""
        if options.mask_mod is None or not (options.cu_seqlens_q is options.mask_bits is None):
            return None
        batch, _, heads, dim = q.shape
        extent = lists.function_extent(batch, heads, options)
        sharers = batch * heads // (extent[0] * extent[1])
        if (
            sharers < MIN_SHARERS
            or rounded(k.shape[1]) / 8 > MAX_BYTES * sharers * dim * q.itemsize
        ):
            return None
        kernel = compiler.load(EvaluateKernel(options.mask_mod, gpu.arch), gpu.target)
        return SharedBits(kernel, extent)

    def like(self, options: Options, q: Tensor) -> Options:
        """What the call's kernels are then planned for."""
        bits, cells = (x.new(q) for x in packed_results(*self.extent, 1, 1))
        return options._replace(mask_mod=None, mask_bits=bits, mask_cells=cells)

    def apply(self, options: Options, q: Tensor, k: Tensor, heads_first: bool) -> Options:
        q_len, k_len = q.shape[1 + heads_first], k.shape[1 + heads_first]
        bits, cells = (x.new(q) for x in packed_results(*self.extent, q_len, k_len))
        self.kernel(bits, cells, k_len, options.mask_mod)
        return options._replace(mask_bits=bits, mask_cells=cells)


def _prepare(
    gpu: Gpu, bits: Tensor, cells: Tensor, beside: Tensor, shape: Any, *rest: Any
) -> Launch:
    check_sizes("mask_mod", *shape)
    kernel = compiler.load(EvaluateKernel(rest[0], gpu.arch), gpu.target)

    def launch(bits: Tensor, cells: Tensor, beside: Tensor, shape: Any, *rest: Any) -> None:
        kernel(bits, cells, shape[3], for_launch(split(rest[:1], *rest[1:])[0]))

    return shared(launch)


def _reference(beside: Tensor, shape: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    mask = split(rest[:1], *rest[1:])[0](*indices_of(shape, beside.device)).expand(*shape)
    return reference.pack_bits(mask), reference.classify_cells(mask)


# `beside` is any tensor on the mask's device.
evaluate_mask = define_op(
    "evaluate_mask",
    f"(Tensor beside, SymInt[] shape, str? mask_mod=None, {CAPTURES_SCHEMA}) -> (Tensor, Tensor)",
    key=lambda beside, shape, *rest: (beside.device, *shape, captures_key(*rest)),
    likeness=lambda beside, shape, *rest: (beside.device, *map(rounded, shape), rest[0]),
    check=lambda beside, shape, *rest: packed_results(*shape),
    prepare=_prepare,
    reference=_reference,
)
