"""What a merge kernel is compiled for. No size is part of it."""

from dataclasses import dataclass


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
        return f"cute_kernels.attention.merge.kernels:{'Backward' if self.backward else 'Forward'}"

    @property
    def smem_bytes(self) -> int:
        return 0

    @property
    def name(self) -> str:
        direction = "backward" if self.backward else "forward"
        access = "vectors" if self.vectors else "scalars"
        return f"merge_{direction}_{self.dtype}_x{self.stacks}_{access}"
