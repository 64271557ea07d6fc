"""`grouped_matmul` against a loop in fp64, forward and backward."""

from itertools import accumulate, pairwise

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import (
    E4M3,
    E5M2,
    Quantized,
    check_equal,
    check_real_product,
    integers,
    normal,
    on,
    place,
    poison_free_memory,
    quantized,
)

everywhere = on("cpu", "mock", "native", "sm_86")
host_side = on("cpu", "mock", "native")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMS = ["rows", "depth", "columns"]
EXPERTS = [162, 0, 2577, 446, 0, 83]
UNALIGNED = [0, 1, 7, 129, 0, 0, 64, 3, 255, 0]
SPARE = 37  # lines past the last end


def ends(sizes, device):
    return place(torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=device))


def shapes(form, sizes, m=136, n=72, k=200):
    groups, total = len(sizes), sum(sizes) + SPARE
    return {
        "rows": [(total, k), (groups, k, n)],
        "depth": [(m, total), (total, n)],
        "columns": [(groups, m, k), (k, total)],
        "batches": [(groups, m, k), (groups, k, n)],
    }[form]


def by_columns(x, **options):
    return place(x.mT, **options).mT


def placed(a, b, **options):
    """As a layer has them: K is innermost, unless it is what the offsets cut."""
    if a.ndim == b.ndim == 2 and a.itemsize > 1:
        return by_columns(a, **options), place(b, **options)
    return place(a, **options), by_columns(b, **options)


def pieces(out, a, b, sizes):
    """Each group's result and operands, and what belongs to no group."""
    parts = [slice(*pair) for pair in pairwise([0, *accumulate(sizes)])]
    if a.ndim == b.ndim == 3:
        return list(zip(out, a, b, strict=True)), out[:0]
    if b.ndim == 3:
        return [(out[p], a[p], b[g]) for g, p in enumerate(parts)], out[sum(sizes) :]
    if a.ndim == 3:
        return [(out[:, p], a[g], b[:, p]) for g, p in enumerate(parts)], out[:, sum(sizes) :]
    return [(out[g], a[:, p], b[p]) for g, p in enumerate(parts)], out[:0]


def check_groups(out, a, b, sizes, exact, bias=None, rounds=False):
    """`a` and `b` are `Quantized`. Each group is judged alone, so a long one hides no short one."""
    groups, rest = pieces(out, a.real(), b.real(), sizes)
    dtypes = a.values.dtype, b.values.dtype
    for g, (result, left, right) in enumerate(groups):
        own = None if bias is None else bias.expand(len(sizes), -1)[g]
        check_real_product(result, left, right, dtypes, exact, rounds, own)
    check_equal(rest, torch.zeros_like(rest))


def check_grouped(form, sizes, device, dtypes=(BF16, BF16), scales=(None, None), **options):
    with_bias, rounds = options.pop("bias", False), options.pop("rounds", False)
    guard = options.pop("guard", 4096)
    for draw in integers, normal:
        a, b = (
            quantized(draw, shape, dtype, device, scale)
            for shape, dtype, scale in zip(shapes(form, sizes), dtypes, scales, strict=True)
        )
        bias = place(draw(len(sizes), 72, device=device), guard=guard) if with_bias else None
        scale_a, scale_b = (
            x if x is None or not x.ndim else place(x, guard=guard) for x in (a.scale, b.scale)
        )
        offs = None if form == "batches" else ends(sizes, device)
        operands = placed(a.values, b.values, guard=guard)
        poison_free_memory(device, 2**19, 2**21)
        out = ck.grouped_matmul(
            *operands, offs, scale_a=scale_a, scale_b=scale_b, bias=bias, **options
        )
        assert out.is_contiguous()
        check_groups(out, a, b, sizes, draw is integers, bias, rounds)


@everywhere
@pytest.mark.parametrize("form", FORMS)
def test_empty_and_unaligned_groups(device, form):
    for sizes in UNALIGNED, [0] * 10, [459]:
        check_grouped(form, sizes, device)


@everywhere
def test_more_groups_than_lanes(device):
    for groups in 100, 130, 1100:  # the last two have a table
        check_grouped("rows", torch.randint(0, 7, (groups,)).tolist(), device)


@everywhere
@pytest.mark.memcheck
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_fp16_with_a_bias_and_an_fp32_result(device, form):
    check_grouped(form, UNALIGNED, device, (FP16, FP16), bias=True, out_dtype=FP32, guard=0)


@everywhere
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "form, dtypes, scales",
    [
        ("rows", (E4M3, E4M3), [(1, None), (None, 1)]),
        ("rows", (E4M3, E4M3), [(1, 128), (128, 128)]),
        ("depth", (E5M2, E4M3), [(1, 128), (128, 1)]),
    ],
    ids=["row scales", "block scales", "depth"],
)
def test_scaled_fp8(device, form, dtypes, scales):
    check_grouped(form, UNALIGNED, device, dtypes, scales, guard=0)


@host_side
@pytest.mark.parametrize(
    "form, dtypes, scales, options",
    [
        ("rows", (torch.int8, torch.int8), [(128, None), ()], {}),
        ("rows", (BF16, torch.int8), [None, (None, 1)], {"rounds": True}),
        ("columns", (BF16, E4M3), [None, (1, None)], {"rounds": True}),
        ("batches", (E4M3, E4M3), [(1, None), (None, 1)], {"bias": True}),
    ],
    ids=["int8", "mixed", "mixed columns", "batches"],
)
def test_other_scaled_groups(device, form, dtypes, scales, options):
    check_grouped(form, UNALIGNED, device, dtypes, scales, **options)


@on("cpu", "mock")
@pytest.mark.parametrize("form", [*FORMS, "batches"])
@pytest.mark.parametrize("scales", [[(), (128, 128)], [(1, 1), (None, None)]], ids=str)
def test_every_form_takes_scales(device, form, scales):
    check_grouped(form, [130, 0, 9], device, (E4M3, E5M2), scales, rounds=scales[0] == (1, 1))


@everywhere
@pytest.mark.parametrize("k_major", [False, True])
def test_nan_stays_in_its_group(device, k_major):
    a, b = (integers(*shape, device=device) for shape in shapes("depth", UNALIGNED))
    for part in slice(1, 8), slice(201, 204), slice(-SPARE, None):
        a[:, part] = b[part] = torch.nan
    operands = (place(a), by_columns(b)) if k_major else placed(a, b)
    out = ck.grouped_matmul(*operands, ends(UNALIGNED, device))
    for g, (result, left, right) in enumerate(pieces(out, a.double(), b.double(), UNALIGNED)[0]):
        check_equal(result, (left @ right).to(BF16), equal_nan=g in (2, 7))


@on("mock", "native", "sm_86")
@pytest.mark.memcheck
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_wrong_offsets_touch_nothing_outside(device, form):
    a, b = placed(*(integers(*shape, device=device) for shape in shapes(form, UNALIGNED)))

    def product(*offs):
        return ck.grouped_matmul(a, b, torch.tensor(offs, dtype=torch.int32, device=device))

    # A read outside would bring in NaN. Rows that such groups skip may hold anything.
    unordered = product(-5, 2**31 - 1, 3, -(2**31), 400, 100, 497, 0, 2**30, 10**6)
    assert form == "rows" or unordered.isfinite().all()
    clamped = product(-(2**31), -5, 0, 3, 100, 400, 497, 10**6, 2**30, 2**31 - 1)
    sizes = [0, 0, 0, 3, 97, 300, sum(UNALIGNED) + SPARE - 400, 0, 0, 0]
    check_groups(clamped, Quantized(a), Quantized(b), sizes, exact=True)


@host_side
@pytest.mark.parametrize("form", FORMS)
def test_any_strides_and_int64_offsets(device, form):
    a, b = (integers(*shape, device=device) for shape in shapes(form, UNALIGNED))
    offs = ends(UNALIGNED, device).repeat_interleave(2)[::2]
    for operands, given in (placed(a, b, shift=1), offs), (placed(a, b), offs.long()):
        out = ck.grouped_matmul(*operands, given)
        check_groups(out, Quantized(a), Quantized(b), UNALIGNED, exact=True)


@on("cpu", "mock")
@pytest.mark.parametrize("form", [*FORMS, "batches"])
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_sizes_of_0_and_1(device, form, dtype):
    for sizes in [], [1], [3, 0]:
        for size in ({name: count} for name in "mnk" for count in (0, 1)):
            a, b = (quantized(integers, x, dtype, device) for x in shapes(form, sizes, **size))
            bias = None if form == "columns" else integers(b.values.shape[-1], device=device)
            offs = None if form == "batches" else torch.tensor(sizes, dtype=torch.int32).cumsum(0)
            out = ck.grouped_matmul(a.values, b.values, offs, bias=bias)
            check_groups(out, a, b, sizes, True, bias)


@on("cpu", "mock")
def test_no_tokens_at_all(device):
    x, weight = (integers(*shape, device=device).requires_grad_() for shape in [(0, 8), (3, 8, 16)])
    ck.grouped_matmul(x, weight, ends([0, 0, 0], device)).sum().backward()
    check_equal(weight.grad, torch.zeros_like(weight))


# Gradients.


def check_grouped_gradients(form, sizes, device, bias_rows=0, out_dtype=None):
    offs = None if form == "batches" else ends(sizes, device)
    for draw in integers, normal:
        a, b = placed(*(draw(*shape, device=device) for shape in shapes(form, sizes)))
        bias = draw(bias_rows, 72, device=device) if bias_rows else None
        leaves = [x.requires_grad_() for x in (a, b, bias) if x is not None]
        out = ck.grouped_matmul(a, b, offs, bias=bias, out_dtype=out_dtype)
        dy = place(draw(*out.shape, device=device).to(out.dtype))
        pieces(dy, a, b, sizes)[1].fill_(torch.nan)
        poison_free_memory(device, 2**19, 2**21)
        da, db, *dbias = torch.autograd.grad(out, leaves, dy)
        a, b, exact = a.detach(), b.detach(), draw is integers
        check_groups(da, Quantized(dy.to(BF16)), Quantized(b.mT), sizes, exact)
        check_groups(db, Quantized(a.mT), Quantized(dy.to(BF16)), sizes, exact)
        assert all((x.stride(-1) == 1) == (y.stride(-1) == 1) for x, y in [(a, da), (b, db)])
        if dbias and exact:
            sums = torch.stack([x.double().sum(0) for x, *_ in pieces(dy, a, b, sizes)[0]])
            check_equal(dbias[0], sums.sum_to_size(bias.shape).to(BF16))
    return da, db


@everywhere
def test_an_expert_without_tokens_has_gradient_0(device):
    _, dweight = check_grouped_gradients("rows", EXPERTS, device, bias_rows=len(EXPERTS))
    assert not dweight[1].any() and not dweight[4].any()


@host_side
@pytest.mark.parametrize("form", ["depth", "columns"])
def test_gradients_of_the_other_forms(device, form):
    check_grouped_gradients(form, UNALIGNED, device)


@on("cpu", "mock")
@pytest.mark.parametrize("form", ["rows", "depth", "batches"])
@pytest.mark.parametrize("bias_rows", [1, 3])
def test_gradients_with_a_bias_and_an_fp32_result(device, form, bias_rows):
    check_grouped_gradients(form, [9, 0, 30], device, bias_rows, FP32)


@pytest.mark.parametrize("form", [*FORMS, "batches"])
def test_first_and_second_derivatives_by_finite_differences(form):
    sizes = shapes(form, [2, 0, 3], m=2, n=2, k=2)
    inputs = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in (*sizes, (2,))]
    offs = None if form == "batches" else ends([2, 0, 3], "cpu")

    def product(a, b, bias):
        return ck.grouped_matmul(a, b, offs, bias=None if form == "columns" else bias)

    assert torch.autograd.gradcheck(product, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)
