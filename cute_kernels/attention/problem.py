"""A forward call as both architectures' kernels see it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from cute_kernels.attention.config import ForwardKernel
from cute_kernels.attention.mask import Band
from cute_kernels.attention.softmax import INFINITY, Scale
from cute_kernels.attention.walk import Job, Walk
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, quotient
from cute_kernels.gemm.blocks.fragments import Accumulator, Share
from cute_kernels.gemm.blocks.store import DirectStore


def forward_arguments(config: ForwardKernel) -> tuple[Any, ...]:
    tensors = [gmem.fake_tensor(config.dtype, 4) for _ in ("q", "k", "v", "out")]
    return *tensors, gmem.fake_tensor("float32", 3), Float32(0.0), Int32(0), Int32(0)


def per_head(tensor: cute.Tensor) -> cute.Tensor:
    """(seq, dim, heads, batch) from (batch, seq, heads, dim)."""
    return gmem.matrices(tensor, (1, 3, 2, 0))


def band_of(q: cute.Tensor, k: cute.Tensor, diagonal: Int32) -> Band:
    return Band(q.shape[1], k.shape[1], -q.shape[1], diagonal)


@dataclass(frozen=True)
class Problem:
    walk: Walk
    scale: Scale
    group: Divisor  # query heads for each KV head
    out: DirectStore
    lse: cute.Tensor

    @staticmethod
    def of(
        config: ForwardKernel,
        tensors: tuple[cute.Tensor, ...],
        scale: Float32,
        diagonal: Int32,
        ctas: Int32,
    ) -> "Problem":
        q, k, _, out, lse = tensors
        tile = config.tile.queries, config.tile.keys
        return Problem(
            Walk.of(band_of(q, k, diagonal), q.shape[0], q.shape[2], ctas, tile),
            Scale.of(scale),
            Divisor.of(quotient(q.shape[2], k.shape[2])),
            DirectStore(per_head(out), whole_vectors=True),
            lse,
        )

    def kv_origin(self, job: Job, i: Index) -> tuple[Index, ...]:
        """Of the job's `i`-th block of K and V."""
        return self.walk.first_col(job, i), 0, self.group.divmod(job.head)[0], job.batch

    def shape_scores(self, scores: Accumulator, job: Job, i: Index) -> None:
        """From Q·Kᵀ to what the softmax takes."""
        self.scale.apply_ahead(scores)
        self.walk.mask(scores, job, self.walk.first_col(job, i), -INFINITY)

    def write_lse(self, values: list[Float32], share: Share, job: Job) -> None:
        for r, value in enumerate(values):
            self._write_lse(value, job, share.row(r), (ptx.lane() & 3) == 0)

    def write_empty(self, job: Job) -> None:
        """By one warp: the result of a tile that sees no key."""
        self.out.clear(job.origin, self.walk.tile[0])
        for row in range(0, self.walk.tile[0], 32):
            self._write_lse(Float32(-INFINITY), job, row + ptx.lane(), True)

    def _write_lse(self, value: Float32, job: Job, row: Index, wanted: Any) -> None:
        """An empty `lse` has no row to write."""
        query = job.first_row + row
        address = gmem.address_of(self.lse, (job.batch, job.head, query))
        ptx.store(address, [value], when=(query < self.lse.shape[2]) & wanted)
