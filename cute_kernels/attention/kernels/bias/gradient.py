"""A bias's gradient, as both architectures' kernels see it. `backward.common` has the formulas.

One CTA computes one tile of it. It *visits* all the tiles of scores that this tile of the bias was
added to, and sums their dS in registers. So nothing is atomic, and a bias that the batch shares has
its gradient written once. Where tiles are few, several CTAs take a *part* of the visits each.

A step brings some columns of Q, dO, K and V, so any head dim fits.
"""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import cute

from cute_kernels.attention.kernels.arguments import seq_first
from cute_kernels.attention.kernels.backward.common import (
    Pair,
    Params,
    Statistics,
    Visit,
    backward_arguments,
    sides,
)
from cute_kernels.attention.kernels.backward.config import BiasGradientKernel
from cute_kernels.attention.kernels.bias.store import BiasStore, fake_gradient
from cute_kernels.attention.kernels.bias.tiles import BiasOperand, reading
from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.coords import BlockStart
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.device.integers import (
    Divisor,
    Flag,
    Index,
    ceil_div,
    maximum,
    minimum,
    quotient,
    select,
)
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator


@dataclass(frozen=True)
class Radix:
    """Counts through some batches, heads, tiles of queries and tiles of keys."""

    sizes: tuple[Divisor, ...]
    count: Index

    @staticmethod
    def of(sizes: list[Index]) -> "Radix":
        return Radix(tuple(map(Divisor.of, sizes[1:])), sizes[0] * sizes[1] * sizes[2] * sizes[3])

    def digits(self, number: Index) -> list[Index]:
        digits: list[Index] = []
        for size in self.sizes[::-1]:
            number, digit = size.divmod(number)
            digits.insert(0, digit)
        return [number, *digits]


@dataclass(frozen=True)
class Arguments:
    operands: tuple[Any, ...]  # Q, dO, K and V
    bias: BiasOperand
    store: BiasStore
    tiles: Radix  # of the gradient, with the parts ahead of the batches
    visits: Radix  # of one of them
    each: Index  # visits of a part
    depth: Divisor  # steps of a visit
    params: Params


class Launcher:
    """Each architecture supplies the operands and the launch."""

    def __init__(self, config: BiasGradientKernel) -> None:
        self.config = config
        self.shape = config.tile.held, config.tile.passing
        self.threads = 32 * config.tile.warps

    def arguments(self) -> tuple[Any, ...]:
        inputs, statistics, _, *rest = backward_arguments(self.config)
        return inputs, statistics, fake_gradient(self.config.features), *rest

    @cute.jit
    def __call__(
        self,
        inputs: tuple,
        statistics: cute.Tensor,
        gradients: tuple,
        given: tuple,
        aux: Any,
        stream: CUstream,
    ) -> None:
        numbers, (sums, dbias) = Numbers(*given), gradients
        tensors = *seq_first(inputs, numbers.heads_first), statistics, None, None, None
        store = BiasStore(sums, dbias, self.shape, self.threads)
        params = Params.of(self.config, tensors, numbers, aux)
        self.launch(self._describe(tensors, store, params), stream)

    def operands(self, matrices: list[tuple[cute.Tensor, int]], params: Params) -> tuple[Any, ...]:
        """For these, with the lines of their tiles, and then for the bias."""
        raise NotImplementedError

    def launch(self, args: Arguments, stream: CUstream) -> None:
        raise NotImplementedError

    def _describe(self, tensors: tuple, store: BiasStore, params: Params) -> Arguments:
        (q, k, v), tile, own = tensors[:3], (1, 1, *self.shape), store.dbias.shape
        batch = params.block_info.rows.count if params.block_info.is_packed else q.shape[0]
        extents = zip((batch, q.shape[2], q.shape[1], k.shape[1]), own, tile, strict=True)
        visits = Radix.of([select(n == 1, ceil_div(whole, size), 1) for whole, n, size in extents])
        pairs = zip(sides(self.config, tensors), self.shape, strict=True)
        *operands, bias = self.operands([(x, lines) for pair, lines in pairs for x in pair], params)
        return Arguments(
            tuple(operands),
            bias,
            store,
            Radix.of([store.batches, *map(ceil_div, own[1:], tile[1:])]),
            visits,
            ceil_div(visits.count, quotient(store.batches, own[0])),
            Divisor.of(ceil_div(maximum(q.shape[3], v.shape[3]), self.config.dim)),
            params,
        )


@dataclass(frozen=True)
class Part:
    """This CTA's. Its visits count from 0."""

    args: Arguments
    number: Index
    corner: tuple[Index, ...]  # of its tile of the gradient
    count: Index  # visits

    @staticmethod
    def of(args: Arguments) -> "Part":
        first, head, row, col = args.tiles.digits(cute.arch.block_idx()[0])
        (rows, cols), batches = args.store.shape, args.store.dbias.shape[0]
        number = quotient(first, batches)
        corner = first - number * batches, head, row * rows, col * cols
        return Part(
            args, number, corner, minimum(args.each, args.visits.count - number * args.each)
        )

    @property
    def start(self) -> BlockStart:
        return BlockStart._make((*self.corner, 0, 0, None))

    def visit(self, i: Index) -> tuple[Visit, Flag]:
        """And whether the band shows any of it."""
        block_info, (rows, cols) = self.args.params.block_info, self.args.store.shape
        digits = self.args.visits.digits(self.number * self.args.each + i)
        places = zip(self.corner, digits, (1, 1, rows, cols), strict=True)
        batch, head, row, col = (start + digit * size for start, digit, size in places)
        work = WorkTile(batch, head, row, 0, 0)
        if block_info.is_packed:
            both = block_info.rows.sequence(batch), block_info.cols.sequence(batch)
            work = work._replace(extents=tuple(x for s in both for x in (s.start, s.length)))
        first, count = block_info.band(work).blocks(row, (rows, cols))
        meets = (first * cols <= col) & (col < (first + count) * cols)
        return Visit(work, 0, Block(col, len(block_info.masks) > 0)), meets

    def origins(self, visit: Visit, col: Index) -> list[tuple[Index, ...]]:
        """Of the operands' tiles. Padding needs no zero fill, since the mask hides dP too."""
        both = self.args.params.held_origin(visit.work), self.args.params.passing_origin(visit)
        return [(origin[0], col, *origin[2:]) for origin in both for _ in Pair._fields]

    def add(
        self, total: Accumulator, products: Pair, bias: SmemTile, rows: Statistics, visit: Visit
    ) -> None:
        params = reading(self.args.params, bias)
        dscores: Any = params.derive(products.x, lambda: products.y, rows, visit)
        total.update(lambda value, r, c: value + dscores[r, c])

    def write(self, total: Accumulator, buffer: Index) -> None:
        batch, *others = self.corner
        batch += self.number * self.args.store.dbias.shape[0]
        self.args.store.write(total, buffer, (batch, *others))
