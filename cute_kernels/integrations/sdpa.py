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
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.backends import cuda, mha

from cute_kernels.attention.kernels.config import MAX_DIM
from cute_kernels.attention.quantized import worth
from cute_kernels.attention.sdpa import in_precision, scaled_dot_product_attention
from cute_kernels.reference.attention import Precision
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


class _Route(NamedTuple):
    strict: bool
    precision: Precision | None


_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_lock = threading.RLock()
_blocks: list[_Route] = []  # those that are open, the latest last
_settings: list[tuple[bool, str]] = []  # PyTorch's, from before the first of them
_lasting: list[_Route] = []  # the one of them that `enable_routing` opened, if any


class _Thread(threading.local):
    blocks: list[_Route] | None = None  # stands in for `_blocks` while a checkpoint is recomputed


_thread = _Thread()


class route_sdpa:
    """A context manager and decorator, under which the process's SDPA calls run our kernels.

    Args:
        strict: raise for a call that the kernels cannot serve, rather than leave it to PyTorch.
        precision: for the calls that need no gradient, and are long enough to gain from 8 bits.
    """

    precision: Precision | None = None  # for a pickle without one

    def __init__(self, *, strict: bool = False, precision: Precision | None = None) -> None:
        worth.check_precision(precision)
        self.strict, self.precision = bool(strict), precision

    def __enter__(self) -> None:
        _open(self.strict, self.precision)

    def __exit__(self, *error: object) -> None:
        _close(self.strict, self.precision)

    def __call__(self, function: Function) -> Function:
        @wraps(function)
        def routed(*args: Any, **kwargs: Any) -> Any:
            # Dynamo enters only what it saw being made.
            with route_sdpa(strict=self.strict, precision=self.precision):
                return function(*args, **kwargs)

        return cast(Function, routed)


@torch.compiler.disable
def enable_routing(*, strict: bool = False, precision: Precision | None = None) -> None:
    """Routes as `route_sdpa` does, until `disable_routing`. Another call changes the arguments."""
    worth.check_precision(precision)
    with _lock:
        _add_block(route := _Route(bool(strict), precision))
        disable_routing()  # second, so that other threads see no gap
        _lasting.append(route)


@torch.compiler.disable
def disable_routing() -> None:
    """Undoes `enable_routing`, if it was called. Open `route_sdpa` blocks go on routing."""
    with _lock:
        if _lasting:
            _release(_lasting.pop())


# In a compiled function these two are nodes of the graph, and act when that is traced or run. They
# do not while Dynamo tries them out, as it may abandon a frame between the two.


@torch.compiler.allow_in_graph
def _open(strict: bool, precision: Precision | None) -> None:
    if not is_dynamo_trying_a_node():
        _add_block(_Route(strict, precision))


@torch.compiler.allow_in_graph
def _close(strict: bool, precision: Precision | None) -> None:
    if not is_dynamo_trying_a_node():
        _remove_block(_Route(strict, precision))


@torch.compiler.disable
def _add_block(route: _Route) -> None:
    with _lock:
        _install()
        if not _blocks:
            _settings.append((mha.get_fastpath_enabled(), torch.compiler.config.cache_key_tag))
        _blocks.append(route)
        _configure()
    if _thread.blocks is not None:
        _thread.blocks.append(route)


@torch.compiler.disable
def _remove_block(route: _Route) -> None:
    _release(route)
    if _thread.blocks is not None:
        _remove_last(_thread.blocks, route)


def _release(route: _Route) -> None:
    with _lock:
        _remove_last(_blocks, route)
        _configure()


def _remove_last(blocks: list[_Route], route: _Route) -> None:
    del blocks[-1 - blocks[::-1].index(route)]


def _configure() -> None:
    """The fast path calls no SDPA, and the compiler's disk cache knows nothing of the route."""
    fast_path, tag = _settings[0] if _blocks else _settings.pop()
    mha.set_fastpath_enabled(fast_path and not _blocks)
    routed = f"+route_sdpa{_blocks[-1].precision or ''}" if _blocks else ""
    torch.compiler.config.cache_key_tag = tag + routed


def _route() -> _Route | None:
    """Any block makes it strict, and the latest gives the precision."""
    blocks = (_blocks if _thread.blocks is None else _thread.blocks)[:]
    if len(blocks) > 1:
        return _Route(any(block.strict for block in blocks), blocks[-1].precision)
    return blocks[0] if blocks else None


def _on_this_route(function: Callable[..., Any]) -> Callable[..., Any]:
    """Another kernel would save other tensors for the backward, and draw other dropout."""
    return partial(_recompute, function, _route())


def _recompute(function: Callable[..., Any], route: _Route | None, *args: Any) -> Any:
    outer, _thread.blocks = _thread.blocks, []
    try:
        with route_sdpa(**route._asdict()) if route else nullcontext():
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
        if (route := _route()) and _can_serve(route, *args[:3]):
            if route.precision and _gains(*args):
                return in_precision(route.precision, *args, **kwargs)
            return scaled_dot_product_attention(*args, **kwargs)
        return theirs.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(_OPERATOR, attend, "CompositeImplicitAutograd", with_keyset=True)
    return library


def _gains(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout_p: float = 0.0, causal: bool = False
) -> bool:
    if min(q.ndim, k.ndim, v.ndim) < 2:
        return False
    seen = worth.keys_seen(q.shape[-2], k.shape[-2], causal and "top_left")
    return worth.gains(q, k, v, [mask], seen)


def _can_serve(route: _Route, query: Tensor, key: Tensor, value: Tensor) -> bool:
    if _is_math_chosen():  # a choice, which `strict` has no reason to refuse
        _log_once(logging.INFO, "the math backend was chosen")
        return False
    if are_transforms_active():  # which take no autograd function down here
        obstacle: str | None = "the call is under a torch.func transform"
    else:
        obstacle = _obstacle("query", query) or _obstacle("key", key) or _obstacle("value", value)
    if obstacle and route.strict:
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
