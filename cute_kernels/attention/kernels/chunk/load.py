"""How a block of a cache gets to shared memory: in pieces by TMA, or token by token.

`cp.async` serves pages of any size. It also serves 8-bit caches, which each thread then widens in
place: its bytes land at the start of the room that they need as 16-bit numbers. As in the decode
kernel, a value takes its scale there, while a key stays exact and its scale waits for the scores.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float16, Float32, Int32, cute

from cute_kernels.attention.kernels.arguments import per_head
from cute_kernels.attention.kernels.chunk.config import ChunkKernel
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.decode.formats import SMALLEST_FP16
from cute_kernels.attention.kernels.paged_kv import Token
from cute_kernels.device import gmem, narrow, ptx, tma
from cute_kernels.device.integers import Flag, Index, quotient, remainder, select
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.device.tma import TensorMap
from cute_kernels.gemm.blocks.fragments import Accumulator

Factors = list[tuple[Any, ...]]  # the scales and zero point of each of a lane's tokens


@dataclass(frozen=True)
class Pieces:
    """As `TmaOperand`. Lane `i` has piece `i`'s origin, as (line, L2 policy, head, page)."""

    map: TensorMap
    size: Index  # in tokens
    lines: Constexpr[int]
    width: Constexpr[int]
    itemsize: Constexpr[int]

    @staticmethod
    def of(cache: cute.Tensor, size: Index, lines: int, width: int) -> "Pieces":
        tensor_map = TensorMap.of(per_head(cache), size, 128)
        return Pieces(tensor_map, size, lines, width, gmem.itemsize(cache))

    def allocate(self, smem: SharedMemory, stages: int) -> SmemTile:
        return smem.tile(self.lines, self.width, stages, itemsize=self.itemsize)

    @cute.jit
    def load(self, tile: SmemTile, origin: tuple, barrier: Int32) -> None:
        lane = Int32(0)
        for line in cutlass.range(0, self.lines, self.size, unroll=1):
            offset = cute.arch.shuffle_sync(origin[0], lane)
            page = cute.arch.shuffle_sync(origin[3], lane)
            self._load_piece(tile, line, (offset, *origin[1:3], page), barrier)
            lane += 1

    def _load_piece(self, tile: SmemTile, line: Index, origin: tuple, barrier: Int32) -> None:
        with cute.arch.elect_one():
            for panel in range(tile.panels):
                address = tile.address + line * tile.span + panel * tile.panel_bytes
                corner = origin[0], panel * tile.panel_width, *origin[2:]
                tma.load(address, self.map.address, corner, barrier, policy=origin[1])


@dataclass(frozen=True)
class Gather:
    """Each of `warps` warps copies an equal part of the tile's lines, in runs of up to 32."""

    cache: cute.Tensor
    scale: Any
    zero: Any
    of_keys: Constexpr[bool]
    warps: Constexpr[int]
    config: Constexpr[ChunkKernel]

    @staticmethod
    def both(config: ChunkKernel, k: Any, v: Any, cache: Cache, warps: int) -> tuple["Gather", ...]:
        def side(tensor: cute.Tensor, of_keys: bool, *factors: Any) -> Gather:
            scale, zero = (x if x is None else gmem.broadcast(x) for x in factors)
            return Gather(tensor, scale, zero, of_keys, warps, config)

        return side(k, True, cache.k_scale, cache.k_zero), side(
            v, False, cache.v_scale, cache.v_zero
        )

    @property
    def run(self) -> int:
        return math.gcd(self.config.tile.keys // self.warps, 32)

    @property
    def scales_scores(self) -> bool:
        """Whether it leaves scales for `scale_keys`."""
        return self.of_keys and self.scale is not None

    def tokens(self, warp: Index, token_at: Callable[[Index], Token]) -> list[Token]:
        """This lane's in each run."""
        return [token_at(first + remainder(ptx.lane(), self.run)) for first in self._firsts(warp)]

    def start(self, tile: SmemTile, warp: Index, tokens: list[Token]) -> Factors:
        for first, token in zip(self._firsts(warp), tokens, strict=True):
            token.copy_block(self.cache, tile.rows(first, self.run), 32, when=True)

        def read(token: Token, tensor: Any, default: float) -> Any:
            return Float32(default) if tensor is None else token.read(tensor)

        widens = self.config.widens and tile.itemsize == 2
        return [(read(x, self.scale, 1), read(x, self.zero, 0)) for x in tokens * widens]

    def no_factors(self) -> Factors:
        """As `start` gives them, for a warp that does not load."""
        zero = Float32(0.0) if self.zero is None else Int32(0)
        return [(Float32(0.0), zero)] * len(self._firsts(0)) * self.config.widens

    def finish(self, tile: SmemTile, warp: Index, factors: Factors, scales: Any = None) -> None:
        """Waits for this thread's copies, and widens them. The keys' scales go to `scales`."""
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        for first, (scale, zero) in zip(self._firsts(warp), factors, strict=False):
            if self.scales_scores:
                ptx.store(scales + 4 * (first + ptx.lane()), [scale], when=ptx.lane() < self.run)
            self._widen(tile.rows(first, self.run), self._pairs(scale, Float32(zero)))

    def _pairs(self, scale: Float32, zero: Float32) -> list[Int32]:
        """The zero point, then the factors to multiply by."""
        zeros = [] if self.zero is None else [ptx.pack(gmem.DTYPES[self.config.dtype], zero, zero)]
        return zeros + ([] if self.scale is None or self.of_keys else self.scale_pairs(scale))

    def scale_pairs(self, scale: Float32) -> list[Int32]:
        """fp16 needs two factors for a small scale."""
        dtype = gmem.DTYPES[self.config.dtype]
        rest = select(cute.math.absf(scale) < SMALLEST_FP16, SMALLEST_FP16, 1.0)
        numbers = [scale * cute.arch.rcp_approx(rest), rest] if dtype is Float16 else [scale]
        return [ptx.pack(dtype, x, x) for x in numbers]

    def _firsts(self, warp: Index) -> list[Index]:
        share = self.config.tile.keys // self.warps
        return [warp * share + first for first in range(0, share, self.run)]

    @cute.jit
    def _widen(self, tile: SmemTile, pairs: list[Int32]) -> None:
        """With the same lanes on the same bytes as in `Token.copy_block`."""
        chunks = tile.panel_width // 16
        first, offset = quotient(ptx.lane(), chunks), remainder(ptx.lane(), chunks) * 16
        for across in cutlass.range(0, tile.lines, 32 // chunks, unroll=2):
            self._widen_line(tile, first + across, offset, pairs)

    def _widen_line(self, tile: SmemTile, line: Index, offset: Index, own: list[Int32]) -> None:
        pairs = [cute.arch.shuffle_sync(pair, line) for pair in own]
        inside = tile.lines * tile.panel_width >= 512 or line < tile.lines
        line = remainder(line, tile.lines)
        for along in range(0, tile.width, tile.panel_width):
            addresses = [tile.address_of(line, offset + half, (0, along)) for half in (0, 8)]
            self._store_wide(addresses, ptx.load(addresses[0], Int32, 4), pairs, inside)

    def _store_wide(self, addresses: list, codes: list, pairs: list[Int32], when: Flag) -> None:
        words = [x for word in codes for x in self._wide(word, pairs)]
        ptx.store(addresses[0], words[:4], when=when)
        ptx.store(addresses[1], words[4:], when=when)

    def _wide(self, word: Int32, pairs: list[Int32]) -> list[Int32]:
        config, dtype = self.config, gmem.DTYPES[self.config.dtype]
        words = narrow.low_and_high(config.cache_dtype, dtype, word, config.fp8_cores)
        for i, pair in enumerate(pairs):
            step = narrow.subtract if i == 0 and self.zero is not None else narrow.multiply
            words = [step(dtype, x, pair) for x in words]
        return words


def scale_keys(scores: Accumulator, scales: Int32) -> None:
    """By the floats that `Gather.finish` has left in shared memory."""
    for c in scores.warp_tile.thread_cols[::2]:
        for i, scale in enumerate(ptx.load(scales + 4 * scores.warp_tile.col(c), Float32, 2)):
            for r in scores.warp_tile.thread_rows:
                scores[r, c + i] *= scale
