"""From a `grouped_matmul` call to a launch: validate it, prepare it, and remember how."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.gemm.grouped.validation import FORMS, validate
from cute_kernels.gemm.scaled import writers
from cute_kernels.gemm.scaled.plan import by_name
from cute_kernels.gemm.scaled.writers import Product, Tensors, Write
from cute_kernels.reference import grouped as reference
from cute_kernels.runtime import plans
from cute_kernels.runtime.layout import Layout, dense
from cute_kernels.runtime.plans import PLANS, remember, signature

INPUTS = ("a", "b", "offs", "scale_a", "scale_b", "bias")
_OTHER_SIDE = {"a": "b", "b": "a", "scale_a": "scale_b", "scale_b": "scale_a"}


class Plan(NamedTuple):
    result: Layout
    dtype: torch.dtype
    write: Write


def run(inputs: Sequence[Any], out_dtype: torch.dtype | None) -> Tensor:
    """`inputs` holds a tensor or None for each of `INPUTS`. The result is contiguous."""
    key = ("grouped_matmul", out_dtype, *[x is not None and signature(x) for x in inputs])
    tensors = by_name(INPUTS, inputs)
    plan: Plan = PLANS.get(key) or remember(key, _make_plan(tensors, out_dtype))
    out = tensors["out"] = inputs[0].new_empty_strided(*plan.result, dtype=plan.dtype)
    plan.write(tensors)
    return out


def _make_plan(inputs: Tensors, out_dtype: torch.dtype | None) -> Plan:
    shape, dtype = validate(inputs, out_dtype)
    out = torch.empty_strided(*dense(shape), dtype=dtype, device="meta")
    return Plan(dense(shape), dtype, _prepare(inputs | {"out": out}))


def _prepare(tensors: Tensors) -> Write:
    a, b = tensors["a"], tensors["b"]
    if tensors["out"].numel() == 0 or a.is_meta:
        return writers.write_nothing
    gpu, form = plans.gpu_for(a.device), FORMS[a.ndim, b.ndim]
    if gpu is None:
        return _write_reference
    if not form:
        return writers.after(_with_bias_as_c, Product(gpu))
    if len(tensors["offs"]) == 0:
        return lambda tensors: tensors["out"].zero_()
    if form == "columns":
        return writers.after(_transposed, Product(gpu, groups="rows"))
    return writers.prepare(Product(gpu, groups=form), tensors)


def _write_reference(tensors: Tensors) -> None:
    out = tensors.pop("out")
    arguments: dict[str, Any] = {"offs": None, **tensors}
    out.copy_(reference.grouped_matmul(**arguments, out_dtype=out.dtype))


def _with_bias_as_c(tensors: Tensors) -> Tensors:
    """Without groups, the kernel's bias is the same for every batch."""
    if "bias" in tensors:
        tensors["c"] = tensors.pop("bias").unsqueeze(-2)
    return tensors


def _transposed(tensors: Tensors) -> Tensors:
    return {_OTHER_SIDE.get(name, name): x.mT if x.ndim > 1 else x for name, x in tensors.items()}
