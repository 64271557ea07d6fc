"""Turns queries and keys by tables that have a row for each token. Memory bandwidth is the limit.

A pair has an element in each half of a head, and each element has a cosine and a sine of its own:

    y1 = x1 cos1 - x2 sin1      y2 = x2 cos2 + x1 sin2

A thread takes one piece of both halves of a head. A CTA has all heads of a token, so they find its
rows of the tables in L1.
"""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from cute_kernels.attention.kernels.config import TurnKernel
from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Divisor, Index, quotient
from cute_kernels.device.launch import launch

THREADS = 128


class Turn:
    def __init__(self, config: TurnKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        def some(rank: int, count: int) -> tuple[Any, ...]:
            return tuple(gmem.fake_tensor(self.config.dtype, rank, 2) for _ in range(count))

        return *some(4, 4), some(3, 2)

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        q_out: cute.Tensor,
        k_out: cute.Tensor,
        tables: tuple,
        stream: CUstream,
    ) -> None:
        batch, _, length, dim = q.shape
        pieces = Divisor.of(quotient(dim, 2 * self.config.piece))
        tables = gmem.broadcast(tables[0]), gmem.broadcast(tables[1])
        arguments = (q, q_out), (k, k_out), tables, Divisor.of(length), pieces
        launch(self.kernel, arguments, self.config.name, batch * length, THREADS, stream)

    @cute.kernel
    def kernel(self, q: tuple, k: tuple, tables: tuple, length: Divisor, pieces: Divisor) -> None:
        token = length.divmod(cute.arch.block_idx()[0])
        task, heads = Int32(cute.arch.thread_idx()[0]), q[0].shape[1]
        while task < (heads + k[0].shape[1]) * pieces.value:
            head, piece = pieces.divmod(task)
            if head < heads:
                self.turn(q, tables, token, head, piece)
            else:
                self.turn(k, tables, token, head - heads, piece)
            task += THREADS

    def turn(self, sides: tuple, tables: tuple, token: Any, head: Index, piece: Index) -> None:
        (x, out), (batch, position), size = sides, token, self.config.piece
        cols = [size * piece, size * piece + (x.shape[3] >> 1)]
        halves = [gmem.read_floats(x, (batch, head, position, col), size) for col in cols]
        cos, sin = ([gmem.read_floats(y, (*token, col), size) for col in cols] for y in tables)
        for i, col in enumerate(cols):
            # The gradient is the transpose: it takes the partner's sine, and the other sign.
            sines, sign = (sin[1 - i], 1 - 2 * i) if self.config.backward else (sin[i], 2 * i - 1)
            terms = zip(halves[i], cos[i], halves[1 - i], sines, strict=True)
            values = [ptx.fma(own, c, other * s * float(sign)) for own, c, other, s in terms]
            gmem.write_floats(out, (batch, head, position, col), values)
