"""Attention on DTensors equals one process, and communicates nothing."""

from functools import partial
from itertools import combinations

import pytest
import torch
import torch.distributed as dist

import cute_kernels as ck
import cute_kernels.integrations.distributed
from tests.integrations.distributed.dtensors import S0, S1, S2, P, R, check_call, normal, placed
from tests.integrations.distributed.world import mesh, on_every_rank, with_ranks

LENGTH = 6
attend = partial(ck.flash_attention, causal=True, return_lse=True)


def qkv(batch, heads, kv_heads, q, kv):
    return {
        "q": (normal(batch, LENGTH, heads, 4), q),
        "k": (normal(batch, LENGTH, kv_heads, 4), kv),
        "v": (normal(batch, LENGTH, kv_heads, 3), kv),
    }


def flags(*shape):
    return torch.rand(shape) < 0.7


def every_option(batch, heads, by_batch, by_head):
    """`by_batch(dim)` and `by_head(dim)` place a tensor that has such a dimension."""
    return {
        "q_valid": (flags(batch, LENGTH), by_batch(0)),
        "kv_valid": (flags(batch, LENGTH).int(), by_batch(0)),
        "segment_ids": (torch.randint(2, (batch, LENGTH)), by_batch(0)),
        "attn_mask": (flags(batch, 1, LENGTH, LENGTH), by_batch(0)),
        "bias": (normal(heads, LENGTH, LENGTH), by_head(0)),
        "alibi_slopes": (torch.rand(heads), by_head(0)),
        "sinks": (normal(heads), by_head(0)),
    }


@with_ranks(2, 4)
@pytest.mark.parametrize("sizes", [(4, 8, 4), (5, 7, 7), (1, 2, 2)], ids=["even", "uneven", "few"])
@pytest.mark.parametrize("split", [R, S0, S2], ids=str)
@on_every_rank
def test_by_batch_and_head(world, split, sizes):
    batch, heads, kv_heads = sizes
    inputs = qkv(batch, heads, kv_heads, split, split)
    check_call(attend, mesh(), split, **inputs)
    with_numbers = partial(attend, window=(3, 0), softcap=2.0, scale=0.7)
    for by_batch, by_head in (
        (lambda dim: R, lambda dim: R),
        (lambda dim: S0 if split == S0 else None, lambda dim: S0 if split == S2 else R),
    ):
        options = every_option(batch, heads, by_batch, by_head)
        check_call(with_numbers, mesh(), split, **inputs, **options)


@with_ranks(2, 4)
@pytest.mark.parametrize("split", [S0, S2], ids=str)
@on_every_rank
def test_broadcast_biases(world, split):
    inputs = qkv(4, 4, 4, split, split)
    for shape in (LENGTH,), (4, 1, 1, LENGTH), (1, 4, LENGTH, 1), (4, 4, LENGTH, LENGTH):
        check_call(attend, mesh(), split, **inputs, bias=(normal(*shape), R))
    bias = normal(4, 4, LENGTH, LENGTH), S0 if split == S0 else S1
    check_call(attend, mesh(), split, **inputs, bias=bias, alibi_slopes=(torch.rand(4, 4), None))
    # A plain tensor's gradient cannot be left as a partial sum.
    check_call(attend, mesh(), split, None, {"all_reduce": 1}, **inputs, sinks=(normal(4), None))


@with_ranks(2, 4)
@pytest.mark.parametrize("heads", [(4, 1), (8, 2), (8, 4), (6, 3), (6, 2), (9, 3), (2, 1)], ids=str)
@on_every_rank
def test_replicated_kv_heads(world, heads):
    check_call(attend, mesh(), S2, **qkv(2, *heads, S2, R))


@with_ranks(4)
@on_every_rank
def test_two_mesh_dimensions(world):
    options = every_option(3, 8, lambda dim: (S0, R), lambda dim: (R, S0))
    check_call(attend, mesh(2, 2), (S0, S2), **qkv(3, 8, 2, (S0, S2), (S0, S2)), **options)
    check_call(attend, mesh(2, 2), (S2, S2), **qkv(2, 12, 2, (S2, S2), (S2, R)))
    check_call(attend, mesh(2, 2), (S2, S2), **qkv(2, 12, 4, (S2, S2), (S2, S2)))
    check_call(attend, mesh(2, 2), (R, S2), {"all_reduce": 1}, **qkv(2, 4, 2, (P, S2), (R, S2)))


@with_ranks(2, 4)
@pytest.mark.parametrize("split", [S0, S2], ids=str)
@on_every_rank
def test_prepared_masks(world, split):
    def prepared(attn_mask, **inputs):
        return attend(**inputs, attn_mask=ck.prepare_mask(attn_mask))

    for shape, where in (
        ((LENGTH, LENGTH), R),
        ((5, 4, 1, LENGTH), None),
        ((5, 4, LENGTH, LENGTH), S0 if split == S0 else S1),
    ):
        inputs = qkv(5, 4, 4, split, split)
        check_call(prepared, mesh(), split, **inputs, attn_mask=(flags(*shape), where))


@with_ranks(2, 4)
@on_every_rank
def test_varlen_and_sdpa(world):
    offsets = torch.tensor([0, 2, 2, 7])
    varlen = partial(ck.flash_attention_varlen, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    inputs = {name: (normal(7, 4, 4), S1) for name in "qkv"}
    check_call(varlen, mesh(), S1, **inputs, alibi_slopes=(torch.rand(3, 4), None))
    inputs = {name: (normal(2, 4, LENGTH, 4), S1) for name in ("query", "key", "value")}
    mask = flags(LENGTH, LENGTH), None
    check_call(ck.scaled_dot_product_attention, mesh(), S1, **inputs, attn_mask=mask)


@with_ranks(2, 4)
@on_every_rank
def test_the_output_has_the_order_of_q(world):
    for heads in 5, 8:
        q = placed(normal(2, heads, LENGTH, 4), mesh(), S1).transpose(1, 2)
        out = ck.flash_attention(q, q, q).transpose(1, 2)
        assert out.is_contiguous() and out.to_local().is_contiguous()


@with_ranks(4)
@on_every_rank
def test_dropout_differs_between_shards_but_not_replicas(world):
    """With equal scores and one-hot values, the output shows the weights that were kept."""
    zeros, one_hot = torch.zeros(2, 16, 2, 16), torch.eye(16)[None, :, None].repeat(2, 1, 2, 1)
    for placements, equal in ((S0, S2), []), ((R, S2), [(0, 2), (1, 3)]):
        q, v = (placed(x.requires_grad_(), mesh(2, 2), placements) for x in (zeros, one_hot))
        out = ck.flash_attention(q, q, v, dropout_p=0.5)
        kept = [torch.empty_like(out.to_local()) for _ in range(world)]
        dist.all_gather(kept, out.to_local().detach())
        assert [(i, j) for i, j in combinations(range(4), 2) if kept[i].equal(kept[j])] == equal
        out.sum().backward()
        torch.testing.assert_close(v.grad.to_local()[..., 0], out.to_local().sum(1).mT)


@with_ranks(4)
@on_every_rank
def test_refusals(world):
    def call(inputs):
        attend(**{name: placed(x, mesh(), where) for name, (x, where) in inputs.items()})

    with pytest.raises(ValueError, match="use ring_attention"):
        call(qkv(4, 4, 4, S1, S1))
    with pytest.raises(ValueError, match=r"by batch\) but k.*by heads"):
        call(qkv(4, 4, 4, S0, S2))
    with pytest.raises(ValueError, match="4 ranks cannot each hold whole groups"):
        call(qkv(4, 8, 2, S2, S2))
    with pytest.raises(ValueError, match="bias, of shape"):
        call(qkv(4, 4, 4, S2, S2) | {"bias": (normal(LENGTH, LENGTH), S0)})
    with pytest.raises(ValueError, match=r"sinks has shape \(7,\)"):
        call(qkv(4, 8, 8, S2, S2) | {"sinks": (normal(7), S0)})
