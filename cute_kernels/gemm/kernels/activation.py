"""An activation and its derivative, on every architecture. Memory bandwidth is the limit.

    y = f(x)              dx = dy f'(x)
    y = f(gate) up        dgate = dy up f'(gate)      dup = dy f(gate)

A thread takes 16 bytes of a row of `y`, or one element where rows are not aligned.
"""

import math
from collections.abc import Sequence
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint64, cute

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import select
from cute_kernels.device.launch import launch
from cute_kernels.gemm.kernels.config import GATES, ActivationKernel
from cute_kernels.gemm.kernels.epilogue import FUNCTIONS, sigmoid

THREADS = 256

Values = Sequence[Float32]


def _through_relu(x: Float32, dy: Float32) -> Float32:
    """A choice, not a product: no NaN passes a closed unit. `x` may as well be the output."""
    return select(x <= 0.0, Float32(0.0), dy)


def _through_silu(x: Float32, dy: Float32) -> Float32:
    s = sigmoid(x)
    return dy * s * (1.0 + x * (1.0 - s))


def _through_gelu(x: Float32, dy: Float32) -> Float32:
    cdf = 0.5 + 0.5 * cute.math.erf(x * math.sqrt(0.5))
    density = ptx.exp2(x * x * (-0.5 * math.log2(math.e))) * (1 / math.sqrt(2 * math.pi))
    return dy * (cdf + x * density)


def _through_gelu_tanh(x: Float32, dy: Float32) -> Float32:
    """The function is `x * sigmoid(u)`, with `u` a cubic."""
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear * (x * x)
    s = sigmoid(x * (linear + cubic))
    return dy * (s + s * (1.0 - s) * x * (linear + 3.0 * cubic))


BACKWARDS = {
    "relu": _through_relu,
    "silu": _through_silu,
    "gelu": _through_gelu,
    "gelu_tanh": _through_gelu_tanh,
}


class Program:
    """Its tensors are `x`, then `y` or `dy`, then in a backward `dx`."""

    def __init__(self, config: ActivationKernel) -> None:
        self.config = config
        self.itemsize = gmem.DTYPES[config.dtype].width // 8
        self.width = 16 // self.itemsize if config.vectors else 1
        self.gated = config.activation in GATES
        name = GATES.get(config.activation, config.activation)
        self.function, self.backward = FUNCTIONS[name], BACKWARDS[name]

    def arguments(self) -> tuple[Any, ...]:
        count, align = 2 + self.config.backward, self.width * self.itemsize
        return tuple(gmem.fake_tensor(self.config.dtype, 2, align) for _ in range(count))

    def launch(self, kernel: Any, tensors: Sequence[cute.Tensor], stream: CUstream) -> None:
        per_block = THREADS * self.width
        blocks = Int32((_count(tensors[1]) + (per_block - 1)) // per_block)
        launch(
            kernel,
            tensors,
            self.config.name,
            ctas=blocks,
            threads=THREADS,
            stream=stream,
            min_blocks_per_mp=1,
        )

    def index(self) -> Int64:
        """Of this thread's first element in `y`."""
        thread = Int64(cute.arch.block_idx()[0]) * THREADS + cute.arch.thread_idx()[0]
        return thread * self.width

    def sources(self, index: Int64, y: cute.Tensor) -> list[Int64]:
        """The indices in `x` of what gives that element: itself, or its gate and its up."""
        if not self.gated:
            return [index]
        columns = Int64(y.shape[1])
        gate = index + Int64(Uint64(index) // Uint64(columns)) * columns
        return [gate, gate + columns]

    def at(self, tensor: cute.Tensor, index: Int64) -> cute.Tensor:
        address = Int64(tensor.iterator.toint()) + index * self.itemsize
        size = self.width * self.itemsize
        pointer = cute.make_ptr(
            tensor.element_type, address, cute.AddressSpace.gmem, assumed_align=size
        )
        return cute.make_tensor(pointer, cute.make_layout(self.width))

    def load(self, tensor: cute.Tensor, index: Int64) -> Values:
        values = self.at(tensor, index).load().to(Float32)
        return [values[j] for j in range(self.width)]

    def store(self, tensor: cute.Tensor, index: Int64, values: Values) -> None:
        registers = cute.make_rmem_tensor(self.width, Float32)
        for j, value in enumerate(values):
            registers[j] = value
        self.at(tensor, index).store(registers.load().to(tensor.element_type))


class Forward(Program):
    @cute.jit
    def __call__(self, x: cute.Tensor, y: cute.Tensor, stream: CUstream) -> None:
        self.launch(self.kernel, (x, y), stream)

    @cute.kernel
    def kernel(self, x: cute.Tensor, y: cute.Tensor) -> None:
        index = self.index()
        if index < _count(y):
            _forward(self, x, y, index)


class Backward(Program):
    @cute.jit
    def __call__(self, x: cute.Tensor, dy: cute.Tensor, dx: cute.Tensor, stream: CUstream) -> None:
        self.launch(self.kernel, (x, dy, dx), stream)

    @cute.kernel
    def kernel(self, x: cute.Tensor, dy: cute.Tensor, dx: cute.Tensor) -> None:
        index = self.index()
        if index < _count(dy):
            _backward(self, x, dy, dx, index)


class Apart(Program):
    """The gate and what it multiplies are two tensors."""

    def arguments(self) -> tuple[Any, ...]:
        def some(count: int) -> tuple[Any, ...]:
            align = self.width * self.itemsize
            return tuple(gmem.fake_tensor(self.config.dtype, 2, align) for _ in range(count))

        return *some(1), some(1 + self.config.backward), some(1 + self.config.backward)

    @cute.jit
    def __call__(self, gate: cute.Tensor, others: tuple, results: tuple, stream: CUstream) -> None:
        self.launch(self.kernel, (others, gate, results), stream)

    @cute.kernel
    def kernel(self, others: tuple, gate: cute.Tensor, results: tuple) -> None:
        index = self.index()
        if index < _count(gate):
            _apart(self, (gate, *others), results, index)


def _apart(program: Program, inputs: Sequence[Any], results: Sequence[Any], index: Int64) -> None:
    gate, up, *incoming = (program.load(x, index) for x in inputs)
    program.store(results[-1], index, _times([*map(program.function, gate)], [up, *incoming][-1]))
    if incoming:
        program.store(results[0], index, [*map(program.backward, gate, _times(incoming[0], up))])


def _forward(program: Program, x: cute.Tensor, y: cute.Tensor, index: Int64) -> None:
    inputs = [program.load(x, source) for source in program.sources(index, y)]
    values = [program.function(value) for value in inputs[0]]
    program.store(y, index, _times(values, inputs[1]) if program.gated else values)


def _backward(
    program: Program, x: cute.Tensor, dy: cute.Tensor, dx: cute.Tensor, index: Int64
) -> None:
    sources = program.sources(index, dy)
    inputs, incoming = [program.load(x, source) for source in sources], program.load(dy, index)
    if program.gated:
        program.store(dx, sources[1], _times(incoming, list(map(program.function, inputs[0]))))
        incoming = _times(incoming, inputs[1])
    program.store(dx, sources[0], list(map(program.backward, inputs[0], incoming)))


def _count(matrix: cute.Tensor) -> Int64:
    return Int64(matrix.shape[0]) * Int64(matrix.shape[1])


def _times(left: Values, right: Values) -> Values:
    return [x * y for x, y in zip(left, right, strict=True)]
