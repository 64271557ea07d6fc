"""When a call may go straight to its plan, and what PyTorch expects of it when it may not.

A `torch.library` op costs more host time than the launch itself, so it is entered only when
something has to see the call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# By function and tensor subclass, what takes over a whole call, autograd included. Empty until an
# integration is imported, so callers test it before they pay for `subclass_rule`.
SUBCLASS_RULES: dict[tuple[str, type], Callable[..., Any]] = {}


def is_plain(*tensors: Tensor) -> bool:
    """Whether nothing in PyTorch has a say in this call: no observer, autocast or autograd."""
    if is_observed(tensors) or _is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return False
    for tensor in tensors:
        if tensor.requires_grad:
            return not torch.is_grad_enabled()
    return True


def is_observed(tensors: tuple[Tensor, ...]) -> bool:
    """Whether a tracer, a mode, a transform or a subclass must see the call as one op."""
    if is_dynamo_compiling():  # first, so that Dynamo traces none of the rest
        return True
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return True
    return bool(
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def subclass_rule(function: str, *arguments: object) -> Callable[..., Any] | None:
    for argument in arguments:
        if (function, type(argument)) in SUBCLASS_RULES:
            return SUBCLASS_RULES[function, type(argument)]
    return None


def exports_onnx() -> bool:
    """Whether the call is being traced for ONNX, which has the reference's ops and not ours."""
    if not is_exporting():
        return False
    # Dynamo, the exporter's second attempt, takes `torch.onnx.is_in_onnx_export()` to be False.
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting


def refuse_onnx(what: str, advice: str) -> None:
    if exports_onnx():
        raise NotImplementedError(f"{what} cannot be exported to ONNX; {advice}")


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast hands it to torch's own matmul and attention."""
    device = tensor.device.type
    eligible = device in ("cuda", "cpu") and tensor.is_floating_point()
    if eligible and tensor.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def refuse_gradients(function: str, **tensors: Tensor) -> None:
    """Raise rather than return a result that is silently cut from the graph."""
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but {function} is not differentiable; "
                f"call it under torch.no_grad() or pass {name}.detach()"
            )
    refuse_tangents(function, **tensors)


def refuse_tangents(function: str, **tensors: Tensor) -> None:
    if forward_ad._current_level < 0:
        return
    for name, tensor in tensors.items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise ValueError(
                f"{name} has a forward-mode tangent, but {function} has no forward-mode "
                f"derivative; pass {name}.detach()"
            )
