"""A bad `ck.flash_attention` call raises before any launch, and names the cause."""

import math

import numpy as np
import pytest
import torch

import cute_kernels as ck
from tests.support.harness import AttentionCase, normal, on, unfused_attention


def t(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.bfloat16, device=device)


def flags(*shape):
    return torch.ones(shape, dtype=torch.bool)


def both(names, *shape):
    return dict.fromkeys(names, t(*shape))


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"k": None}, TypeError, "k must be a torch.Tensor"),
        ({"q": t(5, 4, 16)}, ValueError, "4 dimensions"),
        (both("kv", 1, 9, 2, 16), ValueError, "batch sizes"),
        ({"v": t(2, 8, 2, 16)}, ValueError, "same length and heads"),
        ({"v": t(2, 9, 4, 16)}, ValueError, "same length and heads"),
        (both("kv", 2, 9, 3, 16), ValueError, "3 heads of k and v must divide the 4"),
        (both("kv", 2, 9, 0, 16), ValueError, "0 heads of k and v must divide the 4"),
        ({"k": t(2, 9, 2, 32)}, ValueError, "same head dim"),
        (both("qk", 2, 9, 2, 513), ValueError, "at most 512, not 513"),
        ({"v": t(2, 9, 2, 520)}, ValueError, "at most 512, not 520"),
        ({"v": t(2, 9, 2, 16).half()}, TypeError, "v is torch.float16"),
        ({"k": t(2, 9, 2, 16, device="meta")}, ValueError, "k is on meta"),
        ({"causal": "bottom"}, ValueError, "causal is 'bottom'"),
        ({"causal": None}, ValueError, "causal is None"),
        ({"scale": math.nan}, ValueError, "finite"),
        ({"scale": -math.inf}, ValueError, "finite"),
        ({"scale": "0.5"}, TypeError, "scale is '0.5'"),
        ({"scale": torch.ones(2)}, TypeError, "0-d CPU tensor"),
        ({"scale": torch.ones((), device="meta")}, TypeError, "0-d CPU tensor"),
        ({"scale": torch.ones((), requires_grad=True)}, ValueError, "scale requires a gradient"),
        ({"window": 3}, TypeError, "window is 3; it must be a pair"),
        ({"window": (1, 2, 3)}, TypeError, "must be a pair"),
        ({"window": (-1, 0)}, ValueError, r"window\[0\] is -1; .* None for no limit"),
        ({"window": (1, 2.5)}, TypeError, r"window\[1\] is 2.5; it must be an integer"),
        ({"q_valid": flags(2, 9)}, ValueError, r"\(batch, q_len\) = \(2, 5\)"),
        ({"kv_valid": flags(2, 1, 1, 9)}, ValueError, r"\(batch, k_len\) = \(2, 9\)"),
        ({"kv_valid": t(2, 9)}, TypeError, "kv_valid is torch.bfloat16; .* torch.bool"),
        ({"kv_valid": [[1] * 9] * 2}, TypeError, "kv_valid must be a torch.Tensor"),
        ({"kv_valid": flags(2, 9).to("meta")}, ValueError, "kv_valid is on meta"),
        ({"segment_ids": flags(2, 5).int()}, ValueError, "as many queries as keys, not 5 and 9"),
        ({"segment_ids": t(2, 5)}, TypeError, "segment_ids is torch.bfloat16"),
        ({"attn_mask": flags(2, 5, 9)}, ValueError, r"must broadcast to .* = \(2, 4, 5, 9\)"),
        ({"attn_mask": flags(1, 2, 4, 5, 9)}, ValueError, "must broadcast"),
        ({"attn_mask": ck.prepare_mask(flags(5, 8))}, ValueError, r"shape \(1, 1, 5, 8\)"),
        ({"attn_mask": t(5, 9)}, TypeError, "pass an additive mask as bias"),
        ({"bias": flags(5, 9)}, TypeError, "bias is torch.bool"),
        ({"bias": t(5, 9).double()}, TypeError, "bias is torch.float64"),
        ({"bias": t(9, 5), "attn_mask": flags(5, 9)}, ValueError, r"bias has shape \(9, 5\)"),
        ({"alibi_slopes": t(2)}, ValueError, r"\(heads,\) or \(batch, heads\)"),
        ({"alibi_slopes": t(4).requires_grad_()}, ValueError, "alibi_slopes requires a gradient"),
        ({"sinks": t(2)}, ValueError, r"\(heads,\) = \(4,\)"),
        ({"sinks": t(4, device="meta")}, ValueError, "sinks is on meta"),
        ({"softcap": 0}, ValueError, "positive and finite, or None"),
        ({"softcap": math.inf}, ValueError, "positive and finite"),
        ({"dropout_p": 1.5}, ValueError, "from 0 to 1"),
        ({"dropout_p": math.nan}, ValueError, "from 0 to 1"),
        ({"dropout_p": None}, TypeError, "dropout_p is None"),
    ],
)
def test_bad_call(launches, changes, error, message):
    good = {"q": t(2, 5, 4, 16), **both("kv", 2, 9, 2, 16)}
    ck.flash_attention(**good)  # its plan must not let the bad call through
    with pytest.raises(error, match=message):
        ck.flash_attention(**good | changes)
    assert len(launches) == 1


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"q": t(1, 5, 4, 16)}, ValueError, r"\(tokens, heads, dim\)"),
        ({"v": t(8, 2, 16)}, ValueError, "same length and heads"),
        ({"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
        ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k must be a torch.Tensor"),
        ({"cu_seqlens_k": t(3)}, TypeError, "cu_seqlens_k is torch.bfloat16"),
        ({"cu_seqlens_k": torch.tensor([0, 9])}, ValueError, r"\(sequences \+ 1,\)"),
        ({"cu_seqlens_q": t(3, device="meta").int()}, ValueError, "cu_seqlens_q is on meta"),
        ({"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1"),
        ({"max_seqlen_k": 2.5}, TypeError, "max_seqlen_k is 2.5"),
        ({"alibi_slopes": t(3, 4)}, ValueError, r"= \(2, 4\)"),
    ],
)
def test_bad_varlen_call(launches, changes, error, message):
    offsets = {"cu_seqlens_q": torch.tensor([0, 2, 5]), "cu_seqlens_k": torch.tensor([0, 9, 9])}
    good = {"q": t(5, 4, 16), **both("kv", 9, 2, 16), **offsets}
    ck.flash_attention_varlen(**good, max_seqlen_q=torch.tensor(3), max_seqlen_k=np.int64(100))
    with pytest.raises(error, match=message):
        ck.flash_attention_varlen(**good | changes)
    assert len(launches) == 1


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"key": None}, TypeError, "key must be a torch.Tensor"),
        ({"query": t(16)}, ValueError, "at least 2 dimensions"),
        ({"key": t(2, 2, 9, 16)}, ValueError, "enable_gqa=True"),
        ({"key": t(3, 4, 9, 16)}, ValueError, "must broadcast"),
        ({"key": t(2, 3, 9, 16), "enable_gqa": True}, ValueError, "must divide"),
        ({"key": t(2, 4, 9, 8)}, ValueError, "same dim"),
        ({"value": t(2, 4, 8, 16)}, ValueError, "same length"),
        ({"attn_mask": flags(5, 9).long()}, TypeError, "bool or floating"),
        ({"attn_mask": t(2, 5, 9)}, ValueError, r"attn_mask has shape .* = \(2, 4, 5, 9\)"),
    ],
)
def test_bad_sdpa_call(launches, changes, error, message):
    good = {"query": t(2, 4, 5, 16), **both(["key", "value"], 2, 4, 9, 16)}
    with pytest.raises(error, match=message):
        ck.scaled_dot_product_attention(**good | changes)
    assert not launches


@on("native")
def test_bad_call_on_a_gpu(device):
    q = t(1, 8, 1, 64, device=device)
    with pytest.raises(TypeError, match=r"q is torch\.float32"):
        ck.flash_attention(q.float(), q.float(), q.float())
    with pytest.raises(TypeError, match="0-d CPU tensor"):
        ck.flash_attention(q, q, q, scale=torch.ones((), device=device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_cpu_also_takes_full_precision(dtype):
    q, k, v = AttentionCase(5, 9, dtype=dtype).draw(normal, "cpu")
    torch.testing.assert_close(ck.flash_attention(q, k, v), unfused_attention(q, k, v)[0])
