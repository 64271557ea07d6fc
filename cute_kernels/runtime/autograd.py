"""One forward and one backward function, offered to each part of PyTorch in the form it needs."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from cute_kernels.runtime.dispatch import is_observed, is_plain
from cute_kernels.runtime.torch_internals import (
    are_transforms_active,
    is_zero_tensor,
    unwrap_dead_wrappers,
)


def differentiable(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    """Registers `run` as an op, and returns a function that takes the cheapest valid way to it.

    `save(ctx, inputs, output)` and `backward(ctx, *gradients)` are as in `torch.autograd.Function`.
    """
    op = torch.library.custom_op(f"cute_kernels::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=save)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        save(ctx, inputs, output)
        return output

    # `torch.func` takes only the form with `setup_context`, whose calls cost far more host time.
    eager = _function(name, forward=forward, backward=backward)
    transformed = _function(
        name, forward=lambda *inputs: op(*inputs), setup_context=save, backward=backward
    )
    transformed.generate_vmap_rule = True

    def call(*inputs: Any) -> Any:
        if is_dynamo_compiling():
            return op(*inputs)
        if are_transforms_active():
            return transformed.apply(*inputs)
        tensors = tuple([x for x in inputs if isinstance(x, Tensor)])
        if is_plain(*tensors):
            return run(*unwrap_dead_wrappers(inputs))  # which a finished `torch.func.vjp` leaves
        return op(*inputs) if is_observed(tensors) else eager.apply(*inputs)

    return call


def _function(name: str, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name.title().replace("_", ""), (Function,), members)


def save_nothing(ctx: Any, inputs: Any, output: Any) -> None:
    pass


def no_second_derivative(function: str) -> Callable[..., NoReturn]:
    """The backward of a backward.

    `once_differentiable` would stay silent whenever the incoming gradient is a constant.
    """

    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(
            f"{function} has no second derivative; cute_kernels.reference.{function} has one"
        )

    return backward


def is_zero(gradient: Tensor | None) -> bool:
    """Autograd passes zeros as None, or, from `sgn` for one, as a tensor with no memory."""
    return gradient is None or is_zero_tensor(gradient)


def gradients_of(
    function: Callable[..., Any], inputs: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """Differentiates a plain PyTorch function, even inside an op, where autograd is off."""
    with torch.inference_mode(False), torch.autocast(inputs[0].device.type, enabled=False):
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        pairs = zip(function(*leaves), incoming, strict=True)
        outputs, gradients = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        return torch.autograd.grad(outputs, leaves, gradients)
