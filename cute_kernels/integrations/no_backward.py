"""Calls on a cache take tensors that require a gradient, and raise only in the backward."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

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
            "attention on a cache or through a page table has no backward; to train, pass "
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
