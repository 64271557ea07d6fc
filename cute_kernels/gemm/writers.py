"""The function that fills a call's result: a launch with its views and copies, or the reference.

All that depends on shapes and strides is decided here, once, so a writer only does what is left.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, Literal

from torch import Tensor

from cute_kernels import reference
from cute_kernels.gemm import launch
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.kernels.config import Epilogue
from cute_kernels.gemm.views import OUT, A, B, Operand, operands_of, to_views
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import Layout
from cute_kernels.runtime.plans import dtype_name
from cute_kernels.runtime.staging import Repack, has_usable_pointer, layout_of

Write = Callable[..., object]  # (a, b, out, alpha, beta, c, bias)


def prepare(
    a: Tensor, b: Tensor, out: Tensor, c: Tensor | None, bias: Tensor | None, epilogue: Epilogue
) -> Write:
    """For tensors laid out like these."""
    gpu = plans.gpu_for(a.device)
    if out.numel() == 0 or plans.is_placeholder(a):
        return lambda *arguments: None
    if gpu is None:
        return partial(_write_reference, epilogue.activation)
    if a.shape[-1] == 0:
        write = prepare(*zero_operands(a, b), out, c, bias, epilogue)
        return lambda a, b, *rest: write(*zero_operands(a, b), *rest)
    if bias is not None and b.ndim == 1 < a.ndim:  # the kernel's bias lies along b's columns
        write = prepare(b, a.mT, out, c, bias, epilogue)
        return lambda a, b, *rest: write(b, a.mT, *rest)
    return _prepare_kernel(gpu, a, b, out, c, bias, epilogue)


def _write_reference(activation: str, a: Tensor, b: Tensor, out: Tensor, *epilogue: Any) -> None:
    alpha, beta, c, bias = epilogue
    reference.matmul(a, b, bias=bias, activation=activation, alpha=alpha, c=c, beta=beta, out=out)


def zero_operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Operands with the same product as these, which have K = 0, but with one aligned row of K."""
    zeros = a.new_zeros(*a.shape[-2:-1], 8).expand(*a.shape[:-1], 8)
    if b.ndim == 1:
        return zeros, b.new_zeros(8)
    return zeros, b.new_zeros(b.shape[-1], 8).T.expand(*b.shape[:-2], -1, -1)


def _prepare_kernel(
    gpu: Gpu,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    epilogue: Epilogue,
) -> Write:
    operands, views = to_views(operands_of(a, b, out, c), epilogue.gated)
    call = describe(a, b, out, operands, views, epilogue)
    write = staged(launch.prepare(gpu, call), operands, views)
    return write if bias is None else _with_flat_bias(write, bias, views[B].shape[-1])


def describe(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    operands: list[Operand],
    views: list[Layout],
    epilogue: Epilogue,
) -> GemmProblem:
    """The product of these tensors, once they are fitted."""
    *batch, m, n = views[OUT].shape
    order, aligned = _store_order(views[OUT], out.itemsize)
    return GemmProblem(
        m=m,
        n=n,
        k=a.shape[-1],
        batches=prod(batch),
        dtypes=(dtype_name(a.dtype), dtype_name(b.dtype)),
        out_dtype=dtype_name(out.dtype),
        a_k_major=views[A].has_aligned_rows(a.itemsize),
        b_k_major=views[B].transposed.has_aligned_rows(b.itemsize),
        batched=bool(batch),
        out_order=order,
        out_aligned=aligned and (has_usable_pointer(out) or bool(operands[OUT].repack)),
        epilogue=epilogue,
    )


def staged(inner: Write, operands: list[Operand], views: list[Layout]) -> Write:
    """Gives `inner` the fitted a, b, out and c, and its other arguments as they come."""
    write = _through_views(inner, operands, views)
    if any(operand.repack for operand in operands):
        write = _through_buffers(write, *(operand.repack for operand in operands))
    return write


def _store_order(out: Layout, itemsize: int) -> tuple[Literal["rows", "cols", "none"], bool]:
    """Along what `out` is contiguous, and whether those lines have aligned pitches."""
    if out.has_aligned_rows(itemsize):
        return "rows", True
    if out.transposed.has_aligned_rows(itemsize):
        return "cols", True
    return "rows" if out.steps[-1] == 1 else "cols" if out.steps[-2] == 1 else "none", False


def _through_views(inner: Write, operands: list[Operand], views: list[Layout]) -> Write:
    needed = [None if v.same_as(x.memory) else v for x, v in zip(operands, views, strict=True)]
    if not any(needed):
        return inner
    a_view, b_view, out_view, c_view = (*needed, None)[:4]

    def write(a: Any, b: Any, out: Any, alpha: float, beta: float, c: Any, bias: Any) -> None:
        a = a.as_strided(*a_view) if a_view else a
        b = b.as_strided(*b_view) if b_view else b
        out = out.as_strided(*out_view) if out_view else out
        inner(a, b, out, alpha, beta, c.as_strided(*c_view) if c_view else c, bias)

    return write


def _through_buffers(inner: Write, *repacks: Repack | None) -> Write:
    a_repack, b_repack, out_repack, c_repack = (*repacks, None)[:4]

    def write(a: Any, b: Any, out: Any, alpha: float, beta: float, c: Any, bias: Any) -> None:
        a = a_repack.read(a) if a_repack else a
        b = b_repack.read(b) if b_repack else b
        target = out_repack.allocate(out) if out_repack else out
        inner(a, b, target, alpha, beta, c_repack.read(c) if c_repack else c, bias)
        if out_repack:
            out_repack.write(out, target)

    return write


def _with_flat_bias(inner: Write, bias: Tensor, width: int) -> Write:
    if layout_of(bias).shape == (width,) and not bias.is_neg():
        return inner
    return lambda *rest: inner(*rest[:-1], rest[-1].resolve_neg().view(-1).expand(width))
