"""Time several implementations of one operation against each other.

    times = gpu_times({"ours": ck.matmul, "cublas": torch.matmul}, input_sets(make_inputs))

A card's clock follows its power draw, so one kernel's time moves by tens of percent between runs.
Contenders therefore take turns, and only times from the same call can be compared.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

Inputs = tuple[torch.Tensor, ...]
Call = Callable[..., Any]

ROUNDS = 7
REPLAY_US = 12_000
HOST_CALLS = 300  # Few enough to fit the driver's launch queue, so the host never waits.


@dataclass(frozen=True)
class Recording:
    """A CUDA graph of `calls` calls."""

    graph: torch.cuda.CUDAGraph
    calls: int
    # A library may keep a workspace in the memory of the first graph that captured it.
    earlier: "Recording | None" = None


def input_sets(make_inputs: Callable[[], Inputs]) -> list[Inputs]:
    """Enough sets of inputs to fill the L2 cache twice, so that no call finds its own there."""
    first = make_inputs()
    l2_bytes = torch.cuda.get_device_properties(first[0].device).L2_cache_size
    more = 2 * l2_bytes // sum(tensor.nbytes for tensor in first)
    return [first, *(make_inputs() for _ in range(more))]


def gpu_times(contenders: Mapping[str, Call], sets: Sequence[Inputs]) -> dict[str, float]:
    """Each contender's median GPU time for `call(*inputs)`, in microseconds."""
    return replay_times({name: record(call, sets) for name, call in contenders.items()})


def record(call: Call, sets: Sequence[Inputs]) -> Recording:
    """Capture about REPLAY_US of calls that rotate through `sets`."""
    call(*sets[0])  # Compiling and loading a kernel cannot be captured.
    probe = _capture(call, sets)
    probe.graph.replay()  # The first replay also uploads the graph.
    start, end = _replay(probe)
    end.synchronize()
    passes = round(REPLAY_US / (1000 * start.elapsed_time(end)))
    return probe if passes <= 1 else _capture(call, list(sets) * passes, earlier=probe)


def replay_times(recordings: Mapping[str, Recording]) -> dict[str, float]:
    """Each recording's median GPU time per call, in microseconds."""
    # All replays are queued before any is waited for, so the GPU never idles between them.
    replays = [(name, *_replay(recordings[name])) for name in _turns(list(recordings))]
    torch.cuda.synchronize()
    samples: dict[str, list[float]] = {name: [] for name in recordings}
    for name, start, end in replays:
        samples[name].append(1000 * start.elapsed_time(end) / recordings[name].calls)
    return {name: median(times) for name, times in samples.items()}


def host_times(contenders: Mapping[str, Call], inputs: Inputs) -> dict[str, float]:
    """Each contender's median host time to launch one eager call, in microseconds."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in _turns(list(contenders)):
        call = contenders[name]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call(*inputs)
        samples[name].append(1e6 * (time.perf_counter() - start) / HOST_CALLS)
    return {name: median(times) for name, times in samples.items()}


def _turns(names: list[str]) -> Iterator[str]:
    """ROUNDS rounds of all names, each round starting one name later than the last."""
    for first in range(ROUNDS):
        for turn in range(len(names)):
            yield names[(first + turn) % len(names)]


def _capture(call: Call, sets: Sequence[Inputs], earlier: Recording | None = None) -> Recording:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for inputs in sets:
            call(*inputs)
    return Recording(graph, len(sets), earlier)


def _replay(recording: Recording) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    recording.graph.replay()
    end.record()
    return start, end
