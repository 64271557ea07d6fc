import logging
import os
import pickle
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cutlass
import pytest
import torch
import tvm_ffi

import cute_kernels as ck
from cute_kernels.attention.kernels.config import TransposeKernel
from cute_kernels.gemm.kernels.config import RowSumsKernel
from cute_kernels.runtime import builder, compiler
from cute_kernels.runtime.compiler import build, load
from cute_kernels.runtime.gpu import current_gpu
from tests.runtime import toy
from tests.runtime.toy import ScaleKernel


def forget():
    """Leave the compiler as a new process finds it."""
    builder._source_digest.cache_clear()
    compiler._launchers.clear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


@pytest.fixture
def compiles(caplog):
    """Gives the compiles logged so far."""
    caplog.set_level(logging.INFO, "cute_kernels")
    return lambda: [message for message in caplog.messages if message.startswith("compiled")]


def test_a_compile_is_logged_once_and_leaves_no_files(compiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load(ScaleKernel(), "sm_80") is load(ScaleKernel(), "sm_80")
    assert ".target sm_80" in build(ScaleKernel(), "sm_80").ptx
    (message,) = compiles()
    assert re.fullmatch(r"compiled scale for sm_80 in \d+\.\d s", message)
    assert os.listdir() == ["cache"]


def test_the_loaded_launcher_is_callable():
    with pytest.raises(ValueError, match="expected device_type=cuda"):
        load(ScaleKernel(), "sm_90a")(torch.zeros(4), torch.zeros(4))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_120"])
def test_resources_show_local_memory(target):
    plain = build(ScaleKernel(), target).resources
    assert 4 <= plain.registers <= 32
    assert plain.spill_bytes == 0
    assert build(ScaleKernel(table_size=64), target).resources.spill_bytes >= 64 * 4


def test_threads_share_each_compile(compiles):
    configs = [ScaleKernel(factor=3), ScaleKernel(factor=5)] * 4
    with ThreadPoolExecutor(8) as pool:
        launchers = list(pool.map(load, configs, ["sm_80"] * 8))
    assert len(compiles()) == len(set(map(id, launchers))) == 2


def test_a_truncated_entry_is_compiled_again(folder, compiles):
    first = build(ScaleKernel(), "sm_80")
    (entry,) = [path for path in folder.iterdir() if path.suffix != ".lock"]
    entry.write_bytes(entry.read_bytes()[:1000])
    assert build(ScaleKernel(), "sm_80").cubin == first.cubin
    assert len(compiles()) == 2


def test_a_kernel_loads_without_a_usable_cache(folder, compiles):
    folder.write_text("a file is in the way")
    assert load(ScaleKernel(), "sm_80") is load(ScaleKernel(), "sm_80")
    assert len(compiles()) == 1


LOAD_IN_NEW_PROCESS = """
import logging
from cute_kernels.runtime.compiler import load
from tests.runtime.toy import ScaleKernel
logging.basicConfig(level=logging.INFO)
load(ScaleKernel(), "sm_80")
"""


def count_compiles_in(processes):
    command = [sys.executable, "-c", LOAD_IN_NEW_PROCESS]
    root = Path(__file__).parents[2]

    def run(_):
        result = subprocess.run(command, cwd=root, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr.count("compiled scale")

    with ThreadPoolExecutor(processes) as pool:
        return sum(pool.map(run, range(processes)))


@pytest.mark.full
def test_cold_processes_compile_once_and_a_warm_one_never():
    assert count_compiles_in(processes=2) == 1
    assert count_compiles_in(processes=1) == 0


def key():
    forget()
    return builder.cache_key(ScaleKernel(), "sm_80")


def test_the_key_holds_config_and_target():
    assert key() == key()
    assert key() != builder.cache_key(ScaleKernel(factor=3), "sm_80")
    assert key() != builder.cache_key(ScaleKernel(), "sm_86")


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (cutlass, "__version__", "0.0"),
        (tvm_ffi, "__version__", "0.0"),
        (builder.platform, "machine", lambda: "riscv64"),
        (toy, "__file__", __file__),
    ],
    ids=["dsl", "tvm-ffi", "machine", "program source"],
)
def test_the_key_holds_the_toolchain_and_program(monkeypatch, owner, name, value):
    before = key()
    monkeypatch.setattr(owner, name, value)
    assert key() != before


def test_the_key_holds_the_dsl_settings(monkeypatch):
    monkeypatch.delenv("CUTE_DSL_LINEINFO", raising=False)
    before = key()
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "1")
    assert key() != before


@pytest.mark.parametrize(
    "name", ["CUTE_DSL_CACHE_DIR", "CUTE_DSL_LIBS", "CUTE_DSL_LOG_LEVEL", "CUTE_KERNELS_ARCH"]
)
def test_the_key_holds_no_path_and_nothing_that_the_config_says(monkeypatch, name):
    before = key()
    monkeypatch.setenv(name, "sm_86")
    assert key() == before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 instructions")
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs binutils")
def test_the_launcher_runs_on_any_cpu_of_its_type(tmp_path):
    """Left alone, LLVM moves the launch's arguments with AVX, whose mnemonics begin with v."""
    path = tmp_path / "launcher.o"
    path.write_bytes(build(ScaleKernel(), "sm_80").host_object)
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    mnemonics = set(re.findall(r"^ +[0-9a-f]+:\s+(\w+)", listing, re.MULTILINE))
    assert {"call", "ret"} <= {name.removesuffix("q") for name in mnemonics}
    assert [name for name in mnemonics if name.startswith("v")] == []


def test_an_entry_names_no_path_of_the_machine_that_built_it():
    entry = pickle.dumps(build(ScaleKernel(), "sm_80"))
    for path in sys.prefix, tempfile.gettempdir(), Path(__file__).parents[2]:
        assert os.fsencode(f"{path}/") not in entry


def test_a_kernel_has_its_configs_name_and_no_mangled_tail():
    assert re.findall(r"\.entry (\w+)", build(ScaleKernel(), "sm_80").ptx) == ["scale_0"]


def test_every_launch_names_its_kernel():
    sources = {path: path.read_text() for path in builder._PACKAGE.rglob("*.py")}
    assert [
        path.name for path, text in sources.items() if ".launch(grid" in "".join(text.split())
    ] == ["launch.py"]


@pytest.mark.parametrize(
    ("module", "recompiles"),
    [
        ("device/staging.py", {"gemm", "attention"}),
        ("gemm/blocks/quantize/codes.py", {"gemm", "attention"}),
        ("runtime/builder.py", {"gemm", "attention"}),
        ("runtime/compiler.py", set()),
        ("gemm/kernels/sm90.py", {"gemm"}),
        ("attention/kernels/forward/new.py", {"attention"}),
        ("gemm/heuristics/cost.py", set()),
        ("attention/forward.py", set()),
        ("cli.py", set()),
    ],
)
def test_an_edit_recompiles_the_kernels_that_can_import_it(
    tmp_path, monkeypatch, module, recompiles
):
    def keys():
        forget()
        configs = {"gemm": RowSumsKernel(), "attention": TransposeKernel(80)}
        return {(name, builder.cache_key(config, "sm_80")) for name, config in configs.items()}

    package = shutil.copytree(
        builder._PACKAGE, tmp_path / "cute_kernels", ignore=lambda *_: ["__pycache__"]
    )
    monkeypatch.setattr(builder, "_PACKAGE", package)
    before = keys()
    (package / module).write_text("STAGES = 3")
    assert {name for name, _ in keys() - before} == recompiles


def launch(x, out, factor):
    load(ScaleKernel(factor), current_gpu(x.device.index).target)(x, out)


@pytest.mark.gpu
def test_first_launch_from_new_threads():
    x = torch.randn(1000, device="cuda")
    outs = torch.zeros(8, 1000, device="cuda")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(launch, [x] * 8, outs.unbind(), [3] * 8))
    assert torch.equal(outs, (3 * x).expand(8, -1))


@pytest.mark.gpu
def test_first_launch_during_graph_capture():
    x, out = torch.zeros(2, 1000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(x, out, factor=5)
    x.normal_()
    graph.replay()
    assert torch.equal(out, 5 * x)


@pytest.mark.gpu
def test_a_profile_shows_readable_names():
    x = torch.randn(1, 256, 2, 128, device="cuda", dtype=torch.bfloat16)

    def run():
        ck.matmul(x[0, :, 0], x[0, :, 1].T)
        ck.flash_attention(x, x, x)
        torch.cuda.synchronize()

    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    on_gpu = torch.autograd.DeviceType.CUDA
    names = [event.name for event in profile.events() if event.device_type == on_gpu]
    for pattern in r"gemm_sm\d0_bf16_\w{,60}", r"attention_forward_sm\d0_bf16_d128_\w{,30}":
        assert any(re.fullmatch(pattern, name) for name in names), names
