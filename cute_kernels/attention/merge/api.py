"""The public merge function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.attention.merge import ops, plan
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import exports_onnx, is_plain, refuse_tangents

Parts = Tensor | Sequence[Tensor]

# A kernel is compiled for its number of tensors and keeps their addresses in registers, so longer
# sequences are stacked first.
MAX_SEPARATE = 4
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def merge_attention(outs: Parts, lses: Parts) -> tuple[Tensor, Tensor]:
    """Attention over the union of the parts' keys, from each part's result. Differentiable.

    Args:
        outs: a sequence of (batch, seq, heads, dim) or of (tokens, heads, dim) tensors, or one
            tensor that stacks them along a first dimension. fp16, bf16 or fp32, at any strides.
        lses: likewise, of (batch, heads, seq) or (heads, tokens), in fp32. Where an LSE is -inf,
            that part's row is ignored, whatever it holds.

    Returns:
        The output, summed in fp32 and rounded once, and its LSE. A row that no part has gives 0
        and -inf.
    """
    out_stacks, lse_stacks = _as_stacks("outs", outs), _as_stacks("lses", lses)
    _validate(out_stacks, lse_stacks)
    if exports_onnx():
        return reference.merge_attention(outs, lses)
    if len(out_stacks) != len(lse_stacks) or len(out_stacks) > MAX_SEPARATE:
        out_stacks, lse_stacks = _joined(out_stacks), _joined(lse_stacks)
    stacks = [*out_stacks, *lse_stacks]
    varlen = stacks[0].ndim == 4
    if varlen:
        stacks = [stack.unsqueeze(1) for stack in stacks]
    out, lse = plan.run(stacks) if is_plain(*stacks) else ops.merge_attention(stacks)
    return (out.squeeze(0), lse.squeeze(0)) if varlen else (out, lse)


def _as_stacks(name: str, parts: Parts) -> list[Tensor]:
    """Tensors whose first dimension counts parts."""
    if isinstance(parts, Tensor):
        refuse_tangents("merge_attention", **{name: parts})
        return [parts]
    if not isinstance(parts, Sequence):
        raise TypeError(
            f"{name} must be a tensor or a sequence of them, got {type(parts).__name__}"
        )
    if not parts:
        raise ValueError(f"{name} is empty; it must hold at least one part")
    named = {f"{name}[{i}]": part for i, part in enumerate(parts)}
    check_tensors(**named)
    refuse_tangents("merge_attention", **named)
    for label, part in named.items():
        if (part.shape, part.dtype, part.device) != (
            parts[0].shape,
            parts[0].dtype,
            parts[0].device,
        ):
            raise ValueError(
                f"{name}[0] is {_describe(parts[0])} but {label} is {_describe(part)}; "
                "they must be alike"
            )
    return [part.unsqueeze(0) for part in parts]


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"


def _joined(stacks: list[Tensor]) -> list[Tensor]:
    return [torch.cat(stacks)] if len(stacks) > 1 else stacks


def _validate(outs: list[Tensor], lses: list[Tensor]) -> None:
    out, lse = outs[0], lses[0]
    if out.ndim not in (4, 5):
        raise ValueError(
            f"each of outs has shape {tuple(out.shape[1:])}; "
            "it must be (batch, seq, heads, dim) or (tokens, heads, dim)"
        )
    *batch, seq, heads, _ = out.shape[1:]
    if tuple(lse.shape[1:]) != (*batch, heads, seq):
        raise ValueError(
            f"each of outs has shape {tuple(out.shape[1:])}, so each of lses must have shape "
            f"{(*batch, heads, seq)}, not {tuple(lse.shape[1:])}"
        )
    if len(outs) * out.shape[0] != len(lses) * lse.shape[0]:
        raise ValueError(
            f"outs has {len(outs) * out.shape[0]} parts but lses has {len(lses) * lse.shape[0]}; "
            "they must have the same number"
        )
    if out.device != lse.device or out.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(
            f"outs is on {out.device} and lses on {lse.device}; "
            "they must be on the same CUDA device, or on the CPU"
        )
    if out.dtype not in _DTYPES and not (out.is_cpu and out.dtype == torch.float64):
        raise TypeError(f"outs is {out.dtype}; it must be one of {', '.join(map(str, _DTYPES))}")
    if lse.dtype != torch.float32:
        raise TypeError(f"lses is {lse.dtype}; it must be torch.float32")
