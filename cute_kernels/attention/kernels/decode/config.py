"""What the decode kernels are compiled for. No length, count or page size is part of it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cute_kernels.attention.kernels.params import PLAIN, Features
from cute_kernels.gemm.blocks.sizes import HALF_AN_SM, SHORT_NAMES, round_up

SUPPORTS = frozenset({"kv_valid", "alibi_slopes", "sinks", "softcap"})  # of the options
BYTES_AHEAD = 96 * 1024  # for each SM; more would hold up a product before it
SPREAD = 8  # one key in so many of the first blocks is fetched ahead
STATE = 8  # floats after each row of a partial


class Cache(NamedTuple):
    """What comes with the keys and values. Each is None when unused, and has any strides."""

    lengths: Any = None  # int32 (batch,); without it, every sequence fills its capacity
    page_table: Any = None  # int32 (batch, pages of a sequence)
    k_scale: Any = None  # fp32, shaped like the cache with dim 1; a size of 1 broadcasts
    v_scale: Any = None
    k_zero: Any = None  # int8, likewise
    v_zero: Any = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self._fields if getattr(self, name) is not None)

    @staticmethod
    def restore(names: tuple[str, ...], given: tuple[Any, ...] | None) -> "Cache":
        """In the kernel, which takes only the fields that are used."""
        return Cache(**dict(zip(names, given or (), strict=True)))


class Sizes(NamedTuple):
    """What a plan gives the kernels, after the window."""

    splits: Any
    lanes: Any  # of `Combine` that share a partial
    room: Any  # for CTAs of `Combine` beside the decode kernel
    most: Any  # queries of a packed sequence; a longer one is left unwritten
    heads_first: Any  # as in `Numbers`


@dataclass(frozen=True)
class DecodeKernel:
    """Attends to each split of the keys, then merges them; `attention.decode` shows the call."""

    dtype: str
    cache_dtype: str
    dim: int  # padded
    v_dim: int
    warps: int  # of a worker, with 16 rows each; a row is one token's query in one head
    arch: int
    cache: tuple[str, ...] = ()  # `Cache.names`
    features: Features = PLAIN
    fp8_cores: bool = True
    workers: int = 1
    spares: int = 0  # more workers; see `spares`
    stages: int = 3

    program = "cute_kernels.attention.kernels.decode.kernel:Decode"

    @property
    def itemsize(self) -> int:
        return 2 if self.cache_dtype == self.dtype else 1

    @property
    def key_bytes(self) -> int:
        """Of a key and its value in shared memory."""
        return sum(round_up(dim * self.itemsize, 64) for dim in (self.dim, self.v_dim))

    @property
    def parks_query(self) -> bool:
        """In shared memory, because the output leaves it no registers."""
        return self.dim + self.v_dim > 320

    @property
    def keys(self) -> int:
        """In a block."""
        return 32 if self.key_bytes <= 256 * self.warps and not self.parks_query else 16

    @property
    def overlaps(self) -> bool:
        """Whether it fetches keys while the kernel before ends, and lets `Combine` in at once.

        With 8 warps both lose time: an SM then has few registers left for another kernel.
        """
        return self.arch == 90 and self.workers * self.warps <= 4

    @property
    def threads_per_sm(self) -> int:
        """That there must be registers for. Beside a spare, `Combine` needs some to come in."""
        is_light = self.dim + self.v_dim <= 256 and not self.features.names  # others would spill
        if self.overlaps and self.spares and is_light:
            return 384
        return 32 * self.warps * (self.workers + self.spares)

    @property
    def ahead(self) -> int:
        """The keys that a worker fetches to L2 while the kernel before ends."""
        return BYTES_AHEAD // (self.workers * self.key_bytes)

    @property
    def smem_bytes(self) -> int:
        query = self.parks_query * 32 * self.warps * self.dim
        worker = self.stages * self.keys * self.key_bytes + query
        # A kernel that starts early takes whichever SMs have room, however unevenly.
        return max((self.workers + self.spares) * worker, HALF_AN_SM * (self.arch == 90))

    def fitted(self, smem_limit: int) -> "DecodeKernel":
        """One warp for each scheduler keeps up with memory, unless it has more to compute."""
        warps = 4 if self.itemsize == 2 and self.warps == 1 else 8
        stages = 2 if self.itemsize == 1 and self.warps == 1 else 3
        counts = range(warps // self.warps, 0, -1)
        options = (replace(self, workers=workers, stages=stages) for workers in counts)
        return next(config for config in options if config.smem_bytes <= smem_limit)

    @property
    def name(self) -> str:
        types = "_".join(SHORT_NAMES[x] for x in dict.fromkeys((self.dtype, self.cache_dtype)))
        problem = f"d{self.dim}_v{self.v_dim}" + "_paged" * ("page_table" in self.cache)
        tile = f"{16 * self.warps}x{self.keys}" + "_spares" * bool(self.spares)
        return f"attention_decode_sm{self.arch}_{types}_{problem}{self.features.name}_{tile}"

    @property
    def combine_name(self) -> str:
        return f"attention_gather_sm{self.arch}_{SHORT_NAMES[self.dtype]}"
