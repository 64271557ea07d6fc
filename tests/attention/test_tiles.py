"""The rules that choose attention's tiles and passes. They are pure Python."""

from itertools import product

import pytest

from cute_kernels.attention.backward import kernels
from cute_kernels.attention.heuristics.backward import group_parts, separates_dq, work_is_long
from cute_kernels.attention.heuristics.common import tiny_side
from cute_kernels.attention.heuristics.forward import choose_forward_tile
from cute_kernels.attention.kernels.params import OPEN, Features, Options, Window
from cute_kernels.runtime.gpu import TARGETS

HOPPER = TARGETS["sm_90"]
CAUSAL = Window(OPEN, 0)


@pytest.mark.parametrize("names", [["kv_valid"], ["softcap"], ["bias"]], ids=" ".join)
@pytest.mark.parametrize("gpu", TARGETS.values(), ids=lambda gpu: gpu.target)
def test_every_head_dim_has_tiles_that_fit_with_options(gpu, names):
    features = Features.of(names)
    for dim, v_dim, separate_dq in product(range(16, 257, 16), range(16, 257, 16), (False, True)):
        forward = choose_forward_tile(gpu, dim, v_dim, 1000, 1000, 8, Window(right=0), features)
        assert forward.smem_bytes(dim, v_dim) <= gpu.smem_limit
        passes = kernels(gpu, "float16", dim, v_dim, separate_dq, features)
        assert max(config.smem_bytes for config in passes) <= gpu.smem_limit
        computed = "".join(config.gradients for config in passes)
        assert sorted(computed) == sorted("qkv")


def is_apart(dim, q_len, k_len, heads=16, names=(), gpu=HOPPER, **options):
    return separates_dq(gpu, dim, (heads, q_len, k_len), Options(**options), Features.of(names))


def test_only_short_rows_take_a_pass_of_their_own_for_dq():
    assert is_apart(128, 1024, 1024, causal="bottom_right")
    assert is_apart(128, 65536, 65536, left=255, right=0)
    assert is_apart(64, 4096, 77)
    assert is_apart(64, 512, 512, names=["kv_valid"])
    assert not is_apart(128, 1024, 1024)
    assert not is_apart(128, 128, 8192, causal="bottom_right")
    assert not is_apart(128, 64, 64, gpu=TARGETS["sm_80"], causal="bottom_right")


def test_repeatable_sums_take_turns_where_tiles_have_a_rank_and_enough_to_do():
    assert not is_apart(128, 8192, 8192, deterministic=True)
    assert is_apart(128, 8192, 8192, gpu=TARGETS["sm_80"], deterministic=True)
    assert is_apart(128, 128, 8192, deterministic=True)
    for names in ["kv_valid"], ["cu_seqlens_q", "cu_seqlens_k"]:
        assert is_apart(128, 8192, 8192, names=names, deterministic=True)


def test_a_third_warpgroup_takes_only_long_rows_at_head_dim_128():
    def rows(length, window, names=()):
        sizes = 128, 128, length, length, 2**18 // length
        return choose_forward_tile(HOPPER, *sizes, window, Features.of(names)).queries

    assert rows(16384, Window()) == rows(16384, CAUSAL) == rows(4096, Window()) == 192
    assert rows(1024, Window()) == rows(4096, CAUSAL) == rows(16384, CAUSAL, ["kv_valid"]) == 128


def test_only_long_jobs_of_a_known_length_take_wide_steps():
    assert work_is_long(16384, 16384, CAUSAL)
    assert not work_is_long(8192, 8192, CAUSAL)
    assert work_is_long(8192, 77, Window())
    assert not work_is_long(128, 8192, Window())
    assert not work_is_long(65536, 65536, Window(255, 0))
    for dim, names, passing in (128, [], 80), (96, ["sinks"], 80), (128, ["segment_ids"], 64):
        features = Features.of(names)
        (config,) = kernels(HOPPER, "float16", dim, dim, False, features, long_work=True)
        assert config.tile.passing == passing
        assert config.smem_bytes <= HOPPER.smem_limit


def test_a_group_is_split_only_to_fill_the_gpu():
    assert group_parts(HOPPER, key_tiles=1024, group=8) == 1
    assert group_parts(HOPPER, key_tiles=256, group=8) == 2
    assert group_parts(HOPPER, key_tiles=256, group=7) == 7
    assert group_parts(HOPPER, key_tiles=4, group=8) == 8


def test_only_very_many_short_sequences_of_known_length_take_tiny_tiles():
    def side(length, heads, names=()):
        return tiny_side(HOPPER, 64, length, length, heads, Features.of(names))

    assert [side(length, 4096) for length in (1, 32, 33, 64, 65)] == [32, 32, 64, 64, 0]
    assert side(16, 256) == side(16, 4096, ["cu_seqlens_q", "cu_seqlens_k"]) == 0
