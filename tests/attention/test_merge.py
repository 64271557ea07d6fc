"""`ck.merge_attention` and its gradients. One set of kernels serves every architecture."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import cute_kernels as ck
from cute_kernels.attention.kernels.config import MergeKernel
from cute_kernels.attention.merge import MAX_SEPARATE
from cute_kernels.runtime import plans
from cute_kernels.runtime.compiler import build
from tests.support.harness import (
    ORDERS,
    VIEWS,
    AttentionCase,
    check_attention_result,
    check_equal,
    check_gradients_result,
    clean,
    gradients,
    normal,
    on,
    place,
    poison_free_memory,
)

everywhere = on("cpu", "mock", "native")


def draw(device, parts=2, shape=(2, 37, 3, 64), dtype=torch.bfloat16):
    """(outs, lses), both stacked, and (dout, dlse)."""
    *batch, seq, heads, _ = shape
    outs = normal(parts + 1, *shape, dtype=dtype, device=device)
    lses = normal(parts + 1, *batch, heads, seq, dtype=torch.float32, device=device)
    return (outs[:-1], 3 * lses[:-1]), (outs[-1], lses[-1])


def separately(outs, lses):
    return ck.merge_attention(outs.unbind(), lses.unbind())


both_forms = pytest.mark.parametrize("merge", [ck.merge_attention, separately])


def results_and_gradients(merge, inputs, incoming):
    poison_free_memory(inputs[0].device, *(t.nbytes for t in (*inputs, *incoming)))
    return [*merge(*inputs), *gradients(merge, inputs, incoming)]


def check(merge, inputs, incoming):
    """Each result is the exact one rounded once, give or take the error of fp32 arithmetic."""
    actual = results_and_gradients(merge, inputs, incoming)
    wide = ([t.double() for t in tensors] for tensors in (inputs, incoming))
    exact = results_and_gradients(ck.reference.merge_attention, *wide)
    dots = max(inputs[0].shape[-1], 1) ** 0.5  # the size of the terms in an LSE's gradient
    for result, value, like, size in zip(actual, exact, incoming * 2, (1, 1, 1, dots), strict=True):
        assert result.dtype == like.dtype
        rtol = torch.finfo(result.dtype).eps / 2
        torch.testing.assert_close(result.double(), value, rtol=rtol, atol=2**-18 * size)


@everywhere
@both_forms
@pytest.mark.parametrize("parts", [1, 2, MAX_SEPARATE, MAX_SEPARATE + 1, 33])
def test_any_number_of_parts(device, merge, parts):
    check(merge, *draw(device, parts))
    check(merge, *draw(device, parts, shape=(45, 5, 64)))


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_any_head_dim(device, dtype):
    for dim in 0, 1, 3, 4, 8, 17, 72, 128, 255, 576:
        check(ck.merge_attention, *draw(device, 3, (2, 7, 3, dim), dtype))


@everywhere
@pytest.mark.parametrize("causal", [False, "top_left"])
def test_attention_in_parts_equals_the_whole(device, causal):
    """When causal, the first 70 queries see nothing of the second part."""

    def in_parts(q, k, v):
        attend = partial(ck.flash_attention, q, return_lse=True)
        first = attend(k[:, :70], v[:, :70], causal=causal)
        second = attend(k[:, 70:], v[:, 70:], causal=bool(causal))
        return ck.merge_attention(*zip(first, second, strict=True))

    case = AttentionCase(200, 200, heads=4, kv_heads=2)
    inputs, incoming = case.draw(normal, device), case.draw_incoming(normal, device)
    check_attention_result(*in_parts(*inputs), *inputs, causal)
    check_gradients_result(gradients(in_parts, inputs, incoming), *inputs, *incoming, causal)


@everywhere
@both_forms
def test_a_part_whose_lse_is_minus_infinity_is_ignored(device, merge):
    (outs, lses), (dout, dlse) = draw(device, 4)
    absent = (torch.rand(lses.shape) < 0.6).to(device)
    absent[..., 0] = True
    blind = absent.all(0)
    lses[absent], outs[absent.mT], dlse[blind] = -math.inf, math.nan, math.nan
    check(merge, (outs, lses), (dout, dlse))
    out, lse, douts, dlses = results_and_gradients(merge, (outs, lses), (dout, dlse))
    assert not out[blind.mT].any() and (lse[blind] == -math.inf).all()
    assert not douts[absent.mT].any() and not dlses[absent].any()


@everywhere
def test_a_lone_part_passes_unchanged(device):
    (outs, lses), incoming = draw(device)
    lses[1] = -math.inf
    out, lse, douts, dlses = results_and_gradients(separately, (outs, lses), incoming)
    check_equal([out, lse, douts[0], dlses[0]], [outs[0], lses[0], *incoming])


@everywhere
@pytest.mark.parametrize("value", [1e11, -1e11, 3e38, -3e38])
def test_equal_huge_lses_give_the_mean(device, value):
    (outs, lses), incoming = draw(device)
    expected = results_and_gradients(separately, (outs, lses.zero_()), incoming)
    out, lse, douts, _ = results_and_gradients(separately, (outs, lses.fill_(value)), incoming)
    check_equal([out, lse, douts], [expected[0], lses[0], expected[2]])


@everywhere
def test_a_nan_lse_is_not_hidden(device):
    outs, lses = draw(device)[0]
    lses[0, 1, 2, 3] = math.nan
    out, lse = ck.merge_attention(outs, lses)
    assert out[1, 3, 2].isnan().all() and lse.isnan().nonzero().tolist() == [[1, 2, 3]]


@everywhere
@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    def merge(first, second, first_lse, second_lse):
        return ck.merge_attention([first, second], [first_lse, second_lse])

    for i in range(6):
        (outs, lses), incoming = draw(device)
        tensors = [*outs, *lses, *incoming]
        is_lse = tensors[i].ndim == 3
        tensors[i] = VIEWS[view](tensors[i][None])[0] if is_lse else VIEWS[view](tensors[i])
        copies = list(map(clean, tensors))
        # Scalars and vectors sum a row's products in different orders.
        torch.testing.assert_close(
            results_and_gradients(merge, tensors[:4], tensors[4:]),
            results_and_gradients(merge, copies[:4], copies[4:]),
        )


@everywhere
def test_gradients_that_autograd_makes(device):
    inputs, (dout, dlse) = draw(device)
    expected = gradients(ck.merge_attention, inputs, (dout.fill_(1), dlse.zero_()))
    for also in lambda lse: 0, lambda lse: lse.sgn().sum():
        out, lse = ck.merge_attention(*(t.requires_grad_() for t in inputs))
        torch.testing.assert_close(torch.autograd.grad(out.sum() + also(lse), inputs), expected)


@everywhere
@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8), (2, 5, 0, 8), (0, 2, 8)], ids=str)
def test_a_size_of_zero(device, shape):
    check(separately, *draw(device, 2, shape))


@everywhere
def test_a_stack_of_no_parts(device):
    inputs, (dout, dlse) = draw(device, 0)
    expected = [torch.zeros_like(dout), torch.full_like(dlse, -math.inf), *inputs]
    check_equal(results_and_gradients(ck.merge_attention, inputs, (dout, dlse)), expected)


def test_addressable_parts_are_read_in_place_as_vectors(launches):
    outs, lses = draw("cpu")[0]
    parts = [place(outs[0], ORDERS["bhsd"]), outs[1], place(lses[0], (2, 0, 1), shift=1), lses[1]]
    out, _ = ck.merge_attention(parts[:2], parts[2:])
    assert launches[0].config.vectors
    assert launches[0].pointers[:4] == [t.data_ptr() for t in parts]
    assert out.permute(ORDERS["bhsd"]).is_contiguous()
    check_equal(ck.merge_attention(parts[:2], lses), ck.merge_attention(outs, parts[2:]))


@on("native")
def test_offsets_beyond_32_bits_and_many_rows(device, big_memory):
    (outs, lses), incoming = draw(device, 3, (70000, 1, 2, 8))
    memory = torch.empty(2**31 + 2**21, dtype=torch.bfloat16, device=device)
    far = memory.as_strided(outs.shape, (2**30, *outs.stride()[1:])).copy_(outs)
    check(ck.merge_attention, (far, lses), incoming)


@pytest.mark.memcheck
@on("mock", "native")
def test_ragged_shapes_that_end_with_their_allocation(device):
    for shape in (1, 1, 1, 8), (3, 7, 3, 72), (5, 3, 13):
        inputs, incoming = draw(device, 2, shape)
        check(ck.merge_attention, *([clean(t) for t in group] for group in (inputs, incoming)))


# With the rest of PyTorch.


@on("mock", "native")
@both_forms
@pytest.mark.full
def test_compile(device, merge):
    torch.compiler.reset()
    compiled = torch.compile(merge, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in (2, 37, 3, 64), (45, 5, 64):
        call = draw(device, 2, shape)
        check_equal(results_and_gradients(compiled, *call), results_and_gradients(merge, *call))


@on("native")
def test_graph_replay(device):
    inputs, incoming = draw(device)
    results_and_gradients(separately, inputs, incoming)
    graph = torch.cuda.CUDAGraph()
    plans.PLANS.clear()
    with torch.cuda.graph(graph):
        results = results_and_gradients(separately, inputs, incoming)
    for tensor, fresh in zip(inputs, draw(device)[0], strict=True):
        tensor.copy_(fresh)
    graph.replay()
    check_equal(results, results_and_gradients(separately, inputs, incoming))


def test_other_derivatives_raise():
    outs, lses = draw("cpu")[0]
    with forward_ad.dual_level(), pytest.raises(ValueError, match=r"lses\[0\] has a forward-mode"):
        separately(outs, forward_ad.make_dual(lses, lses))
    out, _ = ck.merge_attention(outs, lses.requires_grad_())
    (dlses,) = torch.autograd.grad(out.sum(), lses, create_graph=True)
    with pytest.raises(NotImplementedError, match="merge_attention has no second derivative"):
        dlses.sum().backward()


OUT, LSE = torch.zeros(2, 5, 3, 8), torch.zeros(2, 3, 5)


@pytest.mark.parametrize(
    "outs, lses, error, message",
    [
        ([], [], ValueError, "outs is empty"),
        ([OUT], None, TypeError, "lses must be a tensor or a sequence"),
        ([OUT, None], [LSE, LSE], TypeError, r"outs\[1\] must be a torch.Tensor"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] is \(1, 5, 3, 8\)"),
        ([OUT, OUT.half()], [LSE, LSE], ValueError, r"outs\[1\] is .* torch.float16"),
        ([OUT, OUT], [LSE], ValueError, "outs has 2 parts but lses has 1"),
        (torch.stack([OUT] * 3), [LSE, LSE], ValueError, "outs has 3 parts but lses has 2"),
        ([OUT], [LSE.mT], ValueError, r"must have shape \(2, 3, 5\), not \(2, 5, 3\)"),
        (OUT[0], LSE[0], ValueError, r"must be \(batch, seq, heads, dim\) or"),
        ([OUT.int()], [LSE], TypeError, "outs is torch.int32"),
        ([OUT], [LSE.half()], TypeError, "lses is torch.float16"),
        ([OUT], [LSE.to("meta")], ValueError, "lses on meta"),
    ],
)
def test_bad_call(launches, outs, lses, error, message):
    with pytest.raises(error, match=message):
        ck.merge_attention(outs, lses)
    assert not launches


@pytest.mark.parametrize("backward", [False, True])
def test_builds(backward):
    """Needs no GPU."""
    variants = [("bfloat16", 2, True), ("float16", 1, False), ("float32", MAX_SEPARATE, True)]
    for variant, target in zip(variants, ["sm_90a", "sm_80", "sm_89"], strict=True):
        config = MergeKernel(*variant, backward)
        built = build(config, target)
        assert built.resources.spill_bytes == 0
        assert ("ld.global.v4" in built.ptx) == ("st.global.v4" in built.ptx) == config.vectors
