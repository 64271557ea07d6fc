"""A copy of an operand that is contiguous along K, as tensor cores need all but 16-bit elements.

A CTA brings a tile to shared memory. A thread takes a block of it, turns that in registers, and
writes 16 bytes at a time. Four neighbouring lanes write one line.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, ceil_div
from cute_kernels.device.launch import launch
from cute_kernels.device.narrow import permute
from cute_kernels.device.pipeline import follow_previous_kernel
from cute_kernels.device.smem import SharedMemory, SmemTile
from cute_kernels.gemm.blocks.operand import AsyncOperand, wait_for_copies
from cute_kernels.gemm.blocks.quantize.thread_groups import ThreadGroups
from cute_kernels.gemm.kernels.common import in_order
from cute_kernels.gemm.kernels.config import PART_DEPTH, RestageKernel
from cute_kernels.gemm.kernels.floats import parts_of

THREADS = 128


class Restage:
    def __init__(self, config: RestageKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        dtype = self.config.dtype
        written = "bfloat16" if self.config.splits else dtype
        return gmem.fake_tensor(dtype, 4), gmem.fake_tensor(written, 4)

    @cute.jit
    def __call__(self, x: cute.Tensor, out: cute.Tensor, stream: CUstream) -> None:
        groups = ThreadGroups.of(Int32(THREADS), self.grid(x))
        attributes = {"smem": self.config.smem_bytes, "use_pdl": self.config.arch == 90}
        arguments = x, out, groups
        launch(
            self.kernel, arguments, self.config.name, groups.count, THREADS, stream, **attributes
        )

    def grid(self, x: cute.Tensor) -> tuple[Index, ...]:
        return *x.shape[:2], *map(ceil_div, x.shape[2:], self.config.tile)

    @cute.kernel
    def kernel(self, x: cute.Tensor, out: cute.Tensor, groups: ThreadGroups) -> None:
        if const_expr(self.config.arch == 90):
            follow_previous_kernel()
        self.copy(x, out, groups.member(cute.arch.block_idx()[0], 0).cell)

    def copy(self, x: cute.Tensor, out: cute.Tensor, cell: Any) -> None:
        config, (*batch, down, along) = self.config, cell
        corner, upright = (down * config.tile[0], along * config.tile[1]), config.k_major
        matrices = gmem.matrices(x, (*in_order(2, 3, upright), 0, 1))
        operand = AsyncOperand(matrices, *in_order(*config.tile, upright), THREADS)
        tile = operand.allocate(SharedMemory(config.smem_bytes))
        operand.load(tile, (*in_order(*corner, upright), *batch))
        wait_for_copies()

        (lines, depth), lane = config.block, ptx.lane()
        line, k = (lane >> 2) * lines, (4 * ptx.warp() + (lane & 3)) * depth
        block = self.read(tile, line, k)
        line, k = line + corner[0], k + corner[1]
        if config.splits:
            k += 2 * (k & -PART_DEPTH)
        for i, words in enumerate(block):
            address = gmem.address_of(out, (*batch, line + i, k))
            exists = (line + i < out.shape[2]) & (k < out.shape[3])
            for part, vector in enumerate(_parts(words) if config.splits else [words]):
                ptx.store(address + 2 * PART_DEPTH * part, vector, when=exists)

    def read(self, tile: SmemTile, line: Index, k: Index) -> list[list[Int32]]:
        """The words of each line in a thread's block."""
        lines, depth = self.config.block
        if self.config.k_major:
            starts = range(0, depth, 4)
            return [
                [x for j in starts for x in _vector(tile, line + i, k + j)] for i in range(lines)
            ]
        columns = zip(*[_vector(tile, k + j, line) for j in range(depth)], strict=True)
        if tile.itemsize == 4:
            return [list(words) for words in columns]
        turned = ([_turned(words[j : j + 4]) for j in range(0, depth, 4)] for words in columns)
        return [list(words) for squares in turned for words in zip(*squares, strict=True)]


def _vector(tile: SmemTile, line: Index, offset: Index) -> list[Int32]:
    return ptx.load(tile.cols(offset, 16 // tile.itemsize).address_of(line, 0), Int32, 4)


def _turned(words: Any) -> list[Int32]:
    """The transpose of 4 x 4 bytes."""
    pairs = [[permute(words[i], words[i + 1], x) for i in (0, 2)] for x in (0x5140, 0x7362)]
    return [permute(low, high, x) for low, high in pairs for x in (0x5410, 0x7632)]


def _parts(words: list[Int32]) -> list[Any]:
    floats = [word.bitcast(Float32) for word in words]
    return list(zip(*[parts_of(floats[i : i + 2]) for i in range(0, len(words), 2)], strict=True))
