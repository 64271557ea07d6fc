"""Fitting a call's tensors to the kernel, with as little copying as possible.

The kernel takes matrices under no batch dimension or two. Those of `a` and `b` need aligned rows or
columns; the others may have any strides. Lists here hold a, b, out, then c, scales and zero points
if there are any.
"""

from itertools import product
from typing import Literal, NamedTuple

from torch import Tensor

from cute_kernels.runtime.layout import MAX_SIZE, Layout, padded
from cute_kernels.runtime.staging import Repack, has_usable_pointer, layout_of

A, B, OUT = range(3)

Rows = Literal["result", "blocks", "depth"]  # the result's rows, blocks of those, or K


class Operand(NamedTuple):
    """One of the tensors, either in place or repacked."""

    memory: Layout  # of the tensor that holds the elements
    matrices: Layout  # that memory as (*batch, rows, columns), broadcast to the result's batch
    itemsize: int
    usable_pointer: bool
    rows: Rows = "result"  # what the matrices' rows count
    k_major: bool = False  # the kernel needs it contiguous along K
    repack: Repack | None = None

    @property
    def copied_bytes(self) -> int:
        return self.memory.span * self.itemsize if self.repack else 0


def operands_of(
    a: Tensor, b: Tensor, out: Tensor, c: Tensor | None, batch: tuple[int, ...] = ()
) -> list[Operand]:
    """`batch` replaces the result's own."""
    sums = [out] if c is None else [out, c]
    left, right = layout_of(a), layout_of(b)
    shape = (*batch, *out.shape[-2:]) if batch else tuple(out.shape)
    targets = [layout_of(x).broadcast_to(shape) for x in sums]
    if b.ndim == 1:
        right, targets = _with_column(right), [_with_column(x) for x in targets]
    if a.ndim == 1:
        left, *targets = (_with_column(x).transposed for x in (left, *targets))
    left, right = (x.broadcast_to(targets[0].shape[:-2] + x.shape[-2:]) for x in (left, right))
    return [
        Operand(layout_of(a), left, a.itemsize, has_usable_pointer(a), "result"),
        Operand(layout_of(b), right, b.itemsize, has_usable_pointer(b), "depth"),
        *(
            Operand(layout_of(x), matrices, x.itemsize, not x.is_neg())
            for x, matrices in zip(sums, targets, strict=True)
        ),
    ]


def factor_of(factor: Tensor, owner: Operand) -> Operand:
    """A scale or a zero point of `a` or `b`."""
    memory, shape = layout_of(factor), owner.matrices.shape
    rows, columns = (1, 1, *memory.unexpanded.shape)[-2:]
    matrices = memory.broadcast_to(shape)._replace(shape=(*shape[:-2], rows, columns))
    blocked = owner.rows == "result" and rows not in (1, shape[-2])
    return Operand(memory, matrices, factor.itemsize, True, "blocks" if blocked else owner.rows)


def to_views(
    operands: list[Operand], flat: bool = False, grouped: bool = False
) -> tuple[list[Operand], list[Layout]]:
    """The operands with the fewest bytes repacked, and the kernel's view of each.

    The kernel of a `flat` product, one that is gated or has an int4 weight, has no batches
    but its groups.
    """
    if views := _kernel_views(operands, flat, grouped):
        return operands, views
    forms = [_forms(x, i, flat) for i, x in enumerate(operands)]
    choices = sorted(map(list, product(*forms)), key=lambda xs: sum(x.copied_bytes for x in xs))
    return next((xs, views) for xs in choices if (views := _kernel_views(xs, flat, grouped)))


def _forms(operand: Operand, index: int, flat: bool) -> list[Operand]:
    """In place, copied, or expanded. Expanding everything always fits."""
    if index > B and operand.usable_pointer and len(operand.matrices.shape) <= 4 and not flat:
        return [operand]
    # A flat product needs K innermost: in b for its kernel, and in a so that every batch folds
    # into the rows.
    by_columns = index == B if flat or operand.k_major else _prefers_columns(operand.matrices)
    return [operand, *(_repacked(operand, by_columns, expand) for expand in (False, True))]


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
    matrices, repack = buffer.broadcast_to(shape), Repack(source, buffer)
    return operand._replace(memory=buffer, matrices=matrices, usable_pointer=True, repack=repack)


def _kernel_views(operands: list[Operand], flat: bool, grouped: bool) -> list[Layout] | None:
    """The views of the operands that the kernel can address, if there are any."""
    has_batches = not grouped and len(operands[OUT].matrices.shape) > 2
    views = _merge_batches(operands, flat) if has_batches else [x.matrices for x in operands]
    rank, along_k = len(views[OUT].shape), (views[A], views[B].transposed)
    aligned = all(
        view.has_aligned_rows(x.itemsize)
        or (not x.k_major and view.transposed.has_aligned_rows(x.itemsize))
        for x, view in zip(operands[:OUT], along_k, strict=True)
    )
    is_flat = (rank == 2 or grouped) and along_k[B].has_aligned_rows(operands[B].itemsize)
    shaped = is_flat if flat else rank <= 4
    return views if aligned and shaped and all(x.usable_pointer for x in operands) else None


class _Axis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # through each operand

    def continues(self, inner: "_Axis") -> bool:
        return self.steps == tuple(inner.size * step for step in inner.steps)

    def times(self, size: int) -> "_Axis":
        return _Axis(self.size * size, self.steps)


def _merge_batches(operands: list[Operand], flat: bool) -> list[Layout]:
    """The same product with batches folded into the rows, and merged, where strides allow."""
    layouts, kinds = [x.matrices for x in operands], [x.rows for x in operands]
    *batch_shape, m, _ = layouts[OUT].shape
    steps = zip(*(layout.steps[:-2] for layout in layouts), strict=True)
    axes = [_Axis(n, step) for n, step in zip(batch_shape, steps, strict=True) if n > 1]
    rows = _Axis(m, tuple(x.matrices.steps[-2] if x.rows == "result" else 0 for x in operands))
    batch: list[_Axis] = []  # outermost first
    for axis in sorted(axes, key=lambda axis: axis.steps[OUT]):
        has_room = flat or rows.size * axis.size <= MAX_SIZE
        if rows.size == 1 and not any(axis.steps[i] for i, x in enumerate(kinds) if x == "depth"):
            rows = axis
        elif axis.continues(rows) and "blocks" not in kinds and has_room:
            rows = rows.times(axis.size)
        elif len(axes) > 2 and batch and axis.continues(batch[0]):
            batch[0] = batch[0].times(axis.size)
        else:
            batch.insert(0, axis)
    if len(batch) == 1:
        batch.insert(0, _Axis(1, (0,) * len(layouts)))

    def view(i: int, layout: Layout) -> Layout:
        own = layout.shape[-2], layout.steps[-2]
        lines = (rows.size, rows.steps[i]) if kinds[i] == "result" else own
        dims = [(axis.size, axis.steps[i]) for axis in batch]
        return Layout(*zip(*dims, lines, (layout.shape[-1], layout.steps[-1]), strict=True))

    return [view(i, layout) for i, layout in enumerate(layouts)]
