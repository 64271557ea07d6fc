"""What must happen on the device before a kernel can run under the masks that read tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.kernels.config import ListKernel
from cute_kernels.attention.kernels.params import BLOCK_SPARSE, Features, Options
from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name


def features_of(gpu: Gpu, options: Options) -> Features:
    bias_dtype = "" if options.bias is None else dtype_name(options.bias.dtype)
    return Features.of(gpu.arch, options.names, bias_dtype)


def prepare(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    options: Options,
    tile: tuple[int, int],
    transposed: bool = False,
    forward: bool = False,
) -> Callable[[Options], Options]:
    """Gives a function that adds the block lists and the counter to a call's options."""
    features, device = features_of(gpu, options), q.device
    if "block_lists" not in features:
        if "counter" not in features:
            return lambda options: options
        return lambda options: options._replace(
            counter=torch.zeros(1, dtype=torch.int32, device=device)
        )

    used = features.only(*BLOCK_SPARSE, "counter")
    config = ListKernel(tile, transposed, forward, gpu.arch, used)
    kernel, lengths = compiler.load(config, gpu.target), (q.shape[1], k.shape[1])
    rows, cols = lengths[::-1] if transposed else lengths
    sides = tuple(options.window)
    masks: list[Any] = [getattr(options, name) for name in BLOCK_SPARSE if name in features]
    batches = max(mask.shape[0] for mask in masks)
    shape = batches, mask_heads(options), ceil_div(rows, tile[0]), 1 + ceil_div(cols, tile[1])

    def complete(options: Options) -> Options:
        lists = torch.empty(shape, dtype=torch.int32, device=device)
        counter = lists.new_empty(1) if "counter" in features else None
        options = options._replace(block_lists=lists, counter=counter)
        kernel(lists, *lengths, sides, config.features.pick(options))
        return options

    return complete


def mask_heads(options: Options) -> int:
    return 1 if options.mask_bits is None else options.mask_bits.shape[1]
