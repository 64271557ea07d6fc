"""What attention's kernels are compiled for. No length, count or scale is part of it.

In order: the forward, block-sparse masks, merging, packing, and the cache's append.
The other kernels have a `config` in their own folders.
"""

from dataclasses import dataclass

from cute_kernels.attention.kernels.params import PLAIN, Features
from cute_kernels.gemm.blocks.quantize.config import PIECE, REDUCE_BYTES, thread_group_size
from cute_kernels.gemm.blocks.sizes import BARRIER_BYTES, SHORT_NAMES, STORE_SLOT_BYTES, round_up

MAX_DIM, MAX_LATENT_DIM = 512, 576  # the second for the keys of a cache
# A token of a cache of records: e4m3 codes, a float for each 128 of them, then 16-bit elements.
RECORD_CODES, RECORD_TAIL, RECORD_BYTES = 512, 528, 656
WIDE = 256  # beyond this head dim, one warp has no registers for 16 rows of the output
BIAS_COLUMNS = 128  # of any tile, at most

GROUP = 128  # columns of a packed mask in four words; see `block_sparse`
CELL = 64  # rows and columns that one byte sums up
SOME_VISIBLE, SOME_HIDDEN = 1, 2
PARTIAL, FULL = 1, 2  # the states of the blocks that FlexAttention lists

MAX_TOKENS = 2**30  # of a batch that is packed
MAX_CHUNKS = 1024  # every chunk's warp adds up the counts of all chunks
ROW_PIECES = 4  # of a row, for each thread

MAX_ROWS = 2**30  # of new keys, counting each head's: indices have 32 bits


def padded_dim(dim: int) -> int:
    """The head dim that the tensor cores see. Loads fill the difference with zeros."""
    return round_up(dim, 16)


def bias_bytes(queries: int, keys: int, features: Features) -> int:
    """Of one block's bias in shared memory, with its barriers."""
    return queries * round_up(keys * features.bias_itemsize, 128) + 64


@dataclass(frozen=True)
class ForwardTile:
    """One CTA's `queries`, and the `keys` that it takes in one step."""

    arch: int
    queries: int
    keys: int
    warps: int  # those that multiply; they split the queries
    stages: int  # of K, and of V
    q_stages: int = 1  # SM90: with 2, the next tile's Q arrives during this tile
    store_slots: int = 0  # SM90: output buffers per warp

    def smem_bytes(self, dim: int, v_dim: int) -> int:
        panel = 64 if self.arch == 90 else 32
        dim, v_dim = round_up(dim, panel), round_up(v_dim, panel)
        operands = 2 * (
            self.q_stages * self.queries * dim + self.stages * self.keys * (dim + v_dim)
        )
        if self.arch == 80:
            return operands
        return operands + self.warps * self.store_slots * STORE_SLOT_BYTES + BARRIER_BYTES


@dataclass(frozen=True)
class ForwardKernel:
    """Called as `kernel((q, k, v), out, lse, numbers, features.picker(options))`.

    The first four are (batch, seq, heads, dim) and contiguous along `dim`; addresses and the other
    strides are multiples of 16 bytes. `lse` is (batch, heads, seq), or empty if it is not wanted.
    """

    dtype: str
    dim: int  # padded
    v_dim: int
    tile: ForwardTile
    features: Features = PLAIN
    bias_stages: int = 0  # with none, a bias is read from global memory

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.kernels.forward.sm{self.tile.arch}:Forward"

    @property
    def smem_bytes(self) -> int:
        bias = bias_bytes(self.tile.queries, self.tile.keys, self.features)
        return self.tile.smem_bytes(self.dim, self.v_dim) + self.bias_stages * bias

    @property
    def name(self) -> str:
        tile = self.tile
        problem = f"{SHORT_NAMES[self.dtype]}_d{self.dim}_v{self.v_dim}{self.features.name}"
        return f"attention_forward_sm{tile.arch}_{problem}_{tile.queries}x{tile.keys}"


@dataclass(frozen=True)
class ListKernel:
    """Called as `kernel(lists, q_len, k_len, window, features.picker(options))`.

    If the keys are `cached`, `k_len` is `(capacity, lengths, added)`, as `Sequences` has them.
    """

    tile: tuple[int, int]  # rows, columns
    transposed: bool
    forward: bool
    arch: int
    features: Features
    cached: bool = False

    smem_bytes = 0

    @property
    def program(self) -> str:
        if self.cached:
            return "cute_kernels.attention.kernels.ragged_lists:ListCachedBlocks"
        if "cu_seqlens_q" in self.features:
            return "cute_kernels.attention.kernels.ragged_lists:ListPackedBlocks"
        if "bias" in self.features:
            return "cute_kernels.attention.kernels.bias.lists:ListBiasedBlocks"
        return "cute_kernels.attention.kernels.block_sparse:ListBlocks"

    @property
    def name(self) -> str:
        problem = "_cached" * self.cached + self.features.name
        return f"attention_list_sm{self.arch}{problem}_{self.tile[0]}x{self.tile[1]}"


@dataclass(frozen=True)
class PackKernel:
    """Called as `kernel(mask, bits, cells, vectors)`, with no size 0.

    `vectors` is 1 if the rows of the 4-D `mask` are contiguous, aligned bytes, and 0 otherwise.
    """

    dtype: str
    arch: int

    program = "cute_kernels.attention.kernels.block_sparse:Pack"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"mask_pack_sm{self.arch}_{self.dtype}"


@dataclass(frozen=True)
class EvaluateKernel:
    """Called as `kernel(bits, cells, cols, captures)`, with no size 0."""

    mask_mod: str  # its program
    arch: int

    program = "cute_kernels.attention.kernels.flex_mask:Evaluate"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"mask_evaluate_sm{self.arch}"


@dataclass(frozen=True)
class MarkKernel:
    """Called as `kernel(states, (counts, indices), (full_counts, full_indices))`.

    `states` is not empty, and the lists are int32.
    """

    program = "cute_kernels.attention.kernels.flex_mask:Mark"
    smem_bytes = 0
    name = "mask_mark_blocks"


@dataclass(frozen=True)
class TransposeKernel:
    """Called as `kernel(bits, cells, transposed)`, with no size 0."""

    arch: int

    program = "cute_kernels.attention.kernels.block_sparse:Transpose"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"mask_transpose_sm{self.arch}"


@dataclass(frozen=True)
class MergeKernel:
    """Called as `kernel(outs, lses, out, lse)`, or `kernel(outs, lses, dout, dlse, douts, dlses)`.

    The plural arguments are tuples of `stacks` tensors of (parts, batch, seq, heads, dim) or of
    (parts, batch, heads, seq). There is at least one row; `parts` and `dim` may be 0.
    """

    dtype: str
    stacks: int
    vectors: bool  # every row is made of aligned, contiguous 16 bytes; otherwise strides are free
    backward: bool

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.kernels.merge:{'Backward' if self.backward else 'Forward'}"

    @property
    def smem_bytes(self) -> int:
        return 0

    @property
    def name(self) -> str:
        direction = "backward" if self.backward else "forward"
        access = "vectors" if self.vectors else "scalars"
        return f"merge_{direction}_{self.dtype}_x{self.stacks}_{access}"


@dataclass(frozen=True)
class ScanKernel:
    """Called as `kernel(valid, counts, cu_seqlens, indices)`, with at least one token.

    `counts` is int32 scratch space, whose length says into how many chunks to cut the tokens.
    """

    dtype: str

    program = "cute_kernels.attention.kernels.packing:Scan"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"packing_scan_{self.dtype}"


@dataclass(frozen=True)
class MoveKernel:
    """Called as `kernel(padded, packed, indices, shift)`, with no size 0.

    `padded` is (batch, seq, bytes) and `packed` (rows, bytes), with contiguous rows made of aligned
    pieces. `1 << shift` threads share a row. A gather writes all of `packed`; a scatter writes only
    the rows of `padded` that have an index.
    """

    scatter: bool
    piece_bytes: int
    index_dtype: str

    program = "cute_kernels.attention.kernels.packing:Move"
    smem_bytes = 0

    @property
    def name(self) -> str:
        direction = "scatter" if self.scatter else "gather"
        return f"packing_{direction}_{self.piece_bytes}_{self.index_dtype}"


def threads_for(dim: int) -> int:
    """The threads that share a row."""
    return thread_group_size(max(-(-dim // PIECE), 1))


@dataclass(frozen=True)
class AppendKernel:
    """Called as `kernel(k, v, (k_cache, v_cache), cache, group_threads, aux)`.

    There is a new row or more. `cache` is the fields of a `Cache` that are not None, and has
    `lengths`. The two caches have room for a token, and are viewed as uint8 if they have 8 bits.
    """

    dtype: str
    cache_dtype: str
    arch: int
    cache: tuple[str, ...]  # `Cache.names`
    written: tuple[str, ...]  # the scales and zero points that are computed; the others are read
    vectors: bool  # every piece of all four tensors is whole, contiguous and aligned
    fp8_instructions: bool
    features: Features = PLAIN  # offsets and rotary tables
    sides: str = "kv"  # or "k", where the values are the keys' leading columns

    program = "cute_kernels.attention.kernels.append:Append"

    @property
    def quantizes(self) -> bool:
        return self.cache_dtype != self.dtype

    @property
    def smem_bytes(self) -> int:
        return len(self.written) * REDUCE_BYTES

    @property
    def name(self) -> str:
        types = "_".join(SHORT_NAMES[x] for x in dict.fromkeys((self.dtype, self.cache_dtype)))
        paged = "paged_" * ("page_table" in self.cache)
        access = "vectors" if self.vectors else "scalars"
        return f"kvcache_append_sm{self.arch}_{types}_{paged}{access}{self.features.name}"


@dataclass(frozen=True)
class BlockAppendKernel(AppendKernel):
    """For a latent cache with a scale for each 128 channels."""

    records: bool = False  # which hold their scales, so `cache` names none

    program = "cute_kernels.attention.kernels.append:BlockAppend"

    @property
    def name(self) -> str:
        return super().name + ("_records" if self.records else "_blocks")


@dataclass(frozen=True)
class RotateKernel:
    """Called as `kernel(q, rotated, lengths, capacity, added, group_threads, aux)`.

    Both are as `ForwardKernel` takes its `q`, and `added` is as `Sequences` has it.
    """

    dtype: str
    arch: int
    features: Features  # offsets and rotary tables

    program = "cute_kernels.attention.kernels.rotary:RotateQueries"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"kvcache_rotate_sm{self.arch}_{SHORT_NAMES[self.dtype]}{self.features.name}"


@dataclass(frozen=True)
class TurnKernel:
    """Called as `kernel(q, k, q_out, k_out, (cos, sin))`; `attention.turn` has the shapes."""

    dtype: str
    piece: int  # 8 if the halves of all rows are aligned, and else 1
    backward: bool

    program = "cute_kernels.attention.kernels.turn:Turn"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"turn_{'backward' if self.backward else 'forward'}_{self.dtype}_{self.piece}"
