"""Gradients of narrow and ragged problems, at a sample of head dims and every size of tile."""

import itertools
from dataclasses import replace

import pytest
import torch

from cute_kernels.attention import backward
from cute_kernels.attention.heuristics.backward import WIDE_STEPS_SM90
from cute_kernels.runtime import plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support.harness import BUDGETS, AttentionCase, check_gradients, on, param

BF16, FP16 = torch.bfloat16, torch.float16

# A backward is several kernels to compile, so dtypes and modes take turns.
SAMPLE = [
    # dim, v_dim, dtype, deterministic
    (1, 1, BF16, False),
    (3, 3, BF16, True),
    (17, 17, FP16, True),
    (33, 33, FP16, False),
    (64, 64, BF16, False),
    (64, 64, BF16, True),
    (80, 80, BF16, True),
    (96, 96, FP16, False),
    (128, 128, BF16, False),
    (128, 128, BF16, True),
    (160, 160, BF16, False),
    (192, 128, FP16, False),
    (192, 128, FP16, True),
    (24, 136, FP16, False),
    (255, 255, FP16, True),
    (256, 256, BF16, False),
]


def passes(gpu, dim, v_dim, deterministic, **choices):
    configs = backward.kernels(gpu, "bfloat16", dim, v_dim, deterministic, **choices)
    return [(config.gradients, config.tile) for config in configs]


def covering_sample(gpu):
    """`SAMPLE`, then a problem for each size of tile that it leaves out."""
    dims = range(256, 0, -16)
    pairs = sorted(itertools.product(dims, dims), key=lambda pair: pair[0] != pair[1])
    others = [(*pair, BF16, deterministic) for pair in pairs for deterministic in (False, True)]
    seen = set()
    for dim, v_dim, dtype, deterministic in dict.fromkeys(SAMPLE + others):
        sizes = {(name, t.held, t.passing) for name, t in passes(gpu, dim, v_dim, deterministic)}
        if (dim, v_dim, dtype, deterministic) in SAMPLE or sizes - seen:
            seen |= sizes
            yield AttentionCase(0, 0, dim, v_dim, dtype=dtype, deterministic=deterministic)


def every_case():
    yield param("mock", AttentionCase(0, 0, 17, 3), id="mock")
    for budget, target in BUDGETS.items():
        for case in covering_sample(TARGETS[target]):
            mode = "deterministic" if case.deterministic else "fast"
            name = f"{budget}-d{case.dim}-v{case.v_dim}-{plans.dtype_name(case.dtype)}-{mode}"
            yield param(budget, case, id=name)


def lengths(gradients, tile):
    """(q_len, k_len) around the tile's sizes."""
    m, n = tile.held, tile.passing
    held_and_passing = [
        (1, n + 1),
        (m + 1, 1),
        (m - 1, n - 1),
        (m, n),
        (m + 1, n + 1),
        (2 * m + 5, n - 3),  # when causal, whole tiles meet nothing
        (m + 9, 5 * n + 1),  # the blocks go round the stages
    ]
    return [pair if gradients == "q" else pair[::-1] for pair in held_and_passing]


@pytest.mark.parametrize("device, case", list(every_case()), indirect=["device"])
@pytest.mark.slow
def test_gradients(device, case):
    gpu = plans.gpu_for(torch.device(device, 0))
    check_passes(device, case, passes(gpu, case.dim, case.v_dim, case.deterministic))


@on("native")
@pytest.mark.parametrize("dim, v_dim, dtype", [(128, 128, BF16), (72, 96, FP16)])
@pytest.mark.slow
def test_wide_steps(device, long_work, dim, v_dim, dtype):
    case = AttentionCase(0, 0, dim, v_dim, dtype=dtype)
    check_passes(device, case, [("qkv", WIDE_STEPS_SM90)])


@on("native")
@pytest.mark.slow
def test_wide_steps_without_dq(device, long_work):
    chosen = passes(TARGETS["sm_90"], 128, 128, True, long_work=True)
    assert chosen[0][1].passing == 80
    check_passes(device, AttentionCase(0, 0, 128, deterministic=True), chosen[:1])


@pytest.mark.memcheck
@on("native")
def test_wide_steps_that_end_with_their_allocation(device, long_work):
    for q_len, causal in (161, True), (77, False), (1, False):
        check_gradients(AttentionCase(q_len, 203, 120, causal=causal, guard=0), device)


@on("native", "sm_86")
@pytest.mark.parametrize(
    "dim, length, deterministic",
    [(24, 32, False), (64, 17, True), (128, 49, False), (80, 64, True)],
)
@pytest.mark.slow
def test_very_many_short_sequences(device, dim, length, deterministic):
    case = AttentionCase(length, length, dim, batch=150, heads=4, deterministic=deterministic)
    check_gradients(replace(case, kv_heads=2), device)
    check_gradients(replace(case, q_len=length - 9, kv_heads=4, causal=True), device)


def check_passes(device, case, chosen):
    masks = itertools.cycle([True, False, "top_left"])
    for q_len, k_len in dict.fromkeys(pair for each in chosen for pair in lengths(*each)):
        narrow = replace(case, q_len=q_len, k_len=k_len, causal=next(masks))
        check_gradients(narrow.with_enough_values(), device)
    # Grouped heads. On a GPU every SM gets several tiles, of uneven length and some empty.
    many = replace(case, q_len=330, k_len=261, batch=24 if device == "cuda" else 1)
    check_gradients(replace(many, heads=6, kv_heads=3, causal=True), device)
    check_gradients(replace(many, heads=4, kv_heads=1), device)
