"""The arguments of a context-parallel attention call, checked on one rank."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from cute_kernels.attention import api, plan, scalars
from cute_kernels.attention.arguments import Given, check_given
from cute_kernels.attention.options import Options
from cute_kernels.integrations.distributed.agreement import Facts
from cute_kernels.integrations.distributed.schedule import Layout, check_layout

# The options of `flash_attention`.
_DEFAULTS: dict[str, Any] = {
    "causal": False,
    "scale": None,
    "window": None,
    "deterministic": False,
    **{name: x for name, x in Given._field_defaults.items() if not name.startswith("cu_seqlens")},
}


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: Options
    given: Given  # with plain numbers
    layout: Layout

    @staticmethod
    def of(
        function: str,
        operands: tuple[Tensor, Tensor, Tensor],
        layout: Layout,
        named: dict[str, Any],
        supported: Collection[str],
    ) -> "Call":
        check_layout(layout)
        _check_names(function, named, supported)
        refuse_dtensors(function, **dict(zip("qkv", operands, strict=True)), **named)
        q, k, v = api._operands(*operands)
        plan.validate(q, k, v)
        rest = _DEFAULTS | named
        options = api._options(*map(rest.pop, ("causal", "scale", "window", "deterministic")))
        if options.scale is not None and not math.isfinite(options.scale):
            raise ValueError(f"scale is {options.scale}; it must be finite")
        rest["softcap"] = scalars.softcap(rest["softcap"])
        rest["dropout_p"] = scalars.dropout_p(rest["dropout_p"]) or 0.0
        given = Given(**rest)
        check_given(q, k, given)
        return Call(q, k, v, options, given, layout)

    def facts(self, function: str, return_lse: bool) -> Facts:
        """All that ranks must agree on. One that needs no gradient would miss the backward."""
        q, k, v, options, given, layout = self
        differentiable = {"q": q, "k": k, "v": v, "sinks": given.sinks}
        needed = [name for name, x in differentiable.items() if x is not None and x.requires_grad]
        return {
            "the function": function,
            **differentiable,
            "layout": layout,
            "causal": {"none": False, "bottom_right": True}.get(options.mask, options.mask),
            "scale": options.scale,
            "window": (options.left, options.right),
            "deterministic": options.deterministic,
            **given._asdict(),
            "return_lse": bool(return_lse),
            "what needs a gradient": needed if torch.is_grad_enabled() else [],
        }

    def check_halves(self) -> None:
        for name, length in ("q", self.q.shape[1]), ("k", self.k.shape[1]):
            if self.layout == "zigzag" and length % 2:
                raise ValueError(
                    f'{name} has {length} tokens on this rank; layout="zigzag" needs two equal '
                    "chunks, as shard_sequence gives them"
                )


def refuse_dtensors(function: str, /, **arguments: object) -> None:
    for name, argument in arguments.items():
        if isinstance(argument, DTensor):
            raise TypeError(f"{name} is a DTensor; {function} takes plain tensors")


def _check_names(function: str, named: dict[str, Any], supported: Collection[str]) -> None:
    """An option that is not supported may still be passed at its default."""
    for name, value in named.items():
        if name not in _DEFAULTS:
            raise TypeError(f"{function} got an unexpected keyword argument {name!r}")
        is_default = not isinstance(value, Tensor) and value == _DEFAULTS[name]
        if name not in supported and not is_default:
            raise ValueError(f"{function} does not take {name}; it takes {', '.join(supported)}")
