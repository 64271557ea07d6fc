"""What the chunk kernels are compiled for. No length, count or page size is part of it."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cute_kernels.attention.kernels.config import ForwardTile
from cute_kernels.attention.kernels.params import PLAIN, Features
from cute_kernels.gemm.blocks.sizes import BARRIER_BYTES, SHORT_NAMES

SMALLEST_PIECE = 8  # tokens that TMA loads at once: the swizzle's period
ROUNDS = 3  # in which the CTAs get through the splits of equal tiles, at most
SLOTS = {90: 4, 80: 3}  # for partials, for each CTA; an Ampere SM may hold two
MIN_BLOCKS = 2  # of a split
SPLIT_COST = 1.5  # in blocks: to write a partial and to merge it
SEGMENT = 16  # blocks, or a wide tile's grains; see `carry`
HEADER, RECORD = 8, 8  # words; see `plan`


@dataclass(frozen=True)
class ChunkTile(ForwardTile):
    """Its `queries` are rows: one token's query in one head."""

    shares_heads: bool = True  # tells it from a forward tile in a tuning file

    grain: ClassVar[int] = 1  # blocks that the plan counts as one

    def smem_bytes(self, dim: int, v_dim: int) -> int:
        """With room for the scales of keys, and for more barriers."""
        extra = 4 * self.stages * self.keys + BARRIER_BYTES * (self.arch == 90)
        return super().smem_bytes(dim, v_dim) + extra


@dataclass(frozen=True)
class WideTile(ChunkTile):
    """For head dims beyond `WIDE`. Half of the warps hold each half of the output's columns."""

    latent: bool = False  # the values are the keys' leading columns, and are not loaded again
    held: int = 0  # SM90: the columns of Q that stay in registers

    grain: ClassVar[int] = 4

    def smem_bytes(self, dim: int, v_dim: int) -> int:
        handover = 128 * (self.keys + 16) * (self.arch == 90)
        scales = 4 * self.stages * self.keys * self.latent  # of the values
        return super().smem_bytes(dim, 0 if self.latent else v_dim) + handover + scales


class Sizes(NamedTuple):
    """What a plan gives the kernels, after the window."""

    ctas: Any  # that run at once
    splits: Any  # of a sequence's tiles together; where the device plans, the most for a tile
    records: Any  # room in the workspace
    slots: Any  # for partials, in each KV head
    partials: Any  # the word at which they start
    skipped: Any  # packed sequences of up to so many queries are another kernel's
    piece: Any  # tokens that TMA loads at once; it divides a block and a page
    heads_first: Any  # as in `Numbers`


@dataclass(frozen=True)
class ChunkKernel:
    """Plans, attends, then merges the splits; `attention.chunk` shows the call."""

    dtype: str
    cache_dtype: str
    dim: int  # padded
    v_dim: int
    tile: ChunkTile
    by_tma: bool  # or `cp.async` gathers the keys and values token by token
    cache: tuple[str, ...] = ()  # `Cache.names`
    features: Features = PLAIN
    fp8_cores: bool = True
    scaling: str = ""  # a latent cache may have a scale for "blocks" of 128 channels, or "records"
    segment: int = 0  # in blocks, if the call is batch-invariant

    @property
    def program(self) -> str:
        if isinstance(self.tile, WideTile):
            return f"cute_kernels.attention.kernels.chunk.wide{self.arch}:Wide"
        return f"cute_kernels.attention.kernels.chunk.sm{self.arch}:Chunk"

    @property
    def is_latent(self) -> bool:
        return isinstance(self.tile, WideTile) and self.tile.latent

    @property
    def arch(self) -> int:
        return self.tile.arch

    @property
    def is_planned(self) -> bool:
        """Whether only the device knows how many blocks each tile has."""
        is_ragged = "lengths" in self.cache or "cu_seqlens_q" in self.features
        return is_ragged and "indices" not in self.features

    @property
    def widens(self) -> bool:
        return self.cache_dtype != self.dtype

    @property
    def defers_scales(self) -> bool:
        """Whether a latent block stays exact, and its scales wait for the scores and weights."""
        has_scales = "k_scale" in self.cache or "v_scale" in self.cache
        return self.is_latent and has_scales and not self.scaling

    @property
    def smem_bytes(self) -> int:
        return self.tile.smem_bytes(self.dim, self.v_dim)

    def name_of(self, step: str) -> str:
        return f"attention_{step}_sm{self.arch}_{SHORT_NAMES[self.dtype]}"

    @property
    def name(self) -> str:
        stored = f"_{SHORT_NAMES[self.cache_dtype]}" * self.widens
        source = "_paged" * ("page_table" in self.cache) + "_latent" * self.is_latent
        source += "_invariant" * bool(self.segment)
        source += "_tma" * self.by_tma + f"_{self.scaling}" * bool(self.scaling)
        problem = f"{stored}_d{self.dim}_v{self.v_dim}{source}{self.features.name}"
        return f"{self.name_of('chunk')}{problem}_{self.tile.queries}x{self.tile.keys}"
