"""`linear` on a packed weight."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from cute_kernels import reference
from cute_kernels.gemm import frozen, launch
from cute_kernels.gemm.activation import activate
from cute_kernels.gemm.checks import check_linear, linear_shape
from cute_kernels.gemm.int4.unpack import unpack
from cute_kernels.gemm.int4.weight import Int4Weight, check_words, dequantize
from cute_kernels.gemm.matmul import matmul
from cute_kernels.runtime.checks import check_operands, check_tensors
from cute_kernels.runtime.dispatch import autocast, is_plain
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, signature


def int4_linear(x: Tensor, weight: Int4Weight, bias: Tensor | None, activation: str) -> Tensor:
    words, order = weight.words, weight.order
    if order is not None:
        check_tensors(x=x)
        _check(autocast(x), words, autocast(bias), *weight.sizes, activation)
        x = x.index_select(-1, order)
    if is_plain(x, words) if bias is None else is_plain(x, words, bias):
        return op.run(x, words, bias, *weight.sizes, activation)
    arguments = autocast(x), words, autocast(bias), *weight.sizes
    if activation and frozen.are_wanted(x, bias):
        return activate(op(*arguments, ""), activation)
    return op(*arguments, activation)


def _key(x: Tensor, words: Tensor, bias: Any, *rest: Any) -> Hashable:
    return signature(x), signature(words), bias is not None and signature(bias), rest


def _check(
    x: Tensor, words: Tensor, bias: Any, n: int, k: int, group_size: int, activation: str
) -> list[Result]:
    """As for a float weight of that shape."""
    check_words("weight.words", words, n, k, group_size)
    check_operands(x=x)
    check_linear(x, words.new_empty_strided((n, k), (0, 0), dtype=x.dtype), activation)
    return [Result(linear_shape(x, (n, k), bias, activation), x.dtype)]


def _prepare(gpu: Gpu, *values: Any) -> Launch:
    arguments = dict(zip(("out", "a", "b", *op.names[2:]), values, strict=True))
    n, activation = arguments["n"], arguments["activation"]
    if arguments["k"] == 0:
        product = launch.Product(gpu, activation)
        return launch.after(lambda xs: xs | {"b": xs["a"].new_empty(0, n)}, product, arguments)
    product = launch.Product(gpu, activation, group_size=arguments["group_size"])
    return launch.prepare(product, arguments)


def _reference(x: Tensor, words: Tensor, bias: Any, *rest: Any) -> Tensor:
    n, k, group_size, activation = rest
    weight = dequantize(words, n, k, group_size, x.dtype)
    return reference.linear(x, weight, bias, activation=activation)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, words, bias, *ctx.sizes, ctx.activation = inputs
    ctx.save_for_backward(x if ctx.activation else None, words, bias)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The words are packed for sums along a row, so `x`'s gradient takes a 16-bit copy."""
    (x, words, bias), (n, k, group_size), dx = ctx.saved_tensors, ctx.sizes, None
    dy = frozen.before(dy, ctx.activation, lambda: op(x, words, bias, *ctx.sizes, ""))
    if ctx.needs_input_grad[0]:
        dx = matmul(dy, unpack(words, group_size, dy.dtype)[:n, :k])
    return dx, None, frozen.of_bias(dy, bias) if ctx.needs_input_grad[2] else None, *[None] * 4


op = define_op(
    "int4_linear",
    "(Tensor x, Tensor words, Tensor? bias, SymInt n, SymInt k, SymInt group_size, str activation)"
    " -> Tensor",
    key=_key,
    likeness=launch.linear_likeness,
    check=_check,
    prepare=_prepare,
    reference=_reference,
    save=_save,
    backward=_backward,
    function="linear with an Int4Weight",
    no_onnx="export the model with the dequantized weight",
)
