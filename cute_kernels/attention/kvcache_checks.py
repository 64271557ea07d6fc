"""The checks of a `flash_attention_kvcache` call. They also run on fake tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.attention.kernels.config import (
    MAX_DIM,
    MAX_LATENT_DIM,
    MAX_ROWS,
    RECORD_BYTES,
    RECORD_CODES,
    WIDE,
)
from cute_kernels.attention.kernels.decode.config import Cache
from cute_kernels.attention.kernels.params import OPEN, Options
from cute_kernels.attention.options import KINDS, check_broadcast, check_kind, with_rank
from cute_kernels.reference.kvcache import capacity_of, is_per_token
from cute_kernels.reference.quantize import BLOCK, LARGEST
from cute_kernels.runtime.checks import check_operands
from cute_kernels.runtime.staging import layout_of
from cute_kernels.runtime.torch_internals import is_fake

FACTORS = Cache._fields[2:]  # the scales and zero points
_RECORD_DIMS = MAX_LATENT_DIM, RECORD_BYTES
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
    check_kind("k_cache", k_cache, q, (q.dtype, *LARGEST, torch.uint8))
    check_kind("v_cache", v_cache, q, (k_cache.dtype,))
    check_shapes(q, k_cache, v_cache)
    _check_places(q, k_cache, cache, batch_of(q, options.cu_seqlens_q))
    if k_cache.dtype == torch.uint8:
        _check_records(k_cache, v_cache, cache)
    elif scaling_of(k_cache, cache):
        _check_blocks(operands, cache)
    else:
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
    if k_cache.storage_offset() != v_cache.storage_offset():
        return False
    return layout_of(k_cache[..., : v_cache.shape[-1]]).same_as(layout_of(v_cache))


def are_shared(of_keys: Tensor | None, of_values: Tensor | None) -> bool:
    """Likewise for two scales or zero points."""
    if of_keys is None or of_values is None:
        return of_keys is of_values
    return is_latent(with_rank(of_keys, 4), with_rank(of_values, 4))


def scaling_of(k_cache: Tensor, cache: Cache) -> str:
    """As `ChunkKernel` has it."""
    if k_cache.dtype == torch.uint8:
        return "records"
    scale = cache.k_scale
    return "blocks" if scale is not None and scale.ndim and scale.shape[-1] > 1 else ""


def key_dim(k_cache: Tensor) -> int:
    return MAX_LATENT_DIM if k_cache.dtype == torch.uint8 else k_cache.shape[3]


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
        "attn_mask": options.mask_bits,
        "bias": options.bias,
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
    if k_cache.dtype == torch.uint8 and (q.shape[3], k_cache.shape[3]) != _RECORD_DIMS:
        return "a uint8 cache must hold records, which have 656 bytes for a head dim of 576"
    if q.shape[3] != key_dim(k_cache):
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


def _lie_apart(of_keys: Tensor, of_values: Tensor | None) -> bool:
    """Inductor's stand-ins share no memory, so there it waits for the real call."""
    return of_values is None or not (is_fake(of_keys) or are_shared(of_keys, of_values))


def _check_records(k_cache: Tensor, v_cache: Tensor, cache: Cache) -> None:
    if _lie_apart(k_cache, v_cache) or v_cache.shape[3] != RECORD_CODES:
        raise ValueError(
            "k_cache is uint8, so it holds records; v_cache must be k_cache[..., :512]"
        )
    for name in set(FACTORS).intersection(cache.names):
        raise ValueError(f"{name} is given, but a uint8 cache holds records with their own scales")


def _check_blocks(operands: Operands, cache: Cache) -> None:
    q, k_cache, v_cache, *_ = operands
    about = f"k_scale has shape {tuple(cache.k_scale.shape)}"
    if _lie_apart(k_cache, v_cache) or k_cache.shape[3] <= WIDE:
        raise ValueError(
            f"{about}; it must broadcast to (batch or pages, tokens, heads, 1), unless the cache "
            f"is latent and wider than {WIDE}"
        )
    _check_factors("k", q, k_cache, cache.k_scale, None, -(-k_cache.shape[3] // BLOCK))
    fewest = -(-v_cache.shape[3] // BLOCK)
    if _lie_apart(cache.k_scale, cache.v_scale) or cache.v_scale.shape[-1:] < (fewest,):
        raise ValueError(f"{about}; v_scale must be the same tensor, or k_scale[..., :{fewest}]")
    for name in {"k_zero", "v_zero"}.intersection(cache.names):
        raise ValueError(f"{about} and {name} is given; zero points need one scale for each token")


def _check_factors(
    side: str, q: Tensor, values: Tensor, scale: Tensor | None, zero: Tensor | None, count: int = 1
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
            meaning, full = f"(batch or pages, tokens, heads, {count})", (*values.shape[:3], count)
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
    dim = key_dim(values) if side == "k" else values.shape[3]
    tokens: Any = k.shape[1] if k.ndim == 4 else "tokens"
    shape = q.shape[0], tokens, values.shape[2], dim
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
