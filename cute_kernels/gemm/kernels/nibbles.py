"""Widening the words of a packed int4 weight, with no conversion instruction.

A code in the low bits of 128 (bf16) or 1024 (fp16) adds itself to that number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32

from cute_kernels.device import narrow, ptx

_BASES = {BFloat16: 0x4300_4300, Float16: 0x6400_6400}


@dataclass(frozen=True)
class Factors:
    """Of a group in two rows. Each is in both halves of its register."""

    dtype: Any
    zeros: list[Int32]
    scales: list[Int32]

    @staticmethod
    def of(dtype: Any, words: Sequence[Int32]) -> "Factors":
        zeros = [(word & 15) * 0x1_0001 | _BASES[dtype] for word in words]
        scales = [ptx.pack(dtype, *[(word & -16).bitcast(Float32)] * 2) for word in words]
        return Factors(dtype, zeros, scales)

    def widened(self, codes: Int32) -> list[Int32]:
        """Four pairs of neighbours, which alternate between the rows."""
        dtype = self.dtype
        pairs = [narrow.masked_or(codes >> 4 * i, 0xF_000F, _BASES[dtype]) for i in range(4)]
        return [
            narrow.multiply(dtype, narrow.subtract(dtype, x, self.zeros[i % 2]), self.scales[i % 2])
            for i, x in enumerate(pairs)
        ]
