"""The ops of a product with a user's `epilogue`.

Without gradients it is one kernel. If a derivative depends on the product, a call that `trains`
keeps that in fp32, as its second result, and runs the function as a second kernel.
"""

from collections.abc import Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.device.program import MAX_TENSORS, Node, Scattered, parse
from cute_kernels.gemm import gradients, launch
from cute_kernels.gemm.activation import activate, activate_backward
from cute_kernels.gemm.checks import result_dtype, result_shape
from cute_kernels.gemm.kernels.config import FunctionKernel
from cute_kernels.pointwise import sums
from cute_kernels.pointwise.api import (
    CAPTURES_SCHEMA,
    call,
    captures_key,
    check_sizes,
    for_launch,
    split,
)
from cute_kernels.pointwise.evaluate import Bound
from cute_kernels.reference.gemm import places_of
from cute_kernels.reference.pointwise import Epilogue
from cute_kernels.runtime import compiler
from cute_kernels.runtime.autograd import is_zero, no_second_derivative
from cute_kernels.runtime.checks import WITH_FP32, check_operands
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import OPS, define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, is_shared, shared, signature

# The forward takes eight arguments of `matmul`'s op, and `trains`. The function's follow.
_OWN, _TEXT, _CAPTURED = 8, 9, 12
STORED = "float16", "bfloat16", "float32"  # the dtypes that a kernel writes
_FUNCTION = f"str? epilogue=None, {CAPTURES_SCHEMA}"


def _bound(text: str, *captures: Any) -> Bound:
    return split([text], *captures)[0]


def _height(shape: tuple[int, ...], a: Tensor) -> int:
    """Of each matrix in a result."""
    return shape[-2] if a.ndim > 1 else 1


def product(arguments: tuple[Any, ...], out: Tensor | None, epilogue: Epilogue) -> Any:
    """For the first `_OWN` arguments."""
    trains = torch.is_grad_enabled() and any(
        getattr(x, "requires_grad", False) for x in arguments[:4]
    )
    return call(op, (*arguments, trains), out, epilogue=epilogue)[0]


def _keeps(activation: str, trains: bool, text: str | None = None) -> bool:
    return trains and text is not None and (bool(activation) or _reads_values(text, ~0))


def _wide(a: Tensor) -> torch.dtype:
    return torch.promote_types(a.dtype, torch.float32)


def _check(a: Tensor, b: Tensor, c: Any, bias: Any, activation: str, *rest: Any) -> list[Result]:
    check_operands(WITH_FP32, a=a, b=b)
    if b.ndim == 1:
        raise ValueError("the right operand is a vector; with an epilogue it must have columns")
    shape = result_shape(a, b, c, bias, activation)
    kept = result_shape(a, b, c, bias, "") if _keeps(activation, *rest[3:5]) else (0,)
    return [Result(shape, result_dtype(a, None, rest[2])), Result(kept, _wide(a))]


def _prepare(gpu: Gpu, out: Tensor, kept: Tensor, *arguments: Any) -> Launch:
    def named(out: Tensor, kept: Tensor, *arguments: Any) -> dict[str, Any]:
        own = dict(zip(("out", *op.names), (out, *arguments[:_OWN]), strict=False))
        captures = for_launch(_bound(*arguments[_TEXT:]))
        return own | {"height": _height(out.shape, arguments[0]), "captures": captures}

    check_sizes("epilogue", *out.shape[-2:])
    if _keeps(arguments[4], *arguments[_OWN : _TEXT + 1]):
        return _prepare_apart(gpu, out, arguments[_TEXT])
    inner = launch.prepare(
        launch.Product(gpu, arguments[4], function=arguments[_TEXT]), named(out, kept, *arguments)
    )
    return shared(lambda *values: inner(*named(*values).values()), when=is_shared(inner))


def _prepare_apart(gpu: Gpu, out: Tensor, text: str) -> Launch:
    config = FunctionKernel(text, (dtype_name(out.dtype),), _has_vectors(out))
    kernel = compiler.load(config, gpu.target)

    def launch(out: Tensor, kept: Tensor, *arguments: Any) -> None:
        a, b, c, bias, activation, alpha, beta = arguments[:7]
        OPS["matmul"].run_into(kept, a, b, c, bias, "", alpha, beta, kept.dtype)
        values = activate.run(kept, activation) if activation else kept
        captures = for_launch(_bound(*arguments[_TEXT:]))
        kernel(None, _rows(values), (_rows(out),), _height(out.shape, a), captures, None)

    return launch


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _has_vectors(x: Tensor) -> bool:
    return x.shape[-1] % 8 == 0


def _reference(a: Tensor, b: Tensor, c: Any, bias: Any, activation: str, *rest: Any) -> Any:
    alpha, beta, out_dtype, trains, *function = rest
    matmul = partial(reference.matmul, a, b, c=c, bias=bias, alpha=alpha, beta=beta)
    out = matmul(activation=activation, out_dtype=out_dtype, epilogue=_bound(*function))
    keeps = _keeps(activation, trains, function[0])
    return out, matmul(out_dtype=_wide(a)) if keeps else a.new_empty(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:4], *inputs[_CAPTURED:])
    ctx.numbers, ctx.result = inputs[4:_CAPTURED], (output[0].shape, output[0].dtype)


def _backward(ctx: Any, dy: Any, _: Any) -> tuple[Tensor | None, ...]:
    (before, a, b, c, bias, *captured), needs = ctx.saved_tensors, ctx.needs_input_grad
    (activation, alpha, beta, _, trains, *function), matmul = ctx.numbers, OPS["matmul"]
    if is_zero(dy):
        dy = a.new_zeros(ctx.result[0], dtype=ctx.result[1])
    wanted, values = sums.wanted_of(needs[_CAPTURED:]), None
    if activation or _reads_values(function[0], wanted):
        if not trains:  # only captured tensors do, or the graph was traced without gradients
            before = matmul(a, b, c, bias, "", alpha, beta, _wide(a), None)
        values = activate(before, activation) if activation else before
    dtype = _wide(a) if activation else dy.dtype
    height = _height(dy.shape, a)
    dx, *others = backward_op(dy, values, height, dtype, wanted, *function, *captured)
    if activation:
        dx = activate_backward(before, dx, activation)
    inputs = [None if x is None else gradients.Input.of(x) for x in (a, b, c, bias)]
    own = gradients.compute(matmul, dx, a, b, inputs, needs, alpha, beta)
    return (*own, *[None] * (_CAPTURED - len(own)), *others)[: len(needs)]


@cache
def _reads_values(text: str, wanted: int) -> bool:
    """Whether the derivatives do, or the places to which they go."""
    program = parse(text)
    pairs = [pair for pair in program.partials if wanted >> program.nodes[pair[0]].value & 1]
    nodes: Any = [program.slope, *(i for pair in pairs for i in pair)]
    return any(0 in program.reads[i] for i in nodes)


def _key(*arguments: Any) -> Hashable:
    return OPS["matmul"].key(*arguments[:_OWN]), arguments[_OWN], captures_key(*arguments[_TEXT:])


op = define_op(
    "matmul_with_epilogue",
    "(Tensor a, Tensor b, Tensor? c, Tensor? bias, str activation, Scalar alpha, Scalar beta, "
    f"ScalarType out_dtype, bool trains, {_FUNCTION}) -> (Tensor, Tensor)",
    function="matmul",
    in_place="c",
    key=_key,
    likeness=lambda *x: (OPS["matmul"].likeness(*x[:_OWN]), *x[_OWN : _TEXT + 1]),
    out_likeness=launch.rows_likeness,
    check=_check,
    prepare=_prepare,
    reference=_reference,
    save=_save,
    backward=_backward,
)


# The backward takes `dy`, the function's `values` or None, `height`, `dtype`, `wanted`, and the
# function. It gives the gradient of the values in `dtype`, and those of the wanted tensors.


def _direct(dy: Tensor, height: int, wanted: int, text: str, *captures: Any) -> tuple[int, ...]:
    """The wanted tensors that have one element for each of `dy`'s, which needs no sum."""
    if dy.numel() != height * dy.shape[-1]:
        return ()
    slots, shape = [x for x in _read_in_place(text) if wanted >> x & 1], (height, dy.shape[-1])
    return tuple([slot for slot in slots if captures[2 + slot].shape == shape])


@cache
def _read_in_place(text: str) -> list[int]:
    """The tensors that the function reads once, and at its own row and column."""
    program, own = parse(text), [Node("argument", "int", (), i) for i in (1, 2)]
    loads = [program.nodes[load] for load, _ in program.partials]
    slots = [load.value for load in loads]
    in_place = (x.value for x in loads if [program.nodes[i] for i in x.inputs] == own)
    stored = (slot for slot in in_place if program.tensors[slot][0] in STORED)
    return [slot for slot in stored if slots.count(slot) == 1]


def _backward_likeness(dy: Tensor, values: Any, height: int, dtype: Any, *rest: Any) -> Hashable:
    choices = values is None, dtype, *rest[:2], torch.are_deterministic_algorithms_enabled()
    return (
        dy.dtype,
        dy.device,
        dy.numel() > 0,
        _has_vectors(dy),
        _direct(dy, height, *rest),
        choices,
    )


def _backward_key(dy: Tensor, values: Any, *rest: Any) -> Hashable:
    return signature(dy), _backward_likeness(dy, values, *rest), captures_key(*rest[3:])


def _check_backward(dy: Tensor, values: Any, height: int, *rest: Any) -> list[Result | None]:
    return [Result(tuple(dy.shape), rest[0]), *sums.results_of(rest[1], rest[5:])]


def _prepare_backward(gpu: Gpu, dx: Tensor, *rest: Any) -> Launch:
    dy, values, height, _, wanted, text, *captures = rest[MAX_TENSORS:]
    direct = _direct(dy, height, wanted, text, *captures)
    slots = tuple(slot for slot in range(MAX_TENSORS) if wanted >> slot & 1 and slot not in direct)
    fixed_point = torch.are_deterministic_algorithms_enabled()
    scattered = Scattered(slots, fixed_point) if slots else None
    dtypes = tuple(dtype_name(x.dtype) for x in (dx, *[rest[slot] for slot in direct]))
    reads = dtype_name(dy.dtype), values is not None
    config = FunctionKernel(text, dtypes, _has_vectors(dy), *reads, direct, scattered)
    kernel = compiler.load(config, gpu.target)

    def launch(dx: Tensor, *rest: Any) -> None:
        dy, values, height, _, _, *function = rest[MAX_TENSORS:]
        inputs = _rows(dy.resolve_neg()), values if values is None else _rows(values)
        results = _rows(dx), *[rest[slot] for slot in direct]
        arguments = *inputs, results, height, for_launch(_bound(*function))
        if slots:
            summed = [rest[slot] for slot in slots]
            sums.add_up(lambda x: kernel(*arguments, x), summed, fixed_point, text, dx.numel())
        else:
            kernel(*arguments, None)

    return shared(launch)


def _reference_backward(dy: Tensor, values: Any, height: int, *rest: Any) -> list[Tensor | None]:
    incoming = dy.to(torch.promote_types(dy.dtype, torch.float32))
    given = incoming if values is None else values
    found = _bound(*rest[2:]).gradients([given, *places_of(given, height)], incoming)
    return [*found, *[None] * MAX_TENSORS][: 1 + MAX_TENSORS]


backward_op = define_op(
    "epilogue_backward",
    "(Tensor dy, Tensor? values, SymInt height, ScalarType dtype, int wanted, "
    f"{_FUNCTION}) -> (Tensor, {sums.RETURNS})",
    key=_backward_key,
    likeness=_backward_likeness,
    check=_check_backward,
    constant=lambda dy, *rest: None if dy.numel() else [0] * (1 + MAX_TENSORS),
    prepare=_prepare_backward,
    reference=_reference_backward,
    backward=no_second_derivative("linear or matmul with an epilogue"),
)
