"""`ck.flash_attention` has the right gradients for every shape, mask and kind of view.

Each dtype, head dim and mode costs compiles, so most tests keep to bf16 and head dim 64.
"""

import math
from dataclasses import replace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import forced_arch
from tests.support.harness import (
    BUDGETS,
    ORDERS,
    VIEWS,
    AttentionCase,
    attention_gradients,
    check_equal,
    check_gradients,
    check_gradients_result,
    clean,
    normal,
    on,
    place,
    poison_free_memory,
)

both_modes = pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "deterministic"])


def draw(case, device):
    """q, k, v, dout and dlse."""
    return [*case.draw(normal, device), *case.draw_incoming(normal, device)]


def check(*tensors, deterministic=False, **options):
    actual = attention_gradients(*tensors, deterministic=deterministic, **options)
    check_gradients_result(actual, *tensors, **options)


@both_modes
@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.full_except(device="mock", causal=True, deterministic=False)
def test_lengths(device, causal, deterministic):
    for lengths in (1, 1), (2, 5), (5, 2), (129, 257), (257, 129), (300, 7), (1, 700), (512, 512):
        case = AttentionCase(*lengths, causal=causal, deterministic=deterministic)
        check_gradients(case.with_enough_values(), device)


@both_modes
@pytest.mark.parametrize("heads, kv_heads", [(7, 1), (6, 2), (14, 2)])
@pytest.mark.full_except(device="mock")
def test_a_group_of_heads_split_among_ctas(device, heads, kv_heads, deterministic):
    case = AttentionCase(77, 150, causal=True, heads=heads, kv_heads=kv_heads)
    check_gradients(replace(case, deterministic=deterministic), device)


@on(*BUDGETS)
@both_modes
def test_key_tiles_that_fill_the_gpu_take_more_of_a_group(device, deterministic):
    sm_count = plans.gpu_for(torch.device(device, 0)).sm_count
    for batch in sm_count // 2, sm_count, 2 * sm_count:  # the last splits no group
        case = AttentionCase(140, 150, causal=True, batch=batch, heads=6, kv_heads=1)
        check_gradients(replace(case, deterministic=deterministic), device)


@pytest.mark.parametrize("order", ORDERS)
def test_gradients_keep_the_order_of_their_inputs(device, order):
    case = AttentionCase(77, 150, heads=3, order=order)
    check_gradients(case, device)
    for i in range(3):
        tensors = draw(case, device)
        tensors[i] = place(tensors[i], ORDERS[order])
        for j, gradient in enumerate(attention_gradients(*tensors)):
            assert gradient.permute(ORDERS[order if i == j else "bshd"]).is_contiguous()


@both_modes
@pytest.mark.parametrize("q_len, k_len", [(130, 150), (300, 7)])
def test_through_the_lse(device, q_len, k_len, deterministic):
    q, k, v, dout, dlse = draw(AttentionCase(q_len, k_len, heads=4, kv_heads=2), device)
    for incoming in (dout, dlse), (None, dlse):
        check(q, k, v, *incoming, causal=True, deterministic=deterministic)


def test_an_infinite_lse_passes_no_gradient(device):
    """What follows an LSE of -inf, such as `logaddexp`, may well send NaN back."""
    *tensors, dlse = draw(AttentionCase(300, 7), device)
    expected = attention_gradients(*tensors, dlse, causal=True, deterministic=True)
    dlse[..., :293] = math.nan
    check_equal(attention_gradients(*tensors, dlse, causal=True, deterministic=True), expected)


@both_modes
@pytest.mark.parametrize("scale", [0, -0.3, 1])
def test_scale(device, scale, deterministic):
    for k_len in 130, 7:
        case = AttentionCase(130, k_len, causal=True, scale=scale, deterministic=deterministic)
        check_gradients(case, device)


@both_modes
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("k_value", [-128, 128])
def test_extreme_logits(device, causal, k_value, deterministic):
    """Scores of ±2^17. At -2^17, a tile's padding, whose scores are 0, has an infinite weight."""
    q, k, v, dout, _ = draw(AttentionCase(130, 300), device)
    options = {"causal": causal, "deterministic": deterministic}
    uniform = attention_gradients(q.zero_(), k.zero_(), v, dout, **options)[2]
    dq, dk, dv = attention_gradients(q.fill_(128), k.fill_(k_value), v, dout, **options)
    assert dq.isfinite().all() and dk.isfinite().all()
    # The weights come from an fp32 LSE, which at this size is rounded to 2^-6, several times.
    torch.testing.assert_close(dv, uniform, rtol=0, atol=2**-4 * uniform.abs().max().item())


def test_nan_outside_the_data(device):
    tensors = draw(AttentionCase(128, 128), device)[:4]
    for length in 32, 64, 96, 48:
        results = []
        for padding in 0, math.nan:
            padded = [t.clone() for t in tensors]
            for tensor in padded:
                tensor[:, length:] = padding
            views = [t[:, :length] for t in padded]
            results.append(attention_gradients(*views, deterministic=True))
            check(*views)
        check_equal(*results)


@pytest.mark.parametrize("size", ["batch", "q_len", "k_len", "heads"])
def test_a_size_of_zero(device, size):
    tensors = draw(replace(AttentionCase(5, 9, kv_heads=2), **{size: 0}), device)
    poison_free_memory(device, *(t.nbytes for t in tensors))
    check_equal(attention_gradients(*tensors), [torch.zeros_like(t) for t in tensors[:3]])


def test_a_head_dim_of_zero(device):
    q, k, v, dout, dlse = draw(AttentionCase(150, 203, 8), device)
    zeros = torch.zeros_like
    for actual, inputs in (
        (attention_gradients(q[..., :0], k[..., :0], v, dout, dlse), (zeros(q), zeros(k), v, dout)),
        (attention_gradients(q, k, v[..., :0], dout[..., :0], dlse), (q, k, zeros(v), zeros(dout))),
    ):
        expected = attention_gradients(*inputs, dlse)
        torch.testing.assert_close(
            actual, [e[..., : a.shape[3]] for a, e in zip(actual, expected, strict=True)]
        )


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_equals_its_copy(device, view):
    for i in range(4):
        tensors = draw(AttentionCase(70, 90), device)
        tensors[i] = VIEWS[view](tensors[i])
        expected = attention_gradients(*map(clean, tensors), causal=True, deterministic=True)
        check_equal(attention_gradients(*tensors, causal=True, deterministic=True), expected)


def test_any_layout_of_the_lse_gradient(device):
    *tensors, dlse = draw(AttentionCase(70, 90), device)
    shifted = torch.cat([dlse.new_zeros(1), dlse.flatten()])[1:].view_as(dlse)
    for view in shifted, place(dlse, (2, 0, 1)), dlse[:1].expand_as(dlse), torch._neg_view(dlse):
        expected = attention_gradients(*tensors, clean(view), deterministic=True)
        check_equal(attention_gradients(*tensors, view, deterministic=True), expected)


@pytest.mark.parametrize("out_slope, lse_slope", [(1, 0), (0, 1), (1, 1), (0, 0)])
def test_gradients_that_autograd_makes(device, out_slope, lse_slope):
    """`sum` sends back one broadcast element, and `sgn` zeros that have no memory."""
    q, k, v, dout, dlse = draw(AttentionCase(70, 90), device)
    incoming = dout.fill_(out_slope), dlse.fill_(lse_slope)
    expected = attention_gradients(q, k, v, *incoming, deterministic=True)
    leaves = [t.requires_grad_() for t in (q, k, v)]
    out, lse = ck.flash_attention(*leaves, deterministic=True, return_lse=True)
    ((out if out_slope else out.sgn()).sum() + (lse if lse_slope else lse.sgn()).sum()).backward()
    check_equal([t.grad for t in leaves], expected)


def test_strides_of_size_one_dimensions_do_not_matter(device):
    tensors = draw(AttentionCase(70, 90, batch=1, heads=1), device)[:4]
    expected = attention_gradients(*tensors, deterministic=True)
    for odd in 0, 1, 3, 2**40 + 1:
        strided = [t.as_strided(t.shape, (odd, 64, odd, 1)) for t in tensors]
        check_equal(attention_gradients(*strided, deterministic=True), expected)


@pytest.mark.parametrize("step", [1, -1])
def test_the_order_of_calls_does_not_matter(device, step):
    plans.PLANS.clear()
    q, k, v, dout, _ = draw(AttentionCase(70, 90), device)
    calls = [
        (q, k, v, dout[:1, :1].expand_as(dout)),
        (q, k[:1].expand_as(k), v, dout),
        (q[:1], k[:1, :, :1], v[:1, :, :1], dout[:1]),
        (q, k, v, dout),
    ]
    for tensors in calls[::step]:
        check(*tensors)


@on(*BUDGETS)
@both_modes
@pytest.mark.parametrize("batch, heads", [(65536, 1), (1, 65537)])
def test_more_batches_or_heads_than_a_grid_dimension(device, batch, heads, deterministic):
    case = AttentionCase(2, 3, 16, causal=True, batch=batch, heads=heads)
    check(*draw(case, device), causal=True, deterministic=deterministic)


@on("native")
def test_offsets_beyond_32_bits(device, big_memory):
    """One test for both architectures, so that its 17 GiB are not needed twice at once."""
    for arch in None, "sm_86":
        with forced_arch(arch):
            check_far_views(device)
            torch.cuda.empty_cache()
            check_large_gradient(device)
            torch.cuda.empty_cache()


def check_far_views(device):
    memory = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device)
    tensors = draw(AttentionCase(129, 129, batch=3, heads=3), device)[:4]
    for strides in (2**30, 64, 2**14, 1), (2**14, 64, 2**30, 1), (2**14, 2**24, 64, 1):
        far = [
            memory.as_strided(t.shape, strides, i * 2**16).copy_(t) for i, t in enumerate(tensors)
        ]
        for deterministic in False, True:
            check_gradients_result(attention_gradients(*far, deterministic=deterministic), *tensors)


def check_large_gradient(device):
    tensors = draw(AttentionCase(1024, 9, batch=1, heads=8), device)[:4]
    results = attention_gradients(*(t.expand(4100, -1, -1, -1) for t in tensors))
    for batch in 0, -1:
        check_gradients_result([t[batch][None] for t in results], *tensors)


@on(*BUDGETS)
@both_modes
def test_memory_is_linear_in_the_length(device, deterministic):
    for length in 4096, 16384:
        tensors = draw(AttentionCase(length, length, batch=1, heads=4, kv_heads=2), device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        attention_gradients(*tensors, causal=True, deterministic=deterministic)
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        # The output, 2 of gradients, 2 of dQ in fp32, 2 of dK and dV by query head, and statistics.
        assert peak - before <= 8 * tensors[0].nbytes


@on(*BUDGETS)
@both_modes
def test_repeats_beside_a_competing_stream(device, deterministic):
    """Bit-equal if deterministic. If not, only the order of dQ's fp32 sums may change."""
    tensors = draw(AttentionCase(600, 700, batch=4, heads=16, kv_heads=8), device)
    options = {"causal": True, "deterministic": deterministic}
    first, noise = attention_gradients(*tensors, **options), torch.zeros(2**22, device=device)
    one_ulp = 2**-7 * first[0].abs().float() + 2**-16
    differs = torch.zeros((), dtype=torch.bool, device=device)
    competitor = torch.cuda.Stream()
    torch.cuda.synchronize()
    for _ in range(1000):
        with torch.cuda.stream(competitor):
            noise.add_(1)
        dq, dk, dv = attention_gradients(*tensors, **options)
        same = dq == first[0] if deterministic else (dq - first[0]).abs() <= one_ulp
        differs |= ~same.all() | ((dk != first[1]) | (dv != first[2])).any()
    torch.cuda.synchronize()
    assert not differs


@pytest.mark.memcheck
@on("mock", "native", "sm_86")
@pytest.mark.slow
def test_ragged_shapes_that_end_with_their_allocation(device):
    for case in (
        AttentionCase(150, 203, 56, causal=True, heads=4, kv_heads=2),
        AttentionCase(300, 7, 64, causal=True, order="bhsd", deterministic=True),
        AttentionCase(1, 1, 64),
        AttentionCase(77, 203, 120, causal="top_left"),
        AttentionCase(150, 203, 248, causal=True),
    ):
        check_gradients(replace(case, guard=0), device)
