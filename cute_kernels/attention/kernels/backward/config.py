"""What the kernels of the backward are compiled for."""

from dataclasses import dataclass

from cute_kernels.attention.kernels.config import bias_bytes
from cute_kernels.attention.kernels.params import PLAIN, Features
from cute_kernels.device.program import Scattered
from cute_kernels.gemm.blocks.sizes import BARRIER_BYTES, SHORT_NAMES, STORE_SLOT_BYTES, round_up

STATISTICS_OVERRUN = 128  # the most queries whose statistics a tile reads, from any that exists
KEEPER_BYTES = 128
BYTES_PER_TURN = 1024  # of dQ's sums, for each count in `turns`: no two runs start so close


@dataclass(frozen=True)
class BackwardTile:
    """One CTA holds `held` tokens of one side, while the other side passes in blocks."""

    arch: int
    held: int
    passing: int
    warps: int  # those that multiply
    stages: int  # of the passing blocks
    held_stages: int = 1  # SM90: with 2, the next tile's K or Q arrives during this tile
    store_slots: int = 0  # SM90: output buffers per warp; with none, stores go from registers

    def store_bytes(self, dim: int, gradients: str) -> int:
        """SM90: of one warp's output buffers. Its warp tile of dQ passes through them too."""
        dq = 4 * round_up(dim, 64) * self.passing // self.warps
        return max(self.store_slots * STORE_SLOT_BYTES, dq * (gradients == "qkv"))

    def smem_bytes(self, dim: int, v_dim: int, gradients: str) -> int:
        x, y = (round_up(width, 64 if self.arch == 90 else 32) for width in (dim, v_dim))
        held = self.held * (self.held_stages * x + y * (gradients != "v"))
        operands = 2 * (held + self.stages * self.passing * (x + y))
        statistics = self.stages * self.passing * 8
        scores = 2 * self.held * self.passing
        if self.arch == 80:
            return operands + statistics + scores * (2 if "v" in gradients else 1)
        stores = self.warps * self.store_bytes(dim, gradients)
        return operands + statistics + 2 * scores * (gradients == "qkv") + stores + BARRIER_BYTES


@dataclass(frozen=True)
class WideBackwardTile(BackwardTile):
    """SM90, for head dims beyond `WIDE`. `stages` are those of the passing `x`."""

    y_stages: int = 1
    kept: int = 64  # columns of each held tensor that stay in registers

    def smem_bytes(self, dim: int, v_dim: int, gradients: str) -> int:
        held = self.held * (dim + v_dim * (gradients != "v"))
        passing = self.passing * (self.stages * (dim + 4) + self.y_stages * v_dim)
        return 2 * (held + passing) + BARRIER_BYTES


@dataclass(frozen=True)
class BackwardKernel:
    """One pass of the backward; `attention.backward` shows the call.

    `gradients` names those that it computes: "q", "k", "v", "kv" or "qkv". In "qkv", `dq` stands
    for fp32 sums, which `Postprocess` turns into the gradient. `dk` and `dv` may have a multiple of
    K's heads, and then each takes a part of the group of query heads.

    "b" is for the tensors that a score function captured and are `scattered`; `dq` is their sums.
    """

    dtype: str
    dim: int  # padded
    v_dim: int
    gradients: str
    tile: BackwardTile
    features: Features = PLAIN
    scattered: Scattered | None = None
    bias_stages: int = 0  # as in `ForwardKernel`
    ordered: bool = False  # SM90: the tiles add to the sums in `turns`

    @property
    def writes(self) -> tuple[bool, ...]:
        """Which of `dq`, `dk` and `dv` it takes."""
        return tuple(name in self.gradients.replace("b", "q") for name in "qkv")

    @property
    def holds_keys(self) -> bool:
        return self.gradients not in ("q", "b")

    @property
    def sums_rows(self) -> bool:
        """Whether the rows of a tile of scores may meet in one result."""
        return self.gradients != "q"

    @property
    def program(self) -> str:
        kernel = "wide90" if isinstance(self.tile, WideBackwardTile) else f"sm{self.tile.arch}"
        return f"cute_kernels.attention.kernels.backward.{kernel}:Backward"

    @property
    def smem_bytes(self) -> int:
        sides = self.tile.held, self.tile.passing
        bias = bias_bytes(*(sides[::-1] if self.holds_keys else sides), self.features)
        others = self.bias_stages * bias + KEEPER_BYTES * self.ordered
        return self.tile.smem_bytes(self.dim, self.v_dim, self.gradients) + others

    @property
    def name(self) -> str:
        tile = self.tile
        problem = f"{SHORT_NAMES[self.dtype]}_d{self.dim}_v{self.v_dim}{self.features.name}"
        problem += self.scattered.name if self.scattered else "_ordered" * self.ordered
        return f"attention_d{self.gradients}_sm{tile.arch}_{problem}_{tile.held}x{tile.passing}"


@dataclass(frozen=True)
class BiasGradientKernel(BackwardKernel):
    """Its gradients are `(sums, dbias)`, and its dims are the columns of a stage.

    Unless `sums` is empty, it writes those instead: fp32 (parts * batch, heads, queries, keys), as
    in `dbias`, but with a whole tile of queries or keys where that has one.
    """

    threads_per_sm: int = 256  # that there must be registers for

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.kernels.bias.gradient{self.tile.arch}:Gradient"

    @property
    def smem_bytes(self) -> int:
        rows, cols, is_hopper = self.tile.held, self.tile.passing, self.tile.arch == 90
        operands = 4 * self.tile.stages * (rows + cols) * (64 if is_hopper else self.dim)
        return operands + bias_bytes(rows, cols, self.features) + 64 * is_hopper

    @property
    def name(self) -> str:
        return super().name.replace("_db_", "_dbias_")


@dataclass(frozen=True)
class TinyBackwardKernel(BackwardKernel):
    """A pass "q" over sequences of one tile, which also writes a `dk` and a `dv` for each head.

    If it `sums_bias`, `(sums, dbias)` follow. Unless `sums` is empty, it writes those instead:
    fp32 (parts of the batch, heads, queries, keys).
    """

    sums_bias: bool = False
    threads_per_sm: int = 256  # as in `BiasGradientKernel`

    program = "cute_kernels.attention.kernels.backward.tiny:Backward"
    writes = True, True, True
    sums_rows = True

    @property
    def smem_bytes(self) -> int:
        side = self.tile.held
        return 4 * side * (self.dim + self.v_dim + side)

    @property
    def name(self) -> str:
        return super().name.replace("_dq_", "_dqkv_tiny_" + "dbias_" * self.sums_bias)


@dataclass(frozen=True)
class TiesKernel:
    """Called as `kernel(statistics, (q_len, k_len), numbers, features.picker(options))`."""

    arch: int
    features: Features

    program = "cute_kernels.attention.kernels.bias.floors:CountTies"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"attention_ties_sm{self.arch}{self.features.name}"


@dataclass(frozen=True)
class PrePostKernel:
    """One of the small passes in `backward.pre_post`."""

    step: str  # "Preprocess", "Postprocess" or "SumGroups"
    dtype: str
    arch: int
    features: Features = PLAIN

    smem_bytes = 0

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.kernels.backward.pre_post:{self.step}"

    @property
    def name(self) -> str:
        step = {"Preprocess": "prepare", "Postprocess": "finish"}.get(self.step, self.step.lower())
        return f"attention_{step}_sm{self.arch}_{SHORT_NAMES[self.dtype]}"
