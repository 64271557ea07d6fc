"""Generation in vLLM's own engine, against transformers in fp32 on the same weights."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import mean

import pytest

from tests.integrations.vllm.cases import RECORDED, SCENARIOS, STEPS

pytestmark = [pytest.mark.full, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

ROOT = Path(__file__).parents[3]
# By an 8-bit cache's type, the distance from 1 to its next number.
SPACING = {"fp8": 2**-3, "fp8_ds_mla": 2**-3, "fp8_e5m2": 2**-2}
QUANTIZED = [name for name, options in SCENARIOS.items() if "kv_cache_dtype" in options]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    path = tmp_path_factory.mktemp("vllm") / "reports.json"
    command = sys.executable, "-m", "tests.integrations.vllm.scenarios", path
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(path.read_text())


@pytest.fixture
def report(reports, name):
    assert "failure" not in reports[name], reports[name]["failure"]
    return reports[name]


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in QUANTIZED])
def test_the_tokens_are_those_of_transformers(report, name):
    assert report["tokens"] == report["expected"]
    assert max(report["errors"]) <= 2 * report["baseline"]


@pytest.mark.parametrize("name", QUANTIZED)
def test_an_8_bit_cache_stays_within_its_rounding(report, name):
    assert report["baseline"] < mean(report["errors"]) <= SPACING[SCENARIOS[name]["kv_cache_dtype"]]


@pytest.mark.parametrize("name", ["pretrained", "alibi", "latent"])
def test_a_request_found_its_prefix_cached(report, name):
    assert report["cached"] == 16


def test_drafts_were_verified(reports):
    def tokens(name):
        return sum(step["offsets"][-1] for step in reports[name]["layers"][0]["steps"])

    assert tokens("drafts") > tokens("window")


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_warm_up_builds_all_that_the_batches_launch(report, name):
    assert report["launched"] and set(report["launched"]) <= set(report["built"])


@pytest.mark.parametrize("name", ["window", "invariant"])
def test_the_layers_follow_vllms_switch_for_batch_invariance(report, name):
    assert {layer["invariant"] for layer in report["layers"]} == {name == "invariant"}


@pytest.mark.parametrize("name", RECORDED)
def test_vllm_still_makes_the_recorded_batches(report, name):
    assert report["layers"] == json.loads(STEPS.read_text())[name]
