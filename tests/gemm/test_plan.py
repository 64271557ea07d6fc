"""The planner meets the kernel's contract for any strides, and copies no more than it must."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.runtime.layout import Layout
from tests.support import mock_kernels, strategies
from tests.support.harness import check_equal, check_exact_product, check_guards, integers
from tests.support.tiers import examples

sizes = st.sampled_from([1, 2, 3, 8, 9, 16])


@st.composite
def shapes(draw):
    batch = draw(st.lists(st.integers(1, 3), max_size=4))
    m, n, k = draw(sizes), draw(sizes), draw(sizes)

    def operand(*matrix):
        if draw(st.integers(0, 7)) == 7:
            return (k,)
        own = batch[draw(st.integers(0, len(batch))) :]
        return (*(draw(st.sampled_from([size, size, 1])) for size in own), *matrix)

    return operand(m, k), operand(k, n)


@examples(1000)
@given(shapes(), st.sampled_from([torch.bfloat16, torch.float32]), st.booleans(), st.data())
def test_any_call(shapes, dtype, with_out, data):
    torch.manual_seed(0)
    a, b = (data.draw(strategies.inputs(shape)) for shape in shapes)
    shape = (a.float() @ b.float()).shape
    out = data.draw(strategies.outputs(shape, dtype)) if with_out else None
    with mock_kernels.installed() as launches:
        result = ck.matmul(a, b, out=out, out_dtype=dtype)
    assert len(launches) == 1 and result.dtype == dtype
    check_exact_product(result, a, b)
    if with_out:
        check_guards(out)
    else:
        assert result.is_contiguous()


dtypes = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


@st.composite
def addends(draw, shape):
    """None, or a tensor that broadcasts to `shape`."""
    own = [draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, len(shape))) :]]
    return draw(st.one_of(strategies.inputs(own, draw(dtypes)), st.none()))


def widened(tensor):
    return None if tensor is None else tensor.detach().double().requires_grad_()


@examples(500)
@given(shapes(), st.booleans(), st.sampled_from([None, "relu"]), st.data())
def test_any_epilogue(shapes, empty, activation, data):
    torch.manual_seed(0)
    a, b = (data.draw(strategies.inputs(shape)) for shape in shapes)
    if empty:
        a, b = a[..., :0], b.narrow(-min(b.ndim, 2), 0, 0)
    shape = (a.float() @ b.float()).shape
    out = data.draw(strategies.outputs(shape, torch.float32)).fill_(3)
    c = data.draw(st.one_of(addends(shape), st.just(out)))
    alpha, beta = data.draw(st.sampled_from([(1, 1), (2, -1), (1, 0)]))
    options = {"c": c, "bias": data.draw(addends(shape[-1:])), "alpha": alpha, "beta": beta}
    expected = ck.reference.matmul(a.float(), b.float(), activation=activation, **options)
    with mock_kernels.installed() as launches:
        ck.matmul(a, b, activation=activation, out=out, **options)
    assert len(launches) == 1
    check_equal(out, expected)
    check_guards(out)


@examples(300)
@given(st.lists(st.integers(1, 3), max_size=3), sizes, sizes, st.data())
def test_any_gated_call(batch, n, k, data):
    torch.manual_seed(0)
    x, weight = (data.draw(strategies.inputs(shape)) for shape in ((*batch, k), (2 * n, k)))
    bias = data.draw(addends((2 * n,)))
    with mock_kernels.installed() as launches:
        result = ck.linear(x, weight, bias, activation="swiglu")
    assert len(launches) == 1 and result.is_contiguous()
    torch.testing.assert_close(result, ck.reference.linear(x, weight, bias, activation="swiglu"))


@examples(400)
@given(shapes(), st.data())
def test_any_gradient(shapes, data):
    torch.manual_seed(0)
    a, b = (data.draw(strategies.inputs(shape)) for shape in shapes)
    shape = (a.float() @ b.float()).shape
    inputs = [a, b, data.draw(addends(shape)), data.draw(addends(shape[-1:]))]
    dy = data.draw(strategies.inputs(shape))

    def gradients(matmul, a, b, c, bias):
        leaves = [x.requires_grad_() for x in (a, b, c, bias) if x is not None]
        y = matmul(a, b, c=c, bias=bias, alpha=2, beta=-1)
        return leaves, torch.autograd.grad(y, leaves, dy.to(y.dtype))

    _, expected = gradients(ck.reference.matmul, *map(widened, inputs))
    with mock_kernels.installed():
        leaves, results = gradients(ck.matmul, *inputs)
    check_equal(list(results), [x.to(leaf.dtype) for x, leaf in zip(expected, leaves, strict=True)])


@examples(500)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4))
def test_self_overlap_agrees_with_brute_force(dims):
    layout = Layout(tuple(size for size, _ in dims), tuple(stride for _, stride in dims))
    steps = ([i * stride for i in range(size)] for size, stride in dims)
    offsets = [sum(parts) for parts in itertools.product(*steps)]
    assert layout.overlaps_itself() == (len(set(offsets)) < len(offsets))
    assert layout.span == max(offsets, default=-1) + 1


def t(*shape):
    return integers(*shape, device="cpu")


def heads_first(*shape):
    return t(*shape).transpose(1, 2)


# a, b, out, the shape of the kernel's output, and which of the three are repacked.
CALLS = {
    "linear": (t(5, 16), t(24, 16).T, t(5, 24), (5, 24), ""),
    "column slice": (t(5, 64)[:, 8:21], t(13, 24), t(5, 64)[:, 8:32], (5, 24), ""),
    "column-major out": (t(8, 16), t(16, 24), t(24, 8).T, (8, 24), ""),
    "matrix times vector": (t(5, 16), t(16), t(5), (5, 1), ""),
    "batches fold into rows": (t(2, 3, 5, 16), t(16, 24), t(2, 3, 5, 24), (30, 24), ""),
    "an expanded b folds too": (t(3, 5, 16), t(16, 8).expand(3, 16, 8), t(3, 5, 8), (15, 8), ""),
    "last token": (t(3, 5, 16)[:, -1:], t(16, 8), t(3, 1, 8), (3, 8), ""),
    "rows that cannot fold": (t(3, 9, 16)[:, :5], t(16, 8), t(3, 5, 8), (1, 3, 5, 8), ""),
    "a batch of one": (t(1, 1, 5, 16), t(1, 16, 8), t(1, 1, 5, 8), (5, 8), ""),
    "bshd": (t(2, 7, 5, 16), heads_first(2, 16, 7, 8), heads_first(2, 5, 7, 8), (2, 7, 5, 8), ""),
    "batches merge": (t(2, 3, 4, 5, 8), t(2, 3, 4, 8, 8), t(2, 3, 4, 5, 8), (1, 24, 5, 8), ""),
    "grouped heads": (t(2, 3, 4, 5, 8), t(2, 3, 1, 8, 8), t(2, 3, 4, 5, 8), (1, 6, 20, 8), ""),
    "three batches": (t(2, 1, 4, 64, 8), t(3, 1, 8, 8), t(2, 3, 4, 64, 8), (2, 3, 256, 8), ""),
    "the smaller side expands": (
        t(2, 3, 4, 1, 8)[:, :1],
        t(2, 3, 4, 8, 64),
        t(2, 3, 4, 1, 64),
        (1, 24, 1, 64),
        "a",
    ),
    "odd K": (t(5, 13), t(13, 8), t(5, 8), (5, 8), "a"),
    "odd N": (t(5, 16), t(13, 16).T, t(5, 13), (5, 13), ""),
    "stepped out": (t(5, 16), t(16, 8), t(5, 17)[:, 1::2], (5, 8), ""),
    "misaligned b": (t(5, 16), t(129)[1:].view(16, 8), t(5, 8), (5, 8), "b"),
}


@pytest.mark.parametrize("name", CALLS)
def test_what_is_launched(launches, name):
    a, b, out, shape, repacked = CALLS[name]
    ck.matmul(a, b, out=out)
    check_exact_product(out, a, b)
    (launch,) = launches
    assert launch.shapes[2] == shape
    tensors = {"a": a, "b": b, "out": out}
    assert [
        n for n, x in tensors.items() if x.data_ptr() not in launch.pointers
    ] == repacked.split()


def test_a_broadcast_operand_is_repacked_once(launches, monkeypatch):
    allocated, allocate = [], torch.Tensor.new_empty_strided

    def spy(tensor, shape, *args, **options):
        allocated.append(shape)
        return allocate(tensor, shape, *args, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty_strided", spy)
    ck.matmul(t(5, 13).expand(100, 5, 13), t(100, 13, 8))
    assert allocated == [(100, 5, 8), (1, 5, 13)]


@pytest.mark.parametrize(
    "out, order, aligned",
    [
        (t(8, 16), "rows", True),
        (t(16, 8).T, "cols", True),
        (t(8, 17)[:, :16], "rows", False),
        (t(8, 24)[:, 1:17], "rows", False),
        (t(16, 9)[:, :8].T, "cols", False),
        (t(8, 32)[:, ::2], "none", False),
    ],
)
def test_the_kernel_is_told_the_layout_of_out(launches, out, order, aligned):
    ck.matmul(t(8, 8), t(8, 16), out=out)
    assert (launches[0].config.out_order, launches[0].config.out_aligned) == (order, aligned)


def test_only_c_itself_is_overwritten_in_place(launches):
    a, b, memory = t(8, 8), t(8, 8), t(9, 8)
    out = memory[:8]
    for options, in_place in [
        ({"c": out}, True),
        ({"c": out.T, "beta": 0}, True),
        ({"c": out.T}, False),
        ({"c": out[0]}, False),
        ({"c": memory[1:]}, False),
        ({"bias": out[3]}, False),
        ({"bias": memory[8]}, True),
    ]:
        expected = ck.reference.matmul(a, b, **options)
        check_equal(ck.matmul(a, b, out=out, **options), expected)
        assert (launches[-1].pointers[2] == out.data_ptr()) == in_place


def test_the_backward_of_a_layer_copies_nothing(launches):
    x, weight, bias = (v.requires_grad_() for v in (t(3, 5, 16), t(24, 16), t(24)))
    dy = t(3, 5, 24)
    ck.linear(x, weight, bias).backward(dy)
    _, for_bias, for_x, for_weight = launches
    assert for_bias.pointers[1:] == [dy.data_ptr(), bias.grad.data_ptr()]
    assert for_x.pointers == [v.data_ptr() for v in (dy, weight, x.grad)]
    assert for_weight.pointers == [v.data_ptr() for v in (x, dy, weight.grad)]
    assert for_weight.config.k == 15


def test_odd_rows_of_a_gradient_are_padded_once(launches):
    x, weight = t(8, 16).requires_grad_(), t(13, 16).requires_grad_()
    ck.linear(x, weight).backward(t(8, 13))
    assert launches[1].pointers[0] == launches[2].pointers[1]
