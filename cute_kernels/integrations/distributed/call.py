"""The arguments of a context-parallel attention call, checked on one rank."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from cute_kernels.attention import api
from cute_kernels.attention.forward import check_qkv
from cute_kernels.attention.kernels.params import OPTIONS, Options
from cute_kernels.attention.options import CAUSAL, check_scale, checked, common
from cute_kernels.integrations.distributed.agreement import Facts
from cute_kernels.integrations.distributed.schedule import Layout, check_layout
from cute_kernels.runtime.dispatch import refuse_tangents

_DEFAULTS = {
    name: x
    for name, x in (api.flash_attention.__kwdefaults__ or {}).items()
    if name in Options._fields or name == "window"
}


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: Options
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
        q, k, v = api.operands(*operands)
        refuse_tangents(function, q=q, k=k, v=v)
        check_qkv(q, k, v)
        rest = _DEFAULTS | named
        fields = common(*map(rest.pop, ("causal", "scale", "window", "deterministic")))
        check_scale(fields[1])
        return Call(q, k, v, Options(*checked(q, k, Options(*fields, **rest))), layout)

    def facts(self, function: str, return_lse: bool) -> Facts:
        """All that ranks must agree on. One that needs no gradient would miss the backward."""
        q, k, v, options, layout = self
        differentiable = {"q": q, "k": k, "v": v, "sinks": options.sinks}
        needed = [name for name, x in differentiable.items() if x is not None and x.requires_grad]
        return {
            "the function": function,
            **differentiable,
            "layout": layout,
            "causal": CAUSAL[options.causal],
            "scale": options.scale,
            "window": (options.left, options.right),
            "deterministic": options.deterministic,
            **{name: getattr(options, name) for name in OPTIONS if name in _DEFAULTS},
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
