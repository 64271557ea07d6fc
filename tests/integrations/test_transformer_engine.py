"""TransformerEngine's conventions, against masks written out in full."""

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


def check(actual, qkv, mask):
    expected = ck.flash_attention(*qkv, attn_mask=mask).flatten(-2)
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
    ],
)
def test_errors_name_their_cause(qkv, cause, options):
    with pytest.raises(ValueError, match=cause):
        module(qkv_format="bshd")(*qkv, **options)
