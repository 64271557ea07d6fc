"""`linear_cross_entropy`, against PyTorch's own error at the same precision."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from torch.nn.functional import cross_entropy, linear

import cute_kernels as ck
from cute_kernels.gemm.head import chunks
from tests.support.harness import check_equal, check_error, clean, normal, on, place
from tests.support.option_harness import guarded_allocations

every_kernel = on("cpu", "native", "sm_80")
both_ways = pytest.mark.parametrize("reduction", ["mean", "none"])


def unfused(x, weight, target, bias=None, softcap=None, temperature=1.0, z_loss=0.0, **options):
    logits = linear(x, weight, None if bias is None else bias.to(x.dtype))
    logits = logits.to(torch.promote_types(x.dtype, torch.float32))
    logits = (logits if softcap is None else softcap * (logits / softcap).tanh()) / temperature
    reduction, counts = (
        options.pop("reduction", "mean"),
        target != options.get("ignore_index", -100),
    )
    losses = cross_entropy(logits, target, reduction="none", **options)
    losses = losses + (z_loss * logits.logsumexp(1) ** 2).where(counts, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


def with_gradients(function, inputs, target, incoming, dtype=None, **options):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    loss = function(*leaves[:2], target, bias=(*leaves, None)[2], **options)
    incoming = incoming if loss.ndim else incoming[0]
    return loss.detach(), *torch.autograd.grad(loss, leaves, incoming.to(loss.dtype))


@dataclass(frozen=True)
class Case:
    tokens: int = 300
    classes: int = 1000
    hidden: int = 128
    dtype: torch.dtype = torch.bfloat16
    spread: float = 2.0  # of the logits
    ignored: float = 0.0
    bias: bool = False

    def draw(self, device):
        x = normal(self.tokens, self.hidden, device=device, dtype=self.dtype)
        weight = normal(self.classes, self.hidden, device=device, dtype=self.dtype)
        inputs = [place(x), place(weight * (self.spread / math.sqrt(self.hidden)))]
        inputs += [normal(self.classes, device=device, dtype=self.dtype)] * self.bias
        target = torch.randint(self.classes, (self.tokens,))
        target[:2] = torch.tensor([self.classes - 1, 0])[: self.tokens]
        target[torch.rand(self.tokens) < self.ignored] = -100
        return inputs, target.to(device), torch.randn(self.tokens).to(device)


def check(inputs, target, incoming, **options):
    run = partial(with_gradients, inputs=inputs, target=target, incoming=incoming, **options)
    with guarded_allocations():
        found = run(ck.linear_cross_entropy)
    exact, baseline = run(unfused, dtype=torch.float64), run(unfused)
    assert [x.dtype for x in found] == [torch.float32, *[x.dtype for x in inputs]]
    torch.testing.assert_close(found[0].double(), exact[0], rtol=2e-5, atol=1e-4, equal_nan=True)
    for own, wanted, theirs in zip(found[1:], exact[1:], baseline[1:], strict=True):
        check_error(
            own, wanted, theirs, floor=torch.finfo(own.dtype).eps * wanted.abs().max().item()
        )
    with torch.no_grad():
        alone = ck.linear_cross_entropy(*inputs[:2], target, bias=(*inputs, None)[2], **options)
    torch.testing.assert_close(alone.double(), exact[0], rtol=2e-5, atol=1e-4, equal_nan=True)


@pytest.fixture
def small_chunks(monkeypatch):
    for name in "CHUNK_BYTES", "SLICE_BYTES", "LEAST_SLICE":
        monkeypatch.setattr(chunks, name, 1)


@pytest.mark.memcheck
@every_kernel
@both_ways
def test_sizes_around_the_tiles(device, reduction):
    for sizes in (300, 1000, 128), (1, 257, 64), (129, 63, 72), (70, 4099, 61), (5, 1, 8):
        check(*Case(*sizes).draw(device), reduction=reduction)


@on("native")
@both_ways
def test_the_large_tiles(device, reduction):
    check(*Case(3000, 20_011, 512, ignored=0.1).draw(device), reduction=reduction)


@every_kernel
@both_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_chunks(device, reduction, dtype, small_chunks):
    for tokens, hidden in (500, 128), (1100, 128), (600, 60):
        case = Case(tokens, hidden=hidden, dtype=dtype, bias=True, ignored=0.1)
        check(*case.draw(device), reduction=reduction)


OPTIONS = {
    "cap": {"softcap": 3.0, "temperature": 0.7, "z_loss": 0.01},
    "smoothing": {"label_smoothing": 0.1, "ignore_index": 0},
    "all": {"softcap": 5.0, "temperature": 2.0, "z_loss": 0.1, "label_smoothing": 0.3},
}


@every_kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name):
    for reduction in "sum", "none":
        check(*Case(bias=True).draw(device), reduction=reduction, **OPTIONS[name])


@every_kernel
@both_ways
def test_logits_far_apart(device, reduction):
    """Some pass the target's by more than the headroom, and by more than bf16 could hold."""
    for spread in 10, 60:
        check(*Case(spread=spread).draw(device), reduction=reduction)


@on("cpu", "native")
@both_ways
def test_a_bias_of_minus_infinity_rules_classes_out(device, reduction):
    inputs, target, incoming = Case(bias=True).draw(device)
    inputs[2][500:] = -torch.inf
    found = with_gradients(
        ck.linear_cross_entropy, inputs, target % 500, incoming, reduction=reduction
    )
    fewer = [inputs[0], inputs[1][:500], inputs[2][:500]]
    exact = with_gradients(
        unfused, fewer, target % 500, incoming, torch.float64, reduction=reduction
    )
    assert not found[2][500:].any()
    torch.testing.assert_close(found[0].double(), exact[0], rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(found[1].double(), exact[1], rtol=0, atol=exact[1].abs().max() / 64)


@on("cpu", "native")
@both_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_gradients_are_kept(device, reduction, dtype):
    """Each row of the weight's gradient is right by itself, though its class is very unlikely."""
    inputs, target, _ = Case(dtype=dtype, bias=True, spread=0.5).draw(device)
    inputs[2][500:] -= 8
    incoming = torch.full((300,), 2.0**10 if reduction == "none" else 2.0**18, device=device)
    run = partial(with_gradients, inputs=inputs, target=target % 500, incoming=incoming)
    found = run(ck.linear_cross_entropy, reduction=reduction)[2].double()
    exact = run(unfused, dtype=torch.float64, reduction=reduction)[2]
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.01


@on("cpu", "native")
@both_ways
def test_a_confident_token_has_a_small_but_right_gradient(device, reduction):
    inputs, target, incoming = Case(spread=1).draw(device)
    inputs[0] = 30 * inputs[1][target]
    run = partial(with_gradients, inputs=inputs, target=target, incoming=incoming)
    found, exact = (
        run(ck.linear_cross_entropy, reduction=reduction),
        run(unfused, dtype=torch.float64, reduction=reduction),
    )
    torch.testing.assert_close(found[0].double(), exact[0], rtol=1e-3, atol=1e-14)
    sizes = exact[1].norm(dim=1)
    assert ((found[1] - exact[1]).norm(dim=1) / sizes)[sizes > 1e-12].max() < 0.02


@on("cpu", "native")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_token_counts(device, reduction):
    for tokens in 0, 7:
        inputs, target, _ = Case(tokens, bias=True, ignored=1.0).draw(device)
        incoming = torch.ones(tokens if reduction == "none" else 1, device=device)
        found = with_gradients(
            ck.linear_cross_entropy, inputs, target, incoming, reduction=reduction
        )
        wanted = cross_entropy(torch.zeros(tokens, 3, device=device), target, reduction=reduction)
        check_equal(found[0], wanted, equal_nan=True)
        assert not any(x.any() for x in found[1:])


@on("cpu", "native")
@both_ways
def test_input_as_users_have_it(device, reduction):
    (x, weight), target, incoming = Case(60).draw(device)
    run = partial(with_gradients, ck.linear_cross_entropy, incoming=incoming, reduction=reduction)
    wanted = run([clean(x), clean(weight)], target)
    views = [place(x, shift=1), place(weight, shift=3)], target.int().repeat_interleave(2)[::2]
    check_equal(run(*views, ignore_index=np.int64(-100), temperature=np.float32(1)), wanted)
    loss = ck.linear_cross_entropy(
        x.unflatten(0, (3, 20)), weight, target.view(3, 20), reduction="none"
    )
    check_equal(loss, ck.linear_cross_entropy(x, weight, target, reduction="none").view(3, 20))
    assert ck.linear_cross_entropy(x[0], weight, target[0], reduction="none").shape == ()


@on("cpu", "native")
def test_a_kept_graph_gives_its_gradients_again(device):
    inputs, target, _ = Case().draw(device)
    leaves = [clean(x).requires_grad_() for x in inputs]
    loss = 4 * ck.linear_cross_entropy(*leaves, target)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    check_equal(torch.autograd.grad(loss, leaves), first)


@on("cpu", "native")
@both_ways
def test_a_frozen_weight(device, reduction):
    inputs, target, incoming = Case().draw(device)
    wanted = with_gradients(ck.linear_cross_entropy, inputs, target, incoming, reduction=reduction)
    x = inputs[0].requires_grad_()
    loss = ck.linear_cross_entropy(x, inputs[1], target, reduction=reduction)
    loss.backward(incoming if loss.ndim else incoming[0])
    check_equal(x.grad, wanted[1])


@on("native")
@both_ways
def test_one_graph_serves_any_targets(device, reduction):
    case = Case(1000, 3000, ignored=0.98)
    inputs, target, incoming = case.draw(device)
    run = partial(
        with_gradients, inputs=inputs, target=target, incoming=incoming, reduction=reduction
    )
    run(ck.linear_cross_entropy)  # on few tokens, and so perhaps with other kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run(ck.linear_cross_entropy)
    target.copy_(replace(case, ignored=0.8).draw(device)[1])
    graph.replay()
    for own, wanted in zip(found, run(unfused, dtype=torch.float64), strict=True):
        torch.testing.assert_close(own.double(), wanted, rtol=0, atol=wanted.abs().max() / 64)


@on("native")
@pytest.mark.slow
@pytest.mark.parametrize("hidden, reduction", [(2048, "mean"), (4096, "mean"), (1024, "none")])
def test_memory_stays_under_3_gib(device, hidden, reduction, big_memory):
    x, weight = (torch.randn(n, hidden, device=device).bfloat16() for n in (32_768, 200_000))
    weight, target = weight / hidden**0.5, torch.randint(200_000, x.shape[:1], device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = ck.linear_cross_entropy(
        x.requires_grad_(), weight.requires_grad_(), target, reduction=reduction
    )
    loss.mean().backward()
    assert torch.cuda.max_memory_allocated() - before < 3 * 2**30
    wanted = with_gradients(unfused, [x[-8:], weight], target[-8:], x.new_ones(1) / 4096)[1]
    torch.testing.assert_close(x.grad[-8:], wanted, rtol=0, atol=wanted.abs().max() / 32)


@both_ways
def test_there_is_no_second_derivative(reduction):
    (x, weight), target, _ = Case(5, 7, 8).draw("cpu")
    loss = ck.linear_cross_entropy(x.requires_grad_(), weight, target, reduction=reduction)
    (dx,) = torch.autograd.grad(loss.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.square().sum().backward()


def test_the_reference_is_the_formula():
    inputs, target, incoming = Case(30, 50, 16, ignored=0.2, bias=True).draw("cpu")
    run = partial(
        with_gradients, inputs=inputs, target=target, incoming=incoming, dtype=torch.float64
    )
    for function in ck.reference.linear_cross_entropy, ck.linear_cross_entropy:
        torch.testing.assert_close(run(function, **OPTIONS["all"]), run(unfused, **OPTIONS["all"]))


@given(strategies.integers(1, 10**6), strategies.integers(1, 10**6))
def test_chunks_cover_each_token_once(tokens, classes):
    parts = [range(tokens)[part] for part in chunks.token_chunks(tokens, classes)]
    assert all(parts) and [x.start for x in parts] == [0, *[x.stop for x in parts[:-1]]]
    assert parts[-1].stop == tokens
    assert (len(parts[0]) - chunks.STEP) * classes * 2 <= chunks.CHUNK_BYTES


BAD_CALLS = {
    "target holds 7": {"target": torch.tensor([0, 7, 1])},
    "target holds -1": {"target": torch.tensor([0, -1, 1])},
    "it must hold integers": {"target": torch.zeros(3)},
    "target has shape": {"target": torch.zeros(4, dtype=torch.long)},
    "with a class or more": {"weight": torch.ones(7, 9)},
    "bias has shape": {"bias": torch.ones(8)},
    "reduction is 'max'": {"reduction": "max"},
    "softcap is 0.0": {"softcap": 0},
    "label_smoothing is 1.5": {"label_smoothing": 1.5},
    "temperature is inf": {"temperature": math.inf},
    "ignore_index is 0.5": {"ignore_index": 0.5},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors(message):
    call = {"x": torch.ones(3, 8), "weight": torch.ones(7, 8), "target": torch.arange(3)}
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        ck.linear_cross_entropy(**call | BAD_CALLS[message])
