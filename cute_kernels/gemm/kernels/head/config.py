"""What the loss's kernels are compiled for, and the numbers that pass between them.

A row's *logits* are after any cap and temperature. Its *statistics* are `rest`, the log-sum-exp of
all but the target's, that one as `picked`, and the `total` of all. A loss is a function of these
three, and its derivatives by them are the row's *coefficients*.
"""

from dataclasses import dataclass

SLOT = 64  # columns that have one partial: a reference, a sum of exponentials, and any total
HEADROOM = 30.0  # by which a logit may pass its row's reference
LEAST = -1e30  # stands for -inf in a reference


@dataclass(frozen=True)
class Logits:
    """What the product stores in their place.

    "exponentials"   Relative to a reference for the whole row, and times the cap's slope. In bf16
                     these are the gradient as they stand, but for the target and a factor.
    "offsets"        From their tile's largest, for a pass that makes the gradient of them.
    "nothing"
    """

    stores: str
    capped: bool = False
    totals: bool = False

    @property
    def partial(self) -> int:
        """In floats."""
        return 4 if self.totals else 2

    @property
    def name(self) -> str:
        return self.stores + "_capped" * self.capped + "_totals" * self.totals


@dataclass(frozen=True)
class SummaryKernel:
    """Called as `kernel(partials, targets, statistics, gradient)`; `gemm.head.chunks` shows how."""

    logits: Logits

    program = "cute_kernels.gemm.kernels.head.rows:Summary"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"loss_summary_{self.logits.name}"


@dataclass(frozen=True)
class GradientKernel:
    """Called as `kernel(stored, partials, targets, rows, numbers)`."""

    logits: Logits
    dtype: str

    program = "cute_kernels.gemm.kernels.head.rows:Gradient"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"loss_gradient_{self.dtype}_{self.logits.name}"


@dataclass(frozen=True)
class RescaleKernel:
    """Called as `kernel(x, factors, out, ctas)`, on matrices whose rows are aligned vectors."""

    dtype: str
    out_dtype: str  # of 16 bits

    program = "cute_kernels.gemm.kernels.head.rows:Rescale"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"loss_rescale_{self.dtype}_{self.out_dtype}"
