"""How users' functions reach an op: as its last arguments.

Those are each function's program or None, all their floats, all their integers, and their tensors.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from cute_kernels.device.program import MAX_INDEX, MAX_TENSORS, parse
from cute_kernels.pointwise.evaluate import Bound
from cute_kernels.pointwise.record import StandIn, Tape
from cute_kernels.pointwise.trace import program_text
from cute_kernels.runtime.dispatch import refuse_onnx, subclass_rule
from cute_kernels.runtime.invariance import guard_on_mode
from cute_kernels.runtime.op import OPS, Op

CAPTURES_SCHEMA = "float[]? floats=None, SymInt[]? integers=None, " + ", ".join(
    f"Tensor? captured_{slot}=None" for slot in range(MAX_TENSORS)
)

# By the keyword that takes the function.
PARAMETERS = {
    "score_mod": ("score", "b", "h", "q_idx", "kv_idx"),
    "mask_mod": ("b", "h", "q_idx", "kv_idx"),
    "epilogue": ("value", "row", "column"),
}
DTYPES = {
    name: tuple(torch.float32 if x in ("score", "value") else torch.int64 for x in parameters)
    for name, parameters in PARAMETERS.items()
}


class Recorded(NamedTuple):
    tape: Tape
    result: Any  # what the function returned


def call(op: Op, arguments: Sequence[Any], out: Tensor | None = None, **functions: Any) -> Any:
    """`op(*arguments, ...)`, or `op.into`. `functions` come in the op's order, and may be None."""
    for name, function in functions.items():
        if function is not None:
            _check_use(op, arguments, name, function)
    if is_dynamo_compiling():
        from cute_kernels.pointwise import dynamo  # which imports Dynamo

        guard_on_mode()
        return dynamo.call(op, arguments, out, functions)
    recorded = [x if x is None else record(name, x, arguments[0]) for name, x in functions.items()]
    return finish(op.name, arguments, out, recorded)


def _check_use(op: Op, arguments: Sequence[Any], name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    if subclass_rule(op.function, *arguments):
        raise TypeError(f"{name} counts along whole tensors, so it does not take sharded ones")
    refuse_onnx(f"a call with {name}", "use cute_kernels.reference")


def record(name: str, function: Callable[..., Any], beside: Tensor) -> Recorded:
    tape = Tape(name, beside)
    arguments = tape.arguments(DTYPES[name])
    try:
        return Recorded(tape, function(*arguments))
    except TypeError:
        _check_signature(name, function)
        raise


def _check_signature(name: str, function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function).bind(*PARAMETERS[name])
    except (TypeError, ValueError):
        raise TypeError(f"{name} must take ({', '.join(PARAMETERS[name])})") from None


def finish(
    op_name: str, arguments: Sequence[Any], out: Tensor | None, recorded: Sequence[Recorded | None]
) -> Any:
    texts, tapes = [x and text_of(*x) for x in recorded], [x.tape for x in recorded if x]
    tensors = [tensor for tape in tapes for tensor in tape.tensors]
    if len(tensors) > MAX_TENSORS:
        names = " and ".join(tape.name for tape in tapes)
        raise ValueError(
            f"{len(tensors)} tensors are captured by {names}; a call takes at most {MAX_TENSORS}, "
            "so stack some of them"
        )
    floats = [x for tape in tapes for x in tape.floats] or None
    integers = [x for tape in tapes for x in tape.integers] or None
    op, arguments = OPS[op_name], (*arguments, *texts, floats, integers, *tensors)
    return op(*arguments) if out is None else op.into(out, *arguments)


def text_of(tape: Tape, result: Any) -> str:
    if not isinstance(result, (StandIn, Tensor)):
        raise TypeError(f"{tape.name} returns {result!r}; it must return a tensor")
    step = tape.operand(result)
    return program_text(tape.name, tuple(tape.steps), step)


def split(
    texts: Sequence[str | None], floats: Any = None, integers: Any = None, *tensors: Any
) -> list[Any]:
    """From an op's last arguments to each function's `Bound`, or None."""
    found: list[Bound | None] = []
    rests = [tensors, floats or (), integers or ()]
    for text in texts:
        if text is None:
            found.append(None)
            continue
        program = parse(text)
        counts = len(program.tensors), program.floats, program.integers
        found.append(Bound(text, *[rest[:n] for rest, n in zip(rests, counts, strict=True)]))
        rests = [rest[n:] for rest, n in zip(rests, counts, strict=True)]
    return found


def captures_key(text: str, floats: Any = None, integers: Any = None, *tensors: Any) -> Hashable:
    """What a plan reads of the last arguments of an op with one function."""
    return text, *[x if x is None else (x.shape, x.stride()) for x in tensors]


def for_launch(bound: Bound) -> tuple[Any, ...] | None:
    """As `lowering.fake_captures` has them. Kernels read by element, so any strides do."""
    tensors = [
        x.view(torch.uint8) if x.dtype is torch.bool else x.resolve_neg() if x.is_neg() else x
        for x in bound.tensors
    ]
    return (*tensors, *bound.floats, *bound.integers) or None


def check_sizes(name: str, *sizes: int) -> None:
    """Of the dimensions that a function's indices count along."""
    if max(sizes) > MAX_INDEX:
        raise ValueError(f"{name} would count to {max(sizes)}; on a GPU its indices end at 2^29")
