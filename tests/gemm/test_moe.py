"""`moe`, against the error of a loop over the experts at the same precision."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch.nn.functional import gelu, linear, silu

import cute_kernels as ck
from cute_kernels.gemm.moe.steps import Routing
from cute_kernels.reference.quantize import dequantized
from cute_kernels.runtime.plans import gpu_for
from tests.support.harness import E4M3, check_equal, check_error, clean, normal, on, place
from tests.support.harness_8bit import relative_error
from tests.support.option_harness import guarded_allocations

every_kernel = on("cpu", "native", "sm_80")


def activated(pre, activation="swiglu", interleaved=False):
    gate, up = (pre[:, ::2], pre[:, 1::2]) if interleaved else pre.chunk(2, 1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=7)
        return (up.clamp(-7, 7) + 1) * gate * torch.sigmoid(1.702 * gate)
    functions = {"swiglu": silu, "geglu": gelu, "geglu_tanh": partial(gelu, approximate="tanh")}
    return functions[activation](gate) * up


def unfused(x, w_gate_up, w_down, expert_ids, expert_weights, **options):
    out = 0 * x
    biases = [options.pop(name, [None] * len(w_down)) for name in ("bias_gate_up", "bias_down")]
    for expert, (up, down, *bias) in enumerate(zip(w_gate_up, w_down, *biases, strict=True)):
        rows, choices = (expert_ids == expert).nonzero(as_tuple=True)
        own = linear(activated(linear(x[rows], up, bias[0]), **options), down, bias[1])
        out = out.index_add(0, rows, (own * expert_weights[rows, choices, None]).to(x.dtype))
    return out


@dataclass(frozen=True)
class Case:
    tokens: int = 300
    hidden: int = 128
    width: int = 96
    experts: int = 8
    top: int = 2
    ids: range | None = None  # that are drawn
    dtype: torch.dtype = torch.bfloat16
    biases: bool = False
    spread: float = 1.0  # of the pre-activation
    transposed: bool = False

    def draw(self, device):
        draw, ids = (
            partial(normal, device=device, dtype=self.dtype),
            self.ids or range(self.experts),
        )
        order = (0, 2, 1) if self.transposed else None
        w_gate_up = draw(self.experts, 2 * self.width, self.hidden) * self.spread
        call = {
            "x": place(draw(self.tokens, self.hidden)),
            "w_gate_up": place(w_gate_up / self.hidden**0.5, order),
            "w_down": place(draw(self.experts, self.hidden, self.width) / self.width**0.5, order),
            "expert_ids": torch.randint(ids.start, ids.stop, (self.tokens, self.top)).to(device),
            "expert_weights": torch.rand(self.tokens, self.top).to(device),
        }
        if self.biases:
            call["bias_gate_up"] = draw(self.experts, 2 * self.width)
            call["bias_down"] = draw(self.experts, self.hidden)
        return call


def with_gradients(function, call, dtype=None, **options):
    floats = {name: x for name, x in call.items() if x.is_floating_point()}
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in floats.items()}
    out = function(**call | leaves, **options)
    dy = torch.arange(out.numel(), device=out.device).sin().view(out.shape).to(call["x"].dtype)
    return out.detach(), *torch.autograd.grad(out, [*leaves.values()], dy.to(out.dtype))


def check(case, device, **options):
    call = case.draw(device)
    with guarded_allocations():
        found = with_gradients(ck.moe, call, **options)
        alone = ck.moe(**call, **options)
    exact = with_gradients(unfused, call, torch.float64, **options)
    baseline = with_gradients(unfused, call, **options)
    for own, wanted, theirs in zip(
        (alone, *found), (exact[0], *exact), (baseline[0], *baseline), strict=True
    ):
        assert own.dtype == theirs.dtype
        check_error(
            own, wanted, theirs, floor=torch.finfo(case.dtype).eps * wanted.abs().max().item()
        )
    idle = ~torch.isin(torch.arange(case.experts, device=device), call["expert_ids"])
    assert not found[2][idle].any() and not found[3][idle].any()


@pytest.mark.memcheck
@every_kernel
def test_routings(device):
    for changes in (
        {},
        {"tokens": 1},
        {"ids": range(3, 4)},
        {"ids": range(-4, 20), "top": 5},
        {"ids": range(8, 9)},
        {"tokens": 2000, "top": 1},
    ):
        check(Case(**changes), device)


@pytest.mark.memcheck
@every_kernel
def test_widths_need_no_alignment(device):
    for hidden, width in (61, 35), (130, 4), (72, 20):
        check(Case(50, hidden, width, biases=True, dtype=torch.float16), device)
    # Among the gradients of a few such experts, PyTorch's error can be small by luck.
    check(Case(200, 1, 1, experts=64, biases=True, dtype=torch.float16), device)


@on("native", "sm_80")
def test_many_experts(device):
    check(Case(700, 64, 32, experts=1024, top=8, ids=range(-30, 1100)), device)


@on("native")
def test_the_large_tiles(device):
    for case in Case(4096, 1024, 704, top=4, biases=True), Case(4096, 520, 2056, ids=range(10)):
        check(case, device)


@every_kernel
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "geglu_tanh"])
def test_activations_and_biases(device, activation):
    check(Case(biases=True), device, activation=activation)


@every_kernel
def test_the_experts_of_gpt_oss(device):
    """Its clamps cut gradients off, so the pre-activation is exact: no rounding crosses them."""
    case = Case(biases=True, transposed=True)
    call, options = case.draw(device), {"activation": "clamped_swiglu", "interleaved": True}
    for name, factor in ("x", 1), ("w_gate_up", 8), ("bias_gate_up", 1):
        call[name].copy_((factor * call[name]).round() / (1 + (name != "x")))
    call["bias_gate_up"] += 0.25
    found, exact = (
        with_gradients(f, call, x, **options) for f, x in ((ck.moe, None), (unfused, torch.float64))
    )
    assert max(map(relative_error, found, exact)) < 0.006
    assert found[2].stride(1) == 1


@on("native", "sm_80")
def test_the_sort_is_stable(device):
    for pairs, experts in (1, 1), (33, 8), (1025, 300), (200_001, 1024), (5000, 1025), (9000, 8192):
        ids = torch.randint(-2, experts + 2, (pairs, 1), device=device)
        ids[::7] += 2**32
        with guarded_allocations():
            routing = Routing.of(gpu_for(ids.device), ids, experts)
        known = ids[:, 0].where((ids[:, 0] >= 0) & (ids[:, 0] < experts), experts)
        check_equal(routing.order.long(), known.argsort(stable=True))
        check_equal(routing.tokens, routing.order)
        check_equal(routing.ends.long(), known.bincount(minlength=experts).cumsum(0)[:experts])
        check_equal(routing.slots[:, 0].long(), routing.order.argsort().where(known < experts, -1))


@on("cpu", "native", "sm_80")
def test_experts_in_fp8(device):
    call = Case(200, 384, 256, biases=True, ids=range(10)).draw(device)
    narrow, real = dict(call), dict(call)
    for name in "gate_up", "down":
        weight = call[f"w_{name}"] * 4.0 ** torch.arange(-4, 4, device=device)[:, None, None]
        parts = ck.quantize(weight if name == "down" else call[f"w_{name}"], E4M3, block=(128, 128))
        narrow[f"w_{name}"], narrow[f"scale_{name}"], _ = parts
        real[f"w_{name}"] = dequantized(*parts)
    out = ck.moe(**narrow)
    exact = unfused(
        **{name: x.double() if x.is_floating_point() else x for name, x in real.items()}
    )
    assert relative_error(out, exact) < 0.06
    assert relative_error(out, ck.reference.moe(**narrow).double()) < 0.025


@on("cpu", "native", "sm_80")
@pytest.mark.parametrize("transposed", [False, True])
def test_training_in_fp8(device, transposed):
    """Each result lies behind two products or more, and each of those adds 3.7%."""
    call = Case(300, 264, 136, biases=True, ids=range(-1, 10), transposed=transposed).draw(device)
    call["expert_ids"][call["expert_ids"] == 2] = 3
    with guarded_allocations():
        found = with_gradients(ck.moe, call, precision="fp8")
        alone = ck.moe(**call, precision="fp8")
    exact = with_gradients(unfused, call, torch.float64)
    assert 0.03 < max(map(relative_error, found, exact)) < 0.08
    assert relative_error(alone, ck.reference.moe(**call, precision="fp8").double()) < 0.025
    assert not found[2][2].any() and not found[3][2].any()


@every_kernel
def test_experts_in_int4(device):
    for case in (
        Case(5, 256, 136),
        Case(700, 144, 64, biases=True, ids=range(-2, 9)),
        Case(300, 32, 8, 200),
    ):
        call = case.draw(device)
        packed = {
            name: ck.pack_int4(call[name].flatten(0, 1), group_size=64)
            for name in ("w_gate_up", "w_down")
        }
        call |= {name: x.dequantize().view(call[name].shape) for name, x in packed.items()}
        with guarded_allocations():
            out = ck.moe(**call | packed)
        check_error(out, with_gradients(unfused, call, torch.float64)[0], unfused(**call))


@on("cpu", "native")
def test_input_as_users_have_it(device):
    call = {name: clean(x) for name, x in Case(60).draw(device).items()}
    wanted = with_gradients(ck.moe, call)
    views = {name: place(call[name], shift=1) for name in ("x", "w_gate_up", "expert_weights")}
    views["expert_ids"] = call["expert_ids"].T.contiguous().T.to(torch.uint8)
    check_equal(with_gradients(ck.moe, call | views), wanted)
    per_token = {
        name: call[name].unflatten(0, (3, 20)) for name in ("x", "expert_ids", "expert_weights")
    }
    check_equal(ck.moe(**call | per_token), ck.moe(**call).view(3, 20, -1))
    assert ck.moe(**call | {name: x[0, 0] for name, x in per_token.items()}).shape == (128,)


@on("cpu", "native")
def test_nothing_to_do(device):
    for case in Case(0), Case(top=0):
        assert not any(x.any() for x in with_gradients(ck.moe, case.draw(device)))


@on("native")
def test_one_graph_serves_any_routing_and_repeats_its_bits(device):
    case = Case(3000, top=4)
    call = case.draw(device)
    with_gradients(ck.moe, call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = with_gradients(ck.moe, call)
    for ids in range(1), range(-9, 9), range(8):
        call["expert_ids"].copy_(replace(case, ids=ids).draw(device)["expert_ids"])
        graph.replay()
        check_equal(found, with_gradients(ck.moe, call))


@on("cpu", "native")
def test_it_saves_only_its_inputs_and_the_pre_activation(device):
    call, sizes = Case().draw(device), []
    inputs = {x.data_ptr() for x in call.values()}
    hooks = lambda x: (sizes.append(x.numel() * (x.data_ptr() not in inputs)), x)[1], lambda x: x
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        ck.moe(**call | {"x": call["x"].requires_grad_()})
    assert sum(sizes) == 300 * 2 * 2 * 96


BAD_CALLS = {
    "activation is 'relu'": {"activation": "relu"},
    "they must be \\(..., hidden\\)": {"w_down": torch.ones(3, 8, 5)},
    "it must hold integers": {"expert_ids": torch.zeros(5, 2)},
    "both must be \\(..., top\\)": {"expert_weights": torch.ones(5, 3)},
    "bias_down has shape": {"bias_down": torch.ones(8)},
    "same dtype": {"w_down": torch.ones(3, 8, 4).half()},
    "scale_down must be fp32 of shape": {"w_down": torch.ones(3, 8, 4).to(E4M3)},
    "not e4m3": {"scale_down": torch.ones(3, 1, 1)},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_errors(message):
    call = Case(5, 8, 4, experts=3, dtype=torch.float32).draw("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        ck.moe(**call | BAD_CALLS[message])
