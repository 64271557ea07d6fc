"""The planner meets the kernel's contract for any strides, and copies no more than it must."""

import gc
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.attention.heuristics.forward import all_forward_tiles
from cute_kernels.attention.kernels.params import OPEN, Window
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support import mock_kernels, strategies
from tests.support.harness import (
    ORDERS,
    AttentionCase,
    attention_gradients,
    check_equal,
    clean,
    integers,
    normal,
    place,
)
from tests.support.tiers import examples

small = st.integers(1, 3)
dims = st.sampled_from([8, 16, 24, 1, 5, 13])


@examples(300)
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


@pytest.mark.full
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


@pytest.fixture
def configs(monkeypatch):
    """The kernels that the real launch code asks for. They do nothing."""
    loaded = set()
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS["sm_90"])
    monkeypatch.setattr(compiler, "load", lambda config, _: loaded.add(config) or (lambda *_: None))
    with patch.dict(plans.PLANS, clear=True):
        yield loaded


def test_lengths_and_scales_compile_nothing_new(configs):
    q, k, v = AttentionCase(100, 100, batch=1, heads=1).draw(integers, "cpu")
    for n in range(1, 101):
        scale = [n, np.int64(n), torch.tensor(n)][n % 3]
        ck.flash_attention(q[:, :n], k[:, : 101 - n], v[:, : 101 - n], scale=scale, causal=n > 50)
    assert 1 <= len(configs) <= len(all_forward_tiles(TARGETS["sm_90"], 64, 64))


def test_the_values_of_options_compile_nothing_new(configs):
    q, k, v = (t.requires_grad_() for t in AttentionCase(9, 9).draw(integers, "cpu"))
    counts = []
    for n in range(1, 5):
        options = {"window": (n, n), "softcap": n, "dropout_p": n / 10, **tensor_options(q, k)}
        ck.flash_attention(q, k, v, **options).sum().backward()
        counts.append(len(configs))
    assert counts[0] == counts[-1] > 0


def tensor_options(q, k):
    (batch, q_len, heads, _), k_len = q.shape, k.shape[1]
    return {
        "q_valid": torch.rand(batch, q_len) < 0.9,
        "kv_valid": torch.rand(batch, k_len) < 0.9,
        "segment_ids": torch.randint(2, (batch, q_len), dtype=torch.int32),
        "attn_mask": torch.rand(q_len, k_len) < 0.9,
        "bias": torch.randn(heads, 1, k_len, requires_grad=True),
        "alibi_slopes": torch.rand(heads),
        "sinks": torch.randn(heads, requires_grad=True),
    }


@pytest.mark.parametrize(
    "causal, window, expected",
    [
        (False, None, Window(OPEN, OPEN, 1)),
        (True, (3, 5), Window(3, 0, 1)),
        ("top_left", [None, np.int64(2)], Window(OPEN, 0, 0)),
        (False, (np.int32(0), 2**40), Window(0, OPEN, 1)),
    ],
)
def test_causal_and_window_become_one_interval(launches, causal, window, expected):
    ck.flash_attention(*AttentionCase(5, 9).draw(integers, "cpu"), causal=causal, window=window)
    assert launches[0].config.window == expected


def test_options_are_neither_copied_nor_expanded(launches):
    q, k, v = AttentionCase(9, 9).draw(integers, "cpu")
    options = tensor_options(q, k)
    scores = (len(q), q.shape[2], 9, 9)
    options["bias"] = options["bias"].expand(scores)
    mask = options.pop("attn_mask").expand(scores)
    ck.flash_attention(q, k, v, attn_mask=mask, **options)
    assert {t.data_ptr() for t in options.values()} <= set(launches[-1].pointers)
    assert (1, 1, 9, 1, 4) in launches[-1].shapes


@pytest.mark.parametrize("trained", [False, True])
def test_a_constant_bias_gets_no_gradient_pass(launches, trained):
    q, k, v = AttentionCase(5, 9).draw(integers, "cpu")
    bias = torch.zeros(5, 9, requires_grad=trained)
    ck.flash_attention(q.requires_grad_(), k, v, bias=bias).sum().backward()
    assert launches[-1].config.wants_dbias == trained


def test_plans_keep_no_option_alive(configs):
    q, k, v = AttentionCase(9, 9).draw(integers, "cpu")
    options = tensor_options(q, k)
    references = [weakref.ref(t.untyped_storage()) for t in options.values()]
    ck.flash_attention(q, k, v, **options).sum().backward()
    del options
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_wide_segment_ids_stay_apart(launches):
    ids = torch.tensor([[0, 2**32, 2**33, -1, 2**32 - 1, -(2**63), 2**63 - 1, 2**31, -(2**31)]])
    q, k, v = AttentionCase(9, 9, batch=1, heads=1).draw(integers, "cpu")
    check_equal(ck.flash_attention(q, k, v, segment_ids=ids), v)
