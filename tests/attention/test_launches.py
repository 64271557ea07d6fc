"""Every launch passes what its kernel was compiled to take."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support.signatures import checking_load


@pytest.fixture(params=["sm_90", "sm_80"])
def launched(request, monkeypatch):
    configs = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[request.param])
    monkeypatch.setattr(compiler, "load", checking_load(configs))
    monkeypatch.setattr("cute_kernels.attention.heuristics.backward.SHORT_ROW", 0)
    plans.PLANS.clear()
    yield configs
    plans.PLANS.clear()


def leaf(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


def steps(launched):
    return {getattr(config, "gradients", config.program.split(":")[1]) for config in launched}


@pytest.mark.parametrize("deterministic", [False, True])
def test_plain(launched, deterministic):
    q, kv = leaf(2, 40, 4, 64), leaf(2, 50, 2, 64)
    ck.flash_attention(q, kv, kv, causal=True, deterministic=deterministic).sum().backward()
    passes = {"kv", "q"} if deterministic else {"qkv", "Postprocess"}
    assert steps(launched) == {"Forward", "Preprocess", "SumGroups", *passes}


def test_every_option(launched):
    q, kv, valid = leaf(2, 40, 4, 64), leaf(2, 40, 2, 64), torch.ones(2, 40, dtype=torch.int64)
    masks = {"q_valid": valid, "kv_valid": valid, "segment_ids": valid, "window": (3, None)}
    changes = {
        "bias": leaf(4, 1, 40),
        "alibi_slopes": torch.ones(4),
        "softcap": 30,
        "sinks": leaf(4),
    }
    attn_mask = torch.ones(4, 40, 40, dtype=torch.bool)
    ck.flash_attention(
        q, kv, kv, attn_mask=attn_mask, dropout_p=0.5, **masks, **changes
    ).sum().backward()
    assert steps(launched) >= {"ListBlocks", "Forward", "CountTies", "qkv", "b"}


def test_varlen(launched):
    q, offsets = leaf(40, 4, 64), torch.tensor([0, 10, 40])
    ck.flash_attention_varlen(q, q, q, offsets, offsets, sinks=leaf(4), scale=1).sum().backward()
    assert steps(launched) == {"Forward", "Preprocess", "qkv", "Postprocess"}


@pytest.mark.parametrize("shape", [(4, 20, 20), (300, 4, 20, 20), (300, 1, 1, 20)])
def test_very_many_short_sequences(launched, shape):
    q, kv = leaf(300, 20, 4, 64), leaf(300, 20, 2, 64)
    ck.flash_attention(q, kv, kv, bias=leaf(*shape)).sum().backward()
    assert steps(launched) == {"Forward", "Preprocess", "CountTies", "q", "SumGroups"}


def test_a_cache_under_a_mask(launched):
    q, kv, mask = leaf(2, 3, 4, 64).detach(), leaf(2, 90, 2, 64).detach(), torch.ones(3, 70).bool()
    ck.flash_attention_kvcache(q, kv, kv, 70, attn_mask=mask, bias=mask.float())
    assert steps(launched) == {"Pack", "ListCachedBlocks", "Chunk"}
