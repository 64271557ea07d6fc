"""What an activation kernel is compiled for. No size is part of it."""

from dataclasses import dataclass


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
        return f"cute_kernels.gemm.pointwise.kernels:{'Backward' if self.backward else 'Forward'}"

    @property
    def smem_bytes(self) -> int:
        return 0

    @property
    def name(self) -> str:
        direction = "backward" if self.backward else "forward"
        access = "vectors" if self.vectors else "scalars"
        return f"{self.activation}_{direction}_{self.dtype}_{access}"
