"""Every tile that the rule can choose is right on narrow and ragged problems.

Dims that share a tile are left to `test_every_head_dim`, because each one costs a compile.
"""

from dataclasses import replace

import pytest
import torch

from cute_kernels.attention.heuristics.forward import all_forward_tiles
from cute_kernels.attention.kernels.config import padded_dim
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support.harness import BUDGETS, AttentionCase, check_attention, param
from tests.support.option_harness import Case, check_cases, kits

DIMS = dict.fromkeys([64, 128, 256, *map(padded_dim, range(256, 0, -8))])


def first_dims(gpu):
    found = {}
    for dim in DIMS:
        for tile in all_forward_tiles(gpu, dim, dim):
            found.setdefault(tile, dim)
    return found


def every_tile():
    yield param("mock", all_forward_tiles(TARGETS["sm_90"], 64, 64)[0], 64, id="mock")
    for budget, target in BUDGETS.items():
        for i, (tile, dim) in enumerate(first_dims(TARGETS[target]).items()):
            yield param(budget, tile, dim, id=f"{budget}-{i}-d{dim}-{tile.queries}x{tile.keys}")


@pytest.mark.parametrize("device, tile, dim", list(every_tile()), indirect=["device"])
@pytest.mark.full
def test_tile(device, tile, dim, monkeypatch):
    gpu = plans.gpu_for(torch.device(device, 0))
    if tile not in all_forward_tiles(gpu, dim, dim):
        pytest.skip("this GPU never chooses the tile")
    monkeypatch.setattr(
        "cute_kernels.attention.heuristics.chunk.choose_forward_tile", lambda *problem: tile
    )
    m, n = tile.queries, tile.keys
    for q_len, k_len in [
        (1, 1),
        (8, 8),
        (1, n + 1),
        (m + 1, 1),
        (m - 1, n - 1),
        (m, n),
        (m + 1, n + 1),
        (3 * m + 5, n - 3),  # when causal, whole tiles see nothing
        (2 * m - 1, 7 * n + 1),  # the keys go round the stages
    ]:
        for causal in False, True, "top_left":
            check_attention(AttentionCase(q_len, k_len, dim, causal=causal), device)
    # Every SM gets several tiles, of uneven length and some empty.
    many = AttentionCase(3 * m + 5, 2 * n + 3, dim, batch=5, heads=21, kv_heads=3)
    for causal in False, True:
        check_attention(replace(many, causal=causal), device)


@kits("tall", "varlen96")
def test_the_tallest_tile_takes_options(device, kit, monkeypatch):
    """At dim 96 its blocks of 96 keys lie across the words and cells of a mask."""

    def tallest(gpu, dim, v_dim, q_len, k_len, heads, window, features):
        return all_forward_tiles(gpu, dim, v_dim, features)[0]

    monkeypatch.setattr("cute_kernels.attention.heuristics.chunk.choose_forward_tile", tallest)
    plans.PLANS.clear()
    case = Case(kit, 600, batch=3, padding="holes")
    check_cases(device, case, replace(case, causal=True, padding="left", mask="random"))
    plans.PLANS.clear()
