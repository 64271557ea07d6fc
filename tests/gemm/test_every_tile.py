"""Every tile that the model can choose is right on narrow and ragged problems, in every cut.

Dtypes and layouts rotate over the tiles, because each combination costs a compile.
"""

from dataclasses import replace
from itertools import cycle, product

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm.heuristics import search, tiles
from cute_kernels.gemm.kernels.config import WIDTH_RANGE, WIDTH_STEP
from cute_kernels.runtime import compiler, plans
from tests.support.harness import (
    MatmulCase,
    blank,
    check_equal,
    check_error,
    check_guards,
    check_matmul,
    fp32_precision,
    integers,
    matmul,
    normal,
    on,
    param,
    place,
)

VARIANTS = [
    MatmulCase(0, 0, 0, "nt"),
    MatmulCase(0, 0, 0, "nn", torch.float16, batch=(2, 3)),
    MatmulCase(0, 0, 0, "tn", out_dtype=torch.float32),
    MatmulCase(0, 0, 0, "tt", torch.float16, torch.float32, batch=(3,)),
    MatmulCase(0, 0, 0, "tn", torch.float16),
]
E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8


def every_tile(table, variants, keep=lambda tile: True):
    for tile, variant in zip(filter(keep, table), cycle(variants), strict=False):
        device = "native" if tile.arch == 90 else "sm_80"
        yield param(device, tile, variant, id=f"{device}-{tile.name}")


@pytest.fixture
def force(monkeypatch, device, tile):
    """Makes calls take `tile`. Of its ways they take the lowest by `key`, then by cost."""
    if plans.gpu_for(torch.device(device, 0)).arch != tile.arch:
        pytest.skip("this GPU never chooses the tile")

    for table in "SIXTEEN_BITS", "EIGHT_BITS", "DECODED", "ROUNDED", "SPLIT":
        monkeypatch.setattr(tiles, table, (tile,))
    monkeypatch.setattr(tiles, "TINY", ())
    monkeypatch.setattr(search, "_unsplit_ways", search._unsplit_ways.__wrapped__)
    monkeypatch.setattr(search, "_best", search._best.__wrapped__)

    def set_key(key, **changes):
        chosen = []

        def choose(gpu, call):
            chosen.append(replace(min(search.ranked(gpu, call), key=key), **changes))
            return chosen[-1]

        monkeypatch.setattr(search, "choose", choose)
        plans.PLANS.clear()
        return chosen

    return set_key


def cuts(tile):
    widths = range(tile.n, max(tile.n - WIDTH_RANGE, 0), -WIDTH_STEP)
    return product(widths if tile.arch == 90 else [tile.n], search.CLUSTERS[tile.arch])


def way(width, cluster=(1, 1), swapped=False, split=False):
    return lambda x: (
        x.kernel.swapped != swapped,
        -x.parts if split else x.parts,
        x.launch_shape.width != width,
        (x.launch_shape.down, x.launch_shape.across) != cluster,
    )


def each(table, variants, **options):
    cases = list(every_tile(table, variants, **options))
    return pytest.mark.parametrize("device, tile, variant", cases, indirect=["device"])


@each(tiles.SIXTEEN_BITS, VARIANTS)
def test_tile(device, tile, variant, force):
    m, n, k = tile.m, tile.n, tile.k
    rows, columns = (9, 16) if variant.batch else (21, 20)

    def check(*size):
        check_matmul(matmul, replace(variant, **dict(zip("mnk", size, strict=True))), device)

    force(way(n, (2, 1)))
    check(1, 1, 2)  # a 1 x 1 operand has no layout, so it would get another kernel
    check(8, 8, 8)
    check(1, n + 1, k - 1)
    check(m + 1, 1, k + 1)
    check(m - 1, n - 1, 1)
    check(m, n, k)
    check(3 * m - 1, 2 * n + 8, 15 * k + 1)  # an odd count of tiles; K goes round the stages
    check(rows * m + 3, columns * n + 5, k + 8)  # every SM gets several tiles
    for i, (width, cluster) in enumerate(cuts(tile)):
        force(way(width, cluster))
        check(2 * m + 13 * i + 1, 2 * width + 9 * i + 8, 2 * k + 8)


@on("native", "sm_86")
@pytest.mark.memcheck
@pytest.mark.parametrize("variant", [VARIANTS[1], VARIANTS[3]], ids=["nn", "tt"])
def test_tiny_products_in_great_numbers_take_a_warp_each(device, variant, monkeypatch):
    names, load = set(), compiler.load
    monkeypatch.setattr(compiler, "load", lambda *x: names.add(x[0].tile) or load(*x))
    plans.PLANS.clear()
    for m, n, k in (16, 16, 16), (3, 5, 7), (9, 16, 70), (32, 32, 32), (17, 40, 33), (2, 120, 9):
        check_matmul(matmul, replace(variant, m=m, n=n, k=k, batch=(300, 3)), device)
    assert names == set(tiles.TINY)


@each(tiles.SIXTEEN_BITS, ["rows", "columns"])
def test_split_tile_with_an_epilogue(device, tile, variant, force):
    """Into odd rows, or swapped into aligned ones. The second size splits only its last tiles."""
    swapped = variant == "columns"
    sizes = (tile.m + 8, 3 * tile.n + 5), (12 * tile.m, 12 * tile.n - 7)
    for (width, cluster), size in zip(list(cuts(tile))[::-5] * 2, cycle(sizes), strict=False):
        force(way(width, cluster, swapped, split=True))
        m, n = size[::-1] if swapped else size
        a, b = (integers(*shape, device=device) for shape in ((m, 1000), (n, 1000)))
        bias, out = integers(n, device=device), blank((m, n), a.dtype, device, shift=not swapped)
        ck.matmul(a, b.T, bias=bias, activation="relu", out=out)
        check_equal(out, (a.double() @ b.double().T + bias).relu().to(out.dtype))
        check_guards(out)


@pytest.mark.memcheck
@each(tiles.SIXTEEN_BITS[4:5], [None])
def test_a_split_with_a_lead_is_exact_and_repeats(device, tile, variant, force):
    """With a short lead, the first part does not always find the others' sums."""
    exact, rounded = (
        [draw(n, 5000, device=device) for n in (500, 760)] for draw in (integers, normal)
    )
    for parts, lead in product((2, 3, 4), (1, 6, 30)):
        force(lambda x, parts=parts: abs(x.parts - parts), lead=lead)
        check_equal(
            ck.matmul(exact[0], exact[1].T),
            (exact[0].double() @ exact[1].double().T).to(exact[0].dtype),
        )
        first, *others = (ck.matmul(rounded[0], rounded[1].T) for _ in range(8))
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.memcheck
@each(tiles.SIXTEEN_BITS, [None], keep=lambda tile: tile.m == 64 and tile.n <= 64)
def test_any_number_of_parts_is_exact(device, tile, variant, force):
    """A small tile's sums are read several parts at a time."""
    for parts, lead in product(range(2, 19), (0, 2)):
        force(way(tile.n, split=True), parts=parts, lead=lead)
        k = (2 * parts + lead) * tile.k
        a, b = (integers(n, k, device=device) for n in (tile.m + 8, tile.n))
        check_equal(ck.matmul(a, b.T), (a.double() @ b.double().T).to(a.dtype))


def tapers(tile):
    return tile.arch == 90 and tile.m >= 128 and tile.n > 128


def tapered(cluster, swapped=False):
    return lambda x: (
        x.kernel.swapped != swapped,
        (x.launch_shape.down, x.launch_shape.across) != cluster,
        -x.launch_shape.trim,
    )


@pytest.mark.memcheck
@each(tiles.SIXTEEN_BITS, [("nt", False), ("nn", False), ("nt", True), ("tn", True)], keep=tapers)
def test_tapered_tile_with_an_epilogue(device, tile, variant, force):
    """A little over two waves, in each shape of cluster."""
    layout, swapped = variant
    for cluster, extra in zip(search.CLUSTERS[90], cycle((8, 72, 120)), strict=False):
        chosen = force(tapered(cluster, swapped))
        m, n = (8 * tile.m - 8, 35 * tile.n + extra)[:: -1 if swapped else 1]
        a = (
            integers(328, m, device=device).T
            if layout[0] == "t"
            else integers(m, 328, device=device)
        )
        b = (
            integers(n, 328, device=device).T
            if layout[1] == "t"
            else integers(328, n, device=device)
        )
        bias, out = integers(n, device=device), blank((m, n), a.dtype, device)
        ck.matmul(a, b, bias=bias, activation="relu", out=out)
        check_equal(out, (a.double() @ b.double() + bias).relu().to(out.dtype))
        check_guards(out)
        assert chosen[-1].launch_shape.trim


@pytest.mark.memcheck
@each(tiles.SIXTEEN_BITS[:1], [None])
def test_results_that_leave_during_the_next_tile(device, tile, variant, force):
    """Every SM gets three tiles or more. A K loop of three steps is too short for that."""
    for k, n, split in (
        (250, 4104, False),
        (190, 4104, False),
        (570, 4101, False),
        (1100, 4104, True),
    ):
        force(way(tile.n, (2, 1), split=split))
        a, b = (integers(rows, k + -k % 8, device=device)[:, :k] for rows in (3001, n))
        out = torch.full((3001, 4104), torch.nan, dtype=a.dtype, device=device)
        ck.matmul(a, b.T, out=out[:, :n])
        check_equal(out[:, :n], (a.double() @ b.double().T).to(out.dtype))
        assert out[:, n:].isnan().all()


@each(tiles.SIXTEEN_BITS, [None], keep=lambda tile: tile.n > 128 and tile.m >= 128)
def test_wide_tile_under_a_gate(device, tile, variant, force):
    x, weight, bias = (normal(*shape, device=device) for shape in ((300, 200), (816, 200), (816,)))

    def swiglu(dtype):
        gate, up = torch.nn.functional.linear(*(t.to(dtype) for t in (x, weight, bias))).chunk(2, 1)
        return torch.nn.functional.silu(gate) * up

    for cluster in search.CLUSTERS[tile.arch]:
        force(way(tile.n, cluster))
        actual = ck.linear(x, weight, bias, activation="swiglu")
        check_error(actual, swiglu(torch.float64), swiglu(x.dtype))


def check_fp32(device, tile, layout, force, factor):
    """With so many bits in each element that every part counts, and yet no sum rounds."""
    for i, (width, cluster) in enumerate(list(cuts(tile))[::-1][: 7 : 1 + (layout[0] == "t")]):
        force(way(width, cluster, split=i % 2))
        m, n, k = (3 + 40 * (i == 2)) * tile.m + 13 * i + 1, 2 * width + 9 * i + 8, 44 + 132 * i
        a, b = (integers(rows, k, device=device).sign().float() for rows in (m, n))
        b[:, 5:] *= torch.rand(k - 5).to(device) < 8 / k
        a[:, ::2] *= factor
        b[:, 1::2] *= factor
        out = blank((m, n), torch.float32, device)
        ck.matmul(place(a, (1, 0) if layout[0] == "t" else None), place(b).T, out=out)
        check_equal(out, (a.double() @ b.double().T).float())
        check_guards(out)


@pytest.mark.parametrize("layout", ["nt", "tt"])
@each(tiles.ROUNDED, [None])
def test_tile_that_rounds_fp32(device, tile, variant, force, layout):
    if tile.ping_pong and layout == "tt":
        pytest.skip("ping-pong takes no operand from registers")
    with fp32_precision("high"):
        check_fp32(device, tile, layout, force, 1 + 2**-10)


@each(tiles.SPLIT, ["nt", "tt"])
def test_tile_that_splits_fp32(device, tile, variant, force):
    check_fp32(device, tile, variant, force, 1 + 2**-9 + 2**-18)


def powers_of_two(rows, cols, device):
    return 2.0 ** integers(rows, cols, device=device, dtype=torch.float32).clamp(-1, 1)


def spread_over(factor, operand):
    for dim, size in enumerate(operand.shape):
        if factor.shape[dim] not in (1, size):
            factor = factor.repeat_interleave(128, dim).narrow(dim, 0, size)
    return factor.double()


def check_scaled(device, dtypes, m, n, k, in_blocks, zeros=False):
    """Small integers times powers of two, so that fp32 holds the result exactly."""
    a, b = (
        integers(rows, k, device=device).to(kind) for rows, kind in zip((m, n), dtypes, strict=True)
    )
    b, blocks = b.T, -(-k // 128) if in_blocks else 1
    scale_a = powers_of_two(m, blocks, device) if a.itemsize == 1 else None
    scale_b = powers_of_two(blocks, -(-n // 128) if in_blocks else n, device)
    points = {"zero_b": integers(*scale_b.shape, device=device, dtype=INT8)} if zeros else {}
    out = blank((m, n), torch.float32, device)
    ck.scaled_matmul(a, b, scale_a, scale_b, out=out, **points)
    left = a.double() if scale_a is None else a.double() * spread_over(scale_a, a)
    right = b.double() - sum(spread_over(zero, b) for zero in points.values())
    check_equal(out, (left @ (right * spread_over(scale_b, b))).float())
    check_guards(out)


@pytest.mark.parametrize("dtypes", [(E4M3, E5M2), (INT8, INT8)], ids=["fp8", "int8"])
@each(tiles.EIGHT_BITS, [False, True])
def test_eight_bit_tile(device, tile, variant, force, dtypes):
    if tile.ping_pong and dtypes[0] != INT8:
        pytest.skip("promoted sums leave no registers for a whole tile")
    for i, (width, cluster) in enumerate(cuts(tile)):
        force(way(width, cluster, split=variant))
        size = 2 * tile.m + 13 * i + 1, 2 * width + 9 * i + 130, 144 + 128 * i
        check_scaled(
            device,
            dtypes,
            *size,
            in_blocks=dtypes[0] != INT8,
            zeros=dtypes[0] == INT8,
        )


@each(tiles.EIGHT_BITS, [None], keep=tapers)
def test_tapered_int8_tile(device, tile, variant, force):
    chosen = force(tapered((2, 1)))
    check_scaled(device, (INT8, INT8), 8 * tile.m - 3, 35 * tile.n + 40, 400, False, zeros=True)
    assert chosen[-1].launch_shape.trim


@each(
    tiles.DECODED,
    [(torch.bfloat16, INT8), (torch.float16, E4M3)],
    keep=lambda tile: tile.warps < 16 and tile.m * tile.n < tiles.LARGE,
)
def test_tile_that_decodes_bytes(device, tile, variant, force):
    for i, cluster in enumerate(search.CLUSTERS[tile.arch]):
        force(way(tile.n, cluster, swapped=True))
        size = 2 * tile.n + 9 * i + 1, 2 * tile.m + 13 * i + 1, 144 + 384 * i
        check_scaled(device, variant, *size, in_blocks=True, zeros=variant[1] == INT8)


@each(tiles.DECODED, [(torch.bfloat16, 128), (torch.float16, 32), (torch.bfloat16, 64)])
def test_tile_that_decodes_int4(device, tile, variant, force):
    dtype, group_size = variant
    for i, cluster in enumerate(search.CLUSTERS[tile.arch]):
        force(way(tile.n, cluster, swapped=True, split=True))
        m, n, k = 2 * tile.n + 9 * i + 1, 2 * tile.m + 24 * i + 8, 264 + 384 * i
        codes, zero = (torch.randint(6, 10, (n, size)) for size in (k, -(-k // group_size)))
        scale = powers_of_two(*zero.shape, "cpu")
        weight = ck.Int4Weight.from_codes(codes, scale, zero, group_size).to(device)
        x = place(integers(m, k, device=device, dtype=dtype))
        exact = x.double() @ weight.dequantize(torch.float32).double().T
        check_equal(ck.linear(x, weight), exact.to(dtype))
