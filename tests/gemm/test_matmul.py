"""`ck.matmul` gives the right answer for every shape, layout and kind of view."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.plans import PLANS
from tests.support.harness import (
    BUDGETS,
    MatmulCase,
    blank,
    check_equal,
    check_exact_product,
    check_guards,
    check_matmul,
    integers,
    matmul,
    on,
    place,
    poison_free_memory,
)


def check(a, b):
    poison_free_memory(a.device, (a.float() @ b.float()).numel() * a.itemsize)
    result = ck.matmul(a, b)
    assert result.dtype == a.dtype and result.is_contiguous()
    check_exact_product(result, a, b)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("out_layout", ["n", "t"])
def test_layouts(device, layout, out_layout):
    check_matmul(matmul, MatmulCase(133, 77, 203, layout, out_layout=out_layout), device)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn"])
def test_two_batch_dimensions(device, layout):
    check_matmul(matmul, MatmulCase(70, 41, 99, layout, batch=(2, 3)), device)


def test_fp16_to_fp32(device):
    check_matmul(matmul, MatmulCase(133, 77, 203, "nt", torch.float16, torch.float32), device)
    a, b = (integers(n, 64, dtype=torch.float16, device=device) * 256 for n in (40, 12))
    result = ck.matmul(a, b.T, out_dtype=torch.float32)  # beyond fp16's range
    assert result.dtype == torch.float32
    check_exact_product(result, a, b.T)


def test_long_sums(device):
    check_matmul(matmul, MatmulCase(40, 72, 16391), device)


@pytest.mark.parametrize(
    "a, b",
    [
        ((64,), (64,)),
        ((1,), (1,)),
        ((33,), (33, 24)),
        ((19, 40), (40,)),
        ((40,), (3, 40, 16)),
        ((2, 3, 5, 40), (40,)),
        ((3, 17, 40), (40, 24)),
        ((5, 1, 40), (40, 24)),
        ((17, 40), (3, 40, 24)),
        ((1, 1, 17, 40), (1, 40, 24)),
        ((2, 1, 17, 40), (3, 40, 24)),
        ((2, 3, 4, 9, 16), (2, 3, 4, 16, 8)),
        ((2, 1, 4, 9, 16), (3, 1, 16, 8)),
        ((3, 7, 5), (3, 5, 3)),
    ],
    ids=str,
)
def test_shapes_of_torch_matmul(device, a, b):
    check(integers(*a, device=device), integers(*b, device=device))


@pytest.mark.parametrize(
    "a, b",
    [
        ((0, 8), (8, 5)),
        ((3, 8), (8, 0)),
        ((3, 0), (0, 5)),
        ((0,), (0,)),
        ((2, 3, 0), (0, 5)),
        ((0, 3, 8), (1, 8, 5)),
    ],
    ids=str,
)
def test_a_size_of_zero(device, a, b):
    a, b = integers(*a, device=device), integers(*b, device=device)
    check(a, b)
    zeros = (a.float() @ b.float()).to(a.dtype)
    check_equal(ck.matmul(a, b, out=torch.full_like(zeros, torch.nan)), zeros)


VIEWS = {
    "one element in": lambda x: place(x, shift=1),
    "pitch 65": lambda x: torch.cat([x, x[:, :1]], dim=1)[:, :64],
    "transposed, pitch 65": lambda x: torch.cat([x, x[:, :1]], dim=1)[:, :64].T,
    "no unit stride": lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
    "every other row": lambda x: x.repeat_interleave(2, dim=0)[::2],
    "one row, broadcast": lambda x: x[:1].expand(64, 64),
    "one column, broadcast": lambda x: x[0, :, None].expand(64, 64),
    "one element, broadcast": lambda x: x[:1, :1].expand(64, 64),
    "sliding window": lambda x: x.flatten().unfold(0, 64, 8)[:64],
    "negative bit": torch._neg_view,
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    a, b = integers(64, 64, device=device), integers(64, 64, device=device)
    check(a, b)  # the plan for these must not serve the views
    check(VIEWS[view](a), b)
    check(a, VIEWS[view](b))


def test_strides_of_size_one_dimensions_do_not_matter(device):
    a, b = integers(2, 1, 1, 64, device=device), integers(2, 1, 24, 64, device=device).mT
    for odd in 0, 1, 3, 2**40 + 1:
        check(a[0, 0].as_strided((1, 64), (odd, 1)), b[0, 0])
        check(a.as_strided((2, 1, 1, 64), (64, odd, odd, 1)), b)


@pytest.mark.parametrize("step", [1, -1])
def test_the_order_of_calls_does_not_matter(device, step):
    PLANS.clear()
    a, b = integers(2, 3, 40, 32, device=device), integers(2, 3, 32, 24, device=device)
    calls = [(a[:1, :1].expand_as(a), b), (a[:1, :, :1], b[:1]), (a, b[:, :1]), (a, b)]
    for left, right in calls[::step]:
        check(left, right)


OUTS = {
    "one element in": lambda device: blank((40, 24), torch.bfloat16, device, shift=1),
    "no unit stride": lambda device: blank((40, 48), torch.bfloat16, device)[:, ::2],
    "pitch 25": lambda device: blank((1000,), torch.bfloat16, device).view(40, 25)[:, :24],
    "interleaved": lambda device: blank((2000,), torch.bfloat16, device).as_strided(
        (40, 24), (24, 25)
    ),
}


@pytest.mark.parametrize("view", OUTS)
def test_out_that_the_kernel_cannot_write(device, view):
    a, b, out = integers(40, 32, device=device), integers(32, 24, device=device), OUTS[view](device)
    assert ck.matmul(a, b, out=out) is out
    check_exact_product(out, a, b)
    check_guards(out)


def test_out_with_the_negative_bit(device):
    a, b = integers(40, 32, device=device), integers(32, 24, device=device)
    memory = a.new_zeros(40, 24)
    ck.matmul(a, b, out=torch._neg_view(memory))
    check_exact_product(-memory, a, b)


@pytest.mark.parametrize("start", [0, 8, 127, 128, 255, 256, 383, 384])
def test_out_may_overlap_an_input(device, start):
    memory = integers(640, 128, device=device)
    a, b, out = memory[:128], memory[256:384], memory[start : start + 128]
    before = a.clone(), b.clone()
    ck.matmul(a, b, out=out)
    check_exact_product(out, *before)


def test_autograd_notices_that_out_was_written(device):
    a, out = integers(16, 16, device=device), integers(16, 16, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    ck.matmul(a, a, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on("mock", *BUDGETS)
@pytest.mark.parametrize("batch", [(65536,), (65537, 2)], ids=str)
@pytest.mark.full_except(batch=(65536,))
def test_more_batches_than_a_grid_dimension(device, batch):
    a, b = integers(*batch, 16, 16, device=device), integers(*batch, 16, 16, device=device)
    check_equal(ck.matmul(a, b.mT), (a.float() @ b.mT.float()).to(a.dtype))


@on(*BUDGETS)
def test_offsets_beyond_32_bits(device, big_memory):
    big = torch.zeros(175000, 12288, dtype=torch.bfloat16, device=device)
    big[-300:] = integers(300, 12288, device=device)
    weight = integers(128, 12288, device=device)
    result = ck.matmul(big, weight.T)
    check_exact_product(result[-300:], big[-300:], weight.T)
    assert not result[:-300].any()

    a, b = integers(175000, 16, device=device), integers(12288, 16, device=device).T
    ck.matmul(a, b, out=big)
    for rows in slice(300), slice(-300, None):
        check_exact_product(big[rows], a[rows], b)

    far = big.as_strided((3, 40, 64), (2**30, 64, 1))
    a, b = integers(3, 40, 64, device=device), integers(3, 64, 64, device=device).mT
    check_exact_product(ck.matmul(a, b, out=far), a, b)
    far.copy_(a)
    check(far, b)
    check(a, far.mT)


@pytest.mark.memcheck
@on("mock", "native", "sm_86")
def test_ragged_shapes_that_end_with_their_allocation(device):
    for case in (
        MatmulCase(133, 77, 203, "nt", guard=0),
        MatmulCase(1, 9, 3, "nt", guard=0),
        MatmulCase(70, 41, 99, "tn", batch=(2, 3), guard=0),
    ):
        check_matmul(matmul, case, device)


@on("native", "sm_80")
@pytest.mark.slow
def test_each_size_may_reach_its_limit(device, big_memory):
    size, ones = 2**31 - 2**16, torch.ones(1, 8, dtype=torch.bfloat16, device=device)
    line = torch.zeros(size, dtype=torch.bfloat16, device=device)
    line[0] = line[-3:] = 1
    assert ck.matmul(line, line) == 4
    ck.matmul(ones.expand(size, 8), ones.T, out=line[:, None])
    assert line.aminmax() == (8, 8)
    ck.matmul(2 * ones, ones.expand(size, 8).T, out=line[None])
    assert line.aminmax() == (16, 16)
