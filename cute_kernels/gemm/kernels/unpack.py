"""From a packed int4 weight to a 16-bit matrix, for a product that sums along its rows.

A CTA takes one strip in one step; `docs/int4.md` has those. A thread takes 16 columns of two rows.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, quotient
from cute_kernels.device.launch import launch
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.kernels.config import UnpackKernel
from cute_kernels.gemm.kernels.nibbles import Factors

THREADS = 64


class Unpack:
    def __init__(self, config: UnpackKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        return gmem.fake_tensor("int32", 3, align=4), gmem.fake_tensor(self.config.dtype, 2)

    @cute.jit
    def __call__(self, words: cute.Tensor, out: cute.Tensor, stream: CUstream) -> None:
        steps, strips, _ = words.shape
        arguments = words, out, Divisor.of(steps)
        launch(self.kernel, arguments, self.config.name, steps * strips, THREADS, stream)

    @cute.kernel
    def kernel(self, words: cute.Tensor, out: cute.Tensor, steps: Divisor) -> None:
        strip, step = steps.divmod(cute.arch.block_idx()[0])
        self.widen(words, out, step, strip)

    def widen(self, words: cute.Tensor, out: cute.Tensor, step: Index, strip: Index) -> None:
        def read(word: Index) -> Int32:
            return gmem.read(words, (step, strip, word))

        thread = cute.arch.thread_idx()[0]
        row, piece = thread >> 3, thread & 7
        codes = [read(128 * (piece >> 2) + 16 * row + 4 * q + (piece & 3)) for q in range(4)]
        group = quotient(16 * piece, self.config.group_size)
        rows = [read(256 + 16 * group + 2 * row + r) for r in (0, 1)]
        factors = Factors.of(out.element_type, rows)
        for i, eight in enumerate(zip(*map(factors.widened, codes), strict=True)):
            at = 16 * strip + row + 8 * (i % 2), BLOCK * step + 16 * piece + 8 * (i // 2)
            ptx.store(gmem.address_of(out, at), list(eight))
