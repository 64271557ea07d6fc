"""Layers whose indexer picks the keys of each query, and passes them as `indices`.

As in eager attention, a query sees the keys that it names and its mask allows, each of them once.
"""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cute_kernels.attention.block_mask.api import prepare_mask
from cute_kernels.attention.kvcache import flash_attention_kvcache
from cute_kernels.integrations.transformers.masks import Mask
from cute_kernels.runtime.dispatch import autocast

# Under a mask the queries share one pass over all keys. By indices each reads its own, scattered.
KEYS_PER_INDEX = 2


def checked_mask(
    module: nn.Module, query: Tensor, key: Tensor, given: Mask | Tensor | None, indices: Any
) -> Tensor | None:
    """What the layer's mask says besides `indices`, as (batch, heads or 1, queries, keys)."""
    layer, rows = type(module), (query.shape[0], query.shape[2])
    is_integer = isinstance(indices, Tensor) and indices.dtype in (torch.int32, torch.int64)
    if not is_integer or indices.ndim != 3 or indices.shape[:2] != rows:
        raise ValueError(
            f"{layer.__name__} passes indices that are no int32 or int64 tensor of (batch, "
            f'queries, n), starting with {rows}; use attn_implementation="eager" for this model'
        )
    if isinstance(given, Mask):
        raise ValueError(
            f'{layer.__name__} passes indices with a mask that is no tensor, which "cute_kernels" '
            'cannot combine; use attn_implementation="eager" for this model'
        )
    if given is None or _mask_repeats_indices(layer):
        return None
    return given[(None,) * (4 - given.ndim)].expand(rows[0], -1, rows[1], key.shape[2])


def is_worth_gathering(
    qkv: tuple[Tensor, Tensor, Tensor], given: Tensor | None, indices: Tensor, sinks: Tensor | None
) -> bool:
    """Whether `gathered` can serve the call, and reads fewer keys than a mask would."""
    query, key, _ = qkv
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (*qkv, sinks)):
        return False
    if given is not None and (given.dtype != torch.bool or given.shape[1] != 1):
        return False
    return 0 < KEYS_PER_INDEX * query.shape[2] * indices.shape[2] <= key.shape[2]


def gathered(
    qkv: tuple[Tensor, Tensor, Tensor], visible: Tensor | None, indices: Tensor, **scores: Any
) -> Tensor:
    """Reads only the named keys. Gives (batch, seq, heads, dim)."""
    q, k, v = (autocast(x).transpose(1, 2) for x in qkv)
    indices = indices.sort().values
    dropped = indices == pad(indices[..., :-1], (1, 0), value=-1)  # the kernel counts repeats
    if visible is not None:  # a query with few keys fills its top-k with hidden ones
        dropped |= ~visible[:, 0].gather(2, indices.clamp(0, k.shape[1] - 1).long())
    named = indices.masked_fill(dropped, -1)
    return flash_attention_kvcache(q, k, v, k.shape[1], indices=named, **scores)


def as_mask(given: Tensor | None, indices: Tensor, k_len: int) -> Mask | Tensor:
    """`given`, with the keys that a query does not name hidden too."""
    batch, q_len, _ = indices.shape
    columns = indices.masked_fill((indices < 0) | (indices >= k_len), k_len).long()
    named = indices.new_zeros((batch, q_len, k_len + 1), dtype=torch.bool)
    visible = named.scatter_(2, columns, True)[:, None, :, :k_len]
    if given is not None and given.is_floating_point():
        return given.masked_fill(~visible, -math.inf)
    if given is not None:
        visible = visible & given.bool()
    shape = batch, 1, q_len, k_len
    if visible.shape[1:3] == (1, 1):
        return Mask(shape, kv_valid=visible[:, 0, 0].contiguous())
    return Mask(shape, attn_mask=prepare_mask(visible))


@torch.compiler.assume_constant_result
def _mask_repeats_indices(layer: type) -> bool:
    """That function's mask is additive, and only its values would tell it from a bias."""
    forward: Any = getattr(layer, "forward", None)
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and "build_attention_mask_from_topk" in code.co_names
