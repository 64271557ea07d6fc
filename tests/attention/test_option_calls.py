"""Attention's options under autograd, checkpointing, tracers and CUDA graphs."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cute_kernels as ck
from tests.support.harness import check_equal, on

pytestmark = on("cpu", "mock", "native")
OP = torch.ops.cute_kernels.flash_attention.default


def draw(device, length=20, dtype=torch.float16):
    """The differentiable inputs, then a padding mask and a tensor mask."""
    q, k, v = torch.randn(3, 2, length, 2, 16, device=device, dtype=dtype)
    bias, sinks = torch.randn(2, 1, length, device=device), q.new_empty(2).normal_()
    valid = torch.randint(2, (2, length), device=device)
    mask = torch.rand(length, length, device=device) < 0.8
    return q, k, v, bias, sinks, valid, mask


def dense(q, k, v, bias, sinks, valid, mask, module=ck):
    options = {
        "window": (7, None),
        "q_valid": valid.flip(1),
        "kv_valid": valid,
        "segment_ids": valid.cumsum(1) // 6,
        "alibi_slopes": sinks.detach().abs(),
        "softcap": 5,
        "dropout_p": 0.25,
        "deterministic": True,
    }
    return module.flash_attention(q, k, v, attn_mask=mask, bias=bias, sinks=sinks, **options)


def varlen(q, k, v, bias, sinks, valid, mask, module=ck):
    offsets = valid.sum(1).cumsum(0)
    packed = [t.flatten(0, 1) for t in (q + bias[:, 0].T[:, :, None].to(q), k, v)]
    options = {"causal": True, "sinks": sinks, "dropout_p": 0.25, "deterministic": True}
    return module.flash_attention_varlen(*packed, offsets, offsets, **options)


def sdpa(q, k, v, bias, sinks, valid, mask, module=ck):
    q, k, v = (t.transpose(1, 2) for t in (q * sinks[:, None], k[:1], v[:, :, :1]))
    return module.scaled_dot_product_attention(q, k, v, bias.to(q), 0.25, True)


def train(fn, inputs):
    leaves = [t.detach().requires_grad_() for t in inputs[:5]]
    torch.manual_seed(1)
    out = fn(*leaves, *inputs[5:])
    out.backward(torch.arange(out.shape[-1], device=out.device).sin().to(out).expand_as(out))
    return [out, *(t.grad for t in leaves)]


every_function = pytest.mark.parametrize("fn", [dense, varlen, sdpa])


@every_function
@pytest.mark.slow
def test_one_seed_drops_what_the_reference_drops(device, fn):
    inputs = draw(device)
    expected = train(partial(fn, module=ck.reference), inputs)
    torch.testing.assert_close(train(fn, inputs), expected, atol=2e-2, rtol=2e-3)


def selective(*saved):
    contexts = partial(create_selective_checkpoint_contexts, list(saved))
    return {"use_reentrant": False, "context_fn": contexts}


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, selective(), selective(OP)],
    ids=["reentrant", "non-reentrant", "selective, recomputed", "selective, saved"],
)
def test_checkpoint(device, options):
    inputs = draw(device)
    check_equal(train(partial(checkpoint, dense, **options), inputs), train(dense, inputs))


def test_a_policy_that_saves_an_earlier_random_op(device):
    def fn(q, *others):
        return dense(q * torch.rand_like(q), *others)

    inputs, options = draw(device), selective(OP, torch.ops.aten.rand_like.default)
    check_equal(train(partial(checkpoint, fn, **options), inputs), train(fn, inputs))


@every_function
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.full_except(device="mock", fn=dense, dynamic=False)
def test_compile(device, fn, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(fn, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for length in (20, 33)[: 1 + dynamic]:
        inputs = draw(device, length)
        check_equal(train(compiled, inputs), train(fn, inputs))


@pytest.mark.full
def test_compile_with_a_prepared_mask_and_numpy_sides(device):
    def fn(q, k, v, mask, left):
        return ck.flash_attention(q, k, v, attn_mask=mask, window=[left, 2])

    torch.compiler.reset()
    compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")
    for left in 3, 4, np.int64(5), np.int64(6):
        q, k, v, *_, mask = draw(device)
        check_equal(compiled(q, k, v, ck.prepare_mask(mask), left), fn(q, k, v, mask, left))


def test_autocast_leaves_bias_and_sinks_in_fp32(device):
    inputs = draw(device, dtype=torch.float32)
    with torch.autocast(device, torch.float16):
        actual = train(dense, inputs)
    expected = train(dense, [*(t.half() for t in inputs[:3]), *inputs[3:]])
    check_equal(actual, expected, check_dtype=False)
    assert all(gradient.dtype == torch.float32 for gradient in actual[1:])


def test_torch_func(device):
    def loss(q, k, v, bias, *others):
        return dense(q, k, v, bias, *others).float().sum()

    inputs = draw(device)
    bias = inputs[3].clone().requires_grad_()
    torch.manual_seed(1)
    loss(*inputs[:3], bias, *inputs[4:]).backward()
    gradient = torch.func.grad(loss, argnums=3)
    torch.manual_seed(1)
    check_equal(gradient(*inputs), bias.grad)
    twice = [torch.stack([t, t]) for t in inputs]
    torch.manual_seed(1)
    check_equal(torch.vmap(gradient, randomness="same")(*twice), torch.stack([bias.grad] * 2))
    assert not torch.equal(*torch.vmap(gradient, randomness="different")(*twice))


def test_an_expanded_bias_gets_a_gradient_for_each_element(device):
    q, k, v, bias, *others = draw(device)
    expanded = bias.expand(2, 2, 20, 20)
    check_equal(*(train(dense, (q, k, v, b, *others)) for b in (expanded, expanded.contiguous())))


def test_without_keys_every_gradient_is_zero(device):
    q, k, v, bias, sinks = (t.requires_grad_() for t in draw(device)[:5])
    none = torch.zeros(1, dtype=torch.int32, device=device)
    ck.flash_attention(q, k[:, :0], v[:, :0], bias=bias[..., :1], sinks=sinks).sum().backward()
    ck.flash_attention_varlen(q[0], k[0], v[0], none, none, sinks=sinks).sum().backward()
    assert not any(t.grad.any() for t in (q, k, v, bias, sinks))


@every_function
def test_each_graph_replay_draws_new_dropout(device, fn):
    if device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    inputs, graph = draw(device), torch.cuda.CUDAGraph()
    fn(*inputs)
    with torch.cuda.graph(graph):
        out = fn(*inputs)
    torch.manual_seed(1)
    expected = [fn(*inputs), fn(*inputs)]
    torch.manual_seed(1)
    for each in expected:
        graph.replay()
        check_equal(out, each)
    assert not torch.equal(*expected)
