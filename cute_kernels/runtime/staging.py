"""Whether a kernel can address a caller's tensor, and the prepared copy for one that it cannot."""

from dataclasses import dataclass
from math import gcd

from torch import Tensor

from cute_kernels.runtime.layout import ALIGNMENT, Layout


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride())


def has_usable_pointer(tensor: Tensor) -> bool:
    """DLPack drops the negative bit, so a lazily negated view is copied like a misaligned one."""
    return tensor.data_ptr() % ALIGNMENT == 0 and not tensor.is_neg()


def has_aligned_rows(tensor: Tensor) -> bool:
    if not has_usable_pointer(tensor):
        return False
    strides, itemsize = tensor.stride(), tensor.itemsize
    if strides[-1] == 1 and gcd(*strides[:-1]) * itemsize % ALIGNMENT == 0:
        return True
    return layout_of(tensor).has_aligned_rows(itemsize)  # which passes over sizes of 1


def bytes_spanned(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else layout_of(tensor).span * tensor.itemsize


def check_writable(name: str, tensor: Tensor, in_place: bool = False) -> None:
    """`in_place` is for a tensor that no temporary can stand in for."""
    if not tensor.is_contiguous() and layout_of(tensor).overlaps_itself():
        raise ValueError(
            f"{name}, of shape {tuple(tensor.shape)} and strides {tensor.stride()}, has elements "
            "that share memory; to write it, pass a tensor that is not expanded or unfolded"
        )
    if in_place and tensor.is_neg():
        raise ValueError(f"{name} is lazily negated; to write it, pass {name}.resolve_neg()")


@dataclass(frozen=True, slots=True)
class Repack:
    """The same elements in the caller's tensor (`source`) and in a temporary (`buffer`)."""

    source: Layout
    buffer: Layout

    def allocate(self, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(*self.buffer)

    def read(self, tensor: Tensor) -> Tensor:
        return self.allocate(tensor).copy_(tensor.as_strided(*self.source))

    def write(self, tensor: Tensor, buffer: Tensor) -> None:
        tensor.as_strided(*self.source).copy_(buffer)
