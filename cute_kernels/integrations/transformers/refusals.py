"""Refuses a model that cannot use our attention, when it is built with or set to "cute_kernels".

transformers lets any model take any registered name, also one whose layers never look it up. So
the layers are judged here, by the names that their code uses.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, wraps
from types import CodeType, FunctionType
from typing import Any, NoReturn

from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from cute_kernels.integrations.transformers.batching import NAME

_ON_THE_MASK = "computes on the attention mask, which is no tensor here"
# Layers whose code does not show it, by the name of their class.
_CAUSES = {
    "DogeAttention": "makes a mask of its own for each head, from all queries and keys",
    "InformerProbSparseAttention": _ON_THE_MASK,
    "NemotronAsrStreamingEncoderAttention": _ON_THE_MASK,
    "MiniMaxM3VLIndexer": "selects keys by block_indices",
}
_OWN = "computes attention in code of its own"
_FROM_A_TABLE = "takes its attention from a fixed table of implementations"
# Early releases leave this mark on nested configs, and then pass over them in the next switch.
_MARK = "_attn_was_changed"
_STATE = "_attn_implementation_internal", _MARK


@cache
def install() -> None:
    base = PreTrainedModel
    start, finish, switch = base.__init__, base.post_init, base.set_attn_implementation
    build = base._from_config.__func__

    @wraps(start)
    def started(model: Any, *arguments: Any, **keywords: Any) -> None:
        start(model, *arguments, **keywords)
        if _is_ours(model) and (layer := _table_reader(type(model))):  # before it gives a KeyError
            _refuse([model, *_being_built()][-1], layer, _FROM_A_TABLE, model)

    @wraps(finish)
    def finished(model: Any) -> None:
        # Only the whole model tells whether any layer is ours.
        if any(map(_is_ours, _parts(model))) and all(x is model for x in _being_built()):
            _check(model, _asked_for(model))
        finish(model)

    @wraps(build)
    def built(cls: type, config: Any, **keywords: Any) -> Any:
        if not _names_ours(keywords.get("attn_implementation")):
            return build(cls, config, **keywords)
        with _undone_on_error(_configs(config)):  # another model may hold this config
            return build(cls, config, **keywords)

    @wraps(switch)
    def switched(model: Any, attn_implementation: Any, *rest: Any, **keywords: Any) -> None:
        if not _names_ours(attn_implementation) and not any(map(_is_ours, _parts(model))):
            return switch(model, attn_implementation, *rest, **keywords)
        with unchanged_on_error(model):
            for part in _parts(model):
                vars(part.config).pop(_MARK, None)
            switch(model, attn_implementation, *rest, **keywords)
            _switch_copies(model)
            if _names_ours(attn_implementation):
                _check_switched(model, attn_implementation)

    base.__init__, base.post_init, base.set_attn_implementation = started, finished, switched
    base._from_config = classmethod(built)


def unchanged_on_error(model: nn.Module) -> AbstractContextManager[None]:
    """Gives every part its attention back if the block raises."""
    return _undone_on_error([x for part in _parts(model) for x in _configs(part.config)])


def _check(model: Any, layers: dict[nn.Module, Any]) -> None:
    """`layers` has the modules that were asked to use our attention, each with its part."""
    for layer, part in layers.items():
        if cause := _CAUSES.get(type(layer).__name__):
            _refuse(model, type(layer), cause, part)
    served = {id(part.config) for layer, part in layers.items() if _asks_the_registry(type(layer))}
    own = {
        part: type(layer)
        for layer, part in layers.items()
        if id(part.config) not in served and _is_attention(type(layer))
    }
    for part, kind in own.items():
        if not served:
            _refuse(model, kind, _OWN, part)
        if part.config is model.config:  # a projector or a pooler between the parts
            continue
        if _is_ours(part):  # it would misread our masks
            part.config._attn_implementation_internal = part.get_correct_attn_implementation(None)
        warnings.warn(
            f'in {type(model).__name__}, {type(part).__name__} does not use "{NAME}": '
            f"{kind.__name__} {_OWN}",
            stacklevel=3,
        )


def _check_switched(model: Any, request: Any) -> None:
    """transformers only logs that it has left a model as it was."""
    is_for_all = request == NAME
    layers = _owners(model) if is_for_all else _asked_for(model)
    if is_for_all or request.get("") == NAME:
        layers |= {x: part for x, part in _owners(model).items() if part.config is model.config}
    # A language model still gains when a part in front of it keeps the layers that it was built of.
    if model.config.get_text_config() is model.config:
        for part in dict.fromkeys(layers.values()):
            if layer := _table_reader(type(part)):
                _refuse(model, layer, _FROM_A_TABLE, part)
    _check(model, layers)
    if is_for_all and not any(map(_is_ours, _parts(model))):
        raise ValueError(
            f"transformers cannot switch the attention of a {type(model).__name__} that exists; "
            f'pass attn_implementation="{NAME}" to from_pretrained or from_config'
        )


def _switch_copies(model: Any) -> None:
    """Early releases pass over a part that has a copy of the model's config, as T5's stacks do."""
    declared = [id(x) for x in _configs(model.config)]
    for part in _parts(model):
        if type(part.config) is type(model.config) and id(part.config) not in declared:
            part.config._attn_implementation_internal = model.config._attn_implementation


def _refuse(model: Any, layer: type, cause: str, part: Any) -> NoReturn:
    other = "sdpa" if model._supports_sdpa and part._supports_sdpa else "eager"
    advice = f'use attn_implementation="{other}"'
    for name in model.config.sub_configs:
        holds_it = any(x is part.config for x in _configs(getattr(model.config, name, None)))
        if holds_it and cause == _FROM_A_TABLE:
            advice += f', or a dict of sub-configs that leaves out "{name}"'
    raise ValueError(
        f'{type(model).__name__} cannot use attn_implementation="{NAME}": '
        f"{layer.__name__} {cause}; {advice}"
    )


# A model's parts and configs.


def _is_ours(part: Any) -> bool:
    return part.config._attn_implementation == NAME


def _names_ours(request: Any) -> bool:
    return any(map(_names_ours, request.values())) if isinstance(request, dict) else request == NAME


def _parts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _owners(model: nn.Module) -> dict[nn.Module, Any]:
    """Each module, with the innermost part that holds it."""
    return {module: part for part in _parts(model) for module in part.modules()}


def _asked_for(model: nn.Module) -> dict[nn.Module, Any]:
    """A layer's own config may be a sub-config that no part stands for."""
    return {
        module: part
        for module, part in _owners(model).items()
        if _is_ours(module if isinstance(vars(module).get("config"), PreTrainedConfig) else part)
    }


def _configs(config: Any) -> list[Any]:
    if not isinstance(config, PreTrainedConfig):
        return []
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(x for each in inner for x in _configs(each))]


@contextmanager
def _undone_on_error(configs: list[Any]) -> Iterator[None]:
    states = [{name: vars(x)[name] for name in _STATE if name in vars(x)} for x in configs]
    try:
        yield
    except BaseException:
        for config, state in zip(configs, states, strict=True):
            for name in _STATE:
                vars(config).pop(name, None)
            vars(config).update(state)
        raise


def _being_built() -> list[Any]:
    """The models whose constructors are running, from the innermost to the outermost."""
    models, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, PreTrainedModel) and hasattr(first, "config"):
                models.append(first)
        frame = frame.f_back
    return models


# What a class's code tells.


def _asks_the_registry(layer: type) -> bool:
    return any(
        name == "ALL_ATTENTION_FUNCTIONS" or isinstance(value, AttentionInterface)
        for name, value in _names(layer).items()
    )


def _is_attention(layer: type) -> bool:
    if layer.__name__ == "PatchTSMixerGatedAttention":  # a gate, with neither queries nor keys
        return False
    return "Attention" in layer.__name__ or "scaled_dot_product_attention" in _names(layer)


def _table_reader(model: type) -> type | None:
    """The layer that looks a class up by the implementation's name. Other parts are not entered."""
    layers = [model]
    for layer in layers:
        for value in _names(layer, "__init__").values():
            if isinstance(value, dict) and "eager" in value and NAME not in value:
                return layer
            is_layer = isinstance(value, type) and issubclass(value, nn.Module)
            if is_layer and not issubclass(value, PreTrainedModel) and value not in layers:
                layers.append(value)
    return None


@cache
def _names(layer: Any, method: str | None = None) -> dict[str, Any]:
    """The names in its methods and in the functions that they call, each with its global."""
    functions = [
        function
        for base in layer.__mro__
        if base not in PreTrainedModel.__mro__
        for name, member in vars(base).items()
        if method in (None, name)
        for function in _functions(member)
    ]
    names: dict[str, Any] = {}
    for function in functions:
        for name in _names_in(function.__code__):
            value = function.__globals__.get(name)
            if names.get(name) is None:
                names[name] = value
            called = [x for x in _functions(value) if x.__module__ == function.__module__]
            functions += [x for x in called if x not in functions]
    return names


def _names_in(code: CodeType) -> list[str]:
    """Before Python 3.12, a comprehension has code of its own."""
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return [*code.co_names, *(name for x in inner for name in _names_in(x))]


def _functions(member: Any) -> list[FunctionType]:
    """A function without its decorators, of which some keep it only in their closure."""
    member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if not isinstance(member, FunctionType):
        return []
    function = inspect.unwrap(member)
    if not isinstance(function, FunctionType):
        return []
    captured = inspect.getclosurevars(function).nonlocals.values() if function.__closure__ else ()
    return [function, *(x for x in captured if isinstance(x, FunctionType))]
