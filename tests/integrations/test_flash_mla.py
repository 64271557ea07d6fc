"""FlashMLA's functions, against what they mean in plain PyTorch."""

import inspect
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cute_kernels.integrations import flash_mla as mla
from tests.support.harness import E4M3, blank, check_equal, check_error, check_guards, normal, on

BF16 = torch.bfloat16
BATCH, Q_LEN, HEADS, PAGES, PAGE, TOP = 3, 2, 16, 5, 64, 40
SLOTS, SCALE = PAGES * PAGE, 192**-0.5
full = pytest.mark.full


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def drawn(*shape):
    return normal(*shape, device="cpu")


def moved(call, device):
    """At the same strides, with all that lies in the gaps."""

    def move(x):
        if not torch.is_tensor(x):
            return x
        raw = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(device)
        return raw.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

    return {name: move(x) for name, x in call.items()}


def pages(fp8, page=PAGE, gap=0):
    """A cache of `PAGES` pages, each followed by `gap` tokens of NaN."""
    tokens = drawn(PAGES, page, 1, 576)
    if fp8:
        scales = 2.0 ** torch.randint(-5, -2, (PAGES, page, 1, 4))
        fields = (tokens[..., :512] * 16).to(E4M3), scales, tokens[..., 512:].contiguous()
        tokens = torch.cat([x.view(torch.uint8) for x in fields], 3)
    memory = tokens.new_empty(PAGES, page + gap, *tokens.shape[2:])
    memory.view(torch.uint8).fill_(255)
    return memory[:, :page].copy_(tokens)


def rows_of(cache):
    """The numbers in each slot."""
    rows = cache.flatten(0, 2)
    if rows.itemsize > 1:
        return rows
    codes, scales, rest = (x.contiguous() for x in rows.view(torch.uint8).split([512, 16, 128], 1))
    scaled = codes.view(E4M3).float() * scales.view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([scaled, rest.view(BF16).float()], 1)


def chosen(*rows, slots=SLOTS, top=TOP):
    """Some stand for no key, and so do all of the last query's."""
    indices = torch.randint(-30, slots + 30, (*rows, top), dtype=torch.int32)
    indices.view(-1, top)[0, :4] = ints([0, slots - 1, slots, 2**31 - 1])
    indices.view(-1, top)[-1] = -1
    return indices


def sinks():
    return torch.cat([torch.tensor([math.inf, -math.inf]), 3 + 2 * torch.randn(HEADS - 2)])


def dense(fp8=False, **changes):
    table = ints([[3, 0, 4], [1, -1, 99], [2, 2, 2]])
    call = {"q": drawn(BATCH, Q_LEN, HEADS, 576), "k_cache": pages(fp8), "is_fp8_kvcache": fp8}
    call |= {"block_table": table, "cache_seqlens": ints([150, 1, 0])}
    return call | {"head_dim_v": 512, "softmax_scale": SCALE} | changes


def sparse(fp8=True, **changes):
    call = dense(fp8, block_table=None, cache_seqlens=None, indices=chosen(BATCH, Q_LEN))
    return call | changes


def with_everything(fp8=True):
    """The second sequence has keys in the extra cache alone."""
    call = sparse(fp8, attn_sink=sinks(), topk_length=ints([TOP + 1, 0, 17]))
    call["extra_k_cache"], call["extra_topk_length"] = pages(fp8, 6, gap=1), ints([-1, 33, 9])
    return call | {"extra_indices_in_kvcache": chosen(BATCH, Q_LEN, slots=6 * PAGES)}


def prefill(tokens=7, dim=576, **changes):
    call = {"q": drawn(tokens, HEADS, dim), "kv": drawn(90, 1, dim), "sm_scale": SCALE}
    return call | {"indices": chosen(tokens, 1, slots=90)} | changes


# The meaning, one query at a time.


def named(cache, indices, count):
    rows, wanted = rows_of(cache), indices.tolist()[: None if count is None else max(count, 0)]
    return rows[[slot for slot in wanted if 0 <= slot < len(rows)]]


def keys_in_decoding(call, b, t):
    def count(name):
        return int(call[name][b]) if name in call else None

    cache = call["k_cache"]
    if "indices" not in call:
        later = call["q"].shape[1] - 1 - t if call.get("causal") else 0
        positions, size = torch.arange(max(count("cache_seqlens") - later, 0)), cache.shape[1]
        return rows_of(cache)[call["block_table"][b, positions // size] * size + positions % size]
    keys = [named(cache, call["indices"][b, t], count("topk_length"))]
    if "extra_k_cache" in call:
        slots = call["extra_indices_in_kvcache"][b, t]
        keys.append(named(call["extra_k_cache"], slots, count("extra_topk_length")))
    return torch.cat(keys)


def one_query(q, keys, v_dim, scale, sink, dtype):
    """Each head's output, largest score and LSE."""
    q, keys = q.to(dtype), keys.to(dtype)
    if not len(keys):
        return q.new_zeros(len(q), v_dim), *(q.new_full((len(q),), x * math.inf) for x in (-1, 1))
    scores = q @ keys.T * (q.shape[1] ** -0.5 if scale is None else scale)
    out, lse = scores.softmax(1) @ keys[:, :v_dim], scores.logsumexp(1)
    if sink is not None:
        out = out / (1 + (sink.to(dtype) - lse).exp())[:, None]
    return out, scores.amax(1), lse


def check(results, queries, keys, *options):
    """`results` are as `one_query` has them, for all queries. The largest scores may be None."""
    exact, baseline = (
        [one_query(*pair, *options, dtype) for pair in zip(queries, keys, strict=True)]
        for dtype in (torch.float64, queries.dtype)
    )
    out, *sums = (torch.stack(x) for x in zip(*exact, strict=True))
    assert results[0].dtype == queries.dtype
    check_error(results[0].cpu(), out, torch.stack([x[0] for x in baseline]))
    assert not results[0].cpu()[out == 0].any()
    for actual, expected in zip(results[1:], sums, strict=True):
        if actual is not None:
            torch.testing.assert_close(actual.cpu(), expected.float(), rtol=1e-5, atol=1e-4)


def check_decoded(results, call):
    (out, lse), (batch, q_len, heads, _) = results, call["q"].shape
    assert out.shape[:2] == (batch, q_len) and lse.shape == (batch, heads, q_len)
    keys = [keys_in_decoding(call, b, t) for b in range(batch) for t in range(q_len)]
    options = call["head_dim_v"], call["softmax_scale"], call.get("attn_sink")
    check((out.flatten(0, 1), None, lse.mT.flatten(0, 1)), call["q"].flatten(0, 1), keys, *options)


def check_decoding(call, device="cpu"):
    results = mla.flash_mla_with_kvcache(**moved(call, device))
    assert all(x.is_contiguous() for x in results)
    check_decoded(results, call)


def check_prefill(call, device="cpu"):
    results = mla.flash_mla_sparse_fwd(**moved(call, device))
    assert all(x.is_contiguous() for x in results)
    counts = call["topk_length"].tolist() if "topk_length" in call else [None] * len(call["q"])
    keys = [named(call["kv"][None], *x) for x in zip(call["indices"][:, 0], counts, strict=True)]
    check(results, call["q"], keys, call.get("d_v", 512), call["sm_scale"], call.get("attn_sink"))


# Results.


@on("cpu", "mock", "native")
def test_dense_decoding(device):
    check_decoding(dense(causal=True), device)


@on("cpu", "mock")
@full
def test_dense_decoding_in_other_ways(device):
    check_decoding(dense(softmax_scale=None, attn_sink=sinks()))
    check_decoding(dense(q=drawn(HEADS, Q_LEN, BATCH, 576).transpose(0, 2), head_dim_v=256))
    narrow = {"q": drawn(BATCH, 1, HEADS, 512).half(), "k_cache": drawn(PAGES, PAGE, 1, 512).half()}
    check_decoding(dense(**narrow))


@on("cpu")
@full
def test_dense_decoding_from_fp8(device):
    check_decoding(dense(fp8=True, causal=True))


@on("cpu", "native")
def test_sparse_decoding_from_fp8(device):
    call = sparse()
    check_decoding(call | {"k_cache": call["k_cache"].view(E4M3)}, device)


@on("cpu", "native")
@full
def test_sparse_decoding_with_counts_a_sink_and_an_extra_cache(device):
    check_decoding(with_everything(), device)


@on("cpu")
@full
def test_sparse_decoding_in_other_ways(device):
    check_decoding(with_everything(fp8=False))
    check_decoding(sparse(k_cache=pages(True, gap=3).view(torch.int8), softmax_scale=None))
    check_decoding(sparse(block_table=ints([[0]] * BATCH), cache_seqlens=ints([1] * BATCH)))
    check_decoding(sparse(q=drawn(Q_LEN, BATCH, HEADS, 576).transpose(0, 1)))
    check_decoding(sparse(indices=chosen(BATCH, Q_LEN).long() * 2**32 + 5))


@on("cpu", "native")
def test_sparse_prefill(device):
    check_prefill(prefill(), device)
    check_prefill(prefill(attn_sink=sinks(), topk_length=ints([99, 0, 1, 17, -1, 39, 5])), device)


@on("cpu")
@full
def test_sparse_prefill_in_other_ways(device):
    check_prefill(prefill(dim=512, sm_scale=-0.1))
    check_prefill(prefill(d_v=128, q=drawn(HEADS, 7, 576).transpose(0, 1)))


@on("cpu")
@full
def test_sizes_of_zero(device):
    check_decoding(sparse(indices=chosen(BATCH, Q_LEN)[..., :0]))
    check_decoding(sparse(k_cache=pages(True)[:0]))
    check_prefill(prefill(indices=chosen(7, 1)[..., :0]))
    check_prefill(prefill(kv=drawn(0, 1, 576)))
    for rows in (0, Q_LEN), (BATCH, 0):
        call = sparse(q=drawn(*rows, HEADS, 576), indices=torch.zeros(*rows, TOP).int())
        out, lse = mla.flash_mla_with_kvcache(**call)
        assert out.shape == (*rows, HEADS, 512) and lse.shape == (rows[0], HEADS, rows[1])


def function_for(call):
    return mla.flash_mla_sparse_fwd if "kv" in call else mla.flash_mla_with_kvcache


CALLS = {
    "dense": lambda: dense(causal=True, attn_sink=sinks()),
    "sparse": lambda: sparse(k_cache=pages(True).view(E4M3), attn_sink=sinks()),
    "everything": with_everything,
    "prefill": lambda: prefill(attn_sink=sinks(), topk_length=ints([TOP, 0, 1, 17, 3, 39, 5])),
}
each_call = pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize("has_gaps", [False, True])
@full
def test_out_is_filled_and_returned(make, has_gaps):
    call = make()
    expected = function_for(call)(**call)
    out = blank(expected[0].shape, BF16, "cpu") if has_gaps else torch.empty_like(expected[0])
    results = function_for(call)(**call, out=out)
    assert results[0] is out
    check_equal(results, expected)
    if has_gaps:
        check_guards(out)


# The interface.


def test_the_positional_order_is_upstreams():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD)

    assert positional(mla.flash_mla_with_kvcache) == (
        "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits "
        "softmax_scale causal is_fp8_kvcache indices attn_sink extra_k_cache "
        "extra_indices_in_kvcache topk_length extra_topk_length"
    )
    assert positional(mla.flash_mla_sparse_fwd) == "q kv indices sm_scale d_v attn_sink topk_length"


def test_metadata_in_the_old_form_and_the_new():
    call = dense()
    old = mla.get_mla_metadata(call["cache_seqlens"], Q_LEN * HEADS, 1, topk=None)
    assert old[0].shape[1:] == (8,) and old[1].shape == (BATCH + 1,)
    assert old[0].dtype == old[1].dtype == torch.int32
    new = mla.get_mla_metadata()
    assert isinstance(new[0], mla.FlashMLASchedMeta) and new[1] is None
    operands = [call[name] for name in ("q", "k_cache", "block_table", "cache_seqlens")]
    for metadata in old, new:
        check_decoded(mla.flash_mla_with_kvcache(*operands, 512, *metadata, SCALE), call)


@each_call
@full
def test_only_the_backward_raises(make):
    call = make()
    call["attn_sink"].requires_grad_()
    out = function_for(call)(**call)[0]
    with pytest.raises(NotImplementedError, match="no backward"):
        out.sum().backward()


@each_call
@full
def test_autocast(make):
    call = make()
    expected = function_for(call)(**call)
    with torch.autocast("cpu", BF16):
        check_equal(function_for(call)(**call | {"q": call["q"].float()}), expected)


def test_autocast_to_fp16_cannot_misread_an_fp8_cache():
    call = sparse()
    with torch.autocast("cpu", torch.float16), pytest.raises(TypeError, match="by autocast"):
        mla.flash_mla_with_kvcache(**call)


# The host, graphs and the compiler.


class Watch(TorchDispatchMode):
    """Lists the operators, and the memory of the caches that ours get."""

    def __init__(self):
        super().__init__()
        self.names, self.caches = [], []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.append(function.name())
        if function.namespace == "cute_kernels" and "merge" not in function.name():
            self.caches += [x.data_ptr() for x in arguments[1:3]]
        return function(*arguments, **options or {})


@each_call
@full
def test_caches_are_read_in_place(make):
    call = make()
    with Watch() as watch:
        function_for(call)(**call)
    caches = [call[name] for name in ("k_cache", "extra_k_cache", "kv") if name in call]
    assert watch.caches == [x.data_ptr() for x in caches for _ in "kv"]


@each_call
@full
def test_no_value_is_read_on_the_host(make):
    call = make()
    on_meta = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in call.items()}
    actual, expected = (function_for(call)(**x) for x in (on_meta, call))
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]


@each_call
@full
def test_compile(make):
    call = make()
    torch.compiler.reset()
    compiled = torch.compile(function_for(call), fullgraph=True, backend="aot_eager")
    expected = function_for(call)(**call)
    check_equal(compiled(**call), expected)
    out = torch.empty_like(expected[0])
    compiled(**call, out=out)
    check_equal(out, expected[0])


@full
def test_inductor_keeps_the_values_inside_the_keys():
    """Or the call would refuse them. The cache is viewed in another dtype on the way."""
    call = sparse(k_cache=pages(True).view(E4M3))
    torch.compiler.reset()
    check_decoded(torch.compile(mla.flash_mla_with_kvcache, fullgraph=True)(**call), call)


@on("native")
def test_a_graph_serves_other_slots_and_counts(device):
    call, later = moved(with_everything(), device), with_everything()
    later["topk_length"] = ints([3, TOP, 0])
    mla.flash_mla_with_kvcache(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = mla.flash_mla_with_kvcache(**call)
    for name, x in later.items():
        if torch.is_tensor(x):
            call[name].copy_(x)
    graph.replay()
    check_decoded(results, later)


# Errors.


def zeros(*shape, dtype=torch.int32):
    return torch.zeros((), dtype=dtype).expand(shape)


def records(size):
    return zeros(PAGES, PAGE, 1, size, dtype=torch.uint8)


Q_512 = zeros(BATCH, Q_LEN, HEADS, 512, dtype=BF16)
VIEWS = "aten::view", "aten::slice", "aten::alias"


@pytest.mark.parametrize(
    ("make", "changes", "words"),
    [
        (sparse, {"q": Q_512, "k_cache": records(584)}, "k_cache has 584 bytes a token"),
        (dense, {"is_fp8_kvcache": True, "k_cache": records(576)}, "k_cache has 576 bytes"),
        (dense, {"is_fp8_kvcache": True}, "since is_fp8_kvcache is set"),
        (sparse, {"is_fp8_kvcache": False}, "needs is_fp8_kvcache=True"),
        (sparse, {"q": Q_512.half()}, "it must be torch.bfloat16"),
        (sparse, {"head_dim_v": 256}, "head_dim_v is 256"),
        (dense, {"head_dim_v": 576}, "head_dim_v is 576"),
        (dense, {"head_dim_v": None}, "head_dim_v is None"),
        (dense, {"q": Q_512[0]}, r"must be \(batch, q_len, heads, dim\)"),
        (dense, {"q": Q_512}, "the same head dim"),
        (dense, {"q": Q_512.half()}, "q is torch.float16 but k_cache"),
        (dense, {"block_table": None}, "block_table is None"),
        (dense, {"block_table": zeros(BATCH)}, "block_table has shape"),
        (dense, {"cache_seqlens": None}, "cache_seqlens is None"),
        (dense, {"topk_length": zeros(BATCH)}, "topk_length .* needs indices"),
        (dense, {"extra_k_cache": records(656)}, "extra_k_cache .* needs indices"),
        (dense, {"descale_k": 1.0}, "descale_k"),
        (sparse, {"causal": True}, "causal .* must be False"),
        (sparse, {"indices": zeros(Q_LEN, BATCH, TOP)}, "indices has shape"),
        (sparse, {"topk_length": zeros(BATCH, Q_LEN)}, "topk_length has shape"),
        (sparse, {"attn_sink": torch.zeros(1)}, "attn_sink has shape"),
        (sparse, {"out": Q_512[..., :64]}, "out has shape"),
        (sparse, {"extra_topk_length": zeros(BATCH)}, "extra_topk_length .* needs extra_k_cache"),
        (sparse, {"extra_k_cache": records(656)}, "extra_indices_in_kvcache must be a"),
        (sparse, {"extra_k_cache": records(584)}, "extra_k_cache has 584 bytes"),
        (prefill, {"kv": zeros(9, 2, 576, dtype=BF16)}, r"\(keys, 1, dim\)"),
        (prefill, {"kv": zeros(9, 1, 656, dtype=torch.uint8)}, "kv is torch.uint8"),
        (prefill, {"indices": zeros(7, TOP)}, r"must be \(7, 1, n\)"),
        (prefill, {"d_v": 576}, "d_v is 576"),
        (prefill, {"topk_length": torch.zeros(7)}, "topk_length is torch.float32"),
        (prefill, {"out": torch.zeros(7, HEADS, 512)}, "out is torch.float32"),
    ],
)
def test_errors_name_their_cause_before_any_launch(make, changes, words):
    call = make() | changes
    with Watch() as watch, pytest.raises((TypeError, ValueError), match=words):
        function_for(call)(**call)
    assert all(name.startswith(VIEWS) for name in watch.names)
