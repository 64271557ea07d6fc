"""A product as tile choice sees it."""

from collections.abc import Callable
from typing import NamedTuple

from cute_kernels.gemm.kernels.config import NO_EPILOGUE, UNQUANTIZED, Epilogue, Quantization
from cute_kernels.runtime.layout import MAX_SIZE

_TURNED = {"rows": "cols", "cols": "rows"}


class GemmProblem(NamedTuple):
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
    epilogue: Epilogue = NO_EPILOGUE
    quantization: Quantization = UNQUANTIZED
    groups: str = ""  # what offsets cut up among the `batches`: "rows", "cols" or "depth"
    gathers: bool = False  # SM90, with groups of rows: an index says which of a's each one is

    def check_sizes(self) -> None:
        if max(self.m, self.n * (1 + self.epilogue.gated), self.k, self.batches) > MAX_SIZE:
            raise ValueError(
                f"the product has M = {self.m}, N = {self.n}, K = {self.k} and {self.batches} "
                "batches; on a GPU each must be at most 2^31 - 2^16, so compute it in parts"
            )

    def largest(self, of_class: Callable[[int, bool, bool], int]) -> "GemmProblem":
        """With `of_class(size, is_contiguous, is_tiled)` for each size."""
        along_k = (self.a_k_major and self.m > 1) or (self.b_k_major and self.n > 1)
        return GemmProblem(
            of_class(self.m, not self.a_k_major or self.out_order == "cols", True),
            of_class(self.n, not self.b_k_major or self.out_order == "rows", True),
            of_class(self.k, along_k, True),
            of_class(self.batches, False, False),
            *self[4:],
        )

    @property
    def transposed(self) -> "GemmProblem":
        """The same work as `out.T = b.T @ a.T`."""
        return self._replace(
            m=self.n,
            n=self.m,
            dtypes=self.dtypes[::-1],
            a_k_major=self.b_k_major,
            b_k_major=self.a_k_major,
            out_order=_TURNED.get(self.out_order, self.out_order),
            groups=_TURNED.get(self.groups, self.groups),
            quantization=self.quantization.transposed,
        )

    @property
    def cuts_output(self) -> bool:
        """Whether only the device knows how many tiles there are."""
        return self.groups in _TURNED

    @property
    def out_layout(self) -> str:
        if self.out_order == "rows":
            return "aligned" if self.out_aligned else "rows"
        # TMA clips a line at multiples of 16 bytes only.
        whole_lines = self.out_aligned and self.m % 8 == 0 and self.out_dtype != "float32"
        return "columns" if whole_lines and not self.groups else "strided"
