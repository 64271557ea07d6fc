"""Attention with a `precision`."""

import dataclasses
from functools import partial

import pytest
import torch

import cute_kernels as ck
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support import functions
from tests.support.harness import (
    E4M3,
    VIEWS,
    AttentionCase,
    check_equal,
    check_lookup,
    clean,
    normal,
    on,
    param,
    unfused_attention,
)
from tests.support.harness_8bit import (
    BOUNDS,
    CODES,
    check_encoded,
    check_rounded,
    having_inputs,
    relative_error,
)
from tests.support.option_harness import KITS, Case, Kit, attend
from tests.support.signatures import checking_load


def runs(names, *entries):
    """Decorator: each entry is a device, then the other parameters."""
    cases = [param(*entry, id="-".join(map(str, entry))) for entry in entries]
    return pytest.mark.parametrize(f"device, {names}", cases, indirect=["device"])


KERNELS = [
    ("native", "int8", 128),
    ("native", "fp8", 128),
    ("native", "int8", 64),
    ("native", "fp8", 256),
    ("sm_80", "int8", 128),
    ("sm_89", "fp8", 128),
]
MORE_KERNELS = [
    ("cpu", "int8", 64),
    ("cpu", "fp8", 64),
    ("native", "int8", 96),
    ("native", "int8", 192),
    ("sm_86", "int8", 256),
    ("sm_89", "int8", 64),
]
CHANGES = {
    "normal": lambda q, k, v: (q, k, v),
    "shifted keys": lambda q, k, v: (q, k + 20 * (torch.arange(k.shape[3]) % 29 == 3).to(k), v),
    "large values": lambda q, k, v: (q, k, 300 * v),
    "far from 1": lambda q, k, v: (q * 2**20, k / 2**20, v / 2**40),
}


@runs("precision, dim", *KERNELS, *MORE_KERNELS)
def test_the_error_is_bounded(device, precision, dim):
    for case in (
        Case(Kit("", dim), 333),
        Case(Kit("", dim), 130, 1500, causal=True, order="bhsd"),
        Case(Kit("", dim), 400, 129, causal=True, kv_heads=1),
        Case(Kit("", dim), 600, window=(150, 20), batch=1),
    ):
        for name, change in CHANGES.items():
            problem = having_inputs(case.draw(device), change)
            check_rounded(dataclasses.replace(problem, label=f"{name}, {case}"), precision)


@pytest.mark.memcheck
@runs("precision, dim", *KERNELS, *MORE_KERNELS)
def test_a_lookup_is_exact(device, precision, dim):
    for q_len, k_len, causal in (
        (1, 1, False),
        (65, 127, False),
        (200, 257, True),
        (140, 2200, True),
    ):
        case = AttentionCase(q_len, k_len, dim, causal=causal, heads=4, kv_heads=2, guard=0)
        check_lookup(case, device, precision=precision)


@runs("precision, dim", *KERNELS)
def test_long_sums_do_not_shrink(device, precision, dim):
    for k_len in 500, 1024, 1500, 5000, 2**15, 2**18:
        q, k, v = (torch.randn(1, n, 1, dim, device=device).bfloat16() for n in (130, k_len, k_len))
        exact, _ = unfused_attention(q.double(), k.double(), (v + 1).double())
        assert relative_error(ck.flash_attention(q, k, v + 1, precision=precision), exact) < 0.01


@runs("precision, dim", *KERNELS)
def test_sums_follow_a_rising_max_through_many_tiles(device, precision, dim):
    """Blocks go from the last to the first, and each CTA has several tiles."""
    q, k, v = (torch.randint(-3, 4, (1, n, 40, dim), device=device) for n in (1100, 3300, 3300))
    scales = dict.fromkeys(["q_scale", "k_scale"], torch.tensor(0.5, device=device))
    for top in -16, 16:
        q[..., 0], k[..., 0] = 16, torch.linspace(-top, top, 3300, device=device)[:, None]
        codes = [x.to(CODES[precision]) for x in (q, k)]
        out = ck.flash_attention(*codes, v.bfloat16(), causal=True, **scales)
        for part in zip(*[x.split(8, dim=2) for x in (out, q / 2, k / 2, v.float())], strict=True):
            exact, _ = unfused_attention(*part[1:], causal=True)
            assert relative_error(part[0], exact) <= 0.03  # only the weights are rounded


@runs(
    "precision, kit",
    *[("cpu", "int8", kit) for kit in ("mix_ab", "mix_ac", "varlen_all")],
    *[("native", "int8", kit) for kit in ("padding", "mix_ab", "mix_ac", "varlen")],
    *[("native", "fp8", kit) for kit in ("mix_bc", "everything", "varlen_all")],
    *[("sm_80", "int8", kit) for kit in ("mix_ab", "varlen_all")],
    ("sm_89", "fp8", "mix_ac"),
)
def test_options(device, precision, kit):
    for case in (
        Case(kit, batch=3, padding="left", margins=(3, 5)),
        Case(kit, 500, causal=True, padding="holes", k_lens=(260, 7, 0, 1300, 77)),
        Case(kit, 300, window=(100, 30), scale=-0.05, bias_dims="1h1k", mask_dims="qk"),
    ):
        check_rounded(case.draw(device), precision)
        check_encoded(case.draw(device), precision)


@on("cpu", "native")
def test_functions(device):
    problem = Case("plain").draw(device)
    ids = functions.document_ids(2, 333, device)
    score_mod = partial(functions.relative, functions.table_of(4, device))
    problem = problem.having(score_mod=score_mod, mask_mod=functions.scattered(ids))
    check_rounded(problem, "int8")
    check_encoded(problem, "int8")


@runs(
    "precision, kit, scalings, v_dtype",
    ("cpu", "fp8", "plain", ("tensor", "token", "token"), torch.int8),
    ("native", "fp8", "plain128", ("tensor", "tensor", "tensor"), E4M3),
    ("native", "int8", "varlen128", ("head", "token", "token"), torch.int8),
    ("sm_80", "int8", "plain", ("token", "token", "head"), E4M3),
)
def test_inputs_in_8_bits(device, precision, kit, scalings, v_dtype):
    for case in Case(kit), Case(kit, 200, 1300, causal=True, k_lens=(260, 7, 0, 1300, 77)):
        check_encoded(case.draw(device), precision, scalings, v_dtype)


@on("cpu", "native")
def test_wide_queries_on_narrow_keys_and_values(device):
    q, k, v = (normal(2, 300, 2, 128, device=device) for _ in "qkv")
    k, v = (2 * k).to(E4M3), v.to(E4M3)
    out = ck.flash_attention(q, k, v, k_scale=torch.tensor(0.5, device=device))
    exact, _ = unfused_attention(q.double(), k.double() / 2, v.double())
    assert out.dtype == q.dtype and relative_error(out, exact) <= BOUNDS["fp8"]


@on("cpu", "native")
def test_any_layout_and_dim(device):
    attend = partial(ck.flash_attention, precision="int8")
    inputs = [normal(2, 150, 2, 128, device=device) for _ in "qkv"]
    for name, view in VIEWS.items():
        views = list(map(view, inputs))
        check_equal(attend(*views), attend(*map(clean, views)), msg=name)
    for dim, v_dim in (61, 35), (100, 120):
        q, k, v = inputs[0][..., :dim], inputs[1][..., :dim], inputs[2][..., :v_dim]
        exact, _ = unfused_attention(q.double(), k.double(), v.double())
        assert relative_error(attend(q, k, v), exact) <= BOUNDS["int8"]


@on("cpu", "native", "sm_80")
def test_values_beyond_the_guessed_unit(device):
    """The sample has none of the tokens from 1 to 8. They are the large ones, or the only ones."""
    q, k, v = (normal(2, 300, 2, 128, device=device) for _ in "qkv")
    for rest in 1 / 300, 0:
        sizes = torch.full((300, 1, 1), rest, dtype=v.dtype, device=device)
        sizes[1:9] = 1
        exact, _ = unfused_attention(q.double(), k.double(), (v * sizes).double())
        out = ck.flash_attention(q, k, v * sizes, precision="int8")
        assert relative_error(out, exact) <= BOUNDS["int8"]


@runs("precision, dim", *KERNELS[:4])
def test_rounded_scores_of_any_size(device, precision, dim):
    """Against the reference's rounding, which grows with the scores. Row maxes keep rising."""
    q, k, v = (normal(1, n, 3, dim, device=device) for n in (500, 2100, 2100))
    k = k * torch.linspace(2, 0.5, 2100, device=device)[:, None, None].to(k)
    for size in 0.01, 0.3, 3, 30, 3000:
        exact, lse = unfused_attention(size * q.double(), k.double(), v.double())
        attend = {"precision": precision, "scale": size / dim**0.5, "return_lse": True}
        found, rounded = (x.flash_attention(q, k, v, **attend) for x in (ck, ck.reference))
        for own, wanted, usual in zip(found, (exact, lse), rounded, strict=True):
            assert relative_error(own, wanted) <= max(1.5 * relative_error(usual, wanted), 1e-3), (
                size
            )


@on("cpu", "native")
def test_unequal_dims(device):
    for dim, v_dim in (192, 128), (64, 256):
        case = AttentionCase(200, 700, dim, v_dim, causal=True)
        check_lookup(case, device, precision="int8")


@on("cpu", "native")
def test_nothing_to_round(device):
    attend = partial(ck.flash_attention, precision="int8", return_lse=True)
    x = normal(2, 70, 2, 128, device=device)
    out, lse = attend(x, x[:, :0], x[:, :0])
    assert not out.any() and (lse == -torch.inf).all()
    assert attend(x[:, :0], x, x)[0].shape == (2, 0, 2, 128)
    assert not attend(x, x, 0 * x)[0].any()
    for q, k in (0 * x, x), (x, 0 * x), (x, 0 * x + 3):
        out, lse = attend(q, k, 0 * x + 1)
        check_equal(out, torch.ones_like(x))
        torch.testing.assert_close(lse, unfused_attention(q.float(), k.float(), x.float())[1])


@on("cpu", "native")
@pytest.mark.parametrize("precision", BOUNDS)
def test_a_nan_shows_in_its_own_head(device, precision):
    for i in range(3):
        inputs = [normal(1, 70, 2, 128, device=device) for _ in "qkv"]
        inputs[i][0, 5, 1, 9] = torch.nan
        out = ck.flash_attention(*inputs, precision=precision)
        assert out[0, 5, 1, 9].isnan() and not out[0, :, 0].isnan().any()


def test_there_is_no_gradient():
    x = torch.randn(1, 8, 1, 64, requires_grad=True)
    with pytest.raises(ValueError, match="8 bits is not differentiable"):
        ck.flash_attention(x, x, x, precision="int8")


WIDE, ONE = torch.ones(1, 8, 2, 64, dtype=torch.bfloat16), torch.ones(())
BAD_CALLS = {
    'must be "int8" or "fp8"': {"precision": "int4"},
    "precision is None": {"out_dtype": torch.float16},
    "only 8 bits take one": {"precision": "fp8", "k_scale": ONE},
    "it needs k_scale": {"k": WIDE.char(), "precision": "int8"},
    "for precision 'int8'": {"q": WIDE.to(E4M3), "precision": "int8"},
    "v_scale has shape": {"v": WIDE.to(E4M3), "v_scale": torch.ones(64), "precision": "fp8"},
    "q_scale is torch.float64": {"q": WIDE.to(E4M3), "q_scale": ONE.double()},
    "out_dtype is torch.int8": {"precision": "fp8", "out_dtype": torch.int8},
    "at most 256": {"v": torch.ones(1, 8, 2, 264).to(WIDE), "precision": "fp8"},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ck.flash_attention(**dict.fromkeys("qkv", WIDE) | BAD_CALLS[message])


@pytest.fixture
def launched_on(monkeypatch):
    def pretend(target):
        monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[target])
        monkeypatch.setattr(compiler, "load", checking_load(launched := []))
        return launched

    plans.PLANS.clear()
    yield pretend
    plans.PLANS.clear()


def test_fp8_needs_its_tensor_cores(launched_on):
    launched = launched_on("sm_86")
    with pytest.raises(ValueError, match='sm_89 or newer GPU; use "int8"'):
        ck.flash_attention(WIDE, WIDE, WIDE, precision="fp8")
    assert not launched


@pytest.mark.parametrize("target", TARGETS)
def test_every_call_fits_its_kernels(target, launched_on):
    launched = launched_on(target)
    for kit in KITS:
        problem = Case(kit, 70).draw("cpu")
        attend(problem.q, problem.k, problem.v, **problem.options, precision="int8")
        assert launched[-1].smem_bytes <= TARGETS[target].smem_limit
        assert launched[-1].precision == "int8"
