"""`linear_cross_entropy` on DTensors equals one process, and gathers nothing."""

from functools import partial

import pytest
import torch

import cute_kernels as ck
import cute_kernels.integrations.distributed
from tests.integrations.distributed.dtensors import S0, S1, R, check_call, normal, placed
from tests.integrations.distributed.world import mesh, on_every_rank, with_ranks

OPTIONS = {"ignore_index": 2, "label_smoothing": 0.1, "softcap": 4, "z_loss": 0.01}


def inputs(tokens, classes):
    """With those placements."""
    target = torch.arange(15).view(5, 3) * 4 % 21 % 19
    layer = {"weight": (normal(19, 6), classes), "bias": (normal(19), classes)}
    return {"x": (normal(5, 3, 6), tokens), "target": (target, tokens), **layer}


@with_ranks(2, 4)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_every_rank
def test_by_classes_or_by_tokens(world, reduction):
    loss = partial(ck.linear_cross_entropy, reduction=reduction, **OPTIONS)
    check_call(loss, mesh(), R, {"all_reduce": 1}, **inputs(R, S0))
    if reduction == "none":
        check_call(loss, mesh(), S0, **inputs(S0, R))
    else:
        check_call(loss, mesh(), R, {"all_reduce": 2}, **inputs(S0, R))


@with_ranks(4)
@on_every_rank
def test_by_both(world):
    loss = partial(ck.linear_cross_entropy, **OPTIONS)
    check_call(loss, mesh(2, 2), (R, R), {"all_reduce": 3}, **inputs((S0, R), (R, S0)))


@with_ranks(2)
@on_every_rank
def test_a_split_hidden_size_is_refused(world):
    with pytest.raises(ValueError, match="Shard of the tokens or of the classes"):
        ck.linear_cross_entropy(normal(4, 6), placed(normal(19, 6), mesh(), S1), torch.arange(4))
