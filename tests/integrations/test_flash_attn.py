"""FlashAttention-2's conventions, against the calls of ours that they stand for."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import cute_kernels as ck
from cute_kernels.integrations import flash_attn as fa
from tests.support.harness import check_equal as same
from tests.support.harness import check_error, on, unfused_attention

host_side = on("cpu", "mock", "native")  # these functions only translate arguments


def normal(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


def ints(device, values):
    return torch.tensor(values, device=device, dtype=torch.int32)


@host_side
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


@host_side
def test_packed_gradient_with_dropout_and_alibi(device):
    qkv, slopes = normal(device, 2, 33, 3, 4, 64).requires_grad_(), torch.rand(4, device=device)
    options = {"dropout_p": 0.25, "alibi_slopes": slopes, "deterministic": True}
    torch.manual_seed(1)
    actual = fa.flash_attn_qkvpacked_func(qkv, **options)
    torch.manual_seed(1)
    expected = ck.flash_attention(*qkv.unbind(2), **options)
    same(actual, expected)
    same(torch.autograd.grad(actual.sum(), qkv), torch.autograd.grad(expected.sum(), qkv))


@host_side
def test_a_query_that_sees_nothing_has_an_lse_of_infinity(device):
    q, k = normal(device, 1, 5, 2, 64), normal(device, 1, 3, 2, 64)
    out, lse, weights = fa.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    expected = ck.flash_attention(q, k, k, causal=True, return_lse=True)
    same((out, lse[..., 2:]), (expected[0], expected[1][..., 2:]))
    assert lse[..., :2].isposinf().all()
    assert weights.shape == (0,)


@host_side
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
    same(fa.index_first_axis(qkv.flatten(0, 1), indices), tokens)
    same(fa.index_put_first_axis(tokens, indices, 12), fa.pad_input(tokens, indices, 1, 12)[0])


@host_side
def test_unused_tokens_are_kept_but_not_counted(device):
    used, unused = ints(device, [[1, 1, 0, 0]]), ints(device, [[0, 0, 1, 0]])
    tokens, _, starts, longest, lengths = fa.unpad_input(normal(device, 1, 4, 8), used, unused)
    assert (len(tokens), starts.tolist(), longest, lengths.tolist()) == (3, [0, 3], 3, [2])


@host_side
def test_a_cache_without_lengths_is_full_and_not_causal(device):
    q, (k, v) = normal(device, 2, 3, 4, 64), normal(device, 2, 3, 16, 2, 64)
    expected = ck.flash_attention_kvcache(q, k[:2], v[:2], 16, causal=False, return_lse=True)
    same(fa.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True), expected)
    table = ints(device, [[2, 0], [1, 0]])
    expected = ck.flash_attention_kvcache(q, k, v, 32, page_table=table, causal=False)
    same(fa.flash_attn_with_kvcache(q, k, v, block_table=table), expected)


@host_side
def test_cache_batch_idx_picks_the_rows_to_append_to(device):
    q, new = normal(device, 2, 1, 4, 64), normal(device, 2, 2, 1, 2, 64)
    cache, rows, lengths = normal(device, 2, 3, 16, 2, 64), [2, 0], ints(device, [5, 9])
    after = cache.clone()
    after[:, 2, 5], after[:, 0, 9] = new[:, 0, 0], new[:, 1, 0]
    out = fa.flash_attn_with_kvcache(
        q, *cache, *new, cache_seqlens=lengths, cache_batch_idx=ints(device, rows)
    )
    same(cache, after)
    for i, (row, length) in enumerate(zip(rows, (6, 10), strict=True)):
        check_attention(out[i], q[i], *after[:, row, :length])


def check_attention(actual, q, k, v, causal=False):
    """For one sequence."""
    exact, _ = unfused_attention(*(x[None].double() for x in (q, k, v)), causal)
    check_error(actual, exact[0], unfused_attention(q[None], k[None], v[None], causal)[0][0])


def turned(x, angles, interleaved):
    """Each pair as a complex number. `angles` is (batch, seq, pairs)."""
    pairs, x = angles.shape[2], x.clone()
    halves = slice(pairs), slice(pairs, 2 * pairs)
    real, imag = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else halves
    product = torch.complex(x[..., real], x[..., imag]) * (1j * angles[:, :, None]).exp()
    x[..., real], x[..., imag] = product.real, product.imag
    return x


@pytest.mark.parametrize(
    ("interleaved", "pairs", "theirs", "ours"),
    [
        (True, 8, {"causal": True}, {}),
        (False, 4, {"window_size": (4, 1)}, {"causal": False, "window": (4, 1)}),
        (False, 8, {"num_splits": 2}, {"causal": False}),
    ],
)
def test_rotary_tables(interleaved, pairs, theirs, ours):
    (q, k, v), cache = torch.randn(3, 2, 3, 2, 16).double(), torch.randn(2, 2, 12, 2, 16).double()
    angles, lengths, after = torch.randn(12, pairs).double(), ints("cpu", [7, 2]), cache.clone()
    at = angles[lengths[:, None] + torch.arange(3)]
    queries = turned(q, at[:, :1] if "num_splits" in theirs else at, interleaved)
    new = {"k": turned(k, at, interleaved), "v": v}
    expected = ck.flash_attention_kvcache(queries, *after, lengths, **new, **ours)
    arguments = q, *cache, k, v, angles.cos(), angles.sin(), lengths
    actual = fa.flash_attn_with_kvcache(*arguments, rotary_interleaved=interleaved, **theirs)
    torch.testing.assert_close((actual, cache), (expected, after))


@pytest.mark.parametrize(
    ("queries", "new", "causal", "is_ours"),
    [(3, 3, True, True), (1, 1, False, True), (3, 3, False, False), (2, 3, True, False)],
)
def test_rotary_runs_inside_the_call_where_it_means_the_same(queries, new, causal, is_ours):
    q, (k, v) = torch.randn(1, queries, 2, 16).double(), torch.randn(2, 1, new, 2, 16).double()
    cache, angles = torch.randn(2, 1, 12, 2, 16).double(), torch.randn(1, 12, 8).double()
    turned_q = turned(q, angles[:, 5 : 5 + (queries if causal else 1)], True)
    options = {"k": turned(k, angles[:, 5 : 5 + new], True), "v": v, "causal": causal}
    expected = ck.flash_attention_kvcache(turned_q, *cache.clone(), 5, **options)
    tables = angles[0].cos(), angles[0].sin()
    with patch.object(ck, "flash_attention_kvcache", wraps=ck.flash_attention_kvcache) as call:
        actual = fa.flash_attn_with_kvcache(q, *cache, k, v, *tables, 5, causal=causal)
    torch.testing.assert_close(actual, expected)
    assert ("rotary_cos" in call.call_args.kwargs) == is_ours


@host_side
@pytest.mark.parametrize("rows", [None, [2, 0]])
def test_cache_leftpad_counts_in_lengths_and_positions(device, rows):
    q, (k, v) = normal(device, 2, 1, 4, 64), normal(device, 2, 2, 1, 2, 64)
    cache, pads, lengths = normal(device, 2, 3, 16, 2, 64), [3, 0], [15, 9]
    cache[:, (rows or [0])[0], :3] = torch.nan
    after, cos = cache.clone(), torch.ones_like(cache[0, 0, :, 0, :32])
    cos[15] = -1  # a half turn, for the first sequence alone
    indices = ints(device, lengths), rows and ints(device, rows), ints(device, pads)
    out = fa.flash_attn_with_kvcache(q, *cache, k, v, cos, 0 * cos, *indices)
    for i, (row, sign) in enumerate(zip(rows or [0, 1], (-1, 1), strict=True)):
        after[0, row, lengths[i]], after[1, row, lengths[i]] = sign * k[i, 0], v[i, 0]
        check_attention(out[i], sign * q[i], *after[:, row, pads[i] : lengths[i] + 1])
    same(cache, after, equal_nan=True)


@host_side
def test_packed_queries_over_a_paged_cache(device):
    q, cache = normal(device, 8, 4, 64), normal(device, 2, 4, 16, 2, 64)
    table = ints(device, [[3, 0], [0, 0], [1, 2]])
    starts = ints(device, [[0, 2, 2, 7], [0, 20, 23, 32]])
    options = {"causal": True, "block_table": table, "return_attn_probs": True}
    out, lse, _ = fa.flash_attn_varlen_func(q, *cache, *starts, 5, 20, **options)
    for rows, pages, length in (slice(0, 2), [3, 0], 20), (slice(2, 7), [1, 2], 9):
        k, v = cache[:, pages].flatten(1, 2)[:, :length]
        check_attention(out[rows], q[rows], k, v, causal=True)
        _, exact = unfused_attention(*(x[None].double() for x in (q[rows], k, v)), True)
        torch.testing.assert_close(lse[:, rows], exact[0].float(), rtol=1e-5, atol=1e-4)
    assert not out[7].any() and lse[:, 7].isposinf().all()


def test_packed_queries_are_not_padded_to_their_bound():
    q, (k, v) = normal("cpu", 3, 4, 64), normal("cpu", 2, 2, 16, 2, 64)
    starts, table = ints("cpu", [[0, 3], [0, 20]]), ints("cpu", [[1, 0]])
    exact, loose = (
        fa.flash_attn_varlen_func(q, k, v, *starts, bound, 20, block_table=table)
        for bound in (3, 2**40)
    )
    same(loose, exact)


def cached_call(name, q, k, v):
    table, starts = ints(q.device, [[1, 0]]), ints(q.device, [[0, 3], [0, 20]])
    if name == "varlen":
        options = {"block_table": table, "return_attn_probs": True}
        return fa.flash_attn_varlen_func(q[0], k, v, *starts, 3, 20, **options)[:2]
    options = {"block_table": table} if name == "paged" else {}
    return (fa.flash_attn_with_kvcache(q, k, v_cache=v, cache_seqlens=9, **options),)


@host_side
@pytest.mark.parametrize("trained", range(3))
@pytest.mark.parametrize("name", ["varlen", "paged", "dense"])
def test_a_cache_runs_the_forward_and_raises_in_the_backward(device, name, trained):
    inputs = [normal(device, 1, 3, 4, 64), *(normal(device, 2, 16, 2, 64) for _ in range(2))]
    expected = cached_call(name, *inputs)
    inputs[trained].requires_grad_()
    results = cached_call(name, *inputs)
    same(results, expected)
    for result in results:
        with pytest.raises(NotImplementedError, match="has no backward; to train"):
            result.add_(1).sum().backward()
    with torch.no_grad():
        assert not any(x.requires_grad for x in cached_call(name, *inputs))


@pytest.mark.parametrize("name", ["varlen", "paged"])
@pytest.mark.full
def test_a_compiled_cache_call_raises_only_in_the_backward(name):
    torch.compiler.reset()
    q, (k, v) = normal("cpu", 1, 3, 4, 64).requires_grad_(), normal("cpu", 2, 2, 16, 2, 64)
    with torch.no_grad():
        expected = torch.compile(cached_call, fullgraph=True, backend="aot_eager")(name, q, k, v)
    results = torch.compile(cached_call, backend="aot_eager")(name, q, k, v)
    same(results, expected)
    with pytest.raises(NotImplementedError, match="has no backward"):
        results[0].sum().backward()


@host_side
def test_appending_a_trained_key_leaves_the_cache_out_of_the_graph(device):
    q, new = normal(device, 1, 1, 2, 64), normal(device, 1, 1, 2, 64).requires_grad_()
    k, v = (normal(device, 1, 16, 2, 64) for _ in range(2))
    assert fa.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=5).requires_grad
    same(k[:, 5], new[:, 0])
    assert not k.requires_grad and not v.requires_grad


@host_side
def test_lengths_past_the_block_table_are_clamped(device):
    q, (k, v) = normal(device, 1, 3, 4, 64), normal(device, 2, 2, 16, 2, 64)
    options = {"block_table": ints(device, [[1]]), "causal": True}
    expected = fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=16, **options)
    same(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=ints(device, [20]), **options), expected)
    starts = ints(device, [[0, 3], [0, 20]])
    same(fa.flash_attn_varlen_func(q[0], k, v, *starts, 3, 20, **options), expected[0])


X, STARTS = torch.zeros(1, 4, 2, 16), ints("cpu", [0, 4])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rotary_cos", {"rotary_cos": X}),
        ("rotary_sin", {"k": X, "v": X, "cache_seqlens": 0, "rotary_cos": X, "rotary_sin": X}),
        ("cache_leftpad", {"cache_leftpad": STARTS, "block_table": STARTS[None]}),
        ("num_splits", {"num_splits": -1}),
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
    with pytest.raises(ValueError, match="dropout_p"):
        fa.flash_attn_varlen_func(X[0], X, X, STARTS, STARTS, 4, 4, 0.1, block_table=STARTS[None])
    with pytest.raises(ValueError, match=r"k_cache .* cache_leftpad"):
        rows = torch.zeros(2, 5, 2, 16)[:, :4]
        fa.flash_attn_with_kvcache(rows, rows, rows, cache_leftpad=STARTS)
    with pytest.raises(ValueError, match=r"qkv .* \(batch, seq, 3, heads, dim\)"):
        fa.flash_attn_qkvpacked_func(X)


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    valid = names["mask"]
    expected = ck.flash_attention(*names["qkv"].unbind(2), q_valid=valid, kv_valid=valid)
    torch.testing.assert_close(names["out"], expected)
