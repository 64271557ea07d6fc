"""A forward call as both architectures' kernels see it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from cute_kernels.attention.config import ForwardKernel
from cute_kernels.attention.dropout import Dropout
from cute_kernels.attention.extras import Features, Window
from cute_kernels.attention.mask import Corner, hide
from cute_kernels.attention.score import changes_of
from cute_kernels.attention.softmax import INFINITY, Scale, Softmax, add_sink, scale_rows
from cute_kernels.attention.walk import Block, Job, Walk
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, quotient, select
from cute_kernels.gemm.blocks.fragments import Accumulator, Share
from cute_kernels.gemm.blocks.store import DirectStore

EXTRA_TENSORS = {
    "cu_seqlens_q": ("int32", 1),
    "cu_seqlens_k": ("int32", 1),
    "q_valid": ("uint8", 2),
    "kv_valid": ("uint8", 2),
    "segment_ids": ("int32", 2),
    "mask_bits": ("int32", 5),
    "mask_cells": ("uint8", 4),
    "alibi_slopes": ("float32", 2),
    "sinks": ("float32", 1),
    "seed": ("int64", 1),
    "block_lists": ("int32", 4),
    "counter": ("int32", 1),
}


def fake_extras(features: Features) -> tuple[Any, ...] | None:
    def fake(name: str) -> Any:
        if name in ("softcap", "dropout_p"):
            return Float32(0.0)
        dtype, rank = (features.bias_dtype, 4) if name == "bias" else EXTRA_TENSORS[name]
        return gmem.fake_tensor(dtype, rank, align=gmem.DTYPES[dtype].width // 8)

    return tuple(map(fake, features.names)) or None


def fake_window() -> tuple[Int32, ...]:
    return tuple(Int32(0) for _ in Window._fields)


def fake_numbers(features: Features) -> tuple[Any, ...]:
    """What follows the tensors in a call: scale, window, SM count and extras."""
    return Float32(0.0), fake_window(), Int32(0), fake_extras(features)


def forward_arguments(config: ForwardKernel) -> tuple[Any, ...]:
    q, k, v, out = (gmem.fake_tensor(config.dtype, 4) for _ in range(4))
    return (q, k, v), out, gmem.fake_tensor("float32", 3), *fake_numbers(config.features)


def per_head(tensor: cute.Tensor) -> cute.Tensor:
    """(seq, dim, heads, batch) from (batch, seq, heads, dim)."""
    return gmem.matrices(tensor, (1, 3, 2, 0))


@dataclass(frozen=True)
class Problem:
    walk: Walk
    scale: Scale
    changes: tuple[Any, ...]
    dropout: Dropout | None
    sinks: cute.Tensor | None
    q_valid: cute.Tensor | None
    group: Divisor  # query heads for each KV head
    out: DirectStore
    lse: cute.Tensor

    @staticmethod
    def of(
        config: ForwardKernel,
        tensors: tuple[cute.Tensor, ...],
        scale: Float32,
        window: Window,
        ctas: Int32,
        picked: Any,
    ) -> "Problem":
        (q, k, out, lse), extras = tensors, config.features.restore(picked)
        shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
        return Problem(
            Walk.of(
                shape, window, extras, ctas, (config.tile.queries, config.tile.keys), forward=True
            ),
            *changes_of(extras, scale, by_keys=False),
            Dropout.of(extras, by_keys=False),
            extras.sinks,
            extras.q_valid,
            Divisor.of(quotient(q.shape[2], k.shape[2])),
            DirectStore(per_head(out), whole_vectors=True),
            lse,
        )

    def kv_origin(self, job: Job, block: Block) -> tuple[Index, ...]:
        return self.walk.spans(job)[1].origin(block.first_col, self.group.divmod(job.head)[0])

    def shape_scores(self, scores: Accumulator, job: Job, block: Block) -> None:
        """From Q·Kᵀ to what the softmax takes."""
        self.scale.apply_ahead(scores)
        for change in self.changes:
            change.apply(scores, _corner(job, block), self.walk.diagonal(job))
        self.walk.mask(scores, job, block, _corner(job, block), -INFINITY)

    def drop(self, weights: Accumulator, job: Job, block: Block) -> None:
        if self.dropout:
            hide(weights, self.dropout.kept(weights.share, _corner(job, block)), 0.0)

    def finish(self, softmax: Softmax, share: Share, job: Job) -> list[Float32]:
        """Writes the LSE, and returns the factors for the output's rows."""
        factors, lse = softmax.finish()
        for r in share.thread_rows:
            if self.sinks is not None:
                lse[r], left = add_sink(lse[r], gmem.read(self.sinks, [job.head]))
                factors[r] *= left
            if self.dropout:
                factors[r] *= self.dropout.gain
            if self.q_valid is not None:
                real = gmem.read(self.q_valid, (job.batch, job.first_row + share.row(r))) != 0
                factors[r], lse[r] = select(real, factors[r], 0.0), select(real, lse[r], -INFINITY)
            self._write_lse(lse[r], job, share.row(r), (ptx.lane() & 3) == 0)
        return factors

    def normalise(self, out: Accumulator, factors: list[Float32]) -> None:
        scale_rows(out, factors)
        if self.q_valid is not None:  # a padded row may hold NaN
            out.update(lambda value, r, c: select(factors[r] == 0.0, Float32(0.0), value))

    def write_empty(self, job: Job) -> None:
        """By one warp: the result of a tile that sees no key."""
        walk = self.walk
        self.out.until(walk.spans(job)[0].end).clear(walk.origin(job), walk.tile[0])
        for row in range(0, walk.tile[0], 32):
            self._write_lse(Float32(-INFINITY), job, row + ptx.lane(), True)

    def _write_lse(self, value: Float32, job: Job, row: Index, wanted: Flag) -> None:
        """An empty `lse` has no row to write."""
        first, _, head, batch = self.walk.origin(job)
        exists = (job.first_row + row < self.walk.spans(job)[0].length) & (self.lse.shape[2] > 0)
        address = gmem.address_of(self.lse, (batch, head, first + row))
        ptx.store(address, [value], when=exists & wanted)


def _corner(job: Job, block: Block) -> Corner:
    return Corner(job.batch, job.head, job.first_row, block.first_col)
