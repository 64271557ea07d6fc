"""Fitting a call's tensors to the kernel, with as little copying as possible.

The kernel takes matrices under no batch dimension or two. Those of `a` and `b` need aligned rows or
columns; `out` and `c` may have any strides. Lists here hold a, b, out and, if there is one, c.
"""

from itertools import product
from typing import NamedTuple

from torch import Tensor

from cute_kernels.runtime.layout import Layout, padded
from cute_kernels.runtime.staging import Repack, has_usable_pointer, layout_of

A, B, OUT, C = range(4)


class Operand(NamedTuple):
    """One of the tensors, either in place or repacked."""

    memory: Layout  # of the tensor that holds the elements
    matrices: Layout  # that memory as (*batch, rows, columns), broadcast to the result's batch
    itemsize: int
    usable_pointer: bool
    repack: Repack | None = None

    @property
    def copied_bytes(self) -> int:
        return self.memory.span * self.itemsize if self.repack else 0


def operands_of(a: Tensor, b: Tensor, out: Tensor, c: Tensor | None) -> list[Operand]:
    sums = [out] if c is None else [out, c]
    left, right = layout_of(a), layout_of(b)
    targets = [layout_of(x).broadcast_to(tuple(out.shape)) for x in sums]
    if b.ndim == 1:
        right, targets = _with_column(right), [_with_column(x) for x in targets]
    if a.ndim == 1:
        left, *targets = (_with_column(x).transposed for x in (left, *targets))
    left, right = (x.broadcast_to(targets[0].shape[:-2] + x.shape[-2:]) for x in (left, right))
    usable = [has_usable_pointer(a), has_usable_pointer(b), *(not x.is_neg() for x in sums)]
    return [
        Operand(layout_of(x), matrices, x.itemsize, pointer)
        for x, matrices, pointer in zip((a, b, *sums), (left, right, *targets), usable, strict=True)
    ]


def fit(operands: list[Operand], gated: bool) -> tuple[list[Operand], list[Layout]]:
    """The operands with the fewest bytes repacked, and the kernel's view of each."""
    if views := _kernel_views(operands, gated):
        return operands, views
    # Expanding everything always fits. A gated product needs K innermost: in b for the kernel, and
    # in a so that every batch folds into the rows.
    forms = [
        [x, *(_repacked(x, by_columns, expand) for expand in (False, True))]
        for i, x in enumerate(operands)
        for by_columns in [i == B if gated else _prefers_columns(x.matrices)]
    ]
    choices = sorted(map(list, product(*forms)), key=lambda xs: sum(x.copied_bytes for x in xs))
    return next((choice, views) for choice in choices if (views := _kernel_views(choice, gated)))


def _with_column(layout: Layout) -> Layout:
    return Layout((*layout.shape, 1), (*layout.strides, 0))


def _prefers_columns(layout: Layout) -> bool:
    """Keeping the finer stride innermost keeps a copy coalesced."""
    return layout.shape[-1] == 1 or 0 < layout.steps[-2] < layout.steps[-1]


def _repacked(operand: Operand, by_columns: bool, expand: bool) -> Operand:
    """The operand in a padded buffer. With `expand`, each broadcast batch gets its own copy."""
    shape, steps = operand.matrices.shape, operand.matrices.steps
    batch = (n if step or expand else 1 for n, step in zip(shape[:-2], steps[:-2], strict=True))
    source = Layout((*batch, *shape[-2:]), steps)
    if by_columns:
        buffer = padded(source.transposed.shape, operand.itemsize).transposed
    else:
        buffer = padded(source.shape, operand.itemsize)
    repack = Repack(source, buffer)
    return Operand(buffer, buffer.broadcast_to(shape), operand.itemsize, True, repack)


def _kernel_views(operands: list[Operand], gated: bool) -> list[Layout] | None:
    """The views of the operands that the kernel can address, if there are any."""
    views = _merge_batches([operand.matrices for operand in operands])
    size, rank = operands[A].itemsize, len(views[OUT].shape)
    aligned = all(
        view.has_aligned_rows(size) or view.transposed.has_aligned_rows(size)
        for view in views[:OUT]
    )
    shaped = rank == 2 and views[B].transposed.has_aligned_rows(size) if gated else rank <= 4
    return views if aligned and shaped and all(x.usable_pointer for x in operands) else None


class _Axis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # through each operand

    def continues(self, inner: "_Axis") -> bool:
        return self.steps == tuple(inner.size * step for step in inner.steps)

    def times(self, size: int) -> "_Axis":
        return _Axis(self.size * size, self.steps)


def _merge_batches(layouts: list[Layout]) -> list[Layout]:
    """The same product with batches folded into the rows, and merged, where strides allow."""
    *batch_shape, m, _ = layouts[OUT].shape
    steps = zip(*(layout.steps[:-2] for layout in layouts), strict=True)
    axes = [_Axis(n, step) for n, step in zip(batch_shape, steps, strict=True) if n > 1]
    rows = _Axis(m, tuple(0 if i == B else x.steps[-2] for i, x in enumerate(layouts)))
    batch: list[_Axis] = []  # outermost first
    for axis in sorted(axes, key=lambda axis: axis.steps[OUT]):
        if rows.size == 1 and axis.steps[B] == 0:
            rows = axis
        elif axis.continues(rows):
            rows = rows.times(axis.size)
        elif len(axes) > 2 and batch and axis.continues(batch[0]):
            batch[0] = batch[0].times(axis.size)
        else:
            batch.insert(0, axis)
    if len(batch) == 1:
        batch.insert(0, _Axis(1, (0,) * len(layouts)))

    def view(i: int, layout: Layout) -> Layout:
        lines = (layout.shape[-2], layout.steps[-2]) if i == B else (rows.size, rows.steps[i])
        dims = [(axis.size, axis.steps[i]) for axis in batch]
        return Layout(*zip(*dims, lines, (layout.shape[-1], layout.steps[-1]), strict=True))

    return [view(i, layout) for i, layout in enumerate(layouts)]
