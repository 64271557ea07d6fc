"""Fit constants of the GEMM's cost model to a GPU's times.

    python -m benchmarks.fit measure fp32 times.pickle            # on the GPU
    python -m benchmarks.fit constants times.pickle SPLIT_ROW SPLIT_STEP

The first times the most promising candidates of random problems. The second needs no GPU, and
prints the values to put into `gemm/heuristics/cost.py`. The model only ranks, so what is fitted is
each time relative to the others of its problem.
"""

import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import typer
from scipy.optimize import least_squares

import cute_kernels as ck
from benchmarks.gemm import at_precision, fp32_row, gemm_row, random_shapes
from benchmarks.row import normal
from cute_kernels.gemm.heuristics import cost, search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.runtime import plans, timing
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.overrides import overridden
from cute_kernels.runtime.timing import Call, Inputs

KINDS = {"bf16": "", "tf32": "high", "fp32": "highest", "int4": ""}  # with PyTorch's precision
SEED = 1  # `gemm_random` has another, and so stays a test of the model
FOR_A_TILE, MOST = 2, 10  # candidates
HOPELESS = 2.0  # times the model's best

app = typer.Typer(help=__doc__, add_completion=False)


class Trial(NamedTuple):
    gpu: Gpu
    problem: GemmProblem  # as the kernel sees it
    way: cost.Ways
    microseconds: float = 0.0

    @property
    def clocks(self) -> float:
        return float(cost.clocks(self.gpu, self.problem, self.way))


def case_of(kind: str, sizes: tuple[int, int, int], layout: str) -> tuple[Call, Any]:
    """The call, and what makes its inputs."""
    if kind != "int4":
        row = fp32_row(sizes, layout, KINDS[kind]) if KINDS[kind] else gemm_row(sizes, layout)
        return at_precision(KINDS[kind] or "highest", ck.matmul), row.make_inputs

    def multiply(x: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
        weight = ck.Int4Weight(n, k, 128, device="meta")
        weight.words = words
        return ck.linear(x, weight)

    m, n, k = sizes
    return multiply, lambda: (normal(m, k), ck.pack_int4(normal(n, k)).words)


def trials_of(call: Call, inputs: Inputs) -> Iterator[tuple[Trial, Call]]:
    """The model's best few for each tile, and the call that takes each."""
    plans.PLANS.clear()
    with patch.object(search, "choose", wraps=search.choose) as choose:
        ck.precompile(partial(call, *inputs))
    (gpu, problem), counts, best = choose.call_args_list[0].args, dict[Any, int](), np.inf
    for candidate, (kernel, way) in zip(
        search.ranked(gpu, problem), search.ranked_ways(gpu, problem), strict=True
    ):
        trial = Trial(gpu, problem.transposed if kernel.swapped else problem, way)
        best = min(best, trial.clocks)
        if trial.clocks > HOPELESS * best or sum(counts.values()) == MOST:
            return
        if counts.get(kernel.tile, 0) < FOR_A_TILE:
            counts[kernel.tile] = counts.get(kernel.tile, 0) + 1
            yield trial, partial(overridden, lambda *_, own=candidate: own, call)


@app.command()
def measure(kind: str, path: Path, problems: int = 60) -> None:
    """KIND is bf16, tf32, fp32 or int4."""
    if kind not in KINDS:
        raise typer.BadParameter(f"kind is {kind!r}; choose from {', '.join(KINDS)}")
    found = []
    for sizes, layout in random_shapes(SEED, problems):
        call, make_inputs = case_of(kind, sizes, layout)
        sets = timing.input_sets(make_inputs)
        trials = list(trials_of(call, sets[0]))
        times = timing.gpu_times({str(i): x for i, (_, x) in enumerate(trials)}, sets)
        found.append([x._replace(microseconds=times[str(i)]) for i, (x, _) in enumerate(trials)])
        path.write_bytes(pickle.dumps(found))


def misfits(problems: Sequence[Sequence[Trial]]) -> np.ndarray:
    logs = [np.log([x.microseconds / x.clocks for x in trials]) for trials in problems]
    return np.concatenate([x - x.mean() for x in logs])


def regrets(problems: Sequence[Sequence[Trial]]) -> np.ndarray:
    """The time of the model's choice over the best that was measured."""
    chosen = [min(trials, key=lambda x: x.clocks).microseconds for trials in problems]
    return np.array(chosen) / [min(x.microseconds for x in trials) for trials in problems]


def fitted(problems: Sequence[Sequence[Trial]], names: Sequence[str]) -> dict[str, float]:
    def misfits_with(values: np.ndarray) -> np.ndarray:
        with patch.dict(vars(cost), zip(names, values, strict=True)):
            return misfits(problems)

    start = np.array([getattr(cost, name) for name in names], float)
    found = least_squares(
        misfits_with, start, bounds=(0, np.inf), x_scale="jac", loss="soft_l1", f_scale=0.05
    )
    return dict(zip(names, found.x.tolist(), strict=True))


@app.command()
def constants(path: Path, names: list[str]) -> None:
    """NAMES are numbers at the top of `cost.py`."""
    if unknown := [x for x in names if not isinstance(getattr(cost, x, None), int | float)]:
        raise typer.BadParameter(f"the cost model has no number called {', '.join(unknown)}")
    problems = pickle.loads(path.read_bytes())
    values = fitted(problems, names)
    for label, changes in ("now", {}), ("fitted", values):
        with patch.dict(vars(cost), changes):
            lost, error = regrets(problems) - 1, misfits(problems).std()
        print(
            f"{label}: error {error:.1%}; choices lose {lost.mean():.1%}, at most {lost.max():.1%}"
        )
    for name, value in values.items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    app()
