"""`precompile`: the kernels of any code, found by a dry run."""

import logging
from collections.abc import Callable

import torch

from cute_kernels.operators import build, fields
from cute_kernels.operators.api import target_gpu
from cute_kernels.runtime import pool
from cute_kernels.runtime.overrides import DryRun

log = logging.getLogger(__name__)


def precompile(
    function: Callable[[], object], *, target: str | None = None, jobs: int | None = None
) -> None:
    """Builds into the cache every kernel that `function()` and its backward would launch.

    `function` runs once, with none of this package's kernels: their results mean nothing, while
    all else in it takes effect. So leave an optimizer's step out, and drop any gradients that it
    leaves. Unless it calls `backward`, each gradient is taken to be laid out like its result.
    Calls that it makes on other threads are real.

    Args:
        function: takes no arguments. Its tensors may be on a GPU, the CPU or "meta".
        target: such as "sm_80" or "sm_90", and then no GPU is needed. By default the current GPU.
        jobs: how many kernels compile at once. By default as CUTE_KERNELS_JOBS says, or else one
            for each core, up to 16.
    """
    if not callable(function):
        raise TypeError(
            f"function is a {type(function).__name__}; it must be a function without arguments, "
            "such as lambda: model(x)"
        )
    jobs = pool.workers() if jobs is None else fields.count("jobs", jobs)
    dry_run = DryRun(target_gpu(target), of_user_code=True)
    # Autograd's own threads would not be in the dry run.
    with dry_run.active(), torch.autograd.set_multithreading_enabled(False):
        function()
    if not dry_run.kernels:
        log.warning("precompile found no call that launches a kernel of this package")
    build.fill_or_raise([(kernel, dry_run.gpu.target) for kernel in dry_run.kernels], jobs)
