"""Schedules and block ranges, on Python integers against brute force."""

from itertools import count, product, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.attention.mask import Mask, thread_cols_before
from cute_kernels.attention.schedule import Schedule

problems = given(
    batch=st.integers(1, 9),
    heads=st.integers(1, 9),
    tiles=st.integers(1, 20),
    sm_count=st.integers(1, 40),
    uneven=st.booleans(),
)


def jobs_of(schedule, cta):
    rounds = (schedule.work(cta, round) for round in count())
    return [(w.batch, w.head, w.tile) for w in takewhile(lambda w: w.valid, rounds)]


@problems
def test_persistent_ctas_take_every_tile_once(batch, heads, tiles, sm_count, uneven):
    schedule = Schedule.of(batch, heads, tiles, sm_count, uneven)
    jobs = [jobs_of(schedule, cta) for cta in range(schedule.ctas)]
    assert all(jobs)
    assert sorted(sum(jobs, [])) == list(product(range(batch), range(heads), range(tiles)))


@problems
def test_one_cta_per_tile_takes_every_tile_once(batch, heads, tiles, sm_count, uneven):
    schedule = Schedule.of(batch, heads, tiles, sm_count, uneven)
    jobs = [(w.batch, w.head, w.tile) for w in map(schedule.nth, range(schedule.count))]
    assert sorted(jobs) == list(product(range(batch), range(heads), range(tiles)))


@pytest.mark.parametrize("heads, tiles", [(256, 8), (64, 32), (16, 128), (8, 128), (35, 47)])
def test_causal_work_is_balanced(heads, tiles):
    schedule = Schedule.of(1, heads, tiles, 132, True)
    loads = [sum(tile + 1 for *_, tile in jobs_of(schedule, cta)) for cta in range(132)]
    assert max(loads) <= 1.025 * sum(loads) / 132


@given(
    q_len=st.integers(1, 60),
    k_len=st.integers(1, 60),
    diagonal=st.integers(-60, 60),
    queries=st.integers(1, 16),
    keys=st.integers(1, 16),
)
def test_a_tile_visits_just_the_blocks_it_sees(q_len, k_len, diagonal, queries, keys):
    mask = Mask(q_len, k_len, diagonal)
    for first in range(0, q_len, queries):
        rows = range(first, min(first + queries, q_len))
        seen = {j // keys for i in rows for j in range(k_len) if j <= i + diagonal}
        assert set(range(mask.key_blocks(first, queries, keys))) == (seen or {0})


def test_thread_columns_before_a_limit():
    for end, lane in product(range(-20, 130), range(4)):
        mine = [col for col in range(end) if col % 8 // 2 == lane]
        assert max(thread_cols_before(end, lane), 0) == len(mine)
