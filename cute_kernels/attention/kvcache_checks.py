"""The checks of a `flash_attention_kvcache` call. They also run on fake tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from cute_kernels.attention.kernels.config import MAX_DIM, MAX_LATENT_DIM, MAX_ROWS
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import OPEN, Options
from cute_kernels.attention.options import KINDS, check_broadcast, check_kind
from cute_kernels.reference.kvcache import capacity_of, is_per_token
from cute_kernels.reference.quantize import LARGEST
from cute_kernels.runtime.checks import check_operands
from cute_kernels.runtime.staging import layout_of

FACTORS = Cache._fields[2:]  # the scales and zero points
_INDICES = (torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Operands(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None


def validate(operands: Operands, cache: Cache, options: Options) -> None:
    """Packed tokens come as a batch of one."""
    q, k_cache, v_cache, k, v = operands
    check_operands(q=q)
    check_kind("k_cache", k_cache, q, (q.dtype, *LARGEST))
    check_kind("v_cache", v_cache, q, (k_cache.dtype,))
    check_shapes(q, k_cache, v_cache)
    _check_places(q, k_cache, cache, batch_of(q, options.cu_seqlens_q))
    _check_factors("k", q, k_cache, cache.k_scale, cache.k_zero)
    _check_factors("v", q, v_cache, cache.v_scale, cache.v_zero)
    if k is None or v is None:
        return
    check_operands(q=q, k=k, v=v)
    _check_new("k", k, q, k, k_cache, cache.k_scale, cache.k_zero)
    _check_new("v", v, q, k, v_cache, cache.v_scale, cache.v_zero)


def batch_of(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1


def is_latent(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether the values are the keys' leading columns, in the same memory."""
    if k_cache.ndim != 4 or k_cache.untyped_storage() is not v_cache.untyped_storage():
        return False
    leading = layout_of(k_cache[..., : v_cache.shape[-1]])
    return k_cache.storage_offset() == v_cache.storage_offset() and leading.same_as(
        layout_of(v_cache)
    )


def check_packed(operands: Operands, cu_seqlens_q: Tensor, out: Tensor | None) -> None:
    q, _, _, k, v = operands
    check_kind("cu_seqlens_q", cu_seqlens_q, q, KINDS["integers"].dtypes)
    if cu_seqlens_q.ndim != 1 or cu_seqlens_q.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens_q has shape {tuple(cu_seqlens_q.shape)}; it must be (sequences + 1,)"
        )
    for name, x in ("q", q), ("k", k), ("v", v), ("out", out):
        if x is not None and (x.ndim != 3 or x.shape[0] != q.shape[0]):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; with cu_seqlens_q it must be "
                f"(tokens, heads, dim){', with the tokens of q' * (name != 'q')}"
            )


def check_tree(tree_mask: Tensor, q: Tensor) -> None:
    """`q` is as the caller gave it, packed or not."""
    check_kind("tree_mask", tree_mask, q, KINDS["flags"].dtypes)
    shape, square = tuple(tree_mask.shape), (q.shape[1], q.shape[1])
    if q.ndim == 3 and (len(shape) != 2 or shape[0] != q.shape[0]):
        wanted = f"(tokens, max_seqlen_q) with the {q.shape[0]} tokens of q"
    elif q.ndim == 4 and shape != (q.shape[0], *square) and shape != (1, *square):
        wanted = f"(batch, q_len, q_len) = {(q.shape[0], *square)}"
    else:
        return
    raise ValueError(f"tree_mask has shape {shape}; it must be {wanted}")


def check_indices(indices: Tensor, q: Tensor, options: Options) -> None:
    """`q` is as the caller gave it, packed or not."""
    check_kind("indices", indices, q, _INDICES)
    if indices.shape[:-1] != q.shape[:-2]:
        meaning = "(tokens, n)" if q.ndim == 3 else "(batch, q_len, n)"
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}; it must be {meaning}, "
            f"starting with {tuple(q.shape[:-2])}"
        )
    window = options.right if options.left is None else options.left
    others = {
        "window": window,
        "tree_mask": options.tree_mask,
        "alibi_slopes": options.alibi_slopes,
    }
    for name, value in others.items():
        if value is not None:
            raise ValueError(f"{name} is given with indices; it must be None then")


def check_rotary(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> None:
    if cos is None or sin is None:
        given, missing = ("sin", "cos") if cos is None else ("cos", "sin")
        raise ValueError(
            f"rotary_{given} is given but rotary_{missing} is None; pass both or neither"
        )
    check_kind("rotary_cos", cos, q, _FLOATS)
    check_kind("rotary_sin", sin, q, (cos.dtype,))
    most = q.shape[-1] // 2
    if cos.ndim != 2 or sin.shape != cos.shape or cos.shape[0] == 0 or cos.shape[1] > most:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}; both must "
            f"be (positions, pairs), with a position or more and at most {most} pairs"
        )


def check_shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    if problem := _shape_problem(q, k_cache, v_cache):
        raise ValueError(
            f"q has shape {tuple(q.shape)}, k_cache {tuple(k_cache.shape)} and v_cache "
            f"{tuple(v_cache.shape)}, read as (batch or pages, tokens, heads, dim); {problem}"
        )


def _shape_problem(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> str | None:
    if not q.ndim == k_cache.ndim == v_cache.ndim == 4:
        return "each must have 4 dimensions"
    if k_cache.shape[:3] != v_cache.shape[:3]:
        return "the caches may differ only in their head dim"
    heads, kv_heads = q.shape[2], k_cache.shape[2]
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        return f"the {kv_heads} heads of the caches must divide the {heads} heads of q"
    if q.shape[3] != k_cache.shape[3]:
        return "q and k_cache must have the same head dim"
    if q.shape[3] > MAX_LATENT_DIM or v_cache.shape[3] > MAX_DIM:
        return f"a head dim must be at most {MAX_DIM}, or for the keys {MAX_LATENT_DIM}"
    return None


def _check_places(q: Tensor, k_cache: Tensor, cache: Cache, batch: int) -> None:
    lengths, table = cache.lengths, cache.page_table
    check_kind("cache_seqlens", lengths, q, _INDICES)
    if lengths.shape != (batch,):
        raise ValueError(
            f"cache_seqlens has shape {tuple(lengths.shape)}; it must be (batch,) = ({batch},)"
        )
    if table is None and k_cache.shape[0] != batch:
        raise ValueError(
            f"q has a batch of {batch} but k_cache one of {k_cache.shape[0]}; "
            "they must be equal unless there is a page_table"
        )
    if table is not None:
        check_kind("page_table", table, q, _INDICES)
        if table.ndim != 2 or table.shape[0] != batch:
            raise ValueError(
                f"page_table has shape {tuple(table.shape)}; "
                f"it must be (batch, max_pages) with a batch of {batch}"
            )
    if (capacity := capacity_of(k_cache, table)) > OPEN:
        raise ValueError(f"k_cache has room for {capacity} tokens a sequence; at most {OPEN} work")


def _check_factors(
    side: str, q: Tensor, values: Tensor, scale: Tensor | None, zero: Tensor | None
) -> None:
    about = f"{side}_cache is {values.dtype}"
    if scale is None and values.dtype == torch.int8:
        raise ValueError(f"{side}_scale is None but {about}; an int8 cache needs scales")
    if scale is not None and values.itemsize > 1:
        raise ValueError(f"{side}_scale is given but {about}; only int8 and fp8 caches have scales")
    if zero is not None and values.dtype != torch.int8:
        raise ValueError(f"{side}_zero is given but {about}; only int8 caches have zero points")
    for name, factor, dtype in ("scale", scale, torch.float32), ("zero", zero, torch.int8):
        if factor is not None:
            check_kind(f"{side}_{name}", factor, q, (dtype,))
            meaning, full = "(batch or pages, tokens, heads, 1)", (*values.shape[:3], 1)
            check_broadcast(f"{side}_{name}", factor.shape, meaning, full)


def _check_new(
    side: str,
    new: Tensor,
    q: Tensor,
    k: Tensor,
    values: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
) -> None:
    shape = q.shape[0], k.shape[1] if k.ndim == 4 else "tokens", *values.shape[2:]
    if new.ndim != 4 or new.shape != shape:
        raise ValueError(
            f"{side} has shape {tuple(new.shape)}; it must be (batch, tokens, heads, dim) = {shape}"
        )
    if new.shape[0] * new.shape[1] * new.shape[2] > MAX_ROWS:
        raise ValueError(f"{side} has shape {tuple(new.shape)}; at most {MAX_ROWS} rows work")
    if zero is not None and is_per_token(scale, values) and not is_per_token(zero, values):
        raise ValueError(
            f"{side}_zero has shape {tuple(zero.shape)} and strides {zero.stride()}; like "
            f"{side}_scale it must have its own element for each token and head, to be written"
        )


def written_factors(operands: Operands, cache: Cache) -> tuple[str, ...]:
    """The names of those that an append computes."""
    scales = {"k": cache.k_scale, "v": cache.v_scale}
    given = [name for name in FACTORS if getattr(cache, name) is not None]
    return tuple([name for name in given if is_per_token(scales[name[0]], operands.k_cache)])
