"""Time several implementations of one operation against each other.

    times = gpu_times({"ours": ck.matmul, "cublas": torch.matmul}, input_sets(make_inputs))

A card's clock follows its power draw, so one kernel's time moves by tens of percent between runs.
Contenders therefore take turns, and only times from the same call can be compared.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import truediv
from statistics import geometric_mean, median
from typing import Any

import torch

Inputs = tuple[torch.Tensor, ...]
Call = Callable[..., Any]

ROUNDS = 7
REPLAY_US = 12_000
GRAPH_CALLS = 512  # Enough to dwarf the gap between two graphs, and quick to capture.


@dataclass(frozen=True)
class Recording:
    """A CUDA graph of `calls` calls, which one replay launches `repeats` times."""

    graph: torch.cuda.CUDAGraph
    calls: int
    repeats: int = 1
    # A library may keep a workspace in the memory of the first graph that captured it.
    earlier: "Recording | None" = None


def input_sets(make_inputs: Callable[[], Inputs]) -> list[Inputs]:
    """Enough sets of inputs to fill the L2 cache twice, so that no call finds its own there."""
    first = make_inputs()
    l2_bytes = torch.cuda.get_device_properties(first[0].device).L2_cache_size
    more = 2 * l2_bytes // sum(tensor.nbytes for tensor in first)
    return [first, *zip(*(_copies(tensor, more) for tensor in first), strict=True)]


def gpu_times(contenders: Mapping[str, Call], sets: Sequence[Inputs]) -> dict[str, float]:
    """Each contender's median GPU time for `call(*inputs)`, in microseconds."""
    return replay_times({name: record(call, sets) for name, call in contenders.items()})


def record(call: Call, sets: Sequence[Inputs]) -> Recording:
    """About REPLAY_US of calls that rotate through `sets`."""
    call(*sets[0])  # Compiling and loading a kernel cannot be captured.
    probe = _capture(call, sets)
    probe.graph.replay()  # The first replay also uploads the graph.
    start, end = _replay(probe)
    end.synchronize()
    passes = max(1, round(REPLAY_US / (1000 * start.elapsed_time(end))))
    repeats = min(passes, -(-passes * len(sets) // GRAPH_CALLS))
    captured = round(passes / repeats)
    if captured == 1:
        return replace(probe, repeats=repeats)
    return replace(_capture(call, list(sets) * captured), repeats=repeats, earlier=probe)


def replay_times(recordings: Mapping[str, Recording]) -> dict[str, float]:
    """Each recording's median GPU time per call, in microseconds."""
    # All replays are queued before any is waited for, so the GPU never idles between them.
    replays = [(name, *_replay(recordings[name])) for name in turns(list(recordings))]
    samples: dict[str, list[float]] = {name: [] for name in recordings}
    for name, start, end in replays:
        end.synchronize()  # Not the device: another stream may be busy until this returns.
        calls = recordings[name].calls * recordings[name].repeats
        samples[name].append(1000 * start.elapsed_time(end) / calls)
    # The clock may change between two rounds, so each time counts against the others of its own.
    paces = [geometric_mean(times) for times in zip(*samples.values(), strict=True)]
    return {x: median(map(truediv, times, paces)) * median(paces) for x, times in samples.items()}


def turns(names: list[str]) -> Iterator[str]:
    """ROUNDS rounds of all names, each round starting one name later than the last."""
    for first in range(ROUNDS):
        for turn in range(len(names)):
            yield names[(first + turn) % len(names)]


def _copies(tensor: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """Copies with the same strides and alignment, made in one launch: there may be thousands."""
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    pitch = size + -size % (512 // tensor.itemsize)  # The allocator aligns to 512 bytes.
    memory = tensor.new_empty(count, pitch)
    memory[:, :size] = tensor.as_strided((size,), (1,), 0)
    shape, strides = (count, *tensor.shape), (pitch, *tensor.stride())
    return memory.as_strided(shape, strides, tensor.storage_offset()).unbind()


def _capture(call: Call, sets: Sequence[Inputs]) -> Recording:
    # `torch.cuda.graph` empties the allocator's cache every time, which outlasts a short timing.
    # Nothing else frees the memory of dead graphs during a capture, so do it once that piles up.
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties(None).total_memory / 4:
        torch.cuda.empty_cache()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        graph.capture_begin()
        try:
            for inputs in sets:
                call(*inputs)
        finally:
            graph.capture_end()
    return Recording(graph, len(sets))


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, because libraries keep a workspace for each stream they meet."""
    return torch.cuda.Stream(device)


def _replay(recording: Recording) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(recording.repeats):
        recording.graph.replay()
    end.record()
    return start, end
