"""The smallest program that the compiler accepts: out = factor * x, on fp32 vectors."""

from dataclasses import dataclass

import cutlass
from cutlass import cute

from cute_kernels.device.launch import launch

THREADS = 128


@dataclass(frozen=True)
class ScaleKernel:
    factor: int = 2
    table_size: int = 0  # Floats in an array indexed at run time, which must live in local memory.

    program = f"{__name__}:Scale"
    name = "scale"
    smem_bytes = 0


class Scale:
    def __init__(self, config):
        self.config = config

    def arguments(self):
        shape = (cute.sym_int(),)
        return tuple(cute.runtime.make_fake_compact_tensor(cutlass.Float32, shape) for _ in "xy")

    @cute.jit
    def __call__(self, x, out, stream):
        blocks = cute.ceil_div(x.shape[0], THREADS)
        launch(self.kernel, (x, out), self.config.name, ctas=blocks, threads=THREADS, stream=stream)

    @cute.kernel
    def kernel(self, x, out):
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        if index < x.shape[0]:
            value = x[index]
            if cutlass.const_expr(self.config.table_size):
                table = cute.make_rmem_tensor(self.config.table_size, cutlass.Float32)
                table.fill(value)
                table[x.shape[0] % self.config.table_size] = 0.0
                value = table[index % self.config.table_size]
            out[index] = value * self.config.factor
