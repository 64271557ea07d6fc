"""The kernels that a program is likely to need once it has called a linear layer."""

from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.runtime import ahead, compiler
from cute_kernels.runtime.gpu import Gpu

# A transformer's other layers, over its hidden size: keys and values, the MLP, the vocabulary.
WIDTHS = (0.25, 0.125, 1, 2.75, 4, 32)
# 1, 2 ... 8, 10, 12, 14, 16, 20 ... 16,384
ROWS = sorted({(quarters << shift) // 4 for quarters in range(4, 9) for shift in range(14)})


def order(gpu: Gpu, problem: GemmProblem) -> None:
    is_linear = problem.a_k_major and problem.b_k_major and not (problem.batched or problem.groups)
    if compiler.COLD.plans and is_linear:
        ahead.guess(gpu, problem._replace(m=0, n=0, k=0), _other_layers, problem)
        ahead.guess(gpu, problem._replace(m=0), _other_rows, problem)


def _other_layers(gpu: Gpu, problem: GemmProblem) -> None:
    hidden = problem.k
    for width in WIDTHS:
        other = max(round(hidden * width / 8), 1) * 8
        _load(gpu, problem._replace(n=other))
        if 1 < width <= 4:
            _load(gpu, problem._replace(n=hidden, k=other))


def _other_rows(gpu: Gpu, problem: GemmProblem) -> None:
    for rows in ROWS:
        _load(gpu, problem._replace(m=rows))


def _load(gpu: Gpu, problem: GemmProblem) -> None:
    compiler.load(search.choose(gpu, problem).kernel, gpu.target)
