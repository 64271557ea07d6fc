"""A length that has not been seen costs little, and its kernels do not depend on earlier calls."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

import cute_kernels as ck
from cute_kernels.attention.max_logits import sparse_with_max_logits
from cute_kernels.gemm import operands
from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.runtime import checks, compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.layout import rounded
from cute_kernels.runtime.staging import layout_of
from tests.support.harness import check_equal, normal, on
from tests.support.tiers import examples

E4M3 = torch.float8_e4m3fn
ADDRESS = 2**40  # larger than any size


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def trained(function, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach())


def linear(n, new):
    return trained(ck.linear, new(1, n, 64), new(72, 64), new(72))


def gated(n, new):
    return trained(partial(ck.linear, activation="swiglu"), new(n, 64), new(144, 64))


def int4(n, new):
    weight = ck.pack_int4(new(64, 128))
    return [ck.linear(new(n, 128), weight, activation=name) for name in (None, "swiglu")]


def matmul(n, new):
    into = ck.matmul(new(n, 64), new(64, 72), c=new(n, 72), out=new(n, 72))
    return into, ck.matmul(new(3, n, 64), new(3, 64, 72)), *trained(ck.matmul, new(n, 8), new(8, 8))


def quantize(n, new):
    results = [*ck.quantize(new(2, n, 64), torch.int8, block=(1, None), symmetric=False)]
    for block in (1, 128), (128, 1), (128, 128), (None, 1), (None, None):
        values, scale, _ = ck.quantize(new(n, 256), E4M3, block=block)
        results += values.view(torch.uint8), scale
    return results


def passes(n, new):
    values, scale = (9 * new(n, 64)).to(torch.int8), new(n, 1).float()
    widened = operands.dequantize.run(values, scale, None, torch.bfloat16)
    return widened, operands.row_sums.run(values)


def scaled(n, new):
    a, b, scale = new(n, 128).to(E4M3), new(64, 128).to(E4M3), new(n, 1).float()
    return [ck.scaled_matmul(a, b.T, scale, new(1).float()[0])]


def zero_points(n, new):
    a, b, zero = [(9 * new(*shape)).to(torch.int8) for shape in ((n, 128), (64, 128), (1, 64))]
    return [ck.scaled_matmul(a, b.T, new(n, 1).float(), None, zero_b=zero)]


def grouped(n, new):
    a = new(n, 64)
    offs = torch.tensor([5, n], device=a.device)
    return trained(lambda a, b: ck.grouped_matmul(a, b, offs), a, new(2, 64, 32))


def padded_attention(n, new):
    valid = new(2, n) > 0
    options = {"kv_valid": valid, "causal": True, "deterministic": True}
    return trained(lambda q, k: ck.flash_attention(q, k, k, **options), *new(2, 2, n, 2, 64))


def masked_attention(n, new):
    options = {"attn_mask": ck.prepare_mask(new(n, n) > 0), "deterministic": True}
    return trained(lambda q: ck.flash_attention(q, q, q, **options), new(1, n, 2, 64))


def varlen(n, new):
    q = new(n, 2, 64)
    offsets = torch.tensor([0, 9, n], dtype=torch.int32, device=q.device)
    return trained(
        lambda q: ck.flash_attention_varlen(q, q, q, offsets, offsets, deterministic=True), q
    )


def decode(n, new):
    k = new(1, 2, 512 + n, 64)
    return [ck.scaled_dot_product_attention(new(1, 2, 1, 64), k, k)]


def step(n, new):
    q, (k, v), caches = new(n, 4, 64), new(2, n, 2, 64), new(2, 2, 1100, 2, 64)
    offsets = torch.tensor([0, 1, n], dtype=torch.int32, device=q.device)
    named = {"k": k, "v": v, "cu_seqlens_q": offsets}
    outs = None, torch.empty_like(q)
    return [ck.flash_attention_kvcache(q, *caches, 70, **named, out=out) for out in outs]


def growing_cache(n, new):
    """Also with more new tokens than fit."""
    cos, sin = new(2, 1100, 16)
    results = []
    for tokens in 1, 140:
        q, (k, v), caches = new(2, tokens, 4, 64), new(2, 2, tokens, 2, 64), new(2, 2, n, 2, 64)
        named = {"k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin}
        results += ck.flash_attention_kvcache(q, *caches, max(n - tokens, 0), **named), caches
    return results


def growing_8bit_cache(n, new):
    q, (k, v) = new(2, 1, 4, 64), new(2, 2, 1, 2, 64)
    caches, scales = (9 * new(2, 2, n, 2, 64)).to(torch.int8), new(2, 2, n, 2, 1).float().abs()
    named = {"k": k, "v": v, "k_scale": scales[0], "v_scale": scales[1]}
    return ck.flash_attention_kvcache(q, *caches, n - 1, **named), caches, scales


def growing_page_table(n, new):
    q, caches = new(1, 64, 2, 64), new(2, 1100, 1, 2, 64)
    table = torch.arange(n, dtype=torch.int32, device=q.device).flip(0)[None]
    named = {"page_table": table, "attn_mask": new(64, 1100) > 0}
    return [ck.flash_attention_kvcache(q, *caches, 1100, **named)]


def max_logits(n, new):
    k = new(1, 256, 1, 64)
    indices = torch.arange(32 * n, dtype=torch.int32, device=k.device).view(1, n, 32) % 256
    return sparse_with_max_logits(new(1, n, 4, 64), k, k, indices, 0.125)


def merge(n, new):
    lses = new(2, 1, 2, n).float()
    return trained(lambda *parts: ck.merge_attention(*parts)[0], new(2, 1, n, 2, 64), lses)


def packing(n, new):
    valid = new(2, n) > 0

    def there_and_back(x):
        packed, _, indices = ck.pack(x, valid)
        return ck.unpack(packed, indices, 2, n)

    return trained(there_and_back, new(2, n, 24))


# Sharing one of these launches would be wrong.


def columns(n, new):
    a, b = new(n, 64), new(64, 8)
    return ck.matmul(a, b[:, :1]), ck.matmul(a, new(64)), ck.matmul(new(n, 1), new(1, 72))


def copies(n, new):
    shifted = new(1 + n * 64)[1:].view(n, 64)
    mask = ck.prepare_mask((new(8, 2048) > 0).short()[:, :n])
    whole = ck.quantize(new(n, 128)[:, :64], torch.int8, block=(None, None))[:2]
    return ck.linear(new(n, 36), new(72, 36)), ck.linear(shifted, new(72, 64)), mask.cells, *whole


SHARING = [linear, gated, int4, matmul, quantize, passes, scaled, zero_points, grouped]
SHARING += [padded_attention, masked_attention, varlen, decode, step, max_logits, merge, packing]
SHARING += [growing_cache, growing_8bit_cache, growing_page_table]
CALLS = pytest.mark.parametrize("call", [*SHARING, columns, copies])


@pytest.fixture(params=["sm_90", "sm_80"])
def seen(request, monkeypatch):
    """Lists the kernels that are launched, with the layouts and numbers that they get."""
    launches = []

    def described(x):
        if isinstance(x, torch.Tensor):
            return x.dtype, x.shape, layout_of(x).steps, x.data_ptr() % 16
        return min(x, ADDRESS) if isinstance(x, int) else x

    def load(config, target):
        return lambda *arguments: launches.append((config, tree_map(described, arguments)))

    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[request.param])
    monkeypatch.setattr(compiler, "load", load)
    plans.PLANS.clear()
    yield launches
    plans.PLANS.clear()


@pytest.mark.parametrize("call", SHARING)
def test_near_lengths_share_their_launches(call, seen, monkeypatch):
    for n in 161, 162, 164, 168, 176:  # a stride of n elements has one of these alignments
        call(n, zeros)
    monkeypatch.setattr(compiler, "load", None)
    for n in range(161, 177):
        call(n, zeros)


@CALLS
def test_a_shared_launch_starts_the_kernels_of_its_own(call, seen):
    def launches(n):
        seen.clear()
        call(n, zeros)
        return list(seen)

    lengths = 1, 2, 0, 16, 17, 32, 127, 128, 129, 168, 170, 176, 500, 512
    lengths = lengths[4:] if call in (varlen, step, grouped, passes) else lengths
    in_turn = [launches(n) for n in lengths]
    for n, found in zip(lengths, in_turn, strict=True):
        plans.PLANS.clear()
        assert found == launches(n), n


def _with_scale(n, rows):
    a, b = zeros(n, 128).to(E4M3), zeros(64, 128).to(E4M3)
    return ck.scaled_matmul(a, b.T, torch.ones(rows, 1), None)


def _with_values(n, length):
    return ck.flash_attention(zeros(1, n, 2, 64), zeros(1, n, 2, 64), zeros(1, length, 2, 64))


def _with_new_values(n, length):
    q, caches = zeros(1, n, 2, 64), (zeros(1, 256, 2, 64), zeros(1, 256, 2, 64))
    return ck.flash_attention_kvcache(q, *caches, 0, k=q, v=zeros(1, length, 2, 64))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda n, m: ck.matmul(zeros(n, 64).T, zeros(m, 8)), "inner sizes"),
        (lambda n, m: ck.matmul(zeros(n, 64), zeros(64, 8), c=zeros(m, 8)), "c has shape"),
        (lambda n, m: ck.matmul(zeros(n, 64), zeros(64, 8), out=zeros(m, 8)), "out has shape"),
        (lambda n, m: ck.linear(zeros(n, 64), zeros(n, 64), zeros(m)), "bias has shape"),
        (lambda n, m: ck.merge_attention(zeros(2, n, 2, 8), torch.ones(2, 2, m)), "lses must"),
        (lambda n, m: ck.pack(zeros(2, n, 8), zeros(2, m) > 0), "and valid"),
        (_with_scale, "scale_a has shape"),
        (_with_values, "the same length"),
        (_with_new_values, "v has shape"),
    ],
)
def test_near_lengths_that_must_be_equal_are_refused(call, message, seen):
    call(161, 161), call(162, 162)
    seen.clear()
    with pytest.raises(ValueError, match=message):
        call(161, 162)
    assert not seen


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ck.linear(x, x.new_empty(8, 64)),
        lambda x: ck.quantize(x, torch.int8, block=(1, None)),
        lambda x: ck.prepare_mask(x.view(torch.int8)),
        lambda x: ck.merge_attention(x[None, :, None], x.new_empty(1, 1, len(x)).float()),
    ],
)
def test_a_length_past_the_limit_is_refused_after_shorter_ones(call, seen, monkeypatch):
    for module in plans, checks:
        monkeypatch.setattr(module, "MAX_SIZE", 2**16)
    call(zeros(64, 64)), call(zeros(2**16, 64))
    with pytest.raises(ValueError, match="each size must be at most"):
        call(zeros(2**16 + 1, 64))


def test_a_cache_that_cannot_be_written_is_refused_after_one_that_can(seen):
    q, caches = zeros(2, 1, 2, 64), zeros(2, 2, 170, 2, 64)
    ck.flash_attention_kvcache(q, *caches, 0, k=q, v=q)
    seen.clear()
    with pytest.raises(ValueError, match="share memory"):
        ck.flash_attention_kvcache(q, *caches[:, :1].expand_as(caches), 0, k=q, v=q)
    assert not seen


@pytest.mark.parametrize("precision", [None, "int8"])
def test_each_kind_of_scale_starts_its_own_kernels(precision, seen):
    q, caches = zeros(2, 128, 2, 64), zeros(2, 2, 170, 2, 64).to(E4M3)
    each = torch.ones(2, 170, 2, 1)
    scales = None, each, each[:1], each[:1, :1].expand_as(each), each[0, 0], each[0, 0, 0, 0]

    def launches(scale):
        seen.clear()
        named = {"k": q, "v": q, "k_scale": scale, "v_scale": scale, "precision": precision}
        ck.flash_attention_kvcache(q, *caches, 0, **named)
        return list(seen)

    for scale, found in zip(scales, [*map(launches, scales)], strict=True):
        plans.PLANS.clear()
        assert found == launches(scale)


def test_wide_keys_that_are_also_the_values_leave_no_trace(seen):
    q, k = zeros(1, 64, 2, 512), zeros(1, 64, 2, 512)
    ck.flash_attention(q, k, k)
    assert not seen[0][0].tile.latent


@CALLS
@on("native", "sm_80")
def test_a_shared_launch_gives_the_bits_of_its_own(call, device):
    def results(n):
        torch.manual_seed(n)
        return call(n, lambda *shape: normal(*shape, device=device))

    for first, second in (129, 144), (144, 129), (136, 130), (1021, 1009):
        plans.PLANS.clear()
        own = results(second)
        plans.PLANS.clear()
        results(first)
        for found, expected in zip(results(second), own, strict=True):
            check_equal(found, expected)


@examples(100)
@given(
    rows=st.integers(1, 20000),
    others=st.tuples(*[st.integers(1, 1000)] * 2),
    is_depth=st.booleans(),
    target=st.sampled_from(["sm_90", "sm_86"]),
)
def test_a_products_choice_follows_the_rounded_length(rows, others, is_depth, target):
    def choice(rows):
        x, y = (8 * size for size in others)
        sizes, k_major = ((x, y, rows), False) if is_depth else ((rows, x, y), True)
        dtypes = ("bfloat16",) * 2, "bfloat16"
        problem = GemmProblem(*sizes, 1, *dtypes, k_major, k_major, False, "rows", True)
        return search.choose(TARGETS[target], problem)

    assert choice(rows) == choice(rounded(rows))


def test_thousands_of_lengths_take_few_searches():
    assert len({search._size_class(rows, False, True) for rows in range(1, 6000)}) < 110
