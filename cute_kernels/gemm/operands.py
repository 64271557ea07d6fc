"""Changes to a product's arguments that its kernel may need first, and the small passes in them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.quantize.config import MAX_GROUP, thread_group_size
from cute_kernels.gemm.blocks.sizes import BLOCK, ceil_div
from cute_kernels.gemm.kernels.config import FACTORS, SUM_BYTES, DequantizeKernel, RowSumsKernel
from cute_kernels.reference.quantize import dequantized as reference_values
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import dense
from cute_kernels.runtime.plans import Launch, Planned, Result, dtype_name, outline, shared
from cute_kernels.runtime.staging import layout_of

Arguments = dict[str, Any]  # by name; see `launch.prepare`


def with_depth(arguments: Arguments) -> Arguments:
    """For K = 0: operands with the same product, but with one aligned row of K."""
    a, b = arguments["a"], arguments["b"]
    dtype = a.dtype if a.dtype == b.dtype and a.itemsize > 1 else torch.bfloat16
    left = a.new_zeros(*a.shape[-2:-1], 8, dtype=dtype).expand(*a.shape[:-1], 8)
    if b.ndim == 1:
        return _with_operands(arguments, left, left.new_zeros(8))
    right = left.new_zeros(b.shape[-1], 8).T.expand(*b.shape[:-2], -1, -1)
    return _with_operands(arguments, left, right)


def _with_operands(arguments: Arguments, a: Tensor, b: Tensor) -> Arguments:
    return {name: x for name, x in arguments.items() if name not in FACTORS} | {"a": a, "b": b}


def unconverted(arguments: Arguments) -> list[str]:
    """The scales and zero points that the kernel cannot read as they are."""
    return [
        name
        for name in FACTORS
        if (x := arguments.get(name)) is not None
        and (
            x.is_neg()
            or x.dtype != torch.float32
            or x.device != arguments["a"].device
            or _blocked_batches(name, arguments)
        )
    ]


def converted(names: Sequence[str], arguments: Arguments) -> Arguments:
    return arguments | {name: _converted(name, arguments) for name in names}


def _blocked_batches(name: str, arguments: Arguments) -> list[int]:
    sizes, full = layout_of(arguments[name]).unexpanded.shape[:-2], arguments[name[-1]].shape
    return [dim for dim, size in enumerate(sizes) if size not in (1, full[dim])]


def _converted(name: str, arguments: Arguments) -> Tensor:
    x, a = arguments[name], arguments["a"]
    if x.device != a.device:  # a 0-d CPU tensor; unlike a copy, a fill does not wait
        return a.new_full((), x.item(), dtype=torch.float32)
    x = x.as_strided(*layout_of(x).unexpanded).float().resolve_neg()
    for dim in _blocked_batches(name, arguments):
        x = x.repeat_interleave(BLOCK, dim).narrow(dim, 0, arguments[name[-1]].shape[dim])
    return x


def dequantized(arguments: Arguments) -> Arguments:
    """Two 8-bit operands become bf16, whose range holds any scale."""
    a, b = arguments["a"], arguments["b"]
    dtype = next((x.dtype for x in (a, b) if x.itemsize > 1), torch.bfloat16)

    def widened(values: Tensor, side: str) -> Tensor:
        if values.itemsize > 1:
            return values
        given = values, arguments.get(f"scale_{side}"), arguments.get(f"zero_{side}")
        views = [x if x is None else _with_two_batches(x, values) for x in given]
        return dequantize.run(*views, dtype).view(values.shape)

    return _with_operands(arguments, widened(a, "a"), widened(b, "b"))


def _with_two_batches(x: Tensor, operand: Tensor) -> Tensor:
    if x.ndim > 4:
        x = x.expand(*operand.shape[:-2], -1, -1).flatten(0, -4)
    return _batched(x)


def _batched(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def sums_along_k(side: str, operand: Tensor) -> Tensor:
    """Of an operand as the kernel sees it. A broadcast matrix is summed once."""
    operand = operand if side == "a" else operand.mT
    if operand.ndim > 2:
        batch = layout_of(operand).unexpanded.shape[:-2]
        operand = operand.as_strided((*batch, *operand.shape[-2:]), operand.stride())
    sums = row_sums.run(operand)
    return sums if side == "a" else sums.mT


def _prepare_row_sums(gpu: Gpu, sums: Tensor, x: Tensor) -> Launch:
    kernel = compiler.load(RowSumsKernel(), gpu.target)
    threads = min(thread_group_size(ceil_div(x.shape[-1], SUM_BYTES)), MAX_GROUP)
    return shared(lambda sums, x: kernel(_batched(x), _batched(sums), threads))


# int32 (..., 1), from int8 of rank 2 or 4 whose rows are contiguous and start aligned.
row_sums = Planned(
    ["x"],
    check=lambda x: [Result((*x.shape[:-1], 1), torch.int32)],
    likeness=lambda x: outline(x, x.ndim - 1),
    prepare=_prepare_row_sums,
    reference=lambda x: x.sum(-1, keepdim=True, dtype=torch.int32),
)


def _is_column_major(x: Tensor) -> bool:
    return x.stride(-2) < x.stride(-1)


def _dequantize_likeness(values: Tensor, scale: Any, zero: Any, dtype: torch.dtype) -> Hashable:
    return (
        outline(values, values.ndim),
        _is_column_major(values),
        scale is None,
        zero is None,
        dtype,
    )


def _check_dequantize(values: Tensor, scale: Any, zero: Any, dtype: torch.dtype) -> list[Result]:
    if _is_column_major(values):
        return [Result.of(dense(values.mT.shape).transposed, dtype)]
    return [Result(tuple(values.shape), dtype)]


def _prepare_dequantize(
    gpu: Gpu, out: Tensor, values: Tensor, scale: Any, zero: Any, dtype: torch.dtype
) -> Launch:
    names, by_columns = (dtype_name(values.dtype), dtype_name(dtype)), _is_column_major(values)
    kernel = compiler.load(
        DequantizeKernel(*names, scale is not None, zero is not None), gpu.target
    )

    def view(x: Any) -> Any:
        return x if x is None else _batched((x.mT if by_columns else x).detach().resolve_neg())

    def launch(out: Tensor, values: Tensor, scale: Any, zero: Any, dtype: torch.dtype) -> None:
        kernel(view(values).view(torch.uint8), view(scale), view(zero), view(out))

    return shared(launch)


# `scale * (values - zero)` in fp16 or bf16, column-major if `values` is. All have rank 2, or all 4,
# at any strides. The factors are fp32 and follow the scale rule.
dequantize = Planned(
    ["values", "scale", "zero", "dtype"],
    likeness=_dequantize_likeness,
    check=_check_dequantize,
    prepare=_prepare_dequantize,
    reference=lambda values, scale, zero, dtype: reference_values(values, scale, zero),
)
