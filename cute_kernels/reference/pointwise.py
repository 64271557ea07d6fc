"""Functions that users write, on whole tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Epilogue = Callable[[Tensor, Tensor, Tensor], Tensor]


class OnWholeTensors:
    """Marks a function whose arguments broadcast. Any other is given one element at a time."""

    __slots__ = ()


def indices_of(shape: Sequence[int], device: torch.device) -> list[Tensor]:
    """Those along each dimension, shaped to broadcast."""
    return [
        torch.arange(size, device=device).view(size, *[1] * (len(shape) - 1 - dim))
        for dim, size in enumerate(shape)
    ]


def pointwise(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """In the shape that the arguments broadcast to."""
    whole = torch.broadcast_tensors(*arguments)
    if isinstance(function, OnWholeTensors):
        return function(*arguments).expand(whole[0].shape)
    flat = [x.flatten() for x in whole]
    if not len(flat[0]):  # which `vmap` refuses
        return whole[0] if whole[0].is_floating_point() else whole[0].bool()
    return torch.vmap(function)(*flat).view(whole[0].shape)
