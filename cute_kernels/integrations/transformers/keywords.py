"""Decides on the keywords that `attend` has no parameter for.

A model hands its layers whatever its caller passed, so these cannot all be listed. What is listed
nowhere is judged by the model's own eager attention: a keyword that it never reads has no effect.
"""

import dis
import inspect
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

HARMLESS = {
    "sliding_window": "the mask holds the window",
    "position_ids": "queries and keys hold their positions already",
    "max_length_q": "the kernels need no bound on the lengths",
    "max_length_k": "the kernels need no bound on the lengths",
    "seq_idx": "it separates sequences in convolutions and recurrent layers",
    "use_cache": "the layer has updated the cache already",
    "num_items_in_batch": "it scales the loss",
    "logits_indices": "continuous batching picks the logits by it",
    "logits_processor_args": "continuous batching processes the logits by it",
    "output_hidden_states": "the model collects them outside attention",
    "output_router_logits": "the model collects them outside attention",
    "return_dict": "it chooses the type of the model's result",
}

REFUSED = {
    "output_attentions": (
        'output_attentions needs attn_implementation="eager"; "cute_kernels" stores no weights'
    ),
    "block_indices": (
        'this model selects keys by block_indices, which "cute_kernels" cannot follow; '
        'use attn_implementation="sdpa" or "eager" for it'
    ),
}


def check(layer: type, keywords: dict[str, Any]) -> None:
    """Raises for a keyword that must not be dropped. None stands for one that was not given."""
    for name, value in keywords.items():
        if value is None or (name == "output_attentions" and not value):
            continue
        if name in REFUSED:
            raise ValueError(REFUSED[name])
        if _changes_the_result(layer, name):
            raise ValueError(
                f'the attention of {layer.__name__} uses {name}, which "cute_kernels" does not '
                'know; use attn_implementation="eager" for this model'
            )


# Dynamo can neither trace the inspection nor a warning, so it runs these two as it compiles.


@torch.compiler.assume_constant_result
def eager_ignores(layer: type, name: str) -> bool:
    return _eager_reads(layer, name) is False


@torch.compiler.assume_constant_result
def _changes_the_result(layer: type, name: str) -> bool:
    return _judge(layer, name)


@cache
def _judge(layer: type, name: str) -> bool:
    reads = _eager_reads(layer, name)
    if reads and name not in HARMLESS:
        return True
    if reads or (reads is None and name not in HARMLESS):
        warnings.warn(
            f'"cute_kernels" does not apply {name}, and cannot tell whether {layer.__name__} '
            'needs it; compare the result with that of attn_implementation="eager"',
            stacklevel=2,
        )
    return False


@cache
def _eager_reads(layer: type, name: str) -> bool | None:
    """None if that cannot be told. Eager attention is a global of the layer's `forward`."""
    forward: Any = getattr(layer, "forward", None)
    scope = getattr(inspect.unwrap(forward), "__globals__", {})
    answers = {
        _reads(function, name)
        for label, function in scope.items()
        if label.endswith("eager_attention_forward")
    }
    if True in answers:
        return True
    return False if answers == {False} else None


def _reads(function: Callable[..., Any], name: str) -> bool | None:
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return None
    mentioned: set[Any] = set()
    for instruction in dis.get_instructions(function):
        operand = instruction.argval  # from Python 3.13, one instruction may load two variables
        operands = operand if isinstance(operand, tuple) else (operand,)
        mentioned.update(x for x in operands if isinstance(x, str))
    parameters = inspect.getfullargspec(function)
    if name in parameters.args + parameters.kwonlyargs:
        return name in mentioned
    if parameters.varkw not in mentioned:
        return False
    return True if name in function.__code__.co_consts else None
