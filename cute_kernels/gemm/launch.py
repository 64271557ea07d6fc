"""From a described GEMM call to its kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from cute_kernels.gemm import tiles
from cute_kernels.gemm.config import COUNTER_BYTES, Call, GemmKernel
from cute_kernels.gemm.cost import Choice
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu


def kernel_for(call: Call, choice: Choice) -> GemmKernel:
    seen = call.transposed if choice.swapped else call
    layouts = seen.a_k_major, seen.b_k_major, call.batched
    schedule = choice.swapped, choice.parts > 1
    return GemmKernel(
        call.dtype, call.out_dtype, *layouts, choice.tile, seen.out_layout, *schedule, call.epilogue
    )


def prepare(gpu: Gpu, call: Call) -> Callable[..., None]:
    """Gives `launch(a, b, out, alpha, beta, c, bias)`."""
    choice = tiles.choose(gpu, call)
    config, tile, sm_count = kernel_for(call, choice), choice.tile, gpu.sm_count
    kernel, names = compiler.load(config, gpu.target), config.extras
    tail_bytes = tile.cluster * (tile.warps * COUNTER_BYTES + choice.parts * tile.m * tile.n * 4)

    def launch(
        a: Tensor, b: Tensor, out: Tensor, alpha: float, beta: float, c: Tensor, bias: Tensor
    ) -> None:
        if not names:
            return kernel(a, b, out, sm_count, None)
        given = {"alpha": alpha, "beta": beta, "c": c, "bias": bias}
        if config.split:
            workspace = a.new_empty(choice.tails * tail_bytes, dtype=torch.uint8)
            given |= {"whole": choice.whole, "parts": choice.parts, "workspace": workspace}
        return kernel(a, b, out, sm_count, tuple([given[name] for name in names]))

    return launch
