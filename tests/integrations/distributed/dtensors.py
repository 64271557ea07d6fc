"""Compare a call on DTensors with the same call on whole tensors."""

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from tests.integrations.distributed.world import collectives

R, P = Replicate(), Partial()
S0, S1, S2, S3 = map(Shard, range(4))


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def placed(whole, mesh, placements):
    """A leaf with these placements, or a plain one for None."""
    values = whole.detach().clone()
    if placements is not None:
        placements = placements if isinstance(placements, tuple) else (placements,)
        settled = [R if each.is_partial() else each for each in placements]
        values = distribute_tensor(values, mesh, settled, src_data_rank=None)
        local = values.to_local()
        for axis, each in enumerate(placements):
            if each.is_partial():  # unequal terms
                ranks = mesh.size(axis)
                local = local * (mesh.get_local_rank(axis) + 1) / (ranks * (ranks + 1) / 2)
        values = DTensor.from_local(
            local, mesh, placements, shape=values.shape, stride=values.stride()
        )
    return values.requires_grad_(whole.requires_grad)


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_call(function, mesh, result, forward=None, backward=None, **inputs):
    """`inputs` are (whole, placements). `forward` and `backward` count the collectives."""
    wholes = {name: whole for name, (whole, _) in inputs.items()}
    parts = {name: placed(whole, mesh, where) for name, (whole, where) in inputs.items()}
    expected = _as_tuple(function(**wholes))
    with collectives(**forward or {}):
        actual = _as_tuple(function(**parts))
    assert actual[0].placements == (result if isinstance(result, tuple) else (result,))
    torch.testing.assert_close([full(x.detach()) for x in actual], list(expected))

    names = [name for name, whole in wholes.items() if whole.requires_grad]
    incoming = [torch.randn_like(x) for x in expected]
    given = [
        placed(gradient, mesh, tuple(R if each.is_partial() else each for each in x.placements))
        for gradient, x in zip(incoming, actual, strict=True)
    ]
    with collectives(**backward or {}):
        found = torch.autograd.grad(actual, [parts[name] for name in names], given)
    wanted = torch.autograd.grad(expected, [wholes[name] for name in names], incoming)
    torch.testing.assert_close(
        dict(zip(names, map(full, found), strict=True)), dict(zip(names, wanted, strict=True))
    )


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
