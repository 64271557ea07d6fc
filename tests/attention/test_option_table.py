"""The table of options, the signatures, their types and the reference name the same options."""

import inspect
from dataclasses import fields
from typing import get_type_hints

import pytest
import torch

import cute_kernels as ck
from cute_kernels.attention import api
from cute_kernels.attention.api import AttentionOptions, VarlenOptions
from cute_kernels.attention.kernels.params import FUNCTIONS, OPTIONS, PER_TOKEN_MASKS, ROTARY
from cute_kernels.attention.kvcache import CacheOptions
from cute_kernels.reference.attention import Rule
from tests.support.mock_kvcache import SUPPORTS

GIVEN = {name for name, option in OPTIONS.items() if option.takes}


def arguments(function):
    return set(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    "function, typed",
    [
        (ck.flash_attention, AttentionOptions),
        (ck.flash_attention_varlen, VarlenOptions),
        (ck.flash_attention_kvcache, CacheOptions),
    ],
)
def test_type_checkers_see_every_keyword(function, typed):
    keywords = {name: get_type_hints(function)[name] for name in function.__kwdefaults__}
    assert get_type_hints(typed) | {"return_lse": bool} == keywords
    assert arguments(getattr(ck.reference, function.__name__)) >= set(keywords) - {"deterministic"}


def test_each_function_takes_what_its_kernels_support():
    assert GIVEN - arguments(ck.flash_attention) == {"cu_seqlens_q", "cu_seqlens_k"}
    assert GIVEN - arguments(ck.flash_attention_varlen) == set(PER_TOKEN_MASKS)
    assert set(OPTIONS) & arguments(ck.flash_attention_kvcache) == {
        *SUPPORTS,
        *ROTARY,
        *FUNCTIONS,
        "indices",
        "precision",
        "batch_invariant",
        "attn_mask",
        "bias",
    }


def test_the_reference_has_every_option():
    others = {"cu_seqlens_q", "cu_seqlens_k", "batch_invariant"}  # no rule for a score
    assert GIVEN - {field.name for field in fields(Rule)} == others


@pytest.mark.parametrize("name", sorted(GIVEN & arguments(ck.flash_attention)))
def test_the_shortcut_for_no_options_drops_none(name, monkeypatch):
    monkeypatch.setattr(api, "attend", lambda q, k, v, options, return_lse: options)
    q = torch.zeros(1, 2, 1, 8)
    assert getattr(ck.flash_attention(q, q, q, **{name: 0.5}), name) == 0.5
