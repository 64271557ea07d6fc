"""`matmul` and `linear` inside a model: gradients, autocast, `nn.Linear` and `torch.compile`."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import cute_kernels as ck
from tests.support.harness import (
    ACTIVATIONS,
    VIEWS,
    check_equal,
    check_error,
    clean,
    gradients,
    integers,
    normal,
    on,
    param,
    poison_free_memory,
    unfused_matmul,
)

M, N, K = 136, 72, 200
both_families = on("cpu", "mock", "native", "sm_80")
own_kernels = on("cpu", "mock", "native")


def differentiate(fn, inputs, incoming):
    """The result, then each input's gradient."""
    results = []

    def forward(*leaves):
        results.append(fn(*leaves))
        poison_free_memory(incoming.device, *(t.nbytes for t in (*inputs, incoming)))
        return results

    grads = gradients(forward, inputs, [incoming])
    return [results[0].detach(), *grads]


def check(ours, theirs, inputs, *, exact):
    """`theirs` computes in its inputs' dtype. With `exact`, those are `integers`."""
    wide = [t.double() for t in inputs]
    incoming = (integers if exact else normal)(*theirs(*wide).shape, device=inputs[0].device)
    actual = differentiate(ours, inputs, incoming)
    expected = differentiate(theirs, wide, incoming.double())
    assert [t.dtype for t in actual[1:]] == [t.dtype for t in inputs]
    if exact:
        check_equal(actual, [e.to(t.dtype) for t, e in zip(actual, expected, strict=True)])
    else:
        for three in zip(actual, expected, differentiate(theirs, inputs, incoming), strict=True):
            check_error(*three)


def unfused_linear(x, weight, bias=None, activation=None):
    return unfused_matmul(x.dtype, x, weight.T, bias=bias, activation=activation)


def layer_inputs(draw, device, rows=(2, M // 2), n=N):
    x = draw(*rows, K, device=device) / (1 if draw is integers else 16)
    return [x, draw(n, K, device=device), draw(n, device=device)]


@both_families
def test_gradients_of_linear(device):
    for draw in integers, normal:
        inputs = layer_inputs(draw, device)
        check(ck.linear, functional.linear, inputs, exact=draw is integers)
        check(ck.linear, functional.linear, inputs[:2], exact=draw is integers)


BROADCASTS = [
    ((3, 24, 40), (40, 16)),
    ((2, 1, 24, 40), (3, 40, 16)),
    ((24, 40), (3, 40, 16)),
    ((40,), (40, 16)),
    ((24, 40), (40,)),
    ((40,), (40,)),
    ((0, 40), (40, 16)),
    ((24, 0), (0, 16)),
    ((0, 24, 40), (1, 40, 16)),
]


@own_kernels
@pytest.mark.parametrize("a, b", BROADCASTS, ids=str)
def test_gradients_with_broadcasting(device, a, b):
    inputs = [integers(*shape, device=device) for shape in (a, b)]
    check(ck.matmul, torch.matmul, inputs, exact=True)


@pytest.mark.parametrize(
    "device, c_shape",
    [param("native", (M, N))]
    + [param(name, shape) for name in ("cpu", "mock") for shape in ((M, N), (M, 1), (N,), ())],
    indirect=["device"],
    ids=str,
)
def test_gradients_of_the_whole_epilogue(device, c_shape):
    def call(fn, a, weight, bias, c):
        return fn(a, weight.T, alpha=-2, c=c, beta=0.5, bias=bias, activation="relu")

    c = integers(*c_shape, dtype=torch.float32, device=device)
    inputs = [*layer_inputs(integers, device, rows=(M,)), c]
    theirs = partial(call, partial(unfused_matmul, torch.float64))
    check(partial(call, ck.matmul), theirs, inputs, exact=True)


@own_kernels
def test_with_beta_zero_c_has_no_gradient(device):
    x, weight, _ = layer_inputs(integers, device, rows=(M,))
    c, incoming = x.new_full((M, N), torch.nan), integers(M, N, device=device)
    *actual, dc = differentiate(
        lambda x, weight, c: ck.matmul(x, weight.T, c=c, beta=0), [x, weight, c], incoming
    )
    check_equal(actual, differentiate(ck.linear, [x, weight], incoming))
    assert not dc.any()


def check_activation(device, activation, n=N):
    # Rounding moves a sum across ReLU's corner at random, so it takes integers.
    draw = integers if activation == "relu" else normal
    ours, theirs = (partial(fn, activation=activation) for fn in (ck.linear, unfused_linear))
    check(ours, theirs, layer_inputs(draw, device, n=n), exact=draw is integers)


@own_kernels
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_through_activations(device, activation):
    check_activation(device, activation, n=2 * N if activation.endswith("glu") else N)


@own_kernels
def test_gradients_through_a_ragged_gate(device):
    check_activation(device, "swiglu", n=2 * 77)


@own_kernels
@pytest.mark.parametrize("wanted", range(3), ids=["x", "weight", "bias"])
def test_only_one_input_needs_a_gradient(device, wanted):
    fn = partial(ck.linear, activation="gelu")
    inputs, incoming = layer_inputs(normal, device), normal(2, M // 2, N, device=device)
    expected = differentiate(fn, inputs, incoming)[1 + wanted]
    inputs[wanted].requires_grad_()
    fn(*inputs).backward(incoming)
    check_equal(inputs[wanted].grad, expected)


@own_kernels
@pytest.mark.parametrize("activation", [None, "relu"])
def test_incoming_gradients_in_any_layout(device, activation):
    fn = partial(ck.linear, activation=activation)
    inputs, values = (
        layer_inputs(integers, device, (2, 17, 4)),
        integers(2, 17, 4, N, device=device),
    )
    from_a_sum = values.new_ones(()).expand_as(values)
    for incoming in from_a_sum, *(view(values) for view in VIEWS.values()):
        check_equal(differentiate(fn, inputs, incoming), differentiate(fn, inputs, clean(incoming)))


@own_kernels
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    fn = partial(ck.linear, activation="gelu")
    inputs, incoming = layer_inputs(normal, device), normal(2, M // 2, N, device=device)
    expected = differentiate(fn, inputs, incoming)[1:]
    leaves = [t.requires_grad_() for t in inputs]
    checkpoint(fn, *leaves, use_reentrant=reentrant).backward(incoming)
    check_equal([t.grad for t in leaves], expected)


@own_kernels
def test_autocast_is_that_of_torchs_linear(device):
    def under_autocast(fn, *inputs):
        with torch.autocast(device, torch.bfloat16):
            return fn(*inputs)

    # Values of -1, 0 and 1 keep every sum within what bf16 holds, wherever it is rounded.
    inputs = [t.float().sign() for t in layer_inputs(integers, device)]
    incoming = integers(2, M // 2, N, device=device).sign()
    ours, theirs = (partial(under_autocast, fn) for fn in (ck.linear, functional.linear))
    check_equal(differentiate(ours, inputs, incoming), differentiate(theirs, inputs, incoming))


@own_kernels
@pytest.mark.parametrize("bias", [True, False])
def test_the_module_stands_in_for_torchs(device, bias):
    theirs, ours = (
        module(K, N, bias=bias, device=device, dtype=torch.bfloat16)
        for module in (torch.nn.Linear, ck.nn.Linear)
    )
    for parameter in theirs.parameters():
        parameter.data = integers(*parameter.shape, device=device)
    ours.load_state_dict(theirs.state_dict())
    theirs.double()
    x, incoming = integers(M, K, device=device), integers(M, N, device=device)
    actual, expected = ours(x), theirs(x.double())
    actual.backward(incoming)
    expected.backward(incoming.double())
    check_equal(actual, expected.bfloat16())
    check_equal(
        {name: parameter.grad for name, parameter in ours.named_parameters()},
        {name: parameter.grad.bfloat16() for name, parameter in theirs.named_parameters()},
    )


def mlp(x, gate_and_up, bias, down):
    return ck.matmul(ck.linear(x, gate_and_up, bias, activation="swiglu"), down.T, c=x)


def mlp_inputs(device, rows):
    inputs = layer_inputs(normal, device, (rows,), 2 * N)
    return [*inputs, normal(K, N, device=device)], normal(rows, K, device=device)


@on("native")
def test_a_training_step_in_a_graph(device):
    def step():
        return gradients(lambda *leaves: [mlp(*leaves)], inputs, [incoming])

    inputs, incoming = mlp_inputs(device, M)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for tensor in *inputs, incoming:
        tensor.copy_(tensor.flip(0))
    graph.replay()
    check_equal(results, step())
