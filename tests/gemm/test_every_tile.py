"""Every tile that the rule can choose is right on narrow and ragged problems.

Dtypes and layouts rotate over the tiles, because each combination costs a compile.
"""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

from cute_kernels.gemm import tiles
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import TARGETS
from tests.harness import BUDGETS, MatmulCase, check_matmul, matmul, param

VARIANTS = [
    MatmulCase(0, 0, 0, "nt"),
    MatmulCase(0, 0, 0, "nn", torch.float16, batch=(2, 3)),
    MatmulCase(0, 0, 0, "tn", out_dtype=torch.float32),
    MatmulCase(0, 0, 0, "tt", torch.float16, torch.float32, batch=(3,)),
    MatmulCase(0, 0, 0, "tn", torch.float16),
]


def every_tile():
    variants = cycle(VARIANTS)
    yield param("mock", tiles.all_tiles(TARGETS["sm_90"])[0], VARIANTS[0], id="mock")
    for budget, target in BUDGETS.items():
        for i, tile in enumerate(tiles.all_tiles(TARGETS[target])):
            yield param(budget, tile, next(variants), id=f"{budget}-{i}-{tile.m}x{tile.n}")


@pytest.mark.parametrize("device, tile, variant", list(every_tile()), indirect=["device"])
def test_tile(device, tile, variant, monkeypatch):
    gpu = plans.gpu_for(torch.device(device, 0))
    if tile not in tiles.all_tiles(gpu):
        pytest.skip("this GPU never chooses the tile")
    monkeypatch.setattr(tiles, "choose_tile", lambda *problem: tile)
    m, n, k = tile.m, tile.n, tile.k
    rows, columns = (9, 16) if variant.batch else (21, 20)
    for size in [
        (1, 1, 2),  # a 1 x 1 operand has no layout, so it would get another kernel
        (8, 8, 8),
        (1, n + 1, k - 1),
        (m + 1, 1, k + 1),
        (m - 1, n - 1, 1),
        (m, n, k),
        (m + 1, n + 1, 2 * k + 8),
        (3 * m - 1, 2 * n + 8, 11 * k + 1),  # an odd count of tiles; K goes round the stages
        (rows * m + 3, columns * n + 5, k + 8),  # every SM gets several tiles
    ]:
        check_matmul(matmul, replace(variant, **dict(zip("mnk", size, strict=True))), device)
