"""From a `matmul` or `linear` call to a launch: validate it, prepare it, and remember how."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from cute_kernels.gemm import writers
from cute_kernels.gemm.kernels.config import Epilogue
from cute_kernels.gemm.validation import check_linear, check_writable, validate
from cute_kernels.runtime.layout import dense
from cute_kernels.runtime.overrides import current_override
from cute_kernels.runtime.plans import PLANS, dtype_name, remember, signature
from cute_kernels.runtime.staging import layout_of


@dataclass(frozen=True, slots=True)
class Plan:
    shape: tuple[int, ...]  # of the result; unpacking a `Layout` would cost host time
    strides: tuple[int, ...]
    dtype: torch.dtype
    write: writers.Write
    extents: tuple[int, ...]  # the bytes that a, b, c, bias and out span
    c_matches_out: bool  # at out's address, c would be the very same elements

    def overlaps(
        self, a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, out: Tensor
    ) -> bool:
        """Whether writing `out` could change what is still to be read."""
        a_bytes, b_bytes, c_bytes, bias_bytes, out_bytes = self.extents
        start = out.data_ptr()
        if c is not None:
            offset = c.data_ptr() - start
            if -c_bytes < offset < out_bytes and (offset or not self.c_matches_out):
                return True
        return (
            -a_bytes < a.data_ptr() - start < out_bytes
            or -b_bytes < b.data_ptr() - start < out_bytes
            or (bias is not None and -bias_bytes < bias.data_ptr() - start < out_bytes)
        )


def run(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    activation: str,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    out: Tensor | None = None,
    strides: tuple[int, ...] | None = None,
) -> Tensor:
    """Without `out`, the result is new: contiguous, or with `strides`."""
    key = (
        "matmul",
        current_override(),
        signature(a),
        signature(b),
        c is not None and (signature(c), beta == 0.0),
        bias is not None and signature(bias),
        activation,
        alpha == 1.0,
        out_dtype,
        strides if out is None else signature(out),
    )
    plan: Plan = PLANS.get(key) or remember(
        key, _make_plan(a, b, c, bias, activation, alpha, beta, out_dtype, out, strides)
    )
    if beta == 0.0:
        c = None
    if out is None:
        if out_dtype is None:  # the keyword costs host time
            out = a.new_empty_strided(plan.shape, plan.strides)
        else:
            out = a.new_empty_strided(plan.shape, plan.strides, dtype=out_dtype)
        plan.write(a, b, out, alpha, beta, c, bias)
    elif plan.overlaps(a, b, c, bias, out):
        out.copy_(run(a, b, c, bias, activation, alpha, beta, plan.dtype))
    else:
        plan.write(a, b, out, alpha, beta, c, bias)
        increment_version(out)
    return out


def run_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    key = (
        "linear",
        current_override(),
        signature(x),
        signature(weight),
        bias is not None and signature(bias),
        activation,
    )
    plan: Plan | None = PLANS.get(key)
    if plan is None:
        check_linear(x, weight, activation)
        plan = remember(key, _make_plan(x, weight.t(), None, bias, activation))
    out = x.new_empty_strided(plan.shape, plan.strides)
    plan.write(x, weight.t(), out, 1.0, 1.0, None, bias)
    return out


def _make_plan(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    activation: str,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    strides: tuple[int, ...] | None = None,
) -> Plan:
    shape, dtype = validate(a, b, c, bias, activation, out_dtype, out)
    if out is None:  # a stand-in with no memory, whose address, 0, is aligned like a new tensor's
        out = torch.empty_strided(
            shape, strides or dense(shape).strides, dtype=dtype, device="meta"
        )
    result = layout_of(out)
    check_writable(result)
    c = None if beta == 0.0 else c
    c_dtype, bias_dtype = ("" if x is None else dtype_name(x.dtype) for x in (c, bias))
    epilogue = Epilogue(alpha=alpha != 1.0, c=c_dtype, bias=bias_dtype, activation=activation)
    return Plan(
        *result,
        dtype,
        writers.prepare(a, b, out, c, bias, epilogue),
        tuple(0 if x is None else layout_of(x).span * x.itemsize for x in (a, b, c, bias, out)),
        c is not None and c.dtype == dtype and layout_of(c).broadcast_to(shape).same_as(result),
    )
