"""One step of continuous batching, as `flash_attention_kvcache` takes it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cute_kernels.attention.kvcache import flash_attention_kvcache
from cute_kernels.gemm.blocks.sizes import ceil_div

# The model's arguments that a `Step` replaces. Releases differ in the names of the bounds.
REPLACED = frozenset(
    ["cache", "block_table", "read_index", "write_index", "cu_seq_lens_q", "cu_seq_lens_k"]
    + [f"max_{length}_{side}" for length in ("length", "seqlen") for side in "qk"]
)


@dataclass(frozen=True, eq=False)
class Step:
    cache: Any  # transformers' `PagedAttentionCache`, with all layers in one group
    offsets: Tensor  # of each request's tokens
    lengths: Tensor  # cached before the step
    table: Tensor
    written: set[int] = field(default_factory=set)  # layers

    # The layers' caches may be views of one buffer, which a compiled graph cannot write in place.
    @torch.compiler.disable
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Appends to the layer's pages and attends to them. Tensors are (tokens, heads, dim)."""
        if layer in self.written:
            raise ValueError(
                f"layer {layer} attends twice in a step, but continuous batching caches only one "
                "key and value for each of its tokens; use generate() for this model"
            )
        self.written.add(layer)
        return flash_attention_kvcache(
            q,
            *_pages(self.cache, layer),
            self.lengths,
            k=k,
            v=v,
            page_table=self.table,
            cu_seqlens_q=self.offsets,
            **options,
        )


@torch.compiler.disable
def step_of(arguments: dict[str, Any]) -> Step:
    """From what transformers passes to the model. No value is read on the host."""
    cache, offsets = arguments["cache"], arguments["cu_seq_lens_q"]
    key_offsets = _of_the_group(arguments["cu_seq_lens_k"])
    if arguments["block_table"] is not None:
        (table,) = arguments["block_table"]
    else:
        (read,), (written,) = arguments["read_index"], arguments["write_index"]
        longest = _of_the_group(arguments.get("max_length_k") or arguments["max_seqlen_k"])
        table = _table(read if len(read) else written, key_offsets, longest, page_size(cache))
    return Step(cache, offsets, (key_offsets - offsets).diff(), table)


def page_size(cache: Any) -> int:
    return _pages(cache, 0)[0].shape[1]


def _table(slots: Tensor, offsets: Tensor, longest: int, size: int) -> Tensor:
    """`slots` has a row of the cache for every key. Pages past a length are never looked up."""
    firsts = size * torch.arange(ceil_div(longest, size), device=slots.device)
    keys = (offsets[:-1, None] + firsts).clamp(max=len(slots) - 1)
    return (slots[keys] // size).int()


def _of_the_group(value: Any) -> Any:
    return value["full_attention"] if isinstance(value, dict) else value


def _pages(cache: Any, layer: int) -> tuple[Tensor, Tensor]:
    """Views of the keys and the values, as (pages, page size, heads, dim)."""
    if hasattr(cache, "layer_to_allocator"):
        return cache.layer_to_allocator[layer].get_cache_for_block_table(layer)
    place, shape = cache.layer_index_to_group_indices[layer][1], (-1, cache.block_size)
    return cache.key_cache[place].unflatten(0, shape), cache.value_cache[place].unflatten(0, shape)
