"""Compiles in other processes, because the DSL takes one kernel at a time in each.

Each is a fresh interpreter. `multiprocessing` would either run the user's script again or fork a
process that holds a CUDA context. Each serves many kernels, so that none pays for a start or for
copying a parent's pages.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from operator import attrgetter
from pathlib import Path

from cute_kernels.runtime import cache, toolchain
from cute_kernels.runtime.builder import Build, KernelConfig
from cute_kernels.runtime.variables import whole_number
from cute_kernels.runtime.worker import Job, Reply, Urgency

log = logging.getLogger(__name__)

JOBS_VARIABLE = "CUTE_KERNELS_JOBS"
MAX_WORKERS = 16  # by default
SHARE_AHEAD = 0.75  # of the workers; the other cores are for the caller and what it waits for
IDLE_SECONDS = 60.0  # after which a worker gives its memory back
_URGENCY = attrgetter("urgency")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")

# A process group of its own keeps Ctrl-C from it. Neither the package's `__init__` nor TVM-FFI
# gets to import torch, which would double the time to start.
_START = """
import os, sys
os.setpgid(0, 0)
_, descriptor, folder, *sys.path = sys.argv
sys.modules["torch"] = None
sys.modules["cute_kernels"] = package = type(sys)("cute_kernels")
package.__path__ = [folder]
from cute_kernels.runtime.worker import main
main(int(descriptor))
"""


def workers() -> int:
    """How many kernels may compile at once. With 1, no process is started."""
    if chosen := whole_number(JOBS_VARIABLE):
        return chosen
    ranks = whole_number("LOCAL_WORLD_SIZE") or 1
    return max(1, min(_cores() // ranks, MAX_WORKERS))


def _cores() -> int:
    """A container sees all of its host's, but may have the time of only a few."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        time, period = map(int, _QUOTA.read_text().split())
        return min(cores, time // period)
    return cores


def start() -> None:
    """Half the workers, since a kernel that is missing seldom comes alone."""
    with _pool.changed:
        _pool.grow(max(workers() // 2, 1))


def submit(
    key: str, config: KernelConfig, target: str, urgency: Urgency, count: int
) -> "Future[Build | None] | None":
    """Starts once fewer than `count` workers are busy. Either None means: compile it yourself."""
    variables = {
        cache.FOLDER_VARIABLE: str(cache.folder().absolute()),
        cache.LIMIT_VARIABLE: os.environ.get(cache.LIMIT_VARIABLE, ""),
    }
    job = Job(key, pickle.dumps((config, target)), urgency, count, variables)
    with _pool.changed:
        return None if _pool.is_broken else _pool.add(job)


class _Pool:
    """A thread carries each worker's messages, so Ctrl-C never cuts one in two."""

    def __init__(self) -> None:
        self.changed = threading.Condition()  # which guards all the rest
        self.waiting: dict[str, Job] = {}
        self.running: dict[str, Job] = {}
        self.futures: dict[str, Future[Build | None]] = {}
        self.size = 0  # workers, with those that are still starting
        self.processes: dict[Connection, subprocess.Popen[bytes]] = {}
        self.is_broken = False

    def add(self, job: Job) -> "Future[Build | None]":
        if job.key not in self.running:
            self.waiting[job.key] = min(self.waiting.get(job.key, job), job, key=_URGENCY)
        future = self.futures.setdefault(job.key, Future())
        self._staff()
        return future

    def grow(self, size: int) -> None:
        while self.size < size and not self.is_broken:
            self.size += 1
            threading.Thread(target=self._carry, name="cute_kernels pool", daemon=True).start()

    def next_job(self) -> Job | None:
        startable = [job for job in self.waiting.values() if len(self.running) < _room(job)]
        return min(startable, key=_URGENCY, default=None)

    def _staff(self) -> None:
        """Guesses also start the workers that they leave free, which are then ready when needed."""
        most = max((job.workers for job in self.waiting.values()), default=0)
        self.grow(min(len(self.running) + len(self.waiting), most))
        self.changed.notify_all()

    def _carry(self) -> None:
        """A worker's whole life."""
        connection, job, was_ready = None, None, False
        with suppress(EOFError, OSError):
            connection = self._spawn()
            connection.recv()
            was_ready = True
            while job := self._take():
                connection.send(job)
                self._deliver(job, connection.recv())
        if job:  # the worker was killed
            self._deliver(job, Reply())
        with self.changed:
            self.size -= 1
            process = self.processes.pop(connection) if connection else None
            if not was_ready:
                self._give_up()
            self._staff()
        if connection and process:
            connection.close()
            process.wait()

    def _spawn(self) -> Connection:
        with self.changed:  # so that `_leave_to_parent` finds every connection
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(True)  # whatever `socket.setdefaulttimeout` says
                theirs.setblocking(True)
                arguments = theirs.fileno(), Path(__file__).parents[1], *sys.path
                process = subprocess.Popen(
                    [sys.executable, "-c", _START, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=_environment(),
                )
                connection = Connection(ours.detach())
            self.processes[connection] = process
        return connection

    def _take(self) -> Job | None:
        with self.changed:
            if job := self.changed.wait_for(self.next_job, IDLE_SECONDS):
                self.running[job.key] = self.waiting.pop(job.key)
        return job

    def _deliver(self, job: Job, reply: Reply) -> None:
        for record in reply.records:
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
        with self.changed:
            del self.running[job.key]
            self.futures.pop(job.key).set_result(reply.build)
            self.changed.notify_all()

    def _give_up(self) -> None:
        if not self.is_broken:
            log.warning("a process to compile in did not start; kernels will compile one at a time")
        self.is_broken = True
        while self.waiting:
            self.futures.pop(self.waiting.popitem()[0]).set_result(None)


def _room(job: Job) -> int:
    """It starts only while fewer workers are busy."""
    return max(int(SHARE_AHEAD * job.workers), 1) if job.urgency > Urgency.LISTED else job.workers


_pool = _Pool()


def _environment() -> dict[str, str]:
    variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # Each compile names its target. Without this the DSL would still start the driver to look for a
    # GPU, which can take seconds, and takes them for one process at a time.
    variables["CUTE_DSL_ARCH"] = "sm_90a"
    if toolchain.is_loaded():  # if not, both processes will choose by the same rule
        variables[toolchain.CUDA_VARIABLE] = str(toolchain.load().CUDA_VERSION.major)
    return os.environ | variables


def _leave_to_parent() -> None:
    """A forked child must not keep the workers alive, nor read their replies."""
    global _pool
    for connection in _pool.processes:
        connection.close()
    _pool = _Pool()


os.register_at_fork(
    before=lambda: _pool.changed.acquire(),
    after_in_parent=lambda: _pool.changed.release(),
    after_in_child=_leave_to_parent,
)
