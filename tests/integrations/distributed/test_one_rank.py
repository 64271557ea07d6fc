"""What one rank allocates, in what order it talks and computes, and that it runs over NCCL."""

import weakref
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cute_kernels as ck
from cute_kernels.integrations.distributed import (
    all_to_all_attention,
    links,
    ring_attention,
    shard_sequence,
    unshard_sequence,
)
from tests.support.harness import check_exact_product, check_fused, integers, normal, on
from tests.support.option_harness import Case, Expected, run


@contextmanager
def process_group(backend, store, rank, ranks):
    timeout = timedelta(seconds=60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    try:
        yield
    finally:
        dist.destroy_process_group()


class Trace(TorchDispatchMode):
    """The ops that run, and the most bytes that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.ops, self.live, self.peak = [], weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        self.ops.append(op.__name__.partition(".")[0])
        self.live.update(x.untyped_storage() for x in tree_leaves(results) if torch.is_tensor(x))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return results


def traced(form, ranks, length, trace):
    """Forward and backward, for a middle rank of a group whose collectives move nothing."""
    shapes = [(1, length // ranks, heads, 8) for heads in (64, 16, 16)]
    inputs = [normal(*shape, device="cpu").requires_grad_() for shape in shapes]
    with process_group("fake", FakeStore(), ranks // 2, ranks), trace:
        form(*inputs, causal=True, check_ranks=False).sum().backward()
    return trace


@pytest.mark.parametrize("form", [ring_attention, all_to_all_attention], ids=["ring", "a2a"])
def test_memory_is_in_proportion_to_length_over_ranks(form, launches):
    """In multiples of this rank's q. The kernels' own workspaces are linear too, and not seen."""

    def peak(ranks, length):
        return traced(form, ranks, length, Trace()).peak / (length // ranks * 64 * 8 * 2)

    # The loss, a scalar, is all that does not grow with the length.
    assert peak(8, 64) == pytest.approx(peak(8, 128), abs=0.01)
    peaks = [peak(ranks, 128) for ranks in (2, 16, 64)]
    assert 3 < min(peaks) and max(peaks) < 1.5 * peaks[0], peaks


def test_transfers_overlap_the_kernels(launches, monkeypatch):
    trace, wait = Trace(), links.Shift.wait

    def logged_wait(shift):
        trace.ops.append("wait")
        return wait(shift)

    monkeypatch.setattr(links.Shift, "wait", logged_wait)
    traced(ring_attention, 3, 12, trace)
    letters = {"send": "s", "wait": "w", "flash_attention": "F", "flash_attention_backward": "B"}
    order = "".join(letters.get(op, "") for op in trace.ops).replace("ss", "s")
    # Keys leave before each kernel but the last. Sums leave after one, and arrive after the next.
    assert order == "sFw sFw F  sBsw sBwsw Bws w".replace(" ", "")


@pytest.fixture
def alone(device, monkeypatch):
    """A world of one rank."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with process_group("nccl" if device == "cuda" else "gloo", dist.HashStore(), 0, 1):
        yield init_device_mesh(device, (1,))


@on("mock", "native")
def test_a_world_of_one(device, alone):
    problem = Case("padding", 200, batch=3, causal=True).draw(device)
    expected = Expected(problem)
    for form in ring_attention, all_to_all_attention:
        expected.check(run(problem, partial(form, return_lse=True)), form.__name__)
    assert unshard_sequence(shard_sequence(problem.q)).equal(problem.q)

    def on_dtensors(q, k, v, **options):
        q, k, v = (DTensor.from_local(x, alone, [Shard(2)]) for x in (q, k, v))
        return [x.to_local() for x in ck.flash_attention(q, k, v, return_lse=True, **options)]

    expected.check(run(problem, on_dtensors), "DTensors")
    check_linear(device, alone)


def check_linear(device, mesh):
    x, weight, dy = (integers(128, 128, device=device) for _ in range(3))
    bias = integers(128, device=device)
    for placements, result in (
        ((Replicate(), Shard(0), Shard(0)), Shard(1)),
        ((Shard(1), Shard(1), Replicate()), Partial()),
    ):
        leaves = [
            distribute_tensor(whole, mesh, [where]).requires_grad_()
            for whole, where in zip((x, weight, bias), placements, strict=True)
        ]
        y = ck.linear(*leaves)
        assert y.placements == (result,)
        y = y.full_tensor()
        check_fused(y.detach(), x, weight.T, bias=bias, exact=True)
        dx, dweight = torch.autograd.grad(y, leaves[:2], dy)
        check_exact_product(dx.full_tensor(), dy, weight)
        check_exact_product(dweight.full_tensor(), dy.T, x)
