"""`ck.flash_attention` gives the right answer for every shape, mask and kind of view."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime.plans import PLANS
from tests.support.harness import (
    BUDGETS,
    ORDERS,
    VIEWS,
    AttentionCase,
    check_attention,
    check_attention_result,
    check_equal,
    integers,
    normal,
    on,
    place,
    poison_free_memory,
    visible_keys,
)

MASKS = [False, True, "top_left"]


def check(q, k, v, **options):
    out, lse = ck.flash_attention(q, k, v, return_lse=True, **options)
    check_attention_result(out, lse, q, k, v, **options)


@pytest.mark.parametrize("causal", MASKS)
@pytest.mark.full_except(device="mock")
def test_lengths(device, causal):
    for lengths in (1, 1), (2, 5), (5, 2), (129, 257), (257, 129), (300, 7), (1, 700), (512, 512):
        check_attention(AttentionCase(*lengths, causal=causal), device)


@pytest.mark.parametrize("dim", range(16, 257, 16))
@pytest.mark.full_except(device="mock", dim=[16, 96, 256])
def test_every_head_dim(device, dim):
    # These share a kernel. Between them the tests reach every remainder by 8.
    for short in 0, 8, 1 + dim // 16 % 7, 15:
        check_attention(AttentionCase(150, 203, dim - short, causal=True), device)


@pytest.mark.parametrize("dim, v_dim", [(192, 128), (24, 136)])
def test_v_has_its_own_head_dim(device, dim, v_dim):
    case = AttentionCase(150, 203, dim, v_dim, True, heads=4, kv_heads=2, dtype=torch.float16)
    check_attention(case, device)


@pytest.mark.parametrize("heads, kv_heads", [(7, 7), (7, 1), (6, 2), (14, 2)])
def test_grouped_heads(device, heads, kv_heads):
    check_attention(AttentionCase(77, 150, causal=True, heads=heads, kv_heads=kv_heads), device)


@pytest.mark.parametrize("order", ORDERS)
def test_the_output_keeps_the_order_of_q(device, order):
    case = AttentionCase(77, 150, heads=3, order=order)
    check_attention(case, device)
    q, k, v = case.draw(normal, device)
    assert ck.flash_attention(place(q, ORDERS[order]), k, v).permute(ORDERS[order]).is_contiguous()


@pytest.mark.parametrize("causal", [True, "top_left"])
@pytest.mark.parametrize("q_len, k_len", [(2, 5), (5, 2), (129, 257), (300, 7), (385, 384)])
def test_exactly_the_visible_keys_count(device, causal, q_len, k_len):
    """With q = 0 the LSE counts the keys, and a one-hot V shows which they are."""
    q, k, v = AttentionCase(q_len, k_len).draw(normal, device)
    one_hot = torch.arange(k_len)[:, None] % 64 == torch.arange(64)
    v.copy_(one_hot[:, None].to(v))
    out, lse = ck.flash_attention(q.zero_(), k, v, causal=causal, return_lse=True)
    counts = visible_keys(q_len, k_len, causal)
    hits = torch.cat([torch.zeros(1, 64), one_hot.float().cumsum(0)])[counts]
    check_equal(lse.exp().round().cpu(), counts.float().expand(2, 2, -1))
    check_equal((out.cpu().float() * counts[:, None, None]).round(), hits[:, None].expand_as(out))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("q_value, k_value", [(133120, 133120), (128, -128), (133120, -133120)])
def test_extreme_logits_give_the_mean_of_v(device, causal, q_value, k_value):
    q, k, v = AttentionCase(130, 300).draw(normal, device)
    out = ck.flash_attention(q.fill_(q_value), k.fill_(k_value), v, causal=causal)
    check_attention_result(out, None, q.zero_(), k.zero_(), v, causal)
    huge = ck.flash_attention(q.fill_(q_value), k.fill_(k_value), v.fill_(133120), causal=causal)
    check_equal(huge, torch.full_like(huge, 133120))


@pytest.mark.parametrize("step", [1, -1])
def test_a_maximum_that_keeps_moving(device, step):
    q, k, v = AttentionCase(70, 700).draw(normal, device)
    q[..., 0] = 8
    k[..., 0] = (torch.linspace(-40, 40, 700) * step)[:, None].to(k)
    check(q, k, v)


@pytest.mark.parametrize("scale", [0, 0.0, -0.3, 1, 1e-30], ids=repr)
@pytest.mark.parametrize("k_len", [130, 7])
def test_scale(device, scale, k_len):
    check_attention(AttentionCase(130, k_len, causal=True, scale=scale), device)


@on("cpu", "mock", "native")
def test_scale_of_any_numeric_type(device):
    q, k, v = AttentionCase(9, 20).draw(normal, device)
    expected = ck.flash_attention(q, k, v, scale=2.0)
    numpy = np.int64(2), np.float32(2), np.float64(2), np.array(2.0)
    for scale in 2, *numpy, torch.tensor(2), torch.tensor(2.0):
        check_equal(ck.flash_attention(q, k, v, scale=scale), expected)


def test_nan_outside_the_data(device):
    q, k, v = AttentionCase(5, 128).draw(normal, device)
    for length in 32, 64, 96, 48:
        results = []
        for padding in 0, math.nan:
            keys, values = k.clone(), v.clone()
            keys[:, length:] = values[:, length:] = padding
            results.append(ck.flash_attention(q, keys[:, :length], values[:, :length]))
        check_equal(*results)


@pytest.mark.parametrize("size", ["batch", "q_len", "k_len", "heads"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_size_of_zero(device, size, causal):
    case = replace(AttentionCase(5, 9), **{size: 0})
    q, k, v = case.draw(normal, device)
    poison_free_memory(device, q.nbytes, q.nbytes // 32)
    out, lse = ck.flash_attention(q, k, v, causal=causal, return_lse=True)
    check_equal(out, torch.zeros_like(q))
    check_equal(lse, torch.full((case.batch, case.heads, case.q_len), -math.inf, device=device))


def test_a_head_dim_of_zero(device):
    q, k, v = AttentionCase(150, 203, 8).draw(normal, device)
    check(q[..., :0], k[..., :0], v, causal=True, scale=1.0)
    check(q, k, v[..., :0], causal=True)


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_equals_its_copy(device, view):
    for i in range(3):
        tensors = AttentionCase(70, 90).draw(integers, device)
        strided = VIEWS[view](tensors[i])
        tensors[i] = torch.empty_like(tensors[i]).copy_(strided)
        expected = ck.flash_attention(*tensors, causal=True)
        tensors[i] = strided
        check_equal(ck.flash_attention(*tensors, causal=True), expected)


def test_strides_of_size_one_dimensions_do_not_matter(device):
    q, k, v = AttentionCase(1, 90, batch=1, heads=1).draw(normal, device)
    expected = ck.flash_attention(q, k, v)
    for odd in 0, 1, 3, 2**40 + 1:
        keys, values = (t.as_strided(t.shape, (odd, 64, odd, 1)) for t in (k, v))
        query = q.as_strided(q.shape, (odd, odd, odd, 1))
        check_equal(ck.flash_attention(query, keys, values), expected)


@pytest.mark.parametrize("step", [1, -1])
def test_the_order_of_calls_does_not_matter(device, step):
    PLANS.clear()
    q, k, v = AttentionCase(70, 90).draw(normal, device)
    calls = [(q, k[:1].expand_as(k), v), (q[:1, :1], k[:1, :, :1], v[:1, :, :1]), (q, k, v)]
    for tensors in calls[::step]:
        check(*tensors)


@on("mock", *BUDGETS)
@pytest.mark.parametrize("batch, heads", [(65536, 1), (1, 65537)])
def test_more_batches_or_heads_than_a_grid_dimension(device, batch, heads):
    check_attention(AttentionCase(2, 3, 16, causal=True, batch=batch, heads=heads), device)


@on(*BUDGETS)
def test_offsets_beyond_32_bits(device, big_memory):
    memory = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device)
    for strides in (2**30, 64, 2**14, 1), (2**14, 64, 2**30, 1), (2**14, 2**24, 64, 1):
        q, k, v = AttentionCase(129, 129, batch=3, heads=3).draw(normal, device)
        far = [
            memory.as_strided(t.shape, strides, i * 2**16).copy_(t) for i, t in enumerate((q, k, v))
        ]
        check_attention_result(*ck.flash_attention(*far, return_lse=True), q, k, v)

    # Broadcast inputs, and an output of more than 2^31 elements.
    del memory, far
    q, k, v = AttentionCase(1024, 9, batch=1, heads=8).draw(normal, device)
    out = ck.flash_attention(*(t.expand(4100, -1, -1, -1) for t in (q, k, v)))
    for batch in 0, -1:
        check_attention_result(out[batch][None], None, q, k, v)


@on(*BUDGETS)
@pytest.mark.parametrize("return_lse", [False, True])
def test_only_the_output_and_lse_are_allocated(device, return_lse):
    q, k, v = normal(2, 512, 3, 4, 64, device=device).unbind(2)
    counter = "requested_bytes.all.allocated"
    before = torch.cuda.memory_stats()[counter]
    ck.flash_attention(q, k[:, :, :2], v[:, :, :2], causal=True, return_lse=return_lse)
    assert torch.cuda.memory_stats()[counter] - before == q.nbytes + return_lse * 2 * 4 * 512 * 4


@pytest.mark.memcheck
@on("mock", "native", "sm_86")
def test_ragged_shapes_that_end_with_their_allocation(device):
    for case in (
        AttentionCase(150, 203, 56, causal=True, heads=4, kv_heads=2, guard=0),
        AttentionCase(300, 7, 64, causal=True, order="bhsd", guard=0),
        AttentionCase(1, 1, 64, guard=0),
        AttentionCase(150, 203, 248, causal=True, guard=0),
    ):
        check_attention(case, device)
