"""What an attention kernel is compiled for. Lengths, head counts, scale and mask are not part of it."""

from dataclasses import dataclass

from cute_kernels.gemm.blocks.sizes import BARRIER_BYTES, SHORT_NAMES, STORE_SLOT_BYTES, round_up

MAX_DIM = 256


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
    store_slots: int = 0  # SM90: output buffers per warp; with none, stores go from registers
    q_in_registers: bool = False
    turns: bool = True

    def smem_bytes(self, dim: int, v_dim: int) -> int:
        panel = 64 if self.arch == 90 else 32
        dim, v_dim = round_up(dim, panel), round_up(v_dim, panel)
        q = 2 * self.q_stages * self.queries * dim
        kv = 2 * self.stages * self.keys * (dim + v_dim)
        if self.arch == 80:
            return q + kv
        return q + kv + self.warps * self.store_slots * STORE_SLOT_BYTES + BARRIER_BYTES


@dataclass(frozen=True)
class ForwardKernel:
    """Called as `kernel(q, k, v, out, lse, scale, diagonal, sm_count)`.

    The first four are (batch, seq, heads, dim) and contiguous along `dim`; addresses and the other
    strides are multiples of 16 bytes. `lse` is (batch, heads, seq), or empty if it is not wanted.
    Query `i` sees the keys up to `i + diagonal`.
    """

    dtype: str
    dim: int  # padded
    v_dim: int
    tile: ForwardTile

    @property
    def program(self) -> str:
        return f"cute_kernels.attention.forward_sm{self.tile.arch}:Forward"

    @property
    def smem_bytes(self) -> int:
        return self.tile.smem_bytes(self.dim, self.v_dim)

    @property
    def name(self) -> str:
        tile = self.tile
        problem = f"{SHORT_NAMES[self.dtype]}_d{self.dim}_v{self.v_dim}"
        return f"attention_forward_sm{tile.arch}_{problem}_{tile.queries}x{tile.keys}"
