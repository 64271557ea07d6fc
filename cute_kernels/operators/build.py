"""Filling the cache with many kernels at once."""

from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed

from cute_kernels.runtime import cache, compiler, notice
from cute_kernels.runtime.compiler import KernelConfig, Urgency

Job = tuple[KernelConfig, str]  # a kernel and its target


def missing(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if not compiler.is_cached(*job)]


def fill(jobs: Sequence[Job], processes: int) -> None:
    """Compiles those that the cache lacks, with a progress bar."""
    jobs = missing(jobs)
    notice.follow(_compiled(jobs, processes), len(jobs))


def fill_or_raise(jobs: Sequence[Job], processes: int) -> None:
    """For a caller that has no other use for the kernels than to have them kept."""
    if not cache.is_writable() and missing(jobs):
        raise OSError(f"Cannot write to {cache.folder()}; set {cache.FOLDER_VARIABLE}.")
    fill(jobs, processes)
    if lost := missing(jobs):
        raise OSError(
            f"{len(lost)} kernels could not be kept in {cache.folder()}; "
            f"free some space, or raise {cache.LIMIT_VARIABLE}."
        )


def _compiled(jobs: Sequence[Job], processes: int) -> Iterator[None]:
    """Yields once for each job, as it is done."""
    processes = processes if len(jobs) > 1 else 1
    orders = {job: compiler.order(*job, Urgency.LISTED, processes) for job in jobs}
    pooled = {order.future: job for job, order in orders.items() if order and order.future}
    for job, order in orders.items():
        if not (order and order.future):
            compiler.build(*job)
            yield
    for future in as_completed(pooled):
        if future.result() is None:
            compiler.build(*pooled[future])
        yield
