"""The kernels of one forward call."""

from collections.abc import Callable

from torch import Tensor

from cute_kernels.attention import heuristics, walk_launch
from cute_kernels.attention.decode import launch as decode
from cute_kernels.attention.kernels.config import ForwardKernel, padded_dim
from cute_kernels.attention.kernels.decode.config import EXTRAS, Cache
from cute_kernels.attention.kernels.params import OPEN, Extras, Window
from cute_kernels.runtime import compiler, overrides
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.plans import dtype_name

# From here on the decode kernels win, which pack heads into a tile and split the keys.
SHORT_QUERY, LONG_KEYS = 16, 512


def prepare(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, window: Window, extras: Extras
) -> Callable[..., None]:
    """Gives `launch(q, k, v, out, lse, scale, extras)` for these shapes and kinds of extras."""
    (batch, q_len, heads, dim), (_, k_len, _, v_dim) = q.shape, v.shape
    dim, v_dim, features = padded_dim(dim), padded_dim(v_dim), walk_launch.features_of(gpu, extras)
    if q_len <= SHORT_QUERY and k_len >= LONG_KEYS and set(extras.names) <= set(EXTRAS):
        return _prepare_decode(gpu, q, k, v, window, extras)
    if extras.cu_seqlens_q is not None:
        batch = max(len(extras.cu_seqlens_q) - 1, 1)
        q_len, k_len = -(-q_len // batch), -(-k_len // batch)
    if window.left < OPEN:
        k_len = min(k_len, window.left + window.right + 1)
    causal = window.right == 0 and window.left >= k_len
    tile = heuristics.choose_forward_tile(
        gpu, dim, v_dim, q_len, k_len, heads * batch, causal, features
    )
    tile = overrides.pick(tile, heuristics.all_forward_tiles(gpu, dim, v_dim, features))
    config = ForwardKernel(dtype_name(q.dtype), dim, v_dim, tile, features)
    kernel, numbers = compiler.load(config, gpu.target), (tuple(window), gpu.sm_count)
    complete = walk_launch.prepare(
        gpu, q, k, window, extras, (tile.queries, tile.keys), forward=True
    )

    def launch(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        extras: Extras | None,
    ) -> None:
        aux = extras and features.pick(complete(extras))
        kernel((q, k, v), out, lse, scale, *numbers, aux)

    return launch


def _prepare_decode(
    gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, window: Window, extras: Extras
) -> Callable[..., None]:
    cache = Cache()
    launch = decode.prepare(gpu, q, k, v, window, cache, extras)
    return lambda *arguments: launch(*arguments[:-1], cache, 0, arguments[-1])
