"""Which calls `route_sdpa` takes, wherever they are made, and which it leaves to PyTorch."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import cute_kernels as ck
from cute_kernels.attention import forward, heads_first
from cute_kernels.integrations.sdpa import _log_once, disable_routing, enable_routing, route_sdpa
from tests.support.harness import check_equal, check_error, normal, on

host_side = on("mock", "native")


@pytest.fixture
def served(monkeypatch):
    """A list that grows with each forward of ours."""
    calls, key = [], forward.op.key
    for planned in forward.op, heads_first._forward:
        monkeypatch.setattr(planned, "key", lambda *a: calls.append(None) or key(*a))
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield calls


def qkv(device, dim=64, dtype=torch.bfloat16):
    return normal(3, 2, 2, 20, dim, device=device, dtype=dtype).unbind()


@host_side
def test_calls_are_routed_inside_the_block_only(device, served):
    (q, k, v), mask = qkv(device), torch.rand(2, 1, 20, 20, device=device) < 0.7
    calls = [
        ((q, k, v, mask), {"scale": 0.3}),
        ((), {"query": q, "key": k[:, :1], "value": v[:, :1], "enable_gqa": True}),
        ((q[:, :, :5], k, v, None, 0.0, True), {}),
    ]
    expected = [ck.scaled_dot_product_attention(*args, **kwargs) for args, kwargs in calls]
    served.clear()
    with route_sdpa():
        with route_sdpa(strict=True):
            pass
        check_equal([sdpa(*args, **kwargs) for args, kwargs in calls], expected)
    sdpa(q, k, v)
    assert len(served) == len(calls)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_decorator_leaves_after_an_error(served):
    @route_sdpa()
    def attend(*tensors):
        return sdpa(*tensors)

    q, k, v = qkv("cpu")
    with pytest.raises(ValueError, match="same dim"):
        attend(q, k[..., :8], v)
    sdpa(q, k, v)
    assert not served and attend.__name__ == "attend"
    check_equal(attend(q, k, v), ck.scaled_dot_product_attention(q, k, v))


def test_routing_for_the_whole_process(served):
    tensors, wide = qkv("cpu"), qkv("cpu", dim=520)
    try:
        enable_routing(strict=True)
        with pytest.raises(ValueError, match="head dim"):
            sdpa(*wide)
        enable_routing()
        sdpa(*wide)
        with route_sdpa():
            pass
        with ThreadPoolExecutor(1) as pool:
            pool.submit(sdpa, *tensors).result()
        assert len(served) == 1
    finally:
        disable_routing()
    sdpa(*tensors)
    assert len(served) == 1 and torch.backends.mha.get_fastpath_enabled()
    with route_sdpa():
        disable_routing()
        sdpa(*tensors)
    assert len(served) == 2


def second_derivative(x):
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(sdpa(x, x, x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


@host_side
@pytest.mark.parametrize("strict", [False, True])
def test_the_math_backend_gives_second_derivatives(device, served, strict):
    x = qkv(device)[0]
    with sdpa_kernel(SDPBackend.MATH):
        expected = second_derivative(x)
        with route_sdpa(strict=strict):
            check_equal(second_derivative(x), expected)
    with route_sdpa(strict=strict), sdpa_kernel(SDPBackend.MATH):
        check_equal(second_derivative(x), expected)
    assert not served


@pytest.mark.parametrize(
    ("names", "set_priority", "ours"),
    [
        ("FLASH_ATTENTION", False, True),
        ("EFFICIENT_ATTENTION", False, True),
        ("MATH CUDNN_ATTENTION", False, True),
        ("FLASH_ATTENTION MATH", True, True),
        ("MATH FLASH_ATTENTION", True, False),
    ],
)
def test_fused_backends_are_routed_unless_math_comes_first(served, names, set_priority, ours):
    backends = [getattr(SDPBackend, name) for name in names.split()]
    with route_sdpa(strict=True), sdpa_kernel(backends, set_priority):
        sdpa(*qkv("cpu"))
    assert len(served) == ours


def test_the_math_backend_inside_a_compiled_function(served):
    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            x = sdpa(x, x, x)
        return sdpa(x, x, x)

    with route_sdpa(strict=True):
        torch.compile(function, fullgraph=True, backend="aot_eager")(qkv("cpu")[0])
    assert len(served) == 1


def test_each_reason_for_leaving_a_call_is_logged_once(caplog):
    _log_once.cache_clear()
    tensors, wide = qkv("cpu"), qkv("cpu", dim=520)
    with caplog.at_level(logging.INFO, "cute_kernels"):
        sdpa(*wide)
        assert not caplog.records
        for _ in range(2):
            with route_sdpa():
                sdpa(*tensors)
                sdpa(*wide)
                with sdpa_kernel(SDPBackend.MATH):
                    sdpa(*tensors)
    head_dim, math = caplog.records
    assert head_dim.levelname == "WARNING" and "query has a head dim over 512" in head_dim.message
    assert math.levelname == "INFO" and "math backend" in math.message


def check_left_to_torch(tensors, cause, served, unwrap=lambda x: x):
    with route_sdpa():
        actual = sdpa(*tensors)
    check_equal(unwrap(actual), unwrap(sdpa(*tensors)))
    assert not served
    with route_sdpa(strict=True), pytest.raises(ValueError, match=cause):
        sdpa(*tensors)


def test_the_widest_heads_are_routed(served):
    with route_sdpa(strict=True):
        sdpa(*qkv("cpu", dim=512))
    assert served


def test_wide_heads_and_wrapped_tensors_are_left_to_torch(served):
    check_left_to_torch(qkv("cpu", dim=520), "query has a head dim over 512", served)
    pairs = list(map(TwoTensor, qkv("cpu"), qkv("cpu")))
    check_left_to_torch(pairs, "subclass", served, lambda x: (x.a, x.b))
    nested = torch.nested.nested_tensor([torch.randn(2, n, 16) for n in (3, 5)])
    check_left_to_torch([nested] * 3, "nested", served, lambda x: x.unbind())


def test_torch_func_is_left_to_torch(served):
    gradient, (x, *_) = torch.func.grad(lambda x: sdpa(x, x, x).sum()), qkv("cpu")
    with route_sdpa():
        actual = gradient(x)
    check_equal(actual, gradient(x))
    assert not served


@on("native")
def test_fp32_on_a_gpu_is_left_to_torch_except_under_autocast(device, served):
    tensors = qkv(device, dtype=torch.float32)
    check_left_to_torch(tensors, "query is torch.float32 on cuda", served)
    with route_sdpa(strict=True), torch.autocast(device, torch.bfloat16):
        assert sdpa(*tensors).dtype == torch.bfloat16
    assert len(served) == 1


def encoder(device):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 64, 0.0, "gelu", batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).to(device, torch.bfloat16)
    hidden = torch.arange(20, device=device) >= torch.tensor([[20], [9]], device=device)
    return model, normal(2, 20, 128, device=device), hidden


def train(function, x, *args, **kwargs):
    x = x.detach().requires_grad_()
    torch.manual_seed(1)
    out = function(x, *args, **kwargs)
    out.backward(torch.arange(x.shape[-1], device=x.device).sin().to(out).expand_as(out))
    return out.detach(), x.grad


@host_side
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.full_except(backend=None)
def test_torchs_own_transformer(device, served, backend):
    model, x, hidden = encoder(device)
    exact = train(deepcopy(model).double(), x.double(), src_key_padding_mask=hidden)
    baseline = train(model, x, src_key_padding_mask=hidden)
    assert not served
    model = torch.compile(model, fullgraph=True, backend=backend) if backend else model
    with route_sdpa(strict=True):
        actual = train(model, x, src_key_padding_mask=hidden)
    assert len(served) == 2
    for results in zip(actual, exact, baseline, strict=True):
        check_error(*results)


@host_side
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_inference_fast_path_does_not_get_past(device, served, mode):
    model, x, hidden = encoder(device)
    with mode(), route_sdpa(strict=True):
        model.eval()(x, src_key_padding_mask=hidden)
        model.layers[0].self_attn(x, x, x, need_weights=False)
        torch.compile(model.layers[0], fullgraph=True, backend="aot_eager")(x)
    assert len(served) == 4


def with_dropout(x, attend=sdpa):
    return attend(x, x * 2, x + 1, dropout_p=0.25)


@host_side
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_by_the_same_kernel(device, served, reentrant):
    x, saving = qkv(device)[0], partial(checkpoint, use_reentrant=reentrant)
    expected = train(with_dropout, x, ck.scaled_dot_product_attention)
    with route_sdpa():
        check_equal(train(partial(saving, with_dropout), x), expected)
    check_equal(train(partial(saving, route_sdpa()(with_dropout)), x), expected)
    assert len(served) == 5


@host_side
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_checkpoint_keeps_its_route_after_the_block(device, served, reentrant, depth):
    x, function = qkv(device)[0], with_dropout
    for _ in range(depth):
        function = partial(checkpoint, function, use_reentrant=reentrant)
    actual = train(route_sdpa()(function), x)
    check_equal(actual, train(with_dropout, x, ck.scaled_dot_product_attention))
    served.clear()
    with_dropout(x)
    assert not served and torch.backends.mha.get_fastpath_enabled()


@host_side
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around_backward", [nullcontext, route_sdpa])
def test_routed_and_unrouted_calls_in_one_backward(device, served, reentrant, around_backward):
    def mixed(x):
        return route_sdpa()(with_dropout)(with_dropout(x))

    def step(saving):
        leaf = x.detach().requires_grad_()
        torch.manual_seed(1)
        hidden = saving(with_dropout, leaf)
        with route_sdpa():
            hidden = saving(with_dropout, hidden)
        out = saving(mixed, hidden)
        with around_backward():
            out.backward(x)
        return out.detach(), leaf.grad

    x = qkv(device)[0]
    expected = step(lambda function, x: function(x))
    check_equal(step(partial(checkpoint, use_reentrant=reentrant)), expected)
    assert len(served) == 2 + 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_with_its_backward_after_the_block(served, reentrant):
    model, x, _ = encoder("cpu")
    saving = partial(checkpoint, model, use_reentrant=reentrant)
    check_equal(train(route_sdpa()(saving), x), train(route_sdpa()(model), x))
    assert len(served) == 4 + 2


@pytest.mark.full
def test_the_compilers_disk_cache_tells_the_routes_apart(served, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    tensors, counts = qkv("cpu"), []
    for route in nullcontext(), route_sdpa(), nullcontext():
        torch.compiler.reset()
        with torch.compiler.config.patch(force_disable_caches=False), route:
            torch.compile(lambda *tensors: sdpa(*tensors), fullgraph=True)(*tensors)
        counts.append(len(served))
    assert counts == [0, 1, 1]


def test_a_graph_break_inside_the_block(served):
    def function(x):
        with route_sdpa():
            torch._dynamo.graph_break()
            return with_dropout(x)

    x = qkv("cpu")[0]
    compiled = torch.compile(function, backend="aot_eager")
    for count in 1, 2:
        compiled(x)
        with_dropout(x)
        assert len(served) == count


def test_a_compiled_checkpoint(served):
    def function(x):
        return checkpoint(with_dropout, x, use_reentrant=False)

    x, compiled = qkv("cpu")[0], torch.compile(function, fullgraph=True, backend="aot_eager")
    with route_sdpa():
        actual = train(compiled, x)
    assert served
    check_equal(actual, train(with_dropout, x, ck.scaled_dot_product_attention))
    served.clear()
    with_dropout(x)
    assert not served


def in_a_block(x):
    with route_sdpa():
        return checkpoint(with_dropout, x, use_reentrant=False)


@pytest.mark.parametrize("function", [in_a_block, route_sdpa()(with_dropout)])
def test_entered_inside_a_compiled_function(served, function):
    x, compiled = qkv("cpu")[0], torch.compile(function, fullgraph=True, backend="aot_eager")
    actual = train(compiled, x)
    assert served
    check_equal(actual, train(with_dropout, x, ck.scaled_dot_product_attention))
    served.clear()
    with_dropout(x)
    assert not served
