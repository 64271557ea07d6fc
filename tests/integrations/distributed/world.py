"""Gloo ranks on loopback, which stay up and run one test body after another."""

import multiprocessing
import os
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, wraps

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

TIMEOUT = 240  # seconds, for a body and for any wait within it

# Ranks fork from a server that has imported these once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "cute_kernels.integrations.distributed"])


class World:
    def __init__(self, ranks):
        self.ranks, self.pools, self.folder = ranks, [], None

    def run(self, test, arguments):
        if not self.pools:
            self._start()
        self._on_all(_run, [(test, arguments)] * self.ranks)

    def stop(self):
        for pool in self.pools:
            pool.terminate()
        self.pools = []
        if self.folder:
            self.folder.cleanup()

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.pools = [_CONTEXT.Pool(1) for _ in range(self.ranks)]
        store = os.path.join(self.folder.name, "store")
        self._on_all(_join, [(store, rank, self.ranks) for rank in range(self.ranks)])

    def _on_all(self, function, arguments):
        """The first failure ends the world, whose other ranks may wait for the failed one."""
        pending = [p.apply_async(function, a) for p, a in zip(self.pools, arguments, strict=True)]
        deadline = time.monotonic() + TIMEOUT
        try:
            while pending:
                assert time.monotonic() < deadline, f"{len(pending)} ranks hang"
                pending[0].wait(0.02)
                for result in [result for result in pending if result.ready()]:
                    pending.remove(result)
                    result.get()
        except BaseException:
            self.stop()
            raise


def on_every_rank(body):
    """Decorator: the test runs on each rank of `world`, which it sees as the number of ranks."""

    @wraps(body)
    def test(world, **arguments):
        world.run(test, arguments)

    return test


def with_ranks(*counts):
    """The quick tier takes the first count."""
    worlds = [counts[0], *(pytest.param(count, marks=pytest.mark.full) for count in counts[1:])]
    return pytest.mark.parametrize("world", worlds, indirect=True)


def _join(store, rank, ranks):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)


def _run(test, arguments):
    torch.manual_seed(0)
    try:
        test.__wrapped__(dist.get_world_size(), **arguments)
    except (Exception, pytest.fail.Exception) as failure:
        # A pool reports only an `Exception` that it can pickle.
        raise AssertionError(f"rank {dist.get_rank()}: {failure}") from failure


@cache
def mesh(*shape):
    """By default one dimension of all ranks."""
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
}


@contextmanager
def collectives(**expected):
    """Asserts how many of each kind run inside, and that no other does."""
    with CommDebugMode() as mode:
        yield
    seen = Counter()
    for op, count in mode.get_comm_counts().items():
        name = op.__name__.replace("_", "")
        seen[next((kind for key, kind in _KINDS.items() if key in name), name)] += count
    assert seen == +Counter(expected), f"{dict(seen)} ran, not {expected}"
