"""The op `flash_attention_8bit`. It has no gradient.

It takes q, k and v, their scales, the precision and the output's dtype, then the first fields of
`Options`.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import backward, forward, to_reference
from cute_kernels.attention.invariance import check_invariance
from cute_kernels.attention.kernels.params import Options
from cute_kernels.attention.kernels.quantized.config import CODES, MAX_DIM
from cute_kernels.attention.options import (
    SCHEMA,
    check_broadcast,
    check_kind,
    check_scale,
    default_scale,
    key_of,
    likeness_of,
)
from cute_kernels.attention.quantized import launch
from cute_kernels.attention.quantized.worth import check_cores
from cute_kernels.attention.repack import for_kernels, roughly, staged, widened
from cute_kernels.gemm.blocks.sizes import round_up
from cute_kernels.reference.quantized_attention import out_dtype_of, precision_of, scaled
from cute_kernels.runtime.checks import DTYPES, check_operands
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, shared, signature
from cute_kernels.runtime.staging import has_aligned_rows

_FIELDS = 8  # the place of the first
_BYTES = torch.int8, torch.float8_e4m3fn


def checked(inputs: Sequence[Tensor], scales: Sequence[Any], precision: Any, out_dtype: Any) -> Any:
    """The op's arguments after `v`, up to its fields. `inputs` have the caller's rank."""
    precision, q = precision_of(precision, *inputs[:2]), inputs[0]
    if precision not in CODES:
        raise ValueError(f'precision is {precision!r}; it must be "int8" or "fp8"')
    for name, x, scale in zip("qkv", inputs, scales, strict=True):
        _check_input(name, x, scale, q, precision)
    if wide := {name: x for name, x in zip("qkv", inputs, strict=True) if x.itemsize > 1}:
        check_operands(**wide)
    dtype, allowed = out_dtype_of(out_dtype, *inputs), DTYPES["cuda" if q.is_cuda else "cpu"]
    if dtype not in allowed:
        raise TypeError(f"out_dtype is {dtype}; it must be one of {', '.join(map(str, allowed))}")
    return *[x if x is None else x[(None,) * (4 - x.ndim)] for x in scales], precision, dtype


def _check_input(name: str, x: Tensor, scale: Any, q: Tensor, precision: str) -> None:
    if x.itemsize > 1:
        check_kind(name, x, q, (x.dtype,))
        if scale is not None:
            raise ValueError(
                f"{name}_scale is given, but {name} is {x.dtype}; only 8 bits take one"
            )
        return
    if name == "v":
        check_kind(name, x, q, _BYTES)
    else:
        codes = getattr(torch, CODES[precision])
        check_kind(name, x, q, (codes,), f", for precision {precision!r}")
    if scale is not None:
        check_kind(f"{name}_scale", scale, q, (torch.float32,))
        check_broadcast(f"{name}_scale", scale.shape, f"{name} with a dim of 1", (*x.shape[:-1], 1))
    elif x.dtype == torch.int8:
        raise ValueError(f"{name} is {x.dtype}; it needs {name}_scale")


def _key(*arguments: Any) -> Hashable:
    tensors = [x if x is None else signature(x) for x in arguments[:6]]
    return *tensors, *arguments[6:_FIELDS], key_of(*arguments[_FIELDS:])


def _likeness(*arguments: Any) -> Hashable:
    inputs = [roughly(x, False) for x in arguments[:3]]
    scales = [x is None for x in arguments[3:6]], launch.per_token(arguments[3:6])
    return *inputs, *scales[0], scales[1], *arguments[6:_FIELDS], likeness_of(*arguments[_FIELDS:])


def _check(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Result]:
    forward.check_shapes(q, k, v, most=MAX_DIM)
    check_scale(rest[_FIELDS - 2])
    check_invariance(Options(*rest[_FIELDS - 3 :])._replace(precision=rest[3]))
    out, lse = forward.results_of(q, v)
    return [out._replace(dtype=rest[4]), lse]


def _constant(q: Tensor, k: Tensor, *rest: Any) -> tuple[float, float] | None:
    has_none = backward.has_no_scores(q, k, Options(*rest[_FIELDS - 2 :]))
    return (0, -math.inf) if has_none else None


def _prepare(gpu: Gpu, out: Tensor, lse: Any, *arguments: Any) -> Launch:
    inputs, (precision, dtype) = arguments[:3], arguments[6:_FIELDS]
    options = Options(*arguments[_FIELDS:])
    check_cores(gpu, precision)
    kernels = launch.prepare_kernels(gpu, inputs, arguments[3:6], precision, dtype, options)
    convert, no_lse = for_kernels(options), inputs[0].new_empty((0, 0, 0), dtype=torch.float32)
    dims = [round_up(max(x.shape[3], 1), 16 // x.itemsize) for x in inputs]
    copied = [i for i, x in enumerate(inputs) if x.shape[3] != dims[i] or not has_aligned_rows(x)]
    default = default_scale(inputs[0])

    def run(out: Tensor, lse: Any, *arguments: Any) -> None:
        inputs = [widened(x, dims[i]) if i in copied else x for i, x in enumerate(arguments[:3])]
        scales = [x if x is None else x.resolve_neg() for x in arguments[3:6]]
        fields, lse = arguments[_FIELDS:], no_lse if lse is None else lse
        scale = default if fields[1] is None else fields[1]
        kernels(inputs, scales, out, lse, scale, convert and convert(fields))

    return shared(staged(run, outputs={0: out}, inputs={}))


def _reference(*arguments: Any) -> tuple[Tensor, Tensor]:
    precision, _ = arguments[6:_FIELDS]
    inputs, rounding = scaled(arguments[:3], arguments[3:6], precision)
    return to_reference.results(*(*inputs, *arguments[_FIELDS:]), rounding=rounding)


op = define_op(
    "flash_attention_8bit",
    "(Tensor q, Tensor k, Tensor v, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, "
    f"str codes, ScalarType out_dtype, {SCHEMA}) -> (Tensor, Tensor)",
    function="attention in 8 bits",
    key=_key,
    likeness=_likeness,
    out_likeness=has_aligned_rows,
    check=_check,
    constant=_constant,
    prepare=_prepare,
    reference=_reference,
    no_onnx="export the model without a precision",
)
