"""The reference, given an op's arguments. It stands in for the kernels on the CPU and in ONNX."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor

from cute_kernels.attention.block_mask.api import unpack_bits
from cute_kernels.attention.kernels.config import GROUP
from cute_kernels.attention.kernels.params import FIRST_CAPTURED, FUNCTIONS, OPTIONS, Options
from cute_kernels.attention.options import CAUSAL
from cute_kernels.attention.repack import functions_of
from cute_kernels.device.program import MAX_TENSORS
from cute_kernels.reference.attention import Rule, attend, attend_packed
from cute_kernels.runtime.autograd import gradients_of

GRADIENTS = tuple(name for name, option in OPTIONS.items() if option.gradient)
_SHARED = tuple(field.name for field in fields(Rule) if field.name in OPTIONS)


def keywords(options: Options, k_len: int | None = None) -> dict[str, Any]:
    """The fields of a `Rule`, but for those that are unused. Ragged sequences have no `k_len`."""
    named = {name: x for name in _SHARED if (x := getattr(options, name)) is not None}
    named |= {name: x for name, x in zip(FUNCTIONS, functions_of(options), strict=True) if x}
    if (bits := options.mask_bits) is not None:
        cols = GROUP * bits.shape[3] if k_len is None else k_len
        named["attn_mask"] = unpack_bits(bits, cols) if bits.ndim == 5 else bits
    window = options.left, options.right
    return {"causal": CAUSAL[options.causal], "scale": options.scale, "window": window, **named}


def results(
    q: Tensor, k: Tensor, v: Tensor, *fields: Any, rounding: Any = None
) -> tuple[Tensor, Tensor]:
    options = Options(*fields)
    rule = Rule(
        **keywords(options, k.shape[1] if options.cu_seqlens_q is None else None), rounding=rounding
    )
    if options.cu_seqlens_q is None:
        return attend(q, k, v, rule)
    return attend_packed(q, k, v, options.cu_seqlens_q, options.cu_seqlens_k, rule)


def gradients(*arguments: Any) -> list[Tensor | None]:
    """Of q, k, v and the `GRADIENTS`, from the arguments of the backward's op."""
    return _gradients(GRADIENTS, *arguments)


def captured_gradients(*arguments: Any) -> list[Tensor | None]:
    """Of each captured tensor, from those of `captured_backward`'s."""
    names = Options._fields[FIRST_CAPTURED:][:MAX_TENSORS]
    wanted = [name if arguments[7] >> slot & 1 else "" for slot, name in enumerate(names)]
    return _gradients(wanted, *arguments)[3:]


def _gradients(names: Sequence[str], q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Any:
    _, dout, _, dlse, _, *fields = arguments
    options = Options(*fields)
    named = {name: x for name in names if (x := getattr(options, name, None)) is not None}

    def function(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Any:
        return results(q, k, v, *options._replace(**dict(zip(named, others, strict=True))))

    dq, dk, dv, *others = gradients_of(function, [q, k, v, *named.values()], (dout, dlse))
    return [dq, dk, dv, *map(dict(zip(named, others, strict=True)).get, names)]
