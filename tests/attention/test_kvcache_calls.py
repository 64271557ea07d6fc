"""`flash_attention_kvcache` with the rest of PyTorch, its launches, and its errors."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cute_kernels as ck
from cute_kernels.attention.kernels.config import AppendKernel
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from examples import generate
from tests.support.harness import E4M3, check_equal, on
from tests.support.kvcache_harness import STORED, Case, appended, bits, check_cache, fill_unused
from tests.support.mock_kvcache import Attend
from tests.support.signatures import checking_load

PLAIN = Case(dim=64, lengths=(40, 0, 77), added=1)
INT8 = PLAIN.having(dim=128, cache_dtype=torch.int8, scales="token", zeros=True)
CASES = {
    "plain": PLAIN,
    "reading": PLAIN.having(added=0, window=(20, None)),
    "int8": INT8,
    "static": INT8.having(cache_dtype=E4M3, scales="expanded", zeros=False),
    "options": PLAIN.having(dim=128, softcap=2.5, alibi="h", sinks=True, scale=0.1),
}
usual = on("cpu", "mock", "native")
attend = ck.flash_attention_kvcache


def cases(*names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


def plain_tensors(case, device):
    """Without NaN, which `opcheck` cannot compare, and without gaps."""
    call = case.draw()
    fill_unused(call, 0)
    call = {name: x.to(device) if torch.is_tensor(x) else x for name, x in call.items()}
    if case.scales == "expanded":
        call |= {name: call[name].expand(*call["k_cache"].shape[:3], 1) for name in STORED[2:4]}
    return call


def stored(call):
    return [call[name].float() for name in STORED if name in call]


class OwnOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cute_kernels":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@on("mock", "native")
@cases(*CASES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.full_except(case=INT8, dynamic=False)
def test_compile(device, case, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    ours, eager = plain_tensors(case, device), plain_tensors(case, device)
    check_equal(compiled(**ours, return_lse=True), attend(**eager, return_lse=True))
    check_equal(stored(ours), stored(eager))


@usual
@pytest.mark.full_except(device="mock")
def test_compile_with_both_caches_in_one_tensor_and_an_integer_length(device):
    def step(caches, length):
        return attend(
            **call | {"k_cache": caches[0], "v_cache": caches[1], "cache_seqlens": length}
        )

    torch.compiler.reset()
    call = plain_tensors(PLAIN.having(lengths=(77, 77)), device)
    ours, eager = (torch.stack([call["k_cache"], call["v_cache"]]) for _ in range(2))
    backend = "inductor" if device == "cuda" else "aot_eager"  # on the CPU it needs a C++ compiler
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for length in 5, 40, 77:
        check_equal(compiled(ours, length), step(eager, length))
        check_equal(ours, eager)


@usual
@cases("plain", "reading", "int8", "static")
@pytest.mark.parametrize("mode", [torch.no_grad, OwnOps])
def test_what_is_written_gets_a_new_version(device, case, mode):
    call = plain_tensors(case, device)
    versions = {name: x._version for name, x in call.items() if torch.is_tensor(x)}
    with mode():
        attend(**call)
    changed = {name for name, version in versions.items() if call[name]._version != version}
    assert changed == set(STORED[: 6 if case.scales == "token" else 2 * case.added])


@usual
def test_gradients_are_refused(device):
    case = CASES["options"]
    expected = attend(**plain_tensors(case, device))
    for name in "q", "k_cache", "v", "sinks":
        call = plain_tensors(case, device)
        call[name] = torch.nn.Parameter(call[name])
        with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
            attend(**call)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                check_equal(attend(**call), expected)
    with torch.inference_mode():
        check_equal(attend(**plain_tensors(case, device)), expected)


@usual
@pytest.mark.parametrize("case, dtype", [(PLAIN, torch.float16), (INT8, torch.bfloat16)])
def test_autocast_follows_the_cache_unless_it_is_quantized(device, case, dtype):
    call = plain_tensors(case, device)
    with torch.autocast(device, dtype):
        out = attend(**call | {name: call[name].float() for name in "qkv"})
    check_equal(out, attend(**plain_tensors(case, device)))


@usual
@pytest.mark.parametrize("length", [33, np.int64(33), -4, 2**40], ids=repr)
def test_one_integer_for_all_lengths(device, length):
    call = plain_tensors(PLAIN.having(lengths=(64, 64), capacity=64), device)
    lengths = torch.full((2,), length, device=device)
    check_equal(*(attend(**call | {"cache_seqlens": x}) for x in (length, lengths)))


@on("native", "sm_86")
@pytest.mark.parametrize("case", [PLAIN.having(dim=128), INT8], ids=["bf16", "int8"])
def test_one_graph_serves_any_lengths(device, case):
    case, graph = case.having(capacity=2048), torch.cuda.CUDAGraph()
    static = case.placed(case.draw(), device)
    attend(**static, return_lse=True)
    with torch.cuda.graph(graph):
        results = attend(**static, return_lse=True)
    for lengths in (2000, 3, 0), (0, 0, 0), (500, 2047, 2048):
        call = case.having(lengths=lengths).draw()
        eager = case.placed(call, device)
        for name, tensor in eager.items():
            if torch.is_tensor(tensor):
                bits(static[name]).copy_(bits(tensor))
        graph.replay()
        check_equal(results, attend(**eager, return_lse=True))
        check_cache(static, appended(call))


def test_the_output_keeps_the_order_of_q():
    case = PLAIN.having(q_len=3, order="bhsd")
    assert attend(**case.placed(case.draw(), "cpu")).transpose(1, 2).is_contiguous()


def test_meta_tensors():
    out, lse = attend(**plain_tensors(INT8.having(v_dim=32), "meta"), return_lse=True)
    assert (out.shape, lse.shape) == ((3, 1, 8, 32), (3, 8, 1)) and out.is_meta


def test_the_reference_agrees_with_flash_attention_in_fp64():
    q, k, v = torch.randn(3, 2, 9, 2, 5, dtype=torch.float64)
    caches = torch.zeros(2, 2, 12, 2, 5, dtype=torch.float64)
    steps = [
        attend(q[:, a:b], *caches, a, k=k[:, a:b], v=v[:, a:b]) for a, b in [(0, 5), (5, 6), (6, 9)]
    ]
    torch.testing.assert_close(torch.cat(steps, 1), ck.flash_attention(q, k, v, causal=True))


@pytest.mark.parametrize("order", ["bshd", "bhsd"])
def test_one_append_then_one_attention_and_no_copy(launches, order):
    call = INT8.having(order=order).placed(INT8.draw(), "cpu")
    for _ in range(2):
        attend(**call)
    assert [type(launch.config) for launch in launches] == [AppendKernel, Attend] * 2
    assert launches[0].config.vectors and len(plans.PLANS) == 2  # and its launch
    shared = {call[name].data_ptr() for name in (*STORED, "cache_seqlens", "page_table")}
    assert shared | {call["k"].data_ptr(), call["v"].data_ptr()} == set(launches[0].pointers)
    assert shared | {call["q"].data_ptr()} < set(launches[1].pointers)


@pytest.fixture
def compiled(monkeypatch):
    """Lists the configs of the real launches, and holds their arguments against the kernels'."""
    configs = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS["sm_90"])
    monkeypatch.setattr(compiler, "load", checking_load(configs))
    with patch.dict(plans.PLANS, clear=True):
        yield configs


@cases(*CASES)
def test_launches_fit_the_kernels_signatures(compiled, case):
    attend(**case.draw())
    assert len(compiled) == 1 + case.added


def test_no_compile_depends_on_a_length_or_a_page_size(compiled):
    for i, page_size in enumerate([16, 1, 3, 48, 256, 1000]):
        sizes = {"lengths": (70 * i + 1,) * (i + 1), "page_size": page_size, "added": 1 + 9 * i}
        attend(**PLAIN.having(**sizes, scale=0.1 * i, window=(i, None)).draw())
    assert set(compiled) == set(compiled[:3])


def sliced(*index):
    return lambda x: x[index]


ALL = slice(None)
ERRORS = [
    (PLAIN, "q", lambda x: None, TypeError, "q must be a torch.Tensor"),
    (PLAIN, "q", sliced(0), ValueError, "4 dimensions"),
    (PLAIN, "q", sliced(ALL, ALL, slice(3)), ValueError, "2 heads of the caches must divide the 3"),
    (PLAIN, "q", sliced(..., slice(32)), ValueError, "same head dim"),
    (PLAIN, "q", torch.Tensor.half, TypeError, "k_cache is torch.bfloat16; it must be one of"),
    (PLAIN, "k_cache", lambda x: x.to("meta"), ValueError, "k_cache is on meta"),
    (PLAIN, "k_cache", lambda x: x[:1].expand_as(x), ValueError, "k_cache, of shape.*share memory"),
    (PLAIN, "v_cache", torch._neg_view, ValueError, "v_cache is lazily negated"),
    (PLAIN, "v_cache", lambda x: x.to(E4M3), TypeError, "v_cache is torch.float8_e4m3fn"),
    (PLAIN, "v_cache", sliced(slice(2)), ValueError, "differ only in their head dim"),
    (PLAIN, "v_cache", lambda x: x.repeat(1, 1, 1, 9), ValueError, "at most 512"),
    (PLAIN, "cache_seqlens", lambda x: 3.0, TypeError, "cache_seqlens is 3.0"),
    (PLAIN, "cache_seqlens", lambda x: None, TypeError, "cache_seqlens is None"),
    (PLAIN, "cache_seqlens", torch.Tensor.float, TypeError, "cache_seqlens is torch.float32"),
    (PLAIN, "cache_seqlens", sliced(slice(2)), ValueError, r"\(batch,\) = \(3,\)"),
    (PLAIN, "page_table", lambda x: None, ValueError, "equal unless there is a page_table"),
    (PLAIN, "page_table", torch.Tensor.tolist, TypeError, "page_table must be a torch.Tensor"),
    (PLAIN, "page_table", sliced(0), ValueError, "page_table has shape"),
    (PLAIN, "page_table", lambda x: x[:, :1].expand(3, 2**26), ValueError, "has room for"),
    (PLAIN, "k", lambda x: None, ValueError, "v is given but k is None"),
    (PLAIN, "k", torch.Tensor.half, TypeError, "but k is torch.float16"),
    (PLAIN, "k", sliced(0), ValueError, "k has shape"),
    (PLAIN, "v", lambda x: x.repeat(1, 2, 1, 1), ValueError, "v has shape"),
    (PLAIN, "k_scale", lambda x: torch.ones(()), ValueError, "only int8 and fp8 caches have"),
    (PLAIN, "scale", lambda x: float("nan"), ValueError, "scale is nan"),
    (PLAIN, "causal", lambda x: "yes", ValueError, "causal is 'yes'"),
    (PLAIN, "window", lambda x: (-1, 0), ValueError, r"window\[0\] is -1"),
    (PLAIN, "softcap", lambda x: 0, ValueError, "softcap is 0"),
    (PLAIN, "sinks", lambda x: torch.ones(2), ValueError, "sinks has shape"),
    (PLAIN, "alibi_slopes", lambda x: torch.ones(2), ValueError, "alibi_slopes has shape"),
    (INT8, "v_scale", lambda x: None, ValueError, "v_scale is None.*needs scales"),
    (INT8, "k_scale", lambda x: 0.5, TypeError, "k_scale must be a torch.Tensor"),
    (INT8, "k_scale", torch.Tensor.half, TypeError, "k_scale is torch.float16"),
    (INT8, "k_scale", sliced(..., 0), ValueError, "k_scale has shape.*must broadcast"),
    (INT8, "k_scale", lambda x: x.as_strided(x.shape, [1] * 4), ValueError, "k_scale, of shape"),
    (INT8, "k_zero", torch.Tensor.float, TypeError, "k_zero is torch.float32"),
    (INT8, "v_zero", sliced(0, 0), ValueError, "v_zero has shape.*for each token and head"),
    (CASES["static"], "k_zero", lambda x: torch.ones(()).char(), ValueError, "only int8 caches"),
]


@pytest.mark.parametrize("case, name, change, error, text", ERRORS, ids=[x[4] for x in ERRORS])
def test_errors_come_before_any_launch(launches, case, name, change, error, text):
    call = case.draw()
    with pytest.raises(error, match=text):
        attend(**call | {name: change(call.get(name))})
    assert not launches


@on("cpu", "mock", "native")
def test_the_example_agrees_with_recomputation(device, capsys):
    generate.main(device)
    assert "agree" in capsys.readouterr().out


def test_the_example_notices_a_stale_cache(monkeypatch):
    def forgetful(q, k_cache, v_cache, *arguments, **options):
        return attend(q, k_cache.zero_(), v_cache.zero_(), *arguments, **options)

    monkeypatch.setattr(ck, "flash_attention_kvcache", forgetful)
    with pytest.raises(SystemExit, match="differ"):
        generate.main("cpu")
