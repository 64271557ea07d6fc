"""From a valid `merge_attention` call to a launch.

`stacks` holds n tensors of (parts, batch, seq, heads, dim), then their n LSEs, of (parts, batch,
heads, seq). The kernels address any strides, so nothing is repacked.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cute_kernels import reference
from cute_kernels.attention.kernels.config import MergeKernel
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.autograd import gradients_of
from cute_kernels.runtime.layout import ALIGNMENT, Layout, dense, dense_like
from cute_kernels.runtime.plans import PLANS, dtype_name, remember, signature
from cute_kernels.runtime.staging import has_usable_pointer, layout_of


@dataclass(frozen=True, slots=True)
class Plan:
    results: list[tuple[Layout, torch.dtype]]
    write: Callable[..., object]  # takes the arguments of a `MergeKernel`


def run(stacks: list[Tensor]) -> tuple[Tensor, Tensor]:
    key = ("merge_attention", *map(signature, stacks))
    plan: Plan = PLANS.get(key) or remember(key, _make_plan(stacks, dout=None))
    out, lse = _allocate(stacks[0], plan.results)
    plan.write(*_halves([stack.resolve_neg() for stack in stacks]), out, lse)
    return out, lse


def run_backward(stacks: list[Tensor], dout: Tensor, dlse: Tensor) -> list[Tensor]:
    """The gradient of each stack. It runs inside an op, so no tensor has its negative bit set."""
    key = ("merge_attention_backward", *map(signature, stacks), signature(dout))
    plan: Plan = PLANS.get(key) or remember(key, _make_plan(stacks, dout))
    gradients = _allocate(dout, plan.results)
    plan.write(*_halves(stacks), dout, dlse, *_halves(gradients))
    return gradients


def new_results(stacks: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(_allocate(stacks[0], _result_layouts(stacks)))


def new_gradients(stacks: list[Tensor]) -> list[Tensor]:
    return _allocate(stacks[0], _gradient_layouts(stacks))


def _halves(stacks: list[Tensor]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    middle = len(stacks) // 2
    return tuple(stacks[:middle]), tuple(stacks[middle:])


def _allocate(beside: Tensor, results: list[tuple[Layout, torch.dtype]]) -> list[Tensor]:
    return [beside.new_empty_strided(*layout, dtype=dtype) for layout, dtype in results]


def _result_layouts(stacks: list[Tensor]) -> list[tuple[Layout, torch.dtype]]:
    outs, lses = stacks[0], stacks[-1]
    out = dense_like(Layout(outs.shape[1:], outs.stride()[1:]))
    return [(out, outs.dtype), (dense(lses.shape[1:]), lses.dtype)]


def _gradient_layouts(stacks: list[Tensor]) -> list[tuple[Layout, torch.dtype]]:
    return [(dense_like(layout_of(stack)), stack.dtype) for stack in stacks]


def _make_plan(stacks: list[Tensor], dout: Tensor | None) -> Plan:
    outs, backward = _halves(stacks)[0], dout is not None
    results = _gradient_layouts(stacks) if backward else _result_layouts(stacks)
    gpu = plans.gpu_for(outs[0].device)
    if 0 in outs[0].shape[1:4] or outs[0].is_meta:
        return Plan(results, lambda *arguments: None)
    if gpu is None:
        return Plan(results, _write_reference_gradients if backward else _write_reference)
    vectors = all(map(_has_whole_vectors, outs if dout is None else (*outs, dout)))
    config = MergeKernel(dtype_name(outs[0].dtype), len(outs), vectors, backward)
    return Plan(results, compiler.load(config, gpu.target))


def _has_whole_vectors(tensor: Tensor) -> bool:
    aligned = has_usable_pointer(tensor) and layout_of(tensor).has_aligned_rows(tensor.itemsize)
    return aligned and tensor.shape[-1] * tensor.itemsize % ALIGNMENT == 0


def _reference(*stacks: Tensor) -> tuple[Tensor, Tensor]:
    return reference.merge_attention(*map(torch.cat, _halves(list(stacks))))


def _write_reference(outs: Any, lses: Any, out: Tensor, lse: Tensor) -> None:
    for result, values in zip((out, lse), _reference(*outs, *lses), strict=True):
        result.copy_(values)


def _write_reference_gradients(
    outs: Any, lses: Any, dout: Tensor, dlse: Tensor, douts: Any, dlses: Any
) -> None:
    results = gradients_of(_reference, outs + lses, (dout, dlse))
    for gradient, values in zip(douts + dlses, results, strict=True):
        gradient.copy_(values)
