"""The function that fills the result of a scaled or grouped product on a GPU.

What the kernel cannot take is changed, one step at a time, into a product that it can.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.gemm import launch, writers
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.config import FACTORS, Epilogue, Granularity, Quantization
from cute_kernels.gemm.quantize.passes import dequantize, row_sums
from cute_kernels.gemm.views import A, B, factor_of, operands_of, to_views
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import Layout
from cute_kernels.runtime.plans import dtype_name
from cute_kernels.runtime.staging import layout_of

Tensors = dict[str, Tensor]  # a, b, out, and any of c, bias, offs and `FACTORS`
Write = Callable[[Tensors], object]


class Product(NamedTuple):
    gpu: Gpu
    activation: str = ""
    fast_accum: bool = False
    groups: str = ""  # as `GemmProblem` has them


def prepare(product: Product, tensors: Tensors) -> Write:
    """For tensors laid out like these. The result is not empty."""
    a, b = tensors["a"], tensors["b"]
    if a.shape[-1] == 0:
        return after(_with_depth, product)
    if changed := [name for name in tensors if _needs_conversion(name, tensors)]:
        return after(lambda xs: xs | {name: _converted(name, xs) for name in changed}, product)
    granularities: dict[str, Any] = {
        name: _granularity(name, layout_of(tensors[name]), tuple(tensors[name[-1]].shape))
        for name in FACTORS
        if name in tensors
    }
    dtypes = dtype_name(a.dtype), dtype_name(b.dtype)
    decodes = a.itemsize > b.itemsize and not product.groups  # that swaps the operands
    if not (
        (decodes or a.itemsize == b.itemsize) and Quantization(**granularities).is_fused(dtypes)
    ):
        return after(_dequantized, product)
    return _prepare_kernel(product, tensors)


def write_nothing(tensors: Tensors) -> None:
    pass


def after(change: Callable[[Tensors], Tensors], product: Product) -> Write:
    """Writes the product of the changed tensors, whose layouts the first call shows."""
    inner = None

    def write(tensors: Tensors) -> None:
        nonlocal inner
        tensors = change(tensors)
        inner = inner or prepare(product, tensors)
        inner(tensors)

    return write


def _with_operands(tensors: Tensors, a: Tensor, b: Tensor) -> Tensors:
    return {name: x for name, x in tensors.items() if name not in FACTORS} | {"a": a, "b": b}


def _with_depth(tensors: Tensors) -> Tensors:
    """For K = 0."""
    empty = (tensors[side].to(torch.bfloat16) for side in "ab")
    return _with_operands(tensors, *writers.zero_operands(*empty))


def _kernel_dtype(name: str, tensor: Tensor) -> torch.dtype:
    return torch.float32 if name in FACTORS else torch.int32 if name == "offs" else tensor.dtype


def _blocked_batches(name: str, tensors: Tensors) -> list[int]:
    if name not in FACTORS:
        return []
    sizes, full = layout_of(tensors[name]).unexpanded.shape[:-2], tensors[name[-1]].shape
    return [dim for dim, size in enumerate(sizes) if size not in (1, full[dim])]


def _needs_conversion(name: str, tensors: Tensors) -> bool:
    x = tensors[name]
    return name in (*FACTORS, "bias", "offs") and (
        x.is_neg()
        or x.dtype != _kernel_dtype(name, x)
        or x.device != tensors["a"].device
        or bool(_blocked_batches(name, tensors))
    )


def _converted(name: str, tensors: Tensors) -> Tensor:
    x, a = tensors[name], tensors["a"]
    if x.device != a.device:  # a 0-d CPU tensor; unlike a copy, a fill does not wait
        return a.new_full((), x.item(), dtype=torch.float32)
    if name in FACTORS:
        x = x.as_strided(*layout_of(x).unexpanded)
    x = x.to(_kernel_dtype(name, x)).resolve_neg()
    for dim in _blocked_batches(name, tensors):
        x = x.repeat_interleave(BLOCK, dim).narrow(dim, 0, tensors[name[-1]].shape[dim])
    return x


def _granularity(name: str, factor: Layout, operand: tuple[int, ...]) -> Granularity:
    rows, columns = (
        "one" if own == 1 else "each" if own == size else "blocks"
        for own, size in zip((1, 1, *factor.unexpanded.shape)[-2:], operand[-2:], strict=True)
    )
    return Granularity(rows, columns) if name[-1] == "a" else Granularity(columns, rows)


def _dequantized(tensors: Tensors) -> Tensors:
    """Two 8-bit operands become bf16, whose range holds any scale."""
    a, b = tensors["a"], tensors["b"]
    dtype = next((x.dtype for x in (a, b) if x.itemsize > 1), torch.bfloat16)

    def widened(values: Tensor, side: str) -> Tensor:
        if values.itemsize > 1:
            return values
        given = values, tensors.get(f"scale_{side}"), tensors.get(f"zero_{side}")
        views: list[Any] = [x if x is None else _with_two_batches(x, values) for x in given]
        return dequantize(views[0], views[1], views[2], dtype).view(values.shape)

    return _with_operands(tensors, widened(a, "a"), widened(b, "b"))


def _with_two_batches(x: Tensor, operand: Tensor) -> Tensor:
    if x.ndim > 4:
        x = x.expand(*operand.shape[:-2], -1, -1).flatten(0, -4)
    return x[(None,) * (4 - x.ndim)]


def _prepare_kernel(product: Product, tensors: Tensors) -> Write:
    a, b, out = tensors["a"], tensors["b"], tensors["out"]
    c, bias = tensors.get("c"), tensors.get("bias")
    batch = (1, len(tensors["offs"])) if product.groups else ()
    main = operands_of(a, b, out, c, batch)
    if product.groups == "rows":  # a group may start at any row, but a load only at 16 bytes
        main[A] = main[A]._replace(k_major=True)
    sides = {name: A if name[-1] == "a" else B for name in FACTORS if name in tensors}
    factors = [factor_of(tensors[name], main[side]) for name, side in sides.items()]
    operands, views = to_views(main + factors, grouped=bool(batch))

    count, granularities, repacks, more_views = len(main), dict[str, Any](), {}, {}
    for name, operand, view in zip(sides, operands[count:], views[count:], strict=True):
        granularities[name] = _granularity(name, view, views[sides[name]].shape)
        if operand.repack:
            repacks[name] = operand.repack
        if not view.unexpanded.same_as(operand.memory):
            more_views[name] = view.unexpanded
    if bias is not None:
        *_, group, column = (0, 0, *layout_of(bias).steps)
        lines = Layout((batch[1] if batch and group else 1, out.shape[-1]), (group, column))
        more_views["bias"] = lines if batch else Layout(lines.shape[1:], (column,))

    c_dtype, bias_dtype = ("" if x is None else dtype_name(x.dtype) for x in (c, bias))
    epilogue = Epilogue(c=c_dtype, bias=bias_dtype, activation=product.activation)
    fast = product.fast_accum and a.is_floating_point() and a.itemsize == 1
    quantization = Quantization(**granularities, fast_accum=fast)
    call = writers.describe(a, b, out, operands, views, epilogue)
    call = replace(call, quantization=quantization, groups=product.groups)
    kernel = _with_sums(launch.prepare(product.gpu, call), quantization.aux(call.dtypes), views)
    inner = writers.staged(kernel, operands[:count], views[:count])
    names = [name for name in (*sides, "bias", "offs") if name in tensors]

    def write(tensors: Tensors) -> None:
        more = {name: tensors[name] for name in names}
        for name, repack in repacks.items():
            more[name] = repack.read(more[name])
        for name, view in more_views.items():
            more[name] = more[name].as_strided(*view)
        inner(tensors["a"], tensors["b"], tensors["out"], 1.0, 1.0, tensors.get("c"), more)

    return write


def _with_sums(kernel: Callable[..., None], aux: list[str], views: list[Layout]) -> writers.Write:
    """Takes the bias and the rest as one last argument. A broadcast matrix is summed once."""
    a_lines, b_lines = (
        Layout((*view.unexpanded.shape[:-2], *view.shape[-2:]), view.strides)
        for view in (views[A], views[B].transposed)
    )
    sums_a, sums_b = "sums_a" in aux, "sums_b" in aux

    def write(a: Any, b: Any, out: Any, alpha: float, beta: float, c: Any, more: Tensors) -> None:
        if sums_a:
            more["sums_a"] = row_sums(a.as_strided(*a_lines))
        if sums_b:
            more["sums_b"] = row_sums(b.as_strided(*b_lines)).mT
        bias = more.pop("bias", None)
        kernel(a, b, out, alpha, beta, c, bias, **more)

    return write
