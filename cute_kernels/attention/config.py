"""What an attention kernel is compiled for. No length, count or scale is part of it."""

from dataclasses import dataclass

from cute_kernels.attention.extras import PLAIN, Features
from cute_kernels.gemm.blocks.sizes import BARRIER_BYTES, SHORT_NAMES, STORE_SLOT_BYTES, round_up

MAX_DIM = 256
STATISTICS_OVERRUN = 128  # the most queries whose statistics a tile reads, from any that exists


def padded_dim(dim: int) -> int:
    """The head dim that the tensor cores see. Loads fill the difference with zeros."""
    return round_up(dim, 16)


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
    """Called as `kernel((q, k, v), out, lse, scale, window, sm_count, features.pick(extras))`.

    The first four are (batch, seq, heads, dim) and contiguous along `dim`; addresses and the other
    strides are multiples of 16 bytes. `lse` is (batch, heads, seq), or empty if it is not wanted.
    """

    dtype: str
    dim: int  # padded
    v_dim: int
    tile: ForwardTile
    features: Features = PLAIN

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.forward_sm{self.tile.arch}:Forward"

    @property
    def smem_bytes(self) -> int:
        return self.tile.smem_bytes(self.dim, self.v_dim)

    @property
    def name(self) -> str:
        tile = self.tile
        problem = f"{SHORT_NAMES[self.dtype]}_d{self.dim}_v{self.v_dim}{self.features.name}"
        return f"attention_forward_sm{tile.arch}_{problem}_{tile.queries}x{tile.keys}"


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
        """SM90: of one warp's output buffers. Its share of a block's dQ passes through them too."""
        dq = 4 * round_up(dim, 64) * self.passing // self.warps
        return max(self.store_slots * STORE_SLOT_BYTES, dq * (gradients == "qkv"))

    def smem_bytes(self, dim: int, v_dim: int, gradients: str) -> int:
        x, y = round_up(dim, 64), round_up(v_dim, 64)
        held = self.held * (self.held_stages * x + y * (gradients != "v"))
        operands = 2 * (held + self.stages * self.passing * (x + y))
        statistics = self.stages * self.passing * 8
        scores = 2 * self.held * self.passing
        if self.arch == 80:
            return operands + statistics + scores * (2 if "v" in gradients else 1)
        stores = self.warps * self.store_bytes(dim, gradients)
        return operands + statistics + 2 * scores * (gradients == "qkv") + stores + BARRIER_BYTES


@dataclass(frozen=True)
class BackwardKernel:
    """One pass of the backward; `backward_launch` shows the call.

    `gradients` names those that it computes: "q", "k", "v", "kv", "qkv", or "b" for the bias. In
    "qkv", `dq` stands for fp32 sums, which `Finish` turns into the gradient; in "b" for the bias's
    fp32 gradient, to which the pass adds. `dk` and `dv` may have a multiple of K's heads, and then
    each takes a part of the group of query heads.
    """

    dtype: str
    dim: int  # padded
    v_dim: int
    gradients: str
    tile: BackwardTile
    features: Features = PLAIN

    @property
    def writes(self) -> tuple[bool, ...]:
        """Which of `dq`, `dk` and `dv` it takes."""
        return tuple(name in self.gradients.replace("b", "q") for name in "qkv")

    @property
    def holds_keys(self) -> bool:
        return self.gradients not in ("q", "b")

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.backward_sm{self.tile.arch}:Backward"

    @property
    def smem_bytes(self) -> int:
        return self.tile.smem_bytes(self.dim, self.v_dim, self.gradients)

    @property
    def name(self) -> str:
        tile, problem = (
            self.tile,
            f"{SHORT_NAMES[self.dtype]}_d{self.dim}_v{self.v_dim}{self.features.name}",
        )
        return f"attention_d{self.gradients}_sm{tile.arch}_{problem}_{tile.held}x{tile.passing}"


@dataclass(frozen=True)
class SideKernel:
    """One of the small passes in `backward_side`."""

    step: str  # "Prepare", "Finish" or "SumGroups"
    dtype: str
    arch: int
    features: Features = PLAIN

    smem_bytes = 0

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.backward_side:{self.step}"

    @property
    def name(self) -> str:
        return f"attention_{self.step.lower()}_sm{self.arch}_{SHORT_NAMES[self.dtype]}"


@dataclass(frozen=True)
class ListKernel:
    """Called as `kernel(lists, q_len, k_len, window, features.pick(extras))`."""

    tile: tuple[int, int]  # rows, columns
    by_keys: bool
    forward: bool
    arch: int
    features: Features

    program = "cute_kernels.attention.block_lists:ListBlocks"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"attention_list_sm{self.arch}{self.features.name}_{self.tile[0]}x{self.tile[1]}"
