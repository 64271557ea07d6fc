"""Recognises the mask functions that the kernels can follow without a tensor mask.

transformers describes a mask as a function of (batch, head, query, key), which it composes from
closures. All closures from one factory share a code object, and that identifies them.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils as masks

MaskFunction = Callable[..., Any]

_AND = masks.and_masks().__code__
_LEFT_WINDOW = masks.sliding_window_overlay(1).__code__
_BOTH_WINDOWS = masks.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masks.packed_sequence_mask_function(torch.empty(0)).__code__
_BY_POSITION = "remap_positions_for_packed_sequence."  # by name, as early releases lack it


class Rule(NamedTuple):
    causal: bool = False
    window: tuple[int, int | None] | None = None
    segment_ids: Tensor | None = None


def recognise(function: MaskFunction, call: dict[str, Any]) -> Rule | None:
    """None for any other function. `call` holds the mask interface's arguments."""
    if torch.compiler.is_dynamo_compiling() and getattr(function, "__code__", None) is _AND:
        return _from_call(function, call)
    return _narrowed(Rule(), function)


def _narrowed(rule: Rule, function: MaskFunction) -> Rule | None:
    if function is masks.bidirectional_mask_function:
        return rule
    if function is masks.causal_mask_function:
        return rule._replace(causal=True)
    code = getattr(function, "__code__", None)
    if code is _LEFT_WINDOW and rule.window is None:
        return rule._replace(window=(_captured(function) - 1, None))
    if code is _BOTH_WINDOWS and rule.window is None:
        return rule._replace(window=(_captured(function), _captured(function)))
    if code is _PACKED and rule.segment_ids is None:
        return rule._replace(segment_ids=_captured(function).int())
    if (
        getattr(function, "__qualname__", "").startswith(_BY_POSITION)
        and rule.segment_ids is not None
    ):
        # Within a segment, positions are as far apart as indices.
        return _narrowed(rule, inspect.getclosurevars(function).nonlocals["mask_function"])
    if code is not _AND:
        return None
    for part in reversed(_captured(function)):  # segments are intersected last
        if (narrower := _narrowed(rule, part)) is None:
            return None
        rule = narrower
    return rule


def _captured(function: Any) -> Any:
    (cell,) = function.__closure__
    return cell.cell_contents


def _from_call(function: MaskFunction, call: dict[str, Any]) -> Rule | None:
    """Dynamo cannot open a closure, so there the other arguments tell what was intersected.

    `use_vmap` marks a model's own function, and `local_size` is a window's or a chunk's.
    """
    size, config = call.get("local_size"), call.get("config")
    if call.get("use_vmap", True):
        return None
    if size is not None and size != getattr(config, "sliding_window", None):
        return None
    if size is not None and size == getattr(config, "attention_chunk_size", None):
        return None
    if "allow_is_bidirectional_skip" not in call:
        rule = Rule(True, None if size is None else (size - 1, None))
    elif size is None:
        return None
    else:
        rule = Rule(window=(size, size))
    is_simple = call["allow_is_causal_skip"] or call.get("allow_is_bidirectional_skip")
    if is_simple or call["attention_mask"] is not None:
        return rule
    if call["q_length"] != call["kv_length"]:  # a cache, and nothing is packed then
        return rule
    return rule._replace(segment_ids=_segments(function, call))


def _segments(function: MaskFunction, call: dict[str, Any]) -> Tensor:
    """A segment starts at each token that does not see the one before it."""
    batch, device = call["batch_size"], call["device"]
    rows = torch.arange(batch, device=device)[:, None]
    before = torch.arange(call["q_length"] - 1, device=device)
    starts = ~function(rows, rows.new_zeros(()), before + 1, before).expand(batch, -1)
    return pad(starts.cumsum(1, dtype=torch.int32), (1, 0))
