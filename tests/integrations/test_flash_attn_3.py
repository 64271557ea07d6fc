"""FlashAttention-3's conventions, and the calls that vLLM and SGLang make."""

import inspect
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cute_kernels as ck
from cute_kernels.integrations import flash_attn_3 as fa3
from tests.integrations.test_flash_attn import ints, normal, turned
from tests.support.harness import check_equal as same
from tests.support.harness import check_error, on, unfused_attention

host_side = on("cpu", "mock", "native")  # these functions only translate arguments
no_kernels = on("cpu", "mock")  # for options that would cost a GPU more builds
close = torch.testing.assert_close

FP8 = torch.float8_e4m3fn
OFFSETS, LENGTHS, TABLE = [0, 2, 2, 7], [20, 3, 9], [[3, 0], [4, 0], [1, 2]]
NAMES = "q_descale", "k_descale", "v_descale"


def step(device):
    """A server's: 8 queries, of which the last is padding, and 5 pages of 16 keys."""
    indices = (ints(device, x) for x in (OFFSETS, LENGTHS, TABLE))
    return normal(device, 8, 4, 64), *normal(device, 2, 5, 16, 2, 64), *indices


def as_vllm(q, k, v, offsets, lengths, table, **options):
    keywords = {
        "max_seqlen_q": 5,
        "max_seqlen_k": 32,
        "softmax_scale": None,
        "causal": True,
        "alibi_slopes": None,
        "window_size": None,
        "softcap": 0,
        "scheduler_metadata": fa3.get_scheduler_metadata(
            3, 5, 32, 4, 2, 64, offsets[1:], causal=True
        ),
        "fa_version": 3,
        "num_splits": 0,
        "s_aux": None,
        "q_v": None,
        "cp_world_size": 1,
        "cp_rank": 0,
        "cp_tot_seqused_k": None,
        "mask_mod": None,
        "aux_tensors": None,
        "dynamic_causal": None,
    }
    indices = {"cu_seqlens_q": offsets, "seqused_k": lengths, "block_table": table}
    return fa3.flash_attn_varlen_func(q=q, k=k, v=v, **indices, **keywords | options)


def as_sglang(q, k, v, offsets, lengths, table, **options):
    """It passes offsets of all the keys as `cu_seqlens_k_new`, though it appends none."""
    keywords = {"max_seqlen_q": 5, "causal": True, "window_size": (-1, -1), "softcap": 0.0}
    keywords |= {"attention_chunk": None, "only_qv": False, "score_mod": None, "ver": 3}
    indices = {"cu_seqlens_q": offsets, "cache_seqlens": lengths, "page_table": table}
    indices["cu_seqlens_k_new"] = offsets.flip(0)
    return fa3.flash_attn_with_kvcache(q=q, k_cache=k, v_cache=v, **indices, **keywords | options)


def ours(q, k, v, offsets, lengths, table, **options):
    return ck.flash_attention_kvcache(
        q, k, v, lengths, cu_seqlens_q=offsets, page_table=table, **options
    )


servers = pytest.mark.parametrize("server", [as_vllm, as_sglang])


@pytest.mark.parametrize(
    ("function", "after_the_operands"),
    [
        (
            fa3.flash_attn_func,
            "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk "
            "softcap num_splits pack_gqa deterministic sm_margin return_attn_probs",
        ),
        (
            fa3.flash_attn_varlen_func,
            "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k softmax_scale "
            "causal qv q_descale k_descale v_descale window_size attention_chunk softcap "
            "num_splits pack_gqa deterministic sm_margin return_attn_probs",
        ),
        (
            fa3.flash_attn_with_kvcache,
            "k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table "
            "cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale "
            "v_descale softmax_scale causal window_size attention_chunk softcap rotary_interleaved "
            "scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
        ),
    ],
    ids=["dense", "varlen", "kvcache"],
)
def test_the_positional_order_is_upstreams(function, after_the_operands):
    parameters = inspect.signature(function).parameters.values()
    positional = [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
    assert positional[3:] == after_the_operands.split()


@host_side
@servers
def test_a_servers_step_fills_out_and_ignores_descales_in_16_bits(device, server):
    inputs = step(device)
    expected, expected_lse = ours(*inputs, return_lse=True)
    out, descale = torch.full_like(expected, torch.nan), torch.tensor(3.0, device=device)
    options = dict.fromkeys(NAMES, descale.expand(3, 2))
    result, lse, *rest = server(*inputs, out=out, return_softmax_lse=True, **options)
    assert result is out and rest == ([] if server is as_vllm else [None, None])
    same((out, lse), (expected, expected_lse))
    assert lse.shape == (4, 8) and lse[:, 7].isneginf().all()


@no_kernels
@servers
@pytest.mark.parametrize("sinks_name", ["s_aux", "sinks"])
def test_score_options_on_a_cache(device, server, sinks_name):
    inputs, sinks = step(device), normal(device, 4)
    theirs = {"softmax_scale": 0.3, "window_size": [4, 0], "softcap": 1.5, sinks_name: sinks}
    options = {"scale": 0.3, "window": (4, 0), "softcap": 1.5, "sinks": sinks}
    same(server(*inputs, **theirs), ours(*inputs, **options))
    same(server(*inputs, causal=False), ours(*inputs, causal=False))


def test_vllm_may_ask_for_version_2_with_its_alibi_and_lse():
    inputs, slopes = step("cpu"), torch.rand(4)
    out, lse = as_vllm(*inputs, alibi_slopes=slopes, fa_version=2, return_softmax_lse=True)
    expected, expected_lse = ours(*inputs, alibi_slopes=slopes, return_lse=True)
    same((out, lse[:, :7]), (expected, expected_lse[:, :7]))
    assert lse[:, 7].isposinf().all()


def test_scheduler_metadata_fits_any_buffer():
    metadata = fa3.get_scheduler_metadata(1, 1, 8, 2, 2, 64, ints("cpu", [8]), FP8, page_size=16)
    assert (metadata.shape, metadata.dtype) == ((0,), torch.int32)


def test_other_ways_to_give_a_caches_lengths():
    inputs = q, k, v, offsets, lengths, table = step("cpu")
    expected, options = ours(*inputs), {"causal": True, "page_table": table}
    key_offsets = ints("cpu", [0, 20, 23, 32])
    same(fa3.flash_attn_varlen_func(q, k, v, offsets, key_offsets, **options), expected)
    same(as_vllm(q, *(x[table].flatten(1, 2) for x in (k, v)), offsets, lengths, None), expected)
    rows = ints("cpu", [2, 1, 0])
    same(as_sglang(*inputs[:5], table.flip(0), cache_batch_idx=rows), expected)


# fp8.


def descales_of(kind, device):
    draws = 0.25 + torch.rand(3, 3, 2).to(device)
    views = {"tensor": draws[:, :1, :1], "head": draws[:, :1], "batch": draws}
    return dict(zip(NAMES, views[kind].expand(3, 3, 2), strict=True))


def check_fp8(out, lse, sequences, descales):
    """`sequences` has each one's slice of the results, and its fp8 q, k and v."""
    for i, (rows, *codes) in enumerate(sequences):
        factors = [descales[name][i, :, None] for name in NAMES]
        factors[0] = factors[0].repeat_interleave(2, dim=0)
        values = [(x.double() * y)[None] for x, y in zip(codes, factors, strict=True)]
        exact, exact_lse = unfused_attention(*values, True)
        baseline, _ = unfused_attention(*(x.to(out.dtype) for x in values), True)
        check_error(out[rows], exact[0], baseline[0])
        close(lse[:, rows], exact_lse[0].float(), rtol=0, atol=0.02)


def sequences_of(q, k, v):
    spans = [slice(*x) for x in pairwise(OFFSETS)]
    return [
        (rows, q[rows], *(x.float()[pages].flatten(0, 1)[:length] for x in (k, v)))
        for rows, pages, length in zip(spans, TABLE, LENGTHS, strict=True)
    ]


def fp8_step(device):
    q, k, v, *indices = step(device)
    return q.to(FP8), k.to(FP8), v.to(FP8), *indices


@host_side
@pytest.mark.parametrize("kind", ["tensor", "head", "batch"])
def test_descales_of_a_paged_fp8_cache(device, kind):
    inputs, descales = fp8_step(device), descales_of(kind, device)
    out, lse = as_vllm(*inputs, return_softmax_lse=True, **descales)
    assert out.dtype == torch.bfloat16
    check_fp8(out, lse, sequences_of(*inputs[:3]), descales)


@pytest.mark.parametrize("kind", ["head", "batch"])
@pytest.mark.parametrize("form", ["paged", "contiguous", "packed"])
def test_fp8_in_each_form_takes_the_dtype_of_out(form, kind):
    (q, k, v, offsets, lengths, table), descales = fp8_step("cpu"), descales_of(kind, "cpu")
    sequences, out = sequences_of(q, k, v), torch.empty(8, 4, 64, dtype=torch.float16)
    options = {"out": out, "return_softmax_lse": True, **descales}
    if form == "contiguous":
        k, v, table = *(x[table].flatten(1, 2) for x in (k, v)), None
    elif form == "packed":
        k, v = (torch.cat([x[side] for x in sequences]).to(FP8) for side in (2, 3))
        lengths, table, options["cu_seqlens_k"] = None, None, ints("cpu", [0, 20, 23, 32])
    result, lse = as_vllm(q, k, v, offsets, lengths, table, **options)
    assert result is out
    check_fp8(out, lse, sequences, descales)


def test_dense_fp8():
    q, k, v = (normal("cpu", 3, 5, heads, 64).to(FP8) for heads in (4, 2, 2))
    descales = descales_of("batch", "cpu")
    out, lse = fa3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True, **descales)
    sequences = [(slice(5 * i, 5 * i + 5), q[i], k[i], v[i]) for i in range(3)]
    check_fp8(out.flatten(0, 1), lse.transpose(0, 1).flatten(1), sequences, descales)


def test_equal_descales_need_not_be_expanded_and_16_bit_queries_have_none():
    (q, *rest), descales = fp8_step("cpu"), descales_of("tensor", "cpu")
    del descales["q_descale"]
    expected = as_sglang(q, *rest, **descales)
    same(as_sglang(q, *rest, **{name: x.clone() for name, x in descales.items()}), expected)
    same(as_sglang(q, *rest, **{name: x[0, 0] for name, x in descales.items()}), expected)
    same(as_sglang(q.bfloat16(), *rest, q_descale=torch.zeros(3, 2), **descales), expected)


def test_small_descales_of_each_sequence_do_not_vanish_in_fp16():
    inputs, descales = fp8_step("cpu"), descales_of("batch", "cpu")
    expected = as_vllm(*inputs, out=torch.empty(8, 4, 64).half(), **descales)
    descales["k_descale"] = descales["k_descale"] * 2**-30
    options = {"out": torch.empty_like(expected), "softmax_scale": 2**30 / 8}
    same(as_vllm(*inputs, **options, **descales), expected)


class Operators(TorchDispatchMode):
    """Lists those that are neither views nor bare allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not operator.is_view and name != "new_empty":
            self.names.append(name)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("inputs", "extra"), [(step, []), (fp8_step, ["_to_copy", "mul"])])
def test_a_servers_step_runs_few_other_operators(inputs, extra):
    inputs, descales = inputs("cpu"), descales_of("head", "cpu")
    with Operators() as operators:
        as_vllm(*inputs, **descales)
    assert operators.names == [*extra, "flash_attention_kvcache"]


@pytest.mark.full
def test_a_servers_step_compiles_whole():
    torch.compiler.reset()
    compiled = torch.compile(as_vllm, fullgraph=True, backend="aot_eager")
    for inputs, kind in (step, "tensor"), (fp8_step, "head"), (fp8_step, "batch"):
        inputs, descales = inputs("cpu"), descales_of(kind, "cpu")
        same(compiled(*inputs, **descales), as_vllm(*inputs, **descales))


# Appends.


def appended(k, v, new, counts):
    """Copies of the paged caches, with each sequence's new tokens. `new` is (2, tokens, ...)."""
    caches = torch.stack([k, v])
    places = [
        (pages[position // 16], position % 16)
        for pages, length, count in zip(TABLE, LENGTHS, counts, strict=True)
        for position in range(length, length + count)
    ]
    for token, (page, slot) in enumerate(places):
        caches[:, page, slot] = new[:, token]
    return caches


@host_side
@pytest.mark.parametrize("packing", ["the queries'", "their own", "none"])
def test_new_tokens_at_any_offsets(device, packing):
    q, k, v, offsets, lengths, table = step(device)
    new = normal(device, 2, 8, 2, 64)
    given, new_offsets = {
        "the queries'": (new, offsets),
        "their own": (new, ints(device, [0, 3, 4, 8])),
        "none": (new[:, :6].unflatten(1, (3, 2)), None),
    }[packing]
    counts = [2, 2, 2] if new_offsets is None else new_offsets.diff().tolist()
    after = appended(k, v, new, counts)
    expected = ours(q, *after, offsets, lengths + ints(device, counts), table)
    indices = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": new_offsets, "page_table": table}
    out = fa3.flash_attn_with_kvcache(
        q, k, v, *given, cache_seqlens=lengths, causal=True, **indices
    )
    same(torch.stack([k, v]), after)
    close(out, expected, rtol=0, atol=2**-6)


@no_kernels
def test_new_fp8_tokens_are_stored_as_they_are(device):
    q, k, v, offsets, lengths, table = fp8_step(device)
    new, descales = normal(device, 2, 8, 2, 64).to(FP8), descales_of("head", device)
    after = appended(k.float(), v.float(), new.float(), [2, 0, 5])
    expected = as_sglang(q, *after.to(FP8), offsets, lengths + offsets.diff(), table, **descales)
    indices = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "page_table": table}
    out = fa3.flash_attn_with_kvcache(
        q, k, v, *new, cache_seqlens=lengths, causal=True, **indices, **descales
    )
    same((out, torch.stack([k, v]).float()), (expected, after))


@pytest.mark.parametrize(
    ("causal", "starts", "new_offsets"),
    [(True, None, None), (False, None, None), (True, [4, 0, 1], None), (True, None, [0, 3, 3, 7])],
)
def test_rotary_on_packed_tokens(causal, starts, new_offsets):
    q, k, v, offsets, lengths, table = step("cpu")
    q, k, v, new = q[:7].double(), k.double(), v.double(), torch.randn(2, 7, 2, 64).double()
    angles = torch.randn(32, 8).double()
    new_offsets = offsets if new_offsets is None else ints("cpu", new_offsets)

    def rotated(x, offsets, step):
        runs = zip(starts or LENGTHS, offsets.diff().tolist(), strict=True)
        positions = [start + step * i for start, count in runs for i in range(count)]
        return turned(x[None], angles[None, positions], True)[0]

    counts = new_offsets.diff()
    after = appended(k, v, torch.stack([rotated(new[0], new_offsets, 1), new[1]]), counts)
    queries = rotated(q, offsets, causal)
    expected = ours(queries, *after, offsets, lengths + counts, table, causal=causal)
    arguments = *new, None, angles.cos(), angles.sin(), lengths, None, None, table, offsets
    out = fa3.flash_attn_with_kvcache(
        q, k, v, *arguments, new_offsets, 5, starts and ints("cpu", starts), causal=causal
    )
    close((out, torch.stack([k, v])), (expected, after))


# Without a cache.


def test_dense_options_and_gradients():
    q, k, v, sinks = (x.requires_grad_() for x in (*torch.randn(3, 2, 9, 2, 16), torch.randn(2)))
    theirs = 0.3, True, None, None, None, None, (3, -1), 0, 1.5, 4, True, True, 8, True
    actual = fa3.flash_attn_func(q, k, v, *theirs, s_aux=sinks)
    options = {"scale": 0.3, "causal": True, "window": (3, None), "softcap": 1.5, "sinks": sinks}
    expected = ck.flash_attention(q, k, v, return_lse=True, **options)
    same(actual, expected)
    same(*(torch.autograd.grad(x[0].sum(), (q, k, v, sinks)) for x in (actual, expected)))


def test_packed_keys_with_dropout_into_out():
    (q, k, v), offsets, out = torch.randn(3, 7, 2, 16), ints("cpu", OFFSETS), torch.empty(7, 2, 16)
    torch.manual_seed(1)
    expected = ck.flash_attention_varlen(q, k, v, offsets, offsets, dropout_p=0.25)
    torch.manual_seed(1)
    assert fa3.flash_attn_varlen_func(q, k, v, offsets, offsets, dropout_p=0.25, out=out) is out
    same(out, expected)


@pytest.mark.parametrize(
    ("used_q", "used_k"), [(None, [3, 2]), ([2, 1], None), ([2, 0], [1, 99])], ids=str
)
def test_unused_packed_tokens_have_no_part_and_no_gradient(used_q, used_k):
    leaves = [torch.randn(9, 2, 16).double().requires_grad_() for _ in range(3)]
    (q, k, v), slopes = leaves, torch.rand(2, 2)
    indices = [x and ints("cpu", x) for x in ([0, 4, 9], [0, 5, 9], used_q, used_k)]
    options = {"causal": True, "alibi_slopes": slopes}
    out = fa3.flash_attn_varlen_func(*leaves, *indices[:2], 5, 5, *indices[2:], **options)
    expected = torch.zeros_like(out)
    for i, (q_start, k_start) in enumerate([(0, 0), (4, 5)]):
        rows = slice(q_start, q_start + (used_q or [4, 5])[i])
        keys = slice(k_start, k_start + (used_k or [5, 4])[i])
        own = q[None, rows], k[None, keys], v[None, keys]
        expected[rows] = ck.flash_attention(*own, causal=True, alibi_slopes=slopes[i])[0]
    close(out, expected)
    close(*(torch.autograd.grad(x.square().sum(), leaves) for x in (out, expected)))


# What raises.


@servers
def test_a_cache_raises_in_the_backward(server):
    inputs, sinks = step("cpu"), torch.nn.Parameter(torch.randn(4))
    with pytest.raises(NotImplementedError, match="has no backward"):
        server(*inputs, sinks=sinks).sum().backward()


X = torch.zeros(1)
REFUSED = {"attention_chunk": 8, "only_qv": True, "cp_world_size": 2, "cp_rank": 1, "ver": 5}
REFUSED |= dict.fromkeys(("qv", "q_v", "cp_tot_seqused_k", "output_scale", "dynamic_causal"), X)
REFUSED |= {"score_mod": abs, "mask_mod": abs, "aux_tensors": [X], "block_sparse_tensors": (X,)}
REFUSED |= {"aux_tensor_leading_dims": [0], "causal": X, "unheard_of": None}


@pytest.mark.parametrize("name", REFUSED)
def test_a_keyword_that_is_not_served_is_refused_by_name(name):
    inputs = _, k, v, *_ = step("cpu")
    for function, arguments in (
        (as_vllm, inputs),
        (as_sglang, inputs),
        (fa3.flash_attn_func, [k, k, v]),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^{name} is"):
            function(*arguments, **{name: REFUSED[name]})


NEW = normal("cpu", 8, 2, 64)
APPEND = {"k": NEW, "v": NEW, "cu_seqlens_k_new": ints("cpu", OFFSETS)}
ROTARY = APPEND | {"rotary_cos": NEW[0, :, :8], "rotary_sin": NEW[0, :, :8]}


@pytest.mark.parametrize(
    ("words", "inputs", "options"),
    [
        ("dropout_p is not", step, {"dropout_p": 0.1}),
        ("seqused_q is not", step, {"seqused_q": X}),
        ("block_table and page_table", step, {"page_table": X}),
        ("s_aux and sinks", step, {"s_aux": X, "sinks": X}),
        ("fa_version is 1", step, {"fa_version": 1}),
        ("k_descale has shape", fp8_step, {"k_descale": torch.ones(3, 4)}),
        ("v_descale is torch.bfloat16", fp8_step, {"v_descale": X.bfloat16()}),
        ("out is torch.float32", fp8_step, {"out": torch.empty(8, 4, 64)}),
    ],
)
def test_varlen_arguments_that_cannot_be_honoured_raise(words, inputs, options):
    with pytest.raises((TypeError, ValueError), match=words):
        as_vllm(*inputs("cpu"), **options)


@pytest.mark.parametrize(
    ("words", "inputs", "options"),
    [
        ("cache_leftpad is not", step, {"cache_leftpad": X}),
        ("with cu_seqlens_k_new", step, {"k": NEW, "v": NEW}),
        ("cu_seqlens_k_new has shape", step, APPEND | {"cu_seqlens_k_new": X.int()}),
        ("rotary_seqlens has shape", step, ROTARY | {"rotary_seqlens": X.int()}),
        ("v is None", step, {"k": NEW}),
        ("k is torch.bfloat16.*as the cache is", fp8_step, APPEND),
    ],
)
def test_cache_arguments_that_cannot_be_honoured_raise(words, inputs, options):
    q, k, v, offsets, lengths, table = inputs("cpu")
    indices = {"cu_seqlens_q": offsets, "cache_seqlens": lengths, "page_table": table}
    with pytest.raises((TypeError, ValueError), match=words):
        fa3.flash_attn_with_kvcache(q, k, v, **indices, **options)
