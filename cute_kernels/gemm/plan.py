"""From a `matmul` call to a launch: validate it, fit it to the kernel, and remember how.

The kernel takes matrices with aligned rows or columns, under no batch dimension or two.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product, zip_longest
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from cute_kernels import reference
from cute_kernels.gemm import tiles
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.checks import check_operands
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import Layout, dense, padded
from cute_kernels.runtime.plans import PLANS, dtype_name, remember, signature
from cute_kernels.runtime.staging import Repack, has_usable_pointer, layout_of

Write = Callable[[Tensor, Tensor, Tensor], object]  # (a, b, out)


@dataclass(frozen=True, slots=True)
class Plan:
    result: Layout
    dtype: torch.dtype
    write: Write
    extents: tuple[int, ...]  # the bytes that a, b and out span

    def overlaps(self, a: Tensor, b: Tensor, out: Tensor) -> bool:
        a_bytes, b_bytes, out_bytes = self.extents
        start = out.data_ptr()
        return (
            -a_bytes < a.data_ptr() - start < out_bytes
            or -b_bytes < b.data_ptr() - start < out_bytes
        )


def run(a: Tensor, b: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
    key = ("matmul", signature(a), signature(b), out is not None and signature(out), out_dtype)
    plan: Plan = PLANS.get(key) or remember(key, _make_plan(a, b, out, out_dtype))
    if out is None:
        out = a.new_empty_strided(*plan.result, dtype=plan.dtype)
        plan.write(a, b, out)
    elif plan.overlaps(a, b, out):
        out.copy_(run(a, b, None, plan.dtype))
    else:
        plan.write(a, b, out)
        increment_version(out)
    return out


def _make_plan(a: Tensor, b: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> Plan:
    shape, dtype = validate(a, b, out, out_dtype)
    result = dense(shape) if out is None else layout_of(out)
    if result.overlaps_itself():
        raise ValueError(
            f"out, of shape {shape} and strides {result.strides}, has elements that share memory; "
            "pass a tensor that is not expanded or unfolded"
        )
    gpu = plans.gpu_for(a.device)
    write: Write
    if 0 in shape or a.shape[-1] == 0 or a.is_meta:
        write = _write_zeros
    elif gpu is None:
        write = _write_reference
    else:
        write = _prepare_kernel(gpu, _operands(a, b, out, result, dtype))
    extents = (layout_of(a).span * a.itemsize, layout_of(b).span * b.itemsize)
    return Plan(result, dtype, write, (*extents, result.span * dtype.itemsize))


def _write_zeros(a: Tensor, b: Tensor, out: Tensor) -> None:
    out.zero_()


def _write_reference(a: Tensor, b: Tensor, out: Tensor) -> None:
    reference.matmul(a, b, out=out)


# Validation. It also runs on fake tensors, whose sizes may be symbolic.


def validate(
    a: Tensor, b: Tensor, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and dtype."""
    check_operands(a=a, b=b)
    shape = _result_shape(tuple(a.shape), tuple(b.shape))
    if out is not None and out.device != a.device:
        raise ValueError(f"out is on {out.device}; it must be on the inputs' device, {a.device}")
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; the result has shape {shape}")
    return shape, result_dtype(a, out, out_dtype)


def result_dtype(a: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    if out is not None and out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} but out_dtype is {out_dtype}; they must agree")
    name, dtype = ("out_dtype", out_dtype) if out is None else ("out", out.dtype)
    if dtype not in (None, a.dtype, torch.float32):
        raise TypeError(f"{name} is {dtype!r}; it must be the inputs' {a.dtype} or torch.float32")
    return a.dtype if dtype is None else dtype


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise ValueError(f"a has shape {a} and b {b}; both need at least one dimension")
    depth, columns = (b[0], ()) if len(b) == 1 else (b[-2], b[-1:])
    if a[-1] != depth:
        raise ValueError(
            f"a has shape {a} and b {b}; the inner sizes {a[-1]} and {depth} must be equal"
        )
    batch: tuple[int, ...] = ()
    for x, y in zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1):
        if x != 1 and y != 1 and x != y:
            raise ValueError(
                f"a has shape {a} and b {b}; the batch sizes {x} and {y} must be equal or 1"
            )
        batch = (y if x == 1 else x, *batch)
    return (*batch, *a[-2:-1], *columns)


# Fitting a call to the kernel.


class _Operand(NamedTuple):
    """One of a, b and out, either in place or repacked."""

    memory: Layout  # of the tensor that holds the elements
    matrices: Layout  # that memory as (*batch, rows, columns), broadcast to the result's batch
    dtype: torch.dtype
    usable_pointer: bool
    repack: Repack | None = None

    @property
    def copied_bytes(self) -> int:
        return self.memory.span * self.dtype.itemsize if self.repack else 0


def _operands(
    a: Tensor, b: Tensor, out: Tensor | None, result: Layout, dtype: torch.dtype
) -> list[_Operand]:
    left, right, target = layout_of(a), layout_of(b), result
    if b.ndim == 1:
        right, target = _with_column(right), _with_column(target)
    if a.ndim == 1:
        left, target = _with_column(left).transposed, _with_column(target).transposed
    left, right = (x.broadcast_to(target.shape[:-2] + x.shape[-2:]) for x in (left, right))
    return [
        _Operand(layout_of(a), left, a.dtype, has_usable_pointer(a)),
        _Operand(layout_of(b), right, b.dtype, has_usable_pointer(b)),
        _Operand(result, target, dtype, out is None or has_usable_pointer(out)),
    ]


def _with_column(layout: Layout) -> Layout:
    return Layout((*layout.shape, 1), (*layout.strides, 0))


def _repacked(operand: _Operand, *, expand: bool) -> _Operand:
    """The operand in a padded buffer. With `expand`, each broadcast batch gets its own copy."""
    shape, steps = operand.matrices.shape, operand.matrices.steps
    batch = (n if step or expand else 1 for n, step in zip(shape[:-2], steps[:-2], strict=True))
    source = Layout((*batch, *shape[-2:]), steps)
    # Keeping the finer stride innermost keeps the copy coalesced.
    if shape[-1] == 1 or 0 < steps[-2] < steps[-1]:
        buffer = padded(source.transposed.shape, operand.dtype.itemsize).transposed
    else:
        buffer = padded(source.shape, operand.dtype.itemsize)
    return _Operand(buffer, buffer.broadcast_to(shape), operand.dtype, True, Repack(source, buffer))


class _Axis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # through a, b and out

    def continues(self, inner: "_Axis") -> bool:
        return self.steps == tuple(inner.size * step for step in inner.steps)

    def times(self, size: int) -> "_Axis":
        return _Axis(self.size * size, self.steps)


def _merge_batches(a: Layout, b: Layout, out: Layout) -> list[Layout]:
    """The same product with batches folded into the rows, and merged, where strides allow."""
    steps = zip(a.steps[:-2], b.steps[:-2], out.steps[:-2], strict=True)
    axes = [_Axis(n, step) for n, step in zip(out.shape[:-2], steps, strict=True) if n > 1]
    rows = _Axis(out.shape[-2], (a.steps[-2], 0, out.steps[-2]))
    batch: list[_Axis] = []  # outermost first
    for axis in sorted(axes, key=lambda axis: axis.steps[2]):
        if rows.size == 1 and axis.steps[1] == 0:
            rows = axis
        elif axis.continues(rows):
            rows = rows.times(axis.size)
        elif len(axes) > 2 and batch and axis.continues(batch[0]):
            batch[0] = batch[0].times(axis.size)
        else:
            batch.insert(0, axis)
    if len(batch) == 1:
        batch.insert(0, _Axis(1, (0, 0, 0)))

    sizes = tuple(axis.size for axis in batch)
    a_steps, b_steps, out_steps = (tuple(axis.steps[i] for axis in batch) for i in range(3))
    return [
        Layout((*sizes, rows.size, a.shape[-1]), (*a_steps, rows.steps[0], a.steps[-1])),
        Layout((*sizes, *b.shape[-2:]), (*b_steps, *b.steps[-2:])),
        Layout((*sizes, rows.size, out.shape[-1]), (*out_steps, rows.steps[2], out.steps[-1])),
    ]


def _kernel_views(operands: list[_Operand]) -> list[Layout] | None:
    """The views of the operands that the kernel can address, if there are any."""
    views = _merge_batches(*(operand.matrices for operand in operands))
    for operand, view in zip(operands, views, strict=True):
        itemsize = operand.dtype.itemsize
        aligned = view.has_aligned_rows(itemsize) or view.transposed.has_aligned_rows(itemsize)
        if not (aligned and operand.usable_pointer and len(view.shape) <= 4):
            return None
    return views


def _fit(operands: list[_Operand]) -> tuple[list[_Operand], list[Layout]]:
    """The fewest bytes of copying that let the kernel run. Expanding everything always does."""
    if views := _kernel_views(operands):
        return operands, views
    forms = [(x, _repacked(x, expand=False), _repacked(x, expand=True)) for x in operands]
    choices = sorted(map(list, product(*forms)), key=lambda xs: sum(x.copied_bytes for x in xs))
    return next((choice, views) for choice in choices if (views := _kernel_views(choice)))


def _prepare_kernel(gpu: Gpu, operands: list[_Operand]) -> Write:
    operands, views = _fit(operands)
    dtype, out_dtype = operands[0].dtype, operands[2].dtype
    # The kernel writes rows, so a column-major out is computed as out.T = b.T @ a.T.
    swap = not views[2].has_aligned_rows(out_dtype.itemsize)
    if swap:
        views = [view.transposed for view in views]
    left, right = (views[1], views[0]) if swap else views[:2]
    *batch, m, n = views[2].shape
    config = GemmKernel(
        dtype=dtype_name(dtype),
        out_dtype=dtype_name(out_dtype),
        a_k_major=left.has_aligned_rows(dtype.itemsize),
        b_k_major=right.transposed.has_aligned_rows(dtype.itemsize),
        batched=bool(batch),
        tile=tiles.choose_tile(gpu, m, n, left.shape[-1], prod(batch)),
    )
    kernel, sm_count = compiler.load(config, gpu.target), gpu.sm_count
    a_view, b_view, out_view = (
        None if view.same_as(operand.memory) else view
        for operand, view in zip(operands, views, strict=True)
    )

    def launch(a: Tensor, b: Tensor, out: Tensor) -> None:
        a = a.as_strided(*a_view) if a_view else a
        b = b.as_strided(*b_view) if b_view else b
        out = out.as_strided(*out_view) if out_view else out
        if swap:
            a, b = b, a
        kernel(a, b, out, sm_count)

    repacks = [operand.repack for operand in operands]
    return _through_buffers(launch, *repacks) if any(repacks) else launch


def _through_buffers(
    launch: Write, a_repack: Repack | None, b_repack: Repack | None, out_repack: Repack | None
) -> Write:
    def write(a: Tensor, b: Tensor, out: Tensor) -> None:
        target = out_repack.allocate(out) if out_repack else out
        launch(a_repack.read(a) if a_repack else a, b_repack.read(b) if b_repack else b, target)
        if out_repack:
            out_repack.write(out, target)

    return write
