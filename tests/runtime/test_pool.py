"""The worker processes, as a user's script meets them."""

import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm.kernels.config import ActivationKernel, RowSumsKernel
from cute_kernels.runtime import builder, compiler, plans, pool
from cute_kernels.runtime.worker import Job, Urgency

ROOT = Path(__file__).parents[2]
PYTHONPATH = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUTE_KERNELS_JOBS", "2")
    monkeypatch.setattr(compiler, "_launchers", {})
    monkeypatch.setattr(compiler.COLD, "plans", 0)
    caplog.set_level(logging.INFO, "cute_kernels")
    monkeypatch.setattr(pool, "IDLE_SECONDS", 10)
    return tmp_path / "cache"


def compiled_here(caplog):
    return [x.process == os.getpid() for x in caplog.records if x.message.startswith("compiled")]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def ends_soon(pid):
    deadline = time.monotonic() + 30
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not is_running(pid)


@pytest.mark.parametrize(
    ("cores", "ranks", "chosen", "expected"),
    [(6, "", "", 6), (200, "", "", 16), (32, "8", "", 4), (4, "8", "", 1), (4, "8", "20", 20)],
)
def test_ranks_share_the_cores(monkeypatch, tmp_path, cores, ranks, chosen, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    monkeypatch.setattr(pool, "_QUOTA", tmp_path / "absent")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setenv("CUTE_KERNELS_JOBS", chosen)
    assert pool.workers() == expected


@pytest.mark.parametrize(("quota", "expected"), [("max", 8), (350, 3), (50, 1), (6400, 8)])
def test_a_containers_quota_counts(monkeypatch, tmp_path, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr(pool, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.delenv("CUTE_KERNELS_JOBS")
    pool._QUOTA.write_text(f"{quota} 100\n")
    assert pool.workers() == expected


@pytest.mark.parametrize("text", ["0", "-1", "many"])
def test_a_bad_count_is_named(monkeypatch, text):
    monkeypatch.setenv("CUTE_KERNELS_JOBS", text)
    with pytest.raises(ValueError, match=f"CUTE_KERNELS_JOBS is '{text}'"):
        pool.workers()


def test_urgent_kernels_go_first_and_guesses_leave_room():
    def first(busy, *urgencies):
        own = pool._Pool()
        own.running = dict.fromkeys(range(busy))
        own.waiting = {x: Job("", b"", x, 4, {}) for x in urgencies}
        return own.next_job() and own.next_job().urgency

    assert first(2, Urgency.GUESSED, Urgency.EXPECTED) == Urgency.EXPECTED
    assert first(3, Urgency.GUESSED, Urgency.EXPECTED) is None
    assert first(3, Urgency.LISTED, Urgency.NEEDED) == Urgency.NEEDED
    assert first(4, Urgency.NEEDED) is None


def test_a_worker_builds_what_this_process_would(caplog):
    assert compiler.load(RowSumsKernel(), "sm_80") is compiler.load(RowSumsKernel(), "sm_80")
    assert compiled_here(caplog) == [False]
    own = compiler._on_dsl_thread(builder._compile, RowSumsKernel(), "sm_80")
    assert compiler.build(RowSumsKernel(), "sm_80").cubin == own.cubin


def test_a_worker_delivers_without_a_usable_cache(folder, caplog):
    folder.write_text("a file is in the way")
    compiler.load(RowSumsKernel(), "sm_80")
    assert compiled_here(caplog) == [False]
    assert "CUTE_KERNELS_CACHE_DIR" in caplog.text


def test_a_compile_error_has_its_own_type_and_traceback():
    config = ActivationKernel("no_dtype", "relu", True, False)
    with pytest.raises(Exception, match="no_dtype") as alone:
        compiler.build(config, "sm_80")
    with pytest.raises(alone.type, match="no_dtype") as pooled:
        compiler.load(config, "sm_80")
    assert pooled.traceback[-1].path == alone.traceback[-1].path


def test_a_worker_with_other_settings_compiles_nothing(monkeypatch, caplog):
    compiler.load(RowSumsKernel(), "sm_86")
    caplog.clear()
    monkeypatch.setenv("CUTE_DSL_LINEINFO", "0")
    compiler.load(RowSumsKernel(), "sm_80")
    assert compiled_here(caplog) == [True]


@pytest.mark.full
def test_a_worker_that_is_killed_or_idle_is_replaced(monkeypatch, caplog):
    monkeypatch.setattr(pool, "_pool", pool._Pool())
    compiler.load(RowSumsKernel(), "sm_80")
    (process,) = pool._pool.processes.values()
    process.kill()
    compiler.load(RowSumsKernel(), "sm_86")
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.5)
    compiler.load(RowSumsKernel(), "sm_89")
    (process,) = pool._pool.processes.values()
    assert ends_soon(process.pid)
    compiler.load(RowSumsKernel(), "sm_90a")
    assert compiled_here(caplog) == [False, True, False, False]


def test_without_a_worker_kernels_compile_here(monkeypatch, caplog):
    monkeypatch.setattr(pool, "_pool", pool._Pool())
    monkeypatch.setattr(pool, "_START", "raise SystemExit(1)")
    compiler.load(RowSumsKernel(), "sm_80")
    assert compiled_here(caplog) == [True]
    assert "one at a time" in caplog.text


UNGUARDED = """
import logging, os, signal, time
from cute_kernels.gemm.kernels.config import RowSumsKernel
from cute_kernels.runtime import compiler, pool

logging.basicConfig(format="%(process)d")
logging.getLogger("cute_kernels").setLevel(logging.INFO)
print("started", flush=True)
compiler.load(RowSumsKernel(), "sm_80")
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    compiler.load(RowSumsKernel(), "sm_86")
if (child := os.fork()) == 0:
    compiler.load(RowSumsKernel(), "sm_89")
    print("loaded", flush=True)
    time.sleep(100)
    os._exit(0)
print(*(x.pid for x in pool._pool.processes.values()), flush=True)
os.wait()
"""


@pytest.mark.full
def test_a_script_without_a_guard_is_interrupted_forks_and_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | PYTHONPATH,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        try:
            started, worker, loaded = (script.stdout.readline().strip() for _ in range(3))
            assert (started, loaded) == ("started", "loaded") and is_running(worker)
            script.kill()
            assert ends_soon(worker)  # although the forked child lives on
        finally:
            os.killpg(script.pid, signal.SIGKILL)
        compilers = script.stderr.read().split()
    assert len(compilers) == 3 and len(set(map(int, compilers)) - {script.pid}) == 2


OUTLIVES_MAIN = """
import threading
from cute_kernels.gemm.kernels.config import RowSumsKernel
from cute_kernels.runtime import compiler

def serve():
    threading.main_thread().join()
    compiler.load(RowSumsKernel(), "sm_80")
    for target in "sm_86", "sm_89", "sm_90a":
        compiler.order_ahead(RowSumsKernel(), target, compiler.Urgency.GUESSED)
    print("loaded")

threading.Thread(target=serve).start()
"""


@pytest.mark.full
def test_a_thread_outlives_the_main_one_and_ends_while_guesses_compile(tmp_path):
    """`run` also waits for every process that has inherited the output."""
    (tmp_path / "script.py").write_text(OUTLIVES_MAIN)
    (scratch := tmp_path / "scratch").mkdir()
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | PYTHONPATH | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
        timeout=50,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "loaded\n", "")
    assert not list(scratch.glob("cute_kernels*"))


@pytest.mark.gpu
def test_a_cold_call_and_its_backward_can_be_captured(caplog):
    """Looking ahead must neither touch the GPU nor add to the graph."""
    plans.PLANS.clear()
    x = torch.randn(1, 200, 2, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def step():
        out = ck.flash_attention(x, x, x, causal=True, deterministic=True)
        return torch.autograd.grad(out, x, x.detach())[0]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    graph.replay()
    assert torch.equal(captured, step())
    assert compiled_here(caplog) and not any(compiled_here(caplog))
