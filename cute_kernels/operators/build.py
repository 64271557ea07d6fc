"""Filling the cache, in several processes: the DSL compiles one kernel at a time in each."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context

from cute_kernels.runtime import compiler
from cute_kernels.runtime.compiler import KernelConfig

Job = tuple[KernelConfig, str]  # a kernel and its target

KERNELS_PER_PROCESS = 3  # fewer do not repay a process's imports


def missing(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if not compiler.is_cached(*job)]


def compiled(jobs: Sequence[Job], processes: int) -> Iterator[None]:
    """Yields once for each job, as it is done."""
    processes = min(processes, len(jobs) // KERNELS_PER_PROCESS)
    if processes < 2:
        yield from map(_build, jobs)
        return
    pool = ProcessPoolExecutor(processes, get_context("spawn"))  # CUDA does not survive a fork
    try:
        for future in as_completed([pool.submit(_build, job) for job in jobs]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _build(job: Job) -> None:
    compiler.build(*job)
