"""The kernels that a program is likely to need once it has called a linear layer."""

from collections.abc import Iterator

from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.kernels.config import BITS, NO_EPILOGUE
from cute_kernels.runtime import ahead, compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.torch_internals import is_in_function_forward

# A transformer's other layers, over its hidden size: keys and values, the MLP, the vocabulary.
WIDTHS = (0.25, 0.125, 1, 2.75, 4, 32)
# 1, 2 ... 8, 10, 12, 14, 16, 20 ... 16,384
ROWS = sorted({(quarters << shift) // 4 for quarters in range(4, 9) for shift in range(14)})


def order(gpu: Gpu, problem: GemmProblem) -> None:
    is_linear = problem.a_k_major and problem.b_k_major and not (problem.batched or problem.groups)
    bits = {BITS[dtype] for dtype in problem.dtypes}
    if compiler.COLD.plans and is_linear and max(bits) <= 16 and not problem.epilogue.logits:
        ahead.guess(gpu, problem._replace(m=0, n=0, k=0), _other_layers, problem)
        if is_in_function_forward() and bits == {16}:
            ahead.guess(gpu, (problem._replace(m=0, n=0, k=0), "gradients"), _gradients, problem)
        ahead.guess(gpu, problem._replace(m=0), _other_rows, problem)


def _layers(problem: GemmProblem) -> Iterator[GemmProblem]:
    hidden = problem.k
    for width in WIDTHS:
        other = max(round(hidden * width / 8), 1) * 8
        yield problem._replace(n=other)
        if 1 < width <= 4:
            yield problem._replace(n=hidden, k=other)


def _other_layers(gpu: Gpu, problem: GemmProblem) -> None:
    for layer in _layers(problem):
        _load(gpu, layer)


def _gradients(gpu: Gpu, problem: GemmProblem) -> None:
    """The last layer's are needed as soon as its forward has run, too soon to order them then."""
    for layer in _layers(problem._replace(b_k_major=False, epilogue=NO_EPILOGUE)):
        _load(gpu, layer._replace(n=layer.k, k=layer.n))
        _load(gpu, layer._replace(m=layer.k, k=layer.m, a_k_major=False, out_order="cols"))


def _other_rows(gpu: Gpu, problem: GemmProblem) -> None:
    for rows in ROWS:
        _load(gpu, problem._replace(m=rows))


def _load(gpu: Gpu, problem: GemmProblem) -> None:
    compiler.load(search.choose(gpu, problem).kernel, gpu.target)
