"""The public attention function."""

from typing import Any, Literal, SupportsFloat, overload

import torch
from torch import Tensor

from cute_kernels.attention import ops, plan
from cute_kernels.attention.options import MASKS, Options
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast, is_plain, refuse_gradients, refuse_tangents

Causal = bool | Literal["top_left"]


@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: Causal = False,
    scale: SupportsFloat | None = None,
    deterministic: bool = False,
    return_lse: Literal[False] = False,
) -> Tensor: ...


@overload
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: Causal = False,
    scale: SupportsFloat | None = None,
    deterministic: bool = False,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: Causal = False,
    scale: SupportsFloat | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.T) @ v` in one kernel, with no score ever stored. Differentiable.

    Args:
        q, k, v: (batch, seq, heads, dim), fp16 or bf16, at any strides. `k` and `v` may have any
            divisor of `q`'s heads, and `v` its own dim. Dims are at most 256. CPU tensors run
            `reference.flash_attention`, and may also be fp32 or fp64.
        causal: True aligns the last query with the last key; "top_left" the first with the first.
        scale: any finite number; by default `dim ** -0.5`.
        deterministic: make gradients repeat bit for bit, as `torch.use_deterministic_algorithms`
            also does. The output always does.
        return_lse: also return each row's log-sum-exp, (batch, heads, q_len) in fp32.

    Returns:
        (batch, q_len, heads, v_dim), in `q`'s dimension order in memory. A query that sees no key
        gives 0, and an LSE of -inf.
    """
    mask = MASKS.get(causal)
    if mask is None:
        raise ValueError(f'causal is {causal!r}; it must be False, True or "top_left"')
    if scale is not None and type(scale) is not float:
        scale = _as_float(scale)
    options = Options(mask, scale, bool(deterministic))
    if is_plain(q, k, v):
        out, lse = plan.run(q, k, v, options, return_lse)
    else:
        check_tensors(q=q, k=k, v=v)
        refuse_tangents("flash_attention", q=q, k=k, v=v)
        out, lse = ops.flash_attention(autocast(q), autocast(k), autocast(v), *options)
    return (out, lse) if return_lse else out


def _as_float(scale: Any) -> float:
    if isinstance(scale, (int, float, torch.SymInt, torch.SymFloat)):
        return torch.sym_float(scale)
    if isinstance(scale, Tensor):
        if scale.ndim != 0 or scale.device.type != "cpu":
            raise TypeError(
                f"scale is a tensor of shape {tuple(scale.shape)} on {scale.device}; "
                "it must be a number or a 0-d CPU tensor"
            )
        refuse_gradients("flash_attention's scale", scale=scale)
    elif getattr(scale, "ndim", None) != 0:  # as NumPy's numbers have it
        raise TypeError(f"scale is {scale!r}; it must be a number or a 0-d CPU tensor")
    return torch.sym_float(scale.item())
