"""Wall time without a CUDA graph. A run of calls ends when the GPU has finished them."""

import time
from collections.abc import Mapping, Sequence
from statistics import mean, median

import torch

from benchmarks.row import Arguments
from cute_kernels.runtime import timing
from cute_kernels.runtime.timing import Call

RUN_US = 25_000
MIN_CALLS = 3  # So that the host can run ahead of the GPU, as in a training loop.


def wall_times(contenders: Mapping[str, Call], inputs: Arguments) -> dict[str, float]:
    """Each contender's median time for `call(*inputs)` in a run of about RUN_US, in µs."""
    probe = mean(_time_per_call(call, [inputs] * MIN_CALLS) for call in contenders.values())
    run = [inputs] * max(MIN_CALLS, round(RUN_US / probe))
    return run_times(contenders, [run] * timing.ROUNDS)


def run_times(
    contenders: Mapping[str, Call], runs: Sequence[Sequence[Arguments]]
) -> dict[str, float]:
    """Each contender's median time per call. `runs` has the inputs of each round's calls."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in timing.turns(list(contenders)):
        samples[name].append(_time_per_call(contenders[name], runs[len(samples[name])]))
    return {name: median(times) for name, times in samples.items()}


def _time_per_call(call: Call, run: Sequence[Arguments]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for inputs in run:
        call(*inputs)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / len(run)
