"""A tile of a bias's gradient, on its way out.

It goes through shared memory, so that a warp writes along a row at any alignment.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int16, Int32, Int64, cute

from cute_kernels.attention.kernels.params import Features
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, minimum, quotient, remainder, select
from cute_kernels.gemm.blocks.fragments import Accumulator


def fake_gradient(features: Features) -> tuple[cute.Tensor, cute.Tensor]:
    return gmem.fake_tensor("float32", 4), gmem.fake_tensor(features.bias_dtype, 4, align=2)


@dataclass(frozen=True)
class BiasStore:
    """Writes to `dbias`; or unless they are empty, to fp32 `sums` that the launch then adds up."""

    sums: cute.Tensor
    dbias: cute.Tensor
    shape: Constexpr[tuple[int, int]]
    threads: Constexpr[int]

    @property
    def batches(self) -> Index:
        """Of the one that it writes."""
        return select(self.sums.shape[0] > 0, self.sums.shape[0], self.dbias.shape[0])

    def meet(self) -> None:
        ptx.asm(f"bar.sync 1, {self.threads};")

    @cute.jit
    def write(self, total: Accumulator, buffer: Int32, corner: tuple) -> None:
        """By the first `threads`. The free `buffer` holds the tile and 8 more columns."""
        pitch = 4 * (self.shape[1] + 8)
        _to_smem(total, buffer, pitch)
        self.meet()
        if self.sums.shape[0] > 0:
            self._copy(buffer, pitch, self.sums, corner)
        else:
            self._copy(buffer, pitch, self.dbias, corner)

    @cute.jit
    def _copy(self, buffer: Int32, pitch: int, out: cute.Tensor, corner: tuple) -> None:
        (rows, cols), thread = self.shape, cute.arch.thread_idx()[0]
        col = remainder(thread, cols)
        end = select(corner[3] + col < out.shape[3], minimum(out.shape[2] - corner[2], rows), 0)
        first = gmem.address_of(out, (*corner[:3], corner[3] + col))
        for row in cutlass.range(quotient(thread, cols), end, self.threads // cols, unroll=4):
            value = ptx.load(buffer + row * pitch + 4 * col, Float32)[0]
            address = first + Int64(row) * out.stride[2] * gmem.itemsize(out)
            ptx.store(address, [_rounded(out.element_type, value)])


def _rounded(kind: Any, value: Float32) -> Any:
    return value if kind is Float32 else Int16(ptx.pack(kind, value, value))


def _to_smem(acc: Accumulator, buffer: Int32, pitch: int) -> None:
    for r in acc.warp_tile.thread_rows:
        for c in acc.warp_tile.thread_cols[::2]:
            address = buffer + acc.warp_tile.row(r) * pitch + 4 * acc.warp_tile.col(c)
            ptx.store(address, [acc[r, c], acc[r, c + 1]])
