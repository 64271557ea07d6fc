"""What the packing kernels are compiled for. No size is part of it."""

from dataclasses import dataclass

MAX_TOKENS = 2**30
MAX_CHUNKS = 1024  # every chunk's warp adds up the counts of all chunks
PIECES = 4  # of a row, for each thread


@dataclass(frozen=True)
class ScanKernel:
    """Called as `kernel(valid, counts, cu_seqlens, indices)`, with at least one token.

    `counts` is int32 scratch space, whose length says into how many chunks to cut the tokens.
    """

    dtype: str

    program = "cute_kernels.attention.packing.kernels:Scan"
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

    program = "cute_kernels.attention.packing.kernels:Move"
    smem_bytes = 0

    @property
    def name(self) -> str:
        direction = "scatter" if self.scatter else "gather"
        return f"packing_{direction}_{self.piece_bytes}_{self.index_dtype}"
