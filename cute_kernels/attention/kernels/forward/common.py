"""A forward call as both architectures' kernels see it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, cute

from cute_kernels.attention.kernels.arguments import fake_aux, fake_numbers, per_head
from cute_kernels.attention.kernels.block_info import Block, BlockInfo, WorkTile
from cute_kernels.attention.kernels.config import ForwardKernel
from cute_kernels.attention.kernels.dropout import Dropout
from cute_kernels.attention.kernels.mask import hide
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.score_mod import ScoreMod, score_mods_of
from cute_kernels.attention.kernels.softmax import INFINITY, Scale, Softmax, add_sink, scale_rows
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Flag, Index, quotient, select
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile
from cute_kernels.gemm.blocks.store import DirectStore


def forward_arguments(config: ForwardKernel) -> tuple[Any, ...]:
    q, k, v, out = (gmem.fake_tensor(config.dtype, 4) for _ in range(4))
    return (q, k, v), out, gmem.fake_tensor("float32", 3), fake_numbers(), fake_aux(config.features)


@dataclass(frozen=True)
class Params:
    block_info: BlockInfo
    scale: Scale
    score_mods: tuple[ScoreMod, ...]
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
        numbers: Numbers,
        aux: Any,
    ) -> "Params":
        (q, k, out, lse), options = tensors, config.features.restore(aux)
        shape = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
        tile = config.tile.queries, config.tile.keys
        return Params(
            BlockInfo.of(shape, numbers, options, tile, forward=True),
            *score_mods_of(options, numbers.scale),
            Dropout.of(options),
            options.sinks,
            options.q_valid,
            Divisor.of(quotient(q.shape[2], k.shape[2])),
            DirectStore(per_head(out), whole_vectors=True),
            lse,
        )

    def block(self, work: WorkTile, i: Index) -> Block:
        return self.block_info.block(work, i)

    def kv_origin(self, work: WorkTile, block: Block) -> tuple[Index, ...]:
        keys = self.block_info.sequences(work)[1]
        return keys.origin(block.first_col, self.group.divmod(work.head)[0])

    def apply_mods_and_mask(self, scores: Accumulator, work: WorkTile, block: Block) -> None:
        """From Q·Kᵀ to what the softmax takes."""
        coords = self.block_info.coords(scores.warp_tile, work, block, work.head)
        self.scale.apply_ahead(scores)
        for score_mod in self.score_mods:
            score_mod.apply(scores, coords)
        self.block_info.mask(scores, work, block, coords, -INFINITY)

    def drop(self, weights: Accumulator, work: WorkTile, block: Block) -> None:
        if self.dropout:
            coords = self.block_info.coords(weights.warp_tile, work, block, work.head)
            hide(weights, self.dropout.kept(coords), 0.0)

    def finish(self, softmax: Softmax, warp_tile: WarpTile, work: WorkTile) -> list[Float32]:
        """Writes the LSE, and returns the factors for the output's rows."""
        factors, lse = softmax.finish()
        for r in warp_tile.thread_rows:
            if self.sinks is not None:
                lse[r], left = add_sink(lse[r], gmem.read(self.sinks, [work.head]))
                factors[r] *= left
            if self.dropout:
                factors[r] *= self.dropout.gain
            if self.q_valid is not None:
                real = gmem.read(self.q_valid, (work.batch, work.first_row + warp_tile.row(r))) != 0
                factors[r], lse[r] = select(real, factors[r], 0.0), select(real, lse[r], -INFINITY)
            self._write_lse(lse[r], work, warp_tile.row(r), (ptx.lane() & 3) == 0)
        return factors

    def normalise(self, out: Accumulator, factors: list[Float32]) -> None:
        scale_rows(out, factors)
        if self.q_valid is not None:  # a padded row may hold NaN
            out.update(lambda value, r, c: select(factors[r] == 0.0, Float32(0.0), value))

    def write_empty(self, work: WorkTile) -> None:
        """By one warp: the result of a tile that sees no key."""
        block_info = self.block_info
        store = self.out.until(block_info.sequences(work)[0].end)
        store.clear(block_info.origin(work), block_info.tile[0])
        for row in range(0, block_info.tile[0], 32):
            self._write_lse(Float32(-INFINITY), work, row + ptx.lane(), True)

    def _write_lse(self, value: Float32, work: WorkTile, row: Index, wanted: Flag) -> None:
        """An empty `lse` has no row to write."""
        first, _, head, batch = self.block_info.origin(work)
        exists = work.first_row + row < self.block_info.sequences(work)[0].length
        exists = exists & (self.lse.shape[2] > 0)
        address = gmem.address_of(self.lse, (batch, head, first + row))
        ptx.store(address, [value], when=exists & wanted)
