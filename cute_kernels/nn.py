"""Modules that stand in for those of `torch.nn`."""

import torch
from torch import Tensor

from cute_kernels.gemm.checks import (
    LINEAR_ACTIVATIONS,
    check_activation,
    check_gate,
    check_precision,
)
from cute_kernels.gemm.linear import linear

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with its parameters and initialisation, computed by `linear`.

    `out_features` counts the weight's rows, so with "swiglu" or "geglu" the output is half as wide.
    """

    precision: str | None = None  # also of a module that was pickled without one

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        precision: str | None = None,
    ) -> None:
        check_gate(check_activation(activation, LINEAR_ACTIVATIONS), (out_features, in_features))
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.precision = activation, check_precision(precision)

    def forward(self, input: Tensor) -> Tensor:
        return linear(
            input, self.weight, self.bias, activation=self.activation, precision=self.precision
        )

    def extra_repr(self) -> str:
        options = {"activation": self.activation, "precision": self.precision}
        return super().extra_repr() + "".join(f", {name}={x}" for name, x in options.items() if x)
