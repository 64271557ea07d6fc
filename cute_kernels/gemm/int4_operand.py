"""A packed int4 weight's way to shared memory. `docs/int4.md` has the format.

What a tile needs for one step is one run of bytes, scales included, so it needs no descriptor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int32, Int64, cute

from cute_kernels.device import gmem, ptx, tma
from cute_kernels.device.integers import Index, clamp, quotient, select
from cute_kernels.device.smem import Run, SharedMemory
from cute_kernels.gemm.config import GemmKernel
from cute_kernels.gemm.quantization import BLOCK, int4_strip_bytes


@dataclass(frozen=True)
class Int4Operand:
    """Has the methods of `Loader` for Hopper, and `copy` for Ampere."""

    words: cute.Tensor  # (steps, strips, words)
    strips: Constexpr[int]  # of a tile
    strip_bytes: Constexpr[int]

    @staticmethod
    def of(config: GemmKernel, words: cute.Tensor) -> "Int4Operand":
        strip_bytes = int4_strip_bytes(config.quantization.group_size)
        return Int4Operand(words, config.tile.m // 16, strip_bytes)

    def allocate(self, smem: SharedMemory, stages: int) -> Run:
        return smem.run(self.strips * self.strip_bytes, stages)

    def prefetch(self) -> None:
        pass

    def aim(self, starts: Sequence[Sequence[Index]], sharers: Any = None) -> "Int4Aim":
        first = starts[0][0] >> 4
        nbytes = clamp(self.words.shape[1] - first, 0, self.strips) * self.strip_bytes
        return Int4Aim(self.words, first, nbytes)

    def copy(self, run: Run, start: Sequence[Index], threads: int) -> None:
        aim, k = self.aim([start]), start[1]
        size = select(k < BLOCK * self.words.shape[0], aim.nbytes, 0)
        for first in range(0, run.nbytes, 16 * threads):
            byte = first + 16 * cute.arch.thread_idx()[0]
            ptx.copy_async(run.address + byte, aim.source(k) + Int64(byte), when=byte < size)


@dataclass(frozen=True)
class Int4Aim:
    words: cute.Tensor
    first_strip: Index
    nbytes: Index

    def source(self, k: Index) -> Int64:
        return gmem.address_of(self.words, (quotient(k, BLOCK), self.first_strip, 0))

    def load(self, address: Int32, k: Index, barrier: Int32, ranks: Any) -> None:
        tma.load_bytes(address, self.source(k), self.nbytes, barrier, when=self.nbytes > 0)

    def load_to_l2(self, k: Index) -> None:
        tma.load_bytes_to_l2(self.source(k), self.nbytes, when=self.nbytes > 0)
