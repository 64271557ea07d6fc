"""The public `pack_int4`, and what `linear` does with its result."""

from torch import Tensor

from cute_kernels.gemm.int4 import format, ops, plan
from cute_kernels.gemm.int4.weight import FLOATS, Int4Weight
from cute_kernels.reference import int4 as reference
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast, is_observed, is_plain, refuse_gradients


def pack_int4(weight: Tensor, *, group_size: int = 128) -> Int4Weight:
    """Rounds a weight to 4 bits for `linear`. It is an offline step, in plain PyTorch.

    Args:
        weight: (out_features, in_features) in fp16, bf16 or fp32, on any device. It may be a
            parameter: the result is a new weight, which no gradient passes.
        group_size: how many elements of a row share a scale and a zero point: 32, 64 or a multiple
            of 128. A row's last group may be shorter.
    """
    check_tensors(weight=weight)
    if weight.dtype not in FLOATS:
        raise TypeError(f"weight is {weight.dtype}; it must be one of {FLOATS}")
    if weight.ndim != 2:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; it must be (out_features, in_features)"
        )
    n, k = weight.shape
    packed = Int4Weight(n, k, group_size, device=weight.device)
    for rows, strips in format.chunks(n, k):
        parts = reference.quantize(weight.detach()[rows], group_size)
        packed.words[:, strips] = format.encode(*parts, group_size)
    return packed


def int4_linear(x: Tensor, weight: Int4Weight, bias: Tensor | None, activation: str) -> Tensor:
    words = weight.words
    if is_plain(x, words) if bias is None else is_plain(x, words, bias):
        return plan.run(x, words, bias, *weight.sizes, activation)

    tensors = {"x": x} if bias is None else {"x": x, "bias": bias}
    check_tensors(**tensors)
    refuse_gradients("linear with an Int4Weight", **tensors)
    run = ops.int4_linear if is_observed((words, *tensors.values())) else plan.run
    bias = None if bias is None else autocast(bias)
    return run(autocast(x), words, bias, *weight.sizes, activation)
