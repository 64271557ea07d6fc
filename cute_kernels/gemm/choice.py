"""How a GEMM is cut up: every kernel, width, cluster and split, ranked by `cost`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from cute_kernels.gemm import cost, tiles
from cute_kernels.gemm.config import WIDTH_STEP, Call, Cut, GemmKernel
from cute_kernels.gemm.cost import Ways, ceil_div
from cute_kernels.gemm.quantization import BITS
from cute_kernels.gemm.taper import taper
from cute_kernels.runtime.gpu import Gpu

MAX_PARTS = 32
CLUSTERS = {80: [(1, 1)], 90: [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]}
STEPS_AHEAD = 8


@dataclass(frozen=True)
class Choice:
    kernel: GemmKernel
    cut: Cut
    whole: int  # tiles
    tails: int  # tiles after them, which are split along K
    parts: int
    lead: int  # see `Split`


def choose(gpu: Gpu, call: Call) -> Choice:
    return next(ranked(gpu, call))


def ranked(gpu: Gpu, call: Call) -> Iterator[Choice]:
    options = []
    for swapped in _orientations(call):
        seen = call.transposed if swapped else call
        kernels, ways = _unsplit_ways(gpu, _problem(gpu, seen, swapped))
        options.append((seen, kernels, _with_splits(gpu, seen, ways)))
    clocks = [cost.clocks(gpu, seen, ways) for seen, _, ways in options]
    for i in np.argsort(np.concatenate(clocks), kind="stable"):
        second = int(i >= len(clocks[0]))
        seen, kernels, ways = options[second]
        yield _choice(gpu, seen, kernels, Ways(*(x[i - second * len(clocks[0])] for x in ways)))


def _orientations(call: Call) -> tuple[bool, ...]:
    """Computing the transpose puts the rows on the side that instructions cut finely."""
    if BITS[call.dtypes[0]] != BITS[call.dtypes[1]]:
        return (True,)  # only the left operand can come from registers
    return (False,) if call.epilogue.gated or call.groups else (False, True)


def _problem(gpu: Gpu, call: Call, swapped: bool) -> GemmKernel:
    return GemmKernel(
        call.dtypes,
        call.out_dtype,
        call.a_k_major,
        call.b_k_major,
        call.batched,
        tiles.SIXTEEN_BITS[0],
        call.out_layout,
        swapped,
        epilogue=call.epilogue,
        quantization=call.quantization,
        groups=call.groups,
        fp8_cores=gpu.fp8_cores,
    )


@cache
def _unsplit_ways(gpu: Gpu, problem: GemmKernel) -> tuple[list[GemmKernel], Ways]:
    kernels = list(tiles.kernels(gpu, problem))
    rows = [
        cost.way_of(i, kernel, width, down, across)
        for i, kernel in enumerate(kernels)
        for width in kernel.widths
        for down, across in CLUSTERS[gpu.arch]
        if across == 1 or problem.dtypes[0] != "int4"  # packed weights are not shared
    ]
    return kernels, Ways(*map(np.array, zip(*rows, strict=True)))


def _with_splits(gpu: Gpu, call: Call, ways: Ways) -> Ways:
    """Each way as it is, and with its last wave split as far as goes, half as far and a quarter."""
    rows, cols = cost.grid(call, ways)
    count, places = np.ceil(call.batches * rows * cols).astype(int), cost.places(gpu, ways)
    tails, steps = count % places, ceil_div(call.k, ways.k)
    most = np.minimum(np.minimum(places // np.maximum(tails, 1), steps), MAX_PARTS)
    wanted = np.maximum(most // np.array([[MAX_PARTS], [1], [2], [4]]), 1)
    parts = ceil_div(steps, ceil_div(steps, wanted))  # none of them is empty
    ping_pong = ways.hides_stores & (gpu.arch == 90)
    splits = (parts > 1) & (tails > 0) & ~ping_pong & (not call.groups)
    kind, i = np.nonzero(splits | (np.arange(4)[:, None] == 0))
    tails, chosen = tails[i] * (kind > 0), Ways(*(field[i] for field in ways))
    return chosen._replace(parts=parts[kind, i], whole=count[i] - tails, tails=tails)


def _choice(gpu: Gpu, call: Call, kernels: list[GemmKernel], way: Ways) -> Choice:
    rows, cols = cost.grid(call, way)
    steps = max(STEPS_AHEAD, ceil_div(call.k, way.k) * cost.arrives_ahead(call))
    if cost.throttles(call):
        steps = 1  # more would only delay the first loads
    ahead = [max(steps // readers, 1) for readers in (cols, rows)]
    cut = Cut(*map(int, (way.n, way.down, way.across, cost.places(gpu, way), *ahead)))
    kernel = replace(kernels[way.kernel], split=bool(way.tails))
    lead = cost.lead(gpu, call, way) if way.tails else 0
    cut = _tapered(call, kernel, cut) if kernel.tapers else cut
    return Choice(kernel, cut, int(way.whole), int(way.tails), int(way.parts), lead)


def _tapered(call: Call, kernel: GemmKernel, cut: Cut) -> Cut:
    tile = kernel.tile.m * cut.down, cut.width * cut.across
    trims = range(0, (cut.width - kernel.widths[-1]) * cut.across + 1, WIDTH_STEP * cut.across)
    wide, trim = taper((call.m, call.n), call.k, tile, cut.clusters, trims)
    return cut._replace(wide=wide, trim=trim // cut.across)
