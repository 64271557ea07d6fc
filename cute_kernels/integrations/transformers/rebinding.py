"""Attention layers whose `forward` takes two of its file's functions from us.

The layer runs its own code, with other globals, so other models from that file stay as they are.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention import turn
from cute_kernels.gemm.fp8.linear import sharing_codes
from cute_kernels.integrations.transformers.batching import NAME
from cute_kernels.integrations.transformers.switching import Left, switch

ROTARY, PACKS = "apply_rotary_pos_emb", "is_flash_attention_requested"


def switch_rotary(module: Any) -> bool:
    forward = _forward_of(module)
    if ROTARY not in forward.__code__.co_names:
        return False
    if not _is_usual_rotary(forward.__globals__.get(ROTARY)):
        raise Left("its rotary embedding does not turn the two halves of a head")
    return _switch(module, ROTARY)


def switch_packed(module: Any) -> bool:
    """A vision tower passes its offsets only to FlashAttention, and else calls for each window."""
    code = _forward_of(module).__code__
    if PACKS not in code.co_names or "cu_seqlens" not in code.co_varnames[: code.co_argcount]:
        return False
    if "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return False
    return _switch(module, PACKS)


def _forward_of(module: Any) -> Any:
    found = inspect.unwrap(type(module).forward)
    return found if inspect.isfunction(found) else run


def _switch(module: Any, name: str) -> bool:
    own = type(module).forward
    _rebound(own.__wrapped__ if hasattr(module, "rebound") else own, frozenset([name]))  # may raise
    switch(module, run, rebound=getattr(module, "rebound", frozenset()) | {name})
    return True


def run(module: Any, usual: Any, *arguments: Any, **keywords: Any) -> Any:
    # Dynamo looks a function's globals up by its file, and fuses the rotation by itself.
    if torch.compiler.is_compiling():
        return usual(module, *arguments, **keywords)
    return sharing_codes(_rebound(usual, module.rebound), module, *arguments, **keywords)


@cache
def _rebound(usual: Any, names: frozenset[str]) -> Callable[..., Any]:
    if inner := getattr(usual, "__wrapped__", None):  # a decorator holds it in its closure
        cells = getattr(usual, "__closure__", None) or ()
        if not any(cell.cell_contents is inner for cell in cells):
            raise Left("its forward has a decorator of an unknown kind")
        own = CellType(_rebound(inner, names))
        closure = tuple(own if cell.cell_contents is inner else cell for cell in cells)
        return _copy(usual, usual.__globals__, closure)
    scope = usual.__globals__

    def rotary(*arguments: Any, **keywords: Any) -> Any:
        is_plain = len(arguments) == 4 and all(type(x) is Tensor for x in arguments)
        if is_plain and not keywords and turn.fits(*arguments):
            return turn.turn(*arguments, False)
        return scope[ROTARY](*arguments, **keywords)

    def packs(config: Any) -> bool:
        return config._attn_implementation == NAME or scope[PACKS](config)

    ours = {ROTARY: rotary, PACKS: packs}
    return _copy(usual, scope | {name: ours[name] for name in names}, usual.__closure__)


def _copy(usual: Any, scope: dict[str, Any], closure: Any) -> Callable[..., Any]:
    found = FunctionType(usual.__code__, scope, None, usual.__defaults__, closure)
    found.__kwdefaults__ = usual.__kwdefaults__
    return found


@cache
def _is_usual_rotary(function: Any) -> bool:
    steps = torch.arange(2 * 3 * 5 * 16, dtype=torch.float32, device="cpu").view(2, 3, 5, 16)
    inputs = steps.sin(), steps[:, :1].cos(), (steps[:, 0] / 3).cos(), (steps[:, 1] / 3).sin()
    try:
        pairs = zip(function(*inputs), turn.turn.reference(*inputs, False), strict=True)
        return all(x.shape == y.shape and torch.allclose(x, y, atol=1e-5) for x, y in pairs)
    except Exception:  # the model's own code
        return False
