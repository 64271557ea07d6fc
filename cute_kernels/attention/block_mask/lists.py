"""What must happen on the device before a kernel can run under the masks that read tensors."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.kernels.config import ListKernel
from cute_kernels.attention.kernels.params import BLOCK_SPARSE, OPTIONS, Features, Options
from cute_kernels.device.program import parse
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name

LISTED_KEYS = 512  # from here on, it pays to look for the blocks that a bias hides

_features = cache(Features.of)


def features_of(options: Options, k_len: int, cached: bool = False) -> Features:
    programs = options.score_mod or "", options.mask_mod or ""
    if options.bias is None:
        return _features(options.names, "", *programs)
    features = _features(options.names, dtype_name(options.bias.dtype), *programs)
    return features.having("block_lists") if reads_bias(features, k_len, cached) else features


def reads_bias(features: Features, k_len: int, cached: bool = False) -> bool:
    """Whether the lists leave out the blocks that a bias hides. A function may undo that."""
    is_ragged = cached or "cu_seqlens_q" in features
    return (
        "bias" in features and k_len >= LISTED_KEYS and not (is_ragged or "score_mod" in features)
    )


def _listed(features: Features, k_len: int, cached: bool) -> Features:
    """The options that the lists depend on."""
    biased = ("bias", "floors") * reads_bias(features, k_len, cached)
    return features.only(*BLOCK_SPARSE, "cu_seqlens_q", "cu_seqlens_k", *biased)


def prepare(
    gpu: Gpu,
    shape: tuple[int, int, int, int],
    options: Options,
    features: Features,
    tile: tuple[int, int],
    transposed: bool = False,
    forward: bool = False,
    cached: bool = False,
) -> Callable[[Options, Tensor, int, Any], Any]:
    """Gives `pick(options, q, q_len, k_len)`, the last argument of a kernel with `features`.

    `shape` bounds its (batch, heads, q_len, k_len). The last is as `ListKernel` has it.
    """
    pick = features.picker
    if "block_lists" not in features:
        return lambda options, q, q_len, k_len: pick(options)
    config = ListKernel(
        tile, transposed, forward, gpu.arch, _listed(features, shape[3], cached), cached
    )
    kernel, pick_masks = compiler.load(config, gpu.target), config.features.picker
    rows, cols = shape[:1:-1] if transposed else shape[2:]
    (batches, heads), tiles = mask_extent(shape, options, features, cached), ceil_div(rows, tile[0])
    if options.cu_seqlens_q is not None:  # as `SeqlenInfo.slots` has them
        batches, tiles = 1, rows // tile[0] + len(options.cu_seqlens_q) + 1
    sides, size = tuple(options.window), (batches, heads, tiles, 1 + ceil_div(cols, tile[1]))

    def with_lists(options: Options, q: Tensor, q_len: int, k_len: Any) -> Any:
        lists = q.new_empty(size, dtype=torch.int32)
        kernel(lists, q_len, k_len, sides, pick_masks(options))
        return *pick(options)[:-1], lists

    return with_lists


def mask_extent(
    shape: tuple[int, ...], options: Options, features: Features, cached: bool = False
) -> tuple[int, int]:
    """Of a call's batch and heads, those that have lists of their own."""
    batch, heads = function_extent(shape[0], shape[1], options)
    for name in _listed(features, shape[3], cached).names if "block_lists" in features else ():
        if OPTIONS[name].dims[:1] == ("batch",) and (mask := getattr(options, name)) is not None:
            batch = max(batch, len(mask))
            heads = max(heads, mask.shape[1]) if "heads" in OPTIONS[name].dims else heads
    return shape[0] if cached else batch, heads


def function_extent(batch: int, heads: int, options: Options) -> tuple[int, int]:
    """Likewise for the mask function alone."""
    if options.mask_mod is None:
        return 1, 1
    program = parse(options.mask_mod)
    reads = program.reads[program.result]
    return batch if 0 in reads else 1, heads if 1 in reads else 1
