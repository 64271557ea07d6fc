"""An attention call as both architectures' kernels see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from cute_kernels.attention.config import ForwardKernel
from cute_kernels.attention.mask import Mask
from cute_kernels.attention.softmax import Scale
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, quotient
from cute_kernels.gemm.blocks.fragments import Share


def forward_arguments(config: ForwardKernel) -> tuple[Any, ...]:
    tensors = [gmem.fake_tensor(config.dtype, 4) for _ in ("q", "k", "v", "out")]
    return *tensors, gmem.fake_tensor("float32", 3), Float32(0.0), Int32(0), Int32(0)


def per_head(tensor: cute.Tensor) -> cute.Tensor:
    """(seq, dim, heads, batch) from (batch, seq, heads, dim)."""
    return gmem.matrices(tensor, (1, 3, 2, 0))


@dataclass(frozen=True)
class Problem:
    mask: Mask
    scale: Scale
    group: Divisor  # query heads for each KV head
    lse: cute.Tensor

    @staticmethod
    def of(
        q: cute.Tensor, k: cute.Tensor, lse: cute.Tensor, scale: Float32, diagonal: Int32
    ) -> "Problem":
        mask = Mask(q.shape[1], k.shape[1], diagonal)
        return Problem(mask, Scale.of(scale), Divisor.of(quotient(q.shape[2], k.shape[2])), lse)

    def kv_head(self, head: Index) -> Index:
        return self.group.divmod(head)[0]

    def write_lse(self, values: list[Float32], share: Share, origin: Sequence[Index]) -> None:
        """`origin` is that of the output's tile. An empty `lse` has no row to write."""
        first_query, _, head, batch = origin
        for r, value in enumerate(values):
            query = first_query + share.row(r)
            wanted = (query < self.lse.shape[2]) & ((ptx.lane() & 3) == 0)
            ptx.store(gmem.address_of(self.lse, (batch, head, query)), [value], when=wanted)
