"""A token's output and LSE have the same bits from every call, in any batch and any chunks."""

import random
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import cute_kernels as ck
from cute_kernels.attention.heuristics import room
from cute_kernels.attention.kernels.chunk.tiles import Record, Tiles
from cute_kernels.attention.kernels.params import OPEN, Window
from cute_kernels.device.integers import Divisor
from cute_kernels.integrations import flash_attn, flash_attn_3
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.overrides import DryRun
from tests.support.harness import check_equal, normal, on
from tests.support.harness_8bit import relative_error
from tests.support.option_harness import guarded_allocations


class Model(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    page: int
    dtype: torch.dtype = torch.bfloat16
    options: tuple = ()
    latent: int = 0  # the keys' leading columns that are the values


MODELS = {
    "gqa": Model(8, 2, 128, 16),
    "window": Model(6, 2, 64, 5, torch.float16, ("window", "sinks")),
    "capped": Model(2, 1, 256, 64, options=("softcap", "alibi_slopes")),
    "wide": Model(2, 2, 512, 32),
    "mla": Model(16, 1, 576, 64, latent=512),
}


def options_of(model, device):
    values = {"window": (1300, 0), "softcap": 20.0, "sinks": torch.randn(model.heads).to(device)}
    values["alibi_slopes"] = torch.rand(model.heads).to(device) / 300
    return {name: values[name] for name in model.options} | {"causal": True, "return_lse": True}


def sequence(model, length, device):
    """Scores that spread widely, so that rows often raise their maxima."""
    draw = partial(normal, length, device=device, dtype=model.dtype)
    q, k = 4 * draw(model.heads, model.dim), draw(model.kv_heads, model.dim)
    return q, k, k[..., : model.latent] if model.latent else draw(model.kv_heads, model.dim)


def joined(out, lse):
    """(tokens, heads, dim + 1), from one sequence's or from packed results."""
    out, lse = (out[0], lse[0]) if out.ndim == 4 else (out, lse)
    return torch.cat([out.float(), lse.T[..., None]], 2)


def alone(model, inputs, options, call=ck):
    q, k, v = (x[None] for x in inputs)
    if model.latent:
        return joined(
            *call.flash_attention_kvcache(q, k, k[..., : model.latent], len(k[0]), **options)
        )
    return joined(*call.flash_attention(q.detach().requires_grad_(), k, v, **options)).detach()


def offsets_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def served(model, sequences, options, generator):
    """Each step takes a random chunk of some sequences, in a random order, on shuffled pages."""
    device, lengths = sequences[0][0].device, [len(x[0]) for x in sequences]
    pages = -(-max(lengths) // model.page)
    table = torch.randperm(len(lengths) * pages).view(len(lengths), -1).int().to(device)
    k = sequences[0][1].new_full((table.numel(), model.page, model.kv_heads, model.dim), torch.nan)
    v = k[..., : model.latent] if model.latent else k.clone()
    results = [[] for _ in lengths]
    done = [0] * len(lengths)
    while done != lengths:
        batch = generator.sample(range(len(lengths)), generator.randint(1, len(lengths)))
        sizes = [generator.choice([0, 1, 1, 1, 3, 40, 333, 1500]) for _ in batch]
        sizes = [min(size, lengths[i] - done[i]) for i, size in zip(batch, sizes, strict=True)]
        parts = [
            [x[done[i] :][:n] for x in sequences[i]] for i, n in zip(batch, sizes, strict=True)
        ]
        q, *new = map(torch.cat, zip(*parts, strict=True))
        cached = torch.tensor([done[i] for i in batch], dtype=torch.int32, device=device)
        step = {"page_table": table[batch], "cu_seqlens_q": offsets_of(sizes, device)}
        step |= {"k": new[0], "v": None if model.latent else new[1]}
        found = joined(*ck.flash_attention_kvcache(q, k, v, cached, **step, **options))
        for i, part in zip(batch, found.split(sizes), strict=True):
            results[i].append(part)
            done[i] += len(part)
    return [torch.cat(parts) for parts in results]


@on("native", "sm_80")
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_any_chunks_and_batches_give_the_bits_of_the_whole(device, name, monkeypatch):
    model, generator = MODELS[name], random.Random(0)
    lengths = [4300, 2048, 1, *[generator.randint(2, 2600) for _ in range(3)]]
    sequences, options = [sequence(model, n, device) for n in lengths], options_of(model, device)
    exact = alone(model, [x.double() for x in sequences[0]], options, ck.reference)
    with ck.batch_invariant():
        with guarded_allocations():
            expected = [alone(model, x, options) for x in sequences]
        assert relative_error(expected[0][..., :-1], exact[..., :-1].double()) < 0.004
        for most in room.MOST_PARTIAL_BYTES, 2**20, 0:  # from many splits to none
            monkeypatch.setattr(room, "MOST_PARTIAL_BYTES", most)
            plans.PLANS.clear()
            with guarded_allocations():
                check_equal(served(model, sequences, options, generator), expected)
            check_equal(served(model, sequences, options, generator), expected)
            check_equal(alone(model, sequences[0], options), expected[0])
            if not model.latent:
                check_training_calls(sequences, options, expected)


def check_training_calls(sequences, options, expected):
    lengths, sides = [len(x) for x in expected], list(zip(*sequences, strict=True))
    offsets = offsets_of(lengths, expected[0].device)
    packed = ck.flash_attention_varlen(*map(torch.cat, sides), offsets, offsets, **options)
    check_equal(joined(*packed), torch.cat(expected))
    out, lse = ck.flash_attention(*[pad_sequence(list(x), True, 3.0) for x in sides], **options)
    check_equal([joined(out[i], lse[i])[:n] for i, n in enumerate(lengths)], expected)


@on("native", "sm_80")
def test_a_long_decode_and_padded_keys(device):
    q, k, v = (x[None] for x in sequence(MODELS["gqa"], 70_000, device))
    valid = torch.arange(70_000, device=device)[None] < 69_000
    with ck.batch_invariant():
        prefill = ck.flash_attention(q[:, :69_000], k[:, :69_000], v[:, :69_000], causal=True)
        last, expected = q[:, 68_999:69_000], prefill[:, -1:]
        check_equal(ck.flash_attention_kvcache(last, k, v, 69_000), expected)
        check_equal(ck.flash_attention(last, k, v, kv_valid=valid), expected)
    check_equal(ck.flash_attention_kvcache(last, k, v, 69_000, batch_invariant=True), expected)


@on("native")
def test_indices_and_an_8_bit_cache(device):
    q, k, v = (x[None] for x in sequence(MODELS["gqa"], 2500, device))
    indices = torch.randint(-100, 2500, (1, 2500, 2200), dtype=torch.int32).to(device)
    k8, v8 = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    attend = partial(ck.flash_attention_kvcache, batch_invariant=True)
    sparse, narrow = attend(q, k, v, 2500, indices=indices), attend(q, k8, v8, 2500)
    assert (
        relative_error(sparse, ck.flash_attention_kvcache(q, k, v, 2500, indices=indices).double())
        < 0.01
    )
    for part in slice(2400, 2401), slice(1100, 1300):
        check_equal(attend(q[:, part], k, v, 2500, indices=indices[:, part]), sparse[:, part])
        check_equal(attend(q[:, part], k8, v8, part.stop), narrow[:, part])


@on("cpu", "native")
def test_gradients_are_as_without_it(device):
    leaves = [x[None].requires_grad_() for x in sequence(MODELS["gqa"], 300, device)]
    found = [
        torch.autograd.grad(ck.flash_attention(*leaves, batch_invariant=x), leaves, leaves[0])
        for x in (True, False)
    ]
    assert all(relative_error(x, y.double()) < 0.02 for x, y in zip(*found, strict=True))


@given(
    lengths=st.tuples(st.integers(1, 12), st.integers(0, 150)),
    window=st.builds(Window, *[st.integers(0, 60) | st.just(OPEN)] * 2, st.integers(0, 1)),
    group=st.integers(1, 5),
)
def test_links_and_splits_are_the_same_whole_segments(lengths, window, group):
    tiles, (q_len, k_len) = (
        Tiles(None, window, None, *map(Divisor.of, (group, 1)), (16, 8), 3),
        lengths,
    )
    count = tiles.segments(*tiles.band(q_len, k_len).blocks(0, (q_len, 8)))

    def blocks(item):
        return [item.last_block - i for i in range(item.blocks)][::-1]

    for tile in range(tiles.count(q_len)):
        whole = tiles.item(Record(0, tile, 0, 1, -1, (0, q_len, 0, k_len)), 0)
        links = [tiles.link(whole, i) for i in range(tiles.links(whole))]
        assert [x for link in links for x in blocks(link)] == blocks(whole)
        assert all(len({x // 3 for x in blocks(link)}) == (whole.blocks > 0) for link in links)
        assert len({link.last_block // 3 for link in links}) == len(links)
        flags = [(i > 0, i + 1 < len(links)) for i in range(len(links))]
        assert [(x.follows, x.goes_on) for x in links] == flags
        if count > 1:
            records = [Record(0, tile, i, count, i, (0, q_len, 0, k_len)) for i in range(count)]
            splits = [tiles.link(tiles.item(x, 0), 0) for x in records]
            assert [*filter(None, map(blocks, splits))] == [*filter(None, map(blocks, links))]
            assert [x.slot for x in splits] == [*range(count)]


REFUSED = {
    "dropout_p": 0.1,
    "segment_ids": torch.zeros(1, 4, dtype=torch.int32),
    "precision": "int8",
    "score_mod": lambda score, b, h, i, j: score + j,
    "mask_mod": lambda b, h, i, j: i >= j,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_keep_the_promise_raises(name):
    x, message = normal(1, 4, 2, 64, device="cpu"), f"with {name} cannot be batch-invariant"
    call = partial(ck.flash_attention, x, x, x, **{name: REFUSED[name]})
    call()
    with pytest.raises(ValueError, match=message):
        call(batch_invariant=True)
    with pytest.raises(ValueError, match=message), ck.batch_invariant():
        call()


def test_a_refused_call_appends_nothing():
    x, cache = normal(1, 4, 2, 64, device="cpu"), torch.zeros(2, 1, 8, 2, 64).bfloat16()
    with pytest.raises(ValueError, match="with tree_mask cannot"), ck.batch_invariant():
        ck.flash_attention_kvcache(x, *cache, 0, k=x, v=x, tree_mask=torch.eye(4)[None].bool())
    assert not cache.any()


def test_one_split_selects_it_in_the_adapters():
    x, offsets = torch.empty(2, 9, 2, 64).bfloat16().to("meta"), offsets_of([9], "meta")
    for call in (
        partial(flash_attn.flash_attn_with_kvcache, x, x, x),
        partial(flash_attn_3.flash_attn_with_kvcache, x, x, x),
        partial(flash_attn_3.flash_attn_func, x, x, x),
        partial(flash_attn_3.flash_attn_varlen_func, x[0], x[0], x[0], offsets, offsets),
        partial(flash_attn_3.flash_attn_varlen_func, x[0], x[:1], x[:1], offsets, offsets),
    ):
        for given_splits in {}, {"num_splits": 2}, {"num_splits": 1}:
            with DryRun(TARGETS["sm_90"]).active() as run:
                call(**given_splits)
            is_chosen = given_splits == {"num_splits": 1}
            assert ["invariant" in kernel.name for kernel in run.kernels] == [is_chosen]
