"""What must happen on the device before a kernel can run under the masks that read tensors."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from cute_kernels.attention.kernels.config import ListKernel
from cute_kernels.attention.kernels.params import BLOCK_SPARSE, OPTIONS, Features, Options
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name

_features = cache(Features.of)


def features_of(options: Options) -> Features:
    bias_dtype = "" if options.bias is None else dtype_name(options.bias.dtype)
    return _features(options.names, bias_dtype)


def prepare(
    gpu: Gpu,
    lengths: tuple[int, int],
    options: Options,
    features: Features,
    tile: tuple[int, int],
    transposed: bool = False,
    forward: bool = False,
) -> Callable[[Options, int, int], Any]:
    """Gives `pick(options, q_len, k_len)`, the last argument of a kernel with `features`."""
    pick = features.picker
    if "block_lists" not in features:
        return lambda options, q_len, k_len: pick(options)
    config = ListKernel(tile, transposed, forward, gpu.arch, features.only(*BLOCK_SPARSE))
    kernel, pick_masks = compiler.load(config, gpu.target), config.features.picker
    (rows, cols), masks = lengths[::-1] if transposed else lengths, pick_masks(options)
    sides, device, batches = tuple(options.window), masks[0].device, max(map(len, masks))
    shape = batches, mask_heads(options), ceil_div(rows, tile[0]), 1 + ceil_div(cols, tile[1])

    def with_lists(options: Options, q_len: int, k_len: int) -> Any:
        lists = torch.empty(shape, dtype=torch.int32, device=device)
        kernel(lists, q_len, k_len, sides, pick_masks(options))
        return *pick(options)[:-1], lists

    return with_lists


def mask_heads(options: Options) -> int:
    masks = [getattr(options, name) for name in BLOCK_SPARSE if "heads" in OPTIONS[name].dims]
    return max([mask.shape[1] for mask in masks if mask is not None], default=1)
