"""A block's two products and the order of the output, for caches of 16 and of 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from cutlass import Constexpr, Float32, Int32, Int64, cute

from cute_kernels.attention.kernels.decode.config import Cache, DecodeKernel
from cute_kernels.attention.kernels.paged_kv import Token
from cute_kernels.device import gmem, narrow, ptx
from cute_kernels.device.integers import Flag, Index, select
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, Fragment, load_square
from cute_kernels.gemm.blocks.mma import WarpMma
from cute_kernels.gemm.blocks.store import write_row

SMALLEST_FP16 = 2.0**-14  # that has all its bits

Factors = tuple[Any, ...]  # of this lane's token
Runs = list[tuple[Index, list[Float32]]]  # neighbours in a row of the output, and where they start


def format_of(config: DecodeKernel, cache: Cache) -> Any:
    if config.itemsize == 2:
        return Halves()
    names = tuple(name for name in config.cache if name.startswith(("k_", "v_")))
    return Bytes(tuple(gmem.broadcast(getattr(cache, name)) for name in names), names, config)


def write_four(dtype: Any, values: Sequence[Float32], address: Int64, when: Flag) -> None:
    ptx.store(address, [ptx.pack(dtype, *values[i : i + 2]) for i in (0, 2)], when=when)


def _read_query(row: Int64, k: int, dim: Index, words: int) -> list[Int32]:
    """This lane's part of what its quad reads from column `k` on. Zeros past the end."""
    own = 2 * words * (ptx.lane() & 3)
    text = f"ld.global{'.v2' * (words > 1)}.b32 {ptx.operands(0, words)}, [${words}];"
    address = row + Int64(2 * own) + 2 * k
    return ptx.asm(text, [address], updates=[Int32(0)] * words, when=k < ptx.here(dim))


@dataclass(frozen=True)
class Halves:
    def query_words(self, row: Int64, k: int, dim: Index) -> list[Int32]:
        """This thread's two of the 16 columns from `k`."""
        return [_read_query(row, k + half, dim, 1)[0] for half in (0, 8)]

    def factors(self, token: Token) -> Factors:
        return ()

    def score(
        self, mma: WarpMma, scores: Accumulator, q: Any, k: SmemTile, factors: Factors
    ) -> None:
        mma.issue(scores, q, k.T)

    def weigh(
        self, mma: WarpMma, out: Accumulator, weights: Accumulator, v: SmemTile, factors: Factors
    ) -> None:
        mma.issue(out, _rounded(mma, weights), v, add=True)

    def runs(self, out: Accumulator, r: int) -> Runs:
        return [
            (out.warp_tile.col(c), [out[r, c], out[r, c + 1]])
            for c in out.warp_tile.thread_cols[::2]
        ]

    def write(self, out: Accumulator, r: int, dtype: Any, row: Int64, room: Index) -> None:
        """The first `room` columns of a row, rounded."""
        col = 8 * (ptx.lane() & 3)
        write_row(dtype, out.row(r), row + Int64(2 * col), room - col)


@dataclass(frozen=True)
class Bytes:
    """`ldmatrix` gives a thread four bytes to a word, whose even and odd ones widen into two words.

    That takes no exchange between lanes, but reorders each 16 of the head dim. The query is read
    in that order, and the output is put back as it is stored.
    """

    tensors: tuple[cute.Tensor, ...]  # scales and zero points
    names: Constexpr[tuple[str, ...]]
    config: Constexpr[DecodeKernel]

    def query_words(self, row: Int64, k: int, dim: Index) -> list[Int32]:
        low, high = _read_query(row, k, dim, 2)
        return [narrow.permute(low, high, selector) for selector in (0x5410, 0x7632)]

    def factors(self, token: Token) -> Factors:
        return tuple(token.read(tensor) for tensor in self.tensors)

    def score(
        self, mma: WarpMma, scores: Accumulator, q: Any, k: SmemTile, factors: Factors
    ) -> None:
        """A word holds elements of one key. Its scale waits for the sums."""
        groups, own = range(0, k.lines, 8), self._pair(factors, "k_zero", distance=0)
        zeros = [_from_lane(own, key + (ptx.lane() >> 2)) for key in groups]
        scores.clear()
        for col, key in product(range(0, k.width, 32), groups[::2]):
            _pause(col + key)
            words = load_square(k.T, col, key, right=True)
            for i in (0, 1):
                right = [
                    x for j in (0, 1) for x in self._widen(words[i + 2 * j], zeros[key // 8 + j])
                ]
                mma.multiply(scores.piece(0, 16, key, 16), mma.left_slice(q, col + 16 * i), [right])
        if "k_scale" in self.names:
            _scale_columns(scores, factors[self.names.index("k_scale")])

    def weigh(
        self, mma: WarpMma, out: Accumulator, weights: Accumulator, v: SmemTile, factors: Factors
    ) -> None:
        """A word holds two columns of two keys."""
        if self.config.dtype == "float16" and "v_scale" in self.names:
            i = self.names.index("v_scale")
            factors = *factors[:i], _within_fp16(factors[i], weights), *factors[i + 1 :]
        p = _rounded(mma, weights)
        groups, as_pairs = range(0, v.lines, 8), replace(v, itemsize=2, width=v.width // 2)
        zeros, scales = (
            [_from_lane(own, key + 2 * (ptx.lane() & 3)) for key in groups]
            for own in (self._pair(factors, name, distance=1) for name in ("v_zero", "v_scale"))
        )
        for key, col in product(groups[::2], range(0, v.width, 32)):
            _pause(col)
            words = load_square(as_pairs, key, col // 2, right=True)
            for i in (0, 1):
                upper, lower = (
                    self._widen(words[2 * i + j], zeros[key // 8 + j], scales[key // 8 + j])
                    for j in (0, 1)
                )
                right = [upper[0], lower[0], upper[1], lower[1]]
                mma.multiply(out.piece(0, 16, col + 16 * i, 16), [p.square(0, key)], [right])

    def runs(self, out: Accumulator, r: int) -> Runs:
        return [
            (4 * (c + (ptx.lane() & 3)), [out[r, c + i] for i in (0, 2, 1, 3)])
            for c in out.warp_tile.thread_cols[::4]
        ]

    def write(self, out: Accumulator, r: int, dtype: Any, row: Int64, room: Index) -> None:
        for col, values in self.runs(out, r):
            write_four(dtype, values, row + Int64(2 * col), when=col < room)

    def _pair(self, factors: Factors, name: str, distance: int) -> Int32 | None:
        """This lane's token's value beside that of the lane at `distance`."""
        if name not in self.names:
            return None
        own = Float32(factors[self.names.index(name)])
        other = cute.arch.shuffle_sync_bfly(own, distance) if distance else own
        return ptx.pack(gmem.DTYPES[self.config.dtype], own, other)

    def _widen(self, word: Int32, zeros: Int32 | None, scales: Int32 | None = None) -> list[Int32]:
        config, dtype = self.config, gmem.DTYPES[self.config.dtype]
        pairs = narrow.even_and_odd(config.cache_dtype, dtype, word, config.fp8_cores)
        if zeros is not None:
            pairs = [narrow.subtract(dtype, pair, zeros) for pair in pairs]
        return pairs if scales is None else [narrow.multiply(dtype, x, scales) for x in pairs]


def _rounded(mma: WarpMma, weights: Accumulator) -> Fragment:
    fragment = mma.fragment(weights.warp_tile.cols)
    fragment.convert(weights)
    return fragment


@cute.jit
def _within_fp16(scale: Float32, weights: Accumulator) -> Float32:
    """This lane's token's scale. What fp16 cannot hold of a small one goes to the weights."""
    is_small = (cute.math.absf(scale) < SMALLEST_FP16) & (scale != 0.0)
    if cute.arch.vote_any_sync(is_small):
        ptx.keep_branch()
        _scale_columns(weights, select(is_small, scale * (1 / SMALLEST_FP16), Float32(1.0)))
    return select(is_small, Float32(SMALLEST_FP16), scale)


def _scale_columns(scores: Accumulator, own: Float32) -> None:
    """Each by its token's lane's factor."""
    factors = [_from_lane(own, scores.warp_tile.col(c)) for c in scores.warp_tile.thread_cols]
    scores.update(lambda score, r, c: score * factors[c])


def _from_lane(value: Any, lane: Index) -> Any:
    return value if value is None else cute.arch.shuffle_sync(value, lane)


def _pause(col: int) -> None:
    """Now and then, or ptxas widens so far ahead of the products that registers spill."""
    if col % 64 == 0:
        ptx.end_block()
