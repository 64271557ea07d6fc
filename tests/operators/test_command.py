"""`cute-kernels compile`, and the cache that it leaves for a GPU host."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import cute_kernels as ck
from cute_kernels.cli import app
from cute_kernels.gemm.kernels.config import RowSumsKernel
from cute_kernels.operators import build
from cute_kernels.operators.api import operator_for
from cute_kernels.runtime.gpu import current_gpu, named_gpu
from tests.runtime.toy import ScaleKernel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(*arguments):
    command = ["compile", *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False, env={"COLUMNS": "300"})


def test_it_compiles_what_the_cache_lacks():
    config = ck.AttentionConfig(heads=1, dim=8, dropout_p=0.5)
    count = len(operator_for(config, named_gpu("sm_89")).kernels)
    arguments = "--target", "sm_89", "--attention", "heads=1 dim=8 dropout_p=0.5"
    assert f"{count} kernels: {count} compiled, 0 found" in run(*arguments).output
    assert f"{count} kernels: 0 compiled, {count} found" in run(*arguments).output


def test_flags_and_files_give_the_same_kernels(tmp_path, folder):
    attention = {"heads": 4, "dim": 64, "window": [7, None], "causal": "top_left", "backward": True}
    file = tmp_path / "configs.json"
    entries = [{"operator": "attention", **attention}, {"operator": "gemm", "dtype": "float16"}]
    file.write_text(json.dumps(entries))
    flags = "--attention", "heads=4 dim=64 window=[7,null] causal=top_left backward=true"
    configs = ck.AttentionConfig(**attention), ck.GemmConfig(dtype=torch.float16)
    expected = [
        f"{gpu.target} {kernel.name}"
        for gpu in map(named_gpu, ["sm_80", "sm_120"])
        for config in configs
        for kernel in operator_for(config, gpu).kernels
    ]
    for source in [file], [*flags, "--gemm", "dtype=float16"]:
        result = run(*source, "--target", "sm_80", "--target", "sm_120", "--dry-run")
        assert sorted(result.stdout.splitlines()[:-1]) == sorted(expected)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "sm_90"], "there is no config"),
        (["--gemm", ""], "a target must be given"),
        (["--gemm", "", "--target", "sm_70"], "target is 'sm_70'"),
        (["--gemm", "m=8"], "'m'"),
        (["--gemm", "batched"], "name=value"),
        (["--gemm", "alpha=1 alpha=2"], "each field once"),
        (["--attention", "heads=4"], "'dim'"),
        (["--attention", "heads=4 dim=64 dtype=int8"], "dtype is 'int8'"),
    ],
)
def test_a_bad_flag_is_named(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run(*arguments)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.parametrize(
    ("text", "message"),
    [("[{", "Expecting"), ("{}", "a list of objects"), ('[{"dim": 8}]', '"operator" is None')],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    result = run(tmp_path / "bad.json", "--target", "sm_90")
    assert result.exit_code == 2 and "bad.json" in result.output and message in result.output


def test_a_cache_that_cannot_be_written_fails_it(folder):
    folder.write_text("a file is in the way")
    result = run("--gemm", "", "--target", "sm_90")
    assert result.exit_code == 1 and f"Cannot write to {folder}" in result.output


@pytest.mark.full
def test_other_processes_fill_the_cache(caplog):
    caplog.set_level(logging.INFO, "cute_kernels")
    jobs = [(RowSumsKernel(), target) for target in ("sm_80", "sm_86", "sm_89")]
    jobs.append((ScaleKernel(), "sm_80"))
    assert build.missing(jobs) == jobs
    build.fill(jobs, processes=2)
    assert build.missing(jobs) == []
    assert [record.process == os.getpid() for record in caplog.records] == [True, *[False] * 3]


CALLS = """
import logging, torch, cute_kernels as ck
logging.basicConfig()
logging.getLogger("cute_kernels").setLevel(logging.INFO)
op = ck.compile(ck.AttentionConfig(heads=4, dim=128, causal=True, backward=True))
for q_len, k_len in (1, 4000), (60, 60), (2500, 2500):
    inputs = [torch.randn(1, n, 4, 128, device="cuda").bfloat16() for n in (q_len, k_len, k_len)]
    leaves = [x.requires_grad_() for x in inputs]
    exact = ck.reference.flash_attention(*[x.double() for x in leaves], causal=True)
    out, dout = op(*leaves), torch.randn_like(leaves[0])
    ours, theirs = ((x, *torch.autograd.grad(x, leaves, dout.to(x.dtype))) for x in (out, exact))
    for found, expected in zip(ours, theirs):
        assert (found - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(ck.flash_attention(*leaves, causal=True), out)
print("right", flush=True)
ck.prepare_mask(torch.ones(8, 8, dtype=torch.bool, device="cuda"))  # which no config listed
"""


def python(*arguments, **variables):
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, cwd=root, env=os.environ | variables, **output)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.gpu
@pytest.mark.slow
def test_a_cache_filled_without_a_gpu_spares_the_host_every_compile():
    config = "heads=4 dim=128 causal=true backward=true"
    options = "--target", current_gpu(0).target, "--attention", config, "--jobs", "1"
    python("-m", "cute_kernels", "compile", *options, CUDA_VISIBLE_DEVICES="")
    calls, unlisted = python("-c", CALLS).split("right\n")
    assert ":compiled " not in calls
    assert unlisted.count(":compiled ") == 1
