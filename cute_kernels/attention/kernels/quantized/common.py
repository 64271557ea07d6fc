"""An 8-bit forward as both architectures' kernels see it. `encode` has its operands."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Float32, Int32, Int64, cute

from cute_kernels.attention.kernels.arguments import fake_aux, fake_numbers, seq_first
from cute_kernels.attention.kernels.block_info import Block, WorkTile
from cute_kernels.attention.kernels.forward.common import Params
from cute_kernels.attention.kernels.params import Numbers
from cute_kernels.attention.kernels.quantized.config import (
    DEPTH,
    Encoded,
    QuantizedKernel,
)
from cute_kernels.attention.kernels.quantized.rows import SHIFT, Rows
from cute_kernels.attention.kernels.quantized.sources import fake_encoded, first_slot_of
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import quotient, select
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.fragments import Accumulator, WarpTile


def quantized_arguments(config: QuantizedKernel) -> tuple[Any, ...]:
    results = gmem.fake_tensor(config.dtype, 4), gmem.fake_tensor("float32", 3)
    return fake_encoded(config.has_key_scales), *results, fake_numbers(), fake_aux(config.features)


def by_head(codes: cute.Tensor) -> cute.Tensor:
    """As `per_head`, of Q's codes or of K's."""
    return gmem.matrices(codes, (2, 3, 1, 0))


@dataclass(frozen=True)
class QuantizedParams(Params):
    encoded: Encoded
    config: Constexpr[QuantizedKernel]

    @staticmethod
    def of_encoded(
        config: QuantizedKernel, encoded: Encoded, results: tuple, numbers: Numbers, aux: Any
    ) -> "QuantizedParams":
        q, k = seq_first(encoded[:2], Int32(1))
        usual = Params.of(config, (q, k, *results), numbers, aux)
        return QuantizedParams(**vars(usual), encoded=encoded, config=config)

    def block_in(self, tensor: cute.Tensor, work: WorkTile, block: Block) -> Int64:
        """Its address in a tensor of slots."""
        keys = self.config.tile.keys
        batch, first = first_slot_of(self.block_info.sequences(work)[1], keys)
        head, slot = self.group.divmod(work.head)[0], first + quotient(block.first_col, keys)
        return gmem.address_of(tensor, (batch, head, slot, 0))

    def facts(self, work: WorkTile, warp_tile: WarpTile) -> list[list[Float32]]:
        """For each of the thread's rows: the factor, the shift and the values' unit."""
        first, _, head, batch = self.block_info.origin(work)
        places = [(batch, head, first + warp_tile.row(r), 0) for r in warp_tile.thread_rows]
        return [ptx.load(gmem.nearest_address(self.encoded.rows, at), Float32, 4) for at in places]


def value_tiles(config: QuantizedKernel, smem: SharedMemory) -> SmemTile:
    """In stages. Their lines are channels."""
    tile, itemsize = config.tile, 1 if config.fp8_cores else 2
    return smem.tile(config.v_dim, tile.keys, tile.stages, itemsize=itemsize, span=DEPTH)


def finish_rows(rows: Rows, work: WorkTile) -> tuple[list[Float32], ...]:
    """Writes the LSE. The result is for `normalise`, and outlasts the next tile's start."""
    facts, per_weight = rows.params.facts(work, rows.warp_tile), 1 / rows.softmax.top_weight
    factors = rows.params.finish(rows.plain([x[SHIFT] for x in facts]), rows.warp_tile, work)
    pairs = zip(factors, facts, strict=True)
    return [select(f == 0.0, f, f * per_weight * x[2]) for f, x in pairs], rows.debts()


def normalise(rows: Rows, out: Accumulator, work: WorkTile, ending: tuple[Any, ...]) -> None:
    rows.give_back(out, ending[1], work.blocks)
    rows.params.normalise(out, ending[0])
