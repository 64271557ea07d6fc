"""The planner meets the kernel's contract for any strides, and copies no more than it must."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.attention import tiles
from cute_kernels.runtime.gpu import TARGETS
from tests import mock_kernels, strategies
from tests.harness import (
    ORDERS,
    AttentionCase,
    attention_gradients,
    check_equal,
    clean,
    integers,
    normal,
    place,
)

small = st.integers(1, 3)
dims = st.sampled_from([8, 16, 24, 1, 5, 13])


@settings(max_examples=300)
@given(st.tuples(small, small, small, small, small, dims, dims), st.data())
def test_any_call(sizes, data):
    torch.manual_seed(0)
    batch, q_len, k_len, kv_heads, group, dim, v_dim = sizes
    q = data.draw(strategies.inputs((batch, q_len, kv_heads * group, dim)))
    k = data.draw(strategies.inputs((batch, k_len, kv_heads, dim)))
    v = data.draw(strategies.inputs((batch, k_len, kv_heads, v_dim)))
    options = {"causal": data.draw(st.sampled_from([False, True, "top_left"])), "return_lse": True}
    with mock_kernels.installed():
        out, lse = ck.flash_attention(q, k, v, **options)
        check_equal((out, lse), ck.flash_attention(*map(clean, (q, k, v)), **options))
        dout, dlse = (data.draw(strategies.inputs(t.shape, t.dtype)) for t in (out, lse))
        check_equal(
            attention_gradients(q, k, v, dout, dlse, causal=options["causal"]),
            attention_gradients(*map(clean, (q, k, v, dout, dlse)), causal=options["causal"]),
        )
    torch.testing.assert_close(lse, ck.reference.flash_attention(q, k, v, **options)[1])


@pytest.mark.parametrize("order", ORDERS)
def test_addressable_views_are_not_copied(launches, order):
    q, k, v = (place(t, ORDERS[order]) for t in AttentionCase(5, 9).draw(integers, "cpu"))
    k, v = k[:1].expand_as(k), v[..., 8:40]
    out = ck.flash_attention(q, k, v)
    assert launches[0].pointers[:4] == [t.data_ptr() for t in (q, k, v, out)]
    assert launches[0].shapes[4] == (0, 0, 0)


@pytest.mark.parametrize("order", ORDERS)
def test_backward_copies_no_addressable_view(launches, order):
    case = AttentionCase(5, 9)
    tensors = *case.draw(integers, "cpu"), case.draw_incoming(integers, "cpu")[0]
    q, k, v, dout = (place(t, ORDERS[order]) for t in tensors)
    results = attention_gradients(q, k, v, dout)
    forward, backward = launches
    assert backward.pointers[:6] == [*forward.pointers[:4], dout.data_ptr(), forward.pointers[4]]
    assert backward.shapes[6] == (0, 0, 0)
    assert backward.pointers[7:] == [t.data_ptr() for t in results]


def test_every_head_dim_is_widened_with_zeros(launches):
    for dim in range(1, 257):
        check_widening(dim)


def check_widening(dim):
    case = AttentionCase(9, 11, dim, 257 - dim, batch=1, heads=1)
    inputs, (dout, dlse) = case.draw(normal, "cpu"), case.draw_incoming(normal, "cpu")
    wide = [torch.nn.functional.pad(t, (0, -t.shape[3] % 8)) for t in (*inputs, dout)]
    expected = attention_gradients(*wide, dlse, scale=dim**-0.5)
    actual = attention_gradients(*map(place, inputs), place(dout), dlse)
    check_equal(actual, [g[..., : t.shape[3]] for g, t in zip(expected, inputs, strict=True)])
    assert all(gradient.is_contiguous() for gradient in actual)


def test_a_broadcast_q_gives_a_contiguous_output():
    q, k, v = AttentionCase(5, 9).draw(integers, "cpu")
    assert ck.flash_attention(q[:1].expand_as(q), k, v).is_contiguous()


def test_lengths_and_scales_compile_nothing_new(launches):
    q, k, v = AttentionCase(100, 100, batch=1, heads=1).draw(integers, "cpu")
    for n in range(1, 101):
        scale = [n, np.int64(n), torch.tensor(n)][n % 3]
        ck.flash_attention(q[:, :n], k[:, : 101 - n], v[:, : 101 - n], scale=scale, causal=n > 50)
    configs = {launch.config for launch in launches}
    assert len(launches) == 100
    assert len(configs) <= len(tiles.all_forward_tiles(TARGETS["sm_90"], 64, 64))
