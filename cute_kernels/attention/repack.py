"""Between a caller's 4-D tensors and those that the kernels can address.

A kernel takes aligned rows of 8, 16, 24... elements. Other tensors go through a temporary, widened
with zeros: such columns add nothing to a product, and their results are dropped.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.kernels.params import FIRST_FUNCTION, FUNCTIONS, Options
from cute_kernels.pointwise.api import for_launch, split
from cute_kernels.runtime.layout import rounded, strides_like
from cute_kernels.runtime.plans import Launch, Result
from cute_kernels.runtime.staging import has_aligned_rows

DIM_STEP = 8
_swapped = itemgetter(0, 2, 1, 3)


def kernel_shape(tensor: Tensor) -> tuple[int, ...]:
    *rows, dim = tensor.shape
    return *rows, max(dim + -dim % DIM_STEP, DIM_STEP)


def dense_result(shape: tuple[int, ...], like: Tensor, heads_first: bool) -> Result:
    """With `like`'s order in memory. Dimensions that have none are placed as with seq first."""
    if not heads_first:
        return Result(shape, like.dtype, strides_like(shape, like.stride()))
    return Result(
        shape, like.dtype, _swapped(strides_like(_swapped(shape), _swapped(like.stride())))
    )


def stand_ins(q: Tensor, k: Tensor, v: Tensor, heads_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Tensors with the dtypes, devices and shapes that a kernel will see."""
    if heads_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    q, k, v = [
        x if _has_kernel_dim(x) else x.new_empty(()).expand(kernel_shape(x)) for x in (q, k, v)
    ]
    return q, k, v


def with_rounded_length(x: Tensor) -> Tensor:
    """A stand-in for (batch, seq, heads, dim), which shares no memory with another."""
    batch, length, heads, dim = x.shape
    return x.new_empty_strided((batch, rounded(length), heads, dim), (0, 0, 0, 0))


def for_kernels(options: Options) -> Callable[[Sequence[Any]], Options] | None:
    """Gives a function from an op's fields like these to the options as kernels take them.

    It gives None if there are none of the table's. Kernels read by element, so any strides do.
    """
    if not options.names:
        return None
    tensors = [(i, x) for i, x in enumerate(options) if isinstance(x, Tensor)]
    changed = [i for i, x in tensors if x.dtype == torch.bool or x.is_neg()]
    has_functions = options.score_mod is not None or options.mask_mod is not None

    def convert(fields: Sequence[Any]) -> Options:
        fields = list(fields)
        for i in changed:
            x = fields[i]
            fields[i] = x.view(torch.uint8) if x.dtype == torch.bool else x.resolve_neg()
        if has_functions:
            fields[FIRST_FUNCTION:] = [x and for_launch(x) for x in functions_of(fields)]
        return Options(*fields)

    return convert


def functions_of(fields: Sequence[Any]) -> list[Any]:
    """A `Bound` or None for each of the `FUNCTIONS`."""
    end = FIRST_FUNCTION + len(FUNCTIONS)
    return split((*fields[FIRST_FUNCTION:end], None)[: len(FUNCTIONS)], *fields[end:])


def is_addressable(tensor: Tensor) -> bool:
    return has_aligned_rows(tensor) and _has_kernel_dim(tensor)


def _has_kernel_dim(tensor: Tensor) -> bool:
    dim = tensor.shape[3]
    return dim > 0 and dim % DIM_STEP == 0


def roughly(tensor: Tensor, heads_first: bool) -> Hashable:
    """All that a launch depends on, in one of the 4-D tensors."""
    batch, x, y, dim = tensor.shape
    x, y = (x, rounded(y)) if heads_first else (rounded(x), y)
    return batch, x, y, dim, tensor.dtype, tensor.device, has_aligned_rows(tensor)


def staged(launch: Launch, outputs: dict[int, Tensor], inputs: dict[int, Tensor]) -> Launch:
    """`launch`, for arguments at these places that are laid out like these tensors."""
    read, written = (
        [i for i, x in side.items() if not is_addressable(x)] for side in (inputs, outputs)
    )
    if not (read or written):
        return launch

    def launch_staged(*arguments: Any) -> None:
        passed = list(arguments)
        for i in read:
            passed[i] = widened(arguments[i], kernel_shape(arguments[i])[3])
        for i in written:
            passed[i] = arguments[i].new_empty(kernel_shape(arguments[i]))
        launch(*passed)
        for i in written:
            arguments[i].copy_(passed[i][..., : arguments[i].shape[3]])

    return launch_staged


def widened(tensor: Tensor, dim: int) -> Tensor:
    """A contiguous copy, with zeros up to `dim`."""
    shape = *tensor.shape[:3], dim
    buffer = tensor.new_empty(shape) if shape == tensor.shape else tensor.new_zeros(shape)
    buffer[..., : tensor.shape[3]].copy_(tensor)
    return buffer
