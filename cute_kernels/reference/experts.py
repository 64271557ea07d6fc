"""What `moe` computes. This reads the ids on the host."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from cute_kernels.reference.fp8 import rounded
from cute_kernels.reference.gemm import matmul
from cute_kernels.reference.quantize import BLOCK, dequantized


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


ACTIVATIONS: dict[str, Any] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
    "geglu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": _clamped_swiglu,
}


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "swiglu",
    bias_gate_up: Tensor | None = None,
    bias_down: Tensor | None = None,
    interleaved: bool = False,
    scale_gate_up: Tensor | None = None,
    scale_down: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """One expert after the other, on the tokens that chose it."""
    wide = torch.promote_types(x.dtype, torch.float32)
    tokens, ids, weights = (y[None].flatten(0, -2) for y in (x, expert_ids, expert_weights))
    tokens = tokens.to(wide)
    out, layers = torch.zeros_like(tokens), (w_gate_up, bias_gate_up, w_down, bias_down)
    scales = scale_gate_up, scale_down
    by_expert = [[None] * len(w_down) if y is None else y.unbind() for y in (*layers, *scales)]
    for expert, (up, up_bias, down, down_bias, *own) in enumerate(zip(*by_expert, strict=True)):
        rows, choices = (ids.long() == expert).nonzero(as_tuple=True)
        pre = _linear(tokens[rows], up, up_bias, own[0], precision)
        halves = pre.unflatten(1, (-1, 2)).unbind(2) if interleaved else pre.chunk(2, 1)
        outputs = _linear(ACTIVATIONS[activation](*halves), down, down_bias, own[1], precision)
        out = out.index_add(0, rows, outputs * weights[rows, choices, None].to(wide))
    return out.to(x.dtype).view(x.shape)


def _linear(x: Tensor, weight: Any, bias: Any, scale: Any, precision: str | None) -> Tensor:
    if scale is not None:
        x, weight = rounded(x, (1, BLOCK)), dequantized(weight, scale, None)
    elif precision:
        x, weight = rounded(x, (1, BLOCK)), rounded(weight, (BLOCK, BLOCK))
    return matmul(x, weight.T, bias=bias)
