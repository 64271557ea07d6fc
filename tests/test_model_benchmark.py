"""`benchmarks.models` at toy size, on the CPU."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks import model_cases, models
from cute_kernels.attention import heads_first

TOY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
}
OTHER_TOYS = {
    "qwen3_moe": TOY | {"num_experts": 8, "moe_intermediate_size": 16},
    "qwen2_5_vl": {
        "text_config": TOY
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 32},
    },
    "whisper": {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.1},
}


def toy(case):
    sizes = OTHER_TOYS.get(case.config.model_type, TOY)
    return replace(case, config=type(case.config)(**sizes), batch=2, length=16, compiled=False)


CASES = [toy(case) for case in model_cases.CASES if not case.compiled]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Simulated GPU")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**29)
    monkeypatch.setattr(models, "kernel_times", lambda step: {"a_kernel": 1.0})
    monkeypatch.setattr(models, "ROUNDS", 1)
    monkeypatch.setattr(model_cases, "PATCHES", 4)


@pytest.mark.parametrize(
    "case",
    [CASES[-1], *(pytest.param(case, marks=pytest.mark.full) for case in CASES[:-1])],
    ids=lambda case: case.name,
)
def test_a_case_is_reported(no_gpu, tmp_path, capsys, case):
    models.run([case], "cpu", tmp_path / "run.json")
    (row,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert row["name"] == case.name
    assert all(figures["milliseconds"] > 0 for figures in row["figures"].values())
    assert "| 0.5 | 0.5 |" in capsys.readouterr().out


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
