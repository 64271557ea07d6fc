"""What the ops' backward functions share."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from cute_kernels.runtime.torch_internals import is_zero_tensor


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
