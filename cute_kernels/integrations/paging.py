"""FlashAttention-2's other forms of a cache, as those that `flash_attention_kvcache` takes."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

import cute_kernels as ck
from cute_kernels.attention.options import check_offsets

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _NoBackward(torch.autograd.Function):
    """Ties a result to its inputs, so that a backward cannot pass it by in silence."""

    @staticmethod
    def forward(result: Tensor, *inputs: Tensor) -> Tensor:
        return result.detach()  # returned as it is, it could not be modified in place

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(
            "attention with block_table or flash_attn_with_kvcache has no backward; to train, pass "
            "the keys and values themselves to flash_attn_func or flash_attn_varlen_func"
        )


def forward_only(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets `function` take tensors that require a gradient. It is the backward that raises."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        given = (*args, *kwargs.values()) if torch.is_grad_enabled() else ()
        inputs = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
        if not inputs:
            return function(*args, **kwargs)
        with torch.no_grad():
            result = function(*args, **kwargs)
        if isinstance(result, tuple):
            return tuple(_NoBackward.apply(x, *inputs) for x in result)
        return _NoBackward.apply(result, *inputs)

    return call


def positions(beside: Tensor, starts: Tensor | int, count: int) -> Tensor:
    """(batch or 1, count): each sequence's next places."""
    steps = torch.arange(count, device=beside.device)[None]
    return steps + (starts[:, None] if isinstance(starts, Tensor) else starts)


def token_table(cache: Tensor, rows: Tensor | None, leftpad: Tensor) -> Tensor:
    """For `token_pages`: each sequence's tokens, from the end of its padding to that of its row."""
    capacity = cache.shape[1]
    rows = torch.arange(leftpad.shape[0], device=cache.device) if rows is None else rows
    places = positions(cache, leftpad, capacity)
    return (rows[:, None] * capacity + places).where(places < capacity, -1).int()


def token_pages(name: str, cache: Tensor) -> Tensor:
    """A view in which each token is a page."""
    if min(cache.shape[:2]) > 1 and cache.stride(0) != cache.shape[1] * cache.stride(1):
        raise ValueError(
            f"{name} has shape {tuple(cache.shape)} and strides {cache.stride()}; with "
            "cache_leftpad, each row's first token must follow the last of the row before"
        )
    return cache.flatten(0, 1).unsqueeze(1)


@forward_only
def attend_paged(
    q: Tensor, k: Tensor, v: Tensor, starts: Sequence[Tensor], longest: int, **options: Any
) -> tuple[Tensor, Tensor]:
    """Packed queries over a cache. They are padded on the left, which keeps their diagonal."""
    check_offsets(q, *starts)
    q_starts, k_starts = starts
    batch, tokens = q_starts.shape[0] - 1, torch.arange(q.shape[0], device=q.device)
    ends = q_starts[1:].contiguous()
    sequence = torch.searchsorted(ends, tokens, right=True).clamp(max=batch - 1)
    places = (sequence + 1) * longest - (ends[sequence] - tokens)
    inside = (tokens >= q_starts[0]) & (tokens < ends[-1])
    padded = ck.unpack(q, places.where(inside, -1), batch, longest)
    out, lse = ck.flash_attention_kvcache(padded, k, v, k_starts.diff(), return_lse=True, **options)
    places = places.clamp(0, batch * longest - 1)
    out, lse = out.flatten(0, 1)[places], lse.transpose(0, 1).flatten(1)[:, places]
    return out.where(inside[:, None, None], 0), lse.where(inside, -torch.inf)
