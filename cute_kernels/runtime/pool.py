"""Compiles in other processes, because the DSL takes one kernel at a time in each.

They descend from a fresh interpreter, `server`. `multiprocessing` would either run the user's
script again or fork a process that holds a CUDA context.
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
from pathlib import Path
from queue import Empty, SimpleQueue

from cute_kernels.runtime import cache, toolchain
from cute_kernels.runtime.builder import Build, KernelConfig
from cute_kernels.runtime.server import Job, Reply, Urgency
from cute_kernels.runtime.variables import whole_number

log = logging.getLogger(__name__)

JOBS_VARIABLE = "CUTE_KERNELS_JOBS"
MAX_WORKERS = 16  # by default
IDLE_SECONDS = 60.0  # after which the server gives its memory back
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
from cute_kernels.runtime.server import main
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
    with _lock:
        _connected()


def submit(
    key: str, config: KernelConfig, target: str, urgency: Urgency, count: int
) -> "Future[Build | None] | None":
    """Starts once fewer than `count` workers are busy. Either None means: compile it yourself."""
    variables = {
        cache.FOLDER_VARIABLE: str(cache.folder().absolute()),
        cache.LIMIT_VARIABLE: os.environ.get(cache.LIMIT_VARIABLE, ""),
    }
    job = Job(key, pickle.dumps((config, target)), urgency, count, variables)
    with _lock:
        if (link := _connected()) is None:
            return None
        link.jobs.put(job)
        return link.futures.setdefault(key, Future())


class _Link:
    """To one server. Threads of its own carry the messages, so Ctrl-C never cuts one in two."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[Job] = SimpleQueue()
        self.futures: dict[str, Future[Build | None]] = {}
        self.is_open = True
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        theirs.setblocking(True)
        self.connection = Connection(os.dup(self.socket.fileno()))
        arguments = theirs.fileno(), Path(__file__).parents[1], *sys.path
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment(),
            )
        for carry in self._send, self._receive:
            threading.Thread(target=carry, name="cute_kernels pool", daemon=True).start()

    def close(self) -> None:
        self.connection.close()
        self.socket.close()

    def _send(self) -> None:
        with suppress(OSError):
            while self.is_open:
                try:
                    job = self.jobs.get(timeout=IDLE_SECONDS)
                except Empty:
                    with _lock:
                        self.is_open = self.is_open and bool(self.futures)
                else:
                    self.connection.send(job)
            self.socket.shutdown(socket.SHUT_WR)
        self.process.wait()
        self.socket.close()

    def _receive(self) -> None:
        has_replied = False
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._deliver(self.connection.recv())
                    has_replied = True
        finally:
            with _lock:
                if self.is_open and not has_replied:
                    _give_up("it ended before its first kernel")
                self.is_open = False
            for future in self.futures.values():
                future.set_result(None)

    def _deliver(self, reply: Reply) -> None:
        for record in reply.records:
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)
        with _lock:
            future = self.futures.pop(reply.key, None)
        if future:
            future.set_result(reply.build)


_lock = threading.Lock()
_link: _Link | None = None
_is_broken = False


def _connected() -> _Link | None:
    global _link
    if not _is_broken and not (_link and _link.is_open):
        try:
            _link = _Link()
        except OSError as error:
            _give_up(error)
    return None if _is_broken else _link


def _give_up(reason: object) -> None:
    global _is_broken
    _is_broken = True
    log.warning("no process to compile in (%s); kernels will compile one at a time", reason)


def _environment() -> dict[str, str]:
    variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    if toolchain.is_loaded():  # if not, both processes will choose by the same rule
        variables[toolchain.CUDA_VARIABLE] = str(toolchain.load().CUDA_VERSION.major)
    return os.environ | variables


def _leave_to_parent() -> None:
    """A forked child must not keep the server alive, nor read its replies."""
    global _link, _lock
    if _link:
        _link.close()
    _link, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_leave_to_parent)
