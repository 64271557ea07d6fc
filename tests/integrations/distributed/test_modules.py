"""`parallelize_module`, FSDP2 and `torch.compile` on a model made of this package's functions."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import cute_kernels as ck
import cute_kernels.integrations.distributed
from tests.integrations.distributed.dtensors import S1, full, normal
from tests.integrations.distributed.world import collectives, mesh, on_every_rank, with_ranks

WIDTH, DIM = 16, 2


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        widths = {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "project": WIDTH}
        for name, width in widths.items():
            self.add_module(name, ck.nn.Linear(WIDTH, width))
        self.up = ck.nn.Linear(WIDTH, 24, activation=activation)
        self.down = ck.nn.Linear(12 if activation == "swiglu" else 24, WIDTH)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(2, (-1, DIM)) for layer in (self.q, self.k, self.v))
        x = x + self.project(ck.flash_attention(q, k, v, causal=True).flatten(2))
        return x + self.down(self.up(x))


def models(activation="gelu"):
    whole = Block(activation).double()
    return whole, copy.deepcopy(whole)


def tensor_parallel(model, mesh, local=True):
    plan = {name: ColwiseParallel(use_local_output=local) for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel() for name in ("project", "down")}
    return parallelize_module(model, mesh, plan)


def check_gradients(model, whole):
    torch.testing.assert_close(
        {name: full(parameter.grad) for name, parameter in model.named_parameters()},
        {name: parameter.grad for name, parameter in whole.named_parameters()},
    )


@with_ranks(2, 4)
@pytest.mark.parametrize("local", [True, False], ids=["local outputs", "DTensor outputs"])
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@on_every_rank
def test_tensor_parallel(world, activation, local):
    whole, model = models(activation)
    tensor_parallel(model, mesh(), local)
    x, exchanges = normal(2, 5, WIDTH), int(activation == "swiglu")
    # One sum after each row-wise layer, and in the backward one before each column-wise layer.
    with collectives(all_reduce=2, all_to_all=exchanges):
        y = model(x)
    with collectives(all_reduce=4, all_to_all=exchanges):
        y.square().sum().backward()
    dx, x.grad = x.grad, None
    expected = whole(x)
    expected.square().sum().backward()
    torch.testing.assert_close((y, dx), (expected, x.grad))
    check_gradients(model, whole)


@with_ranks(2, 4)
@on_every_rank
def test_sequence_parallel(world):
    whole = nn.Sequential(ck.nn.Linear(8, 12, activation="silu"), ck.nn.Linear(12, 8)).double()
    plan = {"0": ColwiseParallel(input_layouts=S1), "1": RowwiseParallel(output_layouts=S1)}
    model, x = parallelize_module(copy.deepcopy(whole), mesh(), plan), normal(2, 8, 8)
    rank = mesh().get_local_rank()
    with collectives(all_gather=1, reduce_scatter=1):
        y = model(x.chunk(world, 1)[rank])
    with collectives(all_gather=1, reduce_scatter=1):
        y.square().sum().backward()
    whole(x).square().sum().backward()
    torch.testing.assert_close(y, whole(x).chunk(world, 1)[rank])
    check_gradients(model, whole)


def check_data_parallel(model, whole, data, forward, backward):
    x = normal(data.size(), 5, WIDTH)
    with collectives(**forward):
        loss = model(x[data.get_local_rank(), None]).square().mean()
    with collectives(**backward):
        loss.backward()
    whole(x).square().mean().backward()
    check_gradients(model, whole)


@with_ranks(2, 4)
@on_every_rank
def test_fsdp(world):
    whole, model = models("swiglu")
    fully_shard(model, mesh=mesh(), reshard_after_forward=False)
    check_data_parallel(model, whole, mesh(), {"all_gather": 1}, {"reduce_scatter": 1})


@with_ranks(4)
@on_every_rank
def test_fsdp_over_tensor_parallel(world):
    (whole, model), data = models("swiglu"), mesh(2, 2)["outer"]
    fully_shard(tensor_parallel(model, mesh(2, 2)["inner"]), mesh=data, reshard_after_forward=False)
    forward = {"all_gather": 1, "all_reduce": 2, "all_to_all": 1}
    backward = {"reduce_scatter": 1, "all_reduce": 4, "all_to_all": 1}
    check_data_parallel(model, whole, data, forward, backward)


@with_ranks(2)
@on_every_rank
def test_autocast(world):
    whole = Block("swiglu")
    model, x = tensor_parallel(copy.deepcopy(whole), mesh(), local=False), torch.randn(2, 5, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.up(x).dtype == torch.bfloat16
        y, rounded = model(x), whole(x)
    exact = whole(x)
    assert (y - exact).abs().max() <= 2 * (rounded - exact).abs().max()
    y.sum().backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())


@with_ranks(2)
@on_every_rank
def test_inference_mode(world):
    (whole, model), x = models("swiglu"), normal(2, 5, WIDTH).detach()
    tensor_parallel(model, mesh(), local=False)
    with torch.inference_mode():
        torch.testing.assert_close(model(x), whole(x))


@with_ranks(2)
@on_every_rank
@pytest.mark.full
def test_compiles_as_one_graph(world):
    (whole, model), x = models("swiglu"), normal(2, 5, WIDTH)
    tensor_parallel(model, mesh(), local=False)
    y, expected = torch.compile(model, fullgraph=True, backend="aot_eager")(x), whole(x)
    torch.testing.assert_close(y, expected)
    for result in y, expected:
        result.square().sum().backward()
    check_gradients(model, whole)
