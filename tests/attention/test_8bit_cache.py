"""`flash_attention_kvcache` with a `precision`. The harness bounds errors, and looks keys up."""

from functools import partial

import pytest
import torch

import cute_kernels as ck
from cute_kernels.attention.kernels.quantized.config import ByteChunkKernel
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.overrides import DryRun
from tests.support import functions
from tests.support.harness import E4M3, check_equal, on, param, unfused_attention
from tests.support.harness_8bit import relative_error
from tests.support.kvcache_harness import Case, check_cases

STEP = (1, 333), (70, 1300), (0, 50), (33, 0), (5, 250), (130, 127), (1, 63)
FP8 = Case(cache_dtype=E4M3, scales="head", precision="fp8", added=1).mixing(*STEP, margins=(3, 5))
INT8 = FP8.having(cache_dtype=torch.int8, precision="int8")
KINDS = {
    "fp8": FP8,
    "fp8 tokens": FP8.having(scales="token", dim=64, dtype=torch.float16, page_size=None),
    "fp8 bare": FP8.having(scales="", page_size=5, dim=256),
    "int8": INT8.having(dim=192, v_dim=128),
    "int8 zeros": INT8.having(scales="token", zeros=True),
    "int8 gathered": INT8.having(scales="token", page_size=1, dim=80),
}
SCORES = KINDS["int8 zeros"].having(softcap=2.5, alibi="bh", sinks=True, bias="1hqk", mask="b1qk")


def runs(*entries):
    """Decorator: each entry is a device, and the name of a case."""
    cases = [param(device, KINDS[name], id=f"{device}-{name}") for device, name in entries]
    return pytest.mark.parametrize("device, case", cases, indirect=["device"])


EVERY_KIND = runs(
    *[("native", name) for name in KINDS],
    ("sm_80", "int8 zeros"),
    ("sm_86", "int8"),
    ("sm_89", "fp8 tokens"),
    ("cpu", "fp8"),
    ("cpu", "int8 zeros"),
)


@pytest.mark.memcheck
@EVERY_KIND
def test_a_mixed_step(device, case):
    check_cases(device, case, case.having(added=0, window=(200, 0), unseen_nan=True))


@EVERY_KIND
def test_layouts_and_scales(device, case):
    case = case.mixing((40, 100), (65, 300), (2, 7))
    check_cases(
        device,
        case.having(order="hbsd", bad_pages=case.page_size is not None),
        case.having(halves=True, heads=7, kv_heads=1, scale=-0.05, causal=False),
    )


@runs(("native", "fp8"), ("native", "int8 zeros"), ("sm_80", "int8 zeros"))
def test_many_items_and_long_splits(device, case):
    many = [(90 + 7 * i, 130 * i) for i in range(12)]
    check_cases(
        device,
        case.mixing(*many, heads=16, kv_heads=4),
        case.mixing((40, 20_000), heads=4, kv_heads=1),
    )


@on("cpu", "native", "sm_80")
def test_options(device):
    check_cases(device, SCORES, SCORES.mixing((40, 5000), heads=4, kv_heads=1))


@on("cpu", "native")
def test_a_batch_under_a_tree_and_a_function(device):
    score_mod = functions.capped(5.0)
    case = FP8.having(q_lens=None, margins=(0, 0), lengths=(130, 0, 63), q_len=70, added=70)
    check_cases(device, case.having(tree="each", pairs=32, score_mod=score_mod))


@runs(("native", "fp8"), ("native", "int8 zeros"), ("sm_80", "int8 zeros"))
def test_long_sums_follow_the_scales_of_the_values(device, case):
    """The values have a mean of 1. Then they take a size that changes every 1,000 tokens.

    A sum whose growth jumps does not pass through 0, and so may lose twice as much; see `carry`.
    """
    length, dtype = 2**18, case.cache_dtype
    q = torch.randn(1, 2200, 8, 128, device=device).bfloat16()
    k, v = torch.randn(2, 1, length, 1, 128, device=device)
    sizes = 4.0 ** torch.randint(-3, 3, (263,), device=device).repeat_interleave(1000)[:length]
    cases = ((None, None), 1, 0.01), ((1, None), 1, 0.01), ((1, None), sizes[:, None] / 2**30, 0.02)
    for block, size, bound in cases:
        given = (ck.quantize(x[0, :, 0], dtype, block=block) for x in (k, v + 1))
        (keys, k_scale, _), (values, v_scale, _) = given
        keys, k_scale, values, v_scale = (
            x[None, :, None] for x in (keys, k_scale, values, v_scale * size)
        )
        options = {"k_scale": k_scale, "v_scale": v_scale, "precision": case.precision}
        out = ck.flash_attention_kvcache(q, keys, values, length, causal=False, **options)
        real = keys.double() * k_scale, values.double() * v_scale
        exact, _ = unfused_attention(q[:, -64:, :1].double(), *real)
        assert relative_error(out[:, -64:, :1], exact) < bound


@on("cpu", "native")
def test_a_nan_in_a_query_shows_in_its_own_row(device):
    for case in FP8, KINDS["int8 zeros"]:
        case = case.mixing((70, 100), margins=(0, 0), added=0)
        call = case.draw()
        call["q"][9, 3, 5] = torch.nan
        is_nan = ck.flash_attention_kvcache(**case.placed(call, device)).isnan().any(-1)
        assert is_nan.nonzero().tolist() == [[9, 3]]


def kernels_of(target, case):
    call = case.placed(case.draw(), "meta")
    with DryRun(TARGETS[target]).active() as run:
        ck.flash_attention_kvcache(**call)
    return [x for x in run.kernels if isinstance(x, ByteChunkKernel)]


@pytest.mark.parametrize("target", TARGETS)
def test_which_calls_multiply_in_8_bits(target):
    has_cores = TARGETS[target].fp8_cores
    assert [x.precision for x in kernels_of(target, INT8)] == ["int8"]
    assert len(kernels_of(target, FP8.having(precision="int8"))) == has_cores
    for others in (
        INT8.having(precision=None),
        INT8.having(cache_dtype=None, scales=""),
        INT8.having(cache_dtype=torch.float8_e5m2),
        INT8.having(dim=320),
        INT8.having(q_lens=None),
    ):
        assert not kernels_of(target, others), others


def test_fp8_needs_its_tensor_cores():
    with pytest.raises(ValueError, match="sm_89 or newer"):
        kernels_of("sm_80", FP8)


def test_a_16_bit_cache_is_not_rounded():
    call = Case(q_len=40).draw()
    attend = partial(ck.flash_attention_kvcache, **call)
    check_equal(attend(precision="int8"), attend())


def test_an_unknown_precision_leaves_the_cache_alone():
    call = INT8.draw() | {"precision": "int4"}
    before = call["k_cache"].clone()
    with pytest.raises(ValueError, match="precision is 'int4'"):
        ck.flash_attention_kvcache(**call)
    check_equal(call["k_cache"], before)
