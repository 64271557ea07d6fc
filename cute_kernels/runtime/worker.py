"""One of `pool`'s processes. It has no GPU, and compiles one kernel after another.

It ends at once when its connection closes, however the process at the other end went.
"""

import logging
import os
import pickle
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import IntEnum
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

from cute_kernels.runtime import builder, toolchain

log = logging.getLogger(__name__)


class Urgency(IntEnum):
    NEEDED = 0  # a call waits for it
    LISTED = 1  # one of many that are being built ahead
    EXPECTED = 2  # by a backward that is still to come
    GUESSED = 3


class Job(NamedTuple):
    key: str
    kernel: bytes  # the pickled config and target
    urgency: Urgency
    workers: int  # that may be busy at once
    variables: dict[str, str]  # of the cache


class Reply(NamedTuple):
    build: builder.Build | None = None  # None if the caller has to compile it
    records: tuple[logging.LogRecord, ...] = ()


def _build(job: Job) -> builder.Build | None:
    os.environ.update(job.variables)
    try:
        config, target = pickle.loads(job.kernel)
        # The sources or the DSL's settings may have changed since the caller read them.
        is_same = builder.cache_key(config, target) == job.key
        return builder.build(config, target) if is_same else None
    except Exception:
        log.debug("a worker could not compile %s", job.key, exc_info=True)
        return None


def main(descriptor: int) -> None:
    caller, compiling = Connection(descriptor), ThreadPoolExecutor(1)
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger = logging.getLogger("cute_kernels")
    logger.handlers, logger.propagate = [QueueHandler(records)], False
    logger.setLevel(logging.DEBUG)
    tempfile.tempdir = scratch = tempfile.mkdtemp(prefix="cute_kernels")

    def answer(job: Job | None) -> None:
        try:
            toolchain.identity()  # imports all that a compile needs
            build = job and _build(job)
            caller.send(Reply(build, tuple(records.get() for _ in range(records.qsize()))))
        except BaseException:
            leave()

    def leave() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # without waiting for a compile, since it holds the caller's output open

    compiling.submit(answer, None)  # which says that it is ready
    with suppress(EOFError, OSError):
        while True:
            compiling.submit(answer, caller.recv())
    leave()
