"""FlashAttention-2's conventions, against the calls of ours that they stand for."""

import re
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.integrations import flash_attn as fa


def normal(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def ints(device, values):
    return torch.tensor(values, device=device, dtype=torch.int32)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ((), {}),
        ((0.0, 0.3, True), {"scale": 0.3, "causal": True}),
        ((0.0, None, False, (3, -1)), {"window": (3, None)}),
        ((0.0, None, False, [-1, 0]), {"window": (None, 0)}),
        ((0.0, None, False, (-1, -1), 1.5), {"softcap": 1.5}),
    ],
)
def test_positional_options(device, theirs, ours):
    q, kv = normal(device, 2, 20, 4, 64), normal(device, 2, 33, 2, 2, 64)
    expected = ck.flash_attention(q, *kv.unbind(2), **ours)
    same(fa.flash_attn_func(q, *kv.unbind(2), *theirs), expected)
    same(fa.flash_attn_kvpacked_func(q, kv, *theirs), expected)


def test_packed_gradient_with_dropout_and_alibi(device):
    qkv, slopes = normal(device, 2, 33, 3, 4, 64).requires_grad_(), torch.rand(4, device=device)
    options = {"dropout_p": 0.25, "alibi_slopes": slopes, "deterministic": True}
    torch.manual_seed(1)
    actual = fa.flash_attn_qkvpacked_func(qkv, **options)
    torch.manual_seed(1)
    expected = ck.flash_attention(*qkv.unbind(2), **options)
    same(actual, expected)
    same(torch.autograd.grad(actual.sum(), qkv), torch.autograd.grad(expected.sum(), qkv))


def test_a_query_that_sees_nothing_has_an_lse_of_infinity(device):
    q, k = normal(device, 1, 5, 2, 64), normal(device, 1, 3, 2, 64)
    out, lse, weights = fa.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    expected = ck.flash_attention(q, k, k, causal=True, return_lse=True)
    same((out, lse[..., 2:]), (expected[0], expected[1][..., 2:]))
    assert lse[..., :2].isposinf().all()
    assert weights is None


def test_unpad_attend_and_pad(device):
    qkv = normal(device, 3, 4, 3, 2, 64)
    mask = ints(device, [[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]])
    tokens, indices, starts, longest, lengths = fa.unpad_input(qkv, mask)
    same(tokens, qkv[mask.bool()])
    assert indices.tolist() == [1, 2, 3, 8, 10]
    assert (starts.tolist(), longest, lengths.tolist()) == ([0, 3, 3, 5], 3, [3, 0, 2])

    expected = ck.flash_attention_varlen(*tokens.unbind(1), starts, starts, causal=True)
    same(fa.flash_attn_varlen_qkvpacked_func(tokens, starts, longest, causal=True), expected)
    q, kv = tokens[:, 0], tokens[:, 1:]
    same(fa.flash_attn_varlen_kvpacked_func(q, kv, starts, starts, 3, 3, 0.0, None, True), expected)
    same(fa.pad_input(tokens, indices, 3, 4), qkv * mask[..., None, None, None])


def test_unused_tokens_are_kept_but_not_counted(device):
    used, unused = ints(device, [[1, 1, 0, 0]]), ints(device, [[0, 0, 1, 0]])
    tokens, _, starts, longest, lengths = fa.unpad_input(normal(device, 1, 4, 8), used, unused)
    assert (len(tokens), starts.tolist(), longest, lengths.tolist()) == (3, [0, 3], 3, [2])


def test_a_cache_without_lengths_is_full_and_not_causal(device):
    q, (k, v) = normal(device, 2, 3, 4, 64), normal(device, 2, 3, 16, 2, 64)
    expected = ck.flash_attention_kvcache(q, k[:2], v[:2], 16, causal=False, return_lse=True)
    same(fa.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True), expected)
    table = ints(device, [[2, 0], [1, 0]])
    expected = ck.flash_attention_kvcache(q, k, v, 32, page_table=table, causal=False)
    same(fa.flash_attn_with_kvcache(q, k, v, block_table=table), expected)


def test_cache_batch_idx_picks_the_rows_to_append_to(device):
    q, new = normal(device, 2, 1, 4, 64), normal(device, 2, 2, 1, 2, 64)
    cache, rows, lengths = normal(device, 2, 3, 16, 2, 64), [2, 0], ints(device, [5, 9])
    after = cache.clone()
    after[:, 2, 5], after[:, 0, 9] = new[:, 0, 0], new[:, 1, 0]
    out = fa.flash_attn_with_kvcache(
        q, *cache, *new, cache_seqlens=lengths, cache_batch_idx=ints(device, rows)
    )
    same(cache, after)
    torch.testing.assert_close(out, ck.flash_attention_kvcache(q, *after[:, rows], lengths + 1))


X, STARTS = torch.zeros(1, 4, 2, 16), ints("cpu", [0, 4])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rotary_cos", {"rotary_cos": X}),
        ("rotary_sin", {"rotary_sin": X}),
        ("cache_leftpad", {"cache_leftpad": STARTS}),
        ("num_splits", {"num_splits": 2}),
        ("cache_batch_idx", {"cache_batch_idx": STARTS, "block_table": STARTS[None]}),
        ("cache_seqlens", {"k": X, "v": X}),
        ("window_size", {"window_size": (1,)}),
    ],
)
def test_cache_arguments_that_cannot_be_honoured_raise(name, options):
    with pytest.raises(ValueError, match=name):
        fa.flash_attn_with_kvcache(X, X, X, **options)


def test_other_arguments_that_cannot_be_honoured_raise():
    with pytest.raises(ValueError, match="return_attn_probs"):
        fa.flash_attn_func(X, X, X, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match="block_table"):
        fa.flash_attn_varlen_func(X[0], X[0], X[0], STARTS, STARTS, 4, 4, block_table=STARTS)
    with pytest.raises(ValueError, match=r"qkv .* \(batch, seq, 3, heads, dim\)"):
        fa.flash_attn_qkvpacked_func(X)


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    valid = names["mask"]
    expected = ck.flash_attention(*names["qkv"].unbind(2), q_valid=valid, kv_valid=valid)
    torch.testing.assert_close(names["out"], expected)
