"""`moe`, and its checks."""

from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import BLOCK, ceil_div
from cute_kernels.gemm.checks import check_addend_dtype, check_precision
from cute_kernels.gemm.int4.format import STRIP
from cute_kernels.gemm.int4.weight import Int4Weight
from cute_kernels.gemm.kernels.moe.config import GATE_FUNCTIONS, MAX_EXPERTS
from cute_kernels.gemm.moe import ops
from cute_kernels.gemm.scaled import autocast_floats
from cute_kernels.runtime.checks import check_devices, check_operands, check_tensors
from cute_kernels.runtime.dispatch import refuse_gradients

_IDS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


def moe(
    x: Tensor,
    w_gate_up: Tensor | Int4Weight,
    w_down: Tensor | Int4Weight,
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
    """Each token's weighted sum of its experts' gated MLPs. Differentiable with 16-bit weights.

    The host never reads the ids, so one CUDA graph serves any routing. Results repeat bit for bit.

    Args:
        x: (..., hidden), in fp16 or bf16.
        w_gate_up, w_down: (experts, 2 * width, hidden) with the gate first, and
            (experts, hidden, width), at any strides. Each is in `x`'s dtype, or e4m3 with a scale,
            or an `Int4Weight` of all experts' rows, as `pack_int4(w.flatten(0, 1))` gives it.
        expert_ids, expert_weights: (..., top). An id outside `0..experts - 1` adds nothing.
        activation: "swiglu", "geglu", "geglu_tanh", or gpt-oss's "clamped_swiglu".
        bias_gate_up, bias_down: (experts, 2 * width) and (experts, hidden).
        interleaved: whether the rows of `w_gate_up` and its bias alternate, a gate's first.
        scale_gate_up, scale_down: fp32, one for each 128 x 128 block of an e4m3 weight. What that
            weight multiplies is rounded to e4m3 too, with a scale for each 128 elements.
        precision: "fp8" quantizes 16-bit weights like that, and runs the backward's products in
            e4m3 too.

    Returns:
        In `x`'s shape and dtype.
    """
    tensors: Any = [w.words if isinstance(w, Int4Weight) else w for w in (w_gate_up, w_down)]
    named = {
        "x": x,
        "w_gate_up": tensors[0],
        "w_down": tensors[1],
        "expert_weights": expert_weights,
    }
    biases = {"bias_gate_up": bias_gate_up, "bias_down": bias_down}
    scales = {"scale_gate_up": scale_gate_up, "scale_down": scale_down}
    named |= {name: y for name, y in (biases | scales).items() if y is not None}
    check_tensors(**named, expert_ids=expert_ids)
    check_devices(x, **named, expert_ids=expert_ids)
    x, tensors = autocast_floats(x), [autocast_floats(w) for w in tensors]
    experts, hidden, width = _sizes(x, w_gate_up, w_down)
    _check_layer(
        "gate_up", x, tensors[0], (experts, 2 * width, hidden), bias_gate_up, scale_gate_up
    )
    _check_layer("down", x, tensors[1], (experts, hidden, width), bias_down, scale_down)
    _check_routing(x, expert_ids, expert_weights, activation)
    if check_precision(precision) and torch.int32 in (tensors[0].dtype, tensors[1].dtype):
        raise TypeError("precision is 'fp8', but a weight is an Int4Weight; pass precision=None")
    if any(w.dtype != x.dtype for w in tensors):
        refuse_gradients("moe with quantized weights", **named)
    saves = torch.is_grad_enabled() and any(y.requires_grad for y in named.values())
    ids = expert_ids if expert_ids.itemsize >= 4 else expert_ids.int()
    tokens, ids, weights = [
        y.flatten(0, -2) if x.ndim > 1 else y[None] for y in (x, ids, expert_weights)
    ]
    inputs = tokens, *tensors, weights, *biases.values(), ids, activation, bool(interleaved)
    groups = [w.group_size if isinstance(w, Int4Weight) else 0 for w in (w_gate_up, w_down)]
    out = ops.forward(*inputs, experts, width, *scales.values(), *groups, saves, precision)[0]
    return out if x.ndim == 2 else out.view(x.shape)


def _sizes(x: Tensor, w_gate_up: Any, w_down: Any) -> tuple[int, int, int]:
    """The experts, the hidden size and the width."""
    are_packed = [isinstance(w, Int4Weight) for w in (w_gate_up, w_down)]
    shapes = [
        tuple(w.sizes[:2] if isinstance(w, Int4Weight) else w.shape) for w in (w_gate_up, w_down)
    ]
    about = f"x has shape {tuple(x.shape)}, w_gate_up {shapes[0]} and w_down {shapes[1]}"
    hidden, width = (0, *x.shape)[-1], (0, *shapes[1])[-1]
    experts = (*shapes[1], 0)[0] // (max(hidden, 1) if are_packed[1] else 1)
    for own, (rows, cols), is_packed in zip(
        shapes, ((2 * width, hidden), (hidden, width)), are_packed, strict=True
    ):
        if not (x.ndim and width) or own != (
            (experts * rows, cols) if is_packed else (experts, rows, cols)
        ):
            raise ValueError(
                f"{about}; they must be (..., hidden), (experts, 2 * width, hidden) and "
                "(experts, hidden, width), with a width of 1 or more"
            )
        if is_packed and rows % STRIP:
            raise ValueError(f"{about}; in int4 an expert's rows must be a multiple of {STRIP}")
    if any(isinstance(w, Int4Weight) and w.order is not None for w in (w_gate_up, w_down)):
        raise ValueError("an Int4Weight has reordered columns, which moe does not take")
    if experts > MAX_EXPERTS:
        raise ValueError(f"w_down has {experts} experts; at most {MAX_EXPERTS} work")
    return experts, hidden, width


def _check_layer(name: str, x: Tensor, weight: Tensor, shape: Any, bias: Any, scale: Any) -> None:
    if bias is not None:
        check_addend_dtype(f"bias_{name}", bias)
        if bias.shape != shape[:2]:
            raise ValueError(f"bias_{name} has shape {tuple(bias.shape)}; it must be {shape[:2]}")
    is_e4m3, is_packed = weight.dtype == torch.float8_e4m3fn, weight.shape != shape
    check_operands(x=x, **({} if is_e4m3 or is_packed else {f"w_{name}": weight}))
    blocks = shape[0], *[ceil_div(size, BLOCK) for size in shape[1:]]
    if scale is not None and not is_e4m3:
        raise ValueError(f"scale_{name} is given, but w_{name} is {weight.dtype} and not e4m3")
    if is_e4m3 and (scale is None or scale.shape != blocks or scale.dtype != torch.float32):
        raise ValueError(
            f"w_{name} is e4m3; scale_{name} must be fp32 of shape {blocks}, one for each block"
        )


def _check_routing(x: Tensor, ids: Tensor, weights: Tensor, activation: Any) -> None:
    if activation not in GATE_FUNCTIONS:
        names = ", ".join(map(repr, GATE_FUNCTIONS))
        raise ValueError(f"activation is {activation!r}; it must be one of {names}")
    if ids.dtype not in _IDS:
        raise TypeError(f"expert_ids is {ids.dtype}; it must hold integers")
    check_addend_dtype("expert_weights", weights)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        raise ValueError(
            f"expert_ids has shape {tuple(ids.shape)} and expert_weights {tuple(weights.shape)}; "
            f"both must be (..., top), starting with x's {tuple(x.shape[:-1])}"
        )
