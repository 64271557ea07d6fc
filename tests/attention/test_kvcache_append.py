"""What an append leaves in the cache, bit for bit. Without queries, nothing else is launched."""

import itertools
import math

import pytest
import torch

import cute_kernels as ck
from cute_kernels.attention.kernels.config import AppendKernel
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import TARGETS
from tests.support import mock_kernels
from tests.support.harness import E4M3, E5M2, check_equal, on
from tests.support.kvcache_harness import Case, bits, run
from tests.support.signatures import checking_load

BASE = Case(q_len=0, added=37, lengths=(0, 50, 15), heads=3, kv_heads=3, page_size=5)
INT8 = BASE.having(cache_dtype=torch.int8, scales="token", zeros=True)
FORMATS = {
    "bf16": BASE,
    "int8": INT8,
    "int8 symmetric": INT8.having(zeros=False, dtype=torch.float16, page_size=None),
    "int8 static": INT8.having(scales="head"),
    "e4m3": BASE.having(cache_dtype=E4M3, scales="token"),
    "e4m3 static": BASE.having(cache_dtype=E4M3, scales="tensor"),
    "e5m2": BASE.having(cache_dtype=E5M2, scales="token", dtype=torch.float16, page_size=None),
    "e5m2 unscaled": BASE.having(cache_dtype=E5M2),
}


def formats(*names):
    names = names or FORMATS
    return pytest.mark.parametrize("case", [FORMATS[name] for name in names], ids=list(names))


@on("cpu", "mock", "native", "sm_86")
@formats()
def test_every_magnitude(device, case):
    """Static scales saturate. One row is zeros, and two have a single sign."""
    call, reach = case.draw(), 12 if case.dtype == torch.float16 else 40
    for new in call["k"], call["v"]:
        new *= 2.0 ** torch.linspace(-reach, reach, case.added).round()[:, None, None]
        new[0, 20], new[1, 20], new[2, 20] = 0, new[1, 20].abs(), -new[2, 20].abs()
    run(case, call, device)


@pytest.mark.memcheck
@on("mock", "native")
@formats("bf16", "int8", "e4m3")
def test_any_dim_and_alignment(device, case):
    dims = (1, 3), (8, 16), (33, 33), (72, 256), (255, 9), (192, 128)
    for (dim, v_dim), (shift, guard) in itertools.product(dims, [(0, 0), (1, 4096)]):
        own = case.having(dim=dim, v_dim=v_dim, shift=shift, guard=guard, added=7, bad_pages=True)
        run(own, own.draw(), device)


@on("mock", "native")
@formats("bf16", "int8")
def test_a_cache_with_dim_outermost(device, case):
    call = case.draw()
    placed, usual = case.placed(call, device), case.placed(call, device)
    for name in "k", "v", "k_cache", "v_cache":
        values = bits(placed[name]).permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)
        placed[name] = values.view(placed[name].dtype)
    for arguments in placed, usual:
        ck.flash_attention_kvcache(**arguments)
    check_equal(*([bits(x["k_cache"]), bits(x["v_cache"])] for x in (placed, usual)))


@on("mock", "native")
def test_a_prefill(device):
    case = INT8.having(lengths=(3, 0), added=2500, kv_heads=2, heads=2)
    run(case, case.draw(), device)


@on("cpu", "mock", "native")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@formats("int8", "e4m3")
def test_a_value_that_is_not_finite_spoils_only_its_row(device, case, value):
    call = case.having(lengths=(0,), added=3).draw()
    call["k"][0, 1, 2, 100] = value
    placed = case.placed(call, device)
    ck.flash_attention_kvcache(**placed)
    scales = placed["k_scale"].cpu()[call["page_table"][0, 0], :3, :, 0]
    assert (~scales.isfinite()).nonzero().tolist() == [[1, 2]]


@on("cpu", "mock")
def test_only_a_scale_of_the_exact_shape_is_computed(device):
    """With room for one token, only the rank tells a static scale per head from one per token."""
    new = torch.full((1, 1, 2, 16), 3.0, dtype=torch.bfloat16)
    caches, static, full = (
        torch.zeros(2, *new.shape).to(E4M3),
        torch.ones(2, 1),
        torch.ones(1, 1, 2, 1),
    )
    ck.flash_attention_kvcache(new, *caches, 0, k=new, v=new, k_scale=static, v_scale=full)
    assert (static == 1).all() and (caches[0].float() == 3).all()
    assert (full != 1).all() and (caches[1].float() == 448).all()


@pytest.mark.parametrize("gpu", [TARGETS["sm_80"], TARGETS["sm_90"]], ids=lambda gpu: gpu.target)
def test_launches_fit_the_kernels_signature(gpu, monkeypatch):
    launched = []
    with mock_kernels.installed(gpu), monkeypatch.context() as patch:
        patch.setattr(compiler, "load", checking_load(launched))
        for case in FORMATS.values():
            ck.flash_attention_kvcache(**case.draw())
    assert [type(config) for config in launched] == [AppendKernel] * len(FORMATS)
    assert any(config.fp8_instructions for config in launched) == gpu.fp8_cores


@pytest.mark.parametrize("gpu", TARGETS.values(), ids=lambda gpu: gpu.target)
@pytest.mark.full_except(gpu=TARGETS["sm_90"])
def test_build(gpu):
    fields = "lengths", "page_table", "k_scale", "v_scale", "k_zero", "v_zero"
    vectors = gpu.target in ("sm_86", "sm_90a")
    for dtypes, cache, written, instructions in [
        (("float16", "float16"), fields[:1], (), False),
        (("bfloat16", "int8"), fields, ("k_scale", "k_zero"), False),
        (("bfloat16", "float8_e4m3fn"), fields[:4], ("v_scale",), gpu.fp8_cores),
    ]:
        config = AppendKernel(*dtypes, gpu.arch, cache, written, vectors, instructions)
        built = compiler.build(config, gpu.target)
        assert built.resources.spill_bytes == 0
        assert ("griddepcontrol.wait" in built.ptx) == (gpu.arch == 90)
