"""What a GEMM kernel is compiled for. Sizes and strides are not part of it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cute_kernels.gemm.blocks.sizes import (
    BARRIER_BYTES,
    HALF_AN_SM,
    SHORT_NAMES,
    STORE_SLOT_BYTES,
    round_up,
)
from cute_kernels.gemm.quantization import BITS, UNQUANTIZED, Quantization, int4_strip_bytes
from cute_kernels.runtime.layout import MAX_SIZE

GATES = {"swiglu": "silu", "geglu": "gelu"}
SPLIT = ("whole", "parts", "lead", "workspace")  # the extras of a kernel that splits K
COUNTER_BYTES = 128  # ahead of each warp's partial sums
BAND = 8  # rows of tiles that are computed together, or twice as many flat ones; see `order`
SHALLOW = 256  # up to this K, writing the output is the work, and that goes best row by row
WIDTH_STEP, WIDTH_RANGE = 16, 64  # of the widths that one Hopper kernel serves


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
    """All that the choice of a kernel depends on. `launch.prepare` describes the tensors."""

    m: int
    n: int  # the output's width
    k: int
    batches: int
    dtypes: tuple[str, str]  # of a and b; keys of `BITS`
    out_dtype: str
    a_k_major: bool  # contiguous along K, not along M
    b_k_major: bool  # contiguous along K, not along N
    batched: bool
    out_order: str  # which of the output's lines are contiguous: "rows", "cols" or "none"
    out_aligned: bool  # its address and other strides are multiples of 16 bytes
    epilogue: Epilogue = Epilogue()
    quantization: Quantization = UNQUANTIZED
    groups: str = ""  # what offsets cut up among the `batches`: "rows" or "depth"

    def __post_init__(self) -> None:
        if max(self.m, self.n * (1 + self.epilogue.gated), self.k, self.batches) > MAX_SIZE:
            raise ValueError(
                f"the product has M = {self.m}, N = {self.n}, K = {self.k} and {self.batches} "
                "batches; on a GPU each must be at most 2^31 - 2^16, so compute it in parts"
            )

    @property
    def transposed(self) -> "Call":
        """The same work as `out.T = b.T @ a.T`."""
        return replace(
            self,
            m=self.n,
            n=self.m,
            dtypes=self.dtypes[::-1],
            a_k_major=self.b_k_major,
            b_k_major=self.a_k_major,
            out_order={"rows": "cols", "cols": "rows", "none": "none"}[self.out_order],
            quantization=self.quantization.transposed,
        )

    @property
    def out_layout(self) -> str:
        if self.out_order == "rows":
            return "aligned" if self.out_aligned else "rows"
        # TMA clips a line at multiples of 16 bytes only.
        whole_lines = self.out_aligned and self.m % 8 == 0 and self.out_dtype != "float32"
        return "columns" if whole_lines and not self.groups else "strided"


@dataclass(frozen=True)
class GemmTile:
    """One CTA's `m` x `n` part of the output, and how it is computed."""

    arch: int
    m: int
    n: int  # at most; see `GemmKernel.widths`
    k: int  # the depth of a stage
    stages: int
    grid: tuple[int, int]  # the tile is split over so many warpgroups (SM90) or warps (SM80)
    ping_pong: bool = False  # SM90: two warpgroups, each with a whole tile, take turns
    store_slots: int = 0  # SM90: output buffers per warp; with none, stores go from registers

    @property
    def warps(self) -> int:
        """Those that multiply."""
        teams = self.grid[0] * self.grid[1] * (2 if self.ping_pong else 1)
        return teams * (4 if self.arch == 90 else 1)

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}_{self.stages}stages" + "_pingpong" * self.ping_pong


class Cut(NamedTuple):
    """The part of a choice that takes no compile."""

    width: Any  # of the tiles, one of `GemmKernel.widths`
    down: Any = 1  # a cluster's CTAs along m, which share their loads of `b`
    across: Any = 1
    clusters: Any = 0  # that can run at once
    a_ahead: Any = 0  # stages that a CTA fetches to L2 while the kernel before ends
    b_ahead: Any = 0
    wide: Any = 0  # see `TileOrder`
    trim: Any = 0  # of one CTA's tile


@dataclass(frozen=True)
class GemmKernel:
    """Called as `kernel(a, b, out, cut, extras)`, on Ampere without the cut; see `launch`.

    If `swapped`, the kernel computes the transpose, and the other fields describe that product.
    """

    dtypes: tuple[str, str]
    out_dtype: str
    a_k_major: bool  # contiguous along K, not along M
    b_k_major: bool  # contiguous along K, not along N
    batched: bool
    tile: GemmTile
    out_layout: str = "aligned"  # "aligned" rows, any "rows", aligned "columns", or "strided"
    swapped: bool = False
    split: bool = False  # the last tiles are split along K
    epilogue: Epilogue = Epilogue()
    quantization: Quantization = UNQUANTIZED
    groups: str = ""
    fp8_cores: bool = True

    @property
    def method(self) -> str:
        return self.quantization.method(self.dtypes, self.fp8_cores)

    @property
    def staged(self) -> dict[str, int]:
        return self.quantization.staged(self.dtypes, (self.tile.m, self.tile.n, self.tile.k))

    @property
    def widths(self) -> range:
        """Of the tiles that it can compute. The launch picks one."""
        n, fixed = self.tile.n, self.epilogue.gated or self.method != "direct"
        span = 1 if fixed or self.tile.arch == 80 else min(n, WIDTH_RANGE)
        return range(n, n - span, -WIDTH_STEP)

    @property
    def tapers(self) -> bool:
        """Whether the last tiles can be narrower. They load as much, so small ones gain nothing."""
        is_large = len(self.widths) > 1 and self.tile.m >= 128 and self.tile.n > 128
        return is_large and not (self.batched or self.groups or self.split)

    @property
    def stores_late(self) -> bool:
        """See `late_store`. Narrower tiles can hide their stores by ping-pong."""
        plain = self.method == "direct" and not (self.groups or self.epilogue.gated)
        halves = self.out_layout == "aligned" and self.out_dtype != "float32"
        return self.tile.arch == 90 and self.tile.n == 256 and plain and halves

    @property
    def turns_back(self) -> bool:
        """Every other tile goes through K backwards, and so starts with what L2 still holds.

        Ping-pong's producers have no register to spare for it.
        """
        return self.method == "direct" and not (self.groups or self.tile.ping_pong)

    @property
    def b_pieces(self) -> int:
        """The loads that fill a tile of `b`."""
        return 2 * self.tile.grid[1] if self.epilogue.gated else 1

    @property
    def extras(self) -> tuple[str, ...]:
        """What the kernel's last argument holds, which is None if that is nothing."""
        terms = self.epilogue
        names = ["alpha"] * terms.alpha + ["c", "beta"] * bool(terms.c)
        names += ["bias"] * bool(terms.bias) + ["offs"] * bool(self.groups)
        names += self.quantization.extras(self.dtypes)
        return *names, *SPLIT * self.split

    @property
    def row_major(self) -> tuple[bool, bool]:
        """Whether `a`, as M x K, and `b`, as K x N, have contiguous rows."""
        return self.a_k_major, not self.b_k_major

    @property
    def program(self) -> str:
        return f"cute_kernels.gemm.sm{self.tile.arch}:Gemm"

    @property
    def stage_bytes(self) -> int:
        tile, (a_bits, b_bits) = self.tile, (BITS[dtype] for dtype in self.dtypes)
        panel = 8 if self.b_k_major else 32 if tile.arch == 80 else 64 if tile.n > 32 else 16
        a = tile.m * tile.k * a_bits // 8
        if a_bits == 4:
            a = tile.m // 16 * int4_strip_bytes(self.quantization.group_size)
        return a + round_up(tile.n, panel) * tile.k * b_bits // 8 + 4 * sum(self.staged.values())

    @property
    def smem_bytes(self) -> int:
        tile = self.tile
        rest = tile.warps * tile.store_slots * STORE_SLOT_BYTES + BARRIER_BYTES
        return tile.stages * self.stage_bytes + rest * (tile.arch == 90)

    @property
    def fits_twice(self) -> bool:
        """In one of Hopper's SMs, so that the next kernel can start beside it."""
        return self.tile.arch == 90 and self.smem_bytes < HALF_AN_SM

    @property
    def name(self) -> str:
        layout = ("n" if self.a_k_major else "t") + ("t" if self.b_k_major else "n")
        types = "_".join(SHORT_NAMES[x] for x in (*dict.fromkeys(self.dtypes), self.out_dtype))
        flags = [flag for flag in ("batched", "swapped", "split") if getattr(self, flag)]
        flags += [self.out_layout] * (self.out_layout != "aligned")
        flags += [self.method] * (self.method != "direct")
        flags += [f"groups_of_{self.groups}"] * bool(self.groups)
        problem = "_".join([types, layout, self.tile.name, *flags])
        return f"gemm_sm{self.tile.arch}_{problem}{self.epilogue.name}"
