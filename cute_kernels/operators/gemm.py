"""A GEMM's config, and the operator that is compiled from it."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from cute_kernels.gemm.checks import LINEAR_ACTIVATIONS, activated_shape
from cute_kernels.gemm.heuristics.search import Candidate
from cute_kernels.gemm.kernels.config import GATES
from cute_kernels.gemm.linear import linear
from cute_kernels.gemm.matmul import matmul, op
from cute_kernels.operators import fields
from cute_kernels.operators.base import Operator, is_traced
from cute_kernels.runtime import overrides
from cute_kernels.runtime.checks import check_tensors
from cute_kernels.runtime.dispatch import autocast
from cute_kernels.runtime.staging import has_aligned_rows
from cute_kernels.runtime.torch_internals import is_any_autocast_enabled

Order = Literal["row_major", "column_major"]
ORDERS = ("row_major", "column_major")
STEP = 8  # elements in 16 bytes
# Layouts can look different at sizes 0 and 1, and alignment at an odd size. Any other size has the
# same candidates as a long one, which can be split along K wherever SMs are left idle.
LONG, SPARE_SMS = 1032, 2**20
PROBES = (0, 1, LONG, LONG + 1)


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """`activation(alpha * a @ b + beta * c + bias)` at any M, N, K and batch size.

    Args:
        dtype: of `a` and `b`.
        a_layout, b_layout: "row_major" is contiguous along the last dimension, "column_major" along
            the one before, as `weight.T` is.
        batched: `a` and `b` have the same one or two batch dimensions in front.
        aligned: the contiguous dimension of `a`, `b` and the result is a positive multiple of 8,
            and `out` is row-major with aligned rows. Without it there are many more kernels.
        out_dtype: `dtype`, the default, or `torch.float32`.
        bias, c: the dtype of each, or None for a call without it.
        activation: one of `linear`'s. The gated ones need a column-major `b`, and no batch or `c`.
        backward: also compile the gradients' kernels now, not at their first use.
    """

    dtype: torch.dtype = torch.bfloat16
    a_layout: Order = "row_major"
    b_layout: Order = "row_major"
    batched: bool = False
    aligned: bool = True
    out_dtype: torch.dtype | None = None
    bias: torch.dtype | None = None
    c: torch.dtype | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: str | None = None
    backward: bool = False

    def __post_init__(self) -> None:
        fields.check_flags(self)
        dtype = fields.dtype("dtype", self.dtype, fields.HALF)
        out_dtype = fields.dtype("out_dtype", self.out_dtype, (None, dtype, torch.float32))
        fields.settle(
            self,
            dtype=dtype,
            out_dtype=None if out_dtype == dtype else out_dtype,
            bias=fields.dtype("bias", self.bias, (None, *fields.FLOATS)),
            c=fields.dtype("c", self.c, (None, *fields.FLOATS)),
            alpha=fields.number("alpha", self.alpha),
            beta=fields.number("beta", self.beta),
        )
        fields.one_of("a_layout", self.a_layout, ORDERS)
        fields.one_of("b_layout", self.b_layout, ORDERS)
        fields.one_of("activation", self.activation, (None, *LINEAR_ACTIVATIONS))
        if self.c is None and self.beta != 1:
            raise ValueError(f"beta is {self.beta}, but c is None; give c's dtype")
        if self.activation in GATES:
            for name, needed in _GATED.items():
                if getattr(self, name) != needed:
                    fields.refuse(self, name, f"{self.activation} needs {name}={needed!r}")


_GATED = {"b_layout": "column_major", "batched": False, "out_dtype": None, "c": None, "alpha": 1.0}


class GemmOperator(Operator[GemmConfig]):
    """What `compile` makes of a `GemmConfig`."""

    kind = "gemm"

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        *,
        bias: Tensor | None = None,
        c: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`matmul` of (*batch, M, K) and (*batch, K, N). `bias` is (N,), `c` like the result."""
        check_tensors(a=a, b=b)
        if out is None and is_any_autocast_enabled():
            a, b = autocast(a), autocast(b)
            if self.config.out_dtype is None:
                bias, c = autocast(bias), autocast(c)
        _check_inputs(self.config, a, b, bias, c)
        if out is not None:
            _check_out(self.config, out)
        return self._launch(out, a, b, bias, c)

    def _run(self, out: Tensor | None, *inputs: Any) -> Tensor:
        config, (a, b, bias, c) = self.config, inputs
        if config.activation in GATES:
            if out is None:
                return linear(a, b.T, bias, activation=config.activation)
            return op.into(out, a, b, None, bias, config.activation, 1.0, 1.0, a.dtype)
        terms: Any = {"alpha": config.alpha, "beta": config.beta, "activation": config.activation}
        return matmul(a, b, bias=bias, c=c, out=out, out_dtype=config.out_dtype, **terms)

    def _sizes(self, *inputs: Any) -> dict[str, int]:
        (*batch, m, k), n = inputs[0].shape, inputs[1].shape[-1]
        return {"batch": prod(batch), "m": m, "n": n, "k": k}

    def _describe(self, candidate: Candidate) -> dict[str, Any]:
        kernel, launch_shape = candidate.kernel, candidate.launch_shape
        return {
            "tile": asdict(kernel.tile),
            "swapped": kernel.swapped,
            "split": kernel.split,
            "width": launch_shape.width,
            "cluster": (launch_shape.down, launch_shape.across),
        }

    def _probe(self, dry_run: overrides.DryRun) -> None:
        def note_all(rule: Candidate, candidates: Iterable[Candidate]) -> Candidate:
            for kernel in (candidate.kernel for candidate in candidates):
                dry_run.kernels[kernel] = None
                if kernel.tile.arch == 90 and not kernel.split:  # as with no SM to spare
                    dry_run.kernels[replace(kernel, claims=True)] = None
            return rule

        dry_run.gpu = replace(dry_run.gpu, sm_count=SPARE_SMS)
        for inputs in _probes(self.config):
            overrides.overridden(note_all, self._run, None, *inputs)
            if self.config.backward:
                overrides.overridden(note_all, self._differentiate, inputs)
            if not self.config.aligned:
                result = self._run(None, *inputs)
                columns = result.new_empty(result.mT.shape).mT
                overrides.overridden(note_all, self._run, columns, *inputs)

    def _differentiate(self, inputs: tuple[Any, ...]) -> None:
        """Gradients that are computed together share a padded copy of an unaligned one."""
        given = [i for i, x in enumerate(inputs) if x is not None]
        for wanted in [given] + ([] if self.config.aligned else [[i] for i in given]):
            leaves = [
                x.detach().requires_grad_() if i in wanted else x for i, x in enumerate(inputs)
            ]
            result = self._run(None, *leaves)
            result.backward(result.new_empty(result.shape))


def _probes(config: GemmConfig) -> Iterator[tuple[Any, ...]]:
    def sizes(contiguous: bool) -> tuple[int, ...]:
        return (LONG,) if config.aligned and contiguous else PROBES

    def new(dtype: Any, *shape: int, order: Order = "row_major") -> Tensor | None:
        if order == "column_major":
            return torch.empty(*shape[:-2], *shape[:-3:-1], dtype=dtype, device="meta").mT
        return dtype and torch.empty(shape, dtype=dtype, device="meta")

    along_k = config.a_layout == "row_major" or config.b_layout == "column_major"
    batches = [(0,), (1,), (2,)] if config.batched else [()]
    rows, columns, depths = sizes(config.a_layout == "column_major"), sizes(True), sizes(along_k)
    for batch, m, n, k in product(batches, rows, columns, depths):
        n *= 2 if config.activation in GATES else 1
        yield (
            new(config.dtype, *batch, m, k, order=config.a_layout),
            new(config.dtype, *batch, k, n, order=config.b_layout),
            new(config.bias, n),
            new(config.c, *batch, m, n),
        )


def _check_inputs(config: GemmConfig, a: Tensor, b: Tensor, bias: Any, c: Any) -> None:
    ranks = (3, 4) if config.batched else (2,)
    if a.ndim not in ranks or b.ndim != a.ndim or a.shape[:-2] != b.shape[:-2]:
        wanted = "the same one or two batch dimensions" if config.batched else "two dimensions"
        found = f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}, where both need {wanted}"
        fields.refuse(config, "batched", found)
    _check_operand(config, "a", a, config.a_layout)
    _check_operand(config, "b", b, config.b_layout)
    fields.match_dtype(config, "bias", "bias", bias)
    fields.match_dtype(config, "c", "c", c)
    shape = (*a.shape[:-1], b.shape[-1])
    for name, tensor, full in ("bias", bias, shape[-1:]), ("c", c, shape):
        if tensor is not None and tensor.shape != full:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {full}")
    _check_aligned(config, "the result", activated_shape(shape, config.activation or "")[-1])


def _check_operand(config: GemmConfig, name: str, tensor: Tensor, order: Order) -> None:
    fields.match_dtype(config, "dtype", name, tensor)
    dim = -1 if order == "row_major" else -2
    if tensor.stride(dim) != 1 and tensor.shape[dim] != 1 and tensor.numel():
        fields.refuse(config, f"{name}_layout", f"{name} has strides {tensor.stride()}")
    _check_aligned(config, name, tensor.shape[dim])


def _check_aligned(config: GemmConfig, name: str, size: int) -> None:
    if config.aligned and (size % STEP or size == 0):
        found = f"the contiguous dimension of {name} is {size}, no positive multiple of {STEP}"
        fields.refuse(config, "aligned", found)


def _check_out(config: GemmConfig, out: Tensor) -> None:
    fields.match_dtype(config, "out_dtype" if config.out_dtype else "dtype", "out", out)
    if not config.aligned or is_traced(out):
        return
    if out.numel() and out.ndim and not has_aligned_rows(out):
        found = f"out, with strides {out.stride()}, lacks contiguous rows at multiples of 16 bytes"
        fields.refuse(config, "aligned", found)
