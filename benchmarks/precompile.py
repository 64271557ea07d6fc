"""Fill the kernel cache in parallel: one process compiles one kernel at a time."""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context

from benchmarks.row import Row
from cute_kernels.runtime.pool import JOBS_VARIABLE

# Rows hold closures, which cannot be sent to another process. Each one selects them anew.
SelectRows = Callable[[], list[tuple[str, Row]]]


def precompile(select_rows: SelectRows, jobs: int) -> None:
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        list(pool.map(partial(_call_ours, select_rows, jobs), range(jobs)))


def _call_ours(select_rows: SelectRows, jobs: int, job: int) -> None:
    os.environ[JOBS_VARIABLE] = "1"  # the other processes fill the cores
    for _, row in select_rows()[job::jobs]:
        for call in row.ours.values():
            with suppress(Exception):  # `measure` meets the same failure, and reports it.
                call(*row.make_inputs())
