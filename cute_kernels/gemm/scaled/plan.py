"""From a `scaled_matmul` call to a launch: validate it, prepare it, and remember how."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from cute_kernels.gemm.kernels.config import FACTORS
from cute_kernels.gemm.scaled import writers
from cute_kernels.gemm.scaled.validation import validate
from cute_kernels.gemm.validation import check_writable
from cute_kernels.reference import scaled as reference
from cute_kernels.runtime import plans
from cute_kernels.runtime.layout import Layout, dense
from cute_kernels.runtime.plans import PLANS, remember, signature
from cute_kernels.runtime.staging import layout_of

INPUTS = ("a", "b", *FACTORS, "bias")


@dataclass(frozen=True, slots=True)
class Plan:
    result: Layout
    dtype: torch.dtype
    write: writers.Write
    extents: dict[str, int]  # the bytes that each tensor spans

    def overlaps(self, inputs: writers.Tensors, out: Tensor) -> bool:
        """Whether writing `out` could change what is still to be read."""
        start, extents = out.data_ptr(), self.extents
        return any(-extents[n] < x.data_ptr() - start < extents["out"] for n, x in inputs.items())


def by_name(names: Sequence[str], inputs: Sequence[Any]) -> writers.Tensors:
    """Those that are given."""
    return {name: x for name, x in zip(names, inputs, strict=True) if x is not None}


def run(
    inputs: Sequence[Any],
    activation: str,
    fast_accum: bool,
    out_dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """`inputs` holds a tensor or None for each of `INPUTS`. A new result is contiguous."""
    signatures = [x is not None and signature(x) for x in (*inputs, out)]
    key = ("scaled_matmul", activation, fast_accum, out_dtype, *signatures)
    tensors = by_name(INPUTS, inputs)
    plan: Plan = PLANS.get(key) or remember(
        key, _make_plan(tensors, activation, fast_accum, out_dtype, out)
    )
    if out is None:
        out = tensors["out"] = inputs[0].new_empty_strided(*plan.result, dtype=plan.dtype)
        plan.write(tensors)
    elif plan.overlaps(tensors, out):
        out.copy_(run(inputs, activation, fast_accum, plan.dtype))
    else:
        tensors["out"] = out
        plan.write(tensors)
        increment_version(out)
    return out


def _make_plan(
    inputs: writers.Tensors,
    activation: str,
    fast_accum: bool,
    out_dtype: torch.dtype,
    out: Tensor | None,
) -> Plan:
    shape, dtype = validate(inputs, out_dtype, out)
    if out is None:  # a stand-in with no memory, whose address, 0, is aligned like a new tensor's
        out = torch.empty_strided(*dense(shape), dtype=dtype, device="meta")
    check_writable(layout_of(out))
    tensors, a = inputs | {"out": out}, inputs["a"]
    write: writers.Write
    if out.numel() == 0 or a.is_meta:
        write = writers.write_nothing
    elif gpu := plans.gpu_for(a.device):
        write = writers.prepare(writers.Product(gpu, activation, fast_accum), tensors)
    else:
        write = partial(_write_reference, activation)
    extents = {name: layout_of(x).span * x.itemsize for name, x in tensors.items()}
    return Plan(layout_of(out), dtype, write, extents)


def _write_reference(activation: str, tensors: writers.Tensors) -> None:
    arguments: dict[str, Any] = {"scale_a": None, "scale_b": None, **tensors}
    reference.scaled_matmul(**arguments, activation=activation)
