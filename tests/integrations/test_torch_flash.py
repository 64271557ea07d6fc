"""Our kernels behind aten's flash attention operators, against the calls that they stand for."""

import inspect
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.nn import attention, functional
from torch.nn.attention.varlen import varlen_attn

import cute_kernels as ck
from cute_kernels.attention import backward
from cute_kernels.integrations import torch_flash
from tests.support.harness import VIEWS, check_equal, check_gradients_result, gradients, normal, on

aten = torch.ops.aten
host_side = on("cpu", "mock", "native")
pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")  # of a replaced kernel


@contextmanager
def activated():
    torch_flash.register()
    attention.activate_flash_attention_impl("cute_kernels")
    try:
        yield
    finally:
        attention.restore_flash_attention_impl()


@pytest.fixture
def active(device):
    """PyTorch has these operators for CUDA alone, so on the CPU they are given the same kernels."""
    if device == "cuda":
        with activated():
            yield
    else:
        handle = torch_flash.override("CPU")
        yield
        handle.remove()


def step(function, inputs):
    """The results, and the gradients through the first."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    results = function(*leaves)
    return *results, *torch.autograd.grad(results[0], leaves, results[0].detach().cos())


def qkv(device, q_len=20, k_len=33):
    return normal(2, q_len, 4, 64, device=device), *normal(2, 2, k_len, 2, 64, device=device)


@host_side
@pytest.mark.parametrize(("causal", "dropout_p"), [(False, 0.0), (True, 0.25)])
def test_the_sdpa_operator(device, active, causal, dropout_p):
    def theirs(*inputs):
        inputs = [x.transpose(1, 2) for x in inputs]
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*inputs, dropout_p, causal, scale=2)
        return out.transpose(1, 2), lse

    options = {"causal": causal, "dropout_p": dropout_p, "scale": 2, "return_lse": True}
    inputs = qkv(device)
    check_equal(step(theirs, inputs), step(partial(ck.flash_attention, **options), inputs))


@host_side
def test_varlen_attn(device, active):
    q, k, v = normal(3, 40, 2, 64, device=device)
    starts = torch.tensor([[0, 9, 9, 40], [0, 20, 25, 40]], device=device, dtype=torch.int32)

    def theirs(*inputs):
        aux = attention.varlen.AuxRequest(lse=True)
        return varlen_attn(*inputs, *starts, 31, 20, window_size=(5, 2), return_aux=aux)

    def ours(*inputs):
        return ck.flash_attention_varlen(*inputs, *starts, window=(5, 2), return_lse=True)

    check_equal(step(theirs, (q, k, v)), step(ours, (q, k, v)))
    if hasattr(attention.varlen, "varlen_attn_out"):
        out = torch.zeros_like(q)
        attention.varlen.varlen_attn_out(out, q, k, v, *starts, 31, 20, window_size=(5, 2))
        check_equal(out, ours(q, k, v)[0])


@host_side
def test_a_window_that_hides_nothing_keeps_varlen_attn_from_cudnn(device, active):
    """With over 128 queries, or cuDNN would not want the call."""
    q, (k, v) = normal(150, 2, 64, device=device), normal(2, 50, 2, 64, device=device)
    starts = torch.tensor([[0, 140, 150], [0, 20, 50]], device=device, dtype=torch.int32)

    def theirs(*inputs):
        return [varlen_attn(*inputs, *starts, 140, 30, window_size=(30, -1))]

    def ours(*inputs):
        return [ck.flash_attention_varlen(*inputs, *starts, window=(30, None))]

    actual = step(theirs, (q, k, v))
    check_equal(actual, step(ours, (q, k, v)))
    check_equal(actual[0], ck.flash_attention_varlen(q, k, v, *starts))


@host_side
@pytest.mark.parametrize("packed", [False, True])
def test_a_gradient_of_the_lse(device, packed):
    """Only newer schemas have the argument, so the kernels are called directly."""
    inputs, starts, attend = qkv(device), [None, None], ck.flash_attention
    if packed:
        inputs, attend = [x.flatten(0, 1) for x in inputs], ck.flash_attention_varlen
        starts = torch.tensor([[0, 9, 40], [0, 20, 66]], device=device, dtype=torch.int32)
    sizes = *starts, 31, 46, 0.0, False
    out, lse, *state, _ = torch_flash._forward(*inputs, *sizes, False)
    dout, dlse = out.cos(), lse.sin()
    actual = torch_flash._backward(dout, *inputs, out, lse, *sizes, *state, grad_logsumexp=dlse)
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = attend(*leaves, *(starts if packed else ()), return_lse=True)
    check_equal(actual, torch.autograd.grad(results, leaves, (dout, dlse)))


@pytest.mark.parametrize(
    ("operator", "kernel"),
    [
        ("_flash_attention_forward", torch_flash._forward),
        ("_flash_attention_backward", torch_flash._backward),
        ("_scaled_dot_product_flash_attention", torch_flash._sdpa_forward),
    ],
)
def test_the_kernels_take_every_argument_of_the_schema(operator, kernel):
    schema = getattr(aten, operator).default._schema.arguments
    ours = inspect.signature(kernel).parameters
    positional = [name for name, x in ours.items() if x.kind == x.POSITIONAL_OR_KEYWORD]
    assert [x.name for x in schema if not x.kwarg_only] == positional
    passed_on = ("scale", "window_size_left", "window_size_right") if "scores" in ours else ()
    assert {x.name for x in schema} <= {*ours, *passed_on}


@on("mock")
@pytest.mark.parametrize("view", ["heads first", "unbound", "dim outermost", "broadcast batch"])
def test_results_are_laid_out_as_compiled_graphs_expect(device, active, view):
    def both(q, k, v):
        out, lse, *sizes, state, unused, debug = aten._scaled_dot_product_flash_attention(q, k, v)
        arguments = out, q, k, v, out, lse, *sizes, 0.0, False, state, unused
        results = aten._scaled_dot_product_flash_attention_backward(*arguments)
        return [(x.shape, x.stride(), x.dtype) for x in (out, lse, state, unused, debug, *results)]

    inputs = [VIEWS[view](x).transpose(1, 2) for x in qkv(device)]
    metas = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs]
    assert both(*inputs) == both(*metas)


@on("cpu")
@pytest.mark.parametrize("name", ["return_debug_mask", "seqused_k", "alibi_slopes"])
def test_arguments_that_cannot_be_honoured_raise(device, active, name):
    options = {"return_debug_mask": False, name: name == "return_debug_mask" or torch.ones(2)}
    with pytest.raises(ValueError, match=name):
        aten._flash_attention_forward(*qkv(device), None, None, 20, 33, 0.0, False, **options)


def test_activation_replaces_the_cuda_kernels_until_it_is_undone():
    before = torch._C._dispatch_dump("aten::_flash_attention_forward")
    with activated():
        assert attention.current_flash_attention_impl() == "cute_kernels"
        assert torch._C._dispatch_dump("aten::_flash_attention_forward") != before
    assert torch._C._dispatch_dump("aten::_flash_attention_forward") == before


@on("native")
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_sdpa_reaches_the_kernels(device, mode, monkeypatch):
    def attend(*inputs):
        inputs = [x.transpose(1, 2) for x in inputs]
        return [functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)]

    calls, run = [], backward.op.run
    monkeypatch.setattr(backward.op, "run", lambda *a: calls.append(None) or run(*a))
    inputs, dout = qkv(device, 200, 200), normal(2, 200, 4, 64, device=device)
    torch.compiler.reset()
    function = torch.compile(attend, fullgraph=True, mode=mode) if mode else attend
    with (
        attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        with activated():
            for _ in range(3):  # a CUDA graph is warmed up, recorded and replayed
                torch.compiler.cudagraph_mark_step_begin()
                actual = gradients(function, inputs, [dout.transpose(1, 2)])
                check_gradients_result(actual, *inputs, dout, causal=True)
        assert calls
        calls.clear()
        gradients(attend, inputs, [dout.transpose(1, 2)])
        assert not calls
