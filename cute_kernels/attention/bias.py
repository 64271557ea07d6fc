"""A bias's way to the kernels that load it in tiles, and the launches for its gradient."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cute_kernels.attention.heuristics.backward import bias_parts
from cute_kernels.attention.kernels.backward.config import BiasGradientKernel, TinyBackwardKernel
from cute_kernels.attention.kernels.config import BIAS_COLUMNS
from cute_kernels.attention.kernels.params import Options
from cute_kernels.gemm.blocks.sizes import ceil_div, round_up
from cute_kernels.runtime import compiler
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.staging import has_aligned_rows


def with_aligned_bias(options: Options) -> Options:
    """As `kernels.bias.tiles` takes it. A copy holds no element twice that the bias holds once."""
    bias = options.bias
    if 0 in bias.stride():
        sizes = [size if step else 1 for size, step in zip(bias.shape, bias.stride(), strict=True)]
        bias = bias.as_strided(sizes, bias.stride())
    *rows, keys = bias.shape
    if keys == 1:
        bias = bias.new_empty((*rows, BIAS_COLUMNS)).copy_(bias)[..., :1]
    elif not has_aligned_rows(bias):
        bias = bias.new_empty((*rows, round_up(keys, 8)))[..., :keys].copy_(bias)
    return options if bias is options.bias else options._replace(bias=bias)


def prepare_gradient(
    gpu: Gpu, config: BiasGradientKernel, scores: tuple[int, ...]
) -> Callable[..., None]:
    """Gives `launch(inputs, statistics, dbias, numbers, options)`, for about so many `scores`."""
    kernel, pick = compiler.load(config, gpu.target), config.features.picker
    tile, ctas = (1, 1, config.tile.held, config.tile.passing), _ctas(gpu, config)
    tiles = tuple(map(ceil_div, scores, tile))

    def launch(inputs: Any, statistics: Tensor, dbias: Tensor, numbers: Any, options: Any) -> None:
        batch, heads, queries, keys = shape = dbias.shape
        parts = bias_parts(tiles, (batch == 1, heads == 1, queries == 1, keys == 1), ctas)
        sides = queries if queries > 1 else tile[2], keys if keys > 1 else tile[3]
        is_direct = parts == 1 and sides == shape[2:]
        sums = statistics.new_empty((0 if is_direct else parts * batch, heads, *sides))
        kernel(inputs, statistics, (sums, dbias), numbers, pick(options))
        if not is_direct:
            dbias.copy_(sums.unflatten(0, (parts, batch)).sum_to_size(shape))

    return launch


def prepare_tiny(
    gpu: Gpu, config: TinyBackwardKernel, batch: int, heads: int
) -> Callable[..., None]:
    """As the kernel, but its last gradient is `dbias` alone."""
    kernel = compiler.load(config, gpu.target)
    shared = bias_parts((batch, heads), (True, False), _ctas(gpu, config))

    def launch(inputs: Any, statistics: Tensor, gradients: Any, numbers: Any, aux: Any) -> None:
        *others, dbias = gradients
        q_len, k_len = (x.shape[1 + numbers[-1]] for x in inputs[:2])
        shape = shared if len(dbias) == 1 else batch, heads, q_len, k_len
        is_direct = shape == dbias.shape
        sums = statistics.new_empty((0, 0, 0, 0) if is_direct else shape)
        kernel(inputs, statistics, (*others, sums, dbias), numbers, aux)
        if not is_direct:
            dbias.copy_(sums.sum_to_size(dbias.shape))

    return launch


def _ctas(gpu: Gpu, config: BiasGradientKernel | TinyBackwardKernel) -> int:
    """That run at once."""
    fitting = config.threads_per_sm // (32 * config.tile.warps), gpu.smem_limit // config.smem_bytes
    return gpu.sm_count * min(fitting)
