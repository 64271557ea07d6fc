"""Where an `out` lies in memory. Layouts repeat from call to call, so each is worked out once."""

from collections.abc import Iterable
from functools import lru_cache

from torch import Tensor

from cute_kernels.gemm.validation import check_writable
from cute_kernels.runtime.layout import Layout
from cute_kernels.runtime.staging import has_usable_pointer

Sizes = tuple[int, ...]


def check_distinct_elements(out: Tensor) -> None:
    if not out.is_contiguous():
        check_writable(Layout(tuple(out.shape), out.stride()))


def has_aligned_rows(out: Tensor) -> bool:
    return has_usable_pointer(out) and _has_aligned_pitches(out.shape, out.stride(), out.itemsize)


def is_apart(out: Tensor, inputs: Iterable[Tensor]) -> bool:
    start, end = _extent(out)
    return all(last <= start or end <= first for first, last in map(_extent, inputs))


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + _span(tensor.shape, tensor.stride()) * tensor.itemsize


@lru_cache(maxsize=1024)
def _span(shape: Sizes, strides: Sizes) -> int:
    return Layout(shape, strides).span


@lru_cache(maxsize=1024)
def _has_aligned_pitches(shape: Sizes, strides: Sizes, itemsize: int) -> bool:
    return Layout(shape, strides).has_aligned_rows(itemsize)
