"""Shapes and strides as plain integers: what a kernel can address, and where to repack the rest.

The stride of a size-1 dimension is never multiplied by anything but 0, so nothing here reads it.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

ALIGNMENT = 16  # bytes: what TMA and cp.async ask of pointers and pitches
MAX_SIZE = 2**31 - 2**16  # of one dimension: indices have 32 bits, and tiles reach past the end


def rounded(length: int) -> int:
    """What plans go by, so that near lengths share one. Tiles have multiples of 16 rows."""
    return length + 15 & -16 if length > 16 else length


class Layout(NamedTuple):
    """Sizes and strides in elements, in the order that `Tensor.as_strided` takes them."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for those that do not matter."""
        shape, strides = self
        if 1 in shape or 0 in shape:
            return tuple([stride if shape[i] > 1 else 0 for i, stride in enumerate(strides)])
        return strides

    @property
    def span(self) -> int:
        """How many elements lie from the first address to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(*self, strict=True))

    @property
    def transposed(self) -> "Layout":
        shape, strides = self
        return Layout((*shape[:-2], *shape[:-3:-1]), (*strides[:-2], *strides[:-3:-1]))

    @property
    def unexpanded(self) -> "Layout":
        """With size 1 for each dimension that repeats one element."""
        shape = tuple(size if stride else min(size, 1) for size, stride in zip(*self, strict=True))
        return Layout(shape, self.strides)

    def same_as(self, other: "Layout") -> bool:
        return self.shape == other.shape and self.steps == other.steps

    def broadcast_to(self, shape: tuple[int, ...]) -> "Layout":
        return Layout(shape, (0,) * (len(shape) - len(self.shape)) + self.steps)

    def has_aligned_rows(self, itemsize: int) -> bool:
        """Whether the last dimension is contiguous and every row of it starts aligned."""
        steps = self.steps
        contiguous = steps[-1] == 1 or self.shape[-1] == 1
        return contiguous and gcd(*steps[:-1]) * itemsize % ALIGNMENT == 0

    def overlaps_itself(self) -> bool:
        """Whether two elements share an address."""
        if 0 in self.shape:
            return False
        dims = sorted((stride, size) for size, stride in zip(*self, strict=True) if size > 1)
        reach = 0
        for stride, size in dims:
            if stride <= reach:
                return stride == 0 or prod(self.shape) > self.span or _collide(dims)
            reach += (size - 1) * stride
        return False


def _collide(dims: list[tuple[int, int]]) -> bool:
    """Interleaved dimensions, which only `as_strided` and `unfold` make, have no simple rule."""
    offsets = [0]
    for stride, size in dims:
        offsets = [offset + i * stride for offset in offsets for i in range(size)]
        if len(set(offsets)) < len(offsets):
            return True
    return False


def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> Layout:
    """A layout without gaps. `order` lists the dimensions from outermost to innermost."""
    return Layout(tuple(shape), dense_strides(shape, order))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = stride
        if shape[dim] >= 1:
            stride = stride * shape[dim]
    return tuple(strides)


def order_in_memory(shape: Sequence[int], strides: Sequence[int], count: int) -> list[int] | None:
    """For `dense`, with the first `count` dimensions sorted by stride. None if they already are.

    A size-1 or broadcast dimension has no place in memory, so it stays where it is.
    """
    placed: list[int] = []
    is_sorted = True
    for dim in range(count):
        if shape[dim] > 1 and strides[dim] != 0:
            if placed and strides[placed[-1]] < strides[dim]:
                is_sorted = False
            placed.append(dim)
    if is_sorted:
        return None
    by_stride = iter(sorted(placed, key=strides.__getitem__, reverse=True))
    return [next(by_stride) if dim in placed else dim for dim in range(len(shape))]


def strides_like(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Without gaps, with the last dimension innermost and the others in the same order."""
    return dense_strides(shape, order_in_memory(shape, strides, len(shape) - 1))


def padded(shape: tuple[int, ...], itemsize: int) -> Layout:
    """A row-major layout whose pitch is rounded up to the alignment."""
    pitch = shape[-1] + -shape[-1] % (ALIGNMENT // itemsize)
    return Layout(shape, dense((*shape[:-1], pitch)).strides)
