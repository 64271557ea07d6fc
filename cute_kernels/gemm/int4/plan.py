"""From `linear` on a packed weight to a launch: validate it, prepare it, and remember how."""

from collections.abc import Callable
from itertools import pairwise
from math import prod

from torch import Tensor

from cute_kernels.gemm import launch
from cute_kernels.gemm import plan as dense_plan
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.int4.weight import check_words, dequantize
from cute_kernels.gemm.kernels.config import GATES, Epilogue, Quantization
from cute_kernels.gemm.pointwise import plan as pointwise
from cute_kernels.gemm.validation import check_linear, validate
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, Layout, padded
from cute_kernels.runtime.plans import PLANS, dtype_name, remember, signature
from cute_kernels.runtime.staging import Repack, has_usable_pointer, layout_of

Plan = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (x, words, bias)


def run(
    x: Tensor, words: Tensor, bias: Tensor | None, n: int, k: int, group_size: int, activation: str
) -> Tensor:
    tensors = signature(x), signature(words), bias is not None and signature(bias)
    key = "int4", tensors, n, k, group_size, activation
    plan = PLANS.get(key) or remember(key, _make_plan(x, words, bias, n, k, group_size, activation))
    return plan(x, words, bias)


def result_shape(
    x: Tensor, words: Tensor, bias: Tensor | None, n: int, k: int, group_size: int, activation: str
) -> tuple[int, ...]:
    """Validates the call, as for a float weight of that shape."""
    check_words("weight.words", words, n, k, group_size)
    weight = words.new_empty((), dtype=x.dtype).expand(n, k)
    check_linear(x, weight, activation)
    return validate(x, weight.t(), None, bias, activation, None, None)[0]


def _make_plan(
    x: Tensor, words: Tensor, bias: Tensor | None, n: int, k: int, group_size: int, activation: str
) -> Plan:
    shape = result_shape(x, words, bias, n, k, group_size, activation)
    gpu = plans.gpu_for(x.device)
    if 0 in shape:
        return lambda x, words, bias: x.new_empty(shape)
    if gpu is None or k == 0:
        return lambda x, words, bias: dense_plan.run_linear(
            x, dequantize(words, n, k, group_size, x.dtype), bias, activation
        )
    if activation in GATES:
        product = _prepare_kernel(gpu, x, words, bias, n, group_size, "")
        return lambda x, words, bias: pointwise.run(product(x, words, bias), activation)
    return _prepare_kernel(gpu, x, words, bias, n, group_size, activation)


def _prepare_kernel(
    gpu: Gpu,
    x: Tensor,
    words: Tensor,
    bias: Tensor | None,
    n: int,
    group_size: int,
    activation: str,
) -> Plan:
    *batch, k = x.shape
    m, dtype = prod(batch), dtype_name(x.dtype)
    call = GemmProblem(
        m=m,
        n=n,
        k=k,
        batches=1,
        dtypes=(dtype, "int4"),
        out_dtype=dtype,
        a_k_major=True,
        b_k_major=True,
        batched=False,
        out_order="rows",
        out_aligned=n * x.itemsize % ALIGNMENT == 0,
        epilogue=Epilogue(
            bias="" if bias is None else dtype_name(bias.dtype), activation=activation
        ),
        quantization=Quantization(group_size=min(group_size, BLOCK)),
    )
    kernel, as_matrix = launch.prepare(gpu, call), _flattener(x)
    words_fit = words.is_contiguous() and has_usable_pointer(words)
    bias_fits = bias is None or (bias.shape == (n,) and not bias.is_neg())

    def plan(x: Tensor, words: Tensor, bias: Tensor | None) -> Tensor:
        if not words_fit:
            words = words.new_empty(words.shape).copy_(words)
        if not bias_fits and bias is not None:
            bias = bias.resolve_neg().view(-1).expand(n)
        out = x.new_empty((*batch, n))
        kernel(
            as_matrix(x), words, out if len(batch) == 1 else out.view(m, n), 1.0, 1.0, None, bias
        )
        return out

    return plan


def _flattener(x: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives a tensor like `x` as one matrix with aligned rows: a view, or else a copy."""
    layout = layout_of(x)
    matrix = padded((prod(x.shape[:-1]), x.shape[-1]), x.itemsize)
    rows = [dim for dim in zip(layout.shape[:-1], layout.strides, strict=False) if dim[0] > 1]
    pitch = rows[-1][1] if rows else matrix.strides[0]
    even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(rows))
    if (
        even
        and pitch >= x.shape[-1]
        and layout.has_aligned_rows(x.itemsize)
        and has_usable_pointer(x)
    ):
        view = Layout(matrix.shape, (pitch, 1))
        return (lambda x: x) if view == layout else lambda x: x.as_strided(*view)
    repack = Repack(layout, padded(layout.shape, x.itemsize))
    return lambda x: repack.read(x).as_strided(*matrix)
