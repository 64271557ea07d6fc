"""Packed queries, tree masks, rotary tables and `out=`: with PyTorch, launches, and errors."""

import math
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cute_kernels as ck
from cute_kernels.attention.kernels.config import AppendKernel, RotateKernel
from cute_kernels.reference.rotary import rotate
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support.harness import check_equal, on
from tests.support.kvcache_harness import STORED, Case, fill_unused
from tests.support.mock_kvcache import Attend
from tests.support.signatures import checking_load

# Their attention kernels are those of `test_serving`.
PACKED = Case(added=1).mixing((1, 40), (20, 9), (0, 5), (3, 0))
ROTARY = PACKED.having(pairs=64)
TREE = ROTARY.having(tree="each")
INT8 = PACKED.having(cache_dtype=torch.int8, scales="token", zeros=True)
BATCH = Case(dim=64, dtype=torch.float16, page_size=None, lengths=(40, 0), q_len=9, added=9)
BATCH = BATCH.having(tree="each")
CASES = {
    "packed": PACKED,
    "reading": PACKED.having(added=0),
    "tree": TREE,
    "int8": INT8,
    "batch": BATCH,
}
usual = on("cpu", "mock", "native")
attend = ck.flash_attention_kvcache


def cases(*names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


def plain_tensors(case, device):
    """Without NaN, which `opcheck` cannot compare, and without gaps."""
    call = case.draw()
    fill_unused(call, 0)
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in call.items()}


def outcome(call, function=attend, **changes):
    """The results, and the cache that is left."""
    results = function(**call | changes, return_lse=True)
    return *results, *[call[name].float() for name in STORED if name in call]


def check_same_outcome(case, device, changes, function=attend):
    """`changes` maps names to functions of the usual arguments."""
    call = plain_tensors(case, device)
    changed = {name: change(call.get(name)) for name, change in changes.items()}
    check_equal(outcome(call, function, **changed), outcome(plain_tensors(case, device)))


def strided(x):
    return torch.stack([x, x], -1)[..., 1]


def negated(x):
    return torch._neg_view(-x)


SPELLINGS = {
    "int64 offsets": {"cu_seqlens_q": torch.Tensor.long},
    "strided offsets": {"cu_seqlens_q": strided},
    "negated offsets": {"cu_seqlens_q": negated},
    "a bound": {"max_seqlen_q": lambda _: 20},
    "a NumPy bound": {"max_seqlen_q": lambda _: np.int32(20)},
    "a bound in a tensor": {"max_seqlen_q": lambda _: torch.tensor(20)},
    "a bound that is too small": {"max_seqlen_q": lambda _: 1},
    "a mask of bytes": {"tree_mask": torch.Tensor.byte},
    "a mask of int64": {"tree_mask": torch.Tensor.long},
    "a transposed mask": {"tree_mask": lambda x: x.T.contiguous().T},
    "strided tables": {"rotary_cos": strided, "rotary_sin": lambda x: x.T.contiguous().T},
    "negated tables": {"rotary_sin": negated},
    "fp64 tables": {"rotary_cos": torch.Tensor.double, "rotary_sin": torch.Tensor.double},
    "a NumPy flag": {"rotary_interleaved": np.bool_},
    "negated tokens": dict.fromkeys("qkv", negated),
}


@usual
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.full_except(device="mock")
def test_other_spellings_change_no_bit(device, spelling):
    check_same_outcome(TREE, device, SPELLINGS[spelling])


@usual
@pytest.mark.parametrize("length", [9, np.int64(9)], ids=repr)
def test_one_integer_for_all_packed_lengths(device, length):
    check_same_outcome(ROTARY.having(lengths=(9,) * 4), device, {"cache_seqlens": lambda _: length})


@usual
def test_tokens_may_be_slices_of_one_projection(device):
    call = plain_tensors(ROTARY, device)
    q, k, v = torch.cat([call[name] for name in "qkv"], 1).split([8, 2, 2], 1)
    check_equal(outcome(call, q=q, k=k, v=v), outcome(plain_tensors(ROTARY, device)))


@usual
def test_a_mask_without_columns_is_causal_and_tables_without_pairs_turn_nothing(device):
    call = plain_tensors(TREE, device)
    empty = {name: call[name][:, :0] for name in ("tree_mask", "rotary_cos", "rotary_sin")}
    check_equal(outcome(call, causal=False, **empty), outcome(plain_tensors(PACKED, device)))


@usual
@pytest.mark.parametrize("sequences, tokens", [(0, 0), (0, 24), (4, 0)])
@pytest.mark.parametrize("has_out", [False, True])
def test_no_sequences_or_no_tokens(device, sequences, tokens, has_out):
    call = plain_tensors(TREE, device)
    before = [call[name].clone() for name in STORED[:2]]
    call |= {name: call[name][:tokens] for name in ("q", "k", "v", "tree_mask")}
    call |= {name: call[name][:sequences] for name in ("cache_seqlens", "page_table")}
    call["cu_seqlens_q"] = 0 * call["cu_seqlens_q"][: sequences + 1]
    given = torch.ones_like(call["q"]) if has_out else None
    out, lse = attend(**call, out=given, return_lse=True)
    check_equal((out, lse), (torch.zeros_like(call["q"]), lse.new_full((8, tokens), -math.inf)))
    check_equal([call[name] for name in STORED[:2]], before)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_reference_rotation_is_a_complex_product(interleaved):
    x, angles = torch.randn(5, 2, 9, dtype=torch.float64), torch.randn(7, 3, dtype=torch.float64)
    positions = torch.tensor([6, 0, 3, 3, 1])
    parts = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(0, 3), slice(3, 6))
    result = rotate(x, angles.cos(), angles.sin(), positions, interleaved)
    before, after = (torch.complex(*(t[..., part] for part in parts)) for t in (x, result))
    torch.testing.assert_close(after, before * (1j * angles[positions, None]).exp())
    check_equal(result[..., 6:], x[..., 6:])


# With the rest of PyTorch.


@on("mock", "native")
@cases(*CASES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.full_except(case=TREE, dynamic=False)
def test_compile_with_out(device, case, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    call = plain_tensors(case, device)
    out = torch.full_like(call["q"], math.nan)
    found = outcome(call, compiled, out=out, max_seqlen_q=20)
    check_equal(found, outcome(plain_tensors(case, device)))
    check_equal(out, found[0])


@usual
@pytest.mark.full
def test_compile_with_halves_of_one_cache(device):
    def step(cache, q, offsets):
        halves = dict(zip(STORED, cache.chunk(2, 3), strict=False))
        attend(**call | halves | {"q": q, "cu_seqlens_q": offsets}, out=q)
        return q

    torch.compiler.reset()
    call = plain_tensors(ROTARY, device)
    ours, eager = (torch.cat([call["k_cache"], call["v_cache"]], 3) for _ in range(2))
    backend = "inductor" if device == "cuda" else "aot_eager"  # on the CPU it needs a C++ compiler
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for offsets in [0, 1, 21, 21, 24], [0, 0, 7, 20, 22]:
        offsets = torch.tensor(offsets, device=device)
        results = (
            compiled(ours, call["q"].clone(), offsets),
            step(eager, call["q"].clone(), offsets),
        )
        check_equal(*results)
        check_equal(ours, eager)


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
@pytest.mark.full
def test_opcheck(device, case):
    with OwnOps() as mode:
        attend(**plain_tensors(case, device))
    ((op, arguments),) = mode.calls
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@usual
@cases("packed", "batch")
@pytest.mark.full_except(device="mock")
@pytest.mark.parametrize("mode", [torch.no_grad, OwnOps])
def test_out_is_returned_with_a_new_version(device, case, mode):
    call = plain_tensors(case, device)
    out = torch.empty_like(call["q"])
    with mode():
        assert attend(**call, out=out) is out
    assert out._version and call["k_cache"]._version
    check_equal(out, attend(**plain_tensors(case, device)))


@usual
@pytest.mark.parametrize("case, dtype", [(TREE, torch.float16), (INT8, torch.bfloat16)])
def test_autocast_casts_the_tokens_but_not_the_tables(device, case, dtype):
    def casting(**call):
        with torch.autocast(device, dtype):
            return attend(**call, out=torch.empty_like(call["q"], dtype=case.dtype))

    check_same_outcome(case, device, dict.fromkeys("qkv", torch.Tensor.float), casting)


@usual
@pytest.mark.parametrize("name", ["q", "k", "rotary_cos", "rotary_sin", "out"])
@pytest.mark.full_except(device="mock")
def test_gradients_are_refused(device, name):
    call = plain_tensors(ROTARY, device)
    call["out"] = torch.empty_like(call["q"])
    call[name] = torch.nn.Parameter(call[name])
    with pytest.raises(ValueError, match=f"^{name} requires a gradient"):
        attend(**call)
    with torch.no_grad():
        check_equal(attend(**call), attend(**plain_tensors(ROTARY, device)))


def test_meta_tensors():
    out, lse = attend(**plain_tensors(TREE.having(v_dim=32), "meta"), return_lse=True)
    assert (out.shape, lse.shape) == ((24, 8, 32), (8, 24)) and out.is_meta


# Launches.


@pytest.mark.parametrize("order", ["bshd", "bhsd", "hbsd"])
@pytest.mark.parametrize("halves", [False, True])
def test_nothing_is_copied(launches, order, halves):
    case = TREE.having(order=order, halves=halves, out=order)
    call = case.placed(case.draw(), "cpu")
    attend(**call)
    assert [type(launch.config) for launch in launches] == [AppendKernel, RotateKernel, Attend]
    pointers = {name: x.data_ptr() for name, x in call.items() if torch.is_tensor(x)}
    passed = [{name for name in pointers if pointers[name] in x.pointers} for x in launches]
    places, tables = {"cache_seqlens", "cu_seqlens_q"}, {"rotary_cos", "rotary_sin"}
    cache = {"k_cache", "v_cache", "page_table"}
    assert passed[0] == places | tables | cache | {"k", "v"} and launches[0].config.vectors
    assert passed[1] == places | tables | {"q"}
    assert passed[2] - tables == places | cache | {"tree_mask", "out"}


@cases(*CASES)
@pytest.mark.parametrize("target", ["sm_90", "sm_80", "sm_86"])
@pytest.mark.full_except(target="sm_90")
def test_launches_fit_the_kernels_signatures(case, target, monkeypatch):
    launched = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS[target])
    monkeypatch.setattr(compiler, "load", checking_load(launched))
    with patch.dict(plans.PLANS, clear=True):
        attend(**case.draw())
    steps = [config.name.split("_")[1] for config in launched]
    first = ["append"] * bool(case.added) + ["rotate"] * bool(case.pairs)
    assert steps[: len(first)] == first
    assert sorted(steps[len(first) :]) in (["chunk"], ["decode"], ["chunk", "decode"])


# Errors.


def sliced(*index):
    return lambda x: x[index]


def on_meta(x):
    return x.to("meta")


def new_out(*shape, dtype=torch.bfloat16, device="cpu"):
    return lambda _: torch.empty(shape, dtype=dtype, device=device)


ALL = slice(None)
ERRORS = [
    (TREE, "cu_seqlens_q", torch.Tensor.tolist, TypeError, "cu_seqlens_q must be a torch.Tensor"),
    (TREE, "cu_seqlens_q", torch.Tensor.float, TypeError, "cu_seqlens_q is torch.float32"),
    (TREE, "cu_seqlens_q", on_meta, ValueError, "cu_seqlens_q is on meta"),
    (TREE, "cu_seqlens_q", sliced(None), ValueError, r"cu_seqlens_q has shape \(1, 5\)"),
    (TREE, "cu_seqlens_q", sliced(slice(0)), ValueError, r"cu_seqlens_q has shape \(0,\)"),
    (TREE, "cu_seqlens_q", sliced(slice(4)), ValueError, r"cache_seqlens has shape \(4,\).*\(3,\)"),
    (PACKED, "cu_seqlens_q", lambda x: None, ValueError, r"q has shape \(24, 8, 128\).*4 dim"),
    (TREE, "q", sliced(None), ValueError, "q has shape.*with cu_seqlens_q it must be"),
    (TREE, "q", sliced(ALL, slice(3)), ValueError, "must divide the 3 heads of q"),
    (TREE, "k", sliced(slice(5)), ValueError, r"k has shape \(5, 2, 128\).*the tokens of q"),
    (TREE, "v", sliced(None), ValueError, r"v has shape \(1, 24, 2, 128\)"),
    (TREE, "v", sliced(ALL, slice(1)), ValueError, "v has shape"),
    (TREE, "page_table", sliced(slice(3)), ValueError, "page_table has shape.*a batch of 4"),
    (TREE, "alibi_slopes", lambda x: torch.ones(3, 8), ValueError, "alibi_slopes has shape"),
    (TREE, "max_seqlen_q", lambda x: 2.5, TypeError, "max_seqlen_q is 2.5"),
    (TREE, "max_seqlen_q", lambda x: -1, ValueError, "max_seqlen_q is -1"),
    (TREE, "tree_mask", torch.Tensor.tolist, TypeError, "tree_mask must be a torch.Tensor"),
    (TREE, "tree_mask", torch.Tensor.float, TypeError, "tree_mask is torch.float32"),
    (TREE, "tree_mask", on_meta, ValueError, "tree_mask is on meta"),
    (TREE, "tree_mask", sliced(slice(5)), ValueError, "tree_mask has shape.*the 24 tokens of q"),
    (TREE, "tree_mask", sliced(None), ValueError, r"tree_mask has shape \(1, 24, 20\)"),
    (BATCH, "tree_mask", sliced(0), ValueError, r"tree_mask has shape \(9, 9\).*\(2, 9, 9\)"),
    (BATCH, "tree_mask", sliced(..., slice(5)), ValueError, r"tree_mask has shape \(2, 9, 5\)"),
    (TREE, "rotary_cos", lambda x: None, ValueError, "rotary_sin is given but rotary_cos is None"),
    (TREE, "rotary_sin", lambda x: None, ValueError, "rotary_cos is given but rotary_sin is None"),
    (TREE, "rotary_cos", torch.Tensor.numpy, TypeError, "rotary_cos must be a torch.Tensor"),
    (TREE, "rotary_cos", torch.Tensor.int, TypeError, "rotary_cos is torch.int32"),
    (TREE, "rotary_sin", torch.Tensor.half, TypeError, "rotary_sin is torch.float16"),
    (TREE, "rotary_sin", on_meta, ValueError, "rotary_sin is on meta"),
    (TREE, "rotary_sin", sliced(slice(3)), ValueError, r"rotary_sin \(3, 64\)"),
    (TREE, "rotary_cos rotary_sin", sliced(0), ValueError, r"rotary_cos has shape \(64,\)"),
    (TREE, "rotary_cos rotary_sin", sliced(slice(0)), ValueError, "a position or more"),
    (TREE, "rotary_cos rotary_sin", lambda x: x.repeat(1, 2), ValueError, "at most 64 pairs"),
    (TREE, "out", lambda x: [], TypeError, "out must be a torch.Tensor"),
    (TREE, "out", new_out(23, 8, 128), ValueError, r"out has shape \(23, 8, 128\)"),
    (TREE, "out", new_out(24, 8, 64), ValueError, "out has shape.*24, 8, 64"),
    (TREE, "out", new_out(24, 8, 128, dtype=torch.float32), TypeError, "out is torch.float32"),
    (TREE, "out", new_out(24, 8, 128, device="meta"), ValueError, "out is on meta"),
    (TREE, "out", lambda x: torch.empty(128).bfloat16().expand(24, 8, -1), ValueError, "out, of"),
    (BATCH, "out", new_out(18, 8, 64), ValueError, r"out has shape \(18, 8, 64\)"),
]


@pytest.mark.parametrize("case, names, change, error, text", ERRORS, ids=[x[4] for x in ERRORS])
def test_errors_come_before_any_launch(launches, case, names, change, error, text):
    call = case.draw()
    with pytest.raises(error, match=text):
        attend(**call | {name: change(call.get(name)) for name in names.split()})
    assert not launches
