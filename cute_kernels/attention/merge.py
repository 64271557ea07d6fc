"""`merge_attention`.

Its ops take *stacks*: n tensors of (parts, batch, seq, heads, dim), then their n LSEs, of (parts,
batch, heads, seq). The kernels address any strides, so nothing is repacked.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.attention.kernels.config import MergeKernel
from cute_kernels.runtime import compiler
from cute_kernels.runtime.autograd import gradients_of, is_zero, no_second_derivative
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import refuse_tangents
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, strides_like
from cute_kernels.runtime.op import define_op
from cute_kernels.runtime.plans import Launch, Result, dtype_name, outline, shared
from cute_kernels.runtime.staging import has_aligned_rows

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
    if len(out_stacks) != len(lse_stacks) or len(out_stacks) > MAX_SEPARATE:
        out_stacks, lse_stacks = _joined(out_stacks), _joined(lse_stacks)
    stacks = [*out_stacks, *lse_stacks]
    varlen = stacks[0].ndim == 4
    if varlen:
        stacks = [stack.unsqueeze(1) for stack in stacks]
    out, lse = op(*stacks)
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


def _halves(stacks: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    middle = len(stacks) // 2
    return tuple(stacks[:middle]), tuple(stacks[middle:])


def _likeness(*tensors: Tensor) -> Hashable:
    return *[outline(x, x.ndim) for x in tensors], tensors[0].shape[-1]


def _check(*stacks: Tensor) -> list[Result]:
    outs, lses = stacks[0], stacks[-1]
    shape = tuple(outs.shape)[1:]
    out = Result(shape, outs.dtype, strides_like(shape, outs.stride()[1:]))
    return [out, Result(tuple(lses.shape)[1:], lses.dtype)]


def _dense_like(x: Tensor) -> Result:
    return Result(tuple(x.shape), x.dtype, strides_like(x.shape, x.stride()))


def _load(gpu: Gpu, outs: Sequence[Tensor], *dout: Tensor) -> Any:
    whole = outs[0].shape[-1] * outs[0].itemsize % ALIGNMENT == 0
    vectors = whole and all(map(has_aligned_rows, (*outs, *dout)))
    config = MergeKernel(dtype_name(outs[0].dtype), len(outs), vectors, backward=bool(dout))
    return compiler.load(config, gpu.target)


def _prepare(gpu: Gpu, out: Tensor, lse: Tensor, *stacks: Tensor) -> Launch:
    kernel = _load(gpu, _halves(stacks)[0])

    def launch(out: Tensor, lse: Tensor, *stacks: Tensor) -> None:
        kernel(*_halves([x.resolve_neg() for x in stacks]), out, lse)

    return shared(launch)


def _prepare_backward(gpu: Gpu, *values: Tensor) -> Launch:
    count = len(values) // 2 - 1
    kernel = _load(gpu, _halves(values[count:-2])[0], values[-2])

    def launch(*values: Tensor) -> None:
        *stacks, dout, dlse = (x.resolve_neg() for x in values[count:])
        kernel(*_halves(stacks), dout, dlse, *_halves(values[:count]))

    return shared(launch)


def _reference(*stacks: Tensor) -> tuple[Tensor, Tensor]:
    return reference.merge_attention(*map(torch.cat, _halves(stacks)))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
    gradients = tuple([x.new_zeros(x.shape) if is_zero(x) else x for x in gradients])
    return backward_op(*ctx.saved_tensors, *gradients)


op = define_op(
    "merge_attention",
    "(Tensor[] stacks) -> (Tensor, Tensor)",
    likeness=_likeness,
    check=_check,
    prepare=_prepare,
    reference=_reference,
    save=_save,
    backward=_backward,
)
backward_op = define_op(
    "merge_attention_backward",
    "(Tensor[] stacks, Tensor dout, Tensor dlse) -> Tensor[]",
    likeness=_likeness,
    check=lambda *inputs: [_dense_like(x) for x in inputs[:-2]],
    prepare=_prepare_backward,
    reference=lambda *inputs: gradients_of(_reference, inputs[:-2], inputs[-2:]),
    backward=no_second_derivative("merge_attention"),
)
