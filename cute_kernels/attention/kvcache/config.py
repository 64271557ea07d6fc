"""What the append kernel is compiled for. No length, count or page size is part of it."""

from dataclasses import dataclass

from cute_kernels.gemm.blocks.sizes import SHORT_NAMES
from cute_kernels.gemm.quantize.config import PIECE, REDUCE_BYTES, team_size

MAX_ROWS = 2**30  # of new keys, counting each head's: indices have 32 bits


def team_for(dim: int) -> int:
    """The threads that share a row. They are at most a warp."""
    return team_size(max(-(-dim // PIECE), 1))


@dataclass(frozen=True)
class AppendKernel:
    """Called as `kernel(k, v, (k_cache, v_cache), cache, team)`, with at least one new row.

    `cache` is the fields of a `Cache` that are not None, and has `lengths`. The two caches have
    room for a token, and are viewed as uint8 if they have 8 bits.
    """

    dtype: str
    cache_dtype: str
    arch: int
    cache: tuple[str, ...]  # `Cache.names`
    written: tuple[str, ...]  # the scales and zero points that are computed; the others are read
    vectors: bool  # every piece of all four tensors is whole, contiguous and aligned
    fp8_instructions: bool

    program = "cute_kernels.attention.kvcache.kernels:Append"

    @property
    def quantizes(self) -> bool:
        return self.cache_dtype != self.dtype

    @property
    def smem_bytes(self) -> int:
        return len(self.written) * REDUCE_BYTES

    @property
    def name(self) -> str:
        types = "_".join(SHORT_NAMES[x] for x in dict.fromkeys((self.dtype, self.cache_dtype)))
        access = "paged_" * ("page_table" in self.cache) + (
            "vectors" if self.vectors else "scalars"
        )
        return f"kvcache_append_sm{self.arch}_{types}_{access}"
