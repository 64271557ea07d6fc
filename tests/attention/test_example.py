"""The training and serving examples follow SDPA, and would notice if they did not."""

import math
import re

import pytest

import cute_kernels as ck
from examples import serve, train_transformer
from tests.support.harness import on


@on("native", "sm_86")
def test_training_follows_sdpa(device, capsys):
    train_transformer.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows[-1][0] == "200"
    assert float(rows[-1][1]) < float(rows[0][1]) / 2


@pytest.mark.parametrize("last", [1.1, math.nan])
def test_losses_that_part_fail(monkeypatch, last):
    curves = iter([[2.0, last], [2.0, 1.0]])
    monkeypatch.setattr(train_transformer, "train", lambda attention, device: next(curves))
    with pytest.raises(SystemExit, match="part by more"):
        train_transformer.main()


@on("cpu", "mock", "native")
def test_serving_mixes_decodes_with_chunks(device, capsys):
    serve.main(device)
    _, *lines, verdict = capsys.readouterr().out.splitlines()
    steps = [[tuple(map(int, x)) for x in re.findall(r"(\d+)\+(\d+)", line)] for line in lines]
    assert "agree" in verdict
    assert max(sum(new for _, new in step) for step in steps) == serve.BUDGET
    assert any(step[0][1] == 1 and min(step[-1]) > 1 for step in steps)
    assert sum(prompt + wanted - 1 for _, prompt, wanted in serve.LOAD) == sum(
        new for step in steps for _, new in step
    )
    assert sum(prompt for _, prompt, _ in serve.LOAD) > serve.PAGES * serve.PAGE_SIZE


@pytest.mark.parametrize("fault", ["rotary_interleaved", "page_table"])
@pytest.mark.full_except(fault="page_table")
def test_serving_notices_a_wrong_call(monkeypatch, fault):
    right = ck.flash_attention_kvcache

    def wrong(*arguments, **options):
        value = options[fault] // 2 if fault in options else True
        return right(*arguments, **options | {fault: value})

    monkeypatch.setattr(ck, "flash_attention_kvcache", wrong)
    with pytest.raises(SystemExit, match="differ"):
        serve.main("cpu")
