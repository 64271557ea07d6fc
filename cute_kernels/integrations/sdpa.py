"""Sends `torch.nn.functional.scaled_dot_product_attention` to this package's kernels.

The route is a kernel of that operator in the dispatcher. A `TorchFunctionMode` would slow every
other call, and would see neither into `nn.MultiheadAttention` nor a checkpoint's recomputation.
"""

import logging
import threading
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.backends import cuda, mha

from cute_kernels.attention.kernels.config import MAX_DIM
from cute_kernels.attention.sdpa import scaled_dot_product_attention
from cute_kernels.runtime.checks import DTYPES
from cute_kernels.runtime.torch_internals import (
    are_transforms_active,
    is_dynamo_trying_a_node,
    is_math_ranked_first,
    wrap_recomputations,
    wraps_tensors,
)

Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger(__name__)

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_lock = threading.RLock()
_blocks: list[bool] = []  # the `strict` of each open block
_settings: list[tuple[bool, str]] = []  # PyTorch's, from before the first of them
_lasting: list[bool] = []  # the one of them that `enable_routing` opened, if any


class _Thread(threading.local):
    blocks: list[bool] | None = None  # stands in for `_blocks` while a checkpoint is recomputed


_thread = _Thread()


class route_sdpa:
    """A context manager and decorator, under which the process's SDPA calls run our kernels.

    Args:
        strict: raise for a call that the kernels cannot serve, rather than leave it to PyTorch.
    """

    def __init__(self, *, strict: bool = False) -> None:
        self.strict = bool(strict)

    def __enter__(self) -> None:
        _open(self.strict)

    def __exit__(self, *error: object) -> None:
        _close(self.strict)

    def __call__(self, function: Function) -> Function:
        @wraps(function)
        def routed(*args: Any, **kwargs: Any) -> Any:
            with route_sdpa(strict=self.strict):  # Dynamo enters only what it saw being made
                return function(*args, **kwargs)

        return cast(Function, routed)


@torch.compiler.disable
def enable_routing(*, strict: bool = False) -> None:
    """Routes as `route_sdpa` does, until `disable_routing`. Another call only changes `strict`."""
    with _lock:
        _add_block(bool(strict))
        disable_routing()  # second, so that other threads see no gap
        _lasting.append(bool(strict))


@torch.compiler.disable
def disable_routing() -> None:
    """Undoes `enable_routing`, if it was called. Open `route_sdpa` blocks go on routing."""
    with _lock:
        if _lasting:
            _release(_lasting.pop())


# In a compiled function these two are nodes of the graph, and act when that is traced or run. They
# do not while Dynamo tries them out, as it may abandon a frame between the two.


@torch.compiler.allow_in_graph
def _open(strict: bool) -> None:
    if not is_dynamo_trying_a_node():
        _add_block(strict)


@torch.compiler.allow_in_graph
def _close(strict: bool) -> None:
    if not is_dynamo_trying_a_node():
        _remove_block(strict)


@torch.compiler.disable
def _add_block(strict: bool) -> None:
    with _lock:
        _install()
        if not _blocks:
            _settings.append((mha.get_fastpath_enabled(), torch.compiler.config.cache_key_tag))
            # The fast path calls no SDPA, and the compiler's disk cache knows nothing of the route.
            _configure(False, torch.compiler.config.cache_key_tag + "+route_sdpa")
        _blocks.append(strict)
    if _thread.blocks is not None:
        _thread.blocks.append(strict)


@torch.compiler.disable
def _remove_block(strict: bool) -> None:
    _release(strict)
    if _thread.blocks is not None:
        _thread.blocks.remove(strict)


def _release(strict: bool) -> None:
    with _lock:
        _blocks.remove(strict)
        if not _blocks:
            _configure(*_settings.pop())


def _configure(fast_path: bool, cache_key_tag: str) -> None:
    mha.set_fastpath_enabled(fast_path)
    torch.compiler.config.cache_key_tag = cache_key_tag


def _blocks_in_force() -> list[bool]:
    return _blocks if _thread.blocks is None else _thread.blocks


def _on_this_route(function: Callable[..., Any]) -> Callable[..., Any]:
    """Another kernel would save other tensors for the backward, and draw other dropout."""
    blocks = _blocks_in_force()
    return partial(_recompute, function, bool(blocks), any(blocks))


def _recompute(function: Callable[..., Any], routed: bool, strict: bool, *args: Any) -> Any:
    outer, _thread.blocks = _thread.blocks, []
    try:
        with route_sdpa(strict=strict) if routed else nullcontext():
            return function(*args)
    finally:
        _thread.blocks = outer


# At import, since a checkpoint may run its forward before the first block and its backward in it.
wrap_recomputations(_on_this_route)


@cache
def _install() -> torch.library.Library:
    """For good: removing a kernel would free it under any thread that is running it."""
    theirs = torch.library.get_kernel(_OPERATOR, "CPU")  # one composite kernel serves every device

    @torch.compiler.disable
    def attend(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if _blocks_in_force() and _can_serve(*args[:3]):
            return scaled_dot_product_attention(*args, **kwargs)
        return theirs.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(_OPERATOR, attend, "CompositeImplicitAutograd", with_keyset=True)
    return library


def _can_serve(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if _is_math_chosen():  # a choice, which `strict` has no reason to refuse
        _log_once(logging.INFO, "the math backend was chosen")
        return False
    if are_transforms_active():  # which take no autograd function down here
        obstacle: str | None = "the call is under a torch.func transform"
    else:
        obstacle = _obstacle("query", query) or _obstacle("key", key) or _obstacle("value", value)
    if obstacle and any(_blocks_in_force()):
        raise ValueError(
            f"{obstacle}; without strict=True, route_sdpa leaves such calls to PyTorch"
        )
    if obstacle:
        _log_once(logging.WARNING, obstacle)
    return obstacle is None


def _is_math_chosen() -> bool:
    """Only it has second derivatives. Our kernels stand in for any of the fused backends."""
    fused = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    return cuda.math_sdp_enabled() and (not fused or is_math_ranked_first())


@cache
def _log_once(level: int, reason: str) -> None:
    log.log(level, "route_sdpa leaves a call to PyTorch: %s (logged once)", reason)


def _obstacle(name: str, tensor: Tensor) -> str | None:
    if tensor.is_nested or (type(tensor) is not Tensor and wraps_tensors(tensor)):
        return f"{name} is a nested tensor or a subclass that wraps other tensors"
    if tensor.dtype not in DTYPES.get("cuda" if tensor.is_cuda else tensor.device.type, ()):
        return f"{name} is {tensor.dtype} on {tensor.device}, which the kernels do not take"
    if tensor.ndim and tensor.shape[-1] > MAX_DIM:
        return f"{name} has a head dim over {MAX_DIM}"
    return None
