"""The training example learns, follows SDPA, and would notice if it did not."""

import math

import pytest

from examples import train_transformer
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
