"""`benchmarks.models` at toy size, on the CPU."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks import models
from cute_kernels.attention import heads_first

TOY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
}
CASES = [
    replace(case, config=type(case.config)(**TOY), batch=3, length=16) for case in models.CASES
]
KERNELS = {"attention_forward_sm90_bf16": 1.0, "cudnn_generated_sdpa_fprop": 2.0, "nvjet_tst": 9.0}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Simulated GPU")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**29)
    monkeypatch.setattr(models, "kernel_times", lambda step: KERNELS)
    monkeypatch.setattr(models, "ROUNDS", 2)


def test_every_case_is_reported(no_gpu, tmp_path, capsys):
    models.run(CASES, "cpu", tmp_path / "run.json")
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert [row["name"] for row in rows] == [case.name for case in CASES]
    assert all(figures["milliseconds"] > 0 for row in rows for figures in row["figures"].values())
    assert capsys.readouterr().out.count("| 0.50 | 0.50 | 25.0% | 25.0% |") == len(CASES)


@pytest.mark.full
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_wrong_result_fails_the_run(no_gpu, monkeypatch, case):
    right = heads_first.flash_attention
    monkeypatch.setattr(heads_first, "flash_attention", lambda q, k, v, **options: right(q, k, -v))
    with pytest.raises(SystemExit, match="results differ"):
        models.run([case], "cpu", None)


@pytest.mark.gpu
def test_kernels_are_timed_by_name():
    x = torch.ones(2**20, device="cuda")
    times = models.kernel_times(x.neg_)
    assert any("neg" in name and microseconds > 0 for name, microseconds in times.items())
