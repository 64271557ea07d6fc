"""`accelerate`: a whole model on our kernels, in place."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from cute_kernels.gemm.checks import check_precision
from cute_kernels.integrations.transformers import layers, loss, rebinding, refusals
from cute_kernels.integrations.transformers.batching import NAME
from cute_kernels.integrations.transformers.experts import activation_of
from cute_kernels.integrations.transformers.switching import Left

PARTS = "attention", "vision", "rotary", "linear", "mlp", "norm", "experts", "loss"
_ROUTERS = "gate", "router", "shared_expert_gate"


@dataclass
class Report:
    """By part, the names of the modules that changed; and those that were left, with the reason."""

    changed: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, dict[str, str]] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{part}: changed {_listed(names)}" for part, names in self.changed.items()]
        for part, reasons in self.left.items():
            for reason in dict.fromkeys(reasons.values()):
                names = [name for name in reasons if reasons[name] == reason]
                lines.append(f"{part}: left {_listed(names)}, as {reason}")
        return "\n".join(lines)

    def note(self, part: str, name: str, switch: Callable[..., bool], *arguments: Any) -> None:
        try:
            if switch(*arguments):
                self.changed.setdefault(part, []).append(name)
        except Left as reason:
            self.left.setdefault(part, {})[name] = str(reason)


def _listed(names: list[str]) -> str:
    kinds = list(dict.fromkeys(name.rpartition(".")[2] or "the model" for name in names))
    return f"{len(names)} ({', '.join(kinds)})"


def switch_all(model: nn.Module, precision: str | None, skip: Collection[str]) -> Report:
    check_precision(precision)
    if isinstance(skip, str) or not set(skip) <= set(PARTS):
        raise ValueError(f"skip is {skip!r}; it must be a collection of some of {PARTS}")
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    models = {name: x for name, x in modules.items() if isinstance(x, PreTrainedModel)}
    if not models:
        raise TypeError(f"model is a {type(model).__name__}; it must be or hold a PreTrainedModel")
    outer = {x: models[x] for x in models if not any(_is_within(x, y) for y in models)}
    report = Report()
    if "attention" not in skip:
        with refusals.unchanged_on_error(model):  # first, since it may refuse the model
            for name, own in outer.items():
                report.note("attention", name, _switch_attention, own)
    for own in outer.values():
        if "experts" not in skip and any(map(_are_experts, own.modules())):
            own.set_experts_implementation(NAME)
    adapters = [
        f"{name}.{layer}"
        for name, x in modules.items()
        for layer in getattr(type(x), "adapter_layer_names", ())
    ]
    for name, module in modules.items():
        is_adapter = isinstance(module, nn.Linear) and any(_is_within(name, x) for x in adapters)
        switches: dict[str, tuple[Any, ...]] = {
            "vision": (rebinding.switch_packed,),
            "rotary": (rebinding.switch_rotary,),
            "linear": (_leave_adapter,)
            if is_adapter
            else (layers.switch_linear, _of(name, precision)),
            "mlp": (layers.switch_mlp,),
            "norm": (layers.switch_norm,),
            "experts": (_switch_experts, precision),
            "loss": (loss.switch_loss,),
        }
        for part, (switch, *options) in switches.items():
            if part not in skip:
                report.note(part, name, switch, module, *options)
    return report


def _is_within(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _of(name: str, precision: str | None) -> str | None:
    """Embeddings, heads and routers keep 16 bits: all that is in no numbered block, or picks."""
    is_in_block = re.search(r"(^|\.)\d+\.", name) is not None
    return precision if is_in_block and not set(_ROUTERS) & set(name.split(".")) else None


def _switch_attention(model: Any) -> bool:
    try:
        model.set_attn_implementation(NAME)
    except ValueError as error:
        raise ValueError(f'{error}. With skip=["attention"], accelerate does the rest') from None
    if model.config._attn_implementation != NAME:
        raise Left("transformers cannot switch this model's")
    return True


def _leave_adapter(module: nn.Module) -> bool:
    raise Left("an adapter is too small to gain")


def _are_experts(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def _switch_experts(module: Any, precision: str | None) -> bool:
    if not _are_experts(module):
        return False
    if module.config._experts_implementation != NAME:
        raise Left("transformers cannot switch this model's")
    if activation_of(module) is None:
        raise Left("they have another gate or a norm, and run on transformers' grouped products")
    module.precision = precision
    return True
