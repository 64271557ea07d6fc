"""Whole transformers models, accelerated and as they come: `python -m benchmarks.models`."""

import copy
import gc
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.model_cases import CASES, Case
from cute_kernels.integrations.transformers import accelerate

OURS, PEER = "ours", "stock"
ROUNDS = 8

Step = Callable[[], Tensor]  # returns what the contenders must agree on


@dataclass
class Figures:
    milliseconds: float
    peak_bytes: int
    kernel_microseconds: dict[str, float]


@dataclass
class Result:
    name: str
    difference: float  # the norm of the two results' difference, over that of the stock model's
    figures: dict[str, Figures]


def steps_of(case: Case, device: str) -> dict[str, Step]:
    """Of two models with the same tensors, so that either's peak memory is its own."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = case.model(), case.inputs()
    models = {PEER: model}
    models[OURS] = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
    accelerate(models[OURS], precision=case.precision)
    step = case.make_step(model, inputs)
    for x in models.values():
        x.train(model.training)
    return {
        name: partial(step, torch.compile(x) if case.compiled else x) for name, x in models.items()
    }


def measure(case: Case, steps: dict[str, Step]) -> Result:
    difference = _difference(steps[OURS](), steps[PEER]())
    times: dict[str, list[float]] = {OURS: [], PEER: []}
    for i in range(ROUNDS):
        for name in (OURS, PEER) if i % 2 else (PEER, OURS):
            times[name].append(_milliseconds(steps[name]))
    figures = {
        name: Figures(statistics.median(each), _peak_bytes(steps[name]), kernel_times(steps[name]))
        for name, each in times.items()
    }
    return Result(case.name, difference, figures)


def _difference(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def _milliseconds(step: Step) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def _peak_bytes(step: Step) -> int:
    gc.collect()  # the case before
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def kernel_times(step: Step) -> dict[str, float]:
    """Microseconds on the GPU, by the name of the kernel."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events():
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            times[event.name] += event.time_range.elapsed_us()
    return times


HEADER = (
    "| case | ours, ms | stock, ms | speed-up | ours, GiB | stock, GiB | difference |\n|---|"
    + "--:|" * 6
)


def table_row(result: Result) -> str:
    both = ours, peer = result.figures[OURS], result.figures[PEER]
    cells = [
        result.name,
        *(f"{each.milliseconds:.1f}" for each in both),
        f"{peer.milliseconds / ours.milliseconds:.2f}",
        *(f"{each.peak_bytes / 2**30:.1f}" for each in both),
        f"{result.difference:.1%}",
    ]
    return f"| {' | '.join(cells)} |"


def run(cases: list[Case], device: str, path: Path | None) -> None:
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in machine.items()), HEADER, sep="\n\n")
    results = []
    for case in cases:
        results.append(measure(case, steps_of(case, device)))
        print(table_row(results[-1]), flush=True)
        if path:
            path.write_text(json.dumps({**machine, "rows": list(map(asdict, results))}, indent=1))
    pairs = zip(cases, results, strict=True)
    if wrong := [case.name for case, result in pairs if not result.difference <= case.tolerance]:
        raise SystemExit(f"FAILED: the results differ too much in {'; '.join(wrong)}")


def main(
    path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Save the results here.")
    ] = None,
    match: Annotated[str, typer.Option(help="Only the cases whose name has this.")] = "",
) -> None:
    """Step time and peak memory. The JSON file also has each kernel's time."""
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA GPU, and PyTorch sees none.")
    run([case for case in CASES if match in case.name], "cuda", path)


if __name__ == "__main__":
    typer.run(main)
