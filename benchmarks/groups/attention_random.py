"""Attention forward on shapes that nobody chose, to test the rules that pick a tile."""

from dataclasses import replace
from itertools import cycle, product
from random import Random

from benchmarks.attention import Shape, forward_row

DIMS = (64, 64, 80, 96, 128, 128, 128, 160, 192, 256)  # The common ones count more.
GROUPS = (1, 2, 4, 7, 8)
LENGTHS = 200, 16384
MICROSECONDS = 50, 2000
MAX_BATCH = 256


def rough_microseconds(shape: Shape) -> float:
    """At 500 TFLOP/s or 2.5 TB/s."""
    return max(shape.flops / 500e6, shape.bytes / 2.5e6)


def random_shape(random: Random, dim: int, group: int, causal: bool) -> Shape:
    def log_uniform(least: float, most: float) -> float:
        return float(least * (most / least) ** random.random())

    while True:
        length = round(log_uniform(*LENGTHS))
        kv_heads = random.randint(1, 32 // group)
        one = Shape(1, length, group * kv_heads, kv_heads, dim, causal)
        batch = round(log_uniform(*MICROSECONDS) / rough_microseconds(one))
        shape = replace(one, batch=min(batch, MAX_BATCH))
        # Every tile is a multiple of 16.
        if length % 16 and MICROSECONDS[0] <= rough_microseconds(shape) <= MICROSECONDS[1]:
            return shape


def random_shapes(seed: int, repeats: int) -> list[Shape]:
    """Peers compile for each head dim, group and mask, so `repeats` shapes share each of those."""
    random = Random(seed)
    groups = cycle(random.sample(GROUPS, len(GROUPS)))
    kinds = [(dim, next(groups), causal) for dim, causal in product(DIMS, (False, True))]
    return [random_shape(random, *kind) for kind in kinds for _ in range(repeats)]


ROWS = [forward_row(shape) for shape in random_shapes(seed=0, repeats=2)]
