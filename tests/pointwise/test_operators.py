"""Each operator means in a kernel what it means in PyTorch, and so does its derivative.

One epilogue holds a whole table, with an entry in each column, so a table takes one kernel.
"""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import cute_kernels as ck
from cute_kernels.attention.block_mask.evaluate import evaluate_mask
from cute_kernels.device.intervals import Interval, ranges_of, rule_of
from cute_kernels.device.program import parse
from cute_kernels.pointwise import api
from cute_kernels.reference.pointwise import indices_of
from tests.support import tiers
from tests.support.harness import check_equal, on

FLOATS = [
    *(getattr(torch, name) for name in "exp exp2 expm1 sin cos atan tanh erf erfc sinh".split()),
    *(getattr(torch, name) for name in "sigmoid abs sign floor ceil trunc round frac".split()),
    *(getattr(functional, name) for name in "gelu silu softplus elu mish hardswish relu".split()),
    lambda x: (x.abs() + 0.5).log() + (x * x).log1p() + (x * x + 1).log10() - (x * x + 1).log2(),
    lambda x: (x * x + 1).sqrt() + (x * x + 1).rsqrt() + 1 / (x * x + 1),
    lambda x: (x / 5).asin() + (x / 5).acos() * (x / 5).tan() + (x / 5).cosh(),
    lambda x: x**3 + (x.abs() + 1) ** 1.5 + 2.0**x + (x * x + 1) ** -2,
    lambda x: x.clamp(-1, 1.5) + torch.maximum(x, -x / 2) + x.masked_fill(x > 1, 7),
    lambda x: x % 0.75 + torch.fmod(x, -0.75) + torch.div(x, 0.75, rounding_mode="floor"),
    lambda x: (x * 1.001).bfloat16().float() - (x * 1.001).half().float(),
    lambda x: torch.logaddexp(x, 0.5 * x.detach()) + functional.logsigmoid(x),
    lambda x: torch.where((x / (x > 0)).isinf() | (x != x), 3.0 * x, x.to(torch.int32) * 0.5),
]
INTEGERS = [
    lambda n, m: n // 7 + n // 8 * 100,
    lambda n, m: n % 7 + n % 8 * 100,
    lambda n, m: n // -3 + n % -3 * 100,
    lambda n, m: n // (2 * m + 1) + n % (2 * m + 1) * 100,
    lambda n, m: torch.div(n, 2 * m + 1, rounding_mode="trunc") + torch.fmod(n, 5) * 100,
    lambda n, m: n / 4,
    lambda n, m: (n * 2**40 + m) % 1000003,
    lambda n, m: (n * 6364136223846793005 + 1442695040888963407) >> 45,
    lambda n, m: (n.int() * 1103515245) >> 12,
    lambda n, m: n.to(torch.uint8) * 3 - m.to(torch.uint8),
    lambda n, m: n.to(torch.int8) * 9 + (n * 999).to(torch.int16),
    lambda n, m: (n & 12) + (n | m) + (n ^ 5) + ~n + (n << 3),
    lambda n, m: (1 << (n & 15)) + (n >> (m & 3)) + 2 ** (m & 7) + n**2,
    lambda n, m: n.abs() - torch.minimum(n, m) + n.clamp(-3, 20) * n.sign(),
    lambda n, m: ((n > m) ^ (n % 2 == 0)) + ((n <= 3) & ~(m != 2) | (n >= 40)) * 2,
    lambda n, m: torch.logical_and(n, m > 0).long() + (n > 0) * (m > 0),
]


def by_column(entries):
    """An epilogue that gives `entries[column](value, row)`."""

    def epilogue(value, row, column):
        result = value * 0
        for i, entry in enumerate(entries):
            result = torch.where(column == i, entry(value, row), result)
        return result

    return epilogue


def through_matmul(c, epilogue):
    a, b = (c.new_zeros(size, 8, dtype=torch.bfloat16) for size in c.shape)
    return ck.matmul(a, b.T, c=c, out_dtype=torch.float32, epilogue=epilogue)


@on("cpu", "native")
@pytest.mark.slow
def test_floats_and_their_derivatives(device):
    x = torch.arange(-63, 64, device=device) / 16 + 2**-7
    c, wide = x[:, None].repeat(1, len(FLOATS)).requires_grad_(), x.double()
    found = through_matmul(c, by_column([lambda value, row, f=f: f(value) for f in FLOATS]))
    (slopes,) = torch.autograd.grad(found.sum(), c)
    for i, function in enumerate(FLOATS):
        expected = function(leaf := wide.clone().requires_grad_())
        (slope,) = torch.autograd.grad(expected.sum(), leaf)
        pairs = [found[:, i], slopes[:, i]], [expected.float(), slope.float()]
        torch.testing.assert_close(*pairs, msg=lambda text, i=i: f"entry {i}: {text}")


@on("cpu", "native")
@pytest.mark.slow
def test_integers(device):
    def operands(row):
        return row - 50, row % 11 - 4

    entries = [lambda value, row, f=f: f(*operands(row)).float() for f in INTEGERS]
    found = through_matmul(torch.zeros(101, len(entries), device=device), by_column(entries))
    check_equal(found.cpu(), torch.stack([f(None, torch.arange(101)) for f in entries], 1))


@on("cpu", "native")
@pytest.mark.memcheck
def test_captured_tensors_of_every_dtype(device):
    dtypes = "bool uint8 int8 int16 int64 float16 bfloat16 float64".split()
    tensors = [torch.randint(-99, 99, (9, 3)).to(device, getattr(torch, x)).T for x in dtypes]
    entries = [lambda value, row, x=x: x[-2][row - 15].float() for x in tensors]
    found = through_matmul(torch.zeros(30, len(entries), device=device), by_column(entries))
    inside = (torch.arange(30, device=device) - 15).clamp(-9, 8)
    check_equal(found, torch.stack([x[1, inside].float() for x in tensors], 1))


def masks(device):
    """Each has tiles that intervals settle, and tiles that they do not."""
    ids = (torch.arange(700, device=device) // 150 - 2) * 2**40
    flags = torch.arange(700, device=device) < 400
    return [
        lambda b, h, i, j: ((i - j) // 100 % 3 == 0) | (torch.where(i > 300, -j, i * h) < -500),
        lambda b, h, i, j: ~(ids[i] < ids[j - 350]) & (flags[j] | ((i - 99) * (j - 400) > 9000)),
        lambda b, h, i, j: ((i ^ j) & 256 == 0) & ((j - 0.5 * i).abs() < 200) ^ (i.int() == 64),
    ]


@on("native")
@pytest.mark.parametrize("number", range(3))
def test_intervals_misjudge_no_tile(device, number):
    function, shape = masks(device)[number], [1, 2, 650, 700]
    expected = ck.prepare_mask(function(*indices_of(shape, device)).expand(shape).contiguous())
    found = api.call(evaluate_mask, (expected.bits, shape), mask_mod=function)
    check_equal(found, (expected.bits, expected.cells))


def program_of(function):
    tape, result = api.record("mask_mod", function, torch.zeros(1))
    return api.split([api.text_of(tape, result)], tape.floats, tape.integers, *tape.tensors)[0]


@pytest.mark.parametrize("function", INTEGERS)
@tiers.examples(50)
@given(corner=st.tuples(*[st.integers(0, 200) | st.integers(0, 2**29)] * 2), side=st.integers(1, 6))
def test_every_value_lies_in_its_interval(function, corner, side):
    bound = program_of(lambda b, h, i, j: function(i - 50, j - 4) > 0)
    program, box = parse(bound.text), [torch.arange(first, first + side) for first in corner]
    values = bound.values([torch.tensor(0)] * 2 + [box[0][:, None], box[1]], [program.result])
    hulls = {i: Interval(int(x.min()), int(x.max())) for i, x in values.items()}
    ranges, overflows = ranges_of(program)
    for i, node in enumerate(program.nodes):
        assert node.kind == "float" or hulls[i].within(ranges[i]), node
        if (rule := rule_of(program, i)) and i not in overflows:
            assert hulls[i].within(rule(*[hulls[x] for x in node.inputs])), node


@on("cpu", "native")
def test_a_quotient_that_picks_a_bucket_is_exact(device):
    def entry(value, row):
        return (row * 49.0 / 49.0).floor() + (row / math.pi).long()

    found = through_matmul(torch.zeros(300, 2, device=device), by_column([entry]))
    check_equal(found[:, 0].cpu(), entry(None, torch.arange(300)))
