"""What the 8-bit kernels are compiled for, and the tensors that pass between them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cute_kernels.attention.kernels.chunk.config import ChunkKernel
from cute_kernels.attention.kernels.config import ForwardKernel, bias_bytes
from cute_kernels.attention.kernels.params import PLAIN, Features
from cute_kernels.gemm.blocks.sizes import BARRIER_BYTES, SHORT_NAMES, round_up

E4M3 = "float8_e4m3fn"
CODES = {"int8": "int8", "fp8": E4M3}  # of Q and K, by the precision
LARGEST = {"int8": 127.0, E4M3: 448.0}
MAX_DIM = 256
DEPTH = 32  # bytes that one instruction multiplies
FACTS = 4  # numbers about a channel, or about a query
SETTLE_WARPS = 16


class Encoded(NamedTuple):
    """All are contiguous. Keys lie in *slots* of a block each, as `SeqlenInfo` places those."""

    q: Any  # uint8 (batch, heads, seq, dim)
    k: Any
    v: Any  # uint8 (batch, kv_heads, slots, bytes); `encode` has their order
    rows: Any  # fp32 (batch, heads, seq, FACTS): a score's factor and shift, and the values' unit
    key_scales: Any  # fp32 (batch, kv_heads, slots, keys), or None


@dataclass(frozen=True)
class EncodeKernel:
    """Called as `kernel((q, k, v), scales, encoded, partials, channels, scale, aux)`.

    The first three are (batch, seq, heads, dim) with aligned rows, and not empty. Each of their
    `scales` is None, or fp32 with a dim of 1; if all are None, so is the tuple. `partials` is fp32
    (batch, kv_heads, slots, FACTS, width), and `channels` (sequences, kv_heads, 1, FACTS, width).
    """

    dtypes: tuple[str, ...]  # of q, k and v
    scaled: str  # those of "qkv" that have a scale
    per_token: str  # those of "kv" whose scale has a sequence dimension
    precision: str
    dim: int  # padded
    v_dim: int
    keys: int  # of a block
    arch: int
    fp8_cores: bool  # without them, V is encoded as fp16
    features: Features = PLAIN  # offsets, and the keys' padding
    in_steps: bool = False  # then a row's factor is its slope

    program = "cute_kernels.attention.kernels.quantized.encode:Encode"

    @property
    def width(self) -> int:
        return max(self.dim, self.v_dim)

    @property
    def settling_lanes(self) -> int:
        """That share a block's channels."""
        return 1 << (self.width // 8 - 1).bit_length()

    @property
    def block_bytes(self) -> int:
        """Of V."""
        return self.keys * self.v_dim * (1 if self.fp8_cores else 2)

    @property
    def smem_bytes(self) -> int:
        return 4 * SETTLE_WARPS * FACTS * self.width

    def name_of(self, step: str) -> str:
        types = "_".join(SHORT_NAMES[x] for x in dict.fromkeys(self.dtypes))
        return f"attention_{step}_sm{self.arch}_{types}_to_{self.precision}_d{self.width}"

    @property
    def name(self) -> str:
        return self.name_of("encode") + self.features.name


@dataclass(frozen=True)
class QuantizedKernel(ForwardKernel):
    """Its inputs are an `Encoded`, and its `dtype` is the output's."""

    precision: str = "int8"
    fp8_cores: bool = True
    has_key_scales: bool = False
    in_steps: bool = False  # see `steps`

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.kernels.quantized.sm{self.tile.arch}:Forward"

    @property
    def smem_bytes(self) -> int:
        tile, is_hopper = self.tile, self.tile.arch == 90
        dim = round_up(self.dim, 128 if is_hopper else 64)
        key = dim + self.v_dim * (1 if self.fp8_cores else 2) + 4 * self.has_key_scales
        operands = tile.q_stages * tile.queries * dim + tile.stages * tile.keys * key
        carry = 2 * tile.queries * self.v_dim * self.fp8_cores
        bias = self.bias_stages * bias_bytes(tile.queries, tile.keys, self.features)
        return operands + carry + bias + 2 * BARRIER_BYTES * is_hopper

    @property
    def name(self) -> str:
        return super().name.replace(
            "forward", self.precision + "_scaled" * self.has_key_scales + "_steps" * self.in_steps
        )


@dataclass(frozen=True)
class ByteChunkKernel(ChunkKernel):
    """For a cache of int8 or e4m3, in which Q·Kᵀ then runs."""

    per_token: str = ""  # those of "kv" whose tokens bring their own factors

    in_steps = False  # the rounding of K is not ours, and may be finer

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.kernels.quantized.chunk{self.arch}:ByteChunk"

    @property
    def precision(self) -> str:
        return "int8" if self.cache_dtype == "int8" else "fp8"

    @property
    def smem_bytes(self) -> int:
        tile, queries = self.tile, 2 * self.tile.q_stages * self.tile.queries * self.dim
        if self.arch == 80:
            return queries + tile.keys * (self.dim + 2 * self.v_dim + 8)
        stored = round_up(self.dim, 128) + round_up(self.v_dim, 128) + 8 * len(self.per_token)
        blocks = tile.stages * tile.keys * (stored + self.v_dim)
        return queries + blocks + 2 * tile.queries * self.v_dim + 3 * BARRIER_BYTES

    @property
    def name(self) -> str:
        kind = f"_per_{self.per_token}" * bool(self.per_token)
        return super().name.replace("chunk", "bytes" + kind)
