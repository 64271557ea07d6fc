"""Between tokens and their pairs' rows. A thread has one piece of a token, for all its pairs."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, ceil_div, maximum, quotient, select
from cute_kernels.device.launch import launch
from cute_kernels.gemm.kernels.moe.config import CombineKernel, SpreadKernel

THREADS, IN_FLIGHT = 128, 4


class Pass:
    def __init__(self, config: SpreadKernel | CombineKernel) -> None:
        self.config: Any = config

    def launch(self, kernel: Any, arguments: tuple, tokens: cute.Tensor, stream: CUstream) -> None:
        ctas = tokens.shape[0] * ceil_div(tokens.shape[1], THREADS * self.config.piece)
        launch(kernel, arguments, self.config.name, ctas, THREADS, stream)

    def place(self, tokens: cute.Tensor) -> tuple[Index, Index]:
        """This thread's token and column."""
        cta, across = (
            cute.arch.block_idx()[0],
            ceil_div(tokens.shape[1], THREADS * self.config.piece),
        )
        token = quotient(cta, across)
        return token, (
            (cta - token * across) * THREADS + cute.arch.thread_idx()[0]
        ) * self.config.piece


def _slots(slots: cute.Tensor, token: Index, first: Index) -> list[Int32]:
    choices = [first + i for i in range(IN_FLIGHT)]
    return [select(i < slots.shape[1], gmem.read(slots, (token, i)), -1) for i in choices]


class Spread(Pass):
    def arguments(self) -> tuple[Any, ...]:
        tokens, rows = (gmem.fake_tensor("uint8", 2, self.config.piece) for _ in range(2))
        return tokens, gmem.fake_tensor("int32", 2, 4), rows

    @cute.jit
    def __call__(
        self, tokens: cute.Tensor, slots: cute.Tensor, rows: cute.Tensor, stream: CUstream
    ) -> None:
        self.launch(self.kernel, (tokens, slots, rows), tokens, stream)

    @cute.kernel
    def kernel(self, tokens: cute.Tensor, slots: cute.Tensor, rows: cute.Tensor) -> None:
        token, col = self.place(tokens)
        if col < tokens.shape[1]:
            piece = self._load(gmem.address_of(tokens, (token, col)))
            for first in cutlass.range(0, slots.shape[1], IN_FLIGHT, unroll=1):
                self._copy(piece, rows, _slots(slots, token, first), col)

    def _load(self, address: Int64) -> list[Any]:
        size = self.config.piece
        return (
            ptx.load(address, Int32, size // 4)
            if size >= 4
            else [ptx.load_unsigned(address, 8 * size)]
        )

    def _copy(self, piece: list[Any], rows: cute.Tensor, slots: list[Int32], col: Index) -> None:
        for slot in slots:
            address, size = gmem.address_of(rows, (slot, col)), self.config.piece
            if size >= 4:
                ptx.store(address, piece, when=slot >= 0)
            else:
                ptx.asm(f"st.global.u{8 * size} [$0], $1;", [address, *piece], when=slot >= 0)


class Combine(Pass):
    """In fp32, and in the order of the token's choices."""

    def arguments(self) -> tuple[Any, ...]:
        config = self.config
        rows, tokens = (gmem.fake_tensor(config.dtype, 2, 2 * config.piece) for _ in range(2))
        weights = gmem.fake_tensor(config.weights_dtype, 2, 2) if config.weights_dtype else None
        return rows, gmem.fake_tensor("int32", 2, 4), weights, tokens

    @cute.jit
    def __call__(
        self,
        rows: cute.Tensor,
        slots: cute.Tensor,
        weights: Any,
        tokens: cute.Tensor,
        stream: CUstream,
    ) -> None:
        self.launch(self.kernel, (rows, slots, weights, tokens), tokens, stream)

    @cute.kernel
    def kernel(
        self, rows: cute.Tensor, slots: cute.Tensor, weights: Any, tokens: cute.Tensor
    ) -> None:
        token, col = self.place(tokens)
        if col < tokens.shape[1]:
            sums = [Float32(0.0)] * self.config.piece
            for first in cutlass.range(0, slots.shape[1], IN_FLIGHT, unroll=1):
                sums = self._added(sums, (rows, slots, weights), (token, col), first)
            gmem.write_floats(tokens, (token, col), sums)

    def _added(self, sums: list[Float32], tensors: tuple, at: tuple, first: Index) -> list[Float32]:
        """A foreign pair reads the first row, and drops it."""
        (rows, slots, weights), (token, col) = tensors, at
        own = _slots(slots, token, first)
        pieces = [
            gmem.read_floats(rows, (maximum(slot, 0), col), self.config.piece) for slot in own
        ]
        for i, (slot, piece) in enumerate(zip(own, pieces, strict=True)):
            weight = Float32(1.0) if weights is None else gmem.read(weights, (token, first + i))
            sums = [_add_if(slot >= 0, x, weight, y) for x, y in zip(piece, sums, strict=True)]
        return sums


def _add_if(condition: Flag, x: Float32, weight: Float32, total: Float32) -> Float32:
    return select(condition, ptx.fma(x, weight, total), total)
