"""What a GEMM kernel is compiled for. Sizes and strides are not part of it."""

from dataclasses import dataclass

from cute_kernels.gemm.blocks.sizes import BARRIER_BYTES, SHORT_NAMES, STORE_SLOT_BYTES


@dataclass(frozen=True)
class GemmTile:
    """One CTA's `m` x `n` part of the output, and how it is computed."""

    arch: int
    m: int
    n: int
    k: int  # the depth of a stage
    stages: int
    grid: tuple[int, int]  # the tile is split over so many warpgroups (SM90) or warps (SM80)
    ping_pong: bool = False  # SM90: two warpgroups, each with a whole tile, take turns
    cluster: int = 1  # SM90: CTAs, stacked along m, that share each tile of b
    store_slots: int = 0  # SM90: output buffers per warp

    @property
    def warps(self) -> int:
        """Those that multiply."""
        teams = self.grid[0] * self.grid[1] * (2 if self.ping_pong else 1)
        return teams * (4 if self.arch == 90 else 1)

    @property
    def smem_bytes(self) -> int:
        operands = self.stages * (self.m + self.n) * self.k * 2
        if self.arch == 80:
            return operands
        return operands + self.warps * self.store_slots * STORE_SLOT_BYTES + BARRIER_BYTES

    @property
    def name(self) -> str:
        schedule = "_pingpong" * self.ping_pong + f"_cluster{self.cluster}" * (self.cluster > 1)
        return f"{self.m}x{self.n}x{self.k}_{self.stages}stages{schedule}"


@dataclass(frozen=True)
class GemmKernel:
    """`out = a @ b`, called as `kernel(a, b, out, sm_count)`.

    The tensors are matrices or, if `batched`, have two equal batch dimensions in front. `out` is
    contiguous along N. Addresses and the other strides are multiples of 16 bytes.
    """

    dtype: str
    out_dtype: str
    a_k_major: bool  # contiguous along K, not along M
    b_k_major: bool  # contiguous along K, not along N
    batched: bool
    tile: GemmTile

    @property
    def row_major(self) -> tuple[bool, bool]:
        """Whether `a`, as M x K, and `b`, as K x N, have contiguous rows."""
        return self.a_k_major, not self.b_k_major

    @property
    def program(self) -> str:
        return f"cute_kernels.gemm.sm{self.tile.arch}:Gemm"

    @property
    def smem_bytes(self) -> int:
        return self.tile.smem_bytes

    @property
    def name(self) -> str:
        layout = ("n" if self.a_k_major else "t") + ("t" if self.b_k_major else "n")
        types = f"{SHORT_NAMES[self.dtype]}_{SHORT_NAMES[self.out_dtype]}"
        return (
            f"gemm_sm{self.tile.arch}_{types}_{layout}_{self.tile.name}" + "_batched" * self.batched
        )
