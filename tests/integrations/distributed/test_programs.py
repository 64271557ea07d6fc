"""The example under `torchrun`, and the ring's benchmark."""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from benchmarks import ring
from benchmarks.ring import LocalLink
from tests.integrations.distributed.world import TIMEOUT

TINY = ring.Problem(length=64, ranks=4, heads=2, kv_heads=1)


@pytest.mark.full
def test_example_trains_like_one_process():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        [*command, "-m", "examples.train_distributed"],
        cwd=Path(__file__).parents[3],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            header, *lines = launcher.communicate(timeout=TIMEOUT)[0].splitlines()
        finally:
            launcher.terminate()  # unlike a kill, this lets it end its workers
    assert launcher.returncode == 0 and "2 x 2 ranks on cpu" in header
    shared, alone = zip(*(map(float, line.split()[1:]) for line in lines), strict=True)
    assert shared == pytest.approx(alone, abs=2e-4) and shared[-1] < shared[0] - 0.3


@pytest.fixture
def ticks(monkeypatch):
    """Each of the benchmark's marks comes one millisecond after the last."""
    clock = count()

    def mark():
        now = next(clock)
        return SimpleNamespace(now=now, synchronize=tuple, elapsed_time=lambda end: end.now - now)

    monkeypatch.setattr(ring, "mark", mark)


def test_benchmark_reports_every_rank(launches, ticks, capsys):
    rows = ring.summarize(TINY, True, ring.measure(TINY, True, 1, "cpu"))
    assert [(row["share_ms"], row["rank_ms"]) for row in rows] == [(0.25, [1] * 4), (0.5, [2] * 4)]
    ring.print_report("a card", TINY, rows)
    assert "causal, forward and backward" in capsys.readouterr().out


def test_benchmark_notices_a_wrong_schedule(launches, ticks, monkeypatch):
    monkeypatch.setattr(LocalLink, "receive_sums", lambda link: link.sums[0])
    with pytest.raises(SystemExit, match=r"FAILED: rank 0's d[kv]"):
        ring.measure(TINY, True, 1, "cpu")


def test_the_model_hides_a_transfer_only_behind_longer_work():
    problem = ring.Problem(length=4000, ranks=4, heads=2, kv_heads=1)
    a_hop_a_millisecond = problem.kv_bytes / 1e6
    assert problem.kv_bytes == 512_000
    assert ring.modelled(problem, ring.Times(8, 20), a_hop_a_millisecond) == (8, 20 + 2)
    assert ring.modelled(problem, ring.Times(2, 4), a_hop_a_millisecond) == (0.5 + 3, 1 + 9 + 2)


@pytest.mark.gpu
def test_benchmark_runs(tmp_path):
    path = tmp_path / "ring.json"
    result = CliRunner().invoke(ring.app, ["--length", "16384", "--json", str(path)])
    assert result.exit_code == 0, (result.output, result.exception)
    rows = json.loads(path.read_text())["rows"]
    assert len(rows) == 4 and all(len(row["rank_ms"]) == 8 for row in rows)
    assert all(row["single_ms"] > 0 and min(row["rank_ms"]) > 0 for row in rows)
