"""A decode call as the kernel sees it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Constexpr, Float32, Int32, cute

from cute_kernels.attention.decode.config import Cache, DecodeKernel
from cute_kernels.attention.decode.formats import format_of
from cute_kernels.attention.decode.streams import Streams
from cute_kernels.attention.decode.tokens import Pages
from cute_kernels.attention.extras import Window
from cute_kernels.attention.mask import Padding
from cute_kernels.attention.problem import fake_numbers
from cute_kernels.attention.score import changes_of
from cute_kernels.attention.softmax import Scale
from cute_kernels.device import gmem
from cute_kernels.device.integers import Divisor, ceil_div

_KINDS = Cache(("int32", 1), ("int32", 2), *[("float32", 4)] * 2, *[("int8", 4)] * 2)


class Tensors(NamedTuple):
    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    parts: cute.Tensor  # (slots, heads, tokens, the output and then peak, total, exponent)
    owners: cute.Tensor  # each sequence's first and last stream


def fake_cache(names: tuple[str, ...]) -> tuple[cute.Tensor, ...] | None:
    kinds = [getattr(_KINDS, name) for name in names]
    return tuple(gmem.fake_tensor(dtype, rank, align=1) for dtype, rank in kinds) or None


def fake_arguments(config: DecodeKernel) -> tuple[Any, ...]:
    dtypes = config.dtype, config.cache_dtype, config.cache_dtype, "float32"
    q, k, v, parts = (gmem.fake_tensor(dtype, 4) for dtype in dtypes)
    *numbers, extras = fake_numbers(config.features)
    owners = gmem.fake_tensor("int32", 2)
    return (q, k, v), parts, owners, *numbers, fake_cache(config.cache), extras


@dataclass(frozen=True)
class Problem:
    tensors: Tensors
    streams: Streams
    pages: Pages
    padding: Padding | None
    format: Any
    scale: Scale
    changes: tuple[Any, ...]
    group: Divisor  # query heads for each KV head
    tiles_of_head: Divisor
    tiles: Divisor  # of all heads
    config: Constexpr[DecodeKernel]

    @staticmethod
    def of(
        config: DecodeKernel,
        tensors: Tensors,
        scale: Float32,
        window: Window,
        added: Int32,
        given: Any,
        picked: Any,
    ) -> "Problem":
        (batch, q_len, heads, _), (pages, page_size, kv_heads, _) = tensors.q.shape, tensors.k.shape
        cache = Cache(**dict(zip(config.cache, given or (), strict=True)))
        capacity = page_size * (1 if cache.page_table is None else cache.page_table.shape[1])
        count, group = tensors.parts.shape[0] - batch, heads // kv_heads
        tiles = ceil_div(q_len * group, 16 * config.warps)
        extras = config.features.restore(picked)
        split_scale, changes = changes_of(extras, scale, by_keys=False)
        return Problem(
            tensors,
            Streams(
                cache.lengths,
                added,
                capacity,
                batch,
                q_len,
                window,
                Divisor.of(count),
                config.keys,
            ),
            Pages(cache.page_table, Divisor.of(page_size), pages),
            None if extras.kv_valid is None else Padding(None, extras.kv_valid, False),
            format_of(config, cache),
            split_scale,
            changes,
            Divisor.of(group),
            Divisor.of(tiles),
            Divisor.of(tiles * kv_heads),
            config,
        )
