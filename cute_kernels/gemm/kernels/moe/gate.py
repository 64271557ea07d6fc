"""An expert's gated activation on its own, and its gradient. A CTA has one row.

The gradient of a pair's weight is the dot product of the activation and its gradient. So the
backward needs no expert's output.
"""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, const_expr, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Index, select
from cute_kernels.device.launch import launch
from cute_kernels.device.smem import SharedMemory
from cute_kernels.gemm.kernels.activation import BACKWARDS
from cute_kernels.gemm.kernels.epilogue import FUNCTIONS
from cute_kernels.gemm.kernels.moe.config import CLAMP, GATE_FUNCTIONS, SHARPNESS, GateKernel
from cute_kernels.gemm.kernels.moe.rows import THREADS


class Gate:
    def __init__(self, config: GateKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[Any, ...]:
        config = self.config
        pre, inner, dpre = (gmem.fake_tensor(config.dtype, 2, 2 * config.piece) for _ in range(3))
        ends, *vectors = [
            gmem.fake_tensor(x, 1, 4) for x in ("int32", "int32", "float32", "float32")
        ]
        return pre, inner, ends, (dpre, *vectors) if config.backward else None

    @cute.jit
    def __call__(
        self,
        pre: cute.Tensor,
        inner: cute.Tensor,
        ends: cute.Tensor,
        gradient: Any,
        stream: CUstream,
    ) -> None:
        config, arguments = self.config, (pre, inner, ends, gradient)
        launch(
            self.kernel,
            arguments,
            config.name,
            pre.shape[0],
            THREADS,
            stream,
            smem=config.smem_bytes,
        )

    @cute.kernel
    def kernel(
        self, pre: cute.Tensor, inner: cute.Tensor, ends: cute.Tensor, gradient: Any
    ) -> None:
        row, piece = cute.arch.block_idx()[0], self.config.piece
        first, width = piece * cute.arch.thread_idx()[0], inner.shape[1]
        if row < gmem.read(ends, [ends.shape[0] - 1]):
            if const_expr(gradient is None):
                for col in cutlass.range(first, width, piece * THREADS, unroll=1):
                    self._forward(pre, inner, (row, col))
            else:
                pair, dot = gmem.read(gradient[1], [row]), Float32(0.0)
                weight = gmem.read(gradient[2], [pair])
                for col in cutlass.range(first, width, piece * THREADS, unroll=1):
                    dot += self._write_gradients((pre, inner, gradient[0]), weight, (row, col))
                self._write_sum(dot, gmem.address_of(gradient[3], [pair]))

    def _places(self, pre: cute.Tensor, at: tuple[Index, Index]) -> list[tuple[Index, Index]]:
        """Of the two pieces that hold some gates and their partners."""
        (row, col), piece = at, self.config.piece
        if self.config.interleaved:
            return [(row, 2 * col), (row, 2 * col + piece)]
        return [(row, col), (row, col + (pre.shape[1] >> 1))]

    def _read(self, pre: cute.Tensor, at: tuple[Index, Index]) -> list[tuple[Float32, Float32]]:
        first, second = (gmem.read_floats(pre, x, self.config.piece) for x in self._places(pre, at))
        if self.config.interleaved:
            first, second = (first + second)[::2], (first + second)[1::2]
        return list(zip(first, second, strict=True))

    def _factors(self, gate: Float32, up: Float32) -> tuple[Float32, Float32]:
        """The two whose product is the activation."""
        function = FUNCTIONS[GATE_FUNCTIONS[self.config.activation]]
        if self.config.activation != "clamped_swiglu":
            return function(gate), up
        gate = SHARPNESS * select(gate > CLAMP, Float32(CLAMP), gate)
        up = select(up > CLAMP, Float32(CLAMP), select(up < -CLAMP, Float32(-CLAMP), up))
        return function(gate) * (1 / SHARPNESS), up + 1.0

    def _through(self, gate: Float32, up: Float32, incoming: list[Float32]) -> list[Float32]:
        """From the gradients of the two factors."""
        backward = BACKWARDS[GATE_FUNCTIONS[self.config.activation]]
        if self.config.activation != "clamped_swiglu":
            return [backward(gate, incoming[0]), incoming[1]]
        of_gate = select(gate > CLAMP, Float32(0.0), backward(SHARPNESS * gate, incoming[0]))
        return [of_gate, select(cute.math.absf(up) > CLAMP, Float32(0.0), incoming[1])]

    def _forward(self, pre: cute.Tensor, inner: cute.Tensor, at: tuple[Index, Index]) -> None:
        factors = [self._factors(*pair) for pair in self._read(pre, at)]
        gmem.write_floats(inner, at, [x * y for x, y in factors])

    def _write_gradients(self, tensors: tuple, weight: Float32, at: tuple[Index, Index]) -> Float32:
        """Returns its share of the dot product."""
        (pre, inner, dpre), piece, dot = tensors, self.config.piece, Float32(0.0)
        activations, gradients = [], []
        for pair, incoming in zip(
            self._read(pre, at), gmem.read_floats(inner, at, piece), strict=True
        ):
            x, y = self._factors(*pair)
            dot = ptx.fma(x * y, incoming, dot)
            activations.append(x * y * weight)
            gradients += self._through(*pair, [incoming * weight * y, incoming * weight * x])
        gmem.write_floats(inner, at, activations)
        if not self.config.interleaved:
            gradients = gradients[::2] + gradients[1::2]
        for i, place in enumerate(self._places(pre, at)):
            gmem.write_floats(dpre, place, gradients[i * piece :][:piece])
        return dot

    def _write_sum(self, own: Float32, address: Any) -> None:
        cute.arch.sync_warp()
        for distance in 1, 2, 4, 8, 16:
            own += cute.arch.shuffle_sync_bfly(own, distance)
        buffer = SharedMemory(self.config.smem_bytes).take(self.config.smem_bytes)
        ptx.store(buffer + 4 * ptx.warp(), [own], when=ptx.lane() == 0)
        cute.arch.sync_threads()
        total = sum(ptx.load(buffer, Float32, THREADS // 32), Float32(0.0))
        ptx.store(address, [total], when=cute.arch.thread_idx()[0] == 0)
