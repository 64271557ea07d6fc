"""TransformerEngine's conventions, against masks written out in full."""

from types import SimpleNamespace

import pytest
import torch

import cute_kernels as ck
from cute_kernels.integrations.transformer_engine import CAUSAL, DotProductAttention

Q_LENS, KV_LENS = torch.tensor([5, 2, 6]), torch.tensor([9, 4, 3])
STARTS = [torch.cat([x.new_zeros(1), x.cumsum(0)]).int() for x in (Q_LENS, KV_LENS)]
Q_VALID, KV_VALID = torch.arange(6) < Q_LENS[:, None], torch.arange(9) < KV_LENS[:, None]
HIDDEN = ~Q_VALID[:, None, None], ~KV_VALID[:, None, None]
PADDING = [kind for kind in CAUSAL if "padding" in kind]


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    shapes = (3, 6, 4, 16), (3, 9, 2, 16), (3, 9, 2, 8)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def module(**options):
    return DotProductAttention(4, (16, 8), 2, **options)


def visible(kind, left=-1):
    padded = "padding" in kind
    shift = (KV_LENS - Q_LENS)[:, None, None] if padded else 9 - 6
    shift = 0 if kind in ("causal", "padding_causal") else shift
    ahead = (torch.arange(9) - torch.arange(6)[:, None] - shift).expand(3, 6, 9)
    seen = ((ahead <= 0) | ("causal" not in kind)) & ((ahead >= -left) | (left < 0))
    return (seen & Q_VALID[..., None] & KV_VALID[:, None] if padded else seen)[:, None]


def check(actual, qkv, mask, **options):
    expected = ck.flash_attention(*qkv, attn_mask=mask, **options).flatten(-2)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(x.square().sum(), qkv) for x in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("left", [-1, 1])
@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
@pytest.mark.parametrize("kind", CAUSAL)
def test_mask_types(qkv, kind, layout, left):
    def swap(x):
        return x.transpose(0, 1) if layout == "sbhd" else x

    hidden, mask = HIDDEN if "padding" in kind else None, visible(kind, left)
    if kind == "arbitrary":
        hidden = torch.rand(3, 1, 6, 9) < 0.3
        mask = mask & ~hidden
    attend = module(qkv_format=layout, attn_mask_type=kind, window_size=(left, -1))
    out = attend(*map(swap, qkv), hidden)
    assert out.is_contiguous()
    check(swap(out), qkv, mask)


@pytest.mark.parametrize("kind", PADDING)
def test_cu_seqlens(qkv, kind):
    q, k, v = qkv
    check(module()(q, k, v, None, "bshd", *STARTS, attn_mask_type=kind), qkv, visible(kind))
    out = module()(q[Q_VALID], k[KV_VALID], v[KV_VALID], None, "thd", *STARTS, attn_mask_type=kind)
    check(out.new_zeros(3, 6, 32).index_put((Q_VALID,), out), qkv, visible(kind))


def test_gaps_between_packed_sequences(qkv):
    kind = "padding_causal_bottom_right"
    padded = [torch.arange(4, dtype=torch.int32) * length for length in (6, 9)]
    tokens = [x.flatten(0, 1) for x in qkv]
    out = module(attn_mask_type=kind)(*tokens, None, "thd", *STARTS, *padded, 6, 9)
    check(out.view(3, 6, 32), qkv, visible(kind))


@pytest.mark.parametrize("kind", ["padding,causal", "causal,padding", "causal_padding"])
def test_other_spellings(qkv, kind):
    out = module(qkv_format="bshd", attn_mask_type=kind)(*qkv, HIDDEN)
    check(out, qkv, visible("padding_causal"))


def test_the_causal_window_does_not_make_a_call_causal(qkv):
    attend = module(qkv_format="bshd", window_size=(-1, 0))
    check(attend(*qkv, attn_mask_type="no_mask"), qkv, None)
    check(attend(*qkv, attn_mask_type="no_mask", window_size=(-1, 0)), qkv, None)


@pytest.mark.parametrize(("kind", "factor"), [("post_scale_bias", 1), ("pre_scale_bias", 0.25)])
def test_bias(qkv, kind, factor):
    bias, attend = torch.randn(1, 4, 6, 9), module(qkv_format="bshd", attn_mask_type=PADDING[1])
    out = attend(*qkv, HIDDEN, core_attention_bias_type=kind, core_attention_bias=bias)
    check(out, qkv, visible(PADDING[1]), bias=bias * factor)


def test_alibi_follows_the_real_lengths_and_has_default_slopes():
    qkv = [torch.randn(3, n, 6, 8).double().requires_grad_() for n in (6, 9, 9)]
    attend = DotProductAttention(6, 8, qkv_format="bshd", attn_mask_type="padding")
    slopes = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3])
    ahead = torch.arange(9) - torch.arange(6)[:, None] - (KV_LENS - Q_LENS).view(3, 1, 1, 1)
    for given, used in (None, slopes), (slopes * 3, slopes * 3):
        out = attend(*qkv, HIDDEN, core_attention_bias_type="alibi", alibi_slopes=given)
        check(out, qkv, visible("padding"), bias=-used[:, None, None] * ahead.abs())


def test_softcap_is_the_modules_unless_the_call_has_one(qkv):
    attend, mask = module(qkv_format="bshd", softcap=0.5), visible("causal")
    check(attend(*qkv), qkv, mask, softcap=0.5)
    check(attend(*qkv, softcap=2.0), qkv, mask, softcap=2.0)
    check(attend(*qkv, softcap=0.0), qkv, mask)
    bias = torch.randn(1, 4, 6, 9)
    out = attend(*qkv, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    check(out, qkv, mask, softcap=0.5, bias=bias)


def policy(ids, kind="padding", left=-1, **others):
    ids = torch.tensor(ids, dtype=torch.int32)
    return {"sequence_ids": ids, "mask_type": kind, "window_size": (left, -1)} | others


@pytest.mark.parametrize("how", ["auto", "grouped", "gaps", "compiled"])
@pytest.mark.full_except(how=["auto", "grouped", "gaps"])
def test_each_policy_masks_its_own_sequences(qkv, how):
    policies = [policy([0, 2], PADDING[2], 1), policy([], PADDING[1]), policy([1])]
    mask = visible(PADDING[2], 1)
    mask[1] = visible("padding")[1]
    attend, options = module(qkv_format="thd", softcap=0.5), {"thd_attention_policies": policies}
    if how == "gaps":
        padded = [torch.arange(4, dtype=torch.int32) * length for length in (6, 9)]
        out = attend(*[x.flatten(0, 1) for x in qkv], None, None, *STARTS, *padded, **options)
    else:
        if how == "compiled":
            torch.compiler.reset()
            attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
        else:
            options["thd_attention_policy_dispatch"] = how
        q, k, v = qkv
        out = attend(q[Q_VALID], k[KV_VALID], v[KV_VALID], None, None, *STARTS, **options)
        out = out.new_zeros(3, 6, 32).index_put((Q_VALID,), out)
    check(out.view(3, 6, 32), qkv, mask, softcap=0.5)


@pytest.mark.parametrize(
    ("cause", "policies", "options"),
    [
        ("one or more", [], {}),
        (r"policies\[1\] must be a dict", [policy([0]), policy([1, 2], softcap=1.0)], {}),
        ("padding mask_type", [policy([0, 1, 2], "causal")], {}),
        (r"\[0\]'s mask_type is 'sliding'", [policy([0, 1, 2], "sliding")], {}),
        ("each of the 3 sequences once", [policy([0, 1])], {}),
        ("each of the 3 sequences once", [policy([0, 1]), policy([1])], {}),
        ("sequence_ids has shape", [policy([[0, 1, 2]])], {}),
        ("bottom_right_diagonal", [policy([0, 1, 2], left=1, bottom_right_diagonal=False)], {}),
        ("bottom_right_diagonal", [policy([0, 1, 2], left=1)], {"bottom_right_diagonal": False}),
        ("window_size", [policy([0, 1, 2])], {"window_size": (1, 0)}),
        ("attn_mask_type", [policy([0, 1, 2])], {"attn_mask_type": "padding"}),
    ],
)
def test_policies_that_cannot_be_honoured_raise(qkv, cause, policies, options):
    tokens = [x.flatten(0, 1) for x in qkv]
    with pytest.raises(ValueError, match=cause):
        module()(*tokens, None, "thd", *STARTS, thd_attention_policies=policies, **options)


def test_softmax_types_and_a_transformer_engine_checkpoint(qkv):
    out = module(qkv_format="bshd", softmax_type="off-by-one")(*qkv)
    check(out, qkv, visible("causal"), sinks=torch.zeros(4))
    attend, sinks = module(qkv_format="bshd", softmax_type="learnable").cpu(), torch.randn(4)
    attend.load_state_dict({"softmax_offset": sinks, "_extra_state": torch.zeros(0)})
    check(attend(*qkv), qkv, visible("causal"), sinks=sinks)


@pytest.mark.parametrize("dim", [-3, -2])
def test_packed_layers_of_one_rank_of_two(dim):
    (q, k, v), attend = torch.randn(3, 6, 3, 2, 8), DotProductAttention(4, 8, tp_size=2)
    for layers in (
        {"qkv_layer": torch.stack([q, k, v], dim)},
        {"query_layer": q, "kv_layer": torch.stack([k, v], dim)},
    ):
        torch.testing.assert_close(attend(**layers, qkv_interleave_dim=dim), attend(q, k, v))


def test_dropout_draws_from_the_trackers_generator(qkv):
    tracker = SimpleNamespace(fork=lambda: torch.random.fork_rng([]))
    attend = module(qkv_format="bshd", attention_dropout=0.5, get_rng_state_tracker=lambda: tracker)
    assert torch.equal(attend(*qkv), attend(*qkv))


def test_compiles_as_one_graph(qkv):
    torch.compiler.reset()
    attend = module(qkv_format="bshd", attn_mask_type=PADDING[2])
    out = torch.compile(attend, fullgraph=True, backend="aot_eager")(*qkv, HIDDEN)
    check(out, qkv, visible(PADDING[2]))


def test_one_mask_serves_self_attention(qkv):
    qkv, valid = [x[:, :6] for x in qkv], Q_VALID.flip(1)
    out = module(qkv_format="bshd", attn_mask_type="padding_causal")(*qkv, ~valid[:, None, None])
    check(out, qkv, (valid[..., None] & valid[:, None]).tril()[:, None])


def test_dropout_is_for_training_and_the_scale_is_used(qkv):
    attend = module(qkv_format="bshd", attention_dropout=0.5, softmax_scale=0.1)
    expected = ck.flash_attention(*qkv, causal="top_left", scale=0.1).flatten(-2)
    assert not torch.allclose(attend(*qkv), expected)
    torch.testing.assert_close(attend.eval()(*qkv), expected)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("qkv_format", {"qkv_format": "bhsd"}),
        ("attn_mask_type", {"attn_mask_type": "sliding"}),
        ("query_layer", {"qkv_format": "thd"}),
        ("needs attention_mask", {"attn_mask_type": "padding"}),
        ("gives shapes", {"attn_mask_type": "padding", "attention_mask": HIDDEN[1]}),
        ("one tensor", {"attn_mask_type": "arbitrary"}),
        ("inference_params", {"inference_params": object()}),
        ("softcap is -1.0", {"softcap": -1.0}),
        ("softcap is inf", {"softcap": torch.inf}),
        ("softcap .* 'pre_scale", {"softcap": 1.0, "core_attention_bias_type": "pre_scale_bias"}),
        ("thd_attention_policies needs", {"thd_attention_policies": [policy([0, 1, 2])]}),
        ("thd_attention_policy_dispatch", {"thd_attention_policy_dispatch": "padded"}),
        ("score_mod", {"score_mod": abs}),
        ("alibi_slopes", {"alibi_slopes": torch.ones(4)}),
        ("needs core_attention_bias", {"core_attention_bias_type": "post_scale_bias"}),
        ("key_layer", {"qkv_layer": torch.ones(4)}),
        (
            "bottom_right_diagonal",
            {"attn_mask_type": "no_mask", "window_size": (1, 1), "bottom_right_diagonal": False},
        ),
    ],
)
def test_errors_name_their_cause(qkv, cause, options):
    with pytest.raises(ValueError, match=cause):
        module(qkv_format="bshd")(*qkv, **options)


@pytest.mark.parametrize("name", ["cp_group", "return_max_logit", "softmax_type", "attention_type"])
def test_module_options_that_cannot_be_honoured_raise(name):
    with pytest.raises(ValueError, match=name):
        module(**{name: "other"})
