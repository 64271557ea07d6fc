"""What a GEMM kernel is compiled for. Sizes and strides are not part of it."""

from dataclasses import dataclass, replace

from cute_kernels.gemm.blocks.sizes import BARRIER_BYTES, SHORT_NAMES, STORE_SLOT_BYTES, round_up

GATES = {"swiglu": "silu", "geglu": "gelu"}
COUNTER_BYTES = 128  # ahead of each warp's partial sums


@dataclass(frozen=True)
class Epilogue:
    """Which terms `activation(alpha * a @ b + beta * c + bias)` has."""

    alpha: bool = False
    c: str = ""  # its dtype
    bias: str = ""
    activation: str = ""

    @property
    def gated(self) -> bool:
        """`b` then has twice the columns: the gate's, then those that the gate multiplies."""
        return self.activation in GATES

    @property
    def name(self) -> str:
        terms = [name for name in ("alpha", "c", "bias") if getattr(self, name)]
        return "".join(f"_{name}" for name in (*terms, self.activation) if name)


@dataclass(frozen=True)
class Call:
    """All that the choice of a kernel depends on."""

    m: int
    n: int  # the output's width
    k: int
    batches: int
    dtype: str
    out_dtype: str
    a_k_major: bool  # contiguous along K, not along M
    b_k_major: bool  # contiguous along K, not along N
    batched: bool
    out_order: str  # which of the output's lines are contiguous: "rows", "cols" or "none"
    out_aligned: bool  # its address and other strides are multiples of 16 bytes
    epilogue: Epilogue = Epilogue()

    @property
    def transposed(self) -> "Call":
        """The same work as `out.T = b.T @ a.T`."""
        order = {"rows": "cols", "cols": "rows", "none": "none"}[self.out_order]
        a, b = self.b_k_major, self.a_k_major
        return replace(self, m=self.n, n=self.m, a_k_major=a, b_k_major=b, out_order=order)

    @property
    def out_layout(self) -> str:
        if self.out_order != "rows":
            return "strided"
        return "aligned" if self.out_aligned else "rows"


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
    shares: str = ""  # SM90: "a" or "b", if two CTAs in a cluster each load half of it for both
    store_slots: int = 0  # SM90: output buffers per warp; with none, stores go from registers

    @property
    def cluster(self) -> int:
        return 2 if self.shares else 1

    @property
    def stacking(self) -> tuple[int, int]:
        """A cluster's CTAs along m and along n."""
        return 2 if self.shares == "b" else 1, 2 if self.shares == "a" else 1

    @property
    def warps(self) -> int:
        """Those that multiply."""
        teams = self.grid[0] * self.grid[1] * (2 if self.ping_pong else 1)
        return teams * (4 if self.arch == 90 else 1)

    @property
    def smem_bytes(self) -> int:
        # Whichever way `b` lies, it has whole panels.
        panel = 32 if self.arch == 80 else 64 if self.n > 32 else 16
        operands = self.stages * (self.m + round_up(self.n, panel)) * self.k * 2
        if self.arch == 80:
            return operands
        return operands + self.warps * self.store_slots * STORE_SLOT_BYTES + BARRIER_BYTES

    @property
    def name(self) -> str:
        schedule = "_pingpong" * self.ping_pong + f"_shares_{self.shares}" * bool(self.shares)
        return f"{self.m}x{self.n}x{self.k}_{self.stages}stages{schedule}"


@dataclass(frozen=True)
class GemmKernel:
    """Called as `kernel(a, b, out, sm_count, extras)`; `launch` shows the extras.

    The tensors are matrices or, if `batched`, have two equal batch dimensions in front. The
    addresses of `a` and `b` and all their strides but one are multiples of 16 bytes. If `swapped`,
    the kernel computes the transpose, and the other fields describe that product.
    """

    dtype: str
    out_dtype: str
    a_k_major: bool  # contiguous along K, not along M
    b_k_major: bool  # contiguous along K, not along N
    batched: bool
    tile: GemmTile
    out_layout: str = "aligned"  # "aligned" rows, any "rows", or "strided"
    swapped: bool = False
    split: bool = False  # the last tiles are split along K
    epilogue: Epilogue = Epilogue()

    @property
    def tile_cols(self) -> int:
        """Of the output."""
        return self.tile.n // 2 if self.epilogue.gated else self.tile.n

    @property
    def b_pieces(self) -> int:
        """The loads that fill a tile of `b`."""
        return 2 * self.tile.grid[1] if self.epilogue.gated else 1

    @property
    def extras(self) -> tuple[str, ...]:
        """What the kernel's last argument holds, which is None if that is nothing."""
        terms = self.epilogue
        names = (
            ["alpha"] * terms.alpha + ["c", "beta"] * bool(terms.c) + ["bias"] * bool(terms.bias)
        )
        return *names, *["whole", "parts", "workspace"] * self.split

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
        flags = "".join(
            f"_{flag}" for flag in ("batched", "swapped", "split") if getattr(self, flag)
        )
        flags += f"_{self.out_layout}" * (self.out_layout != "aligned") + self.epilogue.name
        return f"gemm_sm{self.tile.arch}_{types}_{layout}_{self.tile.name}{flags}"
