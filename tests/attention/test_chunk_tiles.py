"""The chunk kernel's index arithmetic against brute force, and which calls take it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cute_kernels.attention.heuristics.chunk import choose_tile, chunk_splits
from cute_kernels.attention.kernels.chunk.config import ROUNDS, ChunkTile
from cute_kernels.attention.kernels.chunk.schedule import Uniform
from cute_kernels.attention.kernels.chunk.tiles import Tiles
from cute_kernels.attention.kernels.params import OPEN, Features, Window
from cute_kernels.device.integers import Divisor
from cute_kernels.runtime.gpu import TARGETS

SIDES = st.integers(0, 40) | st.just(OPEN)
ROWS, KEYS = 16, 8


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 19)),
    lengths=st.tuples(st.integers(1, 12), st.integers(0, 70)),
    window=st.builds(Window, SIDES, SIDES, st.integers(0, 1)),
    splits=st.integers(1, 5),
)
def test_items_cover_each_visible_score_once(sizes, lengths, window, splits):
    (batch, kv_heads, group), (q_len, k_len) = sizes, lengths
    tiles = Tiles(None, window, None, Divisor.of(group), Divisor.of(kv_heads), (ROWS, KEYS), 0)
    each = Divisor.of(tiles.count(q_len)), Divisor.of(splits)
    schedule = Uniform(0, batch, kv_heads, (0, q_len, 0, k_len), *each)
    count, merges = schedule.counts()
    items = [tiles.item(schedule.record(i // kv_heads), i % kv_heads) for i in range(count)]
    met = [
        (item.batch, *tiles.row(item, row), item.last_block - i)
        for item in items
        for row in range(ROWS)
        for i in range(item.blocks)
    ]
    shift = window.bottom_right * (k_len - q_len)
    wanted = {
        (sequence, token, head, key // KEYS)
        for sequence in range(batch)
        for token in range(q_len)
        for head in range(kv_heads * group)
        for key in range(k_len)
        if -window.left <= key - token - shift <= window.right
    }
    assert len(set(met)) == len(met) and wanted <= set(met)
    assert all(0 <= block * KEYS < k_len for *_, block in met)
    assert [item.slot for item in items] == (list(range(count)) if splits > 1 else [-1] * count)
    assert merges * splits * kv_heads == count * (splits > 1)


@given(tiles=st.integers(1, 600), blocks=st.integers(1, 3000), ctas=st.integers(1, 300))
def test_splits_fit_the_workspace_and_never_lose(tiles, blocks, ctas):
    splits, time = chunk_splits(tiles, blocks, ctas)
    assert splits == 1 or tiles * splits <= ROUNDS * ctas
    assert time <= -(-tiles // ctas) * (blocks + 1)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize(
    "shape, group, names, is_chunk",
    [
        ((1, 8, 17, 131072), 1, "", True),
        ((1, 8, 17, 131072), 1, "mask_bits mask_cells bias", True),
        ((1, 8, 17, 131072), 1, "seed dropout_p", False),
        ((16, 64, 48, 4096), 8, "", True),
        ((1024, 32, 20, 20), 4, "cu_seqlens_q cu_seqlens_k", True),
        ((2, 32, 8192, 8192), 4, "", False),
        ((1, 4, 128, 128), 4, "", False),
        ((2048, 4, 64, 64), 1, "", False),
    ],
)
def test_few_or_small_tiles_take_the_chunk_kernel(target, dim, shape, group, names, is_chunk):
    features = Features.of(names.split())
    tile = choose_tile(TARGETS[target], (dim, dim), shape, group, Window(), features)
    assert isinstance(tile, ChunkTile) == is_chunk
