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
from tests.harness import ORDERS, AttentionCase, check_equal, integers, place

small = st.integers(1, 3)
dims = st.sampled_from([8, 16, 24])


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
        clean = [torch.empty(t.shape, dtype=t.dtype).copy_(t) for t in (q, k, v)]
        check_equal((out, lse), ck.flash_attention(*clean, **options))
    torch.testing.assert_close(lse, ck.reference.flash_attention(q, k, v, **options)[1])


@pytest.mark.parametrize("order", ORDERS)
def test_addressable_views_are_not_copied(launches, order):
    q, k, v = (place(t, ORDERS[order]) for t in AttentionCase(5, 9).draw(integers, "cpu"))
    k, v = k[:1].expand_as(k), v[..., 8:40]
    out = ck.flash_attention(q, k, v)
    assert launches[0].pointers[:4] == [t.data_ptr() for t in (q, k, v, out)]
    assert launches[0].shapes[4] == (0, 0, 0)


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
