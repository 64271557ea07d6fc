"""How a block of an 8-bit latent cache gets to shared memory, as both keys and values.

With one scale for a token, its codes stay exact there: `scale_keys` applies it to the scores, and
`scale_values` to the weights. With one for each 128 channels, the codes take theirs at once.
"""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import Float32, Int32, cute

from cute_kernels.attention.kernels.chunk.config import ChunkKernel
from cute_kernels.attention.kernels.chunk.load import Factors, Gather, scale_keys
from cute_kernels.attention.kernels.config import RECORD_CODES
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.paged_kv import Token, fields_of
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, clamp, minimum, remainder
from cute_kernels.device.smem import SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator
from cute_kernels.gemm.blocks.sizes import BLOCK, ceil_div

# The biased exponents of the powers of two by which fp16 holds every e4m3 or int8 exactly.
EXACT_IN_FP16 = 127 - 15, 127 + 7


@dataclass(frozen=True)
class LatentGather(Gather):
    """`scale` is the keys'. A `cache` of records holds it, and the 16-bit columns too."""

    v_scale: Any

    @staticmethod
    def of(config: ChunkKernel, k: cute.Tensor, cache: Cache, warps: int) -> "LatentGather":
        factors = cache.k_scale, cache.k_zero, None if config.scaling else cache.v_scale
        scale, zero, v_scale = (x if x is None else gmem.broadcast(x) for x in factors)
        return LatentGather(k, scale, zero, True, warps, config, v_scale)

    @property
    def scales_scores(self) -> bool:
        return self.config.defers_scales

    @property
    def codes(self) -> int:
        """The columns that have 8 bits."""
        return RECORD_CODES if self.config.scaling == "records" else self.config.dim

    def fetch_to_l2(self, token: Token, when: Flag) -> None:
        token.fetch_to_l2(self.cache, when & (ptx.lane() < self.run))
        if self.scale is not None:
            ptx.prefetch(gmem.address_of(self.scale, token.place), "L2", when & token.exists)

    def start(self, tile: SmemTile, warp: Index, tokens: list[Token]) -> Factors:
        codes, scale, tail = self.cache, self.scale, None
        if self.config.scaling == "records":
            codes, scale, tail = fields_of(self.cache, self.config.dtype)
        for first, token in zip(self._firsts(warp), tokens, strict=True):
            lines = tile.rows(first, self.run)
            token.copy_block(codes, lines.cols(0, self.codes), 32, when=True)
            if tail is not None:
                token.copy_block(tail, lines.cols(self.codes, tile.width - self.codes), 32, True)
        return [self._read(token, scale) for token in tokens]

    def _read(self, token: Token, scale: Any) -> tuple[Any, ...]:
        """The scale of each 128 channels; or else the keys' scale, the values', and the zero."""
        if self.config.scaling:
            blocks = [minimum(i, scale.shape[3] - 1) for i in range(ceil_div(self.codes, BLOCK))]
            return tuple(replace(token, place=(*token.place[:3], i)).read(scale) for i in blocks)
        defaults = (scale, 1), (self.v_scale, 1), (self.zero, 0)
        return tuple(Float32(default) if x is None else token.read(x) for x, default in defaults)

    def no_factors(self) -> Factors:
        floats = ceil_div(self.codes, BLOCK) if self.config.scaling else 2 + (self.zero is None)
        own = (Float32(0.0),) * floats + (Int32(0),) * (self.zero is not None)
        return [own] * len(self._firsts(0))

    def finish(self, tile: SmemTile, warp: Index, factors: Factors, scales: Any = None) -> None:
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        for first, own in zip(self._firsts(warp), factors, strict=True):
            words = [x.bitcast(Int32) for x in own] if self.config.scaling else self._pairs_of(own)
            if self.scales_scores:
                self._leave_scales(own, scales + 4 * (first + ptx.lane()))
            self._widen(tile.rows(first, self.run).cols(0, self.codes), words)

    def _unit(self, v_scale: Float32) -> Float32 | None:
        """What the codes take of their scale. Weights in fp16 have no range to spare for it."""
        if self.config.dtype != "float16" or not self.scales_scores:
            return None
        return (clamp(v_scale.bitcast(Int32) >> 23 & 0xFF, *EXACT_IN_FP16) << 23).bitcast(Float32)

    def _pairs_of(self, factors: tuple[Any, ...]) -> list[Int32]:
        numbers = None if self.zero is None else Float32(factors[2]), self._unit(factors[1])
        return [ptx.pack(gmem.DTYPES[self.config.dtype], x, x) for x in numbers if x is not None]

    def _leave_scales(self, factors: tuple[Any, ...], address: Int32) -> None:
        unit = self._unit(factors[1])
        for side, scale in enumerate(factors[:2]):
            rest = scale if unit is None else scale * cute.arch.rcp_approx(unit)
            ptx.store(address + 4 * side * self.config.tile.keys, [rest], ptx.lane() < self.run)

    def _widen_line(self, tile: SmemTile, line: Index, offset: Index, own: list[Int32]) -> None:
        """A panel's codes are read before the last one's are stored, which could alias them."""
        words, line = [cute.arch.shuffle_sync(x, line) for x in own], remainder(line, tile.lines)
        panels = range(0, tile.width, tile.panel_width)
        places = [[tile.address_of(line, offset + x, (0, col)) for x in (0, 8)] for col in panels]
        codes = ptx.load(places[0][0], Int32, 4)
        for i, col in enumerate(panels):
            following = ptx.load(places[i + 1][0], Int32, 4) if col != panels[-1] else []
            pairs = words
            if self.config.scaling:
                pairs = self.scale_pairs(words[col // BLOCK].bitcast(Float32))
            self._store_wide(places[i], codes, pairs, True)
            codes = following


def scale_values(weights: Accumulator, scales: Int32) -> None:
    """By the floats that follow those of `scale_keys`."""
    scale_keys(weights, scales + 4 * weights.warp_tile.cols)
