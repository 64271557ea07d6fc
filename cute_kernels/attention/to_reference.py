"""The reference, given an op's arguments. It stands in for the kernels on the CPU and in ONNX."""

from dataclasses import fields
from typing import Any

from torch import Tensor

from cute_kernels.attention.block_mask.api import unpack_bits
from cute_kernels.attention.kernels.params import OPTIONS, Options
from cute_kernels.attention.options import CAUSAL
from cute_kernels.reference.attention import Rule, attend, attend_packed
from cute_kernels.runtime.autograd import gradients_of

GRADIENTS = tuple(name for name, option in OPTIONS.items() if option.gradient)
_SHARED = tuple(field.name for field in fields(Rule) if field.name in OPTIONS)


def keywords(options: Options) -> dict[str, Any]:
    """The fields of a `Rule`, but for those that are unused."""
    named = {name: x for name in _SHARED if (x := getattr(options, name)) is not None}
    window = options.left, options.right
    return {"causal": CAUSAL[options.causal], "scale": options.scale, "window": window, **named}


def results(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    options = Options(*fields)
    mask = options.mask_bits
    if options.mask_cells is not None:
        mask = unpack_bits(mask, k.shape[1])
    rule = Rule(**keywords(options), attn_mask=mask)
    if options.cu_seqlens_q is None:
        return attend(q, k, v, rule)
    return attend_packed(q, k, v, options.cu_seqlens_q, options.cu_seqlens_k, rule)


def gradients(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor | None]:
    """Of q, k, v and the `GRADIENTS`, from the arguments of the backward's op."""
    _, dout, _, dlse, _, *fields = arguments
    options = Options(*fields)
    named = {name: x for name in GRADIENTS if (x := getattr(options, name)) is not None}

    def function(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Any:
        return results(q, k, v, *options._replace(**dict(zip(named, others, strict=True))))

    dq, dk, dv, *others = gradients_of(function, [q, k, v, *named.values()], (dout, dlse))
    return [dq, dk, dv, *map(dict(zip(named, others, strict=True)).get, GRADIENTS)]
