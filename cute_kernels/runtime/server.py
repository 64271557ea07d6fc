"""The process behind `pool`. It imports the DSL once, and forks a worker for each kernel.

It has one thread and no GPU, so it is safe to fork. It ends, and its workers with it, when its
connection closes, however the process at the other end went.
"""

import gc
import logging
import os
import pickle
import pkgutil
import tempfile
from contextlib import suppress
from enum import IntEnum
from logging.handlers import QueueHandler
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, NamedTuple

from cute_kernels.runtime import builder, toolchain

log = logging.getLogger(__name__)

# Mild, since a caller may come to wait for a guess, and only root can raise a priority again.
NICENESS = 5
SHARE_AHEAD = 0.75  # of the workers; the other cores are for the caller and what it waits for


class Urgency(IntEnum):
    NEEDED = 0  # a call waits for it
    LISTED = 1  # one of many that are being built ahead
    EXPECTED = 2  # by a backward that is still to come
    GUESSED = 3


class Job(NamedTuple):
    key: str
    kernel: bytes  # the pickled config and target
    urgency: Urgency
    workers: int  # it starts when fewer are busy
    variables: dict[str, str]  # of the cache


class Reply(NamedTuple):
    key: str
    build: builder.Build | None  # None if the caller has to compile it
    records: list[logging.LogRecord]


class Server:
    def __init__(self, caller: Connection) -> None:
        self.caller = caller
        self.waiting: dict[str, Job] = {}
        self.running: dict[Any, tuple[Job, Any]] = {}  # by connection, with the process

    def serve(self) -> None:
        while True:
            startable = filter(self._has_room, self.waiting.values())
            if job := min(startable, key=lambda job: job.urgency, default=None):
                self._start(self.waiting.pop(job.key))
            for ready in wait([self.caller, *self.running], timeout=0 if job else None):
                if ready is self.caller:
                    self._accept()
                else:
                    self._finish(ready)

    def stop(self) -> None:
        for _, process in self.running.values():
            process.kill()
            process.join()

    def _accept(self) -> None:
        while self.caller.poll():
            job = self.caller.recv()
            if all(job.key != other.key for other, _ in self.running.values()):
                known = self.waiting.get(job.key, job)
                self.waiting[job.key] = min(known, job, key=lambda job: job.urgency)

    def _has_room(self, job: Job) -> bool:
        """A kernel that is certain does not wait for a less urgent one to finish."""
        if job.urgency > Urgency.LISTED:
            return len(self.running) < SHARE_AHEAD * job.workers
        return sum(x.urgency <= job.urgency for x, _ in self.running.values()) < job.workers

    def _start(self, job: Job) -> None:
        os.environ.update(job.variables)
        try:
            config, target = pickle.loads(job.kernel)
            # The sources or the DSL's settings may have changed since the caller read them.
            is_same = builder.cache_key(config, target) == job.key
            pkgutil.resolve_name(config.program)  # once, for all later workers
        except Exception:
            is_same = False
        if not is_same:
            self.caller.send(Reply(job.key, None, []))
            return
        gc.freeze()  # or a worker's collector would copy every page
        context = get_context("fork")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=self._work, args=(job, config, target, theirs, ours))
        process.start()
        theirs.close()
        self.running[ours] = job, process

    def _work(self, job: Job, config: Any, target: str, server: Any, reader: Any) -> None:
        for inherited in self.caller, reader, *self.running:
            inherited.close()  # or, should the server die, a reply would wait forever to be read
        os.nice(NICENESS * (job.urgency > Urgency.LISTED))
        records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logger = logging.getLogger("cute_kernels")
        logger.handlers, logger.propagate = [QueueHandler(records)], False
        logger.setLevel(logging.DEBUG)
        try:
            build = builder.build(config, target)
        except Exception:
            log.debug("a worker could not compile %s", config.name, exc_info=True)
            build = None
        with suppress(BrokenPipeError):
            server.send(Reply(job.key, build, [records.get() for _ in range(records.qsize())]))

    def _finish(self, worker: Any) -> None:
        job, process = self.running.pop(worker)
        try:
            reply = worker.recv()
        except (EOFError, OSError):  # it was killed
            reply = Reply(job.key, None, [])
        worker.close()
        self.caller.send(reply)
        process.join()


def main(descriptor: int) -> None:
    toolchain.identity()  # imports all that a compile needs
    server = Server(Connection(descriptor))
    with tempfile.TemporaryDirectory(prefix="cute_kernels") as scratch:
        tempfile.tempdir = scratch  # a killed worker leaves its files behind
        with suppress(EOFError, OSError):
            server.serve()
        server.stop()
    os._exit(0)  # at once, since it holds the caller's output open
