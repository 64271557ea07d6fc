"""What must happen on the device before a kernel can walk under the masks that read tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.kernels.config import ListKernel
from cute_kernels.attention.kernels.params import LISTED, Extras, Features, Window
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name


def features_of(gpu: Gpu, extras: Extras) -> Features:
    bias_dtype = "" if extras.bias is None else dtype_name(extras.bias.dtype)
    return Features.of(gpu.arch, extras.names, bias_dtype)


def prepare(
    gpu: Gpu,
    q: Tensor,
    k: Tensor,
    window: Window,
    extras: Extras,
    tile: tuple[int, int],
    transposed: bool = False,
    forward: bool = False,
) -> Callable[[Extras], Extras]:
    """Gives a function that adds the block lists and the counter to a call's extras."""
    features, device = features_of(gpu, extras), q.device
    if "block_lists" not in features:
        if "counter" not in features:
            return lambda extras: extras
        return lambda extras: extras._replace(
            counter=torch.zeros(1, dtype=torch.int32, device=device)
        )

    used = features.only(*LISTED, "counter")
    config = ListKernel(tile, transposed, forward, gpu.arch, used)
    kernel, lengths = compiler.load(config, gpu.target), (q.shape[1], k.shape[1])
    rows, cols = lengths[::-1] if transposed else lengths
    sides = tuple(window)
    masks: list[Any] = [getattr(extras, name) for name in LISTED if name in features]
    batches = max(mask.shape[0] for mask in masks)
    shape = batches, mask_heads(extras), -(-rows // tile[0]), 1 + -(-cols // tile[1])

    def complete(extras: Extras) -> Extras:
        lists = torch.empty(shape, dtype=torch.int32, device=device)
        counter = lists.new_empty(1) if "counter" in features else None
        extras = extras._replace(block_lists=lists, counter=counter)
        kernel(lists, *lengths, sides, config.features.pick(extras))
        return extras

    return complete


def mask_heads(extras: Extras) -> int:
    return 1 if extras.mask_bits is None else extras.mask_bits.shape[1]
