"""The order of tiles, on Python integers against brute force."""

from itertools import chain, product

from hypothesis import example, given
from hypothesis import strategies as st

from cute_kernels.device.integers import Divisor
from cute_kernels.gemm.heuristics.search import taper
from cute_kernels.gemm.kernels.scheduler import TileScheduler, Units, band_order


@given(dividend=st.integers(0, 2**31 - 1), divisor=st.integers(1, 2**31 - 1))
@example(2**31 - 1, 1)
@example(2**31 - 1, 2**31 - 1)
@example(2**31 - 2, 3)
def test_divisor(dividend, divisor):
    assert Divisor.of(divisor).divmod(dividend) == divmod(dividend, divisor)


@given(
    rows=st.integers(1, 7000),
    cols=st.integers(1, 900),
    batch=st.one_of(st.just(()), st.tuples(st.integers(1, 3), st.integers(1, 3))),
    depth=st.sampled_from([64, 4096]),
    tile=st.sampled_from([(64, 64), (128, 192), (256, 256), (192, 128)]),
)
def test_every_tile_comes_once(rows, cols, batch, depth, tile):
    order = TileScheduler.of((rows, cols, *batch), depth, tile)
    expected = product(range(0, rows, tile[0]), range(0, cols, tile[1]), *map(range, batch))
    assert sorted(map(order.origin, range(order.count))) == list(expected)


@given(parts=st.integers(1, 700), clusters=st.integers(1, 20), log_rounds=st.integers(0, 4))
def test_the_units_hold_every_part_once(parts, clusters, log_rounds):
    units = Units(Divisor.of(clusters), log_rounds)
    firsts = list(map(units.first, range(units.count(parts))))
    held = [range(first, parts, clusters)[: 1 << log_rounds] for first in firsts]
    assert all(held) and sorted(chain(*held)) == list(range(parts))


def widths(order):
    return [order.tile[1] - order.trim * (i >= order.first_narrow) for i in range(order.count)]


@given(
    shape=st.tuples(st.integers(1, 7000), st.integers(1, 7000)),
    depth=st.sampled_from([64, 4096]),
    tile=st.sampled_from([(128, 192), (256, 256), (128, 512)]),
    clusters=st.integers(1, 132),
)
def test_a_taper_covers_each_column_once_and_lightens_the_busiest(shape, depth, tile, clusters):
    plain = TileScheduler.of(shape, depth, tile)
    order = TileScheduler.of(
        shape, depth, tile, *taper(shape, depth, tile, clusters, range(0, 49, 16))
    )
    ends = dict.fromkeys(range(0, shape[0], tile[0]), 0)
    for (row, col), width in sorted(
        zip(map(order.origin, range(order.count)), widths(order), strict=True)
    ):
        assert col == ends[row] < shape[1]
        ends[row] += width
    assert min(ends.values()) >= shape[1]
    before, after = (
        max(sum(widths(x)[i::clusters]) for i in range(clusters)) for x in (plain, order)
    )
    assert after <= before - order.trim


def test_a_taper_gives_the_spare_sms_work():
    """512 tiles would leave 2 of 66 clusters idle throughout."""
    assert taper((8192, 4096), 4096, (256, 256), 66, range(0, 49, 16)) == (9, 48)
    assert TileScheduler.of((8192, 4096), 4096, (256, 256), 9, 48).count == 8 * 66


def test_tiles_in_flight_form_a_compact_patch():
    order = TileScheduler.of((16384, 16384), 4096, (128, 128))
    for first in range(0, order.count - 132, 132):
        rows, cols = zip(*map(order.origin, range(first, first + 132)), strict=True)
        assert len(set(rows)) + len(set(cols)) <= 33


@given(rows=st.integers(1, 40), cols=st.integers(1, 12), band=st.integers(1, 32))
def test_every_tile_of_a_group_comes_once(rows, cols, band):
    found = [band_order(index, rows, cols, band) for index in range(rows * cols)]
    assert sorted(found) == list(product(range(rows), range(cols)))
