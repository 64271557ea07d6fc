import time
from itertools import groupby

import pytest
import torch

from benchmarks.measure import host_times
from cute_kernels.runtime import timing
from tests.support.simulated_gpu import SimulatedGpu

ONE_SET = [(torch.zeros(1),)]


@pytest.mark.parametrize(("l2_bytes", "count"), [(10, 1), (400, 3), (1000, 6)])
def test_input_sets_overflow_l2(monkeypatch, l2_bytes, count):
    SimulatedGpu(monkeypatch, l2_bytes)
    sets = timing.input_sets(lambda: (torch.zeros(60), torch.zeros(40)))
    assert len({inputs[0].data_ptr() for inputs in sets}) == count


def test_input_sets_keep_values_strides_and_alignment(monkeypatch):
    SimulatedGpu(monkeypatch, l2_bytes=1000)
    first, *rest = timing.input_sets(lambda: (torch.randn(9, 7).T[1:], torch.arange(3).short()))
    assert rest
    for inputs in rest:
        torch.testing.assert_close(inputs, first, rtol=0, atol=0, check_stride=True)
        assert [t.data_ptr() % 64 for t in inputs] == [t.data_ptr() % 64 for t in first]


@pytest.mark.parametrize(("microseconds", "passes"), [(20, 200), (2000, 2), (30_000, 1)])
def test_a_replay_lasts_12_ms_and_rotates_inputs(monkeypatch, microseconds, passes):
    gpu = SimulatedGpu(monkeypatch)
    recording = timing.record(lambda x: gpu.launch(microseconds, x), [("a",), ("b",), ("c",)])
    gpu.launched.clear()
    assert timing.replay_times({"call": recording}) == pytest.approx({"call": microseconds})
    assert gpu.launched == ["a", "b", "c"] * passes * timing.ROUNDS


@pytest.mark.parametrize("count", [1, 7, 300, 400, 2000])
def test_tiny_calls_repeat_a_short_graph_that_holds_every_set(monkeypatch, count):
    gpu = SimulatedGpu(monkeypatch)
    recording = timing.record(lambda x: gpu.launch(2, x), [(i,) for i in range(count)])
    assert recording.calls <= max(count, 1.5 * timing.GRAPH_CALLS)
    gpu.launched.clear()
    assert timing.replay_times({"call": recording}) == pytest.approx({"call": 2})
    assert gpu.launched == list(range(count)) * (len(gpu.launched) // count)
    assert 2 * len(gpu.launched) / timing.ROUNDS == pytest.approx(timing.REPLAY_US, rel=0.25)


@pytest.mark.parametrize(("reserved", "expected"), [(2**20, False), (2**29, True)])
def test_cached_memory_is_freed_only_once_it_piles_up(monkeypatch, reserved, expected):
    SimulatedGpu(monkeypatch)
    freed = []
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: reserved)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    timing.record(lambda x: None, ONE_SET)
    assert any(freed) == expected


def test_contenders_take_turns_in_rotating_order(monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    costs = {"a": 100, "b": 300, "c": 20_000}
    recordings = {n: timing.record(lambda x, n=n: gpu.launch(costs[n], n), ONE_SET) for n in costs}
    gpu.launched.clear()
    assert timing.replay_times(recordings) == pytest.approx(costs)
    assert "".join(name for name, _ in groupby(gpu.launched)) == "abcbcacababcbcacababc"


def test_one_slow_round_does_not_move_the_result(monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    recording = timing.record(lambda x: None, ONE_SET)
    costs = iter([900, 10, 10, 11, 12, 13, 13])
    recording.graph.replay = lambda: gpu.launch(next(costs))
    assert timing.replay_times({"a": recording}) == pytest.approx({"a": 12})


def test_a_change_of_clock_within_a_round_favours_nobody(monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    recordings = {name: timing.record(lambda x: None, ONE_SET) for name in "ab"}
    costs = iter([10] * 7 + [12] * 7)
    for recording in recordings.values():
        recording.graph.replay = lambda: gpu.launch(next(costs))
    times = timing.replay_times(recordings)
    assert times["a"] == pytest.approx(times["b"])


def test_host_time_is_per_call(monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    monkeypatch.setattr(time, "perf_counter", lambda: gpu.now / 1e6)
    contenders = {"a": lambda x: gpu.launch(4), "b": lambda x: gpu.launch(11)}
    assert host_times(contenders, ONE_SET[0]) == pytest.approx({"a": 4, "b": 11})


@pytest.mark.gpu
def test_real_graphs_tell_one_call_from_eight():
    sets = timing.input_sets(lambda: (torch.randn(2**24, device="cuda"),))
    contenders = {"one": torch.neg, "eight": lambda x: [x.neg() for _ in range(8)]}
    times = timing.gpu_times(contenders, sets)
    assert times["eight"] > times["one"] > 1
