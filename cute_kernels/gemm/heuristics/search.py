"""The candidates for a GEMM: every kernel, width, cluster and split along K, ranked by `cost`.

A candidate's launch shape also says how its last tiles taper, which `TileScheduler` carries out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.gemm.heuristics import cost, tiles
from cute_kernels.gemm.heuristics.cost import Ways
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.kernels.config import (
    BAND,
    BITS,
    SHALLOW,
    WIDTH_STEP,
    GemmKernel,
    LaunchShape,
)
from cute_kernels.runtime.gpu import Gpu

MAX_PARTS = 32
CLUSTERS = {80: [(1, 1)], 90: [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]}
STEPS_AHEAD = 8


@dataclass(frozen=True)
class Candidate:
    kernel: GemmKernel
    launch_shape: LaunchShape
    whole: int  # tiles
    tails: int  # tiles after them, which are split along K
    parts: int
    lead: int  # see `SplitK`


def choose(gpu: Gpu, problem: GemmProblem) -> Candidate:
    return next(ranked(gpu, problem))


def ranked(gpu: Gpu, problem: GemmProblem) -> Iterator[Candidate]:
    options = []
    for swapped in _orientations(problem):
        seen = problem.transposed if swapped else problem
        kernels, ways = _unsplit_ways(gpu, _family(gpu, seen, swapped))
        options.append((seen, kernels, _with_splits(gpu, seen, ways)))
    clocks = [cost.clocks(gpu, seen, ways) for seen, _, ways in options]
    for i in np.argsort(np.concatenate(clocks), kind="stable"):
        second = int(i >= len(clocks[0]))
        seen, kernels, ways = options[second]
        yield _candidate(gpu, seen, kernels, Ways(*(x[i - second * len(clocks[0])] for x in ways)))


def _orientations(problem: GemmProblem) -> tuple[bool, ...]:
    """Computing the transpose puts the rows on the side that instructions cut finely."""
    if BITS[problem.dtypes[0]] != BITS[problem.dtypes[1]]:
        return (True,)  # only the left operand can come from registers
    return (False,) if problem.epilogue.gated or problem.groups else (False, True)


def _family(gpu: Gpu, problem: GemmProblem, swapped: bool) -> GemmKernel:
    return GemmKernel(
        problem.dtypes,
        problem.out_dtype,
        problem.a_k_major,
        problem.b_k_major,
        problem.batched,
        tiles.SIXTEEN_BITS[0],
        problem.out_layout,
        swapped,
        epilogue=problem.epilogue,
        quantization=problem.quantization,
        groups=problem.groups,
        fp8_cores=gpu.fp8_cores,
    )


@cache
def _unsplit_ways(gpu: Gpu, family: GemmKernel) -> tuple[list[GemmKernel], Ways]:
    kernels = list(tiles.kernels(gpu, family))
    rows = [
        cost.way_of(i, kernel, width, down, across)
        for i, kernel in enumerate(kernels)
        for width in kernel.widths
        for down, across in CLUSTERS[gpu.arch]
        if across == 1 or family.dtypes[0] != "int4"  # packed weights are not shared
    ]
    return kernels, Ways(*map(np.array, zip(*rows, strict=True)))


def _with_splits(gpu: Gpu, problem: GemmProblem, ways: Ways) -> Ways:
    """Each way as it is, and with its last wave split as far as goes, half as far and a quarter."""
    rows, cols = cost.grid(problem, ways)
    count, places = np.ceil(problem.batches * rows * cols).astype(int), cost.places(gpu, ways)
    tails, steps = count % places, ceil_div(problem.k, ways.k)
    most = np.minimum(np.minimum(places // np.maximum(tails, 1), steps), MAX_PARTS)
    wanted = np.maximum(most // np.array([[MAX_PARTS], [1], [2], [4]]), 1)
    parts = ceil_div(steps, ceil_div(steps, wanted))  # none of them is empty
    ping_pong = ways.hides_stores & (gpu.arch == 90)
    splits = (parts > 1) & (tails > 0) & ~ping_pong & (not problem.groups)
    kind, i = np.nonzero(splits | (np.arange(4)[:, None] == 0))
    tails, chosen = tails[i] * (kind > 0), Ways(*(field[i] for field in ways))
    return chosen._replace(parts=parts[kind, i], whole=count[i] - tails, tails=tails)


def _candidate(gpu: Gpu, problem: GemmProblem, kernels: list[GemmKernel], way: Ways) -> Candidate:
    rows, cols = cost.grid(problem, way)
    steps = max(STEPS_AHEAD, ceil_div(problem.k, way.k) * cost.arrives_ahead(problem))
    if cost.throttles(problem):
        steps = 1  # more would only delay the first loads
    ahead = [max(steps // readers, 1) for readers in (cols, rows)]
    sizes = way.n, way.down, way.across, cost.places(gpu, way)
    launch_shape = LaunchShape(*map(int, (*sizes, *ahead)))
    kernel = replace(kernels[way.kernel], split=bool(way.tails))
    lead = cost.lead(gpu, problem, way) if way.tails else 0
    launch_shape = _tapered(problem, kernel, launch_shape) if kernel.tapers else launch_shape
    return Candidate(kernel, launch_shape, int(way.whole), int(way.tails), int(way.parts), lead)


def _tapered(problem: GemmProblem, kernel: GemmKernel, launch_shape: LaunchShape) -> LaunchShape:
    tile = kernel.tile.m * launch_shape.down, launch_shape.width * launch_shape.across
    most_trim = (launch_shape.width - kernel.widths[-1]) * launch_shape.across
    trims = range(0, most_trim + 1, WIDTH_STEP * launch_shape.across)
    wide, trim = taper((problem.m, problem.n), problem.k, tile, launch_shape.clusters, trims)
    return launch_shape._replace(wide=wide, trim=trim // launch_shape.across)


def taper(
    shape: tuple[int, int], depth: int, tile: tuple[int, int], clusters: int, trims: range
) -> tuple[int, int]:
    """The `wide` and the `trim` that save the most, without another wave. `trims` start at 0."""
    rows, cols = map(ceil_div, shape, tile)
    band = 1 if depth <= SHALLOW else BAND << (tile[1] >= 2 * tile[0])
    last_band, waves = min(rows, band + rows % band), ceil_div(rows * cols, clusters)

    def columns_within(waves: int) -> int:
        """Of the last band."""
        return (waves * clusters - (rows - last_band) * cols) // last_band

    best = 0, 0, 0
    for trim in trims[1:]:
        for narrow_waves in range(1, waves):
            wide = columns_within(waves - narrow_waves)
            if wide < 0 or wide * trim + columns_within(waves) * (tile[1] - trim) < shape[1]:
                break
            best = max(best, (narrow_waves * trim, wide, trim))
    return best[1:]
