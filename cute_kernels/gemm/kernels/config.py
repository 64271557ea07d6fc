"""What the kernels in this folder are compiled for. Sizes and strides are not part of it.

`GemmKernel` is made of a `GemmTile`, an `Epilogue` and a `Quantization`. After it come the small
kernels that run beside a GEMM: activations, row sums, dequantizing and restaging.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cute_kernels.device.program import Scattered
from cute_kernels.gemm.blocks.quantize.config import REDUCE_BYTES, WARP
from cute_kernels.gemm.blocks.sizes import (
    BARRIER_BYTES,
    BLOCK,
    HALF_AN_SM,
    SHORT_NAMES,
    STORE_SLOT_BYTES,
    round_up,
)
from cute_kernels.gemm.kernels.head.config import Logits

FP8 = ("float8_e4m3fn", "float8_e5m2")
BITS = {"float16": 16, "bfloat16": 16, "int8": 8, "int4": 4} | dict.fromkeys(FP8, 8)
# An fp32 operand is rounded as it is loaded, split in registers, or has been split ahead.
TF32, FP32, PARTS = "tfloat32", "float32", "bfloat16x3"
BITS |= {TF32: 32, FP32: 32, PARTS: 48}
STORED = {TF32: "float32", PARTS: "bfloat16"}  # the dtypes of their tensors
PART_DEPTH = 32  # after so many elements of one part come those of the next
COARSE = 64  # columns for each of the scales in a stage, unless every column has its own
FACTORS = ("scale_a", "scale_b", "zero_a", "zero_b")  # the scale tensors

GATES = {"swiglu": "silu", "geglu": "gelu"}
SPLIT = ("whole", "parts", "lead", "workspace")  # the aux of a kernel that splits K
COUNTER_BYTES = 128  # ahead of each warp's partial sums
MANY_GROUPS = 128  # through more, each tile's search would cost more than a table's launch
BAND = 8  # rows of tiles that are computed together, or twice as many flat ones
SHALLOW = 256  # up to this K, writing the output is the work, and that goes best row by row
WIDTH_STEP, WIDTH_RANGE = 16, 64  # of the widths that one Hopper kernel serves

SUM_BYTES = 64  # that a thread of `RowSumsKernel` has in flight
RUN = 8 * WARP  # the columns that a warp of `DequantizeKernel` takes


@dataclass(frozen=True)
class Granularity:
    """How many values a scale or zero point has: "one", one for "each" element, or for "blocks"."""

    across: str  # M for a's, N for b's
    along: str  # K


@dataclass(frozen=True)
class Quantization:
    """An operand stands for `scale * (values - zero)`."""

    scale_a: Granularity | None = None
    scale_b: Granularity | None = None
    zero_a: Granularity | None = None
    zero_b: Granularity | None = None
    fast_accum: bool = False
    group_size: int = 0  # of an int4 operand, which holds its own scales; at most BLOCK

    @property
    def transposed(self) -> "Quantization":
        a, b = (self.scale_a, self.zero_a), (self.scale_b, self.zero_b)
        return replace(self, scale_a=b[0], zero_a=b[1], scale_b=a[0], zero_b=a[1])

    @property
    def given(self) -> dict[str, Granularity]:
        return {name: granularity for name in FACTORS if (granularity := getattr(self, name))}

    def is_fused(self, dtypes: tuple[str, str]) -> bool:
        """Whether a kernel applies these. If not, the operands must be dequantized first."""
        granularities = self.given.values()
        if BITS[dtypes[0]] != BITS[dtypes[1]]:
            return all(x.along != "each" or x.across == "one" for x in granularities)
        allowed = ("one",) if self.zero_a or self.zero_b else ("one", "blocks")
        return all(granularity.along in allowed for granularity in granularities)

    def method(self, dtypes: tuple[str, str], fp8_cores: bool) -> str:
        """How a stage reaches the sums; see `mainloop`."""
        if BITS[dtypes[0]] != BITS[dtypes[1]]:
            return "decoded"
        drifts = dtypes[0] in FP8 and fp8_cores and not self.fast_accum
        return "promoted" if drifts or self.staged(dtypes, (1, 1, 1)) else "direct"

    def staged(self, dtypes: tuple[str, str], tile: tuple[int, int, int]) -> dict[str, int]:
        """Those that the K loop needs, with their count in a stage. The epilogue has the rest."""
        (m, n, k), mixed = tile, BITS[dtypes[0]] != BITS[dtypes[1]]

        def count(name: str, granularity: Granularity) -> int:
            if granularity.along == "each":
                return k
            return m if name.endswith("a") else n if granularity.across == "each" else 256 // COARSE

        return {
            name: count(name, granularity)
            for name, granularity in self.given.items()
            if granularity.along != "one" or (mixed and name.startswith("zero"))
        }

    def aux(self, dtypes: tuple[str, str]) -> list[str]:
        """The tensors that come with the operands. A zero point needs the other operand's sums."""
        sums = [("sums_a", self.zero_b), ("sums_b", self.zero_a)]
        return [*self.given, *(name for name, zero in sums if zero and dtypes[0] == dtypes[1])]


UNQUANTIZED = Quantization()


def int4_strip_bytes(group_size: int) -> int:
    """Of 16 rows by BLOCK of K: the codes, then a word for each row and group."""
    return 16 * (BLOCK // 2 + 4 * (BLOCK // group_size))


@dataclass(frozen=True)
class Epilogue:
    """Which terms `activation(alpha * a @ b + beta * c + bias)` has."""

    alpha: bool = False
    c: str = ""  # its dtype
    bias: str = ""
    activation: str = ""
    function: str = ""  # the program of a user's, which comes last
    logits: Logits | None = None  # an output layer's last step
    adds: bool = False  # SM90: the store adds to the output, whose rows are whole vectors
    keeps: bool = False  # a gate's inputs are written too, to two matrices laid out like the output
    leaves_rest: bool = False  # the rows after the last group get no zeros

    @property
    def gated(self) -> bool:
        """`b` then has twice the columns: the gate's, then those that the gate multiplies."""
        return self.activation in GATES

    @property
    def is_upright(self) -> bool:
        """Whether it rules out swapped operands, and tiles of other widths."""
        return self.gated or self.adds or self.logits is not None

    @property
    def name(self) -> str:
        terms = [name for name in ("alpha", "c", "bias", "adds", "keeps") if getattr(self, name)]
        terms += [self.logits.name] if self.logits else []
        return "".join(
            f"_{name}" for name in (*terms, self.activation, self.function and "function") if name
        )


NO_EPILOGUE = Epilogue()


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
    store_slots: float = 0  # SM90: output buffers per warp; with none, stores go from registers

    @property
    def warps(self) -> int:
        """Those that multiply."""
        units = self.grid[0] * self.grid[1] * (2 if self.ping_pong else 1)
        return units * (4 if self.arch == 90 else 1)

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}_{self.stages}stages" + "_pingpong" * self.ping_pong


class LaunchShape(NamedTuple):
    """The part of a candidate that takes no compile."""

    width: Any  # of the tiles, one of `GemmKernel.widths`
    down: Any = 1  # a cluster's CTAs along m, which share their loads of `b`
    across: Any = 1
    clusters: Any = 0  # that can run at once
    a_ahead: Any = 0  # stages that a CTA fetches to L2 while the kernel before ends
    b_ahead: Any = 0
    wide: Any = 0  # see `TileScheduler`
    trim: Any = 0  # of one CTA's tile
    log_rounds: Any = 0  # see `Units`


@dataclass(frozen=True)
class GemmKernel:
    """Called as `kernel(launch_shape, counter, a, b, out, aux)`; see `gemm.launch`.

    Ampere's takes neither of the first two. If `swapped`, the kernel computes the transpose, and
    the other fields describe that product.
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
    epilogue: Epilogue = NO_EPILOGUE
    quantization: Quantization = UNQUANTIZED
    groups: str = ""
    fp8_cores: bool = True
    gathers: bool = False
    indexed: bool = False  # its groups of rows are so many that a table says where their tiles end
    in_order: bool = False  # each row has the bits that it has in any other tile or place
    claims: bool = False  # it has a `WorkQueue`, whose code alone slows a tiny product by a tenth

    @property
    def method(self) -> str:
        if self.dtypes[1] == PARTS:
            return "split"
        if self.dtypes[0] == TF32 and not self.a_k_major:
            return "turned"
        return self.quantization.method(self.dtypes, self.fp8_cores)

    @property
    def is_from_registers(self) -> bool:
        """Whether the consumers read `a` with ordinary loads."""
        return self.method not in ("direct", "promoted")

    @property
    def depths(self) -> tuple[int, int]:
        """Of a stage of `a` and of `b`, in their tensors' elements."""
        return self.tile.k, self.tile.k * (3 if self.dtypes[1] == PARTS else 1)

    @property
    def staged(self) -> dict[str, int]:
        return self.quantization.staged(self.dtypes, (self.tile.m, self.tile.n, self.tile.k))

    @property
    def widths(self) -> range:
        """Of the tiles that it can compute. The launch picks one."""
        n, fixed = self.tile.n, self.epilogue.is_upright or self.method != "direct"
        span = 1 if fixed or self.tile.arch == 80 else min(n, WIDTH_RANGE)
        return range(n, n - span, -WIDTH_STEP)

    @property
    def tapers(self) -> bool:
        """Whether the last tiles can be narrower. They load as much, so small ones gain nothing."""
        is_large = len(self.widths) > 1 and self.tile.m >= 128 and self.tile.n > 128
        return is_large and not (self.batched or self.groups or self.split)

    @property
    def stores_late(self) -> bool:
        """See `store_sm90`. Narrower tiles can hide their stores by ping-pong."""
        plain = self.method == "direct" and self.groups != "rows" and not self.epilogue.gated
        halves = self.out_layout == "aligned" and self.out_dtype != "float32"
        return self.tile.arch == 90 and self.tile.n == 256 and plain and halves

    @property
    def turns_back(self) -> bool:
        """Every other tile goes through K backwards, and so starts with what L2 still holds.

        Ping-pong's producers have no register to spare for it.
        """
        return self.method == "direct" and not (self.groups or self.tile.ping_pong or self.in_order)

    @property
    def rounds_first(self) -> bool:
        """Before the activation, as a call does that saves the product for its backward."""
        terms = self.epilogue
        is_saved = terms.activation not in ("", "relu") and not terms.function
        return self.in_order and is_saved and self.out_dtype != "float32"

    @property
    def b_pieces(self) -> int:
        """The loads that fill a tile of `b`."""
        return 2 * self.tile.grid[1] if self.epilogue.gated else 1

    @property
    def aux(self) -> tuple[str, ...]:
        """What the kernel's last argument holds, which is None if that is nothing."""
        terms = self.epilogue
        names = ["alpha"] * terms.alpha + ["c", "beta"] * bool(terms.c)
        names += ["bias"] * bool(terms.bias) + ["offs"] * bool(self.groups)
        names += ["height", "captures"] * bool(terms.function) + ["logits"] * bool(terms.logits)
        names += ["gate", "up"] * terms.keeps + ["rows"] * self.gathers
        names += self.quantization.aux(self.dtypes)
        return *names, *SPLIT * self.split, *["table"] * self.indexed

    @property
    def row_major(self) -> tuple[bool, bool]:
        """Whether `a`, as M x K, and `b`, as K x N, have contiguous rows."""
        return self.a_k_major, not self.b_k_major

    @property
    def program(self) -> str:
        return f"cute_kernels.gemm.kernels.sm{self.tile.arch}:Gemm"

    @property
    def stage_bytes(self) -> int:
        tile, (a_bits, b_bits) = self.tile, (BITS[dtype] for dtype in self.dtypes)
        panel = 8 if self.b_k_major else 32 if tile.arch == 80 else 64 if tile.n > 32 else 16
        a = (tile.m if self.a_k_major else round_up(tile.m, 32)) * tile.k * a_bits // 8
        if a_bits == 4:
            a = tile.m // 16 * int4_strip_bytes(self.quantization.group_size)
        return a + round_up(tile.n, panel) * tile.k * b_bits // 8 + 4 * sum(self.staged.values())

    @property
    def smem_bytes(self) -> int:
        tile = self.tile
        rest = int(tile.warps * tile.store_slots * STORE_SLOT_BYTES) + BARRIER_BYTES
        return tile.stages * self.stage_bytes + rest * (tile.arch == 90)

    @property
    def fits_twice(self) -> bool:
        """In one of Hopper's SMs, so that the next kernel can start beside it."""
        return self.tile.arch == 90 and self.smem_bytes < HALF_AN_SM

    @property
    def name(self) -> str:
        layout = ("n" if self.a_k_major else "t") + ("t" if self.b_k_major else "n")
        types = "_".join(SHORT_NAMES[x] for x in (*dict.fromkeys(self.dtypes), self.out_dtype))
        flags = [
            flag
            for flag in ("batched", "swapped", "split", "gathers", "indexed", "in_order")
            if getattr(self, flag)
        ]
        flags += [self.out_layout] * (self.out_layout != "aligned")
        flags += [self.method] * (self.method not in ("direct", "split"))
        flags += [f"groups_of_{self.groups}"] * bool(self.groups)
        problem = "_".join([types, layout, self.tile.name, *flags])
        return f"gemm_sm{self.tile.arch}_{problem}{self.epilogue.name}"


@dataclass(frozen=True)
class ActivationKernel:
    """Called as `kernel(x, y)`, or `kernel(x, dy, dx)`, on contiguous matrices that are not empty.

    With a gated activation `x` and `dx` are twice as wide as `y` and `dy`.
    """

    dtype: str
    activation: str
    vectors: bool  # every row of `y` is made of aligned 16 bytes
    backward: bool

    @property
    def program(self) -> str:
        return f"cute_kernels.gemm.kernels.activation:{'Backward' if self.backward else 'Forward'}"

    @property
    def smem_bytes(self) -> int:
        return 0

    @property
    def name(self) -> str:
        direction = "backward" if self.backward else "forward"
        access = "vectors" if self.vectors else "scalars"
        return f"{self.activation}_{direction}_{self.dtype}_{access}"


class ApartKernel(ActivationKernel):
    """Called as `kernel(gate, (up,), (y,))`, or `kernel(gate, (up, dy), (dgate, dup))`.

    Its `activation` is the gate's function.
    """

    program = "cute_kernels.gemm.kernels.activation:Apart"

    @property
    def name(self) -> str:
        return f"gate_{super().name}"


@dataclass(frozen=True)
class FunctionKernel:
    """Called as `kernel(dy, values, results, height, captures, sums)`, on matrices with elements.

    `values` is what the function is given, in fp32, and `height` the rows of one product. Without
    `dy` the one result is the function's. With it, they are the gradients of the values and of the
    `direct` tensors, which the function reads once, at each element's own row and column.
    """

    function: str  # its program
    dtypes: tuple[str, ...]  # of the results, which are contiguous
    vectors: bool  # whether their rows are aligned
    dy_dtype: str = ""  # or it is None
    reads_values: bool = True  # or they are None
    direct: tuple[int, ...] = ()
    scattered: Scattered | None = None  # or `sums` is None

    program = "cute_kernels.gemm.kernels.function:Alone"
    smem_bytes = 0

    @property
    def name(self) -> str:
        direction = "backward" if self.dy_dtype else "forward"
        return (
            f"function_{direction}_{self.dtypes[0]}{self.scattered.name if self.scattered else ''}"
        )


@dataclass(frozen=True)
class RowSumsKernel:
    """Called as `kernel(x, sums, group_threads)` on tensors of rank 4, with aligned rows in `x`."""

    program = "cute_kernels.gemm.kernels.dequantize:RowSums"
    smem_bytes = REDUCE_BYTES
    name = "row_sums"


@dataclass(frozen=True)
class DequantizeKernel:
    """Called as `kernel(values, scale, zero, out)` on tensors of rank 4. `values` is bytes."""

    values_dtype: str
    dtype: str
    scale: bool  # or it is None
    zero: bool

    program = "cute_kernels.gemm.kernels.dequantize:Dequantize"
    smem_bytes = 0

    @property
    def name(self) -> str:
        given = "_scale" * self.scale + "_zero" * self.zero
        return f"dequantize_{self.values_dtype}_{self.dtype}{given}"


@dataclass(frozen=True)
class UnpackKernel:
    """Called as `kernel(words, out)`, where `out` is contiguous and has the words' padding."""

    dtype: str
    group_size: int  # at most `BLOCK`

    program = "cute_kernels.gemm.kernels.unpack:Unpack"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"unpack_u4_{SHORT_NAMES[self.dtype]}_g{self.group_size}"


@dataclass(frozen=True)
class RestageKernel:
    """Called as `kernel(x, out)` on tensors of (batch, batch, lines, K), which are not empty.

    `x` has aligned rows if it is `k_major`, and else aligned columns. The rows of `out` are aligned
    and padded. If it `splits`, they hold `PARTS`, with zeros up to a multiple of `PART_DEPTH`.
    """

    dtype: str  # "uint8" or "float32"
    k_major: bool = False
    splits: bool = False
    arch: int = 80

    program = "cute_kernels.gemm.kernels.restage:Restage"

    @property
    def block(self) -> tuple[int, int]:
        """The lines and the depth that a thread takes."""
        return (16, 16) if self.dtype == "uint8" else (4, 8 if self.splits else 4)

    @property
    def tile(self) -> tuple[int, int]:
        return 8 * self.block[0], 16 * self.block[1]

    @property
    def smem_bytes(self) -> int:
        return self.tile[0] * self.tile[1] * 16 // self.block[0]

    @property
    def name(self) -> str:
        return f"restage_{self.dtype}" + "_turned" * (not self.k_major) + "_split" * self.splits
