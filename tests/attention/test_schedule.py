"""Schedules and block ranges, on Python integers against brute force."""

from collections import Counter
from heapq import heappop, heappush
from itertools import accumulate, chain, pairwise, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.attention.kernels.backward.turns import rank_of
from cute_kernels.attention.kernels.block_info import band_of
from cute_kernels.attention.kernels.mask import Band, thread_cols_before
from cute_kernels.attention.kernels.params import OPEN, Window
from cute_kernels.attention.kernels.scheduler import ChainScheduler, TileScheduler
from cute_kernels.attention.kernels.seqlen import first_slot

problems = given(
    batch=st.integers(1, 9),
    heads=st.integers(1, 9),
    tiles=st.integers(1, 20),
    sm_count=st.integers(1, 40),
    uneven=st.booleans(),
)


def tiles_of(scheduler, unit):
    return [
        scheduler.in_unit(unit, second) for second in [False, True][: 1 + (unit < scheduler.pairs)]
    ]


def dealt(scheduler):
    """Each CTA's tiles without claims."""
    for unit in range(scheduler.ctas):
        own = []
        while unit < scheduler.units:
            own += tiles_of(scheduler, unit)
            unit = scheduler.dealt_after(unit)
        yield own


def claimed(scheduler, running=None):
    """Each running CTA's tiles, if a tile takes as long as a causal one has blocks."""
    free = [(0, cta, []) for cta in range(running or scheduler.ctas)]
    for unit in range(scheduler.units):
        (time, cta, own), tiles = heappop(free), tiles_of(scheduler, unit)
        heappush(free, (time + blocks_of(tiles), cta, own + tiles))
    return [own for *_, own in free]


def blocks_of(tiles):
    return sum(index.tile + 1 for index in tiles)


@pytest.mark.parametrize("share_out", [dealt, claimed])
@problems
def test_persistent_ctas_take_every_tile_once(share_out, batch, heads, tiles, sm_count, uneven):
    queues = list(share_out(TileScheduler.of(batch, heads, tiles, sm_count, uneven)))
    assert all(queues)
    taken = sorted((w.batch, w.head, w.tile) for w in chain(*queues))
    assert taken == list(product(range(batch), range(heads), range(tiles)))


@problems
def test_one_cta_per_tile_takes_every_tile_once(batch, heads, tiles, sm_count, uneven):
    scheduler = TileScheduler.of(batch, heads, tiles, sm_count, uneven)
    queue = [(w.batch, w.head, w.tile) for w in map(scheduler.nth, range(scheduler.count))]
    assert sorted(queue) == list(product(range(batch), range(heads), range(tiles)))


@pytest.mark.parametrize("heads, tiles", [(256, 8), (64, 32), (16, 128), (8, 128), (35, 47)])
@pytest.mark.parametrize("running", [None, 132, 131, 116])
def test_causal_work_is_balanced(heads, tiles, running):
    scheduler = TileScheduler.of(1, heads, tiles, 132, True)
    loads = list(map(blocks_of, claimed(scheduler, running) if running else dealt(scheduler)))
    assert max(loads) <= 1.025 * sum(loads) / len(loads)


@pytest.mark.parametrize("heads", [2, 8])
@pytest.mark.parametrize("share_out", [dealt, claimed])
def test_long_causal_tiles_are_on_the_same_block_at_the_same_time(heads, share_out):
    scheduler = TileScheduler.of(1, heads, 1024, 132, True)

    def distances_from_the_end(tiles):
        for index in tiles[: 2 * scheduler.pairs // 132]:
            yield from range(index.tile + 1)[:: 1 if index.turned else -1]

    moments = zip(*map(distances_from_the_end, share_out(scheduler)), strict=True)
    assert max(len(set(blocks)) for blocks in moments) <= 2


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    limits=st.tuples(st.integers(-40, 40), st.integers(-40, 40)).map(sorted),
    tile=st.tuples(st.integers(1, 16), st.integers(1, 16)),
    transposed=st.booleans(),
)
def test_a_tile_visits_just_the_blocks_it_sees(shape, limits, tile, transposed):
    band = Band(*shape, *limits)
    visible = {(i, j) for i, j in product(*map(range, shape)) if limits[0] <= j - i <= limits[1]}
    if transposed:
        band, visible = band.T, {(j, i) for i, j in visible}
    for row in range(0, band.rows, tile[0]):
        first, blocks = band.blocks(row, tile)
        seen = {j // tile[1] for i, j in visible if row <= i < row + tile[0]}
        assert set(range(first, first + blocks)) == seen
        for col in range(0, band.cols, tile[1]):
            cells = product(range(row, min(row + tile[0], band.rows)), range(col, col + tile[1]))
            assert not band.covers(row, tile[0], col, tile[1]) or set(cells) <= visible


@given(sizes=st.tuples(*[st.integers(1, 9)] * 3), section=st.integers(1, 30))
def test_a_chain_hands_out_each_heads_tiles_in_order(sizes, section):
    scheduler = ChainScheduler.of_sections(*sizes, 7, section)
    taken = [scheduler.in_unit(unit, False) for unit in range(scheduler.units)]
    for head in product(*map(range, sizes[:2])):
        assert [x.tile for x in taken if (x.batch, x.head) == head] == [*range(sizes[2])][::-1]
    assert len(taken) == scheduler.count


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    limits=st.tuples(st.integers(-40, 40), st.integers(-40, 40)).map(sorted),
    tile=st.tuples(st.integers(1, 16), st.integers(1, 16)),
)
def test_a_tiles_rank_counts_those_that_met_the_block_before(shape, limits, tile):
    """One too high would wait forever."""
    band, met = Band(*shape, *limits), Counter()
    for row in range(0, band.rows, tile[0]):
        first, blocks = band.blocks(row, tile)
        for block in range(first, first + blocks):
            assert rank_of(band, row, block * tile[1], tile[0]) == met[block]
            met[block] += 1


def test_thread_columns_before_a_limit():
    for end, lane in product(range(-20, 130), range(4)):
        mine = [col for col in range(end) if col % 8 // 2 == lane]
        assert max(thread_cols_before(end, lane), 0) == len(mine)


@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=8), size=st.sampled_from([16, 128])
)
def test_packed_sequences_have_slots_of_their_own(lengths, size):
    starts = [0, *accumulate(lengths)]
    for gap in 0, 128:
        slots = [first_slot(number, start, size, gap) for number, start in enumerate(starts)]
        for length, (first, following) in zip(lengths, pairwise(slots), strict=True):
            assert (following - first) * size >= length + gap
            assert following > first


@given(
    lengths=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    window=st.builds(Window, *[st.sampled_from([0, 1, 5, OPEN])] * 2, st.integers(0, 1)),
)
def test_a_window_is_the_same_by_queries_and_by_keys(lengths, window):
    (q_len, k_len), shift = lengths, window.bottom_right * (lengths[1] - lengths[0])
    by_queries, transposed = (
        band_of(window, q_len, k_len, False),
        band_of(window, k_len, q_len, True),
    )
    for i, j in product(range(q_len), range(k_len)):
        visible = -window.left <= j - (i + shift) <= window.right
        assert by_queries.covers(i, 1, j, 1) == transposed.covers(j, 1, i, 1) == visible
    sees = [by_queries.start(i) < by_queries.end(i) for i in range(q_len)]
    assert window.leaves_all_a_key(q_len, k_len) == all(sees)
