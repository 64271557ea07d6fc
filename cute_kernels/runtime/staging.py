"""The prepared copy and view that take a caller's tensor to the form a kernel needs."""

from dataclasses import dataclass

from torch import Tensor

from cute_kernels.runtime.layout import ALIGNMENT, Layout


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride())


def has_usable_pointer(tensor: Tensor) -> bool:
    """DLPack drops the negative bit, so a lazily negated view is copied like a misaligned one."""
    return tensor.data_ptr() % ALIGNMENT == 0 and not tensor.is_neg()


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
