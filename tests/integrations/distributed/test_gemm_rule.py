"""`matmul` and `linear` on DTensors equal one process, with only the collectives that they need."""

import math
from functools import partial

import pytest
import torch

import cute_kernels as ck
import cute_kernels.integrations.distributed
from tests.integrations.distributed.dtensors import S0, S1, S2, P, R, check_call, normal, placed
from tests.integrations.distributed.world import mesh, on_every_rank, with_ranks

ONE_SUM, ONE_EXCHANGE = {"all_reduce": 1}, {"all_to_all": 1}
# The placements of x, weight, bias and the result.
LINEAR = {
    "replicated": (R, R, R, R),
    "batch": (S0, R, R, S0),
    "rows": (S1, R, R, S1),
    "columns": (R, S0, S0, S2),
    "columns, whole bias": (R, S0, R, S2),
    "inner": (S2, S1, R, P),
    "inner, whole x": (R, S1, R, P),
}


@with_ranks(2, 4)
@pytest.mark.parametrize("sizes", [(4, 8, 16, 8), (3, 5, 9, 7)], ids=["even", "uneven"])
@pytest.mark.parametrize("case", LINEAR)
@on_every_rank
def test_linear(world, case, sizes):
    (x, weight, bias, result), (batch, rows, n, k) = LINEAR[case], sizes
    for activation in None, "relu", "gelu":
        reduces = result == P and activation
        check_call(
            partial(ck.linear, activation=activation),
            mesh(),
            R if reduces else result,
            forward=ONE_SUM if reduces else None,
            x=(normal(batch, rows, k), x),
            weight=(normal(n, k), weight),
            bias=(normal(n), bias),
        )


@with_ranks(2, 3, 4)
@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
@on_every_rank
def test_gates_stay_with_their_values(world, activation):
    for case, result, forward, backward in (
        ("rows", S1, None, None),
        ("columns", S2, ONE_EXCHANGE, ONE_EXCHANGE),
        ("columns, whole bias", S2, ONE_EXCHANGE, ONE_EXCHANGE),
        ("inner", R, ONE_SUM, None),
    ):
        x, weight, bias, _ = LINEAR[case]
        inputs = {"x": (normal(2, 5, 8), x), "weight": (normal(24, 8), weight)}
        linear = partial(ck.linear, activation=activation)
        check_call(linear, mesh(), result, forward, backward, **inputs, bias=(normal(24), bias))


@with_ranks(2, 4)
@on_every_rank
def test_matmul_shapes(world):
    for a, b, result in (
        ((normal(4, 3, 5, 6), S0), (normal(4, 3, 6, 7), S0), S0),
        ((normal(2, 5, 3, 6), S1), (normal(5, 6, 7), S0), S1),
        ((normal(4, 1, 3, 6), R), (normal(1, 5, 6, 7), S1), S1),
        ((normal(4, 3, 6), S0), (normal(1, 6, 7), R), S0),
        ((normal(6), R), (normal(3, 6, 7), S2), S1),
        ((normal(5, 6), S0), (normal(6), R), S0),
        ((normal(6), S0), (normal(6), S0), P),
        ((normal(0, 6), S1), (normal(6, 7), S0), P),
    ):
        check_call(ck.matmul, mesh(), result, a=a, b=b)
    check_call(ck.linear, mesh(), S0, x=(normal(6), R), weight=(normal(5, 6), S0))
    check_call(ck.linear, mesh(), P, x=(normal(2, 3, 6), S2), weight=(normal(6), S0))


@with_ranks(2, 4)
@on_every_rank
def test_addends_count_once(world):
    matmul = partial(ck.matmul, alpha=0.5, beta=-2.0)
    for a, b, c, result in (S1, S0, R, P), (S0, R, S0, S0), (R, S1, R, S1), (R, R, S0, S0):
        inputs = {"a": (normal(6, 8), a), "b": (normal(8, 5), b), "bias": (normal(5), R)}
        check_call(matmul, mesh(), result, c=(normal(6, 5), c), **inputs)
    hidden = torch.zeros(6, 1, dtype=torch.float64).index_fill(0, torch.tensor(2), -math.inf)
    check_call(ck.matmul, mesh(), P, a=(normal(6, 8), S1), b=(normal(8, 5), S0), c=(hidden, R))


@with_ranks(2, 4)
@on_every_rank
def test_partial_inputs_are_reduced_first(world):
    linear = partial(ck.linear, activation="silu")
    check_call(linear, mesh(), S1, ONE_SUM, x=(normal(3, 8), P), weight=(normal(8, 8), S0))


@with_ranks(2, 4)
@on_every_rank
def test_a_plain_tensor_is_replicated(world):
    inputs = {"x": (normal(3, 8), None), "weight": (normal(8, 8), S0)}
    check_call(ck.linear, mesh(), S1, backward=ONE_SUM, **inputs)


@with_ranks(4)
@on_every_rank
def test_two_mesh_dimensions(world):
    for x, weight, activation, result, forward, backward in (
        ((S0, R), (R, S0), "swiglu", (S0, S2), ONE_EXCHANGE, ONE_EXCHANGE),
        ((S0, S2), (R, S1), None, (S0, P), None, None),
        ((S2, S2), (S1, S1), None, (P, P), None, None),
        ((S1, S1), (R, R), "gelu", (S1, S1), None, None),
        ((R, S2), (S0, S1), "gelu", (S2, R), ONE_SUM, None),
        ((R, S2), (S0, S1), "geglu", (S2, R), ONE_SUM | ONE_EXCHANGE, ONE_EXCHANGE),
    ):
        inputs = {"x": (normal(3, 7, 10), x), "weight": (normal(8, 10), weight)}
        linear, bias = partial(ck.linear, activation=activation), (normal(8), (R, R))
        check_call(linear, mesh(2, 2), result, forward, backward, **inputs, bias=bias)


@with_ranks(4)
@on_every_rank
def test_refusals(world):
    def on(placements, *shape, grid=()):
        return placed(normal(*shape).detach(), mesh(*grid), placements)

    with pytest.raises(
        ValueError, match=r"by rows\) but b.*by columns\); that would take a gather"
    ):
        ck.matmul(on(S0, 4, 4), on(S1, 4, 4))
    with pytest.raises(ValueError, match="does not broadcast"):
        ck.matmul(on(R, 4, 4, 4), on(S0, 1, 4, 4))
    with pytest.raises(ValueError, match="12 rows are split among 4 ranks"):
        ck.linear(on(R, 4, 4), on(S0, 12, 4), activation="swiglu")
    with pytest.raises(ValueError, match="same mesh"):
        ck.matmul(on(R, 4, 4), on((R, R), 4, 4, grid=(2, 2)))
    with pytest.raises(ValueError, match="shard it over all of them"):
        ck.matmul(on((S1, S1), 4, 4, grid=(2, 2)), on((R, S0), 4, 4, grid=(2, 2)))
    with pytest.raises(ValueError, match="inner sizes 8 and 7"):
        ck.matmul(on(S1, 4, 8), on(S0, 7, 4))
    with pytest.raises(NotImplementedError, match="matmul_into"):
        ck.matmul(on(R, 4, 4), on(R, 4, 4), out=on(R, 4, 4))
