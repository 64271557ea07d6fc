"""Between a caller's (batch, seq, heads, dim) tensors and those that the kernels can address.

A kernel takes aligned rows of 8, 16, 24... elements. Other tensors go through a temporary, widened
with zeros: such columns add nothing to a product, and their results are dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.kernels.params import Extras
from cute_kernels.runtime.staging import has_usable_pointer, layout_of

DIM_STEP = 8


def kernel_shape(tensor: Tensor) -> tuple[int, ...]:
    *rows, dim = tensor.shape
    return *rows, max(dim + -dim % DIM_STEP, DIM_STEP)


def stand_ins(*tensors: Tensor) -> list[Tensor]:
    """Tensors with the dtypes, devices and shapes that a kernel will get."""
    return [
        t if t.shape == kernel_shape(t) else t.new_empty(()).expand(kernel_shape(t))
        for t in tensors
    ]


def kernel_extras(extras: Extras) -> Extras:
    """Extras are read by element, so any strides do."""
    return Extras._make([x if x is None or type(x) is float else _readable(x) for x in extras])


def _readable(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bool:
        return tensor.view(torch.uint8)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def has_aligned_rows(tensor: Tensor) -> bool:
    return has_usable_pointer(tensor) and layout_of(tensor).has_aligned_rows(tensor.itemsize)


def is_addressable(tensor: Tensor) -> bool:
    return has_aligned_rows(tensor) and tensor.shape == kernel_shape(tensor)


def staged(
    launch: Callable[..., Any], inputs: Sequence[Tensor], outputs: range
) -> Callable[..., Any]:
    """`launch`, for first arguments laid out like `inputs` and new results at `outputs`."""
    # Results are dense and have an input's dim, so they are addressable if all inputs are.
    repacked = [i for i, tensor in enumerate(inputs) if not is_addressable(tensor)]
    if not repacked:
        return launch

    def launch_staged(*arguments: Any) -> Any:
        passed = list(arguments)
        for i in repacked:
            passed[i] = widened(arguments[i], kernel_shape(arguments[i])[3])
        narrow = [i for i in outputs if arguments[i].shape != kernel_shape(arguments[i])]
        for i in narrow:
            passed[i] = arguments[i].new_empty(kernel_shape(arguments[i]))
        result = launch(*passed)
        for i in narrow:
            arguments[i].copy_(passed[i][..., : arguments[i].shape[3]])
        return result

    return launch_staged


def widened(tensor: Tensor, dim: int) -> Tensor:
    """A contiguous copy, with zeros up to `dim`."""
    shape = *tensor.shape[:3], dim
    buffer = tensor.new_empty(shape) if shape == tensor.shape else tensor.new_zeros(shape)
    buffer[..., : tensor.shape[3]].copy_(tensor)
    return buffer
