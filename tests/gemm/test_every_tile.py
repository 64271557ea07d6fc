"""Every tile that the rule can choose is right on narrow and ragged problems.

Dtypes and layouts rotate over the tiles, because each combination costs a compile.
"""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm import cost, tiles
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import TARGETS
from tests.harness import (
    BUDGETS,
    MatmulCase,
    blank,
    check_equal,
    check_error,
    check_guards,
    check_matmul,
    integers,
    matmul,
    normal,
    param,
)

VARIANTS = [
    MatmulCase(0, 0, 0, "nt"),
    MatmulCase(0, 0, 0, "nn", torch.float16, batch=(2, 3)),
    MatmulCase(0, 0, 0, "tn", out_dtype=torch.float32),
    MatmulCase(0, 0, 0, "tt", torch.float16, torch.float32, batch=(3,)),
    MatmulCase(0, 0, 0, "tn", torch.float16),
]


def every_tile(*budgets):
    variants = cycle(VARIANTS)
    yield param("mock", tiles.all_tiles(TARGETS["sm_90"])[0], VARIANTS[0], id="mock")
    for budget in budgets or BUDGETS:
        for i, tile in enumerate(tiles.all_tiles(TARGETS[BUDGETS[budget]])):
            yield param(budget, tile, next(variants), id=f"{budget}-{i}-{tile.m}x{tile.n}")


def force(monkeypatch, device, tile, split):
    """Makes the model prefer `tile`, split as far as it goes or not at all."""
    if tile not in tiles.all_tiles(plans.gpu_for(torch.device(device, 0))):
        pytest.skip("this GPU never chooses the tile")

    def rank(gpu, call, choice):
        return choice.tile != tile, choice.swapped, -choice.parts if split else choice.parts

    monkeypatch.setattr(cost, "clocks", rank)


@pytest.mark.parametrize("device, tile, variant", list(every_tile()), indirect=["device"])
def test_tile(device, tile, variant, monkeypatch):
    force(monkeypatch, device, tile, split=False)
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


@pytest.mark.parametrize(
    "device, tile, variant", list(every_tile("native", "sm_80")), indirect=["device"]
)
def test_split_tile_with_an_epilogue_and_odd_rows(device, tile, variant, monkeypatch):
    force(monkeypatch, device, tile, split=True)
    for m, n in (
        (tile.m + 3, 3 * tile.n + 5),
        (12 * tile.m, 12 * tile.n - 7),
    ):  # all or the last tiles
        a, b = (integers(*shape, device=device) for shape in ((m, 1000), (n, 1000)))
        bias, out = integers(n, device=device), blank((m, n), a.dtype, device, shift=1)
        ck.matmul(a, b.T, bias=bias, activation="relu", out=out)
        check_equal(out, (a.double() @ b.double().T + bias).relu().to(out.dtype))
        check_guards(out)


def wide_tiles():
    for budget in "native", "sm_80":
        for tile in tiles.all_tiles(TARGETS[BUDGETS[budget]]):
            if tile.n > 128 and tile.n % 64 == 0:
                yield param(budget, tile, id=f"{budget}-{tile.name}")


@pytest.mark.parametrize("device, tile", list(wide_tiles()), indirect=["device"])
def test_wide_tile_under_a_gate(device, tile, monkeypatch):
    force(monkeypatch, device, tile, split=False)
    x, weight, bias = (normal(*shape, device=device) for shape in ((300, 200), (816, 200), (816,)))

    def swiglu(dtype):
        gate, up = torch.nn.functional.linear(*(t.to(dtype) for t in (x, weight, bias))).chunk(2, 1)
        return torch.nn.functional.silu(gate) * up

    actual = ck.linear(x, weight, bias, activation="swiglu")
    check_error(actual, swiglu(torch.float64), swiglu(x.dtype))
