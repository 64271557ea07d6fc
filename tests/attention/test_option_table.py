"""The table of options, the signatures, their types and the reference name the same options."""

import inspect
from dataclasses import fields
from typing import get_type_hints

import pytest

import cute_kernels as ck
from cute_kernels.attention.api import AttentionOptions, VarlenOptions
from cute_kernels.attention.kernels.config import PACKED_SUPPORTS
from cute_kernels.attention.kernels.decode.config import SUPPORTS
from cute_kernels.attention.kernels.params import OPTIONS
from cute_kernels.attention.kvcache import CacheOptions
from cute_kernels.reference.attention import Rule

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
    assert GIVEN & arguments(ck.flash_attention_varlen) == GIVEN & PACKED_SUPPORTS
    assert GIVEN & arguments(ck.flash_attention_kvcache) <= SUPPORTS


def test_the_reference_has_every_option():
    assert GIVEN - {field.name for field in fields(Rule)} == {"cu_seqlens_q", "cu_seqlens_k"}
