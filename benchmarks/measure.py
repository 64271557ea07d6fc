"""Check and time one row's contenders."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

import torch

from benchmarks.holder import HoldError, holding
from benchmarks.row import Arguments, Row
from cute_kernels.runtime import timing
from cute_kernels.runtime.timing import Call, Recording

log = logging.getLogger(__name__)

HOST_CALLS = 300  # Few enough to fit the driver's launch queue, so the host never waits.
BEST = "best"  # Stands for each row's fastest peer.


class WrongResultError(Exception):
    pass


@dataclass
class Result:
    """Every contender, of `ours` or of `peers`, ends up in `microseconds` or in `failures`."""

    group: str
    name: str
    flops: float | None
    ours: list[str]
    peers: list[str]
    microseconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    bytes: float | None = None
    bits: int = 16
    peak_bytes: dict[str, int] = field(default_factory=dict)

    def ratio(self, peer: str = BEST, ours: str = "ours") -> float | None:
        """The peer's time over ours, if both were timed."""
        times = self.microseconds
        rivals = [times[name] for name in (self.peers if peer == BEST else [peer]) if name in times]
        return min(rivals) / times[ours] if rivals and ours in times else None


def measure(group: str, row: Row) -> Result:
    result = Result(
        group, row.name, row.flops, [*row.ours], [*row.peers], bytes=row.bytes, bits=row.bits
    )
    try:
        result.microseconds = _check_and_time(row, result)
    except Exception as error:  # The row itself failed, and the later ones may still run.
        for name in row.ours | row.peers:
            result.failures.setdefault(name, _failure(row, name, error))
    return result


def _check_and_time(row: Row, result: Result) -> dict[str, float]:
    torch.manual_seed(0)
    sets = [row.make_inputs()] if row.eager else timing.input_sets(row.make_inputs)
    sets += [row.make_inputs() for _ in range(len(sets), row.least_sets)]
    expected = row.expected(*sets[0])
    right, recordings = {}, {}
    for name, call in (row.ours | row.peers).items():
        try:
            check(row, call, sets[0], expected)
            if row.shows_memory:
                result.peak_bytes[name] = peak_bytes(call, sets[0])
            if not row.eager:
                recordings[name] = timing.record(call, sets)
            right[name] = call
        except Exception as error:
            result.failures[name] = _failure(row, name, error)
    if not right:
        return {}
    if row.eager:
        return row.eager(right, sets[0])
    if row.held_sms:
        return crowded_times(recordings, row.held_sms)
    return timing.replay_times(recordings)


def peak_bytes(call: Call, inputs: Arguments) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(*inputs)
    return torch.cuda.max_memory_allocated() - before


def _failure(row: Row, name: str, error: Exception) -> str:
    """The reason for the report. A failure of ours is also logged."""
    first_line = str(error).strip().partition("\n")[0]
    if name in row.ours:
        trace = not isinstance(error, WrongResultError | HoldError)
        log.error("FAILED: %s, %s: %s", name, row.name, first_line, exc_info=trace)
    return f"{type(error).__name__}: {first_line}"


def check(row: Row, call: Call, inputs: Arguments, expected: torch.Tensor) -> None:
    """Judge each row of the output by its own scale, so that large rows hide no small one."""
    output = call(*inputs)
    scales = expected.abs().amax(-1).clamp(min=1e-30)  # Padding's gradients are 0.
    errors = (row.sample(output) - expected).abs().amax(-1) / scales
    error = errors.max().item()
    # The next contender is handed this memory, and must not find the answer in it.
    for tensor in output if isinstance(output, tuple) else (output,):
        tensor.fill_(torch.nan)
    if not error <= row.tolerance:  # NaN fails too.
        raise WrongResultError(f"relative error {error:.3g} against fp32, over {row.tolerance}")


def crowded_times(recordings: Mapping[str, Recording], sms: int) -> dict[str, float]:
    """As `timing.replay_times`, while another stream holds `sms` SMs."""
    for recording in recordings.values():
        recording.graph.replay()  # The first replay uploads the graph.
    with holding(sms):
        return timing.replay_times(recordings)


def host_times(contenders: Mapping[str, Call], inputs: Arguments) -> dict[str, float]:
    """Each contender's median host time to launch one eager call, in microseconds."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in timing.turns(list(contenders)):
        call = contenders[name]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call(*inputs)
        samples[name].append(1e6 * (time.perf_counter() - start) / HOST_CALLS)
    return {name: median(times) for name, times in samples.items()}
